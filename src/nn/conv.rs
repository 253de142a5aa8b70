//! A square convolution with its optional condition, norm and activation: the unit that the GANs are built of.
//!
//! Two rewrites are exact. Nearest-neighbour doubling followed by a 3x3 is one transposed 4x4, at 4/9 of the
//! arithmetic. A vector tiled under a 3x3 is a bias with nine values a channel: corners, edges and interior.

use std::cell::OnceCell;

use tch::{Kind, Tensor};

use super::norm::{BatchNorm, GroupNorm};
use super::params::{Init, Role, Scope};
use super::{Activation, Mode, activate, constant, dense_convolution, native};
use crate::backend::simd::InstructionSet;
use crate::error::Result;
use crate::kernels::strided::{self, Direction, Grouping, Packed, stride_of};
use crate::kernels::weights::mixed;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Pointwise,
    /// 3x3
    Same,
    /// 4x4 of stride 2, on even sizes.
    Down,
    /// Nearest-neighbour doubling, then 3x3.
    Up,
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub shape: Shape,
    pub inputs: i64,
    /// After the activation.
    pub outputs: i64,
    /// Length of a vector that is tiled beside the inputs, or 0.
    pub condition: i64,
    pub activation: Activation,
    pub has_bias: bool,
    pub norm: Option<NormSpec>,
    /// Length of a vector that scales and shifts the norm's output, or 0.
    pub modulation: i64,
    /// PyTorch's default if absent.
    pub init: Option<Init>,
}

impl Spec {
    pub fn biased(shape: Shape, inputs: i64, outputs: i64, activation: Activation) -> Self {
        Self { shape, inputs, outputs, condition: 0, activation, has_bias: true, norm: None, modulation: 0, init: None }
    }
}

#[derive(Clone, Copy)]
pub enum NormSpec {
    /// With how its scale starts.
    Batch(Init),
    Group,
}

enum Norm {
    None,
    Batch(BatchNorm),
    Group(GroupNorm),
}

pub struct Conv {
    spec: Spec,
    /// `[k, k, inputs, columns]`, or `[3, 3, columns, inputs]` for `Shape::Up`.
    pub weight: Tensor,
    /// `[k, k, condition, columns]`
    condition: Option<Tensor>,
    bias: Option<Tensor>,
    norm: Norm,
    /// `[modulation, 2 * columns]`
    modulation: Option<Tensor>,
    /// For frozen passes in f32 and in bf16, which all have images of one size.
    packed: [OnceCell<Packed>; 2],
}

impl Conv {
    pub fn new(scope: &Scope, spec: Spec) -> Result<Self> {
        let Spec { shape, inputs, condition, .. } = spec;
        let columns = spec.outputs * spec.activation.halves();
        let k = match shape {
            Shape::Pointwise => 1,
            Shape::Same | Shape::Up => 3,
            Shape::Down => 4,
        };
        let init = spec.init.unwrap_or(Init::for_inputs(k * k * (inputs + condition)));
        let size = if shape == Shape::Up { [k, k, columns, inputs] } else { [k, k, inputs, columns] };
        let role = if inputs.min(columns) > 4 { Role::Matrix } else { Role::Other };
        Ok(Self {
            spec,
            weight: scope.get("weight", &size, init, role)?,
            condition: (condition > 0)
                .then(|| scope.get("condition", &[k, k, condition, columns], init, Role::Other))
                .transpose()?,
            bias: spec.has_bias.then(|| scope.get("bias", &[columns], Init::Constant(0.0), Role::Other)).transpose()?,
            norm: match spec.norm {
                None => Norm::None,
                Some(NormSpec::Batch(scale)) => Norm::Batch(BatchNorm::new(&scope.at("norm"), columns, scale)?),
                Some(NormSpec::Group) => Norm::Group(GroupNorm::new(&scope.at("norm"), columns)?),
            },
            modulation: (spec.modulation > 0)
                .then(|| scope.get("modulation", &[spec.modulation, 2 * columns], Init::normal(0.02), Role::Other))
                .transpose()?,
            packed: Default::default(),
        })
    }

    pub fn forward(&self, x: &Tensor, mode: Mode) -> Tensor {
        self.forward_with(x, None, &self.weight, mode)
    }

    /// With the `[N, length]` vector that is tiled or modulates, and with `weight` in place of the stored one.
    pub fn forward_with(&self, x: &Tensor, vector: Option<&Tensor>, weight: &Tensor, mode: Mode) -> Tensor {
        let Spec { shape, activation, .. } = self.spec;
        let bias = self.regional_bias(vector);
        let modulation = self.modulation.as_ref().zip(vector).map(|(weight, vector)| vector.matmul(weight));
        let direction = if shape == Shape::Up { Direction::Adjoint } else { Direction::Direct };
        let isa = native(x);
        let kernel =
            |weight: &Tensor| if shape == Shape::Up { doubling_kernel(isa, weight) } else { weight.shallow_clone() };
        let frozen_on = if mode.is_frozen { isa } else { None };
        let apply = |weight: &dyn Fn() -> Tensor, bias: &Tensor, activation| match frozen_on {
            None => convolve(isa, x, &kernel(&weight()), direction, bias, activation),
            Some(isa) => {
                let grouping = Grouping::for_layer(x, bias, activation);
                let pack = || Packed::new(isa, &kernel(&weight()).to_kind(x.kind()), direction, grouping);
                self.packed[usize::from(x.kind() == Kind::BFloat16)].get_or_init(pack).apply(x, bias, activation)
            }
        };
        let plain = |activation| apply(&|| weight.shallow_clone(), &bias, activation);
        match &self.norm {
            Norm::None => plain(activation),
            Norm::Batch(norm) if frozen_on.is_some() && modulation.is_none() => {
                let [scale, shift] = norm.folded();
                let by_column = if shape == Shape::Up { scale.view([-1, 1]) } else { scale.view(-1) };
                apply(&|| weight * &by_column, &shift.addcmul(&bias, &scale), activation)
            }
            Norm::Batch(norm) => norm.modulated(&plain(Activation::Identity), modulation.as_ref(), activation, mode),
            Norm::Group(norm) => norm.modulated(&plain(Activation::Identity), modulation.as_ref(), activation),
        }
    }

    /// `[1 or N, 1 or 3, 1 or 3, columns]`
    fn regional_bias(&self, vector: Option<&Tensor>) -> Tensor {
        let columns = self.spec.outputs * self.spec.activation.halves();
        let device = self.weight.device();
        let plain = match &self.bias {
            Some(bias) => bias.view([1, 1, 1, -1]),
            None => Tensor::zeros([1, 1, 1, columns], (Kind::Float, device)),
        };
        let Some((weight, vector)) = self.condition.as_ref().zip(vector) else { return plain };
        let k = weight.size()[0];
        let mut by_tap =
            vector.matmul(&weight.flatten(0, 1).to_kind(vector.kind())).transpose(0, 1).to_kind(Kind::Float);
        if k == 3 {
            // Which taps are inside the image, from its first row, an inner one and its last.
            by_tap = constant::both_axes(&[[0, 1, 1], [1, 1, 1], [1, 1, 0]], device).matmul(&by_tap);
        }
        by_tap.reshape([-1, k, k, columns]) + plain
    }
}

/// The transposed 4x4 that equals doubling and then this 3x3. Along each axis it is `[w2, w1 + w2, w0 + w1, w0]`.
fn doubling_kernel(isa: Option<InstructionSet>, weight: &Tensor) -> Tensor {
    let shares = constant::both_axes(&[[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], weight.device());
    let taps = weight.view([9, -1]);
    let taps = match isa {
        Some(isa) => mixed(isa, &shares, &taps),
        None => shares.to_kind(taps.kind()).matmul(&taps),
    };
    taps.view([4, 4, weight.size()[2], -1])
}

/// Natively on `isa`, or else in the tensor operations that are the reference. See `strided::convolve`.
pub fn convolve(
    isa: Option<InstructionSet>,
    x: &Tensor,
    weight: &Tensor,
    direction: Direction,
    bias: &Tensor,
    activation: Activation,
) -> Tensor {
    if let Some(isa) = isa {
        return strided::convolve(isa, x, weight, direction, bias, activation);
    }
    let k = weight.size()[0];
    let stride = stride_of(k as usize) as i64;
    let sum = dense_convolution(x, weight, [stride, (k - 1) / 2, 1], direction);
    // It is spread in f32, since its gradient is then summed in f32 too.
    let mut bias = bias.shallow_clone();
    if bias.size()[1] == 3 {
        for axis in [1, 2] {
            let size = sum.size()[axis as usize];
            let at = Tensor::arange(size, (Kind::Int64, x.device()));
            bias = bias.index_select(axis, &(at.clamp_max(1) + at.eq(size - 1)));
        }
    }
    activate(activation, &(sum + bias.to_kind(x.kind())))
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::nn::testing::{ACTIVATIONS, Leaves, compare_instruction_sets};
    use crate::random::{self, Purpose};

    #[test]
    fn the_native_doubling_kernel_matches_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [outputs, inputs] = [70, 70].map(|most| rng.random_range(1..=most));
            let weight = leaves.normal(rng, &[3, 3, outputs, inputs], 1.0, crate::nn::exact(kind));
            leaves.with_gradients(doubling_kernel(isa, &weight), rng)
        });
    }

    #[test]
    fn the_gradient_of_a_regional_bias_is_summed_exactly_in_bf16() {
        let x = Tensor::zeros([1, 302, 302, 1], (Kind::BFloat16, tch::Device::Cpu));
        let weight = Tensor::zeros([3, 3, 1, 1], tch::kind::FLOAT_CPU);
        let bias = Tensor::zeros([1, 3, 3, 1], tch::kind::FLOAT_CPU).set_requires_grad(true);
        let output = convolve(None, &x, &weight, Direction::Direct, &bias, Activation::Identity);
        let gradient = Tensor::run_backward(&[output.sum(None)], &[&bias], false, false).remove(0);
        assert_eq!(gradient.double_value(&[0, 1, 1, 0]), 90_000.0);
    }

    #[test]
    fn native_values_and_gradients_match_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [n, h, w, inputs, outputs] = [6, 19, 16, 70, 70].map(|most| rng.random_range(1..=most));
            let (k, direction) =
                [(1, Direction::Direct), (3, Direction::Direct), (4, Direction::Direct), (4, Direction::Adjoint)]
                    [case as usize % 4];
            let inputs = if case % 7 == 0 { 32 } else { inputs };
            let outputs = if case % 8 == 1 { 3 } else { outputs };
            let size = if direction == Direction::Direct { [k, k, inputs, outputs] } else { [k, k, outputs, inputs] };
            let weight = leaves.normal(rng, &size, ((k * k * inputs) as f64).powf(-0.5), Kind::Float);
            let x = leaves.normal(rng, &[n, 2 * h, if case % 16 == 1 { 4 * w } else { 2 * w }, inputs], 1.0, kind);
            let regions = if k == 3 && case % 16 != 1 && rng.random() { 3 } else { 1 };
            let bias =
                leaves.normal(rng, &[if case % 5 < 2 { 1 } else { n }, regions, regions, outputs], 1.0, Kind::Float);
            leaves.with_gradients(convolve(isa, &x, &weight, direction, &bias, ACTIVATIONS[case as usize % 3]), rng)
        });
    }
}
