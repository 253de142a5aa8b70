//! A direct convolution over live taps only, and its weight gradient, one channels-last image at a time.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::backend::pool::Scratch;
use crate::backend::simd::Machine;
use crate::kernels::matmul::{Gather, Panels, Sums, interleave, multiply, spread};
use crate::kernels::{Reach, Tap};

#[derive(Clone, Copy)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

/// Weights and addresses, shared by all threads.
pub struct Convolution {
    shape: Shape,
    reach: Reach,
    /// Words in a pixel of the bordered image.
    pixel_words: usize,
    gather: Gather,
    weights: Panels,
}

impl Convolution {
    /// `weight` is `[taps, shape.channels, outputs]`.
    pub fn new<M: Machine>(machine: M, shape: Shape, taps: &[Tap], weight: &[M::Element]) -> Self {
        Self::of_blocks(machine, shape, taps, weight.chunks(weight.len() / taps.len()).collect(), false)
    }

    /// Turns the gradient of a convolution's outputs, which have `shape`, into that of its inputs.
    pub fn adjoint<M: Machine>(machine: M, shape: Shape, taps: &[Tap], weight: &[M::Element]) -> Self {
        let mirrored: Vec<Tap> = taps.iter().rev().map(|tap| Tap { dy: -tap.dy, dx: -tap.dx }).collect();
        Self::of_blocks(machine, shape, &mirrored, weight.rchunks(weight.len() / taps.len()).collect(), true)
    }

    fn of_blocks<M: Machine>(
        machine: M,
        shape: Shape,
        taps: &[Tap],
        blocks: Vec<&[M::Element]>,
        is_transposed: bool,
    ) -> Self {
        let (reach, pixel_words) = (Reach::of(taps), shape.channels.div_ceil(M::PER_WORD));
        let columns = reach.left + shape.width + reach.right;
        let mut gather = Gather::new(shape.height * shape.width, 1);
        for run in taps.chunk_by(|a, b| a.dy == b.dy && a.dx + 1 == b.dx) {
            let (top, left) = ((reach.top as i64 + run[0].dy) as usize, (reach.left as i64 + run[0].dx) as usize);
            let row = |y| (0..shape.width).map(move |x| ((top + y) * columns + left + x) * pixel_words);
            gather.push(run.len() * pixel_words, (0..shape.height).flat_map(row));
        }
        let outputs = blocks[0].len() / shape.channels;
        let weights = if is_transposed {
            Panels::of_transposed::<M>(&blocks, outputs)
        } else {
            Panels::of(machine, blocks, outputs)
        };
        Self { shape, reach, pixel_words, gather, weights }
    }

    /// `image` as words inside a border of zeros. `scratch` starts empty and serves this convolution alone.
    pub fn bordered<'a, M: Machine>(&self, image: &'a [M::Element], scratch: &'a mut Scratch) -> &'a [f32] {
        let (Shape { height, width, channels }, reach) = (self.shape, self.reach);
        let (pixel, columns) = (self.pixel_words * M::PER_WORD, reach.left + width + reach.right);
        if let Ok(words) = bytemuck::try_cast_slice(image)
            && reach == Reach::default()
            && pixel == channels
        {
            return words;
        }
        scratch.reserve((reach.top + height + reach.bottom) * columns * self.pixel_words);
        let rows = cast_slice_mut::<f32, M::Element>(scratch).chunks_mut(columns * pixel).skip(reach.top);
        for (source, target) in image.chunks(width * channels).zip(rows) {
            spread(source, channels, &mut target[reach.left * pixel..], pixel);
        }
        scratch
    }

    /// The outputs at `pixels`.
    pub fn multiply<M: Machine>(&self, machine: M, bordered: &[f32], pixels: Range<usize>, sums: Sums) {
        multiply(machine, bordered, &self.gather, pixels, &self.weights, sums);
    }
}

/// One thread's sum of a convolution's weight gradient. The product runs over pixels, so here a word holds one
/// channel of neighbouring pixels. Words that start on odd and even columns lie in separate planes.
pub struct WeightGradient {
    shape: Shape,
    reach: Reach,
    /// Pixels in a row of one plane.
    columns: usize,
    /// Whether some tap reads each plane.
    planes: Vec<bool>,
    words: Scratch,
    /// For a full band of rows, and for the last one.
    gathers: [Gather; 2],
    /// `[taps * channels, outputs padded to whole vectors]`
    pub sums: Scratch,
}

/// Rows of the image in one product: as many as keep a panel of the upstream gradient in the first-level cache.
pub fn band_rows<M: Machine>(width: usize) -> usize {
    (112 / width.div_ceil(M::PER_WORD)).max(1)
}

impl WeightGradient {
    pub fn new<M: Machine>(shape: Shape, taps: &[Tap], outputs: usize) -> Self {
        let (Shape { height, width, channels }, reach) = (shape, Reach::of(taps));
        let columns = (reach.left + width + reach.right).div_ceil(M::PER_WORD) + 1;
        let corner = |tap: &Tap| ((reach.top as i64 + tap.dy) as usize, (reach.left as i64 + tap.dx) as usize);
        let band = band_rows::<M>(width).min(height);
        let gathers = [band, height % band].map(|rows| {
            let mut gather = Gather::new(taps.len() * channels, channels);
            for y in 0..rows {
                let starts =
                    taps.iter().map(corner).map(|(top, left)| Self::at::<M>(top + y, left, columns) * channels);
                gather.push(width.div_ceil(M::PER_WORD), starts.flat_map(|start| start..start + channels));
            }
            gather
        });
        Self {
            shape,
            reach,
            columns,
            planes: (0..M::PER_WORD).map(|plane| taps.iter().any(|tap| corner(tap).1 % M::PER_WORD == plane)).collect(),
            words: Scratch::zeros((reach.top + height + reach.bottom) * M::PER_WORD * columns * channels),
            gathers,
            sums: Scratch::zeros(taps.len() * channels * outputs.next_multiple_of(M::LANES)),
        }
    }

    /// The place of the words that start at a pixel of the bordered image.
    #[inline(always)]
    fn at<M: Machine>(y: usize, x: usize, columns: usize) -> usize {
        (y * M::PER_WORD + x % M::PER_WORD) * columns + x / M::PER_WORD
    }

    pub fn set_image<M: Machine>(&mut self, machine: M, image: &[M::Element]) {
        let Self { shape: Shape { width, channels, .. }, reach, columns, .. } = *self;
        let (words, planes) = (&mut self.words[..], &self.planes[..]);
        machine.vectorize(
            #[inline(always)]
            || {
                for (y, row) in image.chunks(width * channels).enumerate() {
                    for x in (reach.left + 1).saturating_sub(M::PER_WORD)..reach.left + width {
                        if !planes[x % M::PER_WORD] {
                            continue;
                        }
                        let pixel = |x: usize| {
                            x.checked_sub(reach.left).and_then(|x| row.get(x * channels..(x + 1) * channels))
                        };
                        let (first, second) = (pixel(x).unwrap_or(&[]), pixel(x + 1).unwrap_or(&[]));
                        let target = &mut words[Self::at::<M>(reach.top + y, x, columns) * channels..][..channels];
                        interleave(machine, first, second, target);
                    }
                }
            },
        );
    }

    /// Adds the share of the band of `band_rows` rows that starts at row `top`, given its upstream gradient.
    pub fn add_band<M: Machine>(&mut self, machine: M, top: usize, upstream: &Panels) {
        let Shape { height, width, channels } = self.shape;
        let is_short = top + band_rows::<M>(width).min(height) > height;
        let words = &self.words[Self::at::<M>(top, 0, self.columns) * channels..];
        let rows = 0..self.sums.len() / upstream.stride;
        multiply(
            machine,
            words,
            &self.gathers[usize::from(is_short)],
            rows,
            upstream,
            Sums::added_to(&mut self.sums, upstream.stride),
        );
    }
}
