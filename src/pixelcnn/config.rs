//! What a PixelCNN is, as stored in its checkpoint.

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use crate::error::{Result, ensure, ensure_within};
use crate::nn::mixture::Mixture;
use crate::nn::neighbourhood::MOST_COLOURS;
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
        #[serde(default, skip_serializing_if = "Option::is_none")]
        units: Option<Units>,
    },
    Map {
        channels: i64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        units: Option<Units>,
        /// The lowest and the highest value of a grid of integers, each of which is also embedded.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        categories: Option<[i64; 2]>,
        /// Of a class that comes with the map. Its index fills one more channel.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        labels: Vec<serde_json::Value>,
    },
    Caption {
        encoder: text::Config,
    },
}

/// Each feature becomes `(value - origin) / unit` in f64, where f32 would lose the differences between values.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Units {
    pub origin: Vec<f64>,
    pub unit: Vec<f64>,
}

impl Condition {
    /// The length of the vector that describes one image, where there is one.
    pub fn vector_size(&self) -> Option<i64> {
        match self {
            Self::None => None,
            Self::Map { labels, .. } => (!labels.is_empty()).then_some(labels.len() as i64),
            Self::Classes { labels } => Some(labels.len() as i64),
            Self::Vector { size, .. } => Some(*size),
            Self::Caption { encoder } => Some(encoder.size),
        }
    }
}

/// What was done to the training data. Python does the same to later data; see its class of this name.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preparation {
    size: Option<[i64; 2]>,
    array_size: Option<[i64; 2]>,
    depth: Option<u32>,
    reduces: bool,
    #[serde(default)]
    crops: bool,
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
    /// Whether each pixel is predicted as a correction to its neighbours. See `nn::neighbourhood`.
    #[serde(default)]
    pub residual: bool,
    pub dropout: f64,
    pub condition: Condition,
    /// Whether the condition's vector also becomes a map, through a small upsampling network.
    pub spatial: bool,
    /// Models of format 1 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preparation: Option<Preparation>,
}

pub const MOST_CONDITION_SIZE: i64 = 65_536;
const MOST_SIDE: i64 = 1024;
const MOST_SIDE_IN_CALLS: i64 = 65_536;
/// Channels of the learned spatial map.
pub const LEARNED_MAP_CHANNELS: i64 = 16;
/// Learned features of each category of a grid.
pub const CATEGORY_FEATURES: i64 = 32;

impl Config {
    pub fn check(&self) -> Result<()> {
        ensure!(
            [self.height, self.width].iter().all(|side| (1..=MOST_SIDE).contains(side)),
            "a PixelCNN's height and width must be from 1 to at most {MOST_SIDE}, not {} and {}: pass size= or crop=, such as crop=32",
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
            !self.spatial || !matches!(self.condition, Condition::None | Condition::Map { .. }),
            "spatial=True learns a map from classes, vectors or captions, and this model has none of those"
        );
        ensure!(
            !self.residual || (self.head == Head::Logistic && self.embedding == 0),
            "residual=True needs head=\"logistic\", and takes no embedding"
        );
        ensure!(
            !self.residual || self.colours <= MOST_COLOURS as i64,
            "residual=True takes images of at most {MOST_COLOURS} channels, not {}",
            self.colours
        );
        Ok(())
    }

    pub fn mixture(&self) -> Option<Mixture> {
        let Config { head, mixtures, colours, levels, residual, .. } = *self;
        (head == Head::Logistic).then_some(Mixture { components: mixtures, colours, levels, is_residual: residual })
    }

    pub fn size(&self) -> [i64; 2] {
        [self.height, self.width]
    }

    /// For a run on images of `size`, which were prepared anew if `preparation` says so.
    pub fn trained_on(&self, size: [i64; 2], preparation: Option<Preparation>) -> Result<Self> {
        self.check_size(size)?;
        Ok(Self {
            height: size[0],
            width: size[1],
            preparation: preparation.or(self.preparation.clone()),
            ..self.clone()
        })
    }

    /// Checks a height and a width for a call.
    pub fn check_size(&self, size: [i64; 2]) -> Result<()> {
        ensure!(
            size == self.size() || !self.learns_map(),
            "this model has learned a map of {}x{} pixels, so it cannot take {}x{}",
            self.height,
            self.width,
            size[0],
            size[1]
        );
        size.into_iter().try_for_each(|side| ensure_within("each side of an image", side, 1, MOST_SIDE_IN_CALLS))
    }

    /// As `check_images`, for a network that takes only the training size.
    pub fn check_images_of_own_size(&self, images: &Tensor) -> Result<()> {
        let Config { height, width, colours, .. } = *self;
        let shape = images.size();
        ensure!(
            shape.get(1..) == Some(&[height, width, colours]),
            "the images have shape {shape:?}, but the model takes [N, {height}, {width}, {colours}]"
        );
        self.check_values(images)
    }

    /// Checks the shape and range of a user's images, and returns their height and width.
    pub fn check_images(&self, images: &Tensor) -> Result<[i64; 2]> {
        let shape = images.size();
        ensure!(
            shape.len() == 4 && shape[3] == self.colours,
            "the images have shape {shape:?}, but the model takes [N, H, W, {}]",
            self.colours
        );
        let size = [shape[1], shape[2]];
        self.check_size(size)?;
        self.check_values(images)?;
        Ok(size)
    }

    pub fn check_values(&self, images: &Tensor) -> Result<()> {
        let levels = self.levels;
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

    /// Such a model is tied to its size.
    pub fn learns_map(&self) -> bool {
        self.spatial || self.has_label_map()
    }

    pub fn has_condition_bias(&self) -> bool {
        self.condition.vector_size().is_some() && !self.has_label_map()
    }

    pub fn map_channels(&self) -> Option<i64> {
        match self.condition {
            Condition::Map { channels, categories, .. } => {
                Some(channels.saturating_add(categories.map_or(0, |_| CATEGORY_FEATURES)))
            }
            _ if self.spatial => Some(LEARNED_MAP_CHANNELS),
            _ => self.has_label_map().then_some(1),
        }
    }
}
