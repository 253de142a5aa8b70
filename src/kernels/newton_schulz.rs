//! Muon's iteration. libtorch's products cost more to set up than to run at these sizes.

use bytemuck::{cast_slice, cast_slice_mut};
use tch::Tensor;

use super::activation::Activation::Identity;
use super::matmul::{Gather, Panels, Sums, multiply};
use crate::backend::memory::values_mut;
use crate::backend::pool::Scratch;
use crate::backend::simd::{Kernel, SimdBackend};
use crate::backend::threads;

/// `rounds` of `x = a x + (b g + c g g) x` with `g = x x^T`, on a stack of matrices.
pub struct NewtonSchulz<'a> {
    pub x: &'a Tensor,
    pub rounds: usize,
    pub quintic: [f32; 3],
}

impl Kernel for NewtonSchulz<'_> {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let Self { x, rounds, quintic: [a, b, c] } = self;
        let (count, rows, columns) = x.size3().expect("a stack of matrices");
        // Zeros pad both sides to whole vectors, and stay zeros.
        let [short, long] = [rows, columns].map(|side| (side as usize).next_multiple_of(M::LANES.max(M::PER_WORD)));
        let mut padded = Tensor::zeros([count, short as i64, long as i64], (x.kind(), x.device()));
        let unpadded = |padded: &Tensor| padded.narrow(1, 0, rows).narrow(2, 0, columns);
        unpadded(&padded).copy_(x);
        let [of_square, of_wide] = [short, long].map(|length| {
            let mut gather = Gather::new(short, 1);
            gather.push(length / M::PER_WORD, (0..short).map(|row| row * length / M::PER_WORD));
            gather
        });
        threads::map(values_mut::<M::Element>(&mut padded).chunks_mut(short * long), |x| {
            let mut sums = Scratch::dirty(short * long.max(short));
            let mut square = Scratch::dirty(short * short / M::PER_WORD);
            // Leaves `left right + factor start` in `sums`.
            let product =
                |left: &[f32], gather, right: &Panels, (factor, start): (f32, &[M::Element]), sums: &mut [f32]| {
                    simd.vectorize(
                        #[inline(always)]
                        || {
                            for at in simd.starts(short * right.stride) {
                                simd.store_f32(&mut sums[at..], simd.load(start.get(at..).unwrap_or(&[])) * factor);
                            }
                        },
                    );
                    multiply(simd, left, gather, 0..short, right, Sums::added_to(sums, right.stride));
                };
            let store = |sums: &[f32], out: &mut [M::Element]| {
                simd.vectorize(
                    #[inline(always)]
                    || Identity.forward(simd, sums, out, &mut []),
                );
            };
            for _ in 0..rounds {
                product(cast_slice(x), &of_wide, &Panels::of_transposed::<M>(&[x], short), (0.0, &[]), &mut sums);
                store(&sums, cast_slice_mut(&mut square));
                let gram = cast_slice(&square);
                product(&square, &of_square, &Panels::of(simd, [gram], short), (b / c, gram), &mut sums);
                sums[..short * short].iter_mut().for_each(|sum| *sum *= c);
                store(&sums, cast_slice_mut(&mut square));
                product(&square, &of_square, &Panels::of(simd, [&*x], long), (a, x), &mut sums);
                store(&sums, x);
            }
        });
        unpadded(&padded)
    }
}
