//! Operations on `[N, H, W, C]` images that have no weights.

use tch::{Kind, Tensor};

use super::{exact, native};
use crate::backend::simd::InstructionSet;
use crate::kernels::images;

/// The window of `size` whose top left lies at each image's row of `[N, 2]` int64 `corners`. Outside the image it is zero.
pub fn windows(images: &Tensor, corners: &Tensor, size: [i64; 2]) -> Tensor {
    windows_on(native(images), images, corners, size)
}

fn windows_on(isa: Option<InstructionSet>, x: &Tensor, corners: &Tensor, size: [i64; 2]) -> Tensor {
    if let Some(isa) = isa {
        return images::windows(isa, x, corners, size);
    }
    let mut x = x.shallow_clone();
    for axis in [1, 2] {
        let mut shape = [x.size()[0], 1, 1, 1];
        shape[axis] = size[axis - 1];
        let places = Tensor::arange(shape[axis], (Kind::Int64, x.device())) + corners.narrow(1, axis as i64 - 1, 1);
        let places = places.view(shape);
        let nearest = places.clamp(0, x.size()[axis] - 1);
        x = x.take_along_dim(&nearest, axis as i64) * nearest.eq_tensor(&places).to_kind(x.kind());
    }
    x
}

/// RGB `coarse` at twice its size, plus the part of `detail` that is too fine for `coarse` to hold. So the mean of each
/// 2x2 block of the result is exactly its coarse pixel. The doubling follows each pixel's central differences.
pub fn refine(coarse: &Tensor, detail: &Tensor) -> Tensor {
    refine_on(native(detail), coarse, detail)
}

fn refine_on(isa: Option<InstructionSet>, coarse: &Tensor, detail: &Tensor) -> Tensor {
    if isa.is_some() {
        return images::refine(coarse, detail);
    }
    let kind = exact(detail.kind());
    let (count, height, width, colours) = coarse.size4().expect("a batch of images");
    let coarse = coarse.to_kind(kind).view([count, height, 1, width, 1, colours]);
    let blocks = detail.to_kind(kind).reshape([count, height, 2, width, 2, colours]);
    let mut fine = &blocks + (&coarse - blocks.mean_dim(&[2, 4][..], true, None));
    for (axis, side) in [(1, height), (3, width)] {
        let places = Tensor::arange(side, (Kind::Int64, coarse.device()));
        let [before, after] = [-1, 1].map(|step| coarse.index_select(axis, &(&places + step).clamp(0, side - 1)));
        let slope = (after - before) / 8.0;
        fine = &fine + Tensor::cat(&[slope.neg(), slope], axis + 1);
    }
    fine.reshape(detail.size())
}

/// Averages blocks of `factor` x `factor` pixels.
pub fn shrunk(images: &Tensor, factor: i64) -> Tensor {
    if factor == 1 {
        return images.shallow_clone();
    }
    images.permute([0, 3, 1, 2]).avg_pool2d(factor, factor, 0, false, true, None).permute([0, 2, 3, 1])
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::nn::testing::{Leaves, compare_instruction_sets};
    use crate::random::{self, Purpose};

    #[test]
    fn native_windows_match_libtorch_on_every_instruction_set() {
        compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [count, height, width, channels, rows, columns] = [4, 9, 9, 5, 12, 12].map(|n| rng.random_range(1..=n));
            let x = leaves.normal(rng, &[count, height, width, channels], 1.0, kind);
            let corners = random::integers(rng, 2 * count, 19).view([count, 2]) - 9;
            leaves.with_gradients(windows_on(isa, &x, &corners, [rows, columns]), rng)
        });
    }

    #[test]
    fn native_refinement_matches_libtorch_and_keeps_the_coarse_image() {
        compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = Leaves::default();
            let [count, height, width] = [3, 7, 7].map(|most| rng.random_range(1..=most));
            let coarse = leaves.normal(rng, &[count, height, width, 3], 1.0, exact(kind));
            let detail = leaves.normal(rng, &[count, 2 * height, 2 * width, 3], 1.0, kind);
            let fine = refine_on(isa, &coarse, &detail);
            assert!(shrunk(&fine, 2).allclose(&coarse, 1e-5, 1e-5, false));
            leaves.with_gradients(fine, rng)
        });
    }
}
