//! MobileNetV2's block with fixed weights: a 1x1 that expands, a depthwise convolution and a 1x1 that projects, with a
//! ReLU6 after each of the first two. The wide features never leave the cache; the backward pass keeps only one byte of
//! each, which says whether its ReLU6 passed it.
//!
//! The gradient of the input is a block of the same shape, with transposed weights in the opposite order.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use tch::Tensor;

use super::activation::Activation::Identity;
use super::depthwise::{Depthwise, Scaling};
use super::matmul::{Gather, Panels, Sums, multiply};
use super::{largest_divisor, last, part, part_mut, sizes, split};
use crate::backend::memory::{Element, values, values_mut};
use crate::backend::pool::{self, Scratch};
use crate::backend::simd::{InstructionSet, Kernel, SimdBackend};
use crate::backend::{shim, threads};

/// Pixels in one product.
const BAND: usize = 96;
/// The most wide features of a group of images, which then fit the second-level cache.
const GROUP_VALUES: usize = 100_000;

/// F32 weights, with batch norm folded in. The block's inputs and outputs are even in number.
pub struct Weights {
    /// `[inputs, hidden]` and its bias. Without it, the inputs are the hidden features before their ReLU6.
    pub expand: Option<[Tensor; 2]>,
    /// `[kernel, kernel, hidden]` and its bias.
    pub depthwise: [Tensor; 2],
    /// `[hidden, outputs]` and its bias.
    pub project: [Tensor; 2],
    pub stride: i64,
}

impl Weights {
    pub fn has_shortcut(&self) -> bool {
        let inputs = self.expand.as_ref().unwrap_or(&self.project)[0].size()[0];
        self.expand.is_some() && self.stride == 1 && inputs as usize == last(&self.project[0])
    }
}

/// The block and its transpose, packed for one instruction set.
pub struct Packed {
    isa: InstructionSet,
    forward: Chain,
    backward: Arc<Chain>,
}

struct Chain {
    expand: Option<Pointwise>,
    /// Padded to whole vectors, as all wide features are.
    weight: Vec<f32>,
    bias: Vec<f32>,
    kernel: usize,
    scaling: Scaling,
    project: Option<Pointwise>,
    outputs: usize,
    has_shortcut: bool,
}

struct Pointwise {
    inputs: usize,
    weight: Panels,
    bias: Scratch,
}

impl Packed {
    pub fn new(isa: InstructionSet, weights: &Weights) -> Self {
        isa.run(Pack(isa, weights))
    }

    /// `x` is `[N, H, W, inputs]`, with even sides if the block halves them. The result is differentiable in `x`.
    pub fn apply(&self, x: &Tensor) -> Tensor {
        let input = pool::converted(x, x.kind());
        if !shim::is_recording(&[x]) {
            return self.isa.run(Run {
                chain: &self.forward,
                x: &input,
                activations: Activations::Relu6([&mut [], &mut []]),
            });
        }
        let [count, height, width, _] = sizes(x);
        let hidden = self.forward.bias.len();
        let lengths = [[height, width], self.forward.scaling.of([height, width])].map(|[h, w]| count * h * w * hidden);
        let mut masks = lengths.map(|bytes| Scratch::dirty(bytes.div_ceil(4)));
        let [first, second] = &mut masks;
        let activations =
            Activations::Relu6([&mut cast_slice_mut(first)[..lengths[0]], &mut cast_slice_mut(second)[..lengths[1]]]);
        let output = self.isa.run(Run { chain: &self.forward, x: &input, activations });

        let isa = self.isa;
        let chain = self.backward.clone();
        shim::record(&output, &[x], move |grad_output, _| {
            let activations = Activations::Masks([1, 0].map(|index| &cast_slice(&masks[index])[..lengths[index]]));
            vec![Some(isa.run(Run { chain: &chain, x: &grad_output.contiguous(), activations }))]
        });
        output
    }
}

struct Pack<'a>(InstructionSet, &'a Weights);

impl Kernel for Pack<'_> {
    type Output = Packed;

    fn run<M: SimdBackend>(self, simd: M) -> Packed {
        let Self(isa, weights) = self;
        let [depthwise, depthwise_bias] = &weights.depthwise;
        let spare = (last(depthwise).next_multiple_of(M::LANES.max(2)) - last(depthwise)) as i64;
        let widened = |tensor: &Tensor| tensor.constant_pad_nd([0, spare]).contiguous();
        let as_vector = |tensor: &Tensor| values::<f32>(&widened(tensor)).to_vec();
        let pointwise = |weight: &Tensor, bias: Option<&Tensor>| {
            let stored = weight.to_kind(M::Element::KIND).contiguous();
            let weight = Panels::of(simd, [values(&stored)], last(&stored));
            let mut padded = Scratch::zeros(weight.stride);
            if let Some(bias) = bias {
                padded[..bias.numel()].copy_from_slice(values(bias));
            }
            Pointwise { inputs: stored.size()[0] as usize, weight, bias: padded }
        };
        let [project, project_bias] = &weights.project;
        let project = widened(&project.tr());
        let expand = weights.expand.as_ref();
        let forward = Chain {
            expand: expand.map(|[weight, bias]| pointwise(&widened(weight), Some(bias))),
            weight: as_vector(depthwise),
            bias: as_vector(depthwise_bias),
            kernel: depthwise.size()[0] as usize,
            scaling: if weights.stride == 2 { Scaling::Halve } else { Scaling::Same },
            project: Some(pointwise(&project.tr(), Some(project_bias))),
            outputs: project_bias.numel(),
            has_shortcut: weights.has_shortcut(),
        };
        let backward = Chain {
            expand: Some(pointwise(&project, None)),
            weight: as_vector(&depthwise.flip([0, 1])),
            bias: vec![0.0; forward.bias.len()],
            kernel: forward.kernel,
            scaling: forward.scaling.transposed(),
            project: expand.map(|[weight, _]| pointwise(&widened(weight).tr(), None)),
            outputs: expand.map_or(last(depthwise), |[weight, _]| weight.size()[0] as usize),
            has_shortcut: forward.has_shortcut,
        };
        Packed { isa, forward, backward: Arc::new(backward) }
    }
}

/// What follows the expansion and the depthwise convolution.
enum Activations<'a> {
    /// Notes which values pass, unless the masks are empty.
    Relu6([&'a mut [u8]; 2]),
    /// Zeroes the values that did not.
    Masks([&'a [u8]; 2]),
}

impl<'a> Activations<'a> {
    fn split(self, count: usize) -> Vec<Activations<'a>> {
        match self {
            Self::Relu6([first, second]) => {
                split(first, count).zip(split(second, count)).map(|pair| Self::Relu6(pair.into())).collect()
            }
            Self::Masks(masks) => {
                (0..count).map(|index| Self::Masks(masks.map(|mask| part(mask, index, mask.len() / count)))).collect()
            }
        }
    }

    /// `sums` start at place `start` among the features of activation number `index`.
    #[inline(always)]
    fn apply(&mut self, index: usize, start: usize, sums: &mut [f32]) {
        match self {
            Self::Relu6(masks) if masks[index].is_empty() => sums.iter_mut().for_each(|sum| *sum = sum.clamp(0.0, 6.0)),
            Self::Relu6(masks) => {
                for (sum, passes) in sums.iter_mut().zip(&mut masks[index][start..]) {
                    *passes = u8::from((*sum > 0.0) & (*sum < 6.0));
                    *sum = sum.clamp(0.0, 6.0);
                }
            }
            Self::Masks(masks) => {
                for (sum, &passes) in sums.iter_mut().zip(&masks[index][start..]) {
                    *sum = if passes == 0 { 0.0 } else { *sum };
                }
            }
        }
    }
}

struct Run<'a> {
    chain: &'a Chain,
    x: &'a Tensor,
    activations: Activations<'a>,
}

impl Kernel for Run<'_> {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let Self { chain, x, activations } = self;
        let [count, height, width, inputs] = sizes(x);
        let [output_height, output_width] = chain.scaling.of([height, width]);
        let hidden = chain.bias.len();
        let mut output =
            pool::tensor(&[count, output_height, output_width, chain.outputs].map(|size| size as i64), x.kind());

        // Small images go together, so that a product has enough rows.
        let most = (GROUP_VALUES / (height * width * hidden)).min(count.div_ceil(threads::count()));
        let images = largest_divisor(count, most);
        let groups = values::<M::Element>(x).chunks(images * height * width * inputs);
        let groups = groups.zip(split(values_mut(&mut output), count / images)).zip(activations.split(count / images));
        let depthwise = Depthwise {
            weight: &chain.weight,
            bias: &chain.bias,
            kernel: chain.kernel,
            scaling: chain.scaling,
            size: [height, width],
        };
        let lines = (BAND / output_width).max(1);
        let scratch = || Buffers {
            expanded: Scratch::dirty(images * height * width * hidden),
            line: Scratch::dirty(output_width * hidden),
            band: Scratch::dirty(lines * output_width * hidden / M::PER_WORD),
            sums: Scratch::dirty(BAND * chain.outputs.next_multiple_of(M::LANES)),
            gather: Gather::new(BAND, 1),
        };
        threads::fold(groups, scratch, |buffers, _, ((x, output), mut activations)| {
            chain.expand(simd, x, inputs, &mut activations, buffers);
            for (band, output) in output.chunks_mut(lines * output_width * chain.outputs).enumerate() {
                let pixels = output.len() / chain.outputs;
                for own in 0..pixels / output_width {
                    let line = band * lines + own;
                    let image = part(&buffers.expanded, line / output_height, height * width * hidden);
                    depthwise.row(simd, image, line % output_height, &mut buffers.line);
                    let stored = part_mut(cast_slice_mut(&mut buffers.band), own, output_width * hidden);
                    simd.vectorize(
                        #[inline(always)]
                        || {
                            activations.apply(1, line * output_width * hidden, &mut buffers.line);
                            Identity.forward(simd, &buffers.line, stored, &mut []);
                        },
                    );
                }
                let shortcut = if chain.has_shortcut { &x[band * lines * width * inputs..] } else { &[] };
                chain.project(simd, buffers, shortcut, output);
            }
        });
        output
    }
}

/// One thread's memory.
struct Buffers {
    /// A group's features before the depthwise convolution.
    expanded: Scratch,
    /// One row of them after it.
    line: Scratch,
    /// Several such rows, as elements.
    band: Scratch,
    sums: Scratch,
    gather: Gather,
}

impl Pointwise {
    /// Of at most `BAND` pixels.
    fn multiply<M: SimdBackend>(&self, simd: M, pixels: &[M::Element], gather: &mut Gather, sums: &mut [f32]) {
        let words = self.inputs / M::PER_WORD;
        let rows = pixels.len() / self.inputs;
        gather.reset(rows);
        gather.push(words, (0..rows).map(|row| row * words));
        let sums = Sums::from(Some(&self.bias), sums, self.weight.stride);
        multiply(simd, cast_slice(pixels), gather, 0..rows, &self.weight, sums);
    }
}

impl Chain {
    fn expand<M: SimdBackend>(
        &self,
        simd: M,
        x: &[M::Element],
        inputs: usize,
        activations: &mut Activations,
        buffers: &mut Buffers,
    ) {
        let hidden = self.bias.len();
        let Buffers { expanded, gather, .. } = buffers;
        for (band, (pixels, sums)) in x.chunks(BAND * inputs).zip(expanded.chunks_mut(BAND * hidden)).enumerate() {
            if let Some(expand) = &self.expand {
                expand.multiply(simd, pixels, gather, sums);
            }
            simd.vectorize(
                #[inline(always)]
                || {
                    if self.expand.is_none() {
                        for (pixel, sum) in pixels.chunks_exact(inputs).zip(sums.chunks_exact_mut(hidden)) {
                            for at in simd.starts(hidden) {
                                simd.store_f32(&mut sum[at..], simd.load(pixel.get(at..).unwrap_or(&[])));
                            }
                        }
                    }
                    activations.apply(0, band * BAND * hidden, sums);
                },
            );
        }
    }

    /// From `buffers.band`. `shortcut` is empty, or starts with what is added to `output`.
    fn project<M: SimdBackend>(
        &self,
        simd: M,
        buffers: &mut Buffers,
        shortcut: &[M::Element],
        output: &mut [M::Element],
    ) {
        let hidden = self.bias.len();
        let features: &[M::Element] = &cast_slice(&buffers.band)[..output.len() / self.outputs * hidden];
        let Some(project) = &self.project else {
            for (output, features) in output.chunks_exact_mut(self.outputs).zip(features.chunks_exact(hidden)) {
                output.copy_from_slice(&features[..self.outputs]);
            }
            return;
        };
        for (band, output) in output.chunks_mut(BAND * self.outputs).enumerate() {
            let pixels = output.len() / self.outputs;
            project.multiply(
                simd,
                &features[band * BAND * hidden..][..pixels * hidden],
                &mut buffers.gather,
                &mut buffers.sums,
            );
            simd.vectorize(
                #[inline(always)]
                || {
                    let sums = buffers.sums.chunks_exact(project.weight.stride);
                    for (pixel, (output, sums)) in output.chunks_exact_mut(self.outputs).zip(sums).enumerate() {
                        let added = shortcut.get((band * BAND + pixel) * self.outputs..).unwrap_or(&[]);
                        for at in simd.starts(self.outputs) {
                            let sum = simd.load_f32(&sums[at..]) + simd.load(added.get(at..).unwrap_or(&[]));
                            simd.store(&mut output[at..], sum);
                        }
                    }
                },
            );
        }
    }
}
