//! Checkpoints and trained models. Their weights never change, so models share a checkpoint's tensors.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use tch::{Kind, Tensor};

use super::arrays::{Array, Exported};
use super::boundary::{Guarded, detached, device, precision, with_progress};
use super::recorder::recorder;
use crate::features::FeatureNetwork;
use crate::model::{Model, Network};
use crate::pixelcnn::conditioning::Conditions;
use crate::sample::{self, Sampler, SamplingOptions};
use crate::stackgan::recipe::Scale;
use crate::{checkpoint, pixelcnn, stackgan, text};

#[pyclass(frozen)]
pub struct Checkpoint(pub Guarded<checkpoint::Checkpoint>);

impl From<checkpoint::Checkpoint> for Checkpoint {
    fn from(checkpoint: checkpoint::Checkpoint) -> Self {
        Self(Guarded::new(checkpoint))
    }
}

impl Checkpoint {
    fn model<N: Network + Send>(&self, py: Python, cuda: Option<usize>) -> PyResult<Model<N>>
    where
        N::Config: Send,
    {
        detached(py, || Model::from_checkpoint(&self.0.lock(), device(cuda)))
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python, kind: &str, config: &str, arrays: BTreeMap<String, Array>) -> PyResult<Self> {
        detached(py, || {
            let tensors =
                arrays.iter().map(|(name, array)| (name.clone(), array.tensor().to_kind(Kind::Float).copy())).collect();
            Ok(checkpoint::Checkpoint::new(kind, &serde_json::from_str::<serde_json::Value>(config)?, tensors).into())
        })
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, || Ok(checkpoint::Checkpoint::load(&path)?.into()))
    }

    fn save(&self, py: Python, path: PathBuf, history: &str) -> PyResult<()> {
        detached(py, || self.0.lock().save(&path, &serde_json::from_str(history)?))
    }

    fn kind(&self, py: Python) -> PyResult<String> {
        detached(py, || Ok(self.0.lock().kind.clone()))
    }

    /// The kind, the configuration and history as JSON, and the number of stored values.
    fn describe(&self, py: Python) -> PyResult<(String, String, String, usize)> {
        detached(py, || {
            let stored = self.0.lock();
            Ok((
                stored.kind.clone(),
                stored.config.to_string(),
                stored.history.to_string(),
                stored.tensors.values().map(Tensor::numel).sum(),
            ))
        })
    }

    /// Copies of the tensors.
    fn arrays(&self, py: Python) -> PyResult<BTreeMap<String, Exported>> {
        detached(py, || {
            Ok(self.0.lock().tensors.iter().map(|(name, tensor)| (name.clone(), tensor.copy().into())).collect())
        })
    }
}

#[derive(FromPyObject)]
pub enum GivenConditions {
    Values(Array),
    Captions(Vec<String>),
}

pub fn conditions(given: &Option<GivenConditions>) -> Conditions {
    match given {
        None => Conditions::None,
        Some(GivenConditions::Values(values)) => Conditions::Values(values.tensor()),
        Some(GivenConditions::Captions(captions)) => Conditions::Captions(captions.clone()),
    }
}

/// The native, the tensor and the persistent sampler are each lowered on first use.
#[pyclass(frozen)]
pub struct PixelCnn(Guarded<(pixelcnn::PixelCnn, [OnceCell<Sampler>; 3])>);

#[pymethods]
impl PixelCnn {
    #[new]
    fn new(py: Python, checkpoint: &Checkpoint, cuda: Option<usize>) -> PyResult<Self> {
        Ok(Self(Guarded::new((checkpoint.model(py, cuda)?.network, Default::default()))))
    }

    #[allow(clippy::too_many_arguments)]
    fn sample(
        &self,
        py: Python,
        count: i64,
        given: Option<GivenConditions>,
        known: Option<(Array, Array)>,
        drawing: (f64, Option<i64>),
        seed: u64,
        backend: &str,
        graphs: Option<Py<PyAny>>,
        report: Py<PyAny>,
    ) -> PyResult<Exported> {
        with_progress(py, &report, |progress| {
            let (model, samplers) = &*self.0.lock();
            let sampler = match backend {
                "native" => samplers[0].get_or_init(|| Sampler::native(model)),
                "tensor" => samplers[1].get_or_init(|| Sampler::on(model, None)),
                _ => match samplers[2].get() {
                    Some(sampler) => sampler,
                    None => {
                        let sampler = Sampler::persistent(model, sample::persistent::on_gpu(model.graph.device)?)?;
                        samplers[2].get_or_init(|| sampler)
                    }
                },
            };
            let recorder = &|| recorder(graphs.as_ref().map(|graphs| Python::attach(|py| graphs.clone_ref(py))));
            let known = known.as_ref().map(|(images, mask)| (images.tensor(), mask.tensor()));
            let (conditions, known) = (&conditions(&given), known.as_ref().map(|(images, mask)| (images, mask)));
            let request = sample::Request {
                count,
                seed,
                drawing: SamplingOptions::new(drawing.0, drawing.1)?,
                conditions,
                known,
                recorder,
            };
            Ok(sampler.sample(model, &request, progress)?.into())
        })
    }

    fn log_prob(
        &self,
        py: Python,
        images: Array,
        given: Option<GivenConditions>,
        per_pixel: bool,
        report: Py<PyAny>,
    ) -> PyResult<Exported> {
        with_progress(py, &report, |progress| {
            Ok(self.0.lock().0.log_prob(&images.tensor(), &conditions(&given), per_pixel, progress)?.into())
        })
    }

    /// Refuses a caption of which no word is known.
    fn check_captions(&self, py: Python, captions: Vec<String>) -> PyResult<()> {
        detached(py, || self.0.lock().0.conditioner.text.iter().try_for_each(|text| text.check(&captions)))
    }

    fn receptive_field(&self, py: Python, y: i64, x: i64) -> PyResult<Vec<(i64, i64)>> {
        detached(py, || {
            let model = &self.0.lock().0;
            Ok(Vec::from_iter(model.graph.receptive_field((y, x), model.config.width)))
        })
    }

    /// The uniform numbers that `sample` draws with.
    #[staticmethod]
    fn noise(py: Python, seed: u64, count: i64, shape: [i64; 3]) -> PyResult<Exported> {
        detached(py, || Ok(sample::noise(seed, 0..count, shape).into()))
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

    fn encode(&self, py: Python, images: Array, report: Py<PyAny>) -> PyResult<Exported> {
        with_progress(py, &report, |progress| Ok(self.0.lock().network.encode(&images.tensor(), progress)?.into()))
    }

    fn decode(&self, py: Python, codes: Array, report: Py<PyAny>) -> PyResult<Exported> {
        with_progress(py, &report, |progress| Ok(self.0.lock().network.decode(&codes.tensor(), progress)?.into()))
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

    /// Of all the words of `captions`.
    fn unknown_share(&self, py: Python, captions: Vec<String>) -> PyResult<f64> {
        detached(py, || Ok(self.0.lock().config.vocabulary.unknown_share(&captions)))
    }

    fn extended(&self, py: Python, captions: Vec<String>) -> PyResult<Checkpoint> {
        detached(py, || Ok(self.0.lock().extended(&captions)?.checkpoint().into()))
    }

    /// With `checked`, a caption of which no word is known is an error.
    fn embed(
        &self,
        py: Python,
        captions: Vec<String>,
        checked: bool,
        kind: &str,
        report: Py<PyAny>,
    ) -> PyResult<Exported> {
        with_progress(py, &report, |progress| {
            let encoder = &self.0.lock().network;
            encoder.check(if checked { &captions } else { &[] })?;
            Ok(encoder.embed(&captions, precision(kind)?, progress)?.into())
        })
    }
}

#[derive(FromPyObject)]
enum GivenNoise {
    Seed(u64),
    Values(Array),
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

    #[allow(clippy::too_many_arguments)]
    fn sample(
        &self,
        py: Python,
        conditions: Option<Array>,
        each: i64,
        noise: GivenNoise,
        truncation: f64,
        stage: i64,
        kind: &str,
        report: Py<PyAny>,
    ) -> PyResult<Exported> {
        with_progress(py, &report, |progress| {
            let conditions = conditions.as_ref().map(Array::tensor);
            let noise = match &noise {
                GivenNoise::Seed(seed) => stackgan::Noise::Seed(*seed),
                GivenNoise::Values(values) => stackgan::Noise::Given(values.tensor()),
            };
            let precision = precision(kind)?;
            let request =
                stackgan::Request { conditions: conditions.as_ref(), each, noise, truncation, stage, precision };
            Ok(self.0.lock().sample(&request, progress)?.into())
        })
    }

    fn condition(&self, py: Python, conditions: Array) -> PyResult<[Exported; 2]> {
        detached(py, || Ok(self.0.lock().condition(&conditions.tensor())?.map(Exported::from)))
    }

    /// Each stage's height and width, and the length of one image's noise.
    fn layout(&self, py: Python) -> PyResult<(Vec<[i64; 2]>, i64)> {
        detached(py, || {
            let config = &self.0.lock().config;
            Ok((config.sizes(), config.noise_size()))
        })
    }

    /// Refuses a size that the recipe, or the generator to start from, cannot draw.
    #[staticmethod]
    fn check_options(py: Python, options: &str, start: Option<&Checkpoint>) -> PyResult<()> {
        detached(py, || {
            let earlier = start.map(|start| serde_json::from_value(start.0.lock().config.clone())).transpose()?;
            stackgan::start::config_for(&serde_json::from_str(options)?, Scale::Small, earlier.as_ref())?.check_size()
        })
    }

    #[staticmethod]
    fn check_features(py: Python, features: &Checkpoint) -> PyResult<()> {
        detached(py, || FeatureNetwork::new(features.0.lock().tensors_under(""), tch::Device::Cpu).map(drop))
    }

    #[staticmethod]
    fn sketch_size(py: Python, options: &str) -> PyResult<[i64; 2]> {
        detached(py, || Ok(serde_json::from_str::<stackgan::recipe::Options>(options)?.config(Scale::Small).sizes()[0]))
    }

    /// The normal numbers that `sample` draws with.
    #[staticmethod]
    fn noise(py: Python, seed: u64, count: i64, size: i64) -> PyResult<Exported> {
        detached(py, || Ok(stackgan::noise(seed, 0..count, size).into()))
    }
}
