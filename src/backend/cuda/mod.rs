//! Compiles CUDA source at run time and launches it on torch's memory. Both libraries are opened on first use, so one
//! build serves machines with and without a GPU.

#[cfg(all(test, target_os = "linux"))]
pub mod on_host;

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{CStr, CString, c_void};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{CudaContext, CudaFunction, DriverError, result::launch_kernel};
use cudarc::nvrtc::{Ptx, result, sys};

use super::shim;
use crate::error::{Error, Result};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Error::Device(format!("the CUDA driver failed: {error:?}"))
    }
}

/// Machine code for a compute capability such as 90, and the compiler's report. This needs no GPU.
pub fn compile(source: &str, capability: i32) -> Result<(Vec<u8>, String)> {
    // SAFETY: opens NVIDIA's own library.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device("NVRTC is missing: install a CUDA build of torch".into()));
    }
    let source = CString::new(source).expect("source is text");
    let failed = |error| Error::Device(format!("NVRTC failed: {error:?}"));
    let program = result::create_program(&source, None).map_err(failed)?;
    let options = [format!("--gpu-architecture=sm_{capability}"), "--ptxas-options=-v".into()];
    // SAFETY: `program` lives until the last call, and `code` has the size that NVRTC asked for.
    unsafe {
        let code = result::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &raw mut size).result()?;
            let mut code = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map(|()| code)
        });
        let log = result::get_program_log(program).map_err(failed)?;
        let log = CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned();
        result::destroy_program(program).map_err(failed)?;
        Ok((code.map_err(|error| Error::Device(format!("NVRTC failed: {error:?}: {log}")))?, log))
    }
}

/// A kernel named `entry`, whose one parameter is a structure.
pub trait Program: Send + Sync {
    /// # Safety
    /// `job` must point at that structure, which must hold only valid addresses.
    unsafe fn launch(&self, job: *const c_void, blocks: u32, threads: u32) -> Result<()>;
}

struct OnGpu {
    /// The device's primary context, which torch uses too.
    context: Arc<CudaContext>,
    function: CudaFunction,
}

/// Compiled once for each device.
pub fn on_gpu(source: &'static str, device: usize) -> Result<Arc<dyn Program>> {
    type Programs = BTreeMap<(usize, usize), Arc<dyn Program>>;
    static PROGRAMS: Mutex<Programs> = Mutex::new(BTreeMap::new());
    let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(match programs.entry((source.as_ptr().addr(), device)) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(place) => {
            let context = CudaContext::new(device)?;
            let (major, minor) = context.compute_capability()?;
            let module = context.load_module(Ptx::from_binary(compile(source, 10 * major + minor)?.0))?;
            place.insert(Arc::new(OnGpu { function: module.load_function("entry")?, context })).clone()
        }
    })
}

impl Program for OnGpu {
    /// On torch's current stream, and so in order with its operations and inside any graph that it records.
    unsafe fn launch(&self, job: *const c_void, blocks: u32, threads: u32) -> Result<()> {
        self.context.bind_to_thread()?;
        let function = self.function.cu_function();
        let stream = shim::cuda_stream(self.context.ordinal()).cast();
        Ok(unsafe { launch_kernel(function, (blocks, 1, 1), (threads, 1, 1), 0, stream, &mut [job.cast_mut()]) }?)
    }
}
