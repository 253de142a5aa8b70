//! Muon (Jordan et al. 2024): Nesterov momentum, orthogonalised by a Newton-Schulz iteration.

use tch::{Kind, Tensor};

const MOMENTUM: f64 = 0.95;
/// The published quintic, which pushes every singular value to about 1 in five rounds.
const QUINTIC: [f64; 3] = [3.4445, -4.7750, 2.0315];

/// Updates a stack of `[count, inputs, outputs]` matrices in place.
pub fn update(mut values: Tensor, gradient: &Tensor, mut mean: Tensor, rate: &Tensor, decay: f64, precision: Kind) {
    let (_, inputs, outputs) = values.size3().expect("a stack of matrices");
    let direction = gradient.lerp(&mean.lerp_(gradient, 1.0 - MOMENTUM), MOMENTUM);
    // The Gram matrix is taken over the shorter side.
    let wide = |x: Tensor| if inputs > outputs { x.transpose(1, 2) } else { x };
    let norm = direction.square().sum_dim_intlist(&[1, 2][..], true, None).sqrt() + 1e-12;
    let mut x = wide((direction / norm).to_kind(precision));
    for _ in 0..5 {
        let gram = x.bmm(&x.transpose(1, 2));
        x = x.baddbmm(&gram.baddbmm(&gram, &gram, QUINTIC[1], QUINTIC[2]), &x, QUINTIC[0], 1.0);
    }
    values *= rate * -decay + 1.0;
    values -= wide(x).to_kind(Kind::Float) * (rate * (outputs as f64 / inputs as f64).max(1.0).sqrt());
}
