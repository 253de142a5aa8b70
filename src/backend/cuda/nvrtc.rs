//! Compiles CUDA source with the NVRTC that torch has loaded. Opening the library by its plain name, as cudarc does,
//! could find an older one of the system's, which does not know the GPU.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::nvrtcResult;
use libloading::os::unix::{Library, RTLD_NOW};

use crate::error::{Error, Result};

type Handle = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, i32, Strings, Strings) -> nvrtcResult;
type Compile = unsafe extern "C" fn(Handle, i32, Strings) -> nvrtcResult;
type GetSize = unsafe extern "C" fn(Handle, *mut usize) -> nvrtcResult;
type Get = unsafe extern "C" fn(Handle, *mut u8) -> nvrtcResult;
type Destroy = unsafe extern "C" fn(*mut Handle) -> nvrtcResult;

/// Machine code for a compute capability such as 90, and the compiler's report. This needs no GPU.
pub fn compile(source: &str, capability: i32) -> Result<(Vec<u8>, String)> {
    let nvrtc = Nvrtc::of_torch()?;
    let source = CString::new(source).expect("source is text");
    let architecture = CString::new(format!("--gpu-architecture=sm_{capability}")).expect("an option is text");
    let options = [architecture.as_ptr(), c"--ptxas-options=-v".as_ptr()];
    let mut program = null_mut();
    // SAFETY: the types are those of nvrtc.h, and `program` lives until the last call.
    unsafe {
        checked(nvrtc.function::<Create>("CreateProgram")(&mut program, source.as_ptr(), null(), 0, null(), null()))?;
        let status = nvrtc.function::<Compile>("CompileProgram")(program, options.len() as i32, options.as_ptr());
        let code = checked(status).and_then(|()| nvrtc.output(program, "CUBIN"));
        let log = nvrtc.output(program, "ProgramLog")?;
        checked(nvrtc.function::<Destroy>("DestroyProgram")(&mut program))?;
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
        Ok((code.map_err(|error| Error::Device(format!("{error}: {log}")))?, log))
    }
}

fn checked(status: nvrtcResult) -> Result<()> {
    status.result().map_err(|error| Error::Device(format!("NVRTC failed: {error:?}")))
}

struct Nvrtc(Library);

impl Nvrtc {
    fn of_torch() -> Result<Self> {
        // SAFETY: with RTLD_NOLOAD nothing new is loaded.
        let loaded =
            |major| unsafe { Library::open(Some(format!("libnvrtc.so.{major}")), RTLD_NOW | libc::RTLD_NOLOAD) };
        let library = (12..=14).rev().find_map(|major| loaded(major).ok());
        library.map(Self).ok_or_else(|| Error::Device("NVRTC is missing: install a CUDA build of torch".into()))
    }

    /// # Safety
    /// `T` must be the function's type.
    unsafe fn function<T: Copy>(&self, name: &str) -> T {
        *unsafe { self.0.get::<T>(format!("nvrtc{name}")) }.expect("a function of every NVRTC")
    }

    /// # Safety
    /// `program` must be live.
    unsafe fn output(&self, program: Handle, name: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        checked(unsafe { self.function::<GetSize>(&format!("Get{name}Size"))(program, &mut size) })?;
        let mut bytes = vec![0; size];
        checked(unsafe { self.function::<Get>(&format!("Get{name}"))(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}
