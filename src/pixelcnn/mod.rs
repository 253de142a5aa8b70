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

use tch::{Kind, Tensor};

use crate::backend::threads;
use crate::error::Result;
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

    /// Log-likelihoods in nats, in fp32 and on the CPU: `[N]` f64, or f32 in the images' shape.
    /// `progress` is told the share done, and may stop the work.
    pub fn log_prob(
        &self,
        images: &Tensor,
        conditions: &Conditions,
        per_pixel: bool,
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        self.config.check_images(images)?;
        let (count, device) = (images.size()[0], self.graph.device);
        self.conditioner.check(conditions, count)?;
        let (shape, kind) = if per_pixel { (images.size(), Kind::Float) } else { (vec![count], Kind::Double) };
        let result = Tensor::empty(shape, (kind, tch::Device::Cpu));
        let widest = self.graph.features.iter().map(|features| features.width).max().unwrap_or(1);
        let each = self.config.height * self.config.width * widest;
        let (budget, threads) = if device.is_cuda() { (1 << 27, 1) } else { (SCORED_VALUES, threads::count() as i64) };
        let chunk = (budget / each).max(1) * threads;
        for start in (0..count).step_by(chunk as usize) {
            let length = chunk.min(count - start);
            let conditioning = self.conditioner.evaluate(conditions, start..start + length, Kind::Float)?;
            let batch = images.narrow(0, start, length).to_device(device).to_kind(Kind::Int64);
            let nats = self.nats(&batch, &conditioning, Mode::evaluation(Kind::Float), None);
            let nats = if per_pixel { nats } else { nats.sum_dim_intlist(&[1, 2, 3][..], false, Kind::Double) };
            result.narrow(0, start, length).copy_(&-nats);
            progress((start + length) as f64 / count as f64)?;
        }
        Ok(result)
    }
}
