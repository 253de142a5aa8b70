//! Muon (Jordan et al. 2024): Nesterov momentum, orthogonalised by a Newton-Schulz iteration.

use tch::{Kind, Tensor};

use crate::backend::simd::InstructionSet;
use crate::kernels::newton_schulz::NewtonSchulz;
use crate::nn::native;

const MOMENTUM: f64 = 0.95;
/// The published quintic, which pushes every singular value to about 1 in five rounds.
const QUINTIC: [f32; 3] = [3.4445, -4.7750, 2.0315];
const ROUNDS: usize = 5;

/// Updates a stack of `[count, inputs, outputs]` matrices in place.
pub fn update(mut values: Tensor, gradient: &Tensor, mut exp_avg: Tensor, rate: &Tensor, decay: f64, precision: Kind) {
    let (_, inputs, outputs) = values.size3().expect("a stack of matrices");
    let direction = gradient.lerp(&exp_avg.lerp_(gradient, 1.0 - MOMENTUM), MOMENTUM);
    // The Gram matrix is taken over the shorter side.
    let wide = |x: Tensor| if inputs > outputs { x.transpose(1, 2) } else { x };
    let norm = direction.square().sum_dim_intlist(&[1, 2][..], true, None).sqrt() + 1e-12;
    let x = wide((direction / norm).to_kind(precision));
    let x = orthogonalised(native(&x), &x);
    values *= rate * -decay + 1.0;
    values -= wide(x).to_kind(Kind::Float) * (rate * (outputs as f64 / inputs as f64).max(1.0).sqrt());
}

fn orthogonalised(isa: Option<InstructionSet>, x: &Tensor) -> Tensor {
    if let Some(isa) = isa {
        return isa.run(NewtonSchulz { x, rounds: ROUNDS, quintic: QUINTIC });
    }
    let [a, b, c] = QUINTIC.map(f64::from);
    (0..ROUNDS).fold(x.shallow_clone(), |x, _| {
        let gram = x.bmm(&x.transpose(1, 2));
        x.baddbmm(&gram.baddbmm(&gram, &gram, b, c), &x, a, 1.0)
    })
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::backend::simd::instruction_sets;
    use crate::random::{self, Purpose};

    #[test]
    fn the_native_iteration_is_as_exact_as_libtorch_on_every_instruction_set() {
        let floats = instruction_sets().into_iter().map(|arch| (Some(InstructionSet::Float(arch)), Kind::Float));
        for (case, (isa, kind)) in
            floats.chain([(InstructionSet::best(Kind::BFloat16), Kind::BFloat16)]).cycle().take(32).enumerate()
        {
            let rng = &mut random::stream(case as u64, Purpose::Step, 0);
            let size = [3, 40, 90].map(|most| rng.random_range(2..=most));
            let x = (random::normal(rng, &size) / (1.2 * ((size[1] * size[2]) as f64).sqrt())).to_kind(kind);
            let exact = orthogonalised(None, &x.to_kind(Kind::Double));
            let [ours, theirs] = [isa, None].map(|on| (orthogonalised(on, &x) - &exact).norm().double_value(&[]));
            assert!(ours <= 3.0 * theirs + 1e-4, "case {case}: {ours} against {theirs}");
        }
    }
}
