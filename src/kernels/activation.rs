//! What follows a layer's sum, one pixel at a time. Call these inside `Machine::vectorize`.

use super::part_mut;
use crate::backend::simd::Machine;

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

    /// An activation of two halves leaves its two factors in `saved`, unless that is empty.
    #[inline(always)]
    pub fn forward<M: Machine>(self, machine: M, sum: &[f32], out: &mut [M::Element], saved: &mut [M::Element]) {
        let width = out.len();
        for at in machine.starts(width) {
            let first = machine.load_f32(&sum[at..]);
            let value = match self {
                Self::Identity => first,
                Self::Relu => first.max(machine.splat(0.0)),
                Self::Leaky => first.max(first * LEAK),
                Self::Glu | Self::Gate => {
                    let value = if self == Self::Gate { first.tanh() } else { first };
                    let opening = machine.load_f32(&sum[width + at..]).sigmoid();
                    if !saved.is_empty() {
                        machine.store(&mut saved[at..width], value);
                        machine.store(&mut saved[width + at..], opening);
                    }
                    value * opening
                }
            };
            machine.store(&mut out[at..], value);
        }
    }

    /// `forward` over rows of `width` outputs, whose sums are padded to whole vectors.
    #[inline(always)]
    pub fn forward_rows<M: Machine>(
        self,
        machine: M,
        sums: &[f32],
        width: usize,
        out: &mut [M::Element],
        saved: &mut [M::Element],
    ) {
        // With one half and no padding, all the rows are one.
        let width = if self.halves() == 1 && width.is_multiple_of(M::LANES) { out.len() } else { width };
        let columns = width * self.halves() as usize;
        let kept = if saved.is_empty() { 0 } else { columns };
        for (row, (sum, out)) in
            sums.chunks(columns.next_multiple_of(M::LANES)).zip(out.chunks_exact_mut(width)).enumerate()
        {
            self.forward(machine, sum, out, part_mut(saved, row, kept));
        }
    }

    /// `backward` over rows of `width` outputs.
    #[inline(always)]
    pub fn backward_rows<M: Machine>(
        self,
        machine: M,
        upstream: &[M::Element],
        width: usize,
        saved: &[M::Element],
        out: &mut [M::Element],
    ) {
        let width = if self.halves() == 1 { upstream.len() } else { width };
        let columns = width * self.halves() as usize;
        for ((upstream, saved), out) in
            upstream.chunks_exact(width).zip(saved.chunks_exact(columns)).zip(out.chunks_exact_mut(columns))
        {
            self.backward(machine, upstream, saved, out);
        }
    }

    /// The gradient of the sum. `saved` is the two factors, or else the output.
    #[inline(always)]
    pub fn backward<M: Machine>(
        self,
        machine: M,
        upstream: &[M::Element],
        saved: &[M::Element],
        out: &mut [M::Element],
    ) {
        let (width, one) = (upstream.len(), machine.splat(1.0));
        for at in machine.starts(width) {
            let upstream = machine.load(&upstream[at..]);
            match self {
                Self::Identity => machine.store(&mut out[at..], upstream),
                Self::Relu => machine.store(&mut out[at..], upstream.where_positive(machine.load(&saved[at..]))),
                Self::Leaky => {
                    let slope = machine.splat(1.0 - LEAK).where_positive(machine.load(&saved[at..])) + LEAK;
                    machine.store(&mut out[at..], upstream * slope);
                }
                Self::Glu | Self::Gate => {
                    let (value, opening) = (machine.load(&saved[at..]), machine.load(&saved[width + at..]));
                    let slope = if self == Self::Gate { one - value * value } else { one };
                    machine.store(&mut out[at..width], upstream * opening * slope);
                    machine.store(&mut out[width + at..], upstream * opening * value * (one - opening));
                }
            }
        }
    }
}

#[inline(always)]
pub fn largest<M: Machine>(machine: M, values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(M::LANES);
    let mut best = machine.splat(vectors.remainder().iter().copied().fold(f32::MIN, f32::max));
    for vector in vectors {
        best = best.max(machine.load_f32(vector));
    }
    best.largest()
}

#[inline(always)]
pub fn total<M: Machine>(machine: M, values: &[f32]) -> f32 {
    let mut sum = machine.splat(0.0);
    for at in machine.starts(values.len()) {
        sum = sum + machine.load_f32(&values[at..]);
    }
    sum.total()
}

/// Replaces each logit with `exp((logit - largest) * sharpness)`, and returns the largest.
#[inline(always)]
pub fn exponentiate<M: Machine>(machine: M, logits: &mut [f32], sharpness: f32) -> f32 {
    let peak = largest(machine, logits);
    for at in machine.starts(logits.len()) {
        let weight = ((machine.load_f32(&logits[at..]) - peak) * sharpness).exp();
        machine.store_f32(&mut logits[at..], weight);
    }
    peak
}

/// The nats of `target` under a softmax. Overwrites `logits`, and leaves their gradient in `saved` unless it is empty.
#[inline(always)]
pub fn cross_entropy<M: Machine>(machine: M, logits: &mut [f32], target: usize, saved: &mut [M::Element]) -> f32 {
    let chosen = logits[target];
    let peak = exponentiate(machine, logits, 1.0);
    let sum = total(machine, logits);
    logits[target] -= sum;
    for at in machine.starts(saved.len()) {
        machine.store(&mut saved[at..], machine.load_f32(&logits[at..]) * sum.recip());
    }
    sum.ln() + (peak - chosen)
}
