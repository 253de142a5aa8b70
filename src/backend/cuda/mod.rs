//! Compiles CUDA source at run time and launches it on torch's memory. Both libraries are opened on first use, so one
//! build serves machines with and without a GPU.

pub mod nvrtc;
#[cfg(all(test, target_os = "linux"))]
pub mod on_host;

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::result::{ctx, launch_kernel};
use cudarc::driver::{CudaContext, CudaFunction, DriverError, sys::CUcontext};
use cudarc::nvrtc::Ptx;

use super::shim;
use crate::error::{Error, Result};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Error::Device(format!("the CUDA driver failed: {error:?}"))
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

/// Puts back this thread's context when dropped. cudarc leaves its own bound, which would change torch's current device.
struct KeptContext(CUcontext);

impl KeptContext {
    fn new() -> Result<Self> {
        cudarc::driver::result::init()?;
        Ok(Self(ctx::get_current()?.unwrap_or(std::ptr::null_mut())))
    }
}

impl Drop for KeptContext {
    fn drop(&mut self) {
        // SAFETY: the context was current, and torch never destroys one. Null unbinds.
        let _ = unsafe { ctx::set_current(self.0) };
    }
}

/// Compiled once for each device.
pub fn on_gpu(source: &'static str, device: usize) -> Result<Arc<dyn Program>> {
    type Programs = BTreeMap<(usize, usize), Arc<dyn Program>>;
    static PROGRAMS: Mutex<Programs> = Mutex::new(BTreeMap::new());
    let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(match programs.entry((source.as_ptr().addr(), device)) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(place) => {
            let _kept = KeptContext::new()?;
            let context = CudaContext::new(device)?;
            let (major, minor) = context.compute_capability()?;
            let module = context.load_module(Ptx::from_binary(nvrtc::compile(source, 10 * major + minor)?.0))?;
            place.insert(Arc::new(OnGpu { function: module.load_function("entry")?, context })).clone()
        }
    })
}

impl Program for OnGpu {
    /// On torch's current stream, and so in order with its operations and inside any graph that it records.
    unsafe fn launch(&self, job: *const c_void, blocks: u32, threads: u32) -> Result<()> {
        let _kept = KeptContext::new()?;
        self.context.bind_to_thread()?;
        let function = self.function.cu_function();
        let stream = shim::cuda_stream(self.context.ordinal()).cast();
        Ok(unsafe { launch_kernel(function, (blocks, 1, 1), (threads, 1, 1), 0, stream, &mut [job.cast_mut()]) }?)
    }
}
