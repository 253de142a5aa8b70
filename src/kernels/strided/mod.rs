//! Square convolutions that keep, halve or double the resolution, for the GANs. These have large weights and images
//! as small as 4x4, so the rows of a product run through the whole batch.

mod apply;
mod gradient;

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::activation::Activation;
use super::matmul::Panels;
use super::{last, part};
use crate::backend::memory::values;
use crate::backend::pool;
use crate::backend::simd::{InstructionSet, Kernel, SimdBackend};
use crate::backend::{shim, threads};
use apply::Apply;
use gradient::{ActivationBackward, WeightGradient};

const GROUP: usize = 4;

/// A weight is `[k, k, fine channels, coarse channels]`, and takes the fine grid to the coarse one. An odd kernel keeps
/// the size and an even one halves it, both with a padding of `(k - 1) / 2`.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Direct,
    /// From the coarse grid to the fine one: the transposed convolution.
    Adjoint,
}

/// Whether neighbouring output pixels may share a vector.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    /// Images are a multiple of four wide, and get one bias and an activation of one half.
    Allowed,
    Never,
}

impl Grouping {
    pub fn for_layer(x: &Tensor, bias: &Tensor, activation: Activation) -> Self {
        let is_allowed = x.size()[2] % GROUP as i64 == 0 && bias.numel() == last(bias) && activation.halves() == 1;
        if is_allowed { Self::Allowed } else { Self::Never }
    }
}

pub fn stride_of(kernel: usize) -> usize {
    if kernel.is_multiple_of(2) { 2 } else { 1 }
}

/// Which row of a `[1 or N, regions, regions, columns]` bias applies to a pixel. With 3 regions, the first and last
/// rows and columns of the image have biases of their own.
#[derive(Clone, Copy)]
struct Regions {
    per_image: bool,
    count: usize,
    size: [usize; 2],
}

impl Regions {
    fn new(bias_size: &[i64], size: [usize; 2]) -> Self {
        Self { per_image: bias_size[0] > 1, count: bias_size[1] as usize, size }
    }

    #[inline(always)]
    fn row(self, image: usize, y: usize, x: usize) -> usize {
        let region = |at: usize, size: usize| {
            if self.count == 1 { 0 } else { usize::from(at > 0) + usize::from(at + 1 == size) }
        };
        let image = if self.per_image { image } else { 0 };
        (image * self.count + region(y, self.size[0])) * self.count + region(x, self.size[1])
    }
}

/// Weights packed for one instruction set and direction.
pub struct Packed {
    isa: InstructionSet,
    /// Input pixels that one output reads along each axis.
    kernel_size: usize,
    padding: usize,
    /// Steps of the input and of the output from one site to the next.
    strides: [usize; 2],
    /// Neighbours in a row that count as one output pixel with their channels side by side. `columns` counts them all.
    group: usize,
    /// One for each output pixel of a site.
    phases: Vec<Panels>,
    columns: usize,
}

impl Packed {
    /// `weight` has the type that `isa` stores.
    pub fn new(isa: InstructionSet, weight: &Tensor, direction: Direction, grouping: Grouping) -> Self {
        isa.run(Pack(isa, &weight.contiguous(), direction, grouping))
    }

    /// `activation(convolution + bias)`, with no autograd history.
    pub fn apply(&self, x: &Tensor, bias: &Tensor, activation: Activation) -> Tensor {
        self.isa.run(Apply { packed: self, x: &x.contiguous(), bias: &bias.contiguous(), activation })
    }

    fn without_bias(&self, x: &Tensor) -> Tensor {
        let zeros = Tensor::zeros([1, 1, 1, (self.columns / self.group) as i64], (Kind::Float, Device::Cpu));
        self.apply(x, &zeros, Activation::Identity)
    }
}

/// The differentiable `activation(convolution + bias)`, for an activation of one half.
pub fn convolve(
    isa: InstructionSet,
    x: &Tensor,
    weight: &Tensor,
    direction: Direction,
    bias: &Tensor,
    activation: Activation,
) -> Tensor {
    assert_eq!(activation.halves(), 1);
    let input = pool::converted(x, x.kind());
    let narrow = pool::converted(weight, x.kind());
    let grouping = Grouping::for_layer(x, bias, activation);
    let output = tch::no_grad(|| Packed::new(isa, &narrow, direction, grouping).apply(&input, bias, activation));
    if shim::is_recording(&[x, weight, bias]) {
        let saved = output.detach();
        let bias_size = bias.size();
        shim::record(&output, &[x, weight, bias], move |grad_output, wanted| {
            let bias_size = wanted[2].then_some(&bias_size[..]);
            let (grad_sum, grad_bias) = isa.run(ActivationBackward {
                grad_output: &grad_output.contiguous(),
                saved: &saved,
                activation,
                bias_size,
            });
            let (back, fine, coarse) = match direction {
                Direction::Direct => (Direction::Adjoint, &input, &grad_sum),
                Direction::Adjoint => (Direction::Direct, &grad_sum, &input),
            };
            let grad_x = wanted[0].then(|| Packed::new(isa, &narrow, back, Grouping::Never).without_bias(&grad_sum));
            let kernel = narrow.size()[0] as usize;
            let grad_weight = wanted[1].then(|| {
                // At stride 1 the sides can swap, so that three colours do not waste most of each vector.
                if kernel == 3 && last(coarse) < last(fine).min(8) {
                    isa.run(WeightGradient { fine: coarse, coarse: fine, kernel }).flip([0, 1]).transpose(2, 3)
                } else {
                    isa.run(WeightGradient { fine, coarse, kernel })
                }
            });
            vec![grad_x, grad_weight, grad_bias]
        });
    }
    output
}

/// A direct convolution whose weights never change, packed once for both passes.
pub struct Fixed {
    forward: Packed,
    backward: Arc<Packed>,
}

impl Fixed {
    /// `weight` has the type that `isa` stores.
    pub fn new(isa: InstructionSet, weight: &Tensor) -> Self {
        let [forward, backward] =
            [Direction::Direct, Direction::Adjoint].map(|way| Packed::new(isa, weight, way, Grouping::Never));
        Self { forward, backward: Arc::new(backward) }
    }

    /// As `convolve`, but differentiable in `x` alone.
    pub fn apply(&self, x: &Tensor, bias: &Tensor, activation: Activation) -> Tensor {
        let output = self.forward.apply(&x.detach(), bias, activation);
        if shim::is_recording(&[x]) {
            let saved = output.detach();
            let backward = self.backward.clone();
            shim::record(&output, &[x], move |grad_output, _| {
                let grad_output = &grad_output.contiguous();
                let job = ActivationBackward { grad_output, saved: &saved, activation, bias_size: None };
                vec![Some(backward.without_bias(&backward.isa.run(job).0))]
            });
        }
        output
    }
}

struct Pack<'a>(InstructionSet, &'a Tensor, Direction, Grouping);

impl Kernel for Pack<'_> {
    type Output = Packed;

    fn run<M: SimdBackend>(self, simd: M) -> Packed {
        let Self(isa, weight, direction, grouping) = self;
        let [kernel, _, fine, coarse] = [0, 1, 2, 3].map(|axis| weight.size()[axis] as usize);
        if grouping == Grouping::Allowed && direction == Direction::Direct && kernel == 3 && GROUP * coarse <= M::LANES
        {
            // Three colours alone would waste most of a vector. Each pixel's kernel lies one column further along.
            let shifted = (0..GROUP as i64).map(|at| weight.constant_pad_nd([0, 0, 0, 0, at, GROUP as i64 - 1 - at]));
            let wide = Tensor::cat(&shifted.collect::<Vec<_>>(), 3);
            let columns = GROUP * coarse;
            let phases = vec![Panels::of(simd, values(&wide).chunks(fine * columns), columns)];
            return Packed { isa, kernel_size: 3, padding: 1, strides: [1, 1], group: GROUP, phases, columns };
        }
        let weight = values::<M::Element>(weight);
        let stride = stride_of(kernel);
        if direction == Direction::Direct {
            let phases = vec![Panels::of(simd, weight.chunks(fine * coarse), coarse)];
            return Packed {
                isa,
                kernel_size: kernel,
                padding: (kernel - 1) / 2,
                strides: [stride, 1],
                group: 1,
                phases,
                columns: coarse,
            };
        }
        // Output phase p reads coarse pixels from p - padding on, through taps k - 1 - p, k - 1 - p - stride, ...
        let taps = |phase: usize| (0..kernel - phase).rev().step_by(stride);
        let phases = threads::map(0..stride * stride, |phase| {
            let row = |y| taps(phase % stride).map(move |x| part(weight, y * kernel + x, fine * coarse));
            Panels::of_transposed::<M>(&taps(phase / stride).flat_map(row).collect::<Vec<_>>(), fine)
        });
        let kernel_size = kernel / stride;
        Packed { isa, kernel_size, padding: kernel_size / 2, strides: [1, stride], group: 1, phases, columns: fine }
    }
}
