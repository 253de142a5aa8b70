//! Trained models, whose weights never change.

use std::cell::{Cell, OnceCell};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde::Deserialize;

use super::boundary::{Guarded, Precision, detached, with_progress};
use super::checkpoint::Checkpoint;
use super::options::{Plain, Typed};
use super::recorder::recorder;
use super::tensors::PyTensor;
use super::training::{GivenColumn, RunOptions};
use crate::codec::{self, Codec};
use crate::error::{Result, invalid};
use crate::features::FeatureNetwork;
use crate::model::Model;
use crate::nn::params::Params;
use crate::pixelcnn::conditioning::Conditions;
use crate::sample::{self, Sampler, SamplingOptions};
use crate::stackgan::recipe::Scale;
use crate::{pixelcnn, stackgan, text};

pub fn conditions(given: Option<GivenColumn>) -> Conditions {
    match given {
        None => Conditions::None,
        Some(GivenColumn::Tensor(values)) => Conditions::Values(values.0),
        Some(GivenColumn::Texts(captions)) => Conditions::Captions(captions),
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Backend {
    #[default]
    Native,
    Tensor,
    Kernel,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PixelCnnRequest {
    count: i64,
    /// By default the training size.
    size: Option<[i64; 2]>,
    seed: u64,
    temperature: f64,
    top_k: Option<i64>,
    #[serde(default)]
    backend: Backend,
}

struct WithSamplers {
    network: pixelcnn::PixelCnn,
    params: Params,
    fingerprint: OnceCell<u16>,
    /// By `Backend`: the one for the latest size.
    samplers: [Cell<Option<Sampler>>; 3],
}

impl WithSamplers {
    fn codec(&self) -> Result<Codec<'_>> {
        Codec::new(&self.network, *self.fingerprint.get_or_init(|| codec::fingerprint(&self.params)))
    }

    fn with_sampler<T>(&self, backend: Backend, size: [i64; 2], work: impl FnOnce(&Sampler) -> Result<T>) -> Result<T> {
        let network = &self.network;
        let cell = &self.samplers[backend as usize];
        let sampler = match (cell.take().filter(|sampler| sampler.size() == size), backend) {
            (Some(sampler), _) => sampler,
            (_, Backend::Native) => Sampler::native(network, size)?,
            (_, Backend::Tensor) => Sampler::on(network, size, None)?,
            (_, Backend::Kernel) => {
                Sampler::persistent(network, size, sample::persistent::on_gpu(network.graph.device)?)?
            }
        };
        let outcome = work(&sampler);
        cell.set(Some(sampler));
        outcome
    }
}

#[pyclass(frozen)]
pub struct PixelCnn(Guarded<WithSamplers>);

#[pymethods]
impl PixelCnn {
    #[new]
    fn new(py: Python, checkpoint: &Checkpoint, cuda: Option<usize>) -> PyResult<Self> {
        let Model { network, params, .. } = checkpoint.model(py, cuda)?;
        let fingerprint = OnceCell::new();
        Ok(Self(Guarded::new(WithSamplers { network, params, fingerprint, samplers: Default::default() })))
    }

    /// Refuses an option of the wrong type, before any data is read.
    #[staticmethod]
    fn check_options(_options: Typed<pixelcnn::recipe::Options>) {}

    /// How often a run with these options sees each example.
    #[staticmethod]
    fn planned_epochs(
        options: Typed<pixelcnn::recipe::Options>,
        extent: Typed<pixelcnn::recipe::Extent>,
        run: Typed<RunOptions>,
    ) -> f64 {
        options.0.epochs(extent.0, &run.0.into())
    }

    /// `known` is images, and the mask of the values to keep.
    #[pyo3(signature = (request, *, given=None, known=None, graphs=None, report=None))]
    fn sample(
        &self,
        py: Python,
        request: Typed<PixelCnnRequest>,
        given: Option<GivenColumn>,
        known: Option<(PyTensor, PyTensor)>,
        graphs: Option<Py<PyAny>>,
        report: Option<Py<PyAny>>,
    ) -> PyResult<PyTensor> {
        let PixelCnnRequest { count, size, seed, temperature, top_k, backend } = request.0;
        with_progress(py, report, move |progress| {
            let model = self.0.lock();
            let request = sample::Request {
                count,
                seed,
                options: SamplingOptions::new(temperature, top_k)?,
                conditions: &conditions(given),
                known: known.as_ref().map(|(images, mask)| (&images.0, &mask.0)),
                recorder: &|| recorder(graphs.as_ref().map(|graphs| Python::attach(|py| graphs.clone_ref(py)))),
            };
            let size = size.unwrap_or(model.network.config.size());
            model
                .with_sampler(backend, size, |sampler| sampler.sample(&model.network, &request, progress).map(PyTensor))
        })
    }

    #[pyo3(signature = (images, given, *, detail, report=None))]
    fn score(
        &self,
        py: Python,
        images: PyTensor,
        given: Option<GivenColumn>,
        detail: Typed<pixelcnn::score::Detail>,
        report: Option<Py<PyAny>>,
    ) -> PyResult<PyTensor> {
        with_progress(py, report, move |progress| {
            self.0.lock().network.score(&images.0, &conditions(given), detail.0, progress).map(PyTensor)
        })
    }

    fn compress(
        &self,
        py: Python,
        images: PyTensor,
        given: Option<GivenColumn>,
        report: Option<Py<PyAny>>,
    ) -> PyResult<Vec<Vec<u8>>> {
        with_progress(py, report, move |progress| {
            let model = self.0.lock();
            let codec = model.codec()?;
            let size = model.network.config.check_images(&images.0)?;
            model.with_sampler(Backend::Native, size, |sampler| {
                codec.compress(sampler, &images.0, &conditions(given), progress)
            })
        })
    }

    /// Each stream's height and width. Refuses one that is damaged or another model's, and a model that has no codec.
    fn stream_sizes(&self, py: Python, streams: Vec<PyBackedBytes>) -> PyResult<Vec<(i64, i64)>> {
        detached(py, || {
            let model = self.0.lock();
            let codec = model.codec()?;
            let size = |(index, stream): (usize, &PyBackedBytes)| match codec.header(stream) {
                Err(error) if streams.len() > 1 => Err(invalid!("stream {index}: {error}")),
                header => Ok(header?.size.into()),
            };
            streams.iter().enumerate().map(size).collect()
        })
    }

    /// The streams all have `size`.
    fn decompress(
        &self,
        py: Python,
        streams: Vec<PyBackedBytes>,
        size: [i64; 2],
        given: Option<GivenColumn>,
        report: Option<Py<PyAny>>,
    ) -> PyResult<PyTensor> {
        with_progress(py, report, move |progress| {
            let model = self.0.lock();
            let codec = model.codec()?;
            let streams: Vec<&[u8]> = streams.iter().map(|stream| &stream[..]).collect();
            let decode = |sampler: &Sampler| codec.decompress(sampler, &streams, &conditions(given), progress);
            model.with_sampler(Backend::Native, size, decode).map(PyTensor)
        })
    }

    /// Refuses a caption of which no word is known.
    fn check_captions(&self, py: Python, captions: Vec<String>) -> PyResult<()> {
        detached(py, || self.0.lock().network.conditioner.text.iter().try_for_each(|text| text.check(&captions)))
    }

    fn receptive_field(&self, py: Python, y: i64, x: i64) -> PyResult<Vec<(i64, i64)>> {
        detached(py, || {
            let network = &self.0.lock().network;
            Ok(Vec::from_iter(network.graph.receptive_field((y, x), network.config.width)))
        })
    }

    /// The uniform numbers that `sample` draws with.
    #[staticmethod]
    fn noise(py: Python, seed: u64, count: i64, shape: [i64; 3]) -> PyResult<PyTensor> {
        detached(py, || Ok(PyTensor(sample::noise(seed, 0..count, shape))))
    }
}

#[pyclass(frozen)]
pub struct Autoencoder(Guarded<Model<pixelcnn::autoencoder::Autoencoder>>);

#[pymethods]
impl Autoencoder {
    #[new]
    fn new(py: Python, checkpoint: &Checkpoint, cuda: Option<usize>) -> PyResult<Self> {
        Ok(Self(Guarded::new(checkpoint.model(py, cuda)?)))
    }

    fn encode(&self, py: Python, images: PyTensor, report: Option<Py<PyAny>>) -> PyResult<PyTensor> {
        with_progress(py, report, move |progress| self.0.lock().network.encode(&images.0, progress).map(PyTensor))
    }

    fn decode(&self, py: Python, codes: PyTensor, report: Option<Py<PyAny>>) -> PyResult<PyTensor> {
        with_progress(py, report, move |progress| self.0.lock().network.decode(&codes.0, progress).map(PyTensor))
    }

    fn decoder(&self, py: Python) -> PyResult<Option<Checkpoint>> {
        detached(py, || Ok(self.0.lock().decoder().map(Checkpoint::from)))
    }
}

#[pyclass(frozen)]
pub struct TextEncoder(Guarded<Model<text::TextEncoder>>);

#[pymethods]
impl TextEncoder {
    #[new]
    fn new(py: Python, checkpoint: &Checkpoint, cuda: Option<usize>) -> PyResult<Self> {
        Ok(Self(Guarded::new(checkpoint.model(py, cuda)?)))
    }

    /// The architecture that a call with these options trains.
    #[staticmethod]
    fn arch_for(options: Typed<text::objective::Options>) -> Plain {
        Plain::of(&options.0.arch())
    }

    /// How often a run with these options sees each of its `examples`.
    #[staticmethod]
    fn planned_epochs(options: Typed<text::objective::Options>, examples: usize, run: Typed<RunOptions>) -> f64 {
        options.0.epochs(examples, &run.0.into())
    }

    /// Refuses a caption that no encoder takes.
    #[staticmethod]
    fn check_lengths(captions: Vec<String>) -> PyResult<()> {
        Ok(captions.iter().try_for_each(|caption| text::check_length(caption))?)
    }

    /// Of all the words of `captions`.
    fn unknown_share(&self, py: Python, captions: Vec<String>) -> PyResult<f64> {
        detached(py, || Ok(self.0.lock().config.vocabulary.unknown_share(&captions)))
    }

    fn extended(&self, py: Python, captions: Vec<String>) -> PyResult<Checkpoint> {
        detached(py, || Ok(self.0.lock().extended(&captions)?.checkpoint().into()))
    }

    /// With `checked`, a caption of which no word is known is an error.
    #[pyo3(signature = (captions, *, checked, precision, report))]
    fn embed(
        &self,
        py: Python,
        captions: Vec<String>,
        checked: bool,
        precision: Typed<Precision>,
        report: Option<Py<PyAny>>,
    ) -> PyResult<PyTensor> {
        with_progress(py, report, |progress| {
            let encoder = &self.0.lock().network;
            if checked {
                encoder.check(&captions)?;
            }
            encoder.embed(&captions, precision.0.into(), progress).map(PyTensor::on_cpu)
        })
    }
}

#[derive(FromPyObject)]
enum GivenNoise {
    Values(PyTensor),
    Seed(u64),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StackGanRequest {
    each: i64,
    truncation: f64,
    stage: i64,
    precision: Precision,
}

#[pyclass(frozen)]
pub struct StackGan(Guarded<Model<stackgan::generator::Generator>>);

#[pymethods]
impl StackGan {
    #[new]
    fn new(py: Python, checkpoint: &Checkpoint, cuda: Option<usize>) -> PyResult<Self> {
        Ok(Self(Guarded::new(checkpoint.model(py, cuda)?)))
    }

    fn text_encoder(&self, py: Python) -> PyResult<Option<Checkpoint>> {
        detached(py, || Ok(self.0.lock().text_encoder().map(Checkpoint::from)))
    }

    #[pyo3(signature = (request, *, conditions, noise, report))]
    fn sample(
        &self,
        py: Python,
        request: Typed<StackGanRequest>,
        conditions: Option<PyTensor>,
        noise: GivenNoise,
        report: Option<Py<PyAny>>,
    ) -> PyResult<PyTensor> {
        let StackGanRequest { each, truncation, stage, precision } = request.0;
        with_progress(py, report, move |progress| {
            let noise = match noise {
                GivenNoise::Seed(seed) => stackgan::Noise::Seed(seed),
                GivenNoise::Values(values) => stackgan::Noise::Given(values.0),
            };
            let conditions = conditions.as_ref().map(|conditions| &conditions.0);
            let request = stackgan::Request { conditions, each, noise, truncation, stage, precision: precision.into() };
            self.0.lock().sample(&request, progress).map(PyTensor)
        })
    }

    fn condition(&self, py: Python, conditions: PyTensor) -> PyResult<[PyTensor; 2]> {
        detached(py, move || Ok(self.0.lock().condition(&conditions.0)?.map(PyTensor::on_cpu)))
    }

    /// Each stage's height and width, and the length of one image's noise.
    fn layout(&self, py: Python) -> PyResult<(Vec<[i64; 2]>, i64)> {
        detached(py, || {
            let config = &self.0.lock().config;
            Ok((config.sizes(), config.noise_size()))
        })
    }

    /// The generator's options as a call would settle them, and its sketch's size. Refuses those that cannot be.
    #[staticmethod]
    fn resolve(
        py: Python,
        options: Typed<stackgan::recipe::Options>,
        start: Option<&Checkpoint>,
    ) -> PyResult<(Plain, [i64; 2])> {
        detached(py, || {
            let earlier = start.map(|start| serde_json::from_value(start.shared().config)).transpose()?;
            let config = stackgan::start::config_for(&options.0, Scale::Small, earlier.as_ref())?;
            Ok((Plain::of(&options.0.with_network(&config)), config.sizes()[0]))
        })
    }

    #[staticmethod]
    fn check_features(py: Python, features: &Checkpoint) -> PyResult<()> {
        detached(py, || FeatureNetwork::new(features.shared().tensors, tch::Device::Cpu).map(drop))
    }

    /// The normal numbers that `sample` draws with.
    #[staticmethod]
    fn noise(py: Python, seed: u64, count: i64, size: i64) -> PyResult<PyTensor> {
        detached(py, || Ok(PyTensor(stackgan::noise(seed, 0..count, size))))
    }
}
