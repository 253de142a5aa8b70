//! The papers' discriminators and cross-entropy losses. A mismatched pair is a real image with its neighbour's
//! caption, which reuses the real image's features.

use tch::{Kind, Tensor};

use super::{Captions, Discriminator};
use crate::error::Result;
use crate::nn::Activation::Leaky;
use crate::nn::conv::{Conv, Shape, Spec};
use crate::nn::dense::Linear;
use crate::nn::params::Scope;
use crate::nn::{Mode, activate};
use crate::stackgan::config::{Arch, Config};
use crate::stackgan::generator::{normalised, series, through, weight_init};

/// The first layer's width.
const WIDTH: i64 = 64;

/// What a head should answer. A mismatched pair counts as fake.
#[derive(Clone, Copy)]
enum Label {
    Real,
    Fake,
}

pub struct Published {
    arch: Arch,
    trunk: Vec<Conv>,
    /// V1 reduces the embedding itself, where V2 takes the generator's mean.
    reduce: Option<Linear>,
    /// Fuses the tiled text with the 4x4 features, and scores them.
    conditional: Option<(Conv, Linear)>,
    unconditional: Option<Linear>,
}

impl Published {
    pub fn new(scope: &Scope, config: &Config, size: i64) -> Result<Self> {
        let init = weight_init(config);
        let is_v1 = config.arch == Arch::V1;
        let top = 8 * WIDTH;
        let block = |shape, inputs, outputs| normalised(config, shape, inputs, outputs, Leaky);
        let downs = (size / 4).ilog2();
        let first = Spec { norm: None, ..block(Shape::Down, 3, WIDTH) };
        let halving = (1..downs).map(|k| block(Shape::Down, WIDTH << (k - 1), WIDTH << k));
        let narrowing = (4..downs).rev().map(|k| block(Shape::Same, WIDTH << k, WIDTH << (k - 1)));
        let logit = |name| Linear::with_init(&scope.at(name), 16 * top, 1, init);
        let fuse =
            Spec { condition: config.condition, ..block(if is_v1 { Shape::Pointwise } else { Shape::Same }, top, top) };
        let embedding = config.text.size();
        Ok(Self {
            arch: config.arch,
            trunk: series(&scope.at("trunk"), std::iter::once(first).chain(halving).chain(narrowing))?,
            reduce: match embedding {
                Some(size) if is_v1 => Some(Linear::with_init(&scope.at("reduce"), size, config.condition, init)?),
                _ => None,
            },
            conditional: match embedding {
                Some(_) => Some((Conv::new(&scope.at("fuse"), fuse)?, logit("conditional")?)),
                None => None,
            },
            unconditional: if is_v1 { None } else { Some(logit("unconditional")?) },
        })
    }

    fn text(&self, captions: Captions) -> Tensor {
        match &self.reduce {
            Some(reduce) => activate(Leaky, &reduce.forward(captions.embeddings)),
            None => captions.mean.shallow_clone(),
        }
    }

    /// The cross-entropy of the conditional head, or zero without captions.
    fn paired(&self, features: &Tensor, text: Option<&Tensor>, label: Label, mode: Mode) -> Tensor {
        let Some((fuse, logit)) = &self.conditional else { return Tensor::from(0f32) };
        cross_entropy(logit, &fuse.forward_with(features, text, &fuse.weight, mode), label)
    }

    fn alone(&self, features: &Tensor, label: Label) -> Tensor {
        let Some(logit) = &self.unconditional else { return Tensor::from(0f32) };
        cross_entropy(logit, features, label)
    }
}

fn cross_entropy(logit: &Linear, features: &Tensor, label: Label) -> Tensor {
    let logits = logit.forward(&features.flatten(1, -1).to_kind(Kind::Float));
    let signed = match label {
        Label::Real => logits,
        Label::Fake => -logits,
    };
    -signed.log_sigmoid().mean(None)
}

impl Discriminator for Published {
    fn own_loss(&self, real: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let mode = Mode::training(precision);
        // Separate batches, since batch norm would tell a joined one apart.
        let (real, fake) = (through(&self.trunk, &real[0], None, mode), through(&self.trunk, &fake[0], None, mode));
        let text = captions.map(|captions| self.text(captions));
        let matching = self.paired(&real, text.as_ref(), Label::Real, mode);
        let others = self.paired(&real.roll(1, 0), text.as_ref(), Label::Fake, mode)
            + self.paired(&fake, text.as_ref(), Label::Fake, mode);
        match self.arch {
            Arch::V1 => matching + others * 0.5,
            // The mismatched images are real too, and count as such for the unconditional head.
            Arch::V2 => {
                let real_weight = if text.is_some() { 2.0 } else { 1.0 };
                matching + others + self.alone(&real, Label::Real) * real_weight + self.alone(&fake, Label::Fake)
            }
        }
    }

    fn generator_loss(&self, _: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let mode = Mode::training(precision);
        let features = through(&self.trunk, &fake[0], None, mode);
        let text = captions.map(|captions| self.text(captions));
        self.paired(&features, text.as_ref(), Label::Real, mode) + self.alone(&features, Label::Real)
    }
}
