//! A value as a few symbols. Each picks one of up to sixteen parts of the levels that are left, so a mixture is never
//! evaluated at every level, and the floor under each probability costs almost nothing even among 65,536 levels.

use std::borrow::Borrow;
use std::num::NonZeroU32;

use constriction::stream::model::{DecoderModel, EncoderModel, EntropyModel};

use crate::backend::simd::SimdBackend;
use crate::kernels::activation::exponentiate;
use crate::sample::distribution::{Distribution, PARTS, Split};

pub const PRECISION: usize = 24;
const ALL: u32 = 1 << PRECISION;
/// The rest covers each part's floor of one count, and rounding.
const SHARED: f32 = (ALL - 64) as f32;

/// The probabilities of one symbol, in fixed point.
pub struct Table {
    /// Of each part's interval. The last part takes what is left over, and so ends at `ALL`, as do the absent ones.
    ends: [u32; PARTS],
}

impl Table {
    /// `masses` are not negative, and zero from `parts` on.
    #[inline(always)]
    fn new(masses: [f32; PARTS], parts: usize) -> Self {
        // In pairs: a fixed order with a short chain.
        let mut sums = masses;
        for half in [8, 4, 2, 1] {
            for at in 0..half {
                sums[at] += sums[at + half];
            }
        }
        // Where the whole range is too unlikely to resolve, its parts are equally likely.
        let is_resolved = sums[0] > 1e-30 && sums[0] < 1e30;
        let scale = SHARED / sums[0];
        let counts = if is_resolved { masses.map(|mass| (mass * scale) as u32) } else { [ALL / 32; PARTS] };
        let mut end = 0;
        let mut ends = [ALL; PARTS];
        for (slot, count) in ends[..parts - 1].iter_mut().zip(counts) {
            end += count + 1;
            *slot = end;
        }
        Self { ends }
    }

    #[inline(always)]
    pub fn interval(&self, part: usize) -> Interval {
        let start = part.checked_sub(1).map_or(0, |before| self.ends[before]);
        Interval { start, count: NonZeroU32::new(self.ends[part] - start).expect("every part has a count") }
    }
}

/// All that the encoder needs of a table.
#[derive(Clone, Copy)]
pub struct Interval {
    start: u32,
    count: NonZeroU32,
}

impl EntropyModel<PRECISION> for Interval {
    type Symbol = ();
    type Probability = u32;
}

impl EncoderModel<PRECISION> for Interval {
    #[inline(always)]
    fn left_cumulative_and_probability(&self, _: impl Borrow<()>) -> Option<(u32, NonZeroU32)> {
        Some((self.start, self.count))
    }
}

impl EntropyModel<PRECISION> for Table {
    type Symbol = usize;
    type Probability = u32;
}

impl DecoderModel<PRECISION> for Table {
    #[inline(always)]
    fn quantile_function(&self, quantile: u32) -> (usize, u32, NonZeroU32) {
        let part = self.ends.iter().map(|&end| u32::from(end <= quantile)).sum::<u32>() as usize;
        let Interval { start, count } = self.interval(part);
        (part, start, count)
    }
}

/// Finds a level, with `choose` picking a part of each split by its table. `weights` has a place for every level.
#[inline(always)]
pub fn code<M: SimdBackend>(
    simd: M,
    from: Distribution,
    weights: &mut [f32],
    mut choose: impl FnMut(Split, &Table) -> usize,
) -> usize {
    let mut split = Split::new(0, weights.len());
    // A mixture's cumulative probability at both ends of the split.
    let mut bounds = [0.0; 2];
    match from {
        Distribution::Softmax(logits) => {
            weights.copy_from_slice(logits);
            exponentiate(simd, weights, 1.0);
        }
        Distribution::Mixture(components) => bounds[1] = components.total,
    }
    while split.length > 1 {
        let parts = split.parts();
        let mut masses = [0.0; PARTS];
        let mut edges = [bounds[0]; PARTS + 1];
        match from {
            Distribution::Softmax(_) => {
                for (mass, part) in masses.iter_mut().zip(weights[split.start..][..split.length].chunks(split.stride)) {
                    *mass = part.iter().sum();
                }
            }
            Distribution::Mixture(components) => {
                let cumulative = components.cumulative(simd, split);
                for part in 0..PARTS {
                    edges[part + 1] = if part + 1 < parts { cumulative[part] } else { bounds[1] };
                }
                // In the upper tail a difference can round to nothing, which would cost 24 bits.
                let rounding = bounds[1] * (f32::EPSILON / 2.0);
                for part in 0..PARTS {
                    let mass = edges[part + 1] - edges[part];
                    let least = if part < parts { rounding } else { 0.0 };
                    masses[part] = if mass > least { mass } else { least };
                }
            }
        }
        let part = choose(split, &Table::new(masses, parts));
        bounds = [edges[part], edges[part + 1]];
        split = split.part(part);
    }
    split.start
}
