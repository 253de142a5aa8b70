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
        let (init, is_v1, top) = (weight_init(config), config.arch == Arch::V1, 8 * WIDTH);
        let (block, downs) =
            (|shape, inputs, outputs| normalised(config, shape, inputs, outputs, Leaky), (size / 4).ilog2());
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
            reduce: embedding
                .filter(|_| is_v1)
                .map(|size| Linear::with_init(&scope.at("reduce"), size, config.condition, init))
                .transpose()?,
            conditional: match embedding {
                Some(_) => Some((Conv::new(&scope.at("fuse"), fuse)?, logit("conditional")?)),
                None => None,
            },
            unconditional: (!is_v1).then(|| logit("unconditional")).transpose()?,
        })
    }

    fn text(&self, captions: Captions) -> Tensor {
        self.reduce.as_ref().map_or_else(
            || captions.mean.shallow_clone(),
            |reduce| activate(Leaky, &reduce.forward(captions.embeddings)),
        )
    }

    /// The cross-entropy of the conditional head, or zero without captions.
    fn paired(&self, features: &Tensor, text: Option<&Tensor>, is_real: bool, mode: Mode) -> Tensor {
        let Some((fuse, logit)) = &self.conditional else { return Tensor::from(0f32) };
        cross_entropy(logit, &fuse.forward_with(features, text, &fuse.weight, mode), is_real)
    }

    fn alone(&self, features: &Tensor, is_real: bool) -> Tensor {
        self.unconditional.as_ref().map_or_else(|| Tensor::from(0f32), |logit| cross_entropy(logit, features, is_real))
    }
}

fn cross_entropy(logit: &Linear, features: &Tensor, is_real: bool) -> Tensor {
    let logits = logit.forward(&features.flatten(1, -1).to_kind(Kind::Float));
    -(if is_real { logits } else { -logits }).log_sigmoid().mean(None)
}

impl Discriminator for Published {
    fn own_loss(&self, real: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let mode = Mode::training(precision);
        // Separate batches, since batch norm would tell a joined one apart.
        let (real, fake) = (through(&self.trunk, &real[0], None, mode), through(&self.trunk, &fake[0], None, mode));
        let text = captions.map(|captions| self.text(captions));
        let matching = self.paired(&real, text.as_ref(), true, mode);
        let others =
            self.paired(&real.roll(1, 0), text.as_ref(), false, mode) + self.paired(&fake, text.as_ref(), false, mode);
        match self.arch {
            Arch::V1 => matching + others * 0.5,
            // The mismatched images are real too, and count as such for the unconditional head.
            Arch::V2 => {
                matching
                    + others
                    + self.alone(&real, true) * (1.0 + f64::from(text.is_some()))
                    + self.alone(&fake, false)
            }
        }
    }

    fn generator_loss(&self, _: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let mode = Mode::training(precision);
        let (features, text) =
            (through(&self.trunk, &fake[0], None, mode), captions.map(|captions| self.text(captions)));
        self.paired(&features, text.as_ref(), true, mode) + self.alone(&features, true)
    }
}
