//! A direct convolution over live taps only, one strip of a channels-last image at a time.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::backend::pool::Scratch;
use crate::backend::simd::SimdBackend;
use crate::kernels::matmul::{Gather, Panels, Sums, multiply, spread};
use crate::kernels::{Reach, Tap};

#[derive(Clone, Copy)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

/// How each tap's block of the weight is read.
enum Orientation {
    AsStored,
    Transposed,
}

/// Weights and addresses, shared by all threads.
pub struct Convolution {
    shape: Shape,
    pub reach: Reach,
    /// Words in a pixel of the padded image.
    pixel_words: usize,
    gather: Gather,
    weights: Panels,
}

impl Convolution {
    /// `weight` is `[taps, shape.channels, outputs]`.
    pub fn new<M: SimdBackend>(simd: M, shape: Shape, taps: &[Tap], weight: &[M::Element]) -> Self {
        let blocks = weight.chunks(weight.len() / taps.len()).collect();
        Self::of_blocks(simd, shape, taps, blocks, Orientation::AsStored)
    }

    /// Turns the gradient of a convolution's outputs, which have `shape`, into that of its inputs.
    pub fn adjoint<M: SimdBackend>(simd: M, shape: Shape, taps: &[Tap], weight: &[M::Element]) -> Self {
        let mirrored: Vec<Tap> = taps.iter().rev().map(|tap| Tap { dy: -tap.dy, dx: -tap.dx }).collect();
        let blocks = weight.rchunks(weight.len() / taps.len()).collect();
        Self::of_blocks(simd, shape, &mirrored, blocks, Orientation::Transposed)
    }

    fn of_blocks<M: SimdBackend>(
        simd: M,
        shape: Shape,
        taps: &[Tap],
        blocks: Vec<&[M::Element]>,
        orientation: Orientation,
    ) -> Self {
        let reach = Reach::of(taps);
        let pixel_words = shape.channels.div_ceil(M::PER_WORD);
        let columns = reach.left + shape.width + reach.right;
        let mut gather = Gather::new(shape.height * shape.width, 1);
        for run in taps.chunk_by(|a, b| a.dy == b.dy && a.dx + 1 == b.dx) {
            let (top, left) = ((reach.top as i64 + run[0].dy) as usize, (reach.left as i64 + run[0].dx) as usize);
            let row = |y| (0..shape.width).map(move |x| ((top + y) * columns + left + x) * pixel_words);
            gather.push(run.len() * pixel_words, (0..shape.height).flat_map(row));
        }
        let outputs = blocks[0].len() / shape.channels;
        let weights = match orientation {
            Orientation::AsStored => Panels::of(simd, blocks, outputs),
            Orientation::Transposed => Panels::of_transposed::<M>(&blocks, outputs),
        };
        Self { shape, reach, pixel_words, gather, weights }
    }

    /// The rows of a strip from `top` on, as words with their neighbours or else zero padding. `source` holds the
    /// image's rows from `first` on, or at least those in reach. `scratch` starts empty and serves this convolution alone.
    pub fn padded<'a, M: SimdBackend>(
        &self,
        source: &'a [M::Element],
        first: usize,
        top: usize,
        scratch: &'a mut Scratch,
    ) -> &'a [f32] {
        let Shape { height, width, channels } = self.shape;
        let reach = self.reach;
        let pixel = self.pixel_words * M::PER_WORD;
        let columns = reach.left + width + reach.right;
        let row = width * channels;
        if let Some(strip) = source.get((top - first) * row..(top - first + height) * row)
            && let Ok(words) = bytemuck::try_cast_slice(strip)
            && reach == Reach::default()
            && pixel == channels
        {
            return words;
        }
        let rows = reach.top + height + reach.bottom;
        scratch.reserve(rows * columns * self.pixel_words);
        for (y, target) in (top..).zip(cast_slice_mut::<f32, M::Element>(scratch).chunks_mut(columns * pixel)) {
            match y.checked_sub(reach.top + first).and_then(|y| source.get(y * row..(y + 1) * row)) {
                Some(source) => spread(source, channels, &mut target[reach.left * pixel..], pixel),
                None => target.fill(bytemuck::Zeroable::zeroed()),
            }
        }
        scratch
    }

    /// The outputs at `pixels`.
    pub fn multiply<M: SimdBackend>(&self, simd: M, padded: &[f32], pixels: Range<usize>, sums: Sums) {
        multiply(simd, padded, &self.gather, pixels, &self.weights, sums);
    }
}
