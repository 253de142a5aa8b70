//! A depthwise convolution of one f32 image, and its transpose. Taps outside the image are skipped.

use crate::backend::simd::SimdBackend;

/// Output pixels of a row that stay in registers together.
const TILE: usize = 4;

/// Every pixel holds `channels` values: a whole number of vectors.
#[derive(Clone, Copy)]
pub struct Depthwise<'a> {
    /// `[kernel, kernel, channels]`, flipped for the transpose.
    pub weight: &'a [f32],
    pub bias: &'a [f32],
    /// 3 or 5.
    pub kernel: usize,
    pub scaling: Scaling,
    /// The height and width of the input.
    pub size: [usize; 2],
}

#[derive(Clone, Copy)]
pub enum Scaling {
    Same,
    /// Stride 2.
    Halve,
    /// The transpose of stride 2.
    Double,
}

impl Scaling {
    pub fn of(self, size: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Same => size,
            Self::Halve => size.map(|side| side / 2),
            Self::Double => size.map(|side| side * 2),
        }
    }

    pub fn transposed(self) -> Self {
        match self {
            Self::Same => Self::Same,
            Self::Halve => Self::Double,
            Self::Double => Self::Halve,
        }
    }
}

impl Depthwise<'_> {
    /// Writes row `y` of the output.
    pub fn row<M: SimdBackend>(self, simd: M, image: &[f32], y: usize, output: &mut [f32]) {
        match (self.kernel, self.scaling) {
            (3, Scaling::Same) => self.run::<M, 3, 1, 1>(simd, image, y, output),
            (3, Scaling::Halve) => self.run::<M, 3, 2, 1>(simd, image, y, output),
            (3, Scaling::Double) => self.run::<M, 3, 1, 2>(simd, image, y, output),
            (5, Scaling::Same) => self.run::<M, 5, 1, 1>(simd, image, y, output),
            (5, Scaling::Halve) => self.run::<M, 5, 2, 1>(simd, image, y, output),
            (5, Scaling::Double) => self.run::<M, 5, 1, 2>(simd, image, y, output),
            _ => unreachable!("a depthwise kernel is 3x3 or 5x5"),
        }
    }

    /// Output `x` reads input `(x * DOWN + tap - padding) / UP` through each tap for which that is whole.
    #[allow(clippy::needless_range_loop)]
    fn run<M: SimdBackend, const KERNEL: usize, const DOWN: usize, const UP: usize>(
        self,
        simd: M,
        image: &[f32],
        y: usize,
        output: &mut [f32],
    ) {
        let channels = self.bias.len();
        let [height, width] = self.size;
        let output_width = self.scaling.of(self.size)[1];
        assert!(channels.is_multiple_of(M::LANES) && self.weight.len() == KERNEL * KERNEL * channels);
        assert!(image.len() >= height * width * channels && output.len() >= output_width * channels);
        // SAFETY: every pixel read is tested against the input's size, and the lengths were checked above.
        simd.vectorize(
            #[inline(always)]
            move || unsafe {
                for first in (0..output_width).step_by(TILE) {
                    for channel in simd.starts(channels) {
                        let mut sums = [simd.load_f32(self.bias.get_unchecked(channel..channel + M::LANES)); TILE];
                        for tap_y in 0..KERNEL {
                            let place = (y * DOWN + tap_y).wrapping_sub(KERNEL / 2);
                            if !place.is_multiple_of(UP) || place / UP >= height {
                                continue;
                            }
                            let row = place / UP * width * channels + channel;
                            let mut weights = [simd.splat(0.0); KERNEL];
                            for tap_x in 0..KERNEL {
                                let at = (tap_y * KERNEL + tap_x) * channels + channel;
                                weights[tap_x] = simd.load_f32(self.weight.get_unchecked(at..at + M::LANES));
                            }
                            // Each input under the tile is loaded once. `first` is even, so parities are constants.
                            for offset in 0..(TILE - 1) * DOWN + KERNEL {
                                let x = (first * DOWN + offset).wrapping_sub(KERNEL / 2) / UP;
                                if !(offset + KERNEL / 2).is_multiple_of(UP) || x >= width {
                                    continue;
                                }
                                let at = row + x * channels;
                                let value = simd.load_f32(image.get_unchecked(at..at + M::LANES));
                                for pixel in 0..TILE {
                                    let tap_x = offset.wrapping_sub(pixel * DOWN);
                                    if tap_x < KERNEL {
                                        sums[pixel] = value.mul_add(weights[tap_x], sums[pixel]);
                                    }
                                }
                            }
                        }
                        for pixel in 0..TILE {
                            if first + pixel < output_width {
                                let at = (first + pixel) * channels + channel;
                                simd.store_f32(output.get_unchecked_mut(at..at + M::LANES), sums[pixel]);
                            }
                        }
                    }
                }
            },
        );
    }
}
