//! The gradients of a strided convolution's sum, bias and weight.

use tch::{Device, Kind, Tensor};

use super::{Regions, stride_of};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::{self, Scratch};
use crate::backend::simd::{Kernel, SimdBackend};
use crate::backend::threads;
use crate::kernels::activation::{Activation, add_rows};
use crate::kernels::matmul::{Gather, Panels, Sums, interleave, multiply};
use crate::kernels::{largest_divisor, last, part, part_mut, split};

pub struct ActivationBackward<'a> {
    pub grad_output: &'a Tensor,
    /// The layer's output.
    pub saved: &'a Tensor,
    pub activation: Activation,
    /// Present if the bias wants a gradient.
    pub bias_size: Option<&'a [i64]>,
}

impl Kernel for ActivationBackward<'_> {
    /// The gradients of the sum and of the bias.
    type Output = (Tensor, Option<Tensor>);

    fn run<M: SimdBackend>(self, simd: M) -> Self::Output {
        let Self { grad_output: whole, saved, activation, bias_size } = self;
        let is_identity = activation == Activation::Identity;
        if is_identity && bias_size.is_none() {
            return (whole.shallow_clone(), None);
        }
        let [count, height, width, columns] = [0, 1, 2, 3].map(|axis| whole.size()[axis] as usize);
        let side = bias_size.map_or(0, |size| size[1]);
        let mut grad_sum = if is_identity {
            Tensor::empty(0, (whole.kind(), Device::Cpu))
        } else {
            pool::tensor(&whole.size(), whole.kind())
        };
        let mut grad_bias = Tensor::zeros([count as i64, side, side, columns as i64], (Kind::Float, Device::Cpu));
        let grad_output = values::<M::Element>(whole);
        let saved = values::<M::Element>(saved);
        let regions = Regions::new(&[1, side], [height, width]);
        let images =
            split(values_mut::<M::Element>(&mut grad_sum), count).zip(split(values_mut::<f32>(&mut grad_bias), count));
        threads::fold(
            images,
            || (),
            |(), image, (grad_sum, grad_bias)| {
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for y in 0..height {
                            let row = |all| part(all, image * height + y, width * columns);
                            let mut grad_row = row(grad_output);
                            if !is_identity {
                                let out = part_mut(grad_sum, y, width * columns);
                                activation.backward(simd, grad_row, columns, [row(saved), &[]], out);
                                grad_row = out;
                            }
                            // Where each region of the row starts and ends.
                            let edges = match side {
                                0 => &[][..],
                                1 => &[0, width],
                                _ => &[0, 1, width - 1, width],
                            };
                            for piece in edges.windows(2) {
                                let total = part_mut(grad_bias, regions.row(0, y, piece[0]), columns);
                                add_rows(simd, &grad_row[piece[0] * columns..piece[1] * columns], total);
                            }
                        }
                    },
                );
            },
        );
        let grad_sum = if is_identity { whole.shallow_clone() } else { grad_sum };
        (grad_sum, bias_size.map(|size| grad_bias.sum_to_size(size)))
    }
}

/// `[k, k, fine channels, coarse channels]`, from one side's activations and the other's gradient.
/// The product runs over pixels, so a word holds the same value of neighbouring images.
pub struct WeightGradient<'a> {
    pub fine: &'a Tensor,
    pub coarse: &'a Tensor,
    pub kernel: usize,
}

/// Coarse pixels in one product: a panel of them fits the first-level cache.
const DEPTH: usize = 128;

impl Kernel for WeightGradient<'_> {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let Self { fine, coarse, kernel } = self;
        let [count, height, width, columns] = [0, 1, 2, 3].map(|axis| coarse.size()[axis] as usize);
        let channels = last(fine);
        let step = stride_of(kernel);
        let padding = usize::from(kernel > 1);
        let (fine, coarse) = (values::<M::Element>(fine), values::<M::Element>(coarse));
        let groups = count.div_ceil(M::PER_WORD);
        let pair = |all: &'_ [M::Element], group: usize, pixel: usize, size: usize| {
            let start = |image: usize| image * (all.len() / count) + pixel * size;
            [0, 1].map(|image| start(group * M::PER_WORD + image)).map(|start| start..start + size)
        };

        // An odd number of cache lines in a pixel spreads a column of them over the cache's sets.
        let pixel_words = if channels.is_multiple_of(32) { channels + 16 } else { channels };
        let (fine_rows, fine_width) = (height * step + 2 * padding, width * step);
        let row_words = (fine_width + 2 * padding) * pixel_words;
        let mut paired = Scratch::dirty(groups * fine_rows * row_words);
        threads::fold(
            paired.chunks_mut(row_words),
            || (),
            |(), row, target| {
                let (group, y) = (row / fine_rows, (row % fine_rows).wrapping_sub(padding));
                simd.vectorize(
                    #[inline(always)]
                    || {
                        let rows =
                            if y < height * step { pair(fine, group, y, fine_width * channels) } else { [0..0, 0..0] };
                        let [first, second] = rows.map(|row| fine.get(row).unwrap_or(&[]));
                        let (left, rest) = target.split_at_mut(padding * pixel_words);
                        let (target, right) = rest.split_at_mut(fine_width * pixel_words);
                        [left, right].into_iter().for_each(|edge| edge.fill(0.0));
                        if pixel_words == channels {
                            return interleave(simd, first, second, target);
                        }
                        for (x, target) in target.chunks_exact_mut(pixel_words).enumerate() {
                            let [first, second] = [first, second].map(|row| row.get(x * channels..).unwrap_or(&[]));
                            interleave(simd, first, second, &mut target[..channels]);
                        }
                    },
                );
            },
        );

        // Equal chunks of lines, so that one gather serves them all: part of an image, or several whole ones.
        let rows = largest_divisor(height, DEPTH / width);
        let lines = if rows == height { rows * largest_divisor(groups, DEPTH / (height * width)) } else { rows };
        let start_of = |line: usize| (line / height * fine_rows + line % height * step) * row_words;
        let chunks = threads::map((0..groups * height).step_by(lines), |first| {
            let runs = (first..first + lines).step_by(rows).map(|line| {
                let [first, second] = pair(coarse, line / height, line % height / rows, rows * width * columns);
                (&coarse[first], coarse.get(second).unwrap_or(&[]))
            });
            let mut panels = Panels::new::<M>(columns);
            panels.fill_pairs(simd, &runs.collect::<Vec<_>>(), columns);
            (start_of(first), panels)
        });

        let stride = columns.next_multiple_of(M::LANES);
        let weight_rows = kernel * kernel * channels;
        let block =
            weight_rows.div_ceil(threads::count() * weight_rows.div_ceil(192 * threads::count())).next_multiple_of(12);
        let zeros = Scratch::zeros(stride);
        let mut sums = pool::tensor(&[kernel, kernel, channels, stride].map(|size| size as i64), Kind::Float);
        threads::fold(
            values_mut::<f32>(&mut sums).chunks_mut(block * stride),
            || Gather::new(0, step * pixel_words),
            |gather, index, sums| {
                let offset = |row: usize| {
                    row / channels / kernel * row_words + row / channels % kernel * pixel_words + row % channels
                };
                let offsets: Vec<usize> = (index * block..).take(sums.len() / stride).map(offset).collect();
                gather.reset(offsets.len());
                (0..lines)
                    .map(start_of)
                    .for_each(|start| gather.push(width, offsets.iter().map(|offset| start + offset)));
                let mut zeros = Some(&zeros[..]);
                for (start, panels) in &chunks {
                    let sums = Sums::from(zeros.take(), sums, stride);
                    multiply(simd, &paired[*start..], gather, 0..offsets.len(), panels, sums);
                }
            },
        );
        sums.narrow(3, 0, columns as i64)
    }
}
