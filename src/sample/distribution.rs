//! One value's distribution, natively, and the interface of whatever chooses a value from it: a random draw, a known
//! image or a compressed stream. Call these inside `SimdBackend::vectorize`.
//!
//! Nothing here adds across lanes, so every instruction set gives the same bits.

use std::ops::Range;

use crate::backend::simd::{Lanes, SimdBackend};
use crate::kernels::mixture::{Bin, LEAST_LOG_SCALE, Mixture};

/// A level is found by splitting a range of levels into this many parts, again and again.
pub const PARTS: usize = 16;

#[derive(Clone, Copy)]
pub enum Distribution<'a> {
    /// The logit of each level.
    Softmax(&'a [f32]),
    Mixture(&'a Components),
}

/// One value of a call's images.
#[derive(Clone, Copy)]
pub struct Place {
    pub image: usize,
    /// Within the image.
    pub index: usize,
    /// Grows in the image's order of values: by step, then by colour, then by row.
    pub turn: usize,
}

pub trait Chooser: Sync {
    /// Whether an image's values must be chosen one at a time, in turn.
    const IS_ORDERED: bool;
    /// One thread's own.
    type Scratch: Send;

    fn scratch(&self) -> Self::Scratch;
    /// Comes before the values of these rows of these images are chosen.
    fn prepare(&mut self, _images: Range<usize>, _rows: Range<usize>) {}
    fn choose<M: SimdBackend>(&self, simd: M, scratch: &mut Self::Scratch, from: Distribution, place: Place) -> usize;
    /// Follows some whole steps, with every thread's scratch.
    fn collect(&mut self, _scratches: Vec<&mut Self::Scratch>) {}
}

/// Some levels, in equal parts but for the last.
#[derive(Clone, Copy)]
pub struct Split {
    pub start: usize,
    pub length: usize,
    /// Levels in a part.
    pub stride: usize,
}

impl Split {
    #[inline(always)]
    pub fn new(start: usize, length: usize) -> Self {
        Self { start, length, stride: length.div_ceil(PARTS) }
    }

    #[inline(always)]
    pub fn parts(self) -> usize {
        if self.length == PARTS * self.stride { PARTS } else { self.length.div_ceil(self.stride) }
    }

    #[inline(always)]
    pub fn part(self, part: usize) -> Self {
        Self::new(self.start + part * self.stride, self.stride.min(self.length - part * self.stride))
    }
}

/// One pixel's mixture, for one colour at a time.
pub struct Components {
    mixture: Mixture,
    count: usize,
    /// By component, padded to whole vectors. The log joint probability with the earlier colours; that as a share,
    /// not normalised; and the mean and the reciprocal of the scale, in the frame.
    joints: Vec<f32>,
    shares: Vec<f32>,
    means: Vec<f32>,
    inverse_scales: Vec<f32>,
    /// Of the shares.
    pub total: f32,
    /// The frame, and the pixel's values so far in levels.
    pub frame: Vec<f32>,
    pub values: Vec<f32>,
    centre: f32,
    inverse_unit: f32,
}

impl Components {
    pub fn new(mixture: Mixture) -> Self {
        let count = mixture.components as usize;
        let colours = mixture.colours as usize;
        let [joints, shares, means, inverse_scales] = [(); 4].map(|()| vec![0.0; count.next_multiple_of(16)]);
        let frame = vec![mixture.half_range(); colours + 1];
        let values = vec![0.0; colours];
        Self {
            mixture,
            count,
            joints,
            shares,
            means,
            inverse_scales,
            total: 0.0,
            frame,
            values,
            centre: 0.0,
            inverse_unit: 0.0,
        }
    }

    /// Becomes the distribution of `colour`. Colours come in order, each after `values` has got the one before.
    #[inline(always)]
    pub fn advance<M: SimdBackend>(&mut self, simd: M, outputs: &[f32], colour: usize) {
        let mixture = self.mixture;
        self.inverse_unit = 1.0 / self.frame[self.values.len()];
        for at in simd.starts(self.count) {
            // Lanes past the last component hold other outputs, and are never used.
            let row = |index: i64| &outputs[index as usize * self.count + at..];
            let joint = match colour {
                0 => simd.load_f32(row(0)),
                _ => simd.load_f32(&self.joints[at..]) + self.log_mass(simd, at, self.values[colour - 1]),
            };
            let mut mean = simd.load_f32(row(mixture.mean_row(colour as i64)));
            for earlier in 0..colour {
                let output = simd.load_f32(row(mixture.coefficient_row(colour as i64, earlier as i64)));
                let value = simd.splat((self.values[earlier] - self.frame[earlier]) * self.inverse_unit);
                let own_mean = simd.load_f32(row(mixture.mean_row(earlier as i64)));
                let [coefficient, pull] = mixture.coupling(output, value, own_mean);
                mean = coefficient.mul_add(pull, mean);
            }
            let log_scale = simd.load_f32(row(mixture.log_scale_row(colour as i64)));
            let inverse_scale = (log_scale.max(simd.splat(LEAST_LOG_SCALE as f32)) * -1.0).exp();
            simd.store_f32(&mut self.joints[at..], joint);
            simd.store_f32(&mut self.means[at..], mean);
            simd.store_f32(&mut self.inverse_scales[at..], inverse_scale);
        }
        self.centre = self.frame[colour];
    }

    /// Follows `advance`. It is apart so that the long chains of several pixels can overlap.
    #[inline(always)]
    pub fn weigh<M: SimdBackend>(&mut self, simd: M) {
        let peak =
            self.joints[..self.count].iter().fold(f32::MIN, |peak, &joint| if joint > peak { joint } else { peak });
        for at in simd.starts(self.count) {
            let share = (simd.load_f32(&self.joints[at..]) - peak).exp();
            simd.store_f32(&mut self.shares[at..], share);
        }
        self.total = self.shares[..self.count].iter().sum();
    }

    /// Of `level`, under the components from `at` on.
    #[inline(always)]
    fn log_mass<M: SimdBackend>(&self, simd: M, at: usize, level: f32) -> Lanes<M::Simd> {
        let inverse_scale = simd.load_f32(&self.inverse_scales[at..]);
        let value = simd.splat((level - self.centre) * self.inverse_unit);
        let middle = (value - simd.load_f32(&self.means[at..])) * inverse_scale;
        let neighbours = [simd.splat(level), simd.splat((self.mixture.levels - 1) as f32 - level)];
        Bin::new(simd, middle, inverse_scale * (0.5 * self.inverse_unit), neighbours).log_mass
    }

    /// Levels `first`, `first + stride`, ... in the frame.
    #[inline(always)]
    fn series<M: SimdBackend>(&self, simd: M, first: f32, stride: f32) -> Lanes<M::Simd> {
        const COUNTING: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        simd.load_f32(&COUNTING).mul_add(simd.splat(stride), simd.splat(first - self.centre)) * self.inverse_unit
    }

    /// Out of `total`: the probability of all levels up to the end of each part, were every part whole and no level
    /// the highest.
    #[inline(always)]
    pub fn cumulative<M: SimdBackend>(&self, simd: M, split: Split) -> [f32; PARTS] {
        let mut sums = [0.0; PARTS];
        for at in simd.starts(PARTS) {
            let first = (split.start + (at + 1) * split.stride) as f32 - 0.5;
            let edges = self.series(simd, first, split.stride as f32);
            let mut sum = simd.splat(0.0);
            for k in 0..self.count {
                let odds = ((simd.splat(self.means[k]) - edges) * self.inverse_scales[k]).exp();
                sum = sum + simd.splat(self.shares[k]) / (odds + 1.0);
            }
            simd.store_f32(&mut sums[at..], sum);
        }
        sums
    }

    /// Out of `total`: each level's probability, without the cancellation of differences in the tails.
    #[inline(always)]
    pub fn fill_masses<M: SimdBackend>(&self, simd: M, masses: &mut [f32]) {
        let last = masses.len() - 1;
        masses.fill(0.0);
        for k in 0..self.count {
            let [share, mean, inverse_scale] = [self.shares[k], self.means[k], self.inverse_scales[k]];
            let half = 0.5 * self.inverse_unit * inverse_scale;
            // The three factors of `Bin`. The edge bins are written again below.
            let width = simd.splat(-share * (-2.0 * half).exp_m1());
            let edges = [masses[0], masses[last]];
            for at in simd.starts(last + 1) {
                let middle = (self.series(simd, at as f32, 1.0) - mean) * inverse_scale;
                let mass = width / (((middle - half).exp() + 1.0) * ((middle * -1.0 - half).exp() + 1.0));
                let sum = simd.load_f32(&masses[at..]) + mass;
                simd.store_f32(&mut masses[at..], sum);
            }
            let middle = |level: usize| ((level as f32 - self.centre) * self.inverse_unit - mean) * inverse_scale;
            masses[0] = edges[0] + share / (1.0 + (-middle(0) - half).exp());
            masses[last] = edges[1] + share / (1.0 + (middle(last) - half).exp());
        }
    }
}
