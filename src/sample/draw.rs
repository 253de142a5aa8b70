//! Draws one value from a head's outputs, natively. Call these inside `SimdBackend::vectorize`.

use super::SamplingOptions;
use crate::backend::simd::SimdBackend;
use crate::kernels::activation::{exponentiate, largest, total};
use crate::kernels::part;
use crate::pixelcnn::logistic::{LEAST_LOG_SCALE, Mixture};

/// Draws values from their distributions, in one thread's scratch space.
pub struct ValueSampler {
    options: SamplingOptions,
    /// The unnormalised probability of each level.
    weights: Vec<f32>,
    ranked: Vec<f32>,
    /// Each level's scaled value.
    scaled: Vec<f32>,
    /// Of the mixture's components: log-probabilities given the colours so far, and the same as weights.
    posterior: Vec<f32>,
    shares: Vec<f32>,
}

impl ValueSampler {
    pub fn new(options: SamplingOptions, levels: usize) -> Self {
        let scaled = (0..levels).map(|level| (2 * level) as f32 / (levels - 1) as f32 - 1.0).collect();
        Self {
            options,
            weights: vec![0.0; levels],
            ranked: vec![0.0; levels],
            scaled,
            posterior: Vec::new(),
            shares: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn softmax<M: SimdBackend>(&mut self, simd: M, logits: &[f32], noise: f32) -> usize {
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

    /// Draws the colours of one pixel in turn. A value that is not negative is kept.
    #[inline(always)]
    pub fn mixture<M: SimdBackend>(
        &mut self,
        simd: M,
        mixture: Mixture,
        outputs: &[f32],
        noise: &[f32],
        values: &mut [i32],
    ) {
        let row = |index: i64| part(outputs, index as usize, mixture.components as usize);
        let half_bin = mixture.half_bin() as f32;
        let last = self.weights.len() - 1;
        row(0).clone_into(&mut self.posterior);
        for colour in 0..values.len() {
            // A component's mean, and the reciprocal of its scale.
            let component = |k: usize, values: &[i32], scaled: &[f32]| {
                let pull = |earlier: usize| {
                    row(mixture.coefficient_row(colour as i64, earlier as i64))[k].tanh()
                        * scaled[values[earlier] as usize]
                };
                let log_scale = row(mixture.log_scale_row(colour as i64))[k].max(LEAST_LOG_SCALE as f32);
                (row(mixture.mean_row(colour as i64))[k] + (0..colour).map(pull).sum::<f32>(), (-log_scale).exp())
            };
            if values[colour] < 0 {
                self.shares.clone_from(&self.posterior);
                exponentiate(simd, &mut self.shares, 1.0);
                self.weights.fill(0.0);
                for (k, &share) in self.shares.iter().enumerate() {
                    let (mean, inverse_scale) = component(k, values, &self.scaled);
                    let half = half_bin * inverse_scale;
                    // The three factors of `Mixture::component_log_probs`. The edge bins are written again below.
                    let width = simd.splat(-share * (-2.0 * half).exp_m1());
                    let edges = [self.weights[0], self.weights[last]];
                    for at in simd.starts(last + 1) {
                        let middle = (simd.load_f32(&self.scaled[at..]) - mean) * inverse_scale;
                        let mass = width / (((middle - half).exp() + 1.0) * ((middle * -1.0 - half).exp() + 1.0));
                        let sum = simd.load_f32(&self.weights[at..]) + mass;
                        simd.store_f32(&mut self.weights[at..], sum);
                    }
                    self.weights[0] = edges[0] + share / (1.0 + ((1.0 + mean) * inverse_scale - half).exp());
                    self.weights[last] = edges[1] + share / (1.0 + ((1.0 - mean) * inverse_scale - half).exp());
                }
                self.temper(simd);
                values[colour] = self.pick(simd, noise[colour]) as i32;
            }
            // Only later colours read the posterior.
            if colour + 1 == values.len() {
                break;
            }
            let value = values[colour] as usize;
            for k in 0..self.posterior.len() {
                let (mean, inverse_scale) = component(k, values, &self.scaled);
                let middle = (self.scaled[value] - mean) * inverse_scale;
                let half = half_bin * inverse_scale;
                self.posterior[k] += match value {
                    0 => log_sigmoid(middle + half),
                    _ if value == last => log_sigmoid(half - middle),
                    _ => {
                        log_sigmoid(middle + half)
                            + log_sigmoid(half - middle)
                            + (-(-2.0 * half).exp_m1()).max(1e-30).ln()
                    }
                };
            }
        }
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

fn log_sigmoid(x: f32) -> f32 {
    x.min(0.0) - (-x.abs()).exp().ln_1p()
}
