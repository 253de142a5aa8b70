//! Turns classes, vectors, captions or maps into what enters the gates: a bias per image, and a map.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::config::{Condition, Config, LEARNED_MAP_CHANNELS};
use crate::error::{Result, ensure, invalid};
use crate::model::Network;
use crate::nn;
use crate::nn::dense::{Linear, Standardiser};
use crate::nn::params::{Init, Role, Scope};
use crate::nn::pyramid::Upsampler;
use crate::text::TextEncoder;

/// A user's conditions: one for all images, or one each.
pub enum Conditions {
    None,
    /// Class indices `[N]` int64, vectors `[N, D]` or maps `[N, H, W, K]`.
    Values(Tensor),
    Captions(Vec<String>),
}

#[derive(Default)]
pub struct Conditioning {
    /// `[N, conditioned columns]`, f32
    pub bias: Option<Tensor>,
    /// `[N, H, W, K]`
    pub map: Option<Tensor>,
}

pub struct Conditioner {
    condition: Condition,
    size: [i64; 2],
    device: Device,
    pub text: Option<TextEncoder>,
    /// Users' vectors and maps come in any units.
    pub standardiser: Option<Standardiser>,
    /// `[vector size, conditioned columns]`
    bias: Option<Tensor>,
    label_map: Option<Linear>,
    upsampler: Option<Upsampler>,
}

impl Conditioner {
    pub fn new(config: &Config, columns: i64, scope: &Scope) -> Result<Self> {
        let size = [config.height, config.width];
        let vector = config.condition.vector_size().unwrap_or(0);
        let (text, measured) = match &config.condition {
            Condition::None | Condition::Classes { .. } => (None, None),
            Condition::Vector { size: width } | Condition::Map { channels: width } => (None, Some(*width)),
            Condition::Caption { encoder } => (Some(TextEncoder::new(encoder, &scope.at("text"))?), Some(vector)),
        };
        let label_map = || Linear::new(&scope.at("label_map"), vector, size[0] * size[1]);
        let upsampler = || Upsampler::new(&scope.at("map"), vector, size, 32, LEARNED_MAP_CHANNELS);
        let bias = || scope.get("bias", &[vector, columns], Init::Constant(0.0), Role::Other);
        Ok(Self {
            condition: config.condition.clone(),
            size,
            device: scope.device(),
            text,
            standardiser: measured.map(|width| Standardiser::new(&scope.at("standard"), width)).transpose()?,
            bias: config.has_condition_bias().then(bias).transpose()?,
            label_map: config.has_label_map().then(label_map).transpose()?,
            upsampler: config.spatial.then(upsampler).transpose()?,
        })
    }

    /// Checks that `conditions` suit this model and `count` images.
    pub fn check(&self, conditions: &Conditions, count: i64) -> Result<()> {
        let given = match (&self.condition, conditions) {
            (Condition::None, Conditions::None) => return Ok(()),
            (Condition::Caption { .. }, Conditions::Captions(captions)) => captions.len() as i64,
            (Condition::Classes { labels }, Conditions::Values(indices))
                if indices.dim() == 1 && indices.kind() == Kind::Int64 =>
            {
                let known = indices.ge(0).logical_and(&indices.lt(labels.len() as i64)).all().int64_value(&[]);
                ensure!(known == 1, "a class index is outside the model's {} classes", labels.len());
                indices.size()[0]
            }
            (Condition::Vector { size }, Conditions::Values(vectors)) => count_of(vectors, &[*size], "vector")?,
            (Condition::Map { channels }, Conditions::Values(maps)) => {
                count_of(maps, &[self.size[0], self.size[1], *channels], "map")?
            }
            _ => return Err(invalid!("the condition is not of the kind that this model was trained with")),
        };
        ensure!(
            given == 1 || given == count,
            "there are {given} conditions for {count} images; give one for all, or one each"
        );
        Ok(())
    }

    /// `values` are class indices, vectors, caption embeddings or maps, on the model's device.
    pub fn forward(&self, values: Option<&Tensor>, precision: Kind) -> Conditioning {
        let Some(values) = values else { return Conditioning::default() };
        let exact = nn::exact(precision);
        let values = match &self.standardiser {
            Some(standardiser) => standardiser.forward(&values.to_kind(exact)),
            None => {
                let classes = Tensor::arange(self.condition.vector_size().unwrap_or(1), (Kind::Int64, self.device));
                values.unsqueeze(1).eq_tensor(&classes).to_kind(exact)
            }
        };
        let map = match (&self.label_map, &self.upsampler) {
            (Some(linear), _) => Some(linear.forward(&values).view([-1, self.size[0], self.size[1], 1])),
            (_, Some(upsampler)) => Some(upsampler.forward(&values.to_kind(precision))),
            _ => (values.dim() == 4).then(|| values.shallow_clone()),
        };
        // A standardised vector shrinks to the length of a one-hot one, so that one learning rate suits both.
        let shrink = if self.standardiser.is_some() { (values.size()[1] as f64).powf(-0.5) } else { 1.0 };
        let bias =
            self.bias.as_ref().map(|weight| (values * shrink).matmul(&weight.to_kind(exact)).to_kind(Kind::Float));
        Conditioning { bias, map }
    }

    /// For `count` images, with a gradient for float values and for the text encoder.
    pub fn differentiable(&self, conditions: &Conditions, count: i64, precision: Kind) -> Result<Conditioning> {
        self.check(conditions, count)?;
        let values = match (conditions, &self.text) {
            (Conditions::Values(values), _) => values.to_device(self.device),
            (Conditions::Captions(captions), Some(text)) => {
                nn::unit(&text.forward(&text.tokens_of(captions)?, precision))
            }
            _ => return Ok(Conditioning::default()),
        };
        let for_each_image = values.expand([&[count], &values.size()[1..]].concat(), false);
        Ok(self.forward(Some(&for_each_image), precision))
    }

    /// The f32 conditioning of some of the images, from checked `conditions`. With f64 `precision`, an image's
    /// conditioning does not depend on how libtorch splits the batch.
    pub fn evaluate(&self, conditions: &Conditions, images: Range<i64>, precision: Kind) -> Result<Conditioning> {
        let own = |given: usize| if given == 1 { 0..1 } else { images.clone() };
        let values = match (conditions, &self.text) {
            (Conditions::Values(values), _) => {
                let own = own(values.size()[0] as usize);
                Some(values.slice(0, own.start, own.end, 1).to_device(self.device))
            }
            (Conditions::Captions(captions), Some(text)) => {
                let own = own(captions.len());
                Some(text.embed(&captions[own.start as usize..own.end as usize], precision, |_| Ok(()))?)
            }
            _ => None,
        };
        let Conditioning { bias, map } = self.forward(values.as_ref(), precision);
        let for_each_image = |part: Tensor| {
            part.to_kind(Kind::Float).expand([&[images.end - images.start], &part.size()[1..]].concat(), false)
        };
        Ok(Conditioning { bias: bias.map(for_each_image), map: map.map(for_each_image) })
    }
}

fn count_of(values: &Tensor, shape: &[i64], name: &str) -> Result<i64> {
    let size = values.size();
    let own = size.get(1..).unwrap_or_default();
    ensure!(own == shape, "each condition {name} must have shape {shape:?}, not {own:?}");
    let is_finite = [values.min(), values.max()].iter().all(|extreme| extreme.double_value(&[]).is_finite());
    ensure!(is_finite, "a condition {name} holds NaN or infinity");
    Ok(size[0])
}
