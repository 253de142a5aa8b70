//! Compiles CUDA source at run time and launches it on torch's memory. Both libraries are opened on first use, so one
//! build serves machines with and without a GPU.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, DeviceRepr, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{Ptx, result, sys};

use crate::error::{Error, Result, ensure, invalid};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        invalid!("the CUDA driver failed: {error:?}")
    }
}

/// Machine code for a compute capability such as 90, and the compiler's report. This needs no GPU.
pub fn compile(source: &str, capability: i32) -> Result<(Vec<u8>, String)> {
    // SAFETY: opens NVIDIA's own library.
    ensure!(unsafe { sys::is_culib_present() }, "NVRTC is missing: install a CUDA build of torch");
    let (source, failed) = (CString::new(source).expect("source is text"), |error| invalid!("NVRTC failed: {error:?}"));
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
        Ok((code.map_err(|error| invalid!("NVRTC failed: {error:?}: {log}"))?, log))
    }
}

pub struct Function {
    /// The device's primary context, which torch uses too.
    context: Arc<CudaContext>,
    function: CudaFunction,
}

impl Function {
    pub fn new(source: &str, name: &str, device: usize) -> Result<Self> {
        let context = CudaContext::new(device)?;
        let (major, minor) = context.compute_capability()?;
        let module = context.load_module(Ptx::from_binary(compile(source, 10 * major + minor)?.0))?;
        Ok(Self { function: module.load_function(name)?, context })
    }

    /// Waits for all of the device's work before and after, so it is ordered with any of torch's streams.
    ///
    /// # Safety
    /// `argument` must be the kernel's one parameter, and hold only valid addresses.
    pub unsafe fn run(&self, argument: &impl DeviceRepr, blocks: u32, threads: u32) -> Result<()> {
        let grid = LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
        self.context.synchronize()?;
        unsafe { self.context.default_stream().launch_builder(&self.function).arg(argument).launch(grid) }?;
        Ok(self.context.synchronize()?)
    }
}
