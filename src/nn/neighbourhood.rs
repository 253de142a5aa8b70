//! The inputs of a residual PixelCNN, which predicts each pixel as a correction to its neighbours.
//!
//! A small network would spend its first epochs learning that a pixel is near its neighbours, and cannot resolve one
//! level in values that are scaled to [-1, 1]. So a pixel's guess is the mean of its left and upper neighbours, its
//! contrast is how far the twelve nearest lie from that, and inputs and outputs are both measured by those two.

use tch::{Kind, Tensor};

use super::uses_kernels;
use crate::backend::simd::InstructionSet;
use crate::kernels::neighbourhood::{ABOVE, Describe, LEFT};
pub use crate::kernels::neighbourhood::{CONTEXT_FEATURES, Description, MOST_COLOURS, NEIGHBOURS, VALUE_FEATURES};

/// Of int64 `images`.
pub fn describe(images: &Tensor, levels: i64, precision: Kind) -> Description {
    match InstructionSet::best(precision).filter(|_| uses_kernels(images.device())) {
        Some(isa) => isa.run(Describe { images: &images.contiguous(), levels, precision }),
        None => reference(images, levels, precision),
    }
}

fn reference(images: &Tensor, levels: i64, precision: Kind) -> Description {
    let (_, height, width, _) = images.size4().expect("a batch of images");
    let values = images.to_kind(Kind::Float);
    let padded = values.pad([0, 0, 2, 2, 2, 0], "constant", -1.0);
    let neighbours = NEIGHBOURS.map(|tap| padded.narrow(1, 2 + tap.dy, height).narrow(2, 2 + tap.dx, width));
    let (context, frames) = context(&Tensor::stack(&neighbours, -1), levels);
    let pixels = features(&values, &frames, levels);
    Description { pixels: pixels.to_kind(precision), context: context.to_kind(precision), frames }
}

fn scaled(values: &Tensor, levels: i64) -> Tensor {
    values * (2.0 / (levels - 1) as f64) - 1.0
}

/// The context and the frames, from f32 `[.., colours, NEIGHBOURS]` that are negative outside the image.
pub fn context(neighbours: &Tensor, levels: i64) -> (Tensor, Tensor) {
    let exists = neighbours.ge(0).to_kind(Kind::Float);
    let sum = |all: &Tensor| all.sum_dim_intlist(-1, true, None);
    let nearest = |all: &Tensor| Tensor::stack(&[ABOVE, LEFT].map(|place| all.select(-1, place as i64)), -1);
    let has_nearest = nearest(&exists);
    let guess = sum(&(nearest(neighbours) * &has_nearest)) / sum(&has_nearest).clamp_min(1.0);
    let guess = guess.masked_fill(&sum(&has_nearest).eq(0), (levels - 1) as f64 / 2.0);
    let differences = (neighbours - &guess) * &exists;
    let size = sum(&differences.abs()) / sum(&exists).clamp_min(1.0);
    let contrast = size.mean_dim(-2, true, None) + 1.0;
    let parts = [differences / &contrast, size.log1p() - 2.0, scaled(&guess, levels), 1.0 - has_nearest];
    (Tensor::cat(&parts, -1).flatten(-2, -1), Tensor::cat(&[guess, contrast], -2).squeeze_dim(-1))
}

/// Of pixels whose f32 `values` `[.., colours]` are known.
pub fn features(values: &Tensor, frames: &Tensor, levels: i64) -> Tensor {
    let residuals = values - frames.slice(-1, 0, -1, 1);
    // The first colour's is relative to the contrast, and each other's to the colour before.
    let first = residuals.narrow(-1, 0, 1) / frames.slice(-1, -1, None, 1);
    let relative = Tensor::cat(&[first, residuals.slice(-1, 1, None, 1) - residuals.slice(-1, 0, -1, 1)], -1);
    let [own, relative] = [residuals, relative].map(|signed| signed.abs().log1p() * signed.sign());
    Tensor::stack(&[scaled(values, levels), &own * 0.5, own.abs() * 0.5 - 0.7, relative], -1).flatten(-2, -1)
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::backend::simd::instruction_sets;
    use crate::random::{self, Purpose};

    #[test]
    fn every_instruction_set_gives_the_same_bits_and_matches_the_reference() {
        for case in 0..40 {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let shape = [3, 7, 9, MOST_COLOURS as i64].map(|most| rng.random_range(1..=most));
            let levels = [2, 17, 256, 65_536][case as usize % 4];
            let images = random::integers(rng, shape.iter().product(), levels).view(shape);
            let joined = |all: Description| Tensor::cat(&[all.pixels, all.context, all.frames], 3);
            let describe = || Describe { images: &images, levels, precision: Kind::Float };
            let native: Vec<Tensor> = instruction_sets()
                .into_iter()
                .map(|arch| joined(InstructionSet::Float(arch).run(describe())))
                .collect();
            assert!(native.iter().all(|found| *found == native[0]), "case {case}");
            assert!(
                native[0].allclose(&joined(reference(&images, levels, Kind::Float)), 1e-5, 1e-5, false),
                "case {case}"
            );
        }
    }
}
