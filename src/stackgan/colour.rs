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

/// Pulls each image's mean colour to that of its caption's real image, as far as the discriminator's loss is under 1.
/// On simple pictures a discriminator wins outright and rejects every blend on the way to a missing colour, so its own
/// gradient never leads there. On many photographs it seldom does, and their variety is left alone.
#[derive(Clone, Copy)]
pub struct Guidance {
    /// Also pulls through the first steps, in which a small set loses its colours.
    pub starts_on: bool,
}

impl Guidance {
    const WEIGHT: f64 = 150.0;
    const FIRST_STEPS: f64 = 1500.0;

    pub fn loss(self, real: &Tensor, fake: &Tensor, discriminator_loss: &Tensor, step: &Tensor) -> Tensor {
        // Rows first: a sum with only three values in its inner loop is slow on the CPU.
        let mean = |images: &Tensor| with_mean(&images.mean_dim(1, true, None)).1;
        let early = (step / -Self::FIRST_STEPS + 1.0).relu() * f64::from(self.starts_on);
        let strength = (1f64 - discriminator_loss.detach()).maximum(&early);
        (mean(fake) - mean(real)).square().mean(None) * strength * Self::WEIGHT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guidance_sees_only_mean_colour_and_acts_only_early_or_while_the_discriminator_wins() {
        let real = Tensor::arange(24, tch::kind::FLOAT_CPU).view([2, 2, 2, 3]);
        let loss = |fake: Tensor, starts_on, own: f32, step: f32| {
            Guidance { starts_on }.loss(&real, &fake, &own.into(), &step.into()).double_value(&[]) / Guidance::WEIGHT
        };
        assert_eq!(loss(real.flip([1, 2]), true, 0.5, 0.0), 0.0);
        assert_eq!([loss(&real + 2, false, 0.5, 0.0), loss(&real + 2, false, 1.5, 0.0)], [2.0, 0.0]);
        assert_eq!([loss(&real + 2, true, 1.5, 0.0), loss(&real + 2, true, 1.5, 9999.0)], [4.0, 0.0]);
    }
}
