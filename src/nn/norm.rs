//! Batch norm and group norm over the last dimension, with the activation that follows them, and spectral norm.

use tch::Tensor;

use super::params::{Init, Role, Scope};
use super::{Activation, Mode, activate, exact, native, unit};
use crate::backend::{shim, simd::InstructionSet};
use crate::error::Result;
use crate::kernels::norm::{Affine, EPS, Over, normalise};
use crate::kernels::weights;

pub struct BatchNorm {
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
}

impl BatchNorm {
    pub fn new(scope: &Scope, width: i64, weight: Init) -> Result<Self> {
        Ok(Self {
            weight: scope.get("weight", &[width], weight, Role::Other)?,
            bias: scope.get("bias", &[width], Init::Constant(0.0), Role::Other)?,
            running_mean: scope.get("running_mean", &[width], Init::Constant(0.0), Role::Statistic)?,
            running_var: scope.get("running_var", &[width], Init::Constant(1.0), Role::Statistic)?,
        })
    }

    /// The scale and shift that this layer is in evaluation.
    pub fn folded(&self) -> [Tensor; 2] {
        self.fold([&self.weight, &self.bias])
    }

    /// As `folded`, with no gradient. Each operation is rounded once, so every machine gives the same bits.
    pub fn folded_exactly(&self) -> [Tensor; 2] {
        let parts = [&self.weight, &self.bias, &self.running_mean, &self.running_var];
        let parts = parts.map(|part| part.detach().to_device(tch::Device::Cpu).contiguous());
        let [weight, bias, mean, variance] = parts.each_ref().map(crate::backend::memory::values::<f32>);
        let scale: Vec<f32> = (0..weight.len()).map(|k| weight[k] / (variance[k] + EPS as f32).sqrt()).collect();
        let shift: Vec<f32> = (0..weight.len()).map(|k| bias[k] - mean[k] * scale[k]).collect();
        [scale, shift].map(|part| Tensor::from_slice(&part).to_device(self.weight.device()))
    }

    fn fold(&self, [weight, bias]: [&Tensor; 2]) -> [Tensor; 2] {
        let scale = weight * (&self.running_var + EPS).rsqrt();
        let shift = bias - &self.running_mean * &scale;
        [scale, shift]
    }

    pub fn forward(&self, x: &Tensor, activation: Activation, mode: Mode) -> Tensor {
        self.modulated(x, None, activation, mode)
    }

    /// `modulation` is `[N, 2 * width]`: what each image adds to the weight, and then to the bias.
    pub fn modulated(&self, x: &Tensor, modulation: Option<&Tensor>, activation: Activation, mode: Mode) -> Tensor {
        self.forward_on(native(x), x, modulation, activation, mode)
    }

    fn forward_on(
        &self,
        isa: Option<InstructionSet>,
        x: &Tensor,
        modulation: Option<&Tensor>,
        activation: Activation,
        mode: Mode,
    ) -> Tensor {
        let [weight, bias] = &modulate([&self.weight, &self.bias], modulation);
        let rows = x.numel() as f64 / self.weight.numel() as f64;
        // One row has no variance to normalise by.
        let momentum = match mode.momentum {
            Some(momentum) if rows > 1.0 => momentum,
            _ => return scale_and_shift(isa, x, self.fold([weight, bias]), activation),
        };
        let Some(isa) = isa else {
            let kind = exact(x.kind());
            let [mean, variance] = [&self.running_mean, &self.running_var].map(|part| Some(part.to_kind(kind)));
            let is_shared = modulation.is_none();
            // Copies, since cuDNN needs an alignment that views of the optimiser's buffer lack.
            let [scale, shift] = [weight, bias].map(|part| is_shared.then(|| part.to_dtype(kind, false, true)));
            let uses_cudnn = shim::cudnn_flags().enabled;
            let normal = x.movedim(-1, 1).batch_norm(scale, shift, mean, variance, true, momentum, EPS, uses_cudnn);
            if is_shared {
                return activate(activation, &normal.movedim(1, -1));
            }
            return scale_and_shift(
                None,
                &normal.movedim(1, -1),
                [weight, bias].map(Tensor::shallow_clone),
                activation,
            );
        };
        let [output, mean, variance] = normalise(isa, x, [weight, bias], Over::Images, activation);
        let _ = self.running_mean.shallow_clone().lerp_(&mean, momentum);
        let _ = self.running_var.shallow_clone().lerp_(&(variance * (rows / (rows - 1.0))), momentum);
        output
    }
}

/// Group norm with one group: each image is normalised alone, over its pixels and channels.
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
}

impl GroupNorm {
    pub fn new(scope: &Scope, width: i64) -> Result<Self> {
        Ok(Self {
            weight: scope.get("weight", &[width], Init::Constant(1.0), Role::Other)?,
            bias: scope.get("bias", &[width], Init::Constant(0.0), Role::Other)?,
        })
    }

    /// See `BatchNorm::modulated`.
    pub fn modulated(&self, x: &Tensor, modulation: Option<&Tensor>, activation: Activation) -> Tensor {
        self.forward_on(native(x), x, modulation, activation)
    }

    fn forward_on(
        &self,
        isa: Option<InstructionSet>,
        x: &Tensor,
        modulation: Option<&Tensor>,
        activation: Activation,
    ) -> Tensor {
        let [weight, bias] = modulate([&self.weight, &self.bias], modulation);
        if let Some(isa) = isa {
            let [output, ..] = normalise(isa, x, [&weight, &bias], Over::Channels, activation);
            return output;
        }
        let normal = x.layer_norm(&x.size()[1..], None::<Tensor>, None, EPS, false);
        scale_and_shift(None, &normal, [weight, bias], activation)
    }
}

fn modulate([weight, bias]: [&Tensor; 2], modulation: Option<&Tensor>) -> [Tensor; 2] {
    let Some(modulation) = modulation else { return [weight.shallow_clone(), bias.shallow_clone()] };
    let halves = modulation.chunk(2, 1);
    [weight + &halves[0], bias + &halves[1]]
}

/// `activation(x * scale + shift)` of `[N, H, W, C]` features, where the other two are `[C]` or `[N, C]`.
fn scale_and_shift(isa: Option<InstructionSet>, x: &Tensor, parts: [Tensor; 2], activation: Activation) -> Tensor {
    let columns = x.size()[x.dim() - 1];
    if let Some(isa) = isa
        && !shim::is_recording(&[x, &parts[0], &parts[1]])
    {
        let [scale, shift] = parts.map(|part| part.contiguous().view([-1, columns]));
        return isa.run(&Affine { x: x.contiguous(), scale, shift, activation });
    }
    let [scale, shift] = parts.map(|part| part.reshape([-1, 1, 1, columns]));
    activate(activation, &shift.addcmul(x, &scale).to_kind(x.kind()))
}

/// `x * scale + shift` for each channel, differentiable in `x` alone.
pub fn fixed_affine(x: &Tensor, scale: &Tensor, shift: &Tensor) -> Tensor {
    let parts = [scale, shift].map(Tensor::shallow_clone);
    let Some(isa) = native(x) else { return scale_and_shift(None, x, parts, Activation::Identity) };
    let output = scale_and_shift(Some(isa), &x.detach(), parts, Activation::Identity);
    if shim::is_recording(&[x]) {
        let scale = scale.shallow_clone();
        shim::record(&output, &[x], move |grad, _| vec![Some(fixed_affine(grad, &scale, &scale.zeros_like()))]);
    }
    output
}

/// `weight` over its largest singular value (Miyato et al. 2018). `direction` estimates the leading right singular
/// vector, and is improved in place by one round of power iteration.
pub fn spectral_norm(weight: &Tensor, direction: &Tensor) -> Tensor {
    spectral_norm_on(native(weight), weight, direction)
}

fn spectral_norm_on(isa: Option<InstructionSet>, weight: &Tensor, direction: &Tensor) -> Tensor {
    if let Some(isa) = isa {
        return weights::spectral_norm(isa, weight, direction);
    }
    let matrix = weight.flatten(0, -2);
    let right = unit(&matrix.detach().mv(direction)).matmul(&matrix);
    direction.shallow_clone().copy_(&unit(&right.detach()));
    weight * right.dot(&right).rsqrt()
}

#[cfg(test)]
mod tests {
    use rand::Rng;
    use tch::Kind;

    use super::*;
    use crate::nn::testing::{ACTIVATIONS, Leaves, compare_instruction_sets};
    use crate::random::{self, Purpose};

    #[test]
    fn spectral_norm_takes_a_gradient_of_any_layout() {
        let rng = &mut random::stream(0, Purpose::Step, 0);
        let weight = random::normal(rng, &[2, 2, 3, 5]).set_requires_grad(true);
        let direction = random::normal(rng, &[5]);
        let grad_output = random::normal(rng, &[5, 2, 2, 3]);
        let gradient = |normalised: Tensor| {
            let loss = (normalised.permute([3, 0, 1, 2]).contiguous() * &grad_output).sum(None);
            Tensor::run_backward(&[loss], &[&weight], false, false).remove(0)
        };
        (0..500).for_each(|_| drop(spectral_norm(&weight, &direction)));
        let expected = gradient(&weight / weight.flatten(0, -2).svd(true, true).1.max());
        assert!(gradient(spectral_norm(&weight, &direction)).allclose(&expected, 1e-4, 1e-5, false));
    }

    #[test]
    fn native_spectral_norm_matches_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [rows, columns] = [300, 70].map(|most| rng.random_range(1..=most));
            let weight = leaves.normal(rng, &[2, rows, columns], 1.0, exact(kind));
            let direction = random::normal(rng, &[columns]).to_kind(exact(kind));
            let mut results = leaves.with_gradients(spectral_norm_on(isa, &weight, &direction), rng);
            results.push(direction);
            results
        });
    }

    #[test]
    fn native_values_gradients_and_statistics_match_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [n, h, w, half] = [5, 12, 12, 40].map(|most| rng.random_range(2..=most));
            let [weight, bias] = [(); 2].map(|()| leaves.normal(rng, &[2 * half], 1.0, Kind::Float));
            let statistics = if isa.is_some() { Kind::Float } else { kind };
            let [running_mean, running_var] = [(); 2].map(|()| random::uniform(rng, &[2 * half]).to_kind(statistics));
            let norm = BatchNorm { weight, bias, running_mean, running_var };
            let x = leaves.normal(rng, &[n, h, w, 2 * half], 3.0, kind);
            let modulation = (case % 2 == 0).then(|| leaves.normal(rng, &[n, 4 * half], 1.0, exact(kind)));
            let activation = ACTIVATIONS[case as usize % 5];
            let output = norm.forward_on(isa, &x, modulation.as_ref(), activation, Mode::training(kind));
            let later = tch::no_grad(|| norm.forward_on(isa, &x, modulation.as_ref(), activation, Mode::frozen(kind)));
            let mut results = leaves.with_gradients(output, rng);
            results.extend([norm.running_mean, norm.running_var, later]);
            results
        });
    }

    #[test]
    fn native_group_norm_matches_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [n, h, w, width] = [5, 12, 12, 70].map(|most| rng.random_range(2..=most));
            let [weight, bias] = [(); 2].map(|()| leaves.normal(rng, &[width], 1.0, exact(kind)));
            let x = leaves.normal(rng, &[n, h, w, width], 3.0, kind);
            let modulation = (case % 2 == 0).then(|| leaves.normal(rng, &[n, 2 * width], 1.0, exact(kind)));
            let activation = ACTIVATIONS[case as usize % 3];
            let output = GroupNorm { weight, bias }.forward_on(isa, &x, modulation.as_ref(), activation);
            leaves.with_gradients(output, rng)
        });
    }
}
