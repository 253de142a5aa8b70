//! A kernel's own source, compiled for the CPU, so that its logic is tested without a GPU.

use std::collections::HashMap;
use std::ffi::c_void;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use libloading::Library;

use super::Program;
use crate::error::Result;

pub struct OnHost {
    pub source: &'static str,
    /// In place of the number asked for, since the emulation's time grows with it.
    pub threads: Option<u32>,
    /// A missing barrier shows in one order of the threads or in the other.
    pub backwards: bool,
}

fn compiled(source: &str) -> Library {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.cu"), source).unwrap();
    std::fs::write(folder.path().join("on_host.cpp"), include_str!("on_host.cpp")).unwrap();
    let options = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "on_host.cpp", "-o", "on_host.so"];
    assert!(Command::new(env!("CXX_OF_TARGET")).args(options).current_dir(&folder).status().unwrap().success());
    // SAFETY: the library was just built from our own source.
    unsafe { Library::new(folder.path().join("on_host.so")) }.unwrap()
}

impl Program for OnHost {
    unsafe fn launch(&self, job: *const c_void, blocks: u32, threads: u32) -> Result<()> {
        // Held throughout, since a library's threads and shared memory are global variables.
        static LIBRARIES: LazyLock<Mutex<HashMap<&str, Library>>> = LazyLock::new(Mutex::default);
        let mut libraries = LIBRARIES.lock().unwrap();
        let library = libraries.entry(self.source).or_insert_with(|| compiled(self.source));
        // SAFETY: the signature is that of `launch` in on_host.cpp.
        let kept_together = unsafe {
            let launch = library.get::<unsafe extern "C" fn(*const c_void, u32, u32, bool) -> bool>(b"launch").unwrap();
            launch(job, blocks, self.threads.unwrap_or(threads), self.backwards)
        };
        assert!(kept_together, "some threads missed a barrier");
        Ok(())
    }
}
