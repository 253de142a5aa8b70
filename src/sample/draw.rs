//! Chooses values at random, or keeps known ones.

use std::ops::Range;

use super::distribution::{Chooser, Components, Distribution, Place, Split};
use super::{Request, SamplingOptions};
use crate::backend::memory::values;
use crate::backend::simd::SimdBackend;
use crate::kernels::activation::{exponentiate, largest, total};

/// Values of an image whose noise is made at once, beyond those of the rows in use.
const WINDOW_VALUES: usize = 1 << 18;

/// Holds the noise and the known values of only a window of rows, so that memory does not grow with the height.
pub struct Draw<'a> {
    request: Unshared<&'a Request<'a>>,
    options: SamplingOptions,
    shape: [i64; 3],
    levels: usize,
    images: Range<usize>,
    rows: Range<usize>,
    /// `[images, rows, W, colours]`
    noise: Vec<f32>,
    given: Vec<i32>,
}

/// Tensors are not `Sync`.
struct Unshared<T>(T);
// SAFETY: only `Draw::prepare` reaches its content, through `&mut self`.
unsafe impl<T> Sync for Unshared<T> {}

impl<'a> Draw<'a> {
    pub fn new(request: &'a Request, shape: [i64; 3], levels: usize) -> Self {
        let options = request.options;
        let request = Unshared(request);
        Self { request, options, shape, levels, images: 0..0, rows: 0..0, noise: Vec::new(), given: Vec::new() }
    }

    fn row_length(&self) -> usize {
        (self.shape[1] * self.shape[2]) as usize
    }
}

impl Chooser for Draw<'_> {
    const IS_ORDERED: bool = false;
    type Scratch = ValueSampler;

    fn scratch(&self) -> ValueSampler {
        ValueSampler { options: self.options, weights: vec![0.0; self.levels], ranked: vec![0.0; self.levels] }
    }

    fn prepare(&mut self, images: Range<usize>, rows: Range<usize>) {
        if images != self.images || rows.end > self.rows.end {
            let more = (2 * rows.len()).max(WINDOW_VALUES / self.row_length());
            self.rows = rows.start..(rows.end + more).min(self.shape[0] as usize);
            self.images = images;
            let [images, rows] = [&self.images, &self.rows].map(|range| range.start as i64..range.end as i64);
            let (noise, given) = self.request.0.noise_and_given(images, rows, self.shape);
            values(&noise).clone_into(&mut self.noise);
            values(&given).clone_into(&mut self.given);
        }
    }

    #[inline(always)]
    fn choose<M: SimdBackend>(&self, simd: M, sampler: &mut ValueSampler, from: Distribution, place: Place) -> usize {
        let first_row = (place.image - self.images.start) * self.rows.len();
        let at = first_row * self.row_length() + place.index - self.rows.start * self.row_length();
        match (self.given[at], from) {
            (given @ 0.., _) => given as usize,
            (_, Distribution::Softmax(logits)) => sampler.softmax(simd, logits, self.noise[at]),
            (_, Distribution::Mixture(components)) => sampler.mixture(simd, components, self.noise[at]),
        }
    }
}

/// One thread's scratch space.
pub struct ValueSampler {
    options: SamplingOptions,
    /// The unnormalised probability of each level.
    weights: Vec<f32>,
    ranked: Vec<f32>,
}

impl ValueSampler {
    #[inline(always)]
    fn softmax<M: SimdBackend>(&mut self, simd: M, logits: &[f32], noise: f32) -> usize {
        self.weights.copy_from_slice(logits);
        let least = self.least_kept();
        exponentiate(simd, &mut self.weights, self.options.inverse_temperature as f32);
        if let Some(least) = least {
            self.weights
                .iter_mut()
                .zip(logits)
                .filter(|(_, logit)| **logit < least)
                .for_each(|(weight, _)| *weight = 0.0);
        }
        self.pick(simd, noise)
    }

    /// As `pick`, by a search of the cumulative probabilities. Only temperature and top-k need every level.
    #[inline(always)]
    fn mixture<M: SimdBackend>(&mut self, simd: M, components: &Components, noise: f32) -> usize {
        if self.options.top_k.is_some() || self.options.inverse_temperature != 1.0 {
            components.fill_masses(simd, &mut self.weights);
            self.temper(simd);
            return self.pick(simd, noise);
        }
        let threshold = noise * components.total;
        let mut split = Split::new(0, self.weights.len());
        while split.length > 1 {
            let below: u32 = components.cumulative(simd, split).iter().map(|&sum| u32::from(sum < threshold)).sum();
            split = split.part((below as usize).min(split.parts() - 1));
        }
        split.start
    }

    /// The k-th largest of `weights`, under top-k.
    fn least_kept(&mut self) -> Option<f32> {
        let k = self.options.top_k.map(|k| k as usize).filter(|&k| k < self.weights.len())?;
        self.ranked.copy_from_slice(&self.weights);
        Some(*self.ranked.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1)
    }

    /// Applies top-k and temperature to probabilities.
    #[inline(always)]
    fn temper<M: SimdBackend>(&mut self, simd: M) {
        if let Some(least) = self.least_kept() {
            self.weights.iter_mut().filter(|weight| **weight < least).for_each(|weight| *weight = 0.0);
        }
        if self.options.inverse_temperature != 1.0 {
            let peak = largest(simd, &self.weights);
            let inverse_temperature = self.options.inverse_temperature as f32;
            self.weights.iter_mut().for_each(|weight| *weight = (*weight / peak).powf(inverse_temperature));
        }
    }

    /// The first level at which the running sum of `weights` reaches `noise` of the total.
    #[inline(always)]
    fn pick<M: SimdBackend>(&self, simd: M, noise: f32) -> usize {
        let mut left = noise * total(simd, &self.weights);
        let mut start = 0;
        for vector in self.weights.chunks_exact(M::LANES) {
            let sum = simd.load_f32(vector).total();
            if sum >= left {
                break;
            }
            left -= sum;
            start += M::LANES;
        }
        let reached = self.weights[start..].iter().position(|&weight| {
            left -= weight;
            left <= 0.0 && weight > 0.0
        });
        // Rounding can leave a little over, which goes to the last possible level.
        reached
            .map(|level| start + level)
            .or_else(|| self.weights.iter().rposition(|&weight| weight > 0.0))
            .unwrap_or(0)
    }
}
