//! What follows a layer's sum, one pixel at a time. Call these inside `SimdBackend::vectorize`.

use super::{part, part_mut};
use crate::backend::simd::{Lanes, SimdBackend};

pub const LEAK: f32 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    Identity,
    Relu,
    /// A ReLU that keeps `LEAK` of negative values.
    Leaky,
    /// `a * sigmoid(b)`, where `a` and `b` are the halves of the sum.
    Glu,
    /// `tanh(a) * sigmoid(b)`.
    Gate,
}

impl Activation {
    /// Columns of the sum for each output feature.
    pub fn halves(self) -> i64 {
        if matches!(self, Self::Glu | Self::Gate) { 2 } else { 1 }
    }

    /// The slope below zero, for an activation of one half.
    #[inline(always)]
    pub fn leak(self) -> Option<f32> {
        match self {
            Self::Identity => Some(1.0),
            Self::Relu => Some(0.0),
            Self::Leaky => Some(LEAK),
            Self::Glu | Self::Gate => None,
        }
    }

    /// An activation of two halves leaves its sigmoids in `gates`, unless that is empty.
    #[inline(always)]
    pub fn forward<M: SimdBackend>(self, simd: M, sum: &[f32], out: &mut [M::Element], gates: &mut [M::Element]) {
        let width = out.len();
        let one = simd.splat(1.0);
        match self {
            Self::Identity => map(
                simd,
                sum,
                out,
                #[inline(always)]
                |x| x,
            ),
            Self::Relu => map(
                simd,
                sum,
                out,
                #[inline(always)]
                |x| x.max(simd.splat(0.0)),
            ),
            Self::Leaky => map(
                simd,
                sum,
                out,
                #[inline(always)]
                |x| x.max(x * LEAK),
            ),
            Self::Glu | Self::Gate => {
                for at in simd.starts(width) {
                    let first = simd.load_f32(&sum[at..]);
                    let inverse_gate = simd.exp(simd.load_f32(&sum[width + at..]) * -1.0) + 1.0;
                    // tanh is a fraction too, so one division serves both.
                    let (above, below) = if self == Self::Gate {
                        let decay = simd.exp(first * -2.0);
                        (one - decay, one + decay)
                    } else {
                        (first, one)
                    };
                    let share = one / (inverse_gate * below);
                    if !gates.is_empty() {
                        simd.store(&mut gates[at..], below * share);
                    }
                    simd.store(&mut out[at..], above * share);
                }
            }
        }
    }

    /// `forward` over rows of `width` outputs, whose sums are padded to whole vectors.
    #[inline(always)]
    pub fn forward_rows<M: SimdBackend>(
        self,
        simd: M,
        sums: &[f32],
        width: usize,
        out: &mut [M::Element],
        gates: &mut [M::Element],
    ) {
        // With one half and no padding, all the rows are one.
        let width = if self.halves() == 1 && width.is_multiple_of(M::LANES) { out.len() } else { width };
        let stride = (width * self.halves() as usize).next_multiple_of(M::LANES);
        let kept = if gates.is_empty() { 0 } else { width };
        for (row, (sum, out)) in sums.chunks(stride).zip(out.chunks_exact_mut(width)).enumerate() {
            self.forward(simd, sum, out, part_mut(gates, row, kept));
        }
    }

    /// The gradient of the sums behind rows of `width` outputs. `saved` is those outputs and their gates.
    #[inline(always)]
    pub fn backward<M: SimdBackend>(
        self,
        simd: M,
        grad_output: &[M::Element],
        width: usize,
        [outputs, gates]: [&[M::Element]; 2],
        out: &mut [M::Element],
    ) {
        let leak = match self {
            Self::Identity => return out.copy_from_slice(grad_output),
            Self::Relu => 0.0,
            Self::Leaky => LEAK,
            Self::Glu | Self::Gate => {
                for (row, out) in out.chunks_exact_mut(2 * width).enumerate() {
                    let [grad_output, outputs, gates] =
                        [part(grad_output, row, width), part(outputs, row, width), part(gates, row, width)];
                    for at in simd.starts(width) {
                        let [grad_output, output, gate] =
                            [simd.load(&grad_output[at..]), simd.load(&outputs[at..]), simd.load(&gates[at..])];
                        // gate * (1 - tanh^2), where tanh is output / gate.
                        let slope = if self == Self::Gate { gate - output * (output / gate) } else { gate };
                        simd.store(&mut out[at..width], grad_output * slope);
                        simd.store(&mut out[width + at..], grad_output * (output - output * gate));
                    }
                }
                return;
            }
        };
        for at in simd.starts(out.len()) {
            let slope = simd.splat(1.0 - leak).where_positive(simd.load(&outputs[at..])) + leak;
            simd.store(&mut out[at..], simd.load(&grad_output[at..]) * slope);
        }
    }
}

#[inline(always)]
fn map<M: SimdBackend>(
    simd: M,
    sum: &[f32],
    out: &mut [M::Element],
    function: impl Fn(Lanes<M::Simd>) -> Lanes<M::Simd>,
) {
    let (whole, rest) = out.split_at_mut(out.len() / M::LANES * M::LANES);
    for (out, sum) in whole.chunks_exact_mut(M::LANES).zip(sum.chunks_exact(M::LANES)) {
        simd.store(out, function(simd.load_f32(sum)));
    }
    if !rest.is_empty() {
        simd.store(rest, function(simd.load_f32(&sum[whole.len()..])));
    }
}

/// Adds every row of `matrix` to `total`.
#[inline(always)]
pub fn add_rows<M: SimdBackend>(simd: M, matrix: &[M::Element], total: &mut [f32]) {
    const ROWS: usize = 8;
    let columns = total.len();
    let bands = matrix.chunks_exact(ROWS * columns);
    for row in bands.remainder().chunks_exact(columns) {
        for at in simd.starts(columns) {
            let sum = simd.load_f32(&total[at..]) + simd.load(&row[at..]);
            simd.store_f32(&mut total[at..], sum);
        }
    }
    for band in bands {
        for at in simd.starts(columns) {
            // Lanes past the end of a row hold the next one's start, and are not stored.
            let mut sum = simd.load(&band[at..]);
            for row in 1..ROWS {
                sum = sum + simd.load(&band[row * columns + at..]);
            }
            sum = sum + simd.load_f32(&total[at..]);
            simd.store_f32(&mut total[at..], sum);
        }
    }
}

#[inline(always)]
pub fn largest<M: SimdBackend>(simd: M, values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(M::LANES);
    let mut best = simd.splat(vectors.remainder().iter().copied().fold(f32::MIN, f32::max));
    for vector in vectors {
        best = best.max(simd.load_f32(vector));
    }
    best.largest()
}

#[inline(always)]
pub fn total<M: SimdBackend>(simd: M, values: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for at in simd.starts(values.len()) {
        sum = sum + simd.load_f32(&values[at..]);
    }
    sum.total()
}

/// Replaces each logit with `exp((logit - largest) * inverse_temperature)`. Returns the largest and the sum.
#[inline(always)]
pub fn exponentiate<M: SimdBackend>(simd: M, logits: &mut [f32], inverse_temperature: f32) -> (f32, f32) {
    let peak = largest(simd, logits);
    let mut sum = simd.splat(0.0);
    let (whole, rest) = logits.split_at_mut(logits.len() / M::LANES * M::LANES);
    for vector in whole.chunks_exact_mut(M::LANES) {
        let weights = simd.exp((simd.load_f32(vector) - peak) * inverse_temperature);
        simd.store_f32(vector, weights);
        sum = sum + weights;
    }
    if !rest.is_empty() {
        simd.store_f32(rest, simd.exp((simd.load_f32(rest) - peak) * inverse_temperature));
        sum = sum + simd.load_f32(rest);
    }
    (peak, sum.total())
}

/// The nats of `target` under a softmax. Overwrites `logits`, and leaves their gradient in `saved` unless it is empty.
#[inline(always)]
pub fn cross_entropy<M: SimdBackend>(simd: M, logits: &mut [f32], target: usize, saved: &mut [M::Element]) -> f32 {
    let chosen = logits[target];
    let (peak, sum) = exponentiate(simd, logits, 1.0);
    logits[target] -= sum;
    for at in simd.starts(saved.len()) {
        simd.store(&mut saved[at..], simd.load_f32(&logits[at..]) * sum.recip());
    }
    sum.ln() + (peak - chosen)
}
