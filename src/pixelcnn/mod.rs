//! PixelCNN (van den Oord et al. 2016, "Pixel Recurrent Neural Networks" and "Conditional Image Generation with
//! PixelCNN Decoders"), with the logistic head of PixelCNN++ (Salimans et al. 2017).

mod architectures;
pub mod autoencoder;
pub mod conditioning;
pub mod config;
pub mod graph;
pub mod logistic;
pub mod objective;
pub mod recipe;

use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use crate::backend::threads;
use crate::error::{Result, ensure_returnable};
use crate::model::Network;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::tap_sum::Finish;
use crate::nn::{self, Activation, Mode};
use crate::random::{self, Stream};
use conditioning::{Conditioner, Conditioning, Conditions};
use config::{Config, Head};
use graph::Graph;
use logistic::Mixture;

/// Values of the widest layer that a CPU thread scores at once: few enough to stay in cache.
const SCORED_VALUES: i64 = 1 << 20;

pub struct PixelCnn {
    pub config: Config,
    /// `[colours * levels, embedding]`
    embedding: Option<Tensor>,
    pub graph: Graph,
    pub conditioner: Conditioner,
}

impl Network for PixelCnn {
    const KIND: &str = "pixelcnn";
    type Config = Config;

    fn new(config: &Config, scope: &Scope) -> Result<Self> {
        config.check()?;
        let table = [config.colours * config.levels, config.embedding];
        let embedding = (config.embedding > 0)
            .then(|| scope.get("embedding", &table, Init::normal(0.5), Role::Table))
            .transpose()?;
        let graph = architectures::build(config, scope)?;
        let conditioner = Conditioner::new(config, graph.conditioned_columns, &scope.at("condition"))?;
        Ok(Self { config: config.clone(), embedding, graph, conditioner })
    }
}

impl PixelCnn {
    /// The input features of each value of each colour: `[colours * levels, features]`.
    pub fn input_table(&self) -> Tensor {
        let Config { colours, levels, .. } = self.config;
        let scaled = self.config.scaled_range().map(|(low, high)| {
            Tensor::linspace(low, high, levels, (Kind::Float, self.graph.device)).repeat([colours]).unsqueeze(1)
        });
        Tensor::cat(&scaled.iter().chain(&self.embedding).collect::<Vec<_>>(), 1)
    }

    /// `[N, H, W, colours * features]`, from int64 `images`.
    fn embed(&self, images: &Tensor, precision: Kind) -> Tensor {
        let Config { height, width, colours, levels, .. } = self.config;
        let rows = images + Tensor::arange(colours, (Kind::Int64, images.device())) * levels;
        nn::look_up(&self.input_table(), &rows.reshape(-1))
            .view([images.size()[0], height, width, -1])
            .to_kind(precision)
    }

    pub fn mixture(&self) -> Option<Mixture> {
        let Config { head, mixtures, colours, levels, .. } = self.config;
        (head == Head::Logistic).then_some(Mixture { components: mixtures, colours, levels })
    }

    /// For `count` images, on the CPU; none for a model without dropout.
    pub fn dropout_noise(&self, count: i64, rng: &mut Stream) -> Option<Tensor> {
        let Config { layers, height, width, channels, dropout, .. } = self.config;
        (dropout > 0.0).then(|| random::bytes(rng, &[layers, height * width + count, channels]))
    }

    /// The head's raw outputs for int64 `images`: logits, or the mixture's parameters.
    pub fn outputs(&self, images: &Tensor, conditioning: &Conditioning, mode: Mode, noise: Option<&Tensor>) -> Tensor {
        let finish = Finish::Activate(Activation::Identity);
        self.graph.forward(self.embed(images, mode.precision), conditioning, finish, mode, noise).to_kind(Kind::Float)
    }

    /// The f32 negative log-likelihood of each sub-pixel of int64 `images`, given all earlier ones.
    /// Dropout is on where there is `noise` from `dropout_noise`.
    pub fn nats(&self, images: &Tensor, conditioning: &Conditioning, mode: Mode, noise: Option<&Tensor>) -> Tensor {
        match self.mixture() {
            Some(mixture) => mixture.nats(&self.outputs(images, conditioning, mode, noise), images),
            None => {
                let finish = Finish::CrossEntropy(images.contiguous());
                self.graph.forward(self.embed(images, mode.precision), conditioning, finish, mode, noise)
            }
        }
    }

    /// `[N, H, W, colours, levels]`, f32: the logits of each sub-pixel of int64 `images`, given all earlier ones.
    pub fn logits(&self, images: &Tensor, conditioning: &Conditioning, mode: Mode, noise: Option<&Tensor>) -> Tensor {
        let outputs = self.outputs(images, conditioning, mode, noise);
        let Some(mixture) = self.mixture() else { return outputs.unflatten(3, [self.config.colours, -1]) };
        let by_colour: Vec<Tensor> =
            (0..mixture.colours).map(|colour| mixture.logits(&outputs, images, colour)).collect();
        Tensor::stack(&by_colour, 3)
    }

    /// Log-probabilities in nats, computed in fp32, on the CPU. `progress` is told the share done, and may stop the work.
    pub fn score(
        &self,
        images: &Tensor,
        conditions: &Conditions,
        detail: Detail,
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let Config { height, width, colours, levels, mixtures, .. } = self.config;
        self.config.check_images(images)?;
        let count = images.size()[0];
        let device = self.graph.device;
        self.conditioner.check(conditions, count)?;
        let mut widest = self.graph.features.iter().map(|features| features.width).max().unwrap_or(1);
        let result = match detail {
            Detail::Images => Tensor::empty([count], (Kind::Double, Device::Cpu)),
            Detail::Values => Tensor::empty(images.size(), (Kind::Float, Device::Cpu)),
            Detail::Levels => {
                ensure_returnable(count, 4 * height * width * colours * levels)?;
                widest = widest.max(self.mixture().map_or(0, |_| levels * mixtures));
                Tensor::empty([count, height, width, colours, levels], (Kind::Float, Device::Cpu))
            }
        };
        let budget = if device.is_cuda() { 1 << 27 } else { SCORED_VALUES };
        let threads = if device.is_cuda() { 1 } else { threads::count() as i64 };
        let chunk = (budget / (height * width * widest)).max(1) * threads;
        let mode = Mode::evaluation(Kind::Float);
        for start in (0..count).step_by(chunk as usize) {
            let length = chunk.min(count - start);
            let conditioning = self.conditioner.evaluate(conditions, start..start + length, Kind::Float)?;
            let batch = images.narrow(0, start, length).to_device(device).to_kind(Kind::Int64);
            let nats = || self.nats(&batch, &conditioning, mode, None);
            result.narrow(0, start, length).copy_(&match detail {
                Detail::Images => -nats().sum_dim_intlist(&[1, 2, 3][..], false, Kind::Double),
                Detail::Values => -nats(),
                Detail::Levels => self.logits(&batch, &conditioning, mode, None).log_softmax(-1, None),
            });
            progress((start + length) as f64 / count as f64)?;
        }
        Ok(result)
    }
}

/// What `PixelCnn::score` gives a log-probability for.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    /// `[N]`, f64
    Images,
    /// Each value of the images, given the earlier ones: f32 in their shape.
    Values,
    /// Every level that each value could have had: `[N, H, W, colours, levels]`, f32.
    Levels,
}
