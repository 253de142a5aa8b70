//! Layers with fixed weights, over `[N, H, W, C]` features. Each packs its weights for the native kernels once, and has
//! a plain tensor version for other devices.

use std::cell::OnceCell;

use tch::{Kind, Tensor};

use crate::backend::simd::InstructionSet;
use crate::kernels::inverted_residual::{Packed, Weights};
use crate::kernels::strided::{Direction, Fixed};
use crate::nn::conv::convolve;
use crate::nn::{Activation, native};

pub enum Layer {
    Conv(Conv),
    /// 3x3 of stride 2.
    MaxPool,
    Residual {
        branch: Vec<Conv>,
        shortcut: Option<Conv>,
    },
    InvertedResidual(InvertedResidual),
}

impl Layer {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Conv(conv) => conv.forward(native(x), x),
            Self::MaxPool => x.permute([0, 3, 1, 2]).max_pool2d(3, 2, 1, 1, false).permute([0, 2, 3, 1]),
            Self::Residual { branch, shortcut } => {
                let change = branch.iter().fold(x.shallow_clone(), |x, conv| conv.forward(native(&x), &x));
                let kept = shortcut.as_ref().map_or_else(|| x.shallow_clone(), |conv| conv.forward(native(x), x));
                (change + kept).relu_()
            }
            Self::InvertedResidual(block) => block.forward(native(x), x),
        }
    }
}

pub struct Conv {
    /// `[k, k, inputs, outputs]`. An even kernel has stride 2.
    weight: Tensor,
    bias: Tensor,
    /// The stride of a 1x1, which just leaves pixels out.
    skip: i64,
    activation: Activation,
    /// A network runs in one precision.
    packed: OnceCell<Fixed>,
}

impl Conv {
    /// `weight` has an odd kernel, and `stride` is 1 or 2.
    pub fn new(weight: Tensor, bias: Tensor, stride: i64, activation: Activation) -> Self {
        let is_pointwise = weight.size()[0] == 1;
        // With a last row and column of zeros, it is one of the even kernels that halve an image.
        let weight =
            if stride == 2 && !is_pointwise { weight.constant_pad_nd([0, 0, 0, 0, 0, 1, 0, 1]) } else { weight };
        let skip = if is_pointwise { stride } else { 1 };
        Self { weight, bias: bias.view([1, 1, 1, -1]), skip, activation, packed: OnceCell::new() }
    }

    fn forward(&self, target: Option<InstructionSet>, x: &Tensor) -> Tensor {
        let x = if self.skip > 1 { &x.slice(1, 0, None, self.skip).slice(2, 0, None, self.skip) } else { x };
        let Some(target) = target else {
            return convolve(None, x, &self.weight, Direction::Direct, &self.bias, self.activation);
        };
        let packed = self.packed.get_or_init(|| Fixed::new(target, &self.weight.to_kind(x.kind())));
        packed.apply(x, &self.bias, self.activation)
    }
}

pub struct InvertedResidual {
    weights: Weights,
    packed: OnceCell<Packed>,
}

impl InvertedResidual {
    pub fn new(weights: Weights) -> Self {
        Self { weights, packed: OnceCell::new() }
    }

    fn forward(&self, target: Option<InstructionSet>, x: &Tensor) -> Tensor {
        if let Some(target) = target {
            return self.packed.get_or_init(|| Packed::new(target, &self.weights)).apply(x);
        }
        let Weights { expand, depthwise, project, stride } = &self.weights;
        let narrowed = |parts: &[Tensor; 2], kind: Kind| parts.each_ref().map(|part| part.to_kind(kind));
        let pointwise = |x: &Tensor, parts| {
            let [weight, bias] = narrowed(parts, x.kind());
            x.linear(&weight.tr(), Some(bias))
        };
        let hidden = expand.as_ref().map_or_else(|| x.relu6(), |expand| pointwise(x, expand).relu6());
        let [weight, bias] = narrowed(depthwise, x.kind());
        let (kernel, _, channels) = weight.size3().expect("a depthwise kernel");
        let weight = weight.permute([2, 0, 1]).unsqueeze(1).contiguous();
        let hidden = hidden.permute([0, 3, 1, 2]).conv2d(&weight, Some(bias), *stride, kernel / 2, 1, channels);
        let output = pointwise(&hidden.permute([0, 2, 3, 1]).relu6(), project);
        if self.weights.has_shortcut() { output + x } else { output }
    }
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::nn::testing::{Leaves, compare_instruction_sets};
    use crate::random::{self, Purpose, Stream};

    /// A weight and its bias, both exact in bf16.
    fn random_layer(rng: &mut Stream, size: &[i64], fan_in: i64) -> [Tensor; 2] {
        let weight = random::normal(rng, size) * (4.0 / fan_in as f64).sqrt();
        [weight, random::normal(rng, &size[size.len() - 1..])]
            .map(|part| part.to_kind(Kind::BFloat16).to_kind(Kind::Float))
    }

    #[test]
    fn a_native_inverted_residual_matches_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, target| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [height, width, inputs, outputs, hidden] =
                [7, 7, 20, 20, 45].map(|most| 2 * rng.random_range(1..=most));
            let width = if case % 9 == 0 { 202 } else { width };
            let expands = case % 5 > 0;
            let hidden = if expands { hidden } else { inputs };
            let outputs = if case % 3 == 0 { inputs } else { outputs };
            let kernel = if case % 4 < 2 { 3 } else { 5 };
            let block = InvertedResidual::new(Weights {
                expand: expands.then(|| random_layer(rng, &[inputs, hidden], inputs)),
                depthwise: random_layer(rng, &[kernel, kernel, hidden], kernel * kernel),
                project: random_layer(rng, &[hidden, outputs], hidden),
                stride: 1 + case as i64 % 2,
            });
            let count = rng.random_range(1..=6);
            let x = leaves.normal(rng, &[count, height, width, inputs], 1.5, kind);
            let without_history = tch::no_grad(|| block.forward(target, &x));
            let mut results = leaves.with_gradients(block.forward(target, &x), rng);
            results.push(without_history);
            results
        });
    }

    #[test]
    fn a_native_fixed_convolution_matches_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, target| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [count, height, width, inputs, outputs] = [4, 8, 8, 20, 40].map(|most| rng.random_range(1..=most));
            let inputs = if case % 4 == 3 { 3 } else { inputs };
            let kernel = [1, 3, 7][case as usize % 3];
            let [weight, bias] = random_layer(rng, &[kernel, kernel, inputs, outputs], kernel * kernel * inputs);
            let conv = Conv::new(weight, bias, 1 + case as i64 % 2, Activation::Relu);
            let x = leaves.normal(rng, &[count, 2 * height, 2 * width, inputs], 1.0, kind);
            leaves.with_gradients(conv.forward(target, &x), rng)
        });
    }
}
