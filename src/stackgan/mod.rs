//! Text to image: StackGAN and StackGAN++.

pub mod augmentation;
pub mod colour;
pub mod config;
mod critic;
pub mod generator;
pub mod objective;
pub mod recipe;

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure, ensure_returnable, ensure_within};
use crate::model::{Model, Network};
use crate::nn::Mode;
use crate::random::{self, Purpose};
use crate::text::TextEncoder;
use crate::train::images::quantised;
use generator::Generator;

/// `[count, noise_size]`: the noise of the images numbered `images`.
pub fn noise(seed: u64, images: impl Iterator<Item = i64>, size: i64) -> Tensor {
    let each = images.map(|image| random::normal(&mut random::stream(seed, Purpose::Image, image as u64), &[size]));
    Tensor::stack(&each.collect::<Vec<_>>(), 0)
}

pub struct Request<'a> {
    /// `[captions, D]`, or none for a model without captions.
    pub embeddings: Option<&'a Tensor>,
    /// Images of each caption.
    pub each: i64,
    pub seed: u64,
    /// Whether every image takes the first one's noise, as an interpolation does.
    pub shares_noise: bool,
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

    /// Uint8 `[captions * each, size, size, 3]`, on the CPU. The weights must not change between calls.
    pub fn sample(&self, request: &Request, mut progress: impl FnMut(f64) -> Result<()>) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let (&Request { embeddings, each, seed, shares_noise, stage, precision }, device) =
            (request, self.params.device);
        let (sizes, wanted) = (self.config.sizes(), self.config.text.size());
        ensure_within("stage", stage, -(sizes.len() as i64), sizes.len() as i64 - 1)?;
        let (stage, given) = (stage.rem_euclid(sizes.len() as i64) as usize, embeddings.map(Tensor::size));
        ensure!(
            given.as_ref().map(|size| &size[1..]) == wanted.as_ref().map(std::slice::from_ref),
            "the embeddings have shape {:?}, but the model takes [N, {}]",
            given.unwrap_or_default(),
            wanted.unwrap_or(0)
        );
        ensure!(
            embeddings.is_none_or(|all| all.isfinite().all().int64_value(&[]) == 1),
            "an embedding holds NaN or infinity"
        );
        let (size, count) = (sizes[stage], given.map_or(1, |size| size[0]).saturating_mul(each));
        ensure_returnable(count, size * size * 3)?;

        let result = Tensor::empty([count, size, size, 3], (Kind::Uint8, Device::Cpu));
        let features = self.config.widths[4].max(self.config.later_width) * size * size;
        let chunk = ((if device.is_cuda() { 1 << 28 } else { 1 << 21 }) / features).max(1);
        for Range { start, end } in (0..count).step_by(chunk as usize).map(|start| start..count.min(start + chunk)) {
            let noise =
                noise(seed, (start..end).map(|image| if shares_noise { 0 } else { image }), self.config.noise_size());
            let rows = Tensor::from_slice(&(start..end).map(|image| image / each).collect::<Vec<_>>());
            let standard = (self.network.standardiser.as_ref().zip(embeddings))
                .map(|(standardiser, all)| standardiser.forward(&all.index_select(0, &rows).to_device(device)));
            let drawn = self.network.forward(
                standard.as_ref(),
                &noise.to_device(device),
                stage..=stage,
                Mode::frozen(precision),
            );
            result.slice(0, start, end, 1).copy_(&quantised(&drawn.images[0], 256).to_kind(Kind::Uint8).contiguous());
            progress(end as f64 / count as f64)?;
        }
        Ok(result)
    }
}
