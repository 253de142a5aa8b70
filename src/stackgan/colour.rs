//! The generator's losses on the colour statistics of `[N, H, W, 3]` images.

use tch::{Kind, Tensor};

/// `[N, pixels, 3]` f32, and its mean over the pixels.
fn with_mean(images: &Tensor) -> (Tensor, Tensor) {
    let pixels = images.flatten(1, 2).to_kind(Kind::Float);
    let mean = pixels.mean_dim(1, true, None);
    (pixels, mean)
}

/// StackGAN++'s penalty for a change in an image's colour mean and covariance from one size to the next.
pub fn change(smaller: &Tensor, larger: &Tensor) -> Tensor {
    let moments = |images: &Tensor| {
        let (pixels, mean) = with_mean(images);
        let centred = pixels - &mean;
        (mean, centred.transpose(1, 2).bmm(&centred) / centred.size()[1])
    };
    let (before, after) = (moments(&smaller.detach()), moments(larger));
    (after.0 - before.0).square().mean(None) + (after.1 - before.1).square().mean(None) * 5.0
}

/// Pulls each image's mean colour to that of its caption's real image, but only while the discriminator's loss is
/// under 1. On simple pictures a discriminator wins outright and rejects every blend on the way to a missing colour,
/// so its own gradient never leads there. On photographs it seldom does, and their variety is left alone.
pub fn guidance(real: &Tensor, fake: &Tensor, discriminator_loss: &Tensor) -> Tensor {
    // Rows first: a sum with only three values in its inner loop is slow on the CPU.
    let mean = |images: &Tensor| with_mean(&images.mean_dim(1, true, None)).1;
    (mean(fake) - mean(real)).square().mean(None) * (1f64 - discriminator_loss.detach()).relu()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guidance_sees_only_mean_colour_and_only_while_the_discriminator_wins() {
        let real = Tensor::arange(24, tch::kind::FLOAT_CPU).view([2, 2, 2, 3]);
        let loss = |fake: &Tensor, own: f32| guidance(&real, fake, &Tensor::from(own)).double_value(&[]);
        assert_eq!([loss(&real.flip([1, 2]), 0.5), loss(&(&real + 2), 0.5), loss(&(&real + 2), 1.5)], [0.0, 2.0, 0.0]);
    }
}
