//! Parameters and layers. Images are `[N, H, W, C]` everywhere; weights are f32 and follow the activations' type.

pub mod constant;
pub mod conv;
pub mod dense;
pub mod images;
pub mod mixture;
pub mod neighbourhood;
pub mod norm;
pub mod params;
pub mod pyramid;
pub mod tap_sum;
#[cfg(test)]
pub mod testing;

use std::sync::atomic::{AtomicBool, Ordering};

use tch::{Device, Kind, Tensor};

use crate::backend::{shim, simd::InstructionSet};
pub use crate::kernels::activation::Activation;
use crate::kernels::activation::LEAK;
use crate::kernels::strided::Direction;

/// How one forward pass runs.
#[derive(Clone, Copy)]
pub struct Mode {
    /// The type of activations.
    pub precision: Kind,
    /// Batch norm uses the batch's statistics and moves its running ones by this share, or else uses the running ones.
    pub momentum: Option<f64>,
    /// The weights will never change again and need no gradient, so layers may fold and pack them once.
    pub is_frozen: bool,
}

impl Mode {
    pub fn training(precision: Kind) -> Self {
        Self { precision, momentum: Some(0.1), is_frozen: false }
    }

    pub fn evaluation(precision: Kind) -> Self {
        Self { precision, momentum: None, is_frozen: false }
    }

    pub fn frozen(precision: Kind) -> Self {
        Self { precision, momentum: None, is_frozen: true }
    }

    /// Over passes 0, 1, 2, ... the running statistics become the plain mean of the batches'.
    pub fn calibration(precision: Kind, pass: u64) -> Self {
        Self { precision, momentum: Some(1.0 / (pass + 1) as f64), is_frozen: false }
    }
}

/// Off, the CPU takes the path that a GPU takes, so that tests can reach it.
pub static USES_KERNELS: AtomicBool = AtomicBool::new(true);

pub fn uses_kernels(device: Device) -> bool {
    device == Device::Cpu && USES_KERNELS.load(Ordering::Relaxed)
}

/// The instruction set of the native kernels for tensors like `example`, if there is one.
pub fn native(example: &Tensor) -> Option<InstructionSet> {
    if uses_kernels(example.device()) { InstructionSet::best(example.kind()) } else { None }
}

/// Acts on the last dimension.
pub fn activate(activation: Activation, sum: &Tensor) -> Tensor {
    match activation {
        Activation::Identity => sum.shallow_clone(),
        Activation::Relu => sum.relu(),
        Activation::Leaky => shim::leaky_relu(sum, LEAK.into()),
        Activation::Glu => sum.glu(-1),
        Activation::Gate => {
            let halves = sum.chunk(2, -1);
            halves[0].tanh() * halves[1].sigmoid()
        }
    }
}

/// Zeroes a share of `[N, H, W, C]` features, rounded to 256ths, and scales up the rest.
///
/// `noise` is `[H * W + N, C]` random bytes, whose sums wrap around. Each image's mask is exactly uniform, from far
/// fewer random numbers than the batch has values.
pub fn dropout(x: &Tensor, share: f64, noise: &Tensor) -> Tensor {
    let dropped = (share * 256.0).round().clamp(1.0, 255.0);
    let count = x.size()[0];
    let bytes = noise.slice(0, 0, -count, 1) + noise.slice(0, -count, None, 1).unsqueeze(1);
    x * bytes.ge(dropped as i64).view_as(x).to_kind(x.kind()) * (256.0 / (256.0 - dropped))
}

/// Scales the last dimension to length 1.
pub fn unit(x: &Tensor) -> Tensor {
    x * (x.square().sum_dim_intlist(-1, true, None) + 1e-12).rsqrt()
}

/// The symmetric InfoNCE loss of `[N, D]` pairs, over their cosines times 10. `a` may be a stack of such rows.
pub fn contrastive_loss(a: &Tensor, b: &Tensor) -> Tensor {
    let scores = unit(a).matmul(&unit(b).tr()) * 10.0;
    (scores.log_softmax(-2, None) + scores.log_softmax(-1, None)).diagonal(0, -2, -1).mean(None) * -0.5
}

/// Rows of `table` at `[N]` indices. As a gather, whose backward pass is many times quicker on the CPU than an
/// embedding's.
pub fn look_up(table: &Tensor, indices: &Tensor) -> Tensor {
    table.gather(0, &indices.unsqueeze(1).expand([-1, table.size()[1]], false), false)
}

/// The type of small sums and losses: f32, unless the activations are wider still.
pub fn exact(precision: Kind) -> Kind {
    if precision == Kind::Double { precision } else { Kind::Float }
}

/// libtorch's convolution, with a `[rows, columns, fine channels, coarse channels]` kernel.
fn dense_convolution(
    x: &Tensor,
    kernel: &Tensor,
    [stride, padding, dilation]: [i64; 3],
    direction: Direction,
) -> Tensor {
    let x = x.permute([0, 3, 1, 2]);
    let kernel = kernel.to_kind(x.kind()).permute([3, 2, 0, 1]).contiguous();
    let cudnn = shim::cudnn_flags();
    // cuDNN would round f32 to TF32, which suits training but not a reported likelihood.
    let allow_tf32 = cudnn.allow_tf32 && shim::is_recording(&[&kernel]);
    let transposed = direction == Direction::Adjoint;
    let output_padding = 0;
    let groups = 1;
    x.internal_convolution(
        &kernel,
        None::<Tensor>,
        stride,
        padding,
        dilation,
        transposed,
        output_padding,
        groups,
        cudnn.benchmark,
        cudnn.deterministic,
        cudnn.enabled,
        allow_tf32,
    )
    .permute([0, 2, 3, 1])
}
