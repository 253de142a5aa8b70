//! PixelCNN (van den Oord et al. 2016, "Pixel Recurrent Neural Networks" and "Conditional Image Generation with
//! PixelCNN Decoders"), with the logistic head of PixelCNN++ (Salimans et al. 2017).

mod architectures;
pub mod autoencoder;
pub mod conditioning;
pub mod config;
pub mod graph;
mod image_set;
pub mod objective;
pub mod recipe;
pub mod score;
pub mod start;

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::model::Network;
use crate::nn::mixture::{Mixtures, Targets};
use crate::nn::neighbourhood::{self, Description};
use crate::nn::params::{Init, Role, Scope};
use crate::nn::tap_sum::Finish;
use crate::nn::{self, Activation, Mode};
use crate::random::{self, Stream};
use conditioning::{Conditioner, Conditioning};
use config::Config;
use graph::Graph;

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
            // Each operation is rounded once, so every processor and every release of libtorch gives the same bits.
            let places = Tensor::arange(levels, (Kind::Double, self.graph.device));
            (places * ((high - low) / (levels - 1) as f64) + low).to_kind(Kind::Float).repeat([colours]).unsqueeze(1)
        });
        Tensor::cat(&scaled.iter().chain(&self.embedding).collect::<Vec<_>>(), 1)
    }

    /// `[N, H, W, colours * features]`, from int64 `images`.
    fn embed(&self, images: &Tensor, precision: Kind) -> Tensor {
        let Config { colours, levels, .. } = self.config;
        let (count, height, width, _) = images.size4().expect("a batch of images");
        let rows = images + Tensor::arange(colours, (Kind::Int64, images.device())) * levels;
        nn::look_up(&self.input_table(), &rows.reshape(-1)).view([count, height, width, -1]).to_kind(precision)
    }

    /// The graph's pixels and context, and the frames of a residual mixture.
    fn inputs(&self, images: &Tensor, precision: Kind) -> ((Tensor, Option<Tensor>), Option<Tensor>) {
        if !self.config.residual {
            return ((self.embed(images, precision), None), None);
        }
        let Description { pixels, context, frames } = neighbourhood::describe(images, self.config.levels, precision);
        ((pixels, Some(context)), Some(frames))
    }

    /// For `count` images, on the CPU; none for a model without dropout.
    pub fn dropout_noise(&self, count: i64, rng: &mut Stream) -> Option<Tensor> {
        let Config { layers, height, width, channels, dropout, .. } = self.config;
        (dropout > 0.0).then(|| random::bytes(rng, &[layers, height * width + count, channels]))
    }

    /// Negative log-likelihoods of int64 `images` in f32, `[N, H, W, ..]`, which add up to those of the pixels.
    /// Dropout is on where there is `noise` from `dropout_noise`.
    pub fn nats(&self, images: &Tensor, conditioning: &Conditioning, mode: Mode, noise: Option<&Tensor>) -> Tensor {
        self.loss(images, conditioning, mode, noise, Unit::Any)
    }

    /// Of each sub-pixel, given all earlier ones, and with no gradient.
    pub fn nats_by_value(&self, images: &Tensor, conditioning: &Conditioning, mode: Mode) -> Tensor {
        tch::no_grad(|| self.loss(images, conditioning, mode, None, Unit::Value))
    }

    fn loss(
        &self,
        images: &Tensor,
        conditioning: &Conditioning,
        mode: Mode,
        noise: Option<&Tensor>,
        unit: Unit,
    ) -> Tensor {
        let images = images.contiguous();
        let (inputs, frames) = self.inputs(&images, mode.precision);
        let finish = match self.config.mixture() {
            Some(mixture) => Finish::Mixture(Targets { mixture, images, frames, by_colour: unit == Unit::Value }),
            None => Finish::CrossEntropy(images),
        };
        self.graph.forward(inputs, conditioning, finish, mode, noise)
    }

    /// `[N, H, W, colours, levels]`, f32: the logits of each sub-pixel of int64 `images`, given all earlier ones.
    pub fn logits(&self, images: &Tensor, conditioning: &Conditioning, mode: Mode, noise: Option<&Tensor>) -> Tensor {
        let (inputs, frames) = self.inputs(images, mode.precision);
        let finish = Finish::Activate(Activation::Identity);
        let outputs = self.graph.forward(inputs, conditioning, finish, mode, noise).to_kind(Kind::Float);
        let Some(mixture) = self.config.mixture() else { return outputs.unflatten(3, [self.config.colours, -1]) };
        let mixtures = Mixtures::new(mixture, &outputs, frames.as_ref());
        Tensor::stack(&Vec::from_iter((0..mixture.colours).map(|colour| mixtures.logits(images, colour))), 3)
    }
}

/// What a loss must give nats for.
#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Value,
    /// A value or a pixel, whichever is quicker.
    Any,
}

/// The mean nats of one value in each of `images`, from what `PixelCnn::nats` gave for them.
pub fn mean_nats(nats: &Tensor, images: &Tensor) -> Tensor {
    nats.sum_dim_intlist(&[1, 2, 3][..], false, None) / (images.numel() as i64 / images.size()[0]) as f64
}
