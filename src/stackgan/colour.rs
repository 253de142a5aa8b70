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
    let (mean_before, covariance_before) = moments(&smaller.detach());
    let (mean_after, covariance_after) = moments(larger);
    (mean_after - mean_before).square().mean(None) + (covariance_after - covariance_before).square().mean(None) * 5.0
}

/// Pulls the mean colour of each of `cells` x `cells` parts of an image to that of its caption's real image.
pub fn mean_gap(real: &Tensor, fake: &Tensor, cells: i64) -> Tensor {
    const WEIGHT: f64 = 150.0;
    let means = |images: &Tensor| {
        let (count, height, width, _) = images.size4().expect("a batch of images");
        let whole_cells = images.narrow(1, 0, height / cells * cells).narrow(2, 0, width / cells * cells);
        // Rows first: a sum with only three values in its inner loop is slow on the CPU.
        let bands = whole_cells.reshape([count, cells, height / cells, -1]).mean_dim(2, false, None);
        bands.view([count, cells, cells, -1, 3]).mean_dim(3, false, Kind::Float)
    };
    (means(fake) - means(real)).square().mean(None) * WEIGHT
}

/// Applies `mean_gap` as far as the discriminator wins outright. On simple pictures it does, and then rejects every
/// blend on the way to a missing colour or shape, so its own gradient never leads there. On many photographs it seldom does, and
/// their variety is left alone.
#[derive(Clone, Copy)]
pub struct Guidance {
    /// Also pulls through the first steps, in which a small set loses its colours to a discriminator on pixels.
    pub starts_on: bool,
    /// Along each side. Frozen features are local, so a discriminator on them needs help with the layout too.
    pub cells: i64,
}

impl Guidance {
    const FIRST_STEPS: f64 = 1500.0;

    /// For a discriminator that has no handicap to go by.
    pub fn strength(self, discriminator_loss: &Tensor, step: &Tensor) -> Tensor {
        let initial = if self.starts_on { 1.0 } else { 0.0 };
        let early = (step / -Self::FIRST_STEPS + 1.0).relu() * initial;
        (1f64 - discriminator_loss.detach()).maximum(&early)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guidance_sees_only_mean_colour_and_acts_only_early_or_while_the_discriminator_wins() {
        let real = Tensor::arange(24, tch::kind::FLOAT_CPU).view([2, 2, 2, 3]);
        assert_eq!(mean_gap(&real, &real.flip([1, 2]), 1).double_value(&[]), 0.0);
        assert!(mean_gap(&real, &real.flip([1, 2]), 2).double_value(&[]) > 0.0);
        assert_eq!(mean_gap(&real, &(&real + 2), 1).double_value(&[]), 600.0);
        let strength =
            |guidance: Guidance, own: f32, step: f32| guidance.strength(&own.into(), &step.into()).double_value(&[]);
        let off = Guidance { starts_on: false, cells: 1 };
        assert_eq!([strength(off, 0.5, 0.0), strength(off, 1.5, 0.0)], [0.5, 0.0]);
        let on = Guidance { starts_on: true, cells: 1 };
        assert_eq!([strength(on, 1.5, 0.0), strength(on, 1.5, 9999.0)], [1.0, 0.0]);
    }
}
