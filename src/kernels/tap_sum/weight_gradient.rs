//! One thread's sum of a convolution's weight gradient. The product runs over pixels, so here a word holds one
//! channel of a pixel and of the pixel below it.

use std::ops::Range;

use super::convolution::Shape;
use crate::backend::pool::Scratch;
use crate::backend::simd::SimdBackend;
use crate::kernels::matmul::{Gather, Pair, Panels, Sums, interleave, multiply};
use crate::kernels::{Reach, Tap};

pub struct WeightGradient {
    shape: Shape,
    reach: Reach,
    /// Whether some tap reads words that start on even rows, and on odd ones.
    parities: Vec<bool>,
    /// The strip inside its padding, with one row of words from each of its rows on.
    words: Scratch,
    row_words: usize,
    /// Where each tap's rows and columns start in `words`.
    corners: Vec<(usize, usize)>,
    /// By the rows in a band, once one of that many is met.
    gathers: Vec<Option<Gather>>,
    /// `[taps * channels, outputs padded to whole vectors]`
    pub sums: Scratch,
}

/// Rows of the image in one product: as many as keep a panel of the output's gradient in the first-level cache.
pub fn band_rows<M: SimdBackend>(width: usize) -> usize {
    (112 / width).max(1) * M::PER_WORD
}

/// The rows of a band, which are `length` long, in the pairs that share words.
pub fn row_pairs<M: SimdBackend>(band: &[M::Element], length: usize) -> Vec<Pair<'_, M::Element>> {
    band.chunks(M::PER_WORD * length).map(|rows| rows.split_at(length)).collect()
}

impl WeightGradient {
    pub fn new<M: SimdBackend>(shape: Shape, taps: &[Tap], outputs: usize) -> Self {
        let Shape { height, width, channels } = shape;
        let reach = Reach::of(taps);
        let row_words = (reach.left + width + reach.right) * channels;
        let corner = |tap: &Tap| ((reach.top as i64 + tap.dy) as usize, (reach.left as i64 + tap.dx) as usize);
        let is_read = |parity| taps.iter().any(|tap| corner(tap).0 % M::PER_WORD == parity);
        Self {
            shape,
            reach,
            parities: (0..M::PER_WORD).map(is_read).collect(),
            words: Scratch::zeros((reach.top + height + reach.bottom) * row_words),
            row_words,
            corners: taps.iter().map(corner).collect(),
            gathers: (0..=band_rows::<M>(width)).map(|_| None).collect(),
            sums: Scratch::zeros(taps.len() * channels * outputs.next_multiple_of(M::LANES)),
        }
    }

    /// Takes the strip of `image` that starts at row `top`.
    pub fn set_strip<M: SimdBackend>(&mut self, simd: M, image: &[M::Element], top: usize) {
        let Shape { width, channels, .. } = self.shape;
        let reach = self.reach;
        let length = width * channels;
        let row = |y: usize| (top + y).checked_sub(reach.top).and_then(|y| image.get(y * length..(y + 1) * length));
        simd.vectorize(
            #[inline(always)]
            || {
                for (y, words) in self.words.chunks_exact_mut(self.row_words).enumerate() {
                    if self.parities[y % M::PER_WORD] {
                        let target = &mut words[reach.left * channels..][..width * channels];
                        interleave(simd, row(y).unwrap_or(&[]), row(y + 1).unwrap_or(&[]), target);
                    }
                }
            },
        );
    }

    /// Adds the share of a band of the strip's rows, given the gradient of its output.
    pub fn add_band<M: SimdBackend>(
        &mut self,
        simd: M,
        band: Range<usize>,
        grad_output: &Panels,
        ahead: &[M::Element],
    ) {
        let Shape { width, channels, .. } = self.shape;
        let gather = self.gathers[band.len()].get_or_insert_with(|| {
            let mut gather = Gather::new(self.corners.len() * channels, channels);
            for y in (0..band.len()).step_by(M::PER_WORD) {
                let starts = self.corners.iter().map(|(top, left)| (top + y) * self.row_words + left * channels);
                gather.push(width, starts.flat_map(|start| start..start + channels));
            }
            gather
        });
        let rows = 0..self.sums.len() / grad_output.stride;
        let words = &self.words[band.start * self.row_words..];
        let sums = Sums::added_to(&mut self.sums, grad_output.stride).fetching(ahead);
        multiply(simd, words, gather, rows, grad_output, sums);
    }
}
