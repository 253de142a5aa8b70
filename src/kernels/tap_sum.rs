//! A whole layer in one pass: convolutions, addends and bias, then an activation or the softmax loss.
//! The sum itself lives only in a band of pixels that fits the first-level cache.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::activation::{Activation, cross_entropy};
use super::convolution::{Convolution, Shape, WeightGradient, band_rows};
use super::{Tap, last, matmul::Panels, part, part_mut, split};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::{self, Scratch};
use crate::backend::simd::{Kernel, Machine, Target};
use crate::backend::{shim, threads};

/// Pixels in a band: a multiple of every tile height.
const BAND: usize = 48;

/// One convolution.
pub struct Term {
    /// `[N, H, W, inputs]`
    pub input: Tensor,
    pub taps: Vec<Tap>,
    /// `[taps, inputs, columns]`, f32
    pub weight: Tensor,
}

/// Convolutions, addends and a bias, added up. There is at least one term or addend.
pub struct TapSum {
    pub terms: Vec<Term>,
    /// `[N, H, W, columns]`
    pub addends: Vec<Tensor>,
    /// `[1 or N, columns]`, f32
    pub bias: Tensor,
}

/// What becomes of the sum.
pub enum Finish {
    Activate(Activation),
    /// The nats of `[N, H, W, groups]` int64 targets, each under a softmax over its share of the columns.
    CrossEntropy(Tensor),
}

impl TapSum {
    /// An input, for its batch size, image size, type and device.
    pub fn example(&self) -> &Tensor {
        self.terms.first().map_or_else(|| &self.addends[0], |term| &term.input)
    }

    /// The batch size, and the shape of one image of the sum.
    fn shape(&self) -> (usize, Shape) {
        let size = self.example().size();
        (size[0] as usize, Shape { height: size[1] as usize, width: size[2] as usize, channels: last(&self.bias) })
    }

    /// In the order of their gradients.
    fn operands(&self) -> Vec<&Tensor> {
        let terms = self.terms.iter().flat_map(|term| [&term.input, &term.weight]);
        terms.chain(&self.addends).chain([&self.bias]).collect()
    }

    fn empty(&self, channels: usize, kind: Kind) -> Tensor {
        pool::tensor(&[&self.example().size()[..3], &[channels as i64]].concat(), kind)
    }

    /// The native, differentiable result.
    pub fn run_on(self, target: Target, finish: Finish) -> Tensor {
        let sum = Self {
            terms: self.terms.into_iter().map(|term| Term { input: term.input.contiguous(), ..term }).collect(),
            addends: self.addends.iter().map(Tensor::contiguous).collect(),
            bias: self.bias.contiguous(),
        };
        let recording = shim::is_recording(&sum.operands());
        let (output, saved) = tch::no_grad(|| target.run(Forward { sum: &sum, finish: &finish, recording }));
        if recording {
            let operands: Vec<Tensor> = sum.operands().into_iter().map(Tensor::shallow_clone).collect();
            // The backward pass reads no addend, so it keeps only their number.
            let addends = sum.addends.len();
            let sum = Self { addends: vec![sum.example().shallow_clone()], ..sum };
            shim::record(&output, &operands.iter().collect::<Vec<_>>(), move |upstream, wanted| {
                let upstream = &upstream.contiguous();
                target.run(Backward { sum: &sum, addends, finish: &finish, saved: &saved, upstream, wanted })
            });
        }
        output
    }
}

fn bands(pixels: usize) -> impl Iterator<Item = Range<usize>> {
    (0..pixels).step_by(BAND).map(move |start| start..pixels.min(start + BAND))
}

struct Forward<'a> {
    sum: &'a TapSum,
    finish: &'a Finish,
    recording: bool,
}

impl Kernel for Forward<'_> {
    /// The output, and what the backward pass needs of it.
    type Output = (Tensor, Tensor);

    fn run<M: Machine>(self, machine: M) -> (Tensor, Tensor) {
        let Self { sum, finish, recording } = self;
        let ((count, shape), kind) = (sum.shape(), sum.example().kind());
        let (pixels, columns) = (shape.height * shape.width, shape.channels);
        let stride = columns.next_multiple_of(M::LANES);
        let (activation, targets, width, groups) = match finish {
            Finish::Activate(activation) => (Some(*activation), &[][..], columns / activation.halves() as usize, 0),
            Finish::CrossEntropy(targets) => (None, values::<i64>(targets), 0, last(targets)),
        };
        let kept = if recording && width != columns { columns } else { 0 };
        let (mut output, mut nats, mut saved) =
            (sum.empty(width, kind), sum.empty(groups, Kind::Float), sum.empty(kept, kind));

        let terms: Vec<(Convolution, &[M::Element])> = (sum.terms.iter())
            .map(|Term { input, taps, weight }| {
                let shape = Shape { channels: last(input), ..shape };
                (Convolution::new(machine, shape, taps, values(&weight.to_kind(kind).contiguous())), values(input))
            })
            .collect();
        let addends: Vec<&[M::Element]> = sum.addends.iter().map(values).collect();
        let biases = values::<f32>(&sum.bias);

        let images = split(values_mut::<M::Element>(&mut output), count)
            .zip(split(values_mut::<f32>(&mut nats), count))
            .zip(split(values_mut::<M::Element>(&mut saved), count));
        let scratch = || (Scratch::zeros(BAND * stride), Vec::from_iter(terms.iter().map(|_| Scratch::default())));
        threads::fold(images, scratch, |(sums, borders), image, ((output, nats), saved)| {
            let bias = part(biases, image % (biases.len() / columns), columns);
            let inputs: Vec<&[f32]> = (terms.iter().zip(borders))
                .map(|((convolution, input), border)| {
                    convolution.bordered::<M>(part(input, image, input.len() / count), border)
                })
                .collect();
            for band in bands(pixels) {
                machine.vectorize(
                    #[inline(always)]
                    || {
                        for (pixel, sum) in band.clone().zip(sums.chunks_exact_mut(stride)) {
                            for at in machine.starts(columns) {
                                let mut start = machine.load_f32(&bias[at..]);
                                for addend in &addends {
                                    start = start + machine.load(&addend[(image * pixels + pixel) * columns + at..]);
                                }
                                machine.store_f32(&mut sum[at..], start);
                            }
                        }
                        for ((convolution, _), input) in terms.iter().zip(&inputs) {
                            convolution.add_to(machine, input, band.clone(), sums);
                        }
                        for (pixel, sum) in band.clone().zip(sums.chunks_exact_mut(stride)) {
                            let saved = part_mut(saved, pixel, kept);
                            if let Some(activation) = activation {
                                activation.forward(machine, sum, part_mut(output, pixel, width), saved);
                            }
                            for group in 0..groups {
                                let target = targets[(image * pixels + pixel) * groups + group] as usize;
                                let (logits, saved) =
                                    (part_mut(sum, group, columns / groups), part_mut(saved, group, kept / groups));
                                nats[pixel * groups + group] = cross_entropy(machine, logits, target, saved);
                            }
                        }
                    },
                );
            }
        });
        match activation {
            None => (nats, saved),
            Some(Activation::Relu | Activation::Leaky) => (output.shallow_clone(), output.detach()),
            Some(_) => (output, saved),
        }
    }
}

struct Backward<'a> {
    sum: &'a TapSum,
    addends: usize,
    finish: &'a Finish,
    saved: &'a Tensor,
    upstream: &'a Tensor,
    /// By operand.
    wanted: &'a [bool],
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

    fn run<M: Machine>(self, machine: M) -> Vec<Option<Tensor>> {
        let Self { sum, addends, finish, saved, upstream, wanted } = self;
        let ((count, shape), kind) = (sum.shape(), sum.example().kind());
        let (pixels, columns, width) = (shape.height * shape.width, shape.channels, last(upstream));
        let (activation, from_features, from_nats) = match finish {
            Finish::Activate(activation) => (Some(*activation), values::<M::Element>(upstream), &[][..]),
            Finish::CrossEntropy(_) => (None, &[][..], values::<f32>(upstream)),
        };
        let (is_identity, saved) = (activation == Some(Activation::Identity), values::<M::Element>(saved));

        let adjoint = |term: &Term| {
            Convolution::adjoint(machine, shape, &term.taps, values(&term.weight.to_kind(kind).contiguous()))
        };
        let adjoints: Vec<_> =
            sum.terms.iter().enumerate().map(|(k, term)| wanted[2 * k].then(|| adjoint(term))).collect();
        let inputs: Vec<(&[M::Element], &[Tap], usize)> =
            sum.terms.iter().map(|term| (values(&term.input), &term.taps[..], last(&term.input))).collect();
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
                        for (pixel, out) in (image * pixels..).zip(of_sum.chunks_exact_mut(columns)) {
                            let saved = part(saved, pixel, columns);
                            match activation {
                                Some(activation) => {
                                    activation.backward(machine, part(from_features, pixel, width), saved, out)
                                }
                                None => scale_groups(machine, saved, part(from_nats, pixel, width), out),
                            }
                        }
                    },
                );
                of_sum
            };
            add_rows(machine, of_sum, of_bias);
            for ((convolution, border), of_input) in adjoints.iter().zip(&mut worker.borders).zip(of_inputs) {
                if let Some(convolution) = convolution {
                    let bordered = convolution.bordered::<M>(of_sum, border);
                    convolve(machine, convolution, bordered, pixels, &mut worker.band, of_input);
                }
            }
            for (weight, &(input, _, channels)) in worker.weights.iter_mut().zip(&inputs) {
                weight.set_image(machine, part(input, image, pixels * channels));
            }
            let rows = band_rows::<M>(shape.width);
            for (band, of_band) in
                of_sum.chunks(rows * shape.width * columns).enumerate().filter(|_| !inputs.is_empty())
            {
                worker.packed.fill(machine, of_band.chunks(shape.width * columns));
                worker.weights.iter_mut().for_each(|weight| weight.add_band(machine, band * rows, &worker.packed));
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
        let of_sum = if is_identity { upstream } else { &of_sum };
        gradients.extend((0..addends).map(|_| Some(of_sum.shallow_clone())));
        gradients.push(Some(of_bias.sum_to_size(sum.bias.size())));
        gradients
    }
}

/// Multiplies each equal share of `source` by its factor.
#[inline(always)]
fn scale_groups<M: Machine>(machine: M, source: &[M::Element], factors: &[f32], out: &mut [M::Element]) {
    let size = source.len() / factors.len();
    for ((source, out), &factor) in source.chunks_exact(size).zip(out.chunks_exact_mut(size)).zip(factors) {
        for at in machine.starts(size) {
            machine.store(&mut out[at..], machine.load(&source[at..]) * factor);
        }
    }
}

/// Adds every row of `matrix` to `total`.
fn add_rows<M: Machine>(machine: M, matrix: &[M::Element], total: &mut [f32]) {
    let columns = total.len();
    machine.vectorize(
        #[inline(always)]
        || {
            for band in matrix.chunks(BAND * columns) {
                for at in machine.starts(columns) {
                    let mut sum = machine.load_f32(&total[at..]);
                    for row in band.chunks(columns) {
                        sum = sum + machine.load(&row[at..]);
                    }
                    machine.store_f32(&mut total[at..], sum);
                }
            }
        },
    );
}

/// One convolution alone, into `out`.
fn convolve<M: Machine>(
    machine: M,
    convolution: &Convolution,
    bordered: &[f32],
    pixels: usize,
    sums: &mut Scratch,
    out: &mut [M::Element],
) {
    let channels = out.len() / pixels;
    let stride = channels.next_multiple_of(M::LANES);
    sums.reserve(BAND * stride);
    for (band, out) in bands(pixels).zip(out.chunks_mut(BAND * channels)) {
        sums[..BAND * stride].fill(0.0);
        convolution.add_to(machine, bordered, band, sums);
        machine.vectorize(
            #[inline(always)]
            || {
                for (sum, out) in sums.chunks(stride).zip(out.chunks_mut(channels)) {
                    Activation::Identity.forward(machine, sum, out, &mut []);
                }
            },
        );
    }
}
