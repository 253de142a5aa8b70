//! CUDA graphs, through the Python object that `_graphs.py` defines.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

use crate::backend::replay::{Graph, Recorder};
use crate::error::{Error, Result};

struct InPython(Py<PyAny>);

pub fn recorder(object: Option<Py<PyAny>>) -> Option<Box<dyn Recorder>> {
    object.map(|object| Box::new(InPython(object)) as _)
}

/// torch's own failures become panics here, as they do when tch calls it.
fn attached<T>(call: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| {
        call(py).map_err(|error| {
            assert!(error.is_instance_of::<PyKeyboardInterrupt>(py), "{error}");
            Error::Interrupted
        })
    })
}

impl InPython {
    /// Runs `work`, without the GIL, inside the context manager that `method` returns.
    fn within(&self, method: &str, work: &mut dyn FnMut()) -> Result<Py<PyAny>> {
        let manager = attached(|py| self.0.call_method0(py, method))?;
        let entered = attached(|py| manager.call_method0(py, "__enter__"))?;
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let left = Python::attach(|py| manager.call_method1(py, "__exit__", (py.None(), py.None(), py.None())));
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        attached(|_| left).map(|_| entered)
    }
}

impl Recorder for InPython {
    fn warm_up(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.within("warming_up", work).map(drop)
    }

    fn record(&self, work: &mut dyn FnMut()) -> Result<Graph> {
        let replay = self.within("recording", work)?;
        Ok(Box::new(move || attached(|py| replay.call0(py).map(drop))))
    }
}
