//! The units of work that threads share: whole images or, where those are few or large, strips of their rows.

use std::ops::Range;

use super::convolution::Shape;
use crate::backend::threads;
use crate::kernels::split;

/// With fewer, a strip's padding and its thread's start cost more than sharing saves.
const LEAST_PIXELS: usize = 128;
/// With more, a strip's inputs leave the cache between the passes over them.
const MOST_PIXELS: usize = 4096;
const LEAST_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct Strips {
    images: usize,
    height: usize,
    /// Of each strip, but perhaps an image's last.
    pub shape: Shape,
    pub per_image: usize,
}

impl Strips {
    pub fn new(images: usize, shape: Shape) -> Self {
        let Shape { height, width, .. } = shape;
        let threads = threads::count();
        let most = (height / LEAST_ROWS).min(height * width / LEAST_PIXELS).max(1);
        let least = (height * width).div_ceil(MOST_PIXELS).min(most);
        // The fewest strips that leave the threads idle for at most an eighth of the time.
        let is_even = |each: &usize| 7 * (images * each).next_multiple_of(threads) <= 8 * images * each;
        let rows = height.div_ceil((least..most).find(is_even).unwrap_or(most));
        Self { images, height, shape: Shape { height: rows, ..shape }, per_image: height.div_ceil(rows) }
    }

    pub fn count(self) -> usize {
        self.images * self.per_image
    }

    /// A strip's image, and its rows in that.
    pub fn locate(self, strip: usize) -> (usize, Range<usize>) {
        let top = strip % self.per_image * self.shape.height;
        (strip / self.per_image, top..self.height.min(top + self.shape.height))
    }

    /// Some rows of one image of a batch. Where the batch is empty, so are they.
    #[inline(always)]
    pub fn rows_of<T>(self, all: &[T], image: usize, rows: Range<usize>) -> &[T] {
        let row = all.len() / (self.images * self.height);
        &all[(image * self.height + rows.start) * row..][..rows.len() * row]
    }

    /// Each strip of a batch.
    pub fn split<T>(self, all: &mut [T]) -> impl Iterator<Item = &mut [T]> {
        let length = (all.len() / (self.images * self.height) * self.shape.height).max(1);
        split(all, self.images).flat_map(move |image| {
            image.chunks_mut(length).chain(std::iter::repeat_with(Default::default)).take(self.per_image)
        })
    }

    /// `rows`, with up to `above` and `below` more of the image's.
    pub fn around(self, rows: &Range<usize>, above: usize, below: usize) -> Range<usize> {
        rows.start.saturating_sub(above)..self.height.min(rows.end + below)
    }
}
