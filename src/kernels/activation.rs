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

    /// An activation of two halves leaves its sigmoids in `openings`, unless that is empty.
    #[inline(always)]
    pub fn forward<M: SimdBackend>(self, machine: M, sum: &[f32], out: &mut [M::Element], openings: &mut [M::Element]) {
        let width = out.len();
        let one = machine.splat(1.0);
        match self {
            Self::Identity => map(
                machine,
                sum,
                out,
                #[inline(always)]
                |x| x,
            ),
            Self::Relu => map(
                machine,
                sum,
                out,
                #[inline(always)]
                |x| x.max(machine.splat(0.0)),
            ),
            Self::Leaky => map(
                machine,
                sum,
                out,
                #[inline(always)]
                |x| x.max(x * LEAK),
            ),
            Self::Glu | Self::Gate => {
                for at in machine.starts(width) {
                    let first = machine.load_f32(&sum[at..]);
                    let closing = machine.exp(machine.load_f32(&sum[width + at..]) * -1.0) + 1.0;
                    // tanh is a fraction too, so one division serves both.
                    let (above, below) = if self == Self::Gate {
                        let decay = machine.exp(first * -2.0);
                        (one - decay, one + decay)
                    } else {
                        (first, one)
                    };
                    let share = one / (closing * below);
                    if !openings.is_empty() {
                        machine.store(&mut openings[at..], below * share);
                    }
                    machine.store(&mut out[at..], above * share);
                }
            }
        }
    }

    /// `forward` over rows of `width` outputs, whose sums are padded to whole vectors.
    #[inline(always)]
    pub fn forward_rows<M: SimdBackend>(
        self,
        machine: M,
        sums: &[f32],
        width: usize,
        out: &mut [M::Element],
        openings: &mut [M::Element],
    ) {
        // With one half and no padding, all the rows are one.
        let width = if self.halves() == 1 && width.is_multiple_of(M::LANES) { out.len() } else { width };
        let stride = (width * self.halves() as usize).next_multiple_of(M::LANES);
        let kept = if openings.is_empty() { 0 } else { width };
        for (row, (sum, out)) in sums.chunks(stride).zip(out.chunks_exact_mut(width)).enumerate() {
            self.forward(machine, sum, out, part_mut(openings, row, kept));
        }
    }

    /// The gradient of the sums behind rows of `width` outputs. `saved` is those outputs and their openings.
    #[inline(always)]
    pub fn backward<M: SimdBackend>(
        self,
        machine: M,
        grad_output: &[M::Element],
        width: usize,
        [outputs, openings]: [&[M::Element]; 2],
        out: &mut [M::Element],
    ) {
        let leak = match self {
            Self::Identity => return out.copy_from_slice(grad_output),
            Self::Relu => 0.0,
            Self::Leaky => LEAK,
            Self::Glu | Self::Gate => {
                for (row, out) in out.chunks_exact_mut(2 * width).enumerate() {
                    let [grad_output, outputs, openings] =
                        [part(grad_output, row, width), part(outputs, row, width), part(openings, row, width)];
                    for at in machine.starts(width) {
                        let [grad_output, output, opening] = [
                            machine.load(&grad_output[at..]),
                            machine.load(&outputs[at..]),
                            machine.load(&openings[at..]),
                        ];
                        // opening * (1 - tanh^2), where tanh is output / opening.
                        let slope = if self == Self::Gate { opening - output * (output / opening) } else { opening };
                        machine.store(&mut out[at..width], grad_output * slope);
                        machine.store(&mut out[width + at..], grad_output * (output - output * opening));
                    }
                }
                return;
            }
        };
        for at in machine.starts(out.len()) {
            let slope = machine.splat(1.0 - leak).where_positive(machine.load(&outputs[at..])) + leak;
            machine.store(&mut out[at..], machine.load(&grad_output[at..]) * slope);
        }
    }
}

#[inline(always)]
fn map<M: SimdBackend>(
    machine: M,
    sum: &[f32],
    out: &mut [M::Element],
    function: impl Fn(Lanes<M::Simd>) -> Lanes<M::Simd>,
) {
    let (whole, rest) = out.split_at_mut(out.len() / M::LANES * M::LANES);
    for (out, sum) in whole.chunks_exact_mut(M::LANES).zip(sum.chunks_exact(M::LANES)) {
        machine.store(out, function(machine.load_f32(sum)));
    }
    if !rest.is_empty() {
        machine.store(rest, function(machine.load_f32(&sum[whole.len()..])));
    }
}

/// Adds every row of `matrix` to `total`.
#[inline(always)]
pub fn add_rows<M: SimdBackend>(machine: M, matrix: &[M::Element], total: &mut [f32]) {
    const ROWS: usize = 8;
    let columns = total.len();
    let bands = matrix.chunks_exact(ROWS * columns);
    for row in bands.remainder().chunks_exact(columns) {
        for at in machine.starts(columns) {
            let sum = machine.load_f32(&total[at..]) + machine.load(&row[at..]);
            machine.store_f32(&mut total[at..], sum);
        }
    }
    for band in bands {
        for at in machine.starts(columns) {
            // Lanes past the end of a row hold the next one's start, and are not stored.
            let mut sum = machine.load(&band[at..]);
            for row in 1..ROWS {
                sum = sum + machine.load(&band[row * columns + at..]);
            }
            sum = sum + machine.load_f32(&total[at..]);
            machine.store_f32(&mut total[at..], sum);
        }
    }
}

#[inline(always)]
pub fn largest<M: SimdBackend>(machine: M, values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(M::LANES);
    let mut best = machine.splat(vectors.remainder().iter().copied().fold(f32::MIN, f32::max));
    for vector in vectors {
        best = best.max(machine.load_f32(vector));
    }
    best.largest()
}

#[inline(always)]
pub fn total<M: SimdBackend>(machine: M, values: &[f32]) -> f32 {
    let mut sum = machine.splat(0.0);
    for at in machine.starts(values.len()) {
        sum = sum + machine.load_f32(&values[at..]);
    }
    sum.total()
}

/// Replaces each logit with `exp((logit - largest) * sharpness)`, and returns the largest and the sum.
#[inline(always)]
pub fn exponentiate<M: SimdBackend>(machine: M, logits: &mut [f32], sharpness: f32) -> (f32, f32) {
    let peak = largest(machine, logits);
    let mut sum = machine.splat(0.0);
    let (whole, rest) = logits.split_at_mut(logits.len() / M::LANES * M::LANES);
    for vector in whole.chunks_exact_mut(M::LANES) {
        let weights = machine.exp((machine.load_f32(vector) - peak) * sharpness);
        machine.store_f32(vector, weights);
        sum = sum + weights;
    }
    if !rest.is_empty() {
        machine.store_f32(rest, machine.exp((machine.load_f32(rest) - peak) * sharpness));
        sum = sum + machine.load_f32(rest);
    }
    (peak, sum.total())
}

/// The nats of `target` under a softmax. Overwrites `logits`, and leaves their gradient in `saved` unless it is empty.
#[inline(always)]
pub fn cross_entropy<M: SimdBackend>(machine: M, logits: &mut [f32], target: usize, saved: &mut [M::Element]) -> f32 {
    let chosen = logits[target];
    let (peak, sum) = exponentiate(machine, logits, 1.0);
    logits[target] -= sum;
    for at in machine.starts(saved.len()) {
        machine.store(&mut saved[at..], machine.load_f32(&logits[at..]) * sum.recip());
    }
    sum.ln() + (peak - chosen)
}
