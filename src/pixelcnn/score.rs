//! Scores images of any size: small ones in batches that stay in cache, and large ones in strips of rows.

use std::ops::Range;

use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use super::PixelCnn;
use super::conditioning::Conditions;
use super::config::Config;
use crate::backend::threads;
use crate::error::{Result, ensure_returnable};
use crate::nn::{Mode, uses_kernels};

/// Values of the widest layer that a CPU thread scores at once: few enough to stay in cache.
const BATCH_VALUES: i64 = 1 << 20;
/// The same in one strip, which all the threads share.
const STRIP_VALUES: i64 = 1 << 23;
const GPU_VALUES: i64 = 1 << 27;

/// What `PixelCnn::score` gives a log-probability for.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    /// `[N]`, f64
    Images,
    /// Each value of the images, given the earlier ones: f32 in their shape.
    Values,
    /// Every level that each value could have had: `[N, H, W, colours, levels]`, f32.
    Levels,
}

/// Rows that are scored together. Those of `read` above `scored` are all that these can see, so there is no seam.
struct Strip {
    read: Range<i64>,
    scored: Range<i64>,
}

impl PixelCnn {
    /// Log-probabilities in nats, computed in fp32, on the CPU. `progress` is told the share done, and may stop the work.
    pub fn score(
        &self,
        images: &Tensor,
        conditions: &Conditions,
        detail: Detail,
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let Config { colours, levels, .. } = self.config;
        let [height, width] = self.config.check_images(images)?;
        let count = images.size()[0];
        self.conditioner.check(conditions, count, [height, width])?;
        let result = match detail {
            Detail::Images => Tensor::zeros([count], (Kind::Double, Device::Cpu)),
            Detail::Values => Tensor::empty(images.size(), (Kind::Float, Device::Cpu)),
            Detail::Levels => {
                ensure_returnable(count, 4 * height * width * colours * levels)?;
                Tensor::empty([count, height, width, colours, levels], (Kind::Float, Device::Cpu))
            }
        };
        let (batch_size, strips) = self.partition([height, width], detail);
        let mode = Mode::evaluation(Kind::Float);
        for start in (0..count).step_by(batch_size as usize) {
            let length = batch_size.min(count - start);
            let mut own = result.narrow(0, start, length);
            for Strip { read, scored } in &strips {
                let maps = conditions.of_rows(read);
                let conditions = maps.as_ref().unwrap_or(conditions);
                let conditioning = self.conditioner.evaluate(conditions, start..start + length, Kind::Float)?;
                let batch = images.narrow(0, start, length).slice(1, read.start, read.end, 1);
                let batch = batch.to_device(self.graph.device).to_kind(Kind::Int64);
                let scores = match detail {
                    Detail::Images => -self.nats(&batch, &conditioning, mode, None),
                    Detail::Values => -self.nats_by_value(&batch, &conditioning, mode),
                    Detail::Levels => self.logits(&batch, &conditioning, mode, None).log_softmax(-1, None),
                };
                let scores = scores.slice(1, scored.start - read.start, None, 1);
                if detail == Detail::Images {
                    own += scores.sum_dim_intlist(&[1, 2, 3][..], false, Kind::Double).to_device(Device::Cpu);
                } else {
                    own.slice(1, scored.start, scored.end, 1).copy_(&scores);
                }
                progress((start as f64 + (length * scored.end) as f64 / height as f64) / count as f64)?;
            }
        }
        Ok(result)
    }

    /// The images in a batch, and each batch's strips.
    fn partition(&self, [height, width]: [i64; 2], detail: Detail) -> (i64, Vec<Strip>) {
        let is_gpu = self.graph.device.is_cuda();
        // On the CPU, the head's outputs are stored only where they are the result.
        let stored = self.graph.features.len() - usize::from(!is_gpu && detail != Detail::Levels);
        let mut widest = self.graph.features[..stored].iter().map(|features| features.width).max().unwrap_or(1);
        if let (Some(mixture), Detail::Levels) = (self.config.mixture(), detail) {
            // Tensor operations hold every component at every level.
            let each_level = if uses_kernels(self.graph.device) { mixture.colours } else { mixture.components };
            widest = widest.max(mixture.levels * each_level);
        }
        let seen = self.graph.rows_seen();
        let rows = match self.config.learns_map() {
            true => height,
            false => (if is_gpu { GPU_VALUES } else { STRIP_VALUES } / (width * widest)).max(4 * seen + 1),
        };
        let rows = (height as u64).div_ceil((height as u64).div_ceil(rows as u64)) as i64;
        let strip = |top: i64| {
            let bottom = height.min(top + rows);
            Strip { read: (top - seen).max(0)..bottom, scored: top..bottom }
        };
        let values = height * width * widest;
        let batch_size = match (BATCH_VALUES / values) * threads::count() as i64 {
            _ if is_gpu => GPU_VALUES / values,
            0 => (STRIP_VALUES / values).min(threads::count() as i64),
            cached => cached,
        };
        (batch_size.max(1), (0..height).step_by(rows as usize).map(strip).collect())
    }
}
