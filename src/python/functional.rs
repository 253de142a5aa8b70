//! The networks as functions of a caller's own tensors, which `pixelrs.nn` wraps as modules. A network holds no more
//! than handles to its tensors, so each call builds it anew, and autograd reaches back to Python's parameters.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tch::{Device, Kind, Tensor};

use super::boundary::{Precision, detached, detached_once};
use super::checkpoint::Checkpoint;
use super::models::conditions;
use super::options::Typed;
use super::tensors::PyTensor;
use super::training::GivenColumn;
use crate::backend::shim;
use crate::error::{Result, ensure, ensure_within, invalid};
use crate::model::{Model, Network};
use crate::nn::params::{Params, Role, Source};
use crate::nn::{self, Mode};
use crate::pixelcnn::config::Condition;
use crate::pixelcnn::{self, PixelCnn};
use crate::random::{self, Purpose};
use crate::stackgan::augmentation::Augmentation;
use crate::stackgan::generator::{Generator, Stages};
use crate::text::TextEncoder;

/// A module's state at one call.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct State<'py> {
    config: Bound<'py, PyAny>,
    /// F32 and contiguous, all on one device.
    tensors: BTreeMap<String, PyTensor>,
    training: bool,
    precision: Typed<Precision>,
}

impl State<'_> {
    /// Runs `work` on the network, under the caller's gradient mode.
    fn run<N: Network<Config: Send>, T: Send>(self, work: impl FnOnce(&N, Mode) -> Result<T> + Send) -> PyResult<T> {
        let Typed(config) = self.config.extract()?;
        let precision = self.precision.0.into();
        let mode = if self.training { Mode::training(precision) } else { Mode::evaluation(precision) };
        let is_grad_enabled = shim::is_grad_enabled();
        let tensors: BTreeMap<_, _> = self.tensors.into_iter().map(|(name, tensor)| (name, tensor.0)).collect();
        // A training loop's next step needs the same memory again.
        let call = if is_grad_enabled { detached } else { detached_once };
        call(self.config.py(), move || {
            let _guard = (!is_grad_enabled).then(tch::no_grad_guard);
            let device = tensors.values().next().map_or(Device::Cpu, Tensor::device);
            work(&Model::<N>::new(config, Source::Stored(tensors), device)?.network, mode)
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewPixelCnn {
    network: pixelcnn::recipe::Options,
    /// The height, the width and the colours.
    shape: [i64; 3],
    condition: Condition,
    seed: u64,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PixelCnnOutput {
    Logits,
    LogProb,
}

/// Only a namespace, which a forked child can disable as it does the other classes.
#[pyclass(frozen)]
pub struct Functional;

#[pymethods]
impl Functional {
    /// The names of the tensors that are not trained.
    #[staticmethod]
    fn buffer_names(py: Python, checkpoint: &Checkpoint) -> PyResult<Vec<String>> {
        let params = detached(py, || {
            let stored = checkpoint.shared();
            match stored.kind.as_str() {
                PixelCnn::KIND => params_of::<PixelCnn>(&stored),
                TextEncoder::KIND => params_of::<TextEncoder>(&stored),
                Generator::KIND => params_of::<Generator>(&stored),
                Augmentation::KIND => params_of::<Augmentation>(&stored),
                other => Err(invalid!("a {other} has no module")),
            }
        })?;
        Ok(params.entries.into_iter().filter(|param| param.role == Role::Statistic).map(|param| param.name).collect())
    }

    #[staticmethod]
    fn new_pixelcnn(py: Python, options: Typed<NewPixelCnn>) -> PyResult<Checkpoint> {
        let NewPixelCnn { network, shape, condition, seed } = options.0;
        detached(py, || {
            let config = network.config(shape, condition, pixelcnn::recipe::MEDIUM);
            let model = Model::<PixelCnn>::new(config, Source::Seed(seed), Device::Cpu)?;
            pixelcnn::start::initialise(&model.network);
            Ok(model.checkpoint().into())
        })
    }

    /// `seed` is that of dropout.
    #[staticmethod]
    #[pyo3(signature = (state, images, given, *, output, seed))]
    fn pixelcnn(
        state: State,
        images: PyTensor,
        given: Option<GivenColumn>,
        output: Typed<PixelCnnOutput>,
        seed: Option<u64>,
    ) -> PyResult<PyTensor> {
        state.run(move |network: &PixelCnn, mode| {
            let size = network.config.check_images(&images.0)?;
            let images = images.0.to_kind(Kind::Int64);
            let count = images.size()[0];
            let conditions = conditions(given);
            network.conditioner.check(&conditions, count, size)?;
            let conditioning = network.conditioner.differentiable(&conditions, count, mode.precision)?;
            let noise = seed.and_then(|seed| network.dropout_noise(count, &mut random::stream(seed, Purpose::Step, 0)));
            let noise = noise.map(|noise| noise.to_device(images.device()));
            Ok(PyTensor(match output.0 {
                PixelCnnOutput::Logits => network.logits(&images, &conditioning, mode, noise.as_ref()),
                PixelCnnOutput::LogProb => -network.nats(&images, &conditioning, mode, noise.as_ref()).sum_dim_intlist(
                    &[1, 2, 3][..],
                    false,
                    None,
                ),
            }))
        })
    }

    #[staticmethod]
    fn text_encoder(state: State, captions: Vec<String>) -> PyResult<PyTensor> {
        state.run(move |network: &TextEncoder, mode| {
            Ok(PyTensor(nn::unit(&network.forward(&network.tokens_of(&captions)?, mode.precision))))
        })
    }

    #[staticmethod]
    fn generator(state: State, conditions: Option<PyTensor>, noise: PyTensor, stage: i64) -> PyResult<PyTensor> {
        state.run(move |network: &Generator, mode| {
            let conditions = conditions.map(|conditions| conditions.0);
            network.config.text.check(conditions.as_ref())?;
            let count = conditions.as_ref().unwrap_or(&noise.0).size().first().copied().unwrap_or(0);
            ensure_within("the number of images", count, 1, i64::MAX)?;
            network.config.check_noise(&noise.0, count)?;
            let embeddings = conditions.and_then(|conditions| network.standardised(&conditions));
            let stages = Stages::whole(0..=network.config.stage_index(stage)?);
            let drawn = network.forward(embeddings.as_ref(), &noise.0, &stages, mode);
            Ok(PyTensor(drawn.images[drawn.images.len() - 1].to_kind(Kind::Float)))
        })
    }

    #[staticmethod]
    fn new_augmentation(py: Python, config: &Bound<PyAny>, seed: u64) -> PyResult<Checkpoint> {
        let config = typed(config)?;
        detached(py, move || {
            Ok(Model::<Augmentation>::new(config, Source::Seed(seed), Device::Cpu)?.checkpoint().into())
        })
    }

    /// The condition, and the KL term.
    #[staticmethod]
    fn augmentation(state: State, embeddings: PyTensor, noise: PyTensor) -> PyResult<(PyTensor, Option<PyTensor>)> {
        state.run(move |network: &Augmentation, _| {
            let size = embeddings.0.size();
            let inputs = network.inputs();
            ensure!(size.len() == 2 && size[1] == inputs, "the embeddings must have shape [N, {inputs}], not {size:?}");
            let condition = network.forward(&embeddings.0, &noise.0);
            let divergence = condition.divergence().map(PyTensor);
            Ok((PyTensor(condition.value), divergence))
        })
    }
}

fn typed<T: DeserializeOwned>(object: &Bound<PyAny>) -> PyResult<T> {
    object.extract().map(|Typed(value)| value)
}

fn params_of<N: Network>(stored: &crate::checkpoint::Checkpoint) -> Result<Params> {
    Ok(Model::<N>::from_checkpoint(stored, Device::Cpu)?.params)
}
