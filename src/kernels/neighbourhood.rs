//! What a residual PixelCNN is told of each pixel's nearest earlier neighbours, natively. `nn::neighbourhood` is the
//! readable account. Every instruction set gives the same bits.

use tch::{Kind, Tensor};

use super::{Tap, sizes};
use crate::backend::memory::{values, values_mut};
use crate::backend::simd::{Kernel, SimdBackend};
use crate::backend::{pool, threads};

const fn tap(dy: i64, dx: i64) -> Tap {
    Tap { dy, dx }
}

#[rustfmt::skip]
pub const NEIGHBOURS: [Tap; 12] = [
    tap(-2, -2), tap(-2, -1), tap(-2, 0), tap(-2, 1), tap(-2, 2),
    tap(-1, -2), tap(-1, -1), tap(-1, 0), tap(-1, 1), tap(-1, 2),
    tap(0, -2), tap(0, -1),
];
/// Places in `NEIGHBOURS`.
pub const ABOVE: usize = 7;
pub const LEFT: usize = 11;
/// For each colour: the neighbours, their mean size, the guess, and flags for the first row and the first column.
pub const CONTEXT_FEATURES: usize = 16;
pub const VALUE_FEATURES: usize = 4;
pub const MOST_COLOURS: usize = 8;

#[derive(Clone, Copy)]
pub struct Neighbourhood {
    pub colours: usize,
    pub levels: usize,
    /// Of the image.
    pub width: usize,
}

/// A batch's inputs to the network, `[N, H, W, ..]`.
pub struct Description {
    /// `colours * VALUE_FEATURES`, of the pixel itself.
    pub pixels: Tensor,
    /// `colours * CONTEXT_FEATURES`, of earlier pixels alone.
    pub context: Tensor,
    /// `colours + 1` in f32: each colour's guess, and then the local contrast.
    pub frames: Tensor,
}

impl Neighbourhood {
    #[inline(always)]
    fn scaled(self, level: f32) -> f32 {
        level * (2.0 / (self.levels - 1) as f32) - 1.0
    }

    /// `read` gives an earlier value of the image, by its index.
    #[inline(always)]
    pub fn context<M: SimdBackend>(
        self,
        simd: M,
        read: impl Fn(usize) -> f32,
        (y, x): (usize, usize),
        context: &mut [f32],
        frame: &mut [f32],
    ) {
        let Self { colours, levels, width } = self;
        let is_inside = y >= 2 && x >= 2 && x + 2 < width;
        let exists =
            |tap: Tap| is_inside || (y as i64 + tap.dy >= 0 && (0..width as i64).contains(&(x as i64 + tap.dx)));
        let own = (y * width + x) * colours;
        let index = |tap: Tap| own.wrapping_add_signed((tap.dy * width as i64 + tap.dx) as isize * colours as isize);
        let count =
            if is_inside { NEIGHBOURS.len() } else { NEIGHBOURS.into_iter().filter(|&tap| exists(tap)).count() };
        let share = 1.0 / count.max(1) as f32;
        let mut logs = [1.0; MOST_COLOURS];
        let mut total = 0.0;
        for (colour, block) in context.chunks_exact_mut(CONTEXT_FEATURES).enumerate() {
            let neighbour = |place: usize| read(index(NEIGHBOURS[place]) + colour);
            let guess = match (y, x) {
                (0, 0) => (levels - 1) as f32 / 2.0,
                (0, _) => neighbour(LEFT),
                (_, 0) => neighbour(ABOVE),
                _ => (neighbour(LEFT) + neighbour(ABOVE)) / 2.0,
            };
            // Halves of integers, so their sum is exact.
            let mut sizes = [0.0; 4];
            for (place, tap) in NEIGHBOURS.into_iter().enumerate() {
                block[place] = if exists(tap) { neighbour(place) - guess } else { 0.0 };
                sizes[place % 4] += block[place].abs();
            }
            let size = (sizes[0] + sizes[1]) + (sizes[2] + sizes[3]);
            frame[colour] = guess;
            logs[colour] = size * share + 1.0;
            total += size;
        }
        let contrast = total * share / colours as f32 + 1.0;
        frame[colours] = contrast;
        take_logs(simd, &mut logs);
        let inverse_contrast = 1.0 / contrast;
        for (colour, block) in context.chunks_exact_mut(CONTEXT_FEATURES).enumerate() {
            let (differences, rest) = block.split_at_mut(NEIGHBOURS.len());
            differences.iter_mut().for_each(|difference| *difference *= inverse_contrast);
            let flags = [y, x].map(|place| f32::from(place == 0));
            rest.copy_from_slice(&[logs[colour] - 2.0, self.scaled(frame[colour]), flags[0], flags[1]]);
        }
    }

    /// Of a pixel whose `values` are known.
    #[inline(always)]
    pub fn features<M: SimdBackend>(self, simd: M, values: &[f32], frame: &[f32], features: &mut [f32]) {
        let colours = self.colours;
        // For each colour, its residual, and how that differs from the colour's before.
        let mut signed = [0.0; 2 * MOST_COLOURS];
        for colour in 0..colours {
            let residual = values[colour] - frame[colour];
            signed[2 * colour] = residual;
            signed[2 * colour + 1] =
                if colour == 0 { residual / frame[colours] } else { residual - signed[2 * colour - 2] };
        }
        let mut logs = signed.map(|value| value.abs() + 1.0);
        take_logs(simd, &mut logs);
        for (colour, block) in features.chunks_exact_mut(VALUE_FEATURES).enumerate() {
            let [own, relative] = [2 * colour, 2 * colour + 1].map(|at| logs[at].copysign(signed[at]));
            block.copy_from_slice(&[self.scaled(values[colour]), own * 0.5, own.abs() * 0.5 - 0.7, relative]);
        }
    }
}

#[inline(always)]
fn take_logs<M: SimdBackend>(simd: M, values: &mut [f32]) {
    for at in simd.starts(values.len()) {
        let logs = simd.load_f32(&values[at..]).ln();
        simd.store_f32(&mut values[at..], logs);
    }
}

/// Of contiguous int64 images.
pub struct Describe<'a> {
    pub images: &'a Tensor,
    pub levels: i64,
    pub precision: Kind,
}

impl Kernel for Describe<'_> {
    type Output = Description;

    fn run<M: SimdBackend>(self, simd: M) -> Description {
        let [_, height, width, colours] = sizes(self.images);
        let neighbourhood = Neighbourhood { colours, levels: self.levels as usize, width };
        let empty =
            |features: usize, kind| pool::tensor(&[&self.images.size()[..3], &[features as i64]].concat(), kind);
        let mut pixels = empty(colours * VALUE_FEATURES, self.precision);
        let mut context = empty(colours * CONTEXT_FEATURES, self.precision);
        let mut frames = empty(colours + 1, Kind::Float);
        let images = values::<i64>(self.images);
        let rows = (values_mut::<M::Element>(&mut pixels).chunks_mut(width * colours * VALUE_FEATURES))
            .zip(values_mut::<M::Element>(&mut context).chunks_mut(width * colours * CONTEXT_FEATURES))
            .zip(values_mut::<f32>(&mut frames).chunks_mut(width * (colours + 1)));
        let scratch = || [VALUE_FEATURES, CONTEXT_FEATURES].map(|features| vec![0.0; width * colours * features]);
        threads::fold(rows, scratch, |[own_pixels, own_context], row, ((pixels, context), frames)| {
            let image = &images[row / height * height * width * colours..];
            let y = row % height;
            simd.vectorize(
                #[inline(always)]
                || {
                    let places = (own_pixels.chunks_exact_mut(colours * VALUE_FEATURES))
                        .zip(own_context.chunks_exact_mut(colours * CONTEXT_FEATURES))
                        .zip(frames.chunks_exact_mut(colours + 1));
                    for (x, ((features, context), frame)) in places.enumerate() {
                        neighbourhood.context(simd, |index| image[index] as f32, (y, x), context, frame);
                        let mut own = [0.0; MOST_COLOURS];
                        let levels = &image[(y * width + x) * colours..][..colours];
                        own.iter_mut().zip(levels).for_each(|(value, &level)| *value = level as f32);
                        neighbourhood.features(simd, &own, frame, features);
                    }
                    for (target, source) in [(pixels, &*own_pixels), (context, &*own_context)] {
                        for at in simd.starts(source.len()) {
                            simd.store(&mut target[at..], simd.load_f32(&source[at..]));
                        }
                    }
                },
            );
        });
        Description { pixels, context, frames }
    }
}
