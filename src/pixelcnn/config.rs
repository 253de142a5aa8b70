//! What a PixelCNN is, as stored in its checkpoint.

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::error::{Result, ensure, ensure_within};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Arch {
    Masked,
    SingleStack,
    Gated,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Head {
    Softmax,
    Logistic,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Condition {
    None,
    /// Each label is a number or a name; its place is the class's index.
    Classes {
        labels: Vec<serde_json::Value>,
    },
    Vector {
        size: i64,
    },
    Map {
        channels: i64,
    },
    Caption {
        encoder: text::Config,
    },
}

impl Condition {
    /// The length of the vector that describes one image, where there is one.
    pub fn vector_size(&self) -> Option<i64> {
        match self {
            Self::None | Self::Map { .. } => None,
            Self::Classes { labels } => Some(labels.len() as i64),
            Self::Vector { size } => Some(*size),
            Self::Caption { encoder } => Some(encoder.size),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub arch: Arch,
    pub head: Head,
    pub height: i64,
    pub width: i64,
    /// Channels of the image.
    pub colours: i64,
    pub levels: i64,
    /// Features of a hidden layer.
    pub channels: i64,
    pub layers: i64,
    pub kernel: i64,
    /// Of successive layers, repeated as needed.
    pub dilations: Vec<i64>,
    /// Width of a hidden layer before the outputs, or 0 for none.
    pub head_channels: i64,
    /// Components of the logistic head.
    pub mixtures: i64,
    /// Learned features of each input value, beside the scaled value.
    pub embedding: i64,
    pub dropout: f64,
    pub condition: Condition,
    /// Whether the condition's vector also becomes a map, through a small upsampling network.
    pub spatial: bool,
}

pub const MOST_CONDITION_SIZE: i64 = 65_536;
const MOST_SIDE: i64 = 1024;
/// Channels of the learned spatial map.
pub const LEARNED_MAP_CHANNELS: i64 = 16;

impl Config {
    pub fn check(&self) -> Result<()> {
        ensure!(
            [self.height, self.width].iter().all(|side| (1..=MOST_SIDE).contains(side)),
            "a PixelCNN's height and width must be from 1 to at most {MOST_SIDE}, not {} and {}: pass size=, such as size=32",
            self.height,
            self.width
        );
        let groups = self.groups();
        for (name, value, least, most) in [
            ("the number of image channels", self.colours, 1, 256),
            ("levels", self.levels, 2, 65_536),
            (
                if groups > 1 { "channels, which split among the image's," } else { "channels" },
                self.channels,
                groups,
                4096,
            ),
            ("layers", self.layers, 1, 256),
            ("kernel", self.kernel, 3, 15),
            ("head_channels", self.head_channels, if self.head_channels == 0 { 0 } else { groups }, 8192),
            ("mixtures", self.mixtures, 1, 64),
            ("embedding", self.embedding, i64::from(self.scaled_range().is_none()), 1024),
            (
                "the number of classes, or the condition's size,",
                self.condition.vector_size().unwrap_or(1),
                1,
                MOST_CONDITION_SIZE,
            ),
            ("the number of map channels", self.map_channels().unwrap_or(1), 1, 4096),
        ] {
            ensure_within(name, value, least, most)?;
        }
        ensure!(self.kernel % 2 == 1, "kernel must be odd, not {}", self.kernel);
        ensure!(!self.dilations.is_empty(), "dilations must hold at least one number");
        self.dilations.iter().try_for_each(|&dilation| ensure_within("each dilation", dilation, 1, 64))?;
        ensure!((0.0..1.0).contains(&self.dropout), "dropout must be at least 0 and below 1, not {}", self.dropout);
        ensure!(
            !self.spatial || self.condition.vector_size().is_some(),
            "spatial=True learns a map from classes, vectors or captions, and this model has none of those"
        );
        Ok(())
    }

    /// Checks the shape and range of a user's images.
    pub fn check_images(&self, images: &Tensor) -> Result<()> {
        let Config { height, width, colours, levels, .. } = *self;
        let size = images.size();
        ensure!(
            size.len() == 4 && size[1..] == [height, width, colours],
            "the images have shape {size:?}, but the model takes [N, {height}, {width}, {colours}]"
        );
        let (least, most) = (images.min().int64_value(&[]), images.max().int64_value(&[]));
        ensure!(
            least >= 0 && most < levels,
            "the images hold values from {least} to {most}, but with levels={levels} they must be from 0 to {}; \
             quantise the images or train with more levels",
            levels - 1
        );
        Ok(())
    }

    /// The narrowest type that holds the image's values.
    pub fn value_kind(&self) -> Kind {
        if self.levels > 256 { Kind::Int } else { Kind::Uint8 }
    }

    /// How many steps predict a pixel. The softmax takes one for each colour, and features split into as many groups.
    pub fn groups(&self) -> i64 {
        if self.head == Head::Softmax { self.colours } else { 1 }
    }

    /// The range that input values are scaled to. Tokens have no order, so they are only embedded.
    pub fn scaled_range(&self) -> Option<(f64, f64)> {
        let is_ordered = self.levels <= 256 || self.head == Head::Logistic;
        is_ordered.then_some(if self.arch == Arch::SingleStack { (0.0, 1.0) } else { (-1.0, 1.0) })
    }

    /// Whether the class enters as the single stack's one linear map, in place of a bias.
    pub fn has_label_map(&self) -> bool {
        self.arch == Arch::SingleStack && matches!(self.condition, Condition::Classes { .. }) && !self.spatial
    }

    pub fn has_condition_bias(&self) -> bool {
        self.condition.vector_size().is_some() && !self.has_label_map()
    }

    pub fn map_channels(&self) -> Option<i64> {
        match self.condition {
            Condition::Map { channels } => Some(channels),
            _ if self.spatial => Some(LEARNED_MAP_CHANNELS),
            _ => self.has_label_map().then_some(1),
        }
    }
}
