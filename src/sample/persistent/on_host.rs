//! The kernel's own source, compiled for the CPU, so that its logic is tested without a GPU.

use std::process::Command;
use std::sync::{LazyLock, Mutex};

use libloading::Library;

use super::{Job, Launch};

/// Behind a lock, since its threads and shared memory are global variables.
static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("on_host.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/sample/persistent/on_host.cpp");
    let options = ["-std=c++17", "-O1", "-shared", "-fPIC", source, "-o"];
    assert!(Command::new("c++").args(options).arg(&library).status().unwrap().success());
    // SAFETY: the library was just built from our own source.
    Mutex::new(unsafe { Library::new(&library) }.unwrap())
});

pub fn launch(threads: i32, backwards: bool) -> Launch {
    Box::new(move |job, images| {
        let library = LIBRARY.lock().unwrap();
        // SAFETY: the signature is that of `launch` in on_host.cpp, and the job's tensors are on the CPU.
        let kept_together = unsafe {
            let launch = library.get::<unsafe extern "C" fn(&Job, i32, i32, bool) -> bool>(b"launch").unwrap();
            launch(job, images as i32, threads, backwards)
        };
        assert!(kept_together, "some threads missed a barrier");
        Ok(())
    })
}
