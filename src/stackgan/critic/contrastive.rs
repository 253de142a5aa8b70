//! The fast recipe's discriminator: narrow, with spectral norm in place of batch norm, a hinge loss on the image, and
//! a contrastive loss that matches each image to its caption among the batch's.

use tch::{Kind, Tensor};

use super::{Captions, Critic};
use crate::error::Result;
use crate::nn::conv::{Conv, Shape, Spec};
use crate::nn::dense::Linear;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::{self, Activation, Mode};
use crate::stackgan::config::Config;
use crate::stackgan::generator::series;

/// Features at 128, 64, 32, 16, 8 and 4 pixels.
const WIDTHS: [i64; 6] = [16, 16, 32, 64, 128, 192];

pub struct Contrastive {
    trunk: Vec<Conv>,
    /// The score, then the predicted embedding.
    head: Linear,
    /// For each weight, an estimate of its leading right singular vector.
    directions: Vec<Tensor>,
}

impl Contrastive {
    pub fn new(scope: &Scope, config: &Config, size: i64) -> Result<Self> {
        let widths = [&[3], &WIDTHS[WIDTHS.len() - (size / 4).ilog2() as usize..]].concat();
        let outputs = 1 + config.text.size().unwrap_or(0);
        let direction = |(k, &width): (usize, &i64)| {
            scope.at("directions").get(&k.to_string(), &[width], Init::normal(1.0), Role::Statistic)
        };
        Ok(Self {
            trunk: series(
                &scope.at("trunk"),
                widths.windows(2).map(|pair| Spec::biased(Shape::Down, pair[0], pair[1], Activation::Leaky)),
            )?,
            head: Linear::new(&scope.at("head"), 16 * widths[widths.len() - 1], outputs)?,
            directions: widths[1..].iter().chain([&outputs]).enumerate().map(direction).collect::<Result<_>>()?,
        })
    }

    /// `weight` over its largest singular value, after one more round of power iteration.
    fn spectral(&self, index: usize, weight: &Tensor) -> Tensor {
        let matrix = weight.flatten(0, -2);
        let left = tch::no_grad(|| nn::unit(&matrix.mv(&self.directions[index])));
        let right = matrix.tr().mv(&left);
        self.directions[index].shallow_clone().copy_(&nn::unit(&right.detach()));
        weight * right.dot(&right).rsqrt()
    }

    /// `[N]` scores and `[N, D]` predicted embeddings.
    fn forward(&self, images: &Tensor, precision: Kind) -> (Tensor, Tensor) {
        let features = self.trunk.iter().enumerate().fold(images.shallow_clone(), |x, (index, conv)| {
            conv.forward_with(&x, None, &self.spectral(index, &conv.weight), Mode::training(precision))
        });
        let outputs = self
            .head
            .forward_with(&features.flatten(1, -1), &self.spectral(self.trunk.len(), &self.head.weight))
            .to_kind(Kind::Float);
        (outputs.select(1, 0), outputs.slice(1, 1, None, 1))
    }
}

impl Critic for Contrastive {
    fn own_loss(&self, real: &Tensor, fake: &Tensor, captions: Option<Captions>, precision: Kind) -> Tensor {
        let (count, (scores, predicted)) = (real.size()[0], self.forward(&Tensor::cat(&[real, fake], 0), precision));
        let hinge =
            ((1f64 - scores.narrow(0, 0, count)).relu() + (scores.narrow(0, count, count) + 1.0).relu()).mean(None);
        captions.iter().fold(hinge, |loss, captions| {
            loss + nn::contrastive_loss(&predicted.narrow(0, 0, count), captions.embeddings)
        })
    }

    fn generator_loss(&self, fake: &Tensor, captions: Option<Captions>, precision: Kind) -> Tensor {
        let (scores, predicted) = self.forward(fake, precision);
        captions.iter().fold(-scores.mean(None), |loss, captions| {
            loss + nn::contrastive_loss(&predicted, captions.embeddings) * 0.5
        })
    }
}
