//! Batch norm over the last dimension, with the activation that follows it, and spectral norm.

use tch::Tensor;

use super::params::{Init, Role, Scope};
use super::{Activation, Mode, activate, exact, native, unit};
use crate::backend::simd::Target;
use crate::error::Result;
use crate::kernels::norm::normalise;
use crate::kernels::weights;

const EPS: f64 = 1e-5;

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
        let scale = &self.weight * (&self.running_var + EPS).rsqrt();
        let shift = &self.bias - &self.running_mean * &scale;
        [scale, shift]
    }

    pub fn forward(&self, x: &Tensor, activation: Activation, mode: Mode) -> Tensor {
        self.forward_on(native(x), x, activation, mode)
    }

    fn forward_on(&self, target: Option<Target>, x: &Tensor, activation: Activation, mode: Mode) -> Tensor {
        let rows = x.numel() as f64 / self.weight.numel() as f64;
        // One row has no variance to normalise by.
        let Some(momentum) = mode.momentum.filter(|_| rows > 1.0) else {
            let [scale, shift] = self.folded().map(|part| part.to_kind(x.kind()));
            return activate(activation, &shift.addcmul(x, &scale));
        };
        let Some(target) = target else {
            let kind = exact(x.kind());
            // Copies, since cuDNN needs an alignment that views of the optimiser's buffer lack.
            let [weight, bias] = [&self.weight, &self.bias].map(|part| Some(part.to_dtype(kind, false, true)));
            let [mean, variance] = [&self.running_mean, &self.running_var].map(|part| Some(part.to_kind(kind)));
            let normal = x.movedim(-1, 1).batch_norm(weight, bias, mean, variance, true, momentum, EPS, true);
            return activate(activation, &normal.movedim(1, -1));
        };
        let [output, mean, variance] = normalise(target, x, &self.weight, &self.bias, activation, EPS);
        let _ = self.running_mean.shallow_clone().lerp_(&mean, momentum);
        let _ = self.running_var.shallow_clone().lerp_(&(variance * (rows / (rows - 1.0))), momentum);
        output
    }
}

/// `weight` over its largest singular value (Miyato et al. 2018). `direction` estimates the leading right singular
/// vector, and is improved in place by one round of power iteration.
pub fn spectral_norm(weight: &Tensor, direction: &Tensor) -> Tensor {
    spectral_norm_on(native(weight), weight, direction)
}

fn spectral_norm_on(target: Option<Target>, weight: &Tensor, direction: &Tensor) -> Tensor {
    if let Some(target) = target {
        return weights::spectral_norm(target, weight, direction);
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
    use crate::nn::testing::{ACTIVATIONS, Leaves, compare_machines};
    use crate::random::{self, Purpose};

    #[test]
    fn spectral_norm_takes_a_gradient_of_any_layout() {
        let rng = &mut random::stream(0, Purpose::Step, 0);
        let (weight, direction) =
            (random::normal(rng, &[2, 2, 3, 5]).set_requires_grad(true), random::normal(rng, &[5]));
        let upstream = random::normal(rng, &[5, 2, 2, 3]);
        let gradient = |normalised: Tensor| {
            let loss = (normalised.permute([3, 0, 1, 2]).contiguous() * &upstream).sum(None);
            Tensor::run_backward(&[loss], &[&weight], false, false).remove(0)
        };
        (0..500).for_each(|_| drop(spectral_norm(&weight, &direction)));
        let expected = gradient(&weight / weight.flatten(0, -2).svd(true, true).1.max());
        assert!(gradient(spectral_norm(&weight, &direction)).allclose(&expected, 1e-4, 1e-5, false));
    }

    #[test]
    fn native_spectral_norm_matches_libtorch_on_every_machine() {
        compare_machines(|case, kind, target| {
            let (rng, mut leaves) = (&mut random::stream(case, Purpose::Step, 0), Leaves::default());
            let [rows, columns] = [300, 70].map(|most| rng.random_range(1..=most));
            let weight = leaves.normal(rng, &[2, rows, columns], 1.0, exact(kind));
            let direction = random::normal(rng, &[columns]).to_kind(exact(kind));
            let mut results = leaves.with_gradients(spectral_norm_on(target, &weight, &direction), rng);
            results.push(direction);
            results
        });
    }

    #[test]
    fn native_values_gradients_and_statistics_match_libtorch_on_every_machine() {
        compare_machines(|case, kind, target| {
            let (rng, mut leaves) = (&mut random::stream(case, Purpose::Step, 0), Leaves::default());
            let [n, h, w, half] = [5, 12, 12, 40].map(|most| rng.random_range(2..=most));
            let [weight, bias] = [(); 2].map(|()| leaves.normal(rng, &[2 * half], 1.0, Kind::Float));
            let statistics = if target.is_some() { Kind::Float } else { kind };
            let [running_mean, running_var] = [(); 2].map(|()| random::uniform(rng, &[2 * half]).to_kind(statistics));
            let norm = BatchNorm { weight, bias, running_mean, running_var };
            let x = leaves.normal(rng, &[n, h, w, 2 * half], 3.0, kind);
            let output = norm.forward_on(target, &x, ACTIVATIONS[case as usize % 5], Mode::training(kind));
            let mut results = leaves.with_gradients(output, rng);
            results.extend([norm.running_mean, norm.running_var]);
            results
        });
    }
}
