//! The backward pass. Each image goes through the activation and every gradient while it is in cache.

use tch::{Device, Kind, Tensor};

use super::convolution::{Convolution, Shape};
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

/// What one thread keeps while it goes through its images.
struct Worker {
    /// The gradient of one image's sum, where no addend wants it whole.
    sum: Scratch,
    packed: Panels,
    band: Scratch,
    borders: Vec<Scratch>,
    weights: Vec<WeightGradient>,
}

impl Kernel for Backward<'_> {
    type Output = Vec<Option<Tensor>>;

    fn run<M: SimdBackend>(self, machine: M) -> Vec<Option<Tensor>> {
        let Self { sum, addends, finish, saved, grad_output, wanted } = self;
        let (count, shape) = sum.shape();
        let kind = sum.example().kind();
        let pixels = shape.height * shape.width;
        let columns = shape.channels;
        let width = last(grad_output);
        let (activation, from_features, from_nats) = match finish {
            Finish::Activate(activation) => (Some(*activation), values::<M::Element>(grad_output), &[][..]),
            Finish::CrossEntropy(_) => (None, &[][..], values::<f32>(grad_output)),
        };
        let is_identity = activation == Some(Activation::Identity);
        let saved = saved.each_ref().map(values::<M::Element>);

        let adjoint = |term: &Term| {
            Convolution::adjoint(machine, shape, &term.taps, values(&term.weight.to_kind(kind).contiguous()))
        };
        let adjoints: Vec<_> =
            sum.terms.iter().enumerate().map(|(k, term)| wanted[2 * k].then(|| adjoint(term))).collect();
        let inputs: Vec<_> = sum
            .terms
            .iter()
            .map(|term| (values::<M::Element>(&term.input), &term.taps[..], last(&term.input)))
            .collect();
        let mut of_inputs: Vec<Tensor> =
            (0..inputs.len()).map(|k| sum.empty(if wanted[2 * k] { inputs[k].2 } else { 0 }, kind)).collect();
        let mut of_sum = sum.empty(if addends > 0 && !is_identity { columns } else { 0 }, kind);
        let mut of_bias = Tensor::zeros([count as i64, columns as i64], (Kind::Float, Device::Cpu));

        let mut by_input: Vec<_> =
            of_inputs.iter_mut().map(|all| split(values_mut::<M::Element>(all), count)).collect();
        let images = split(values_mut::<M::Element>(&mut of_sum), count)
            .zip(split(values_mut::<f32>(&mut of_bias), count))
            .zip(std::iter::repeat_with(|| by_input.iter_mut().flat_map(Iterator::next).collect::<Vec<_>>()));
        let worker = || Worker {
            sum: Scratch::dirty(if is_identity || addends > 0 { 0 } else { (pixels * columns).div_ceil(M::PER_WORD) }),
            packed: Panels::new::<M>(columns),
            band: Scratch::default(),
            borders: inputs.iter().map(|_| Scratch::default()).collect(),
            weights: (inputs.iter())
                .map(|&(_, taps, channels)| WeightGradient::new::<M>(Shape { channels, ..shape }, taps, columns))
                .collect(),
        };
        let workers = threads::fold(images, worker, |worker, image, ((of_sum, of_bias), of_inputs)| {
            let of_sum = if is_identity {
                part(from_features, image, pixels * columns)
            } else {
                let of_sum = if addends > 0 {
                    of_sum
                } else {
                    &mut bytemuck::cast_slice_mut(&mut worker.sum)[..pixels * columns]
                };
                machine.vectorize(
                    #[inline(always)]
                    || {
                        let saved = saved.map(|all| part(all, image, all.len() / count));
                        match activation {
                            Some(activation) => {
                                let grad_output = part(from_features, image, pixels * width);
                                activation.backward(machine, grad_output, width, saved, of_sum);
                            }
                            None => scale_groups(machine, saved[1], part(from_nats, image, pixels * width), of_sum),
                        }
                    },
                );
                of_sum
            };
            if wanted[wanted.len() - 1] {
                machine.vectorize(
                    #[inline(always)]
                    || add_rows(machine, of_sum, of_bias),
                );
            }
            for ((convolution, border), of_input) in adjoints.iter().zip(&mut worker.borders).zip(of_inputs) {
                if let Some(convolution) = convolution {
                    let bordered = convolution.bordered::<M>(of_sum, border);
                    convolve(machine, convolution, bordered, pixels, &mut worker.band, of_input);
                }
            }
            for (weight, &(input, _, channels)) in worker.weights.iter_mut().zip(&inputs) {
                weight.set_image(machine, part(input, image, pixels * channels));
            }
            if inputs.is_empty() {
                return;
            }
            // What the next image starts with was written long ago, and has left the cache.
            let cold = [from_features].into_iter().chain(inputs.iter().map(|input| input.0)).chain(saved);
            let mut next = cold
                .filter(|all| image + 1 < count && !all.is_empty())
                .map(|all| part(all, image + 1, all.len() / count));
            let rows = band_rows::<M>(shape.width);
            for (band, of_band) in of_sum.chunks(rows * shape.width * columns).enumerate() {
                worker.packed.fill_pairs(machine, &row_pairs::<M>(of_band, shape.width * columns), columns);
                worker.weights.iter_mut().for_each(|weight| {
                    weight.add_band(machine, band * rows, &worker.packed, next.next().unwrap_or_default())
                });
            }
        });
        drop(by_input);

        let mut gradients = Vec::new();
        for (k, (term, of_input)) in sum.terms.iter().zip(of_inputs).enumerate() {
            let mut of_weight = Tensor::zeros(term.weight.size(), (Kind::Float, Device::Cpu));
            for worker in &workers {
                let shares = worker.weights[k].sums.chunks(worker.packed.stride);
                for (total, share) in values_mut::<f32>(&mut of_weight).chunks_mut(columns).zip(shares) {
                    total.iter_mut().zip(share).for_each(|(total, share)| *total += share);
                }
            }
            gradients.extend([wanted[2 * k].then_some(of_input), Some(of_weight)]);
        }
        let of_sum = if is_identity { grad_output } else { &of_sum };
        gradients.extend((0..addends).map(|_| Some(of_sum.shallow_clone())));
        gradients.push(Some(of_bias.sum_to_size(sum.bias.size())));
        gradients
    }
}

/// Multiplies each equal share of `source` by its factor.
#[inline(always)]
fn scale_groups<M: SimdBackend>(machine: M, source: &[M::Element], factors: &[f32], out: &mut [M::Element]) {
    let size = source.len() / factors.len();
    for ((source, out), &factor) in source.chunks_exact(size).zip(out.chunks_exact_mut(size)).zip(factors) {
        for at in machine.starts(size) {
            machine.store(&mut out[at..], machine.load(&source[at..]) * factor);
        }
    }
}

/// One convolution alone, into `out`.
fn convolve<M: SimdBackend>(
    machine: M,
    convolution: &Convolution,
    bordered: &[f32],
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
        convolution.multiply(machine, bordered, band, Sums::from(Some(zeros), sums, stride).fetching(out));
        machine.vectorize(
            #[inline(always)]
            || Activation::Identity.forward_rows(machine, sums, channels, out, &mut []),
        );
    }
}
