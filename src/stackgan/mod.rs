//! Text to image: StackGAN and StackGAN++.

pub mod augmentation;
pub mod colour;
pub mod config;
mod discriminator;
pub mod generator;
pub mod objective;
pub mod recipe;
pub mod start;
mod views;

use tch::{Device, Kind, Tensor};

use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure, ensure_returnable, invalid};
use crate::model::{Model, Network};
use crate::nn::Mode;
use crate::random::{self, Purpose};
use crate::text::TextEncoder;
use crate::train::images::quantised;
use generator::{Generator, Stages};

/// `[count, noise_size]`: the noise of the images numbered `images`.
pub fn noise(seed: u64, images: impl Iterator<Item = i64>, size: i64) -> Tensor {
    let each = images.map(|image| random::normal(&mut random::stream(seed, Purpose::Image, image as u64), &[size]));
    Tensor::stack(&each.collect::<Vec<_>>(), 0)
}

pub enum Noise {
    /// Image `k` takes that of the seed and `k`.
    Seed(u64),
    /// `[images, noise_size]`
    Given(Tensor),
}

pub struct Request<'a> {
    /// Embeddings `[captions, D]` or class indices `[captions]`; none for a model without either.
    pub conditions: Option<&'a Tensor>,
    /// Images of each caption.
    pub each: i64,
    pub noise: Noise,
    /// Scales the noise.
    pub truncation: f64,
    /// Negative ones count from the end.
    pub stage: i64,
    pub precision: Kind,
}

impl Model<Generator> {
    /// The stored text encoder as a model of its own.
    pub fn text_encoder(&self) -> Option<Checkpoint> {
        self.network
            .text
            .as_ref()
            .map(|text| Checkpoint::new(TextEncoder::KIND, &text.config, self.params.under("text.")))
    }

    /// The mean and the standard deviation of the sketch's condition, each `[captions, condition]`.
    pub fn condition(&self, conditions: &Tensor) -> Result<[Tensor; 2]> {
        let _guard = tch::no_grad_guard();
        self.config.text.check(Some(conditions))?;
        let embeddings = self.network.standardised(&conditions.to_device(self.params.device));
        let (augmentation, embeddings) = (self.network.augmentations().next().zip(embeddings))
            .ok_or_else(|| invalid!("this model was trained without captions, so it has no condition"))?;
        Ok(augmentation.distribution(&embeddings))
    }

    /// Uint8 `[captions * each, height, width, 3]`, on the CPU. The weights must not change between calls.
    pub fn sample(&self, request: &Request, mut progress: impl FnMut(f64) -> Result<()>) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let &Request { conditions, each, truncation, stage, precision, .. } = request;
        let device = self.params.device;
        let sizes = self.config.sizes();
        ensure!(truncation.is_finite() && truncation >= 0.0, "truncation must be 0 or more, not {truncation}");
        self.config.text.check(conditions)?;
        let stage = self.config.stage_index(stage)?;
        let [height, width] = sizes[stage];
        let count = conditions.map_or(1, |all| all.size()[0]).saturating_mul(each);
        ensure_returnable(count, height * width * 3)?;
        let noise_size = self.config.noise_size();
        if let Noise::Given(given) = &request.noise {
            self.config.check_noise(given, count)?;
        }

        let result = Tensor::empty([count, height, width, 3], (Kind::Uint8, Device::Cpu));
        let features = self.config.widths[4].max(self.config.later_width) * height * width;
        let chunk = ((if device.is_cuda() { 1 << 28 } else { 1 << 21 }) / features).max(1);
        for start in (0..count).step_by(chunk as usize) {
            let end = count.min(start + chunk);
            let noise = match &request.noise {
                Noise::Seed(seed) => noise(*seed, start..end, noise_size),
                Noise::Given(given) => given.slice(0, start, end, 1),
            };
            let rows = Tensor::from_slice(&(start..end).map(|image| image / each).collect::<Vec<_>>());
            let embeddings =
                conditions.and_then(|all| self.network.standardised(&all.index_select(0, &rows).to_device(device)));
            let noise = noise.to_device(device) * truncation;
            let drawn = self.network.forward(
                embeddings.as_ref(),
                &noise,
                &Stages::whole(stage..=stage),
                Mode::frozen(precision),
            );
            result.slice(0, start, end, 1).copy_(&quantised(&drawn.images[0], 256).to_kind(Kind::Uint8).contiguous());
            progress(end as f64 / count as f64)?;
        }
        Ok(result)
    }
}
