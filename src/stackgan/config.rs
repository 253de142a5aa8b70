//! What a StackGAN generator is, as stored in its checkpoint.

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::error::{Result, ensure, ensure_within};
use crate::nn::Activation;
use crate::text;
use crate::train::Recipe;

/// The most pixels on the sketch's shorter side.
const SKETCH_SIDE: i64 = 64;
const MOST_SIDE: i64 = 512;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    /// Stage-II redraws Stage-I's image.
    V1,
    /// StackGAN++: each branch continues from the features of the one before.
    V2,
}

/// Where the embeddings that condition the generator come from.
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
    /// One-hot. Each label is a number or a name; its place is the class's index.
    Classes {
        labels: Vec<serde_json::Value>,
    },
}

impl Text {
    pub fn size(&self) -> Option<i64> {
        match self {
            Self::None => None,
            Self::Encoder { encoder } => Some(encoder.size),
            Self::Pretrained { size, .. } | Self::Embeddings { size } => Some(*size),
            Self::Classes { labels } => Some(labels.len() as i64),
        }
    }

    /// Checks a user's `[N, D]` embeddings, or `[N]` class indices.
    pub fn check(&self, conditions: Option<&Tensor>) -> Result<()> {
        let holds = |test: Tensor| test.all().int64_value(&[]) == 1;
        if let (Self::Classes { labels }, Some(indices)) = (self, conditions)
            && indices.dim() == 1
            && indices.kind() == Kind::Int64
        {
            let count = labels.len() as i64;
            ensure!(
                holds(indices.clamp(0, count - 1).eq_tensor(indices)),
                "a class index is outside the model's {count}"
            );
            return Ok(());
        }
        let given = conditions.map(Tensor::size);
        ensure!(
            given.as_ref().map(|size| size.get(1..).unwrap_or_default())
                == self.size().as_ref().map(std::slice::from_ref),
            "the embeddings have shape {:?}, but the model takes [N, {}]",
            given.unwrap_or_default(),
            self.size().unwrap_or(0)
        );
        ensure!(conditions.is_none_or(|all| holds(all.isfinite())), "an embedding holds NaN or infinity");
        Ok(())
    }
}

/// Of an image. A square one is stored as its side.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Size {
    Square(i64),
    Oblong([i64; 2]),
}

impl Size {
    /// The height and the width.
    pub fn sides(self) -> [i64; 2] {
        match self {
            Self::Square(side) => [side; 2],
            Self::Oblong(sides) => sides,
        }
    }

    /// How often the sketch is doubled on the way to this size.
    pub fn doublings(self) -> u32 {
        let [height, width] = self.sides();
        (0..).find(|&count| height.min(width).min(MOST_SIDE) <= SKETCH_SIDE << count).unwrap_or(0)
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Square(side) => write!(formatter, "{side}"),
            Self::Oblong([height, width]) => write!(formatter, "({height}, {width})"),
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
    pub size: Size,
    pub text: Text,
    /// Lengths of z and of the condition c.
    pub noise: i64,
    pub condition: i64,
    /// Whether c is drawn around its mean.
    pub augment: bool,
    /// Follows Conditioning Augmentation's linear layer.
    pub condition_activation: Activation,
    pub activation: Activation,
    /// Features of the first stage, from a 16th of the sketch's size up to all of it.
    pub widths: [i64; 5],
    /// V1: Stage-II's width at the sketch's size. V2: the width at twice that. It halves with each doubling.
    pub later_width: i64,
    /// In each later stage.
    pub residuals: i64,
    /// The fast recipe's generator: z and c scale and shift every norm, and a later stage only adds finer detail to the
    /// image before it. Otherwise the generator has the published shape.
    #[serde(default)]
    pub modulated: bool,
}

impl Config {
    pub fn check_size(&self) -> Result<()> {
        // Stage-I trains alone at the sketch's size, which can be half of the most.
        let least = if self.arch == Arch::V1 && self.modulated { SKETCH_SIDE / 2 } else { SKETCH_SIDE };
        self.size
            .sides()
            .into_iter()
            .try_for_each(|side| ensure_within("each side of size", side, least, MOST_SIDE))?;
        ensure!(
            self.modulated || matches!(self.size, Size::Square(64 | 128 | 256)),
            "a generator of the published shape draws 64, 128 or 256 pixels, not {}",
            self.size
        );
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        self.check_size()?;
        ensure!(
            self.arch == Arch::V2 || self.text.size().is_some(),
            "arch=\"v1\" needs captions or labels; without them use arch=\"v2\""
        );
        let lengths = [self.noise, self.condition, self.text.size().unwrap_or(1)];
        self.widths
            .iter()
            .chain(&lengths)
            .try_for_each(|&width| ensure_within("a generator's width", width, 1, 16_384))?;
        ensure_within("later_width", self.later_width, 4, 4096)?;
        ensure_within("residuals", self.residuals, 0, 32)
    }

    /// For each stage, how often its image is halved from the last one's.
    pub fn halvings(&self) -> Vec<u32> {
        let most = self.size.doublings();
        (0..=most).rev().filter(|&count| self.arch == Arch::V2 || count == 0 || count == most).collect()
    }

    /// Each stage's height and width.
    pub fn sizes(&self) -> Vec<[i64; 2]> {
        self.halvings().into_iter().map(|count| self.size.sides().map(|side| side >> count)).collect()
    }

    /// The height and width of the first features. What they grow to beyond `size` is cut off.
    pub fn grid(&self) -> [i64; 2] {
        let growth = 16 << self.size.doublings();
        self.size.sides().map(|side| (side + growth - 1) / growth)
    }

    /// Negative ones count from the end.
    pub fn stage_index(&self, stage: i64) -> Result<usize> {
        let count = self.halvings().len() as i64;
        ensure_within("stage", stage, -count, count - 1)?;
        Ok(stage.rem_euclid(count) as usize)
    }

    pub fn check_noise(&self, noise: &Tensor, count: i64) -> Result<()> {
        let wanted = [count, self.noise_size()];
        ensure!(
            noise.size() == wanted,
            "noise must have shape {wanted:?}, a row for each image, not {:?}",
            noise.size()
        );
        ensure!(noise.isfinite().all().int64_value(&[]) == 1, "the noise holds NaN or infinity");
        Ok(())
    }

    /// Normal values that one image takes: z, then Conditioning Augmentation's for up to two stages.
    pub fn noise_size(&self) -> i64 {
        self.noise + 2 * self.condition
    }
}
