//! Turns classes, vectors, captions or maps into what enters the gates: a bias per image, and a map.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::config::{CATEGORY_FEATURES, Condition, Config, LEARNED_MAP_CHANNELS, MOST_CONDITION_SIZE, Units};
use crate::backend::memory::values;
use crate::error::{Result, ensure, ensure_within, invalid};
use crate::model::Network;
use crate::nn;
use crate::nn::dense::{Linear, Scaling, Standardiser};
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

impl Conditions {
    /// Those of some rows of the images, where they are maps.
    pub fn of_rows(&self, rows: &Range<i64>) -> Option<Self> {
        let Self::Values(maps) = self else { return None };
        (maps.dim() == 4).then(|| Self::Values(maps.slice(1, rows.start, rows.end, 1)))
    }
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
    /// Of a learned map.
    size: [i64; 2],
    device: Device,
    pub text: Option<TextEncoder>,
    /// The origins and the units, in f64.
    units: Option<[Tensor; 2]>,
    /// Users' vectors and maps come in any units.
    standardiser: Option<Standardiser>,
    categories: Option<Categories>,
    /// `[vector size, conditioned columns]`
    bias: Option<Tensor>,
    label_map: Option<Linear>,
    upsampler: Option<Upsampler>,
}

/// The embedding of a grid of integers. It starts at zero, so a value that training never saw counts only as a number.
struct Categories {
    lowest: i64,
    /// `[categories, CATEGORY_FEATURES]`
    table: Tensor,
}

impl Categories {
    fn new([lowest, highest]: [i64; 2], channels: i64, scope: &Scope) -> Result<Self> {
        let count = highest.saturating_sub(lowest).saturating_add(1);
        ensure_within("the number of a grid's categories", count, 1, MOST_CONDITION_SIZE)?;
        ensure!(channels == 1, "a grid of categories has one channel, not {channels}");
        let table = scope.get("categories", &[count, CATEGORY_FEATURES], Init::Constant(0.0), Role::Table)?;
        Ok(Self { lowest, table })
    }

    /// `[N, H, W, CATEGORY_FEATURES]`, from `[N, H, W, 1]`.
    fn forward(&self, grid: &Tensor) -> Tensor {
        let places = grid.detach().to_kind(Kind::Int64) - self.lowest;
        let rows = places.clamp(0, self.table.size()[0] - 1);
        let features = nn::look_up(&self.table, &rows.reshape(-1)).view([&grid.size()[..3], &[-1]].concat().as_slice());
        features * rows.eq_tensor(&places)
    }
}

impl Units {
    fn on(&self, device: Device, features: i64) -> Result<[Tensor; 2]> {
        let parts = [&self.origin, &self.unit];
        ensure!(
            parts.iter().all(|part| part.len() as i64 == features) && self.unit.iter().all(|&unit| unit > 0.0),
            "a condition needs an origin and a positive unit for each of its {features} features"
        );
        Ok(parts.map(|part| Tensor::from_slice(part).to_device(device)))
    }
}

impl Conditioner {
    pub fn new(config: &Config, columns: i64, scope: &Scope) -> Result<Self> {
        let size = config.size();
        let vector = config.condition.vector_size().unwrap_or(0);
        let (text, measured, units) = match &config.condition {
            Condition::None | Condition::Classes { .. } => (None, None, None),
            Condition::Vector { size: width, units } | Condition::Map { channels: width, units, .. } => {
                (None, Some(*width), units.as_ref().map(|units| units.on(scope.device(), *width)).transpose()?)
            }
            Condition::Caption { encoder } => (Some(TextEncoder::new(encoder, &scope.at("text"))?), Some(vector), None),
        };
        let categories = match config.condition {
            Condition::Map { channels, categories: Some(range), .. } => Some(Categories::new(range, channels, scope)?),
            _ => None,
        };
        let label_map = || Linear::new(&scope.at("label_map"), vector, size[0] * size[1]);
        let upsampler = || Upsampler::new(&scope.at("map"), vector, size, 32, LEARNED_MAP_CHANNELS);
        let bias = || scope.get("bias", &[vector, columns], Init::Constant(0.0), Role::Other);
        Ok(Self {
            condition: config.condition.clone(),
            size,
            device: scope.device(),
            text,
            units,
            categories,
            standardiser: measured.map(|width| Standardiser::new(&scope.at("standard"), width)).transpose()?,
            bias: config.has_condition_bias().then(bias).transpose()?,
            label_map: config.has_label_map().then(label_map).transpose()?,
            upsampler: config.spatial.then(upsampler).transpose()?,
        })
    }

    /// Sets the statistics of a new model from all its training conditions.
    pub fn fit(&self, values: &Tensor) {
        let scaling = if self.text.is_some() { Scaling::Shared } else { Scaling::PerFeature };
        self.standardiser.iter().for_each(|standardiser| standardiser.fit(&self.measurements(values), scaling));
    }

    /// Checks that `conditions` suit this model and `count` images of `size`.
    pub fn check(&self, conditions: &Conditions, count: i64, size: [i64; 2]) -> Result<()> {
        let given = match (&self.condition, conditions) {
            (Condition::None, Conditions::None) => return Ok(()),
            (Condition::Caption { .. }, Conditions::Captions(captions)) => captions.len() as i64,
            (Condition::Classes { labels }, Conditions::Values(indices))
                if indices.dim() == 1 && indices.kind() == Kind::Int64 =>
            {
                check_classes(indices, labels.len())?;
                indices.size()[0]
            }
            (Condition::Vector { size, .. }, Conditions::Values(vectors)) => count_of(vectors, &[*size], "vector")?,
            (Condition::Map { channels, labels, .. }, Conditions::Values(maps)) => {
                let given = count_of(maps, &[size[0], size[1], channels + i64::from(!labels.is_empty())], "map")?;
                if !labels.is_empty() {
                    check_classes(&classes_with(maps), labels.len())?;
                }
                given
            }
            _ => return Err(invalid!("the condition is not of the kind that this model was trained with")),
        };
        ensure!(
            given == 1 || given == count,
            "there are {given} conditions for {count} images; give one for all, or one each"
        );
        Ok(())
    }

    /// Vectors, embeddings or maps without their class, in units that f32 can hold.
    fn measurements(&self, values: &Tensor) -> Tensor {
        let values = match self.condition {
            Condition::Map { channels, .. } => values.narrow(3, 0, channels),
            _ => values.shallow_clone(),
        };
        let Some(units) = &self.units else { return values };
        let [origin, unit] = units.each_ref().map(|part| part.to_device(values.device()));
        (values.to_kind(Kind::Double) - origin) / unit
    }

    fn one_hot(&self, indices: &Tensor, kind: Kind) -> Option<Tensor> {
        let classes = Tensor::arange(self.condition.vector_size()?, (Kind::Int64, self.device));
        Some(indices.unsqueeze(1).eq_tensor(&classes).to_kind(kind))
    }

    /// `values` are class indices, vectors, caption embeddings or maps, on the model's device.
    pub fn forward(&self, values: Option<&Tensor>, precision: Kind) -> Conditioning {
        let Some(values) = values else { return Conditioning::default() };
        let exact = nn::exact(precision);
        let Some(standardiser) = &self.standardiser else {
            return self.of_vectors(&self.one_hot(values, exact).expect("a model of classes"), 1.0, precision);
        };
        let measurements = self.measurements(values).to_kind(exact);
        let standard = standardiser.forward(&measurements);
        if standard.dim() == 2 {
            // A standardised vector shrinks to the length of a one-hot one, so that one learning rate suits both.
            return self.of_vectors(&standard, (standard.size()[1] as f64).sqrt().recip(), precision);
        }
        let embedded = self.categories.as_ref().map(|categories| categories.forward(&measurements).to_kind(exact));
        let map = embedded.map_or_else(|| standard.shallow_clone(), |embedded| Tensor::cat(&[&standard, &embedded], 3));
        let class = self.one_hot(&classes_with(values), exact);
        Conditioning { bias: class.and_then(|class| self.of_vectors(&class, 1.0, precision).bias), map: Some(map) }
    }

    /// The bias takes `[N, D]` `vectors` times `gain`.
    fn of_vectors(&self, vectors: &Tensor, gain: f64, precision: Kind) -> Conditioning {
        let map = match (&self.label_map, &self.upsampler) {
            (Some(linear), _) => Some(linear.forward(vectors).view([-1, self.size[0], self.size[1], 1])),
            (_, Some(upsampler)) => Some(upsampler.forward(&vectors.to_kind(precision))),
            _ => None,
        };
        let bias = |weight: &Tensor| match (&self.condition, vectors.kind(), self.device) {
            (Condition::Vector { .. }, Kind::Double, Device::Cpu) => product_in_order(&(vectors * gain), weight),
            _ => (vectors * gain).matmul(&weight.to_kind(vectors.kind())).to_kind(Kind::Float),
        };
        Conditioning { bias: self.bias.as_ref().map(bias), map }
    }

    /// For `count` images, from checked `conditions`, with a gradient for float values and for the text encoder.
    pub fn differentiable(&self, conditions: &Conditions, count: i64, precision: Kind) -> Result<Conditioning> {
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

/// The f32 product of f64 `vectors` and `weight`, with no gradient. Every machine adds its terms in the same order.
fn product_in_order(vectors: &Tensor, weight: &Tensor) -> Tensor {
    let (length, columns) = weight.size2().expect("a matrix");
    let [vectors, weight] = [vectors, weight].map(|matrix| matrix.detach().contiguous());
    let mut sums = vec![0.0; (vectors.size()[0] * columns) as usize];
    for (vector, sums) in values::<f64>(&vectors).chunks(length as usize).zip(sums.chunks_mut(columns as usize)) {
        for (factor, row) in vector.iter().zip(values::<f32>(&weight).chunks(columns as usize)) {
            sums.iter_mut().zip(row).for_each(|(sum, &entry)| *sum += factor * f64::from(entry));
        }
    }
    Tensor::from_slice(&sums).view([-1, columns]).to_kind(Kind::Float)
}

/// `[N]` int64, from the last channel of maps that come with a class.
fn classes_with(maps: &Tensor) -> Tensor {
    maps.detach().select(3, -1).select(2, 0).select(1, 0).to_kind(Kind::Int64)
}

fn check_classes(indices: &Tensor, classes: usize) -> Result<()> {
    let known = indices.ge(0).logical_and(&indices.lt(classes as i64)).all().int64_value(&[]);
    ensure!(known == 1, "a class index is outside the model's {classes} classes");
    Ok(())
}

fn count_of(values: &Tensor, shape: &[i64], name: &str) -> Result<i64> {
    let size = values.size();
    let own = size.get(1..).unwrap_or_default();
    ensure!(own == shape, "each condition {name} must have shape {shape:?}, not {own:?}");
    let is_finite = [values.min(), values.max()].iter().all(|extreme| extreme.double_value(&[]).is_finite());
    ensure!(is_finite, "a condition {name} holds NaN or infinity");
    Ok(size[0])
}
