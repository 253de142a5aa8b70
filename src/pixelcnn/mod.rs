//! PixelCNN (van den Oord et al. 2016, "Pixel Recurrent Neural Networks" and "Conditional Image Generation with
//! PixelCNN Decoders"), with the logistic head of PixelCNN++ (Salimans et al. 2017).

mod architectures;
pub mod autoencoder;
pub mod conditioning;
pub mod config;
pub mod graph;
mod image_set;
pub mod logistic;
pub mod objective;
pub mod recipe;
pub mod score;

use tch::{Kind, Tensor};

use crate::error::Result;
use crate::model::Network;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::tap_sum::Finish;
use crate::nn::{self, Activation, Mode};
use crate::random::{self, Stream};
use conditioning::{Conditioner, Conditioning};
use config::{Config, Head};
use graph::Graph;
use logistic::Mixture;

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
        let Config { colours, levels, .. } = self.config;
        let (count, height, width, _) = images.size4().expect("a batch of images");
        let rows = images + Tensor::arange(colours, (Kind::Int64, images.device())) * levels;
        nn::look_up(&self.input_table(), &rows.reshape(-1)).view([count, height, width, -1]).to_kind(precision)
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
}
