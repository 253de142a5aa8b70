//! The fast recipe's discriminator where there is no frozen network: narrow, with spectral norm in place of batch norm,
//! a hinge loss on the pair, and a contrastive loss that matches each image to its caption among the batch's.

use tch::{Kind, Tensor};

use super::{Captions, Discriminator};
use crate::error::Result;
use crate::nn::conv::{Conv, Shape, Spec};
use crate::nn::dense::Linear;
use crate::nn::norm::spectral_norm;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::{self, Activation, Mode};
use crate::stackgan::generator::series;

/// Features at 128, 64, 32, 16, 8 and 4 pixels.
const WIDTHS: [i64; 6] = [16, 16, 32, 64, 96, 192];
/// Under spectral norm alone, a score moves no faster than its image does, which is too weak to catch fine detail.
const GAIN: f64 = 4.0;
/// Of the discriminator's contrastive loss.
const MATCHING_WEIGHT: f64 = 0.2;

pub struct Pixels {
    trunk: Vec<Conv>,
    /// The score and, with captions, the predicted embedding.
    heads: Vec<Linear>,
    /// For each weight, an estimate of its leading right singular vector.
    directions: Vec<Tensor>,
    /// Of the generator's contrastive loss. More buys obedience with variety.
    matching_weight: f64,
}

impl Pixels {
    /// The sides of `size` are multiples of 32, and `embedding` is the length of a caption's.
    pub fn new(scope: &Scope, size: [i64; 2], embedding: Option<i64>, matching_weight: f64) -> Result<Self> {
        let halvings = (size[0].min(size[1]) / 4).ilog2().min((size[0] | size[1]).trailing_zeros()).min(6) as usize;
        let widths = [&[3], &WIDTHS[WIDTHS.len() - halvings..]].concat();
        let places = (size[0] >> halvings) * (size[1] >> halvings);
        let outputs: Vec<i64> = std::iter::once(1).chain(embedding).collect();
        let head = |(k, &outputs): (usize, &i64)| {
            Linear::new(&scope.at("heads").at(k), places * widths[widths.len() - 1], outputs)
        };
        let direction = |(k, &width): (usize, &i64)| {
            scope.at("directions").get(&k.to_string(), &[width], Init::normal(1.0), Role::Statistic)
        };
        Ok(Self {
            matching_weight,
            trunk: series(
                &scope.at("trunk"),
                widths.windows(2).map(|pair| Spec::biased(Shape::Down, pair[0], pair[1], Activation::Leaky)),
            )?,
            heads: outputs.iter().enumerate().map(head).collect::<Result<_>>()?,
            directions: widths[1..].iter().chain(&outputs).enumerate().map(direction).collect::<Result<_>>()?,
        })
    }

    /// `[N, 1]` scores, then any `[N, D]` predicted embeddings.
    fn forward(&self, images: &Tensor, precision: Kind) -> Vec<Tensor> {
        let features = self.trunk.iter().enumerate().fold(images.shallow_clone(), |x, (index, conv)| {
            conv.forward_with(
                &x,
                None,
                &spectral_norm(&conv.weight, &self.directions[index]),
                Mode::training(precision),
            )
        });
        let features = features.flatten(1, -1).to_kind(Kind::Float) * GAIN;
        (self.trunk.len()..)
            .zip(&self.heads)
            .map(|(index, head)| head.forward_with(&features, &spectral_norm(&head.weight, &self.directions[index])))
            .collect()
    }
}

/// The plain score, plus the cosine with the caption. Without that, the embedding head would never see a generated
/// image, and the generator could satisfy it with the wrong colour.
fn scores(outputs: &[Tensor], embeddings: Option<&Tensor>) -> Tensor {
    let Some(embeddings) = embeddings else { return outputs[0].shallow_clone() };
    let cosine = (nn::unit(&outputs[1]) * nn::unit(embeddings)).sum_dim_intlist(1, true, None);
    &outputs[0] + cosine
}

impl Discriminator for Pixels {
    fn own_loss(&self, real: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let count = real[0].size()[0];
        let outputs = self.forward(&Tensor::cat(&[&real[0], &fake[0]], 0), precision);
        let both = captions.map(|captions| captions.embeddings.repeat([2, 1]));
        let scores = scores(&outputs, both.as_ref()).split(count, 0);
        let hinge = ((1f64 - &scores[0]).relu() + (&scores[1] + 1.0).relu()).mean(None);
        let Some(captions) = captions else { return hinge };
        let matching = nn::contrastive_loss(&outputs[1].narrow(0, 0, count), captions.embeddings);
        hinge + matching * MATCHING_WEIGHT
    }

    fn generator_loss(&self, _: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let outputs = self.forward(&fake[0], precision);
        let Some(captions) = captions else { return -scores(&outputs, None).mean(None) };
        let matching = nn::contrastive_loss(&outputs[1], captions.embeddings);
        let adversarial = -scores(&outputs, Some(captions.embeddings)).mean(None);
        adversarial + matching * self.matching_weight
    }
}
