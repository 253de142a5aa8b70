//! A trainer for each model. Python's loop decides when to step, log and save.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::from_str;

use super::arrays::{Array, Exported};
use super::boundary::{detached, device, precision};
use super::models::{Checkpoint, GivenConditions, conditions};
use super::recorder::recorder;
use crate::error::{Result, ensure};
use crate::features::FeatureNetwork;
use crate::pixelcnn::autoencoder::Reconstruction;
use crate::pixelcnn::objective::{Likelihood, Supervision};
use crate::stackgan::objective::{Adversarial, Dataset};
use crate::stackgan::start::Start;
use crate::text::objective::JointEmbedding;
use crate::train::{self, Budget, Objective, Run, Shard};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RunOptions {
    seed: u64,
    cuda: Option<usize>,
    precision: String,
    batch_size: Option<usize>,
    lr: Option<f64>,
    budget: Option<Budget>,
    #[serde(default)]
    shard: Shard,
}

#[pyclass(frozen)]
pub struct Trainer {
    trainer: Mutex<train::Trainer>,
    /// The memory that the trainer's data lies in. Declared last, so that it is dropped last.
    _arrays: Vec<Array>,
}

fn build<O: Objective + 'static>(
    py: Python,
    run: &str,
    objective: impl FnOnce(&Run) -> Result<O> + Send,
) -> PyResult<Mutex<train::Trainer>> {
    detached(py, || {
        let RunOptions { seed, cuda, precision: kind, batch_size, lr, budget, shard } = from_str(run)?;
        let run = Run { seed, device: device(cuda), precision: precision(&kind)?, batch_size, rate: lr, budget, shard };
        Ok(Mutex::new(train::Trainer::new(objective(&run)?, run)))
    })
}

/// Another handle to the checkpoint's tensors, so that no lock is held while another is taken.
fn shared(checkpoint: Option<&Checkpoint>) -> Option<crate::checkpoint::Checkpoint> {
    checkpoint.map(|checkpoint| {
        let stored = checkpoint.0.lock();
        crate::checkpoint::Checkpoint::new(&stored.kind, &stored.config, stored.tensors_under(""))
    })
}

#[pymethods]
impl Trainer {
    #[staticmethod]
    #[allow(clippy::too_many_arguments)]
    fn pixelcnn(
        py: Python,
        run: &str,
        options: &str,
        images: Array,
        condition: &str,
        given: Option<GivenConditions>,
        counts: Vec<i64>,
        encoder: Option<&Checkpoint>,
        start: Option<&Checkpoint>,
    ) -> PyResult<Self> {
        let trainer = build(py, run, |run| {
            let encoder = shared(encoder);
            let supervision = Supervision {
                condition: from_str(condition)?,
                conditions: conditions(&given),
                counts: &counts,
                encoder: encoder.as_ref(),
            };
            Likelihood::new(&from_str(options)?, &images.tensor(), supervision, shared(start).as_ref(), run)
        })?;
        let values = if let Some(GivenConditions::Values(values)) = given { Some(values) } else { None };
        Ok(Self { trainer, _arrays: values.into_iter().chain([images]).collect() })
    }

    #[staticmethod]
    fn autoencoder(
        py: Python,
        run: &str,
        options: &str,
        images: Array,
        decoder: &str,
        latent: i64,
        start: Option<&Checkpoint>,
    ) -> PyResult<Self> {
        let trainer = build(py, run, |run| {
            Reconstruction::new(
                &from_str(options)?,
                serde_json::from_value(decoder.into())?,
                latent,
                &images.tensor(),
                shared(start).as_ref(),
                run,
            )
        })?;
        Ok(Self { trainer, _arrays: vec![images] })
    }

    #[staticmethod]
    fn text_encoder(
        py: Python,
        run: &str,
        options: &str,
        images: Array,
        captions: Vec<String>,
        counts: Vec<i64>,
        start: Option<&Checkpoint>,
    ) -> PyResult<Self> {
        let trainer = build(py, run, |run| {
            JointEmbedding::new(from_str(options)?, &images.tensor(), &captions, &counts, shared(start).as_ref(), run)
        })?;
        Ok(Self { trainer, _arrays: vec![images] })
    }

    #[staticmethod]
    #[allow(clippy::too_many_arguments)]
    fn stackgan(
        py: Python,
        run: &str,
        options: &str,
        images: Array,
        text: &str,
        conditions: Option<Array>,
        counts: Vec<i64>,
        encoder: Option<&Checkpoint>,
        start: Option<&Checkpoint>,
        features: Option<&Checkpoint>,
    ) -> PyResult<Self> {
        let trainer = build(py, run, |run| {
            let [encoder, generator, features] = [encoder, start, features].map(shared);
            let start = Start { text: from_str(text)?, encoder: encoder.as_ref(), generator: generator.as_ref() };
            let conditions = conditions.as_ref().map(Array::tensor);
            let data = Dataset { images: &images.tensor(), conditions: conditions.as_ref(), counts: &counts };
            let features = features.map(|weights| FeatureNetwork::new(weights.tensors, run.device)).transpose()?;
            Adversarial::new(&from_str(options)?, &start, &data, features, run)
        })?;
        Ok(Self { trainer, _arrays: conditions.into_iter().chain([images]).collect() })
    }

    /// The examples, batch size and budget, as JSON.
    fn plan(&self, py: Python) -> PyResult<String> {
        detached(py, || Ok(serde_json::to_string(&self.trainer.lock().objective.plan())?))
    }

    fn record_with(&self, py: Python, graphs: Option<Py<PyAny>>) -> PyResult<()> {
        detached(py, || {
            self.trainer.lock().record_with(recorder(graphs));
            Ok(())
        })
    }

    fn step(&self, py: Python, spent: f64) -> PyResult<()> {
        detached(py, || self.trainer.lock().step(spent))
    }

    /// `all_reduce` sums a flat gradient over all processes, in place. If it raises, the trainer is of no more use.
    fn step_together(&self, py: Python, spent: f64, all_reduce: Py<PyAny>) -> PyResult<()> {
        let raised = OnceLock::new();
        detached(py, || {
            self.trainer.lock().step_together(spent, &|gradient| {
                if raised.get().is_none()
                    && let Err(error) =
                        Python::attach(|py| all_reduce.call1(py, (Exported::in_place(gradient),)).map(drop))
                {
                    raised.get_or_init(|| error);
                }
            });
            Ok(())
        })?;
        raised.into_inner().map_or(Ok(()), Err)
    }

    /// All that is random about the next step.
    fn next_inputs(&self, py: Python) -> PyResult<BTreeMap<&'static str, Exported>> {
        detached(py, || {
            Ok(self.trainer.lock().next_inputs().into_iter().map(|(name, each)| (name, each.into())).collect())
        })
    }

    /// The gradients of the next step by name, for each loss in turn. Nothing is updated.
    fn gradients(&self, py: Python) -> PyResult<Vec<BTreeMap<String, Exported>>> {
        let export =
            |named: crate::nn::params::Tensors| named.into_iter().map(|(name, tensor)| (name, tensor.into())).collect();
        detached(py, || Ok(self.trainer.lock().gradients().into_iter().map(export).collect()))
    }

    /// The metrics of another trainer's networks on this one's data.
    fn validate(&self, py: Python, trained: &Trainer) -> PyResult<BTreeMap<&'static str, f64>> {
        detached(py, || {
            ensure!(!std::ptr::eq(self, trained), "a trainer cannot validate itself");
            self.trainer.lock().validate(&trained.trainer.lock())
        })
    }

    fn take_metrics(&self, py: Python) -> PyResult<BTreeMap<&'static str, f64>> {
        detached(py, || Ok(self.trainer.lock().take_metrics()))
    }

    fn is_finite(&self, py: Python) -> PyResult<bool> {
        detached(py, || Ok(self.trainer.lock().is_finite()))
    }

    fn snapshot(&self, py: Python) -> PyResult<Checkpoint> {
        detached(py, || Ok(self.trainer.lock().objective.snapshot()?.into()))
    }

    /// `record` is the loop's own state, as JSON. It is the saved file's history.
    fn save_state(&self, py: Python, path: PathBuf, record: &str) -> PyResult<()> {
        detached(py, || self.trainer.lock().state().save(&path, &from_str(record)?))
    }

    fn resume(&self, py: Python, state: &Checkpoint) -> PyResult<()> {
        detached(py, || self.trainer.lock().resume(&state.0.lock()))
    }
}
