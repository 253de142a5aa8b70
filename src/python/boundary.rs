//! Leaving and re-entering Python: the GIL, locks, panics, errors and progress.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use serde::Deserialize;
use tch::{Device, Kind};

use crate::backend::{panics, pool, shim};
use crate::error::{Error, Result};

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(message) => PyValueError::new_err(message),
            // With an error number, Python picks the subclass, such as FileNotFoundError.
            Error::Io { path, source } => {
                let reason = source.to_string().split(" (os error").next().map(String::from);
                PyOSError::new_err((source.raw_os_error(), reason, path.into_os_string()))
            }
            Error::OutOfMemory(_) => PyMemoryError::new_err(error.to_string()),
            Error::Device(message) | Error::Internal(message) => PyRuntimeError::new_err(message),
            Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        }
    }
}

/// Runs `work` without the GIL, and untouched by the caller's autocast or inference mode.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(|| catch_unwind(AssertUnwindSafe(|| shim::isolated(work))));
    pool::trim();
    let outcome = outcome.unwrap_or_else(|panic| Err(panics::to_error(&*panic)));
    Ok(outcome.inspect_err(|_| pool::shrink(0))?)
}

/// As `detached`, for work that may never come again, and so must not leave the pool much larger.
pub fn detached_once<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let before = pool::free_bytes();
    let outcome = detached(py, work);
    pool::shrink(before);
    outcome
}

/// As `detached_once`, for a trained model's long work, whose f32 is exact. Ten times a second, `report` gets the share
/// done and Ctrl-C is checked.
pub fn with_progress<T: Send>(
    py: Python,
    report: Option<Py<PyAny>>,
    work: impl FnOnce(&mut dyn FnMut(f64) -> Result<()>) -> Result<T> + Send,
) -> PyResult<T> {
    let tell = |py: Python, share: f64| {
        py.check_signals()?;
        report.iter().try_for_each(|report| report.call1(py, (share,)).map(drop))
    };
    let mut last = Instant::now();
    let mut raised = None;
    let mut progress = |share| {
        if last.elapsed() >= Duration::from_millis(100) {
            last = Instant::now();
            raised = Python::attach(|py| tell(py, share)).err();
        }
        raised.as_ref().map_or(Ok(()), |_| Err(Error::Interrupted))
    };
    let outcome = detached_once(py, || shim::without_tf32(|| work(&mut progress)));
    raised.map_or(outcome, Err)
}

/// Tensors are not `Sync`, so each Python object guards its own. Wait for a lock only while detached: its holder may
/// be waiting for the GIL. It is re-entrant because a signal handler may call the model that it interrupts.
pub type Guarded<T> = parking_lot::ReentrantMutex<T>;

/// A CUDA device's index, or none for the CPU.
pub fn device(cuda: Option<usize>) -> Device {
    cuda.map_or(Device::Cpu, Device::Cuda)
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Fp32,
    Bf16,
}

impl From<Precision> for Kind {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fp32 => Self::Float,
            Precision::Bf16 => Self::BFloat16,
        }
    }
}
