//! A checkpoint in Python. Its tensors never change, so models share them, and Python gets only copies.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use super::boundary::{Guarded, detached, device};
use super::options::{Plain, Typed};
use super::tensors::PyTensor;
use crate::checkpoint;
use crate::model::{Model, Network};

#[pyclass(frozen)]
pub struct Checkpoint(Guarded<checkpoint::Checkpoint>);

impl From<checkpoint::Checkpoint> for Checkpoint {
    fn from(checkpoint: checkpoint::Checkpoint) -> Self {
        Self(Guarded::new(checkpoint))
    }
}

/// Copies on the CPU.
pub fn to_python<Name: Ord>(tensors: BTreeMap<Name, Tensor>) -> BTreeMap<Name, PyTensor> {
    tensors.into_iter().map(|(name, tensor)| (name, PyTensor::on_cpu(tensor.detach().copy()))).collect()
}

impl Checkpoint {
    /// Another handle to the same tensors, so that no lock is held while another is taken. Call it detached.
    pub fn shared(&self) -> checkpoint::Checkpoint {
        let stored = self.0.lock();
        checkpoint::Checkpoint::new(&stored.kind, &stored.config, stored.tensors_under(""))
    }

    pub fn model<N: Network<Config: Send> + Send>(&self, py: Python, cuda: Option<usize>) -> PyResult<Model<N>> {
        detached(py, || Model::from_checkpoint(&self.0.lock(), device(cuda)))
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python, kind: &str, config: Typed<Value>, tensors: BTreeMap<String, PyTensor>) -> PyResult<Self> {
        let copied =
            |(name, PyTensor(tensor))| (name, tensor.detach().to_device_(Device::Cpu, Kind::Float, false, true));
        detached(py, || {
            Ok(checkpoint::Checkpoint::new(kind, &config.0, tensors.into_iter().map(copied).collect()).into())
        })
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, || Ok(checkpoint::Checkpoint::load(&path)?.into()))
    }

    fn save(&self, py: Python, path: PathBuf, history: Typed<Value>) -> PyResult<()> {
        detached(py, || self.0.lock().save(&path, &history.0))
    }

    fn kind(&self, py: Python) -> PyResult<String> {
        detached(py, || Ok(self.0.lock().kind.clone()))
    }

    fn config(&self, py: Python) -> PyResult<Plain> {
        detached(py, || Ok(Plain(self.0.lock().config.clone())))
    }

    fn history(&self, py: Python) -> PyResult<Plain> {
        detached(py, || Ok(Plain(self.0.lock().history.clone())))
    }

    fn shapes(&self, py: Python) -> PyResult<BTreeMap<String, Vec<i64>>> {
        detached(py, || Ok(self.0.lock().tensors.iter().map(|(name, tensor)| (name.clone(), tensor.size())).collect()))
    }

    fn tensors(&self, py: Python) -> PyResult<BTreeMap<String, PyTensor>> {
        detached(py, || Ok(to_python(self.0.lock().tensors_under(""))))
    }
}
