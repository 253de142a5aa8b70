//! The one matrix product behind convolutions, their gradients and the sampler.
//!
//! The left matrix is never built: a `Gather` says where its rows lie. Every output sums its terms in the same order
//! whatever the number of rows, which is why a sampled image does not depend on its batch.

use std::ops::Range;

use crate::backend::memory::{Element, prefetch};
use crate::backend::pool::Scratch;
use crate::backend::simd::SimdBackend;
use crate::backend::threads;

/// The left matrix, as addresses of words. Each row is a series of runs; a run's words lie `step` apart.
pub struct Gather {
    rows: usize,
    step: usize,
    lengths: Vec<usize>,
    /// `[runs, rows]`
    starts: Vec<usize>,
    /// One past the last word addressed.
    extent: usize,
}

impl Gather {
    pub fn new(rows: usize, step: usize) -> Self {
        Self { rows, step, lengths: Vec::new(), starts: Vec::new(), extent: 0 }
    }

    /// Starts again with no runs, keeping the memory.
    pub fn reset(&mut self, rows: usize) {
        self.rows = rows;
        self.extent = 0;
        self.lengths.clear();
        self.starts.clear();
    }

    /// Appends a run of `length` words to every row.
    #[inline]
    pub fn push(&mut self, length: usize, starts: impl IntoIterator<Item = usize>) {
        let mut last = 0;
        self.starts.extend(starts.into_iter().inspect(|&start| last = last.max(start)));
        self.lengths.push(length);
        assert!(length > 0 && self.starts.len() == self.lengths.len() * self.rows);
        self.extent = self.extent.max(last.saturating_add((length - 1) * self.step + 1));
    }
}

/// The right matrix, in words, cut into panels of a few vectors' width that the kernel reads straight through.
pub struct Panels {
    words: Scratch,
    depth: usize,
    columns: usize,
    /// `columns` rounded up to whole vectors: the row length of a product.
    pub stride: usize,
}

/// Vectors across a full panel: with six rows of sums, they fill the registers.
const fn panel_vectors<M: SimdBackend>() -> usize {
    if <M::Simd as pulp::Simd>::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The columns of each panel.
#[inline(always)]
fn panels<M: SimdBackend>(stride: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let full = panel_vectors::<M>() * M::LANES;
    let count = stride.div_ceil(full);
    // A last panel of one vector would have too few sums in flight, so it takes another from the panel before.
    let borrowed = if count > 1 && stride % full == M::LANES && full > 2 * M::LANES { M::LANES } else { 0 };
    let start = move |panel: usize| if panel + 1 == count { panel * full - borrowed } else { stride.min(panel * full) };
    (0..count).map(move |panel| start(panel)..start(panel + 1))
}

impl Panels {
    pub fn new<M: SimdBackend>(columns: usize) -> Self {
        Self { words: Scratch::default(), depth: 0, columns, stride: columns.next_multiple_of(M::LANES) }
    }

    /// Packs matrices of `columns` columns, one below the other. Each is padded with zero rows to whole words.
    pub fn of<'a, M: SimdBackend>(simd: M, blocks: impl IntoIterator<Item = &'a [M::Element]>, columns: usize) -> Self {
        let runs: Vec<_> = blocks.into_iter().map(|block| (block, block.get(columns..).unwrap_or(&[]))).collect();
        let mut panels = Self::new::<M>(columns);
        panels.fill_pairs(simd, &runs, M::PER_WORD * columns);
        panels
    }

    /// Packs rows of words from pairs of matrices, whose rows start `step` apart. See `SimdBackend::words`.
    pub fn fill_pairs<M: SimdBackend>(&mut self, simd: M, runs: &[Pair<M::Element>], step: usize) {
        let columns = self.columns;
        let depth = runs.iter().map(|run| run.0.len().div_ceil(step)).sum();
        self.write_panels::<M>(depth, |own, panel| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let mut targets = panel.chunks_exact_mut(own.len());
                    let live = own.end.min(columns);
                    for (first, second) in runs {
                        for (row, target) in (0..first.len()).step_by(step).zip(&mut targets) {
                            let own = row + own.start..row + live;
                            interleave(simd, &first[own.clone()], second.get(own).unwrap_or(&[]), target);
                        }
                    }
                },
            );
        });
    }

    /// As `of`, for the transpose of each block: a block has `columns` rows.
    pub fn of_transposed<M: SimdBackend>(blocks: &[&[M::Element]], columns: usize) -> Self {
        let mut packed = Self::new::<M>(columns);
        let length = blocks[0].len() / columns;
        let each = length.div_ceil(M::PER_WORD);
        packed.write_panels::<M>(blocks.len() * each, |own, panel| {
            let width = own.len();
            let mut padded = Scratch::default();
            if own.end > columns {
                panel.fill(0.0);
            }
            for (block, target) in blocks.iter().zip(panel.chunks_exact_mut(each * width)) {
                let rows = &block[own.start * length..own.end.min(columns) * length];
                let words: &[f32] = match bytemuck::try_cast_slice(rows) {
                    Ok(words) if length.is_multiple_of(M::PER_WORD) => words,
                    _ => {
                        padded.reserve(rows.len() / length * each);
                        spread(rows, length, bytemuck::cast_slice_mut(&mut padded), each * M::PER_WORD);
                        &padded
                    }
                };
                // A cache line of each row at a time.
                for (line, target) in target.chunks_mut(16 * width).enumerate() {
                    for (column, row) in words.chunks_exact(each).enumerate() {
                        target.chunks_exact_mut(width).zip(&row[16 * line..]).for_each(|(to, from)| to[column] = *from);
                    }
                }
            }
        });
        packed
    }

    /// Has `write` fill each panel, given its columns. Large matrices are shared among the threads.
    fn write_panels<M: SimdBackend>(&mut self, depth: usize, write: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        self.depth = depth;
        if self.words.len() < depth * self.stride {
            self.words = Scratch::dirty(depth * self.stride);
        }
        let mut rest = &mut self.words[..depth * self.stride];
        let each = panels::<M>(if depth == 0 { 0 } else { self.stride }).map(|columns| {
            let words = rest.split_off_mut(..depth * columns.len()).expect("the panels fill the words");
            (columns, words)
        });
        if depth * self.stride < 1 << 16 {
            each.for_each(|(columns, panel)| write(columns, panel));
        } else {
            threads::map(each, |(columns, panel)| write(columns, panel));
        }
    }
}

/// Two rows or matrices whose elements share words. The second is ignored in f32, and either may be empty for zeros.
pub type Pair<'a, T> = (&'a [T], &'a [T]);

/// Fills `target` with the words of a pair of rows.
#[inline(always)]
pub fn interleave<M: SimdBackend>(simd: M, first: &[M::Element], second: &[M::Element], target: &mut [f32]) {
    let whole = target.len().min(first.len()).min(second.len()) / M::LANES * M::LANES;
    let pairs = first.chunks_exact(M::LANES).zip(second.chunks_exact(M::LANES));
    for ((first, second), target) in pairs.zip(target.chunks_exact_mut(M::LANES)) {
        simd.store_f32(target, simd.words(first, second));
    }
    for at in (whole..target.len()).step_by(M::LANES) {
        let words = simd.words(first.get(at..).unwrap_or(&[]), second.get(at..).unwrap_or(&[]));
        simd.store_f32(&mut target[at..], words);
    }
}

/// Copies rows of `length` to the starts of rows of `stride`.
pub fn spread<T: Copy>(source: &[T], length: usize, target: &mut [T], stride: usize) {
    if length == stride {
        return target[..source.len()].copy_from_slice(source);
    }
    // Colours, as a copy of known length.
    if length == 3 {
        let pixels = source.chunks_exact(3).zip(target.chunks_exact_mut(stride));
        return pixels.for_each(|(from, to)| to[..3].copy_from_slice(from));
    }
    for (from, to) in source.chunks_exact(length).zip(target.chunks_exact_mut(stride)) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
    }
}

/// Where a product goes.
pub struct Sums<'a> {
    pub values: &'a mut [f32],
    /// From one row to the next: at least the right matrix's `stride`.
    pub stride: usize,
    /// One row that every sum starts from. Without it, the product is added to `values`.
    pub start: Option<&'a [f32]>,
    /// Memory that the caller needs next. It is fetched bit by bit while the product runs.
    pub ahead: &'a [u8],
}

impl<'a> Sums<'a> {
    pub fn added_to(values: &'a mut [f32], stride: usize) -> Self {
        Self::from(None, values, stride)
    }

    pub fn from(start: Option<&'a [f32]>, values: &'a mut [f32], stride: usize) -> Self {
        Self { values, stride, start, ahead: &[] }
    }

    pub fn fetching<T: Element>(self, ahead: &'a [T]) -> Self {
        Self { ahead: bytemuck::cast_slice(ahead), ..self }
    }
}

/// `rows` of the product of `gather` (over `words`) and `right`.
pub fn multiply<M: SimdBackend>(
    simd: M,
    words: &[f32],
    gather: &Gather,
    rows: Range<usize>,
    right: &Panels,
    sums: Sums,
) {
    // SAFETY: `words` is borrowed.
    unsafe { multiply_shared(simd, words, gather, rows, right, sums) }
}

/// As `multiply`, over memory whose other parts may be written meanwhile.
///
/// # Safety
/// `words` must be valid, and nothing may write those that `gather` addresses.
pub unsafe fn multiply_shared<M: SimdBackend>(
    simd: M,
    words: *const [f32],
    gather: &Gather,
    rows: Range<usize>,
    right: &Panels,
    Sums { values: sums, stride, start, ahead }: Sums,
) {
    assert!(
        gather.extent <= words.len() && rows.end <= gather.rows && start.is_none_or(|row| row.len() >= right.stride)
    );
    assert!(stride >= right.stride && sums.len() + stride >= rows.len() * stride + right.stride);
    assert!(gather.lengths.iter().sum::<usize>() == right.depth && right.stride.is_multiple_of(M::LANES));
    let tiles = rows.len().div_ceil(6) * panels::<M>(right.stride).count();
    let mut ahead = ahead.chunks(ahead.len().div_ceil(tiles.max(1)).next_multiple_of(64).max(64));
    let roomy = panel_vectors::<M>() == 4;
    let mut panels = panels::<M>(right.stride);
    // A few rows take several whole panels at once, to keep enough independent sums in flight.
    let full = panel_vectors::<M>() * M::LANES;
    let joined = match rows.len() {
        1 => 8 * M::LANES,
        2 | 3 => 4 * M::LANES,
        _ => full,
    };
    let whole_end = panels.clone().take_while(|panel| panel.len() == full).count() * full;
    while let Some(mut panel) = panels.next() {
        if panel.start + joined <= whole_end {
            panel.end = panels.by_ref().take(joined / full - 1).last().map_or(panel.end, |last| last.end);
        }
        let vectors = panel.len() / M::LANES;
        let mut row = rows.start;
        while row < rows.end {
            prefetch(ahead.next().unwrap_or_default());
            let tile = Tile {
                words: words.cast(),
                gather,
                row,
                panel: &right.words[panel.start * right.depth..][..panel.len() * right.depth],
                sums: &mut sums[(row - rows.start) * stride + panel.start..],
                stride,
                start: start.map(|row| &row[panel.start..]),
            };
            // Narrow panels take more rows, to keep enough independent sums in flight.
            row += match (vectors, rows.end - row) {
                (1, 12..) => tile.run::<M, 12, 1>(simd),
                (2, 8..) if roomy => tile.run::<M, 8, 2>(simd),
                (3, 8..) if roomy => tile.run::<M, 8, 3>(simd),
                (8, 1) => tile.run::<M, 1, 8>(simd),
                (4, 2) => tile.run::<M, 2, 4>(simd),
                (4, 3) => tile.run::<M, 3, 4>(simd),
                (1, left) => tile.up_to_six_rows::<M, 1>(simd, left),
                (2, left) => tile.up_to_six_rows::<M, 2>(simd, left),
                (3, left) if roomy => tile.up_to_six_rows::<M, 3>(simd, left),
                (4, left) if roomy => tile.up_to_six_rows::<M, 4>(simd, left),
                _ => unreachable!("only a few rows take more than `panel_vectors` at once"),
            };
        }
    }
}

/// A block of the product that stays in registers.
struct Tile<'a> {
    words: *const f32,
    gather: &'a Gather,
    row: usize,
    /// Or several whole ones, each after the other.
    panel: &'a [f32],
    sums: &'a mut [f32],
    stride: usize,
    start: Option<&'a [f32]>,
}

impl Tile<'_> {
    #[inline(always)]
    fn up_to_six_rows<M: SimdBackend, const VECTORS: usize>(self, simd: M, left: usize) -> usize {
        match left {
            1 => self.run::<M, 1, VECTORS>(simd),
            2 => self.run::<M, 2, VECTORS>(simd),
            3 => self.run::<M, 3, VECTORS>(simd),
            // Seven and eight split evenly, since one or two rows alone cannot hide the latency.
            4 | 7 | 8 => self.run::<M, 4, VECTORS>(simd),
            5 => self.run::<M, 5, VECTORS>(simd),
            _ => self.run::<M, 6, VECTORS>(simd),
        }
    }

    /// Returns the number of rows done.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn run<M: SimdBackend, const ROWS: usize, const VECTORS: usize>(self, simd: M) -> usize {
        let Tile { words, gather, row, panel, sums, stride, start } = self;
        // SAFETY: `multiply` checked the gather against `words` and the panel's depth, and the sizes of `sums` and `start`.
        simd.vectorize(
            #[inline(always)]
            move || unsafe {
                let mut tile = [[simd.splat(0.0); VECTORS]; ROWS];
                let (first, spacing) = start.map_or((&*sums, stride), |row| (row, 0));
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        let at = r * spacing + v * M::LANES;
                        tile[r][v] = simd.load_f32(first.get_unchecked(at..at + M::LANES));
                    }
                }
                let mut right = panel.as_ptr();
                let step = gather.step;
                let width = VECTORS.min(panel_vectors::<M>());
                let panel_words = panel.len() / (VECTORS / width);
                for (run, &length) in gather.lengths.iter().enumerate() {
                    let mut left = [words; ROWS];
                    for r in 0..ROWS {
                        left[r] = left[r].add(*gather.starts.get_unchecked(run * gather.rows + row + r));
                    }
                    let mut offset = 0;
                    for _ in 0..length {
                        // Without this, the loop tests the pointer each time.
                        std::hint::assert_unchecked(!right.is_null());
                        let mut columns = [simd.splat(0.0); VECTORS];
                        for v in 0..VECTORS {
                            let at = v / width * panel_words + v % width * M::LANES;
                            columns[v] = simd.load_f32(std::slice::from_raw_parts(right.add(at), M::LANES));
                        }
                        right = right.add(width * M::LANES);
                        for r in 0..ROWS {
                            let word = simd.splat(*left[r].add(offset));
                            for v in 0..VECTORS {
                                tile[r][v] = simd.dot(word, columns[v], tile[r][v]);
                            }
                        }
                        offset += step;
                    }
                }
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        let at = r * stride + v * M::LANES;
                        simd.store_f32(sums.get_unchecked_mut(at..at + M::LANES), tile[r][v]);
                    }
                }
            },
        );
        ROWS
    }
}
