//! A logistic mixture's log-probability at every level. Each lane is a level.

use tch::{Kind, Tensor};

use super::last;
use super::mixture::Bin;
use crate::backend::memory::{values, values_mut};
use crate::backend::simd::{Kernel, Lanes, SimdBackend};
use crate::backend::{pool, threads};

/// Each tensor is contiguous f32 `[.., components]`. The output is `[.., levels]`.
pub struct AllLevels {
    pub log_weights: Tensor,
    /// In levels, as the scales are.
    pub means: Tensor,
    pub inverse_scales: Tensor,
    pub levels: usize,
}

impl Kernel for AllLevels {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let levels = self.levels;
        let components = last(&self.means);
        let mut shape = self.means.size();
        shape[self.means.dim() - 1] = levels as i64;
        let mut output = pool::tensor(&shape, Kind::Float);
        let [log_weights, means, inverse_scales] =
            [&self.log_weights, &self.means, &self.inverse_scales].map(values::<f32>);
        let all_levels: Vec<f32> = (0..levels).map(|level| level as f32).collect();
        let rows = values_mut::<f32>(&mut output).chunks_mut(levels);
        let scratch = || vec![simd.splat(0.0); components];
        threads::fold(rows, scratch, |joints: &mut Vec<Lanes<M::Simd>>, pixel, row| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for at in simd.starts(levels) {
                        let level = simd.load_f32(&all_levels[at..]);
                        let neighbours = [level, simd.splat((levels - 1) as f32) - level];
                        let mut peak = simd.splat(f32::MIN);
                        for (k, joint) in (pixel * components..).zip(joints.iter_mut()) {
                            let middle = (level - means[k]) * inverse_scales[k];
                            let half = simd.splat(0.5 * inverse_scales[k]);
                            *joint = Bin::new(simd, middle, half, neighbours).log_mass + log_weights[k];
                            peak = peak.max(*joint);
                        }
                        let mut sum = simd.splat(0.0);
                        for &joint in joints.iter() {
                            sum = sum + (joint - peak).exp();
                        }
                        simd.store_f32(&mut row[at..], peak + sum.ln());
                    }
                },
            );
        });
        output
    }
}
