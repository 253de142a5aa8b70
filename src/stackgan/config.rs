//! What a StackGAN generator is, as stored in its checkpoint.

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure, ensure_within};
use crate::nn::Activation;
use crate::text;
use crate::train::Recipe;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    /// Stage-II redraws Stage-I's image.
    V1,
    /// StackGAN++: each branch continues from the features of the one before.
    V2,
}

/// Where caption embeddings come from.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Text {
    None,
    /// Stored in the same file.
    Encoder {
        encoder: text::Config,
    },
    /// A sentence-transformers model, which Python runs. `probe` starts its embedding of a fixed caption, which
    /// tells it from another model of that name.
    Pretrained {
        name: String,
        probe: Vec<f64>,
        size: i64,
    },
    /// The user supplies them.
    Embeddings {
        size: i64,
    },
}

impl Text {
    pub fn size(&self) -> Option<i64> {
        match self {
            Self::None => None,
            Self::Encoder { encoder } => Some(encoder.size),
            Self::Pretrained { size, .. } | Self::Embeddings { size } => Some(*size),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub arch: Arch,
    /// Decides how weights start, and how the model is trained.
    pub recipe: Recipe,
    /// Of the last stage's image.
    pub size: i64,
    pub text: Text,
    /// Lengths of z and of the condition c.
    pub noise: i64,
    pub condition: i64,
    /// Whether c is drawn around its mean.
    pub augment: bool,
    /// Follows Conditioning Augmentation's linear layer.
    pub condition_activation: Activation,
    pub activation: Activation,
    /// Features of the first stage at 4, 8, 16, 32 and 64 pixels.
    pub widths: [i64; 5],
    /// V1: Stage-II's width at 64 pixels. V2: the width at 128 pixels. It halves with each doubling of the size.
    pub later_width: i64,
    /// In each later stage.
    pub residuals: i64,
}

impl Config {
    pub fn check(&self) -> Result<()> {
        ensure!([64, 128, 256].contains(&self.size), "size must be 64, 128 or 256, not {}", self.size);
        ensure!(
            self.arch == Arch::V2 || self.text.size().is_some(),
            "arch=\"v1\" needs captions; without them use arch=\"v2\""
        );
        let lengths = [self.noise, self.condition, self.text.size().unwrap_or(1)];
        self.widths
            .iter()
            .chain(&lengths)
            .try_for_each(|&width| ensure_within("a generator's width", width, 1, 16_384))?;
        ensure_within("later_width", self.later_width, 4, 4096)?;
        ensure_within("residuals", self.residuals, 0, 32)
    }

    /// Each stage's image size.
    pub fn sizes(&self) -> Vec<i64> {
        let is_drawn = |&size: &i64| size == 64 || size == self.size || (self.arch == Arch::V2 && size < self.size);
        [64, 128, 256].into_iter().filter(is_drawn).collect()
    }

    /// Normal values that one image takes: z, then Conditioning Augmentation's for up to two stages.
    pub fn noise_size(&self) -> i64 {
        self.noise + 2 * self.condition
    }
}
