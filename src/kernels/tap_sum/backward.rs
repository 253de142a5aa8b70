//! The backward pass. Each strip goes through the activation and every gradient while it is in cache.

use tch::{Device, Kind, Tensor};

use super::convolution::{Convolution, Shape};
use super::strips::Strips;
use super::weight_gradient::{WeightGradient, band_rows, row_pairs};
use super::{BAND, Finish, TapSum, Term, bands};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::Scratch;
use crate::backend::simd::{Kernel, SimdBackend};
use crate::backend::threads;
use crate::kernels::activation::{Activation, add_rows};
use crate::kernels::matmul::{Panels, Sums};
use crate::kernels::{last, part, split};

pub struct Backward<'a> {
    pub sum: &'a TapSum,
    pub addends: usize,
    pub finish: &'a Finish,
    /// The output, if an activation needs it, and what `Forward` saved.
    pub saved: &'a [Tensor; 2],
    pub grad_output: &'a Tensor,
    /// By operand.
    pub wanted: &'a [bool],
}

/// What one thread keeps while it goes through its strips.
struct Worker {
    /// The gradient of one strip's sum, where no addend wants it whole.
    sum: Scratch,
    packed: Panels,
    band: Scratch,
    padded_strips: Vec<Scratch>,
    weights: Vec<WeightGradient>,
}

impl Kernel for Backward<'_> {
    type Output = Vec<Option<Tensor>>;

    fn run<M: SimdBackend>(self, simd: M) -> Vec<Option<Tensor>> {
        let Self { sum, addends, finish, saved, grad_output, wanted } = self;
        let (count, shape) = sum.shape();
        let kind = sum.example().kind();
        let strips = Strips::new(count, shape);
        let columns = shape.channels;
        let row = shape.width * columns;
        let width = last(grad_output);
        let (activation, grad_features, grad_nats) = match finish {
            Finish::Activate(activation) => (Some(*activation), values::<M::Element>(grad_output), &[][..]),
            Finish::CrossEntropy(_) | Finish::Mixture(_) => (None, &[][..], values::<f32>(grad_output)),
        };
        let is_identity = activation == Some(Activation::Identity);
        let saved = saved.each_ref().map(values::<M::Element>);

        let adjoint = |term: &Term| {
            Convolution::adjoint(simd, strips.shape, &term.taps, values(&term.weight.to_kind(kind).contiguous()))
        };
        let adjoints: Vec<_> =
            sum.terms.iter().enumerate().map(|(k, term)| wanted[2 * k].then(|| adjoint(term))).collect();
        let inputs: Vec<_> = sum
            .terms
            .iter()
            .map(|term| (values::<M::Element>(&term.input), &term.taps[..], last(&term.input)))
            .collect();
        let mut grad_inputs: Vec<Tensor> =
            (0..inputs.len()).map(|k| sum.empty(if wanted[2 * k] { inputs[k].2 } else { 0 }, kind)).collect();
        let mut grad_sum = sum.empty(if addends > 0 && !is_identity { columns } else { 0 }, kind);
        let mut grad_bias = Tensor::zeros([strips.count() as i64, columns as i64], (Kind::Float, Device::Cpu));
        let reaches = || adjoints.iter().flatten().map(|convolution| convolution.reach);
        let above = reaches().map(|reach| reach.top).max().unwrap_or(0);
        let below = reaches().map(|reach| reach.bottom).max().unwrap_or(0);

        let mut by_input: Vec<_> =
            grad_inputs.iter_mut().map(|all| strips.split(values_mut::<M::Element>(all))).collect();
        let parts = (strips.split(values_mut::<M::Element>(&mut grad_sum)))
            .zip(split(values_mut::<f32>(&mut grad_bias), strips.count()))
            .zip(std::iter::repeat_with(|| by_input.iter_mut().flat_map(Iterator::next).collect::<Vec<_>>()));
        let worker = || Worker {
            sum: Scratch::default(),
            packed: Panels::new::<M>(columns),
            band: Scratch::default(),
            padded_strips: inputs.iter().map(|_| Scratch::default()).collect(),
            weights: (inputs.iter())
                .map(|&(_, taps, channels)| WeightGradient::new::<M>(Shape { channels, ..strips.shape }, taps, columns))
                .collect(),
        };
        let workers = threads::fold(parts, worker, |worker, strip, ((kept_sum, grad_bias), grad_inputs)| {
            let (image, rows) = strips.locate(strip);
            let pixels = rows.len() * shape.width;
            // The inputs' gradient also needs that of the sum in the neighbouring rows.
            let reached = strips.around(&rows, above, below);
            let own = (rows.start - reached.start) * row..(rows.end - reached.start) * row;
            let reached_sum = if is_identity {
                strips.rows_of(grad_features, image, reached.clone())
            } else {
                let length = reached.len() * row;
                let (target, copy) = if kept_sum.len() == length {
                    (kept_sum, &mut [][..])
                } else {
                    if worker.sum.len() * M::PER_WORD < length {
                        worker.sum = Scratch::dirty(length.div_ceil(M::PER_WORD));
                    }
                    (&mut bytemuck::cast_slice_mut(&mut worker.sum)[..length], kept_sum)
                };
                let saved = saved.map(|all| strips.rows_of(all, image, reached.clone()));
                let grad_output = strips.rows_of(grad_features, image, reached.clone());
                let grad_nats = strips.rows_of(grad_nats, image, reached.clone());
                simd.vectorize(
                    #[inline(always)]
                    || match activation {
                        Some(activation) => activation.backward(simd, grad_output, width, saved, target),
                        None => scale_groups(simd, saved[1], grad_nats, target),
                    },
                );
                copy.copy_from_slice(&target[own.start..][..copy.len()]);
                target
            };
            let grad_sum = &reached_sum[own];
            if wanted[wanted.len() - 1] {
                simd.vectorize(
                    #[inline(always)]
                    || add_rows(simd, grad_sum, grad_bias),
                );
            }
            for ((convolution, scratch), grad_input) in adjoints.iter().zip(&mut worker.padded_strips).zip(grad_inputs)
            {
                if let Some(convolution) = convolution {
                    let padded = convolution.padded::<M>(reached_sum, reached.start, rows.start, scratch);
                    convolve(simd, convolution, padded, pixels, &mut worker.band, grad_input);
                }
            }
            for (weight, &(input, ..)) in worker.weights.iter_mut().zip(&inputs) {
                weight.set_strip(simd, part(input, image, input.len() / count), rows.start);
            }
            if inputs.is_empty() {
                return;
            }
            // What the next strip starts with was written long ago, and has left the cache.
            let (next_image, next_rows) = strips.locate(strip + 1);
            let cold = [grad_features].into_iter().chain(inputs.iter().map(|input| input.0)).chain(saved);
            let mut next = cold
                .filter(|all| next_image < count && !all.is_empty())
                .map(|all| strips.rows_of(all, next_image, next_rows.clone()));
            let band_rows = band_rows::<M>(shape.width);
            for (top, grad_band) in (0..).step_by(band_rows).zip(grad_sum.chunks(band_rows * row)) {
                worker.packed.fill_pairs(simd, &row_pairs::<M>(grad_band, row), columns);
                for weight in &mut worker.weights {
                    let band = top..top + grad_band.len() / row;
                    weight.add_band(simd, band, &worker.packed, next.next().unwrap_or_default());
                }
            }
        });
        drop(by_input);

        let mut gradients = Vec::new();
        for (k, (term, grad_input)) in sum.terms.iter().zip(grad_inputs).enumerate() {
            let mut grad_weight = Tensor::zeros(term.weight.size(), (Kind::Float, Device::Cpu));
            for worker in &workers {
                let shares = worker.weights[k].sums.chunks(worker.packed.stride);
                for (total, share) in values_mut::<f32>(&mut grad_weight).chunks_mut(columns).zip(shares) {
                    total.iter_mut().zip(share).for_each(|(total, share)| *total += share);
                }
            }
            gradients.extend([wanted[2 * k].then_some(grad_input), Some(grad_weight)]);
        }
        let grad_sum = if is_identity { grad_output } else { &grad_sum };
        gradients.extend((0..addends).map(|_| Some(grad_sum.shallow_clone())));
        let grad_bias = grad_bias.view([count as i64, -1, columns as i64]).sum_dim_intlist(1, false, None);
        gradients.push(Some(grad_bias.sum_to_size(sum.bias.size())));
        gradients
    }
}

/// Multiplies each equal share of `source` by its factor.
#[inline(always)]
fn scale_groups<M: SimdBackend>(simd: M, source: &[M::Element], factors: &[f32], out: &mut [M::Element]) {
    let size = source.len() / factors.len();
    for ((source, out), &factor) in source.chunks_exact(size).zip(out.chunks_exact_mut(size)).zip(factors) {
        for at in simd.starts(size) {
            simd.store(&mut out[at..], simd.load(&source[at..]) * factor);
        }
    }
}

/// One convolution alone, into `out`.
fn convolve<M: SimdBackend>(
    simd: M,
    convolution: &Convolution,
    padded: &[f32],
    pixels: usize,
    sums: &mut Scratch,
    out: &mut [M::Element],
) {
    let channels = out.len() / pixels;
    let stride = channels.next_multiple_of(M::LANES);
    sums.reserve((BAND + 1) * stride);
    let (zeros, sums) = sums.split_at_mut(stride);
    zeros.fill(0.0);
    for (band, out) in bands(pixels).zip(out.chunks_mut(BAND * channels)) {
        convolution.multiply(simd, padded, band, Sums::from(Some(zeros), sums, stride).fetching(out));
        simd.vectorize(
            #[inline(always)]
            || Activation::Identity.forward_rows(simd, sums, channels, out, &mut []),
        );
    }
}
