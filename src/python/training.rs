//! The trainer of any model. Python's loop decides when to step, log and save.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::boundary::{Precision, detached, device};
use super::checkpoint::{Checkpoint, to_python};
use super::options::{Plain, Typed};
use super::recorder::recorder;
use super::tensors::PyTensor;
use crate::error::{Result, ensure, invalid};
use crate::model::Network;
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::autoencoder::{Autoencoder, Reconstruction};
use crate::pixelcnn::objective::Likelihood;
use crate::stackgan::generator::Generator;
use crate::stackgan::objective::Adversarial;
use crate::text::TextEncoder;
use crate::text::objective::JointEmbedding;
use crate::train::{self, Budget, Column, Dataset, Job, Objective, Run, Shard};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunOptions {
    seed: u64,
    cuda: Option<usize>,
    precision: Precision,
    batch_size: Option<usize>,
    lr: Option<f64>,
    budget: Option<Budget>,
    #[serde(default)]
    shard: Shard,
    #[serde(default)]
    may_stop_early: bool,
}

impl From<RunOptions> for Run {
    fn from(options: RunOptions) -> Self {
        let RunOptions { seed, cuda, precision, batch_size, lr, budget, shard, may_stop_early } = options;
        let precision = precision.into();
        Self { seed, device: device(cuda), precision, batch_size, lr, budget, shard, may_stop_early }
    }
}

/// Texts or a tensor: training data's column, or the conditions of a call.
#[derive(FromPyObject)]
pub enum GivenColumn {
    Tensor(PyTensor),
    Texts(Vec<String>),
}

impl From<GivenColumn> for Column {
    fn from(given: GivenColumn) -> Self {
        match given {
            GivenColumn::Tensor(tensor) => Self::Tensor(tensor.0),
            GivenColumn::Texts(texts) => Self::Texts(texts),
        }
    }
}

fn dataset(columns: BTreeMap<String, Option<GivenColumn>>) -> Dataset {
    Dataset(columns.into_iter().filter_map(|(name, column)| Some((name, column?.into()))).collect())
}

#[pyclass(frozen)]
pub struct Trainer(Mutex<train::Trainer>);

fn build<Options: DeserializeOwned + Send, O: Objective + 'static>(
    objective: fn(Options, &Job) -> Result<O>,
    options: &Bound<PyAny>,
    job: Job,
) -> PyResult<Trainer> {
    let Typed(typed) = options.extract()?;
    detached(options.py(), move || Ok(Trainer(Mutex::new(train::Trainer::new(objective(typed, &job)?, job.run)))))
}

#[pymethods]
impl Trainer {
    #[new]
    #[pyo3(signature = (kind, *, run, options, data, start=None, encoder=None, features=None))]
    fn new(
        kind: &str,
        run: Typed<RunOptions>,
        options: &Bound<PyAny>,
        data: BTreeMap<String, Option<GivenColumn>>,
        start: Option<&Checkpoint>,
        encoder: Option<&Checkpoint>,
        features: Option<&Checkpoint>,
    ) -> PyResult<Self> {
        let [start, encoder, features] =
            detached(options.py(), || Ok([start, encoder, features].map(|given| given.map(Checkpoint::shared))))?;
        let job = Job { run: run.0.into(), data: dataset(data), start, encoder, features };
        match kind {
            PixelCnn::KIND => build(Likelihood::new, options, job),
            Autoencoder::KIND => build(Reconstruction::new, options, job),
            TextEncoder::KIND => build(JointEmbedding::new, options, job),
            Generator::KIND => build(Adversarial::new, options, job),
            _ => Err(invalid!("there is no trainer for a {kind}").into()),
        }
    }

    /// The examples, batch size, rate and budget.
    fn plan(&self, py: Python) -> PyResult<Plain> {
        detached(py, || Ok(Plain::of(&self.0.lock().objective.plan())))
    }

    fn resolved_options(&self, py: Python) -> PyResult<Plain> {
        detached(py, || Ok(Plain(self.0.lock().objective.resolved_options()?)))
    }

    fn record_with(&self, py: Python, graphs: Option<Py<PyAny>>) -> PyResult<()> {
        detached(py, || {
            self.0.lock().record_with(recorder(graphs));
            Ok(())
        })
    }

    /// The next step's number, and the indices of this process's examples in it.
    fn next_batch(&self, py: Python) -> PyResult<(u64, PyTensor)> {
        py.detach(|| {
            let (step, batch) = self.0.lock().next_batch();
            Ok((step, PyTensor(batch)))
        })
    }

    /// Has the next step train on `data`, a new reading of the examples of `next_batch`.
    fn feed(&self, py: Python, data: BTreeMap<String, Option<GivenColumn>>) -> PyResult<()> {
        let fresh = dataset(data);
        detached(py, move || self.0.lock().feed(&fresh))
    }

    fn step(&self, py: Python, spent: f64) -> PyResult<()> {
        detached(py, || self.0.lock().step(spent))
    }

    /// `all_reduce` sums a flat gradient over all processes, in place. If it raises, the trainer is of no more use.
    fn step_together(&self, py: Python, spent: f64, all_reduce: Py<PyAny>) -> PyResult<()> {
        let raised = OnceLock::new();
        detached(py, || {
            self.0.lock().step_together(spent, &|gradient| {
                if raised.get().is_none()
                    && let Err(error) =
                        Python::attach(|py| all_reduce.call1(py, (PyTensor(gradient.detach()),)).map(drop))
                {
                    raised.get_or_init(|| error);
                }
            });
            Ok(())
        })?;
        raised.into_inner().map_or(Ok(()), Err)
    }

    /// All that is random about the next step.
    fn next_inputs(&self, py: Python) -> PyResult<BTreeMap<&'static str, PyTensor>> {
        detached(py, || Ok(to_python(self.0.lock().next_inputs())))
    }

    /// The gradients of the next step by name, for each loss in turn. Nothing is updated.
    fn gradients(&self, py: Python) -> PyResult<Vec<BTreeMap<String, PyTensor>>> {
        detached(py, || Ok(self.0.lock().gradients().into_iter().map(to_python).collect()))
    }

    /// The metrics of another trainer's networks on this one's data.
    fn validate(&self, py: Python, trained: &Trainer) -> PyResult<BTreeMap<&'static str, f64>> {
        detached(py, || {
            ensure!(!std::ptr::eq(self, trained), "a trainer cannot validate itself");
            self.0.lock().validate(&trained.0.lock())
        })
    }

    fn take_metrics(&self, py: Python) -> PyResult<BTreeMap<&'static str, f64>> {
        detached(py, || Ok(self.0.lock().take_metrics()))
    }

    fn is_finite(&self, py: Python) -> PyResult<bool> {
        detached(py, || Ok(self.0.lock().is_finite()))
    }

    fn snapshot(&self, py: Python) -> PyResult<Checkpoint> {
        detached(py, || Ok(self.0.lock().objective.snapshot()?.into()))
    }

    /// `record` is the loop's own state. It is the saved file's history.
    fn save_state(&self, py: Python, path: PathBuf, record: Typed<Value>) -> PyResult<()> {
        detached(py, || self.0.lock().state().save(&path, &record.0))
    }

    fn resume(&self, py: Python, state: &Checkpoint) -> PyResult<()> {
        detached(py, || self.0.lock().resume(&state.shared()))
    }
}
