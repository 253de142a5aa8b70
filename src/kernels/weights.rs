//! What a GAN does to its f32 weights before each use. At small batches this costs as much as the convolutions.

use tch::{Kind, Tensor};

use super::{last, part};
use crate::backend::memory::{values, values_mut};
use crate::backend::simd::{Float, InstructionSet, Kernel, SimdBackend};
use crate::backend::{pool, shim, threads};

/// Values in one item of parallel work.
const BLOCK: usize = 1 << 14;

/// The differentiable `shares @ weight`, for a small constant `[outputs, inputs]` matrix that is mostly zeros.
pub fn mixed(isa: InstructionSet, shares: &Tensor, weight: &Tensor) -> Tensor {
    let output = isa.run(Mix { shares, weight: &pool::converted(weight, Kind::Float) });
    if shim::is_recording(&[weight]) {
        let shares = shares.tr().contiguous();
        shim::record(&output, &[weight], move |grad_output, _| vec![Some(mixed(isa, &shares, &grad_output.detach()))]);
    }
    output
}

struct Mix<'a> {
    shares: &'a Tensor,
    weight: &'a Tensor,
}

impl Kernel for Mix<'_> {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let length = last(self.weight);
        let weight = values::<f32>(self.weight);
        let mut output = pool::tensor(&[self.shares.size()[0], length as i64], Kind::Float);
        let rows = values_mut::<f32>(&mut output).chunks_mut(length).zip(values(self.shares).chunks(last(self.shares)));
        threads::map(rows, |(row, shares): (_, &[f32])| {
            for (block, out) in row.chunks_mut(1024).enumerate() {
                out.fill(0.0);
                for (input, &share) in shares.iter().enumerate().filter(|(_, share)| **share != 0.0) {
                    let source = &part(weight, input, length)[block * 1024..];
                    simd.vectorize(
                        #[inline(always)]
                        || add_scaled(simd, source, share, out),
                    );
                }
            }
        });
        output
    }
}

/// `weight` over its largest singular value, as `nn::norm::spectral_norm` defines it.
pub fn spectral_norm(isa: InstructionSet, weight: &Tensor, direction: &Tensor) -> Tensor {
    let matrix = weight.detach();
    let (left, right) = isa.run(PowerIteration(&matrix, direction));
    // `right` is `left @ matrix` before either is scaled to length 1.
    let length = |vector: &[f32]| vector.iter().map(|&x| f64::from(x * x)).sum::<f64>().sqrt().max(1e-20) as f32;
    let (left_norm, right_norm) = (length(&left), length(&right));
    let inverse = left_norm / right_norm;
    direction.shallow_clone().copy_(&(Tensor::from_slice(&right) / f64::from(right_norm)));
    let output = isa.run(Combine { matrix: &matrix, scale: inverse, outer: None });
    if shim::is_recording(&[weight]) {
        shim::record(&output, &[weight], move |grad_output, _| {
            let grad_output = pool::converted(grad_output, Kind::Float);
            let along = grad_output.view(-1).dot(&matrix.view(-1)).double_value(&[]) as f32;
            let outer = Some((&left[..], &right[..], -along * inverse / right_norm / right_norm));
            vec![Some(isa.run(Combine { matrix: &grad_output, scale: inverse, outer }))]
        });
    }
    output
}

/// `matrix @ direction`, and that times `matrix`, in one pass.
struct PowerIteration<'a>(&'a Tensor, &'a Tensor);

impl Kernel for PowerIteration<'_> {
    type Output = (Vec<f32>, Vec<f32>);

    fn run<M: SimdBackend>(self, simd: M) -> Self::Output {
        let simd = Float(simd.token());
        let matrix = values::<f32>(self.0);
        let direction = values::<f32>(self.1);
        let (mut left, mut right) = (vec![0.0; matrix.len() / direction.len()], vec![0.0; direction.len()]);
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, left) in matrix.chunks_exact(direction.len()).zip(&mut left) {
                    let mut sum = simd.splat(0.0);
                    for at in simd.starts(row.len()) {
                        sum = simd.load(&row[at..]).mul_add(simd.load(&direction[at..]), sum);
                    }
                    *left = sum.total();
                    add_scaled(simd, row, *left, &mut right);
                }
            },
        );
        (left, right)
    }
}

/// `matrix * scale`, plus an outer product of two vectors times a factor.
struct Combine<'a> {
    matrix: &'a Tensor,
    scale: f32,
    outer: Option<(&'a [f32], &'a [f32], f32)>,
}

impl Kernel for Combine<'_> {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let Self { matrix, scale, outer } = self;
        let columns = last(matrix);
        let mut output = pool::tensor(&matrix.size(), Kind::Float);
        let rows = BLOCK.div_ceil(columns);
        let blocks =
            values_mut::<f32>(&mut output).chunks_mut(rows * columns).zip(values::<f32>(matrix).chunks(rows * columns));
        threads::fold(
            blocks,
            || (),
            |(), block, (out, source)| {
                simd.vectorize(
                    #[inline(always)]
                    || {
                        out.iter_mut().zip(source).for_each(|(out, value)| *out = value * scale);
                        let Some((left, right, factor)) = outer else { return };
                        for (out, left) in out.chunks_exact_mut(columns).zip(&left[block * rows..]) {
                            add_scaled(simd, right, left * factor, out);
                        }
                    },
                );
            },
        );
        output
    }
}

#[inline(always)]
fn add_scaled<M: SimdBackend>(simd: M, source: &[f32], factor: f32, out: &mut [f32]) {
    for at in simd.starts(out.len()) {
        let sum = simd.load_f32(&source[at..]).mul_add(simd.splat(factor), simd.load_f32(&out[at..]));
        simd.store_f32(&mut out[at..], sum);
    }
}
