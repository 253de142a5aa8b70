//! Leaving and re-entering Python: the GIL, locks, panics, errors and progress.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tch::{Device, Kind};

use crate::backend::{pool, shim};
use crate::error::{Error, Result, invalid, message_of};

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(message) => PyValueError::new_err(message),
            // With an error number, Python picks the subclass, such as FileNotFoundError.
            Error::Io { path, source } => {
                let reason = source.to_string().split(" (os error").next().map(String::from);
                PyOSError::new_err((source.raw_os_error(), reason, path.into_os_string()))
            }
            Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        }
    }
}

/// Runs `work` without the GIL, and untouched by the caller's autocast or inference mode.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(|| catch_unwind(AssertUnwindSafe(|| shim::isolated(work))));
    pool::trim();
    match outcome {
        Ok(outcome) => Ok(outcome?),
        Err(panic) => Err(exception_from(message_of(&*panic))),
    }
}

fn exception_from(message: &str) -> PyErr {
    if message.contains("out of memory") || message.contains("can't allocate memory") {
        return PyMemoryError::new_err(format!(
            "out of memory; use a smaller batch_size, image size or model ({message})"
        ));
    }
    PyRuntimeError::new_err(message.to_owned())
}

/// As `detached`, for long work. Ten times a second, `report` gets the share done and Ctrl-C is checked.
pub fn with_progress<T: Send>(
    py: Python,
    report: &Py<PyAny>,
    work: impl FnOnce(&mut dyn FnMut(f64) -> Result<()>) -> Result<T> + Send,
) -> PyResult<T> {
    let (mut last, mut raised) = (Instant::now(), None);
    let outcome = detached(py, || {
        work(&mut |share| {
            if last.elapsed() >= Duration::from_millis(100) {
                last = Instant::now();
                raised = Python::attach(|py| py.check_signals().and_then(|()| report.call1(py, (share,)))).err();
            }
            raised.as_ref().map_or(Ok(()), |_| Err(Error::Interrupted))
        })
    });
    raised.map_or(outcome, Err)
}

/// Tensors are not `Sync`, so each Python object guards its own. Wait for a lock only while detached: its holder may
/// be waiting for the GIL. It is re-entrant because a signal handler may call the model that it interrupts.
pub type Guarded<T> = parking_lot::ReentrantMutex<T>;

/// A CUDA device's index, or none for the CPU.
pub fn device(cuda: Option<usize>) -> Device {
    cuda.map_or(Device::Cpu, Device::Cuda)
}

pub fn precision(name: &str) -> Result<Kind> {
    match name {
        "fp32" => Ok(Kind::Float),
        "bf16" => Ok(Kind::BFloat16),
        _ => Err(invalid!("precision must be \"auto\", \"fp32\" or \"bf16\", not {name:?}")),
    }
}
