//! Runs packed weights over a batch. A site is the output pixel, or the 2x2 of them, that one window of inputs gives.

use tch::Tensor;

use super::{Packed, Regions};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::{self, Scratch};
use crate::backend::simd::{Kernel, SimdBackend};
use crate::backend::threads;
use crate::kernels::activation::Activation;
use crate::kernels::matmul::{Gather, Sums, multiply, spread};
use crate::kernels::{largest_divisor, part};

/// Sites in one product.
const BAND: usize = 48;
/// About the most sites in one job, so that its inputs stay in cache.
const JOB: usize = 768;

/// An equal part of an image, or whole images, such that the threads get about as many jobs each.
fn lines_a_job(images: usize, [height, width]: [usize; 2]) -> usize {
    let jobs = (images * height * width).div_ceil(JOB).next_multiple_of(threads::count());
    let lines = (images * height).div_ceil(jobs);
    if lines >= height { lines.next_multiple_of(height) } else { largest_divisor(height, lines) }
}

pub struct Apply<'a> {
    pub packed: &'a Packed,
    pub x: &'a Tensor,
    pub bias: &'a Tensor,
    pub activation: Activation,
}

impl Kernel for Apply<'_> {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let Self { packed, x, bias, activation } = self;
        let Packed { kernel_size, padding, strides: [step, spacing], group, ref phases, columns, .. } = *packed;
        let [count, height, width, channels] = x.size4().map(<[i64; 4]>::from).expect("images").map(|n| n as usize);
        let sites = [height / step, width / step / group];
        let features = columns / activation.halves() as usize;
        let size = sites.map(|sites| sites * spacing);
        let mut output =
            pool::tensor(&[count, size[0], size[1] * group, features / group].map(|size| size as i64), x.kind());
        let x = values::<M::Element>(x);
        let regions = Regions::new(&bias.size(), size);
        let bias = values::<f32>(bias);
        let pixel_words = channels.div_ceil(M::PER_WORD);
        let stride = phases[0].stride;
        let row_words = (width + 2 * padding) * pixel_words;
        let mut biases = Scratch::zeros(bias.len() * group / columns * stride);
        spread(&bias.repeat(group), columns, &mut biases, stride);

        // A job is some lines of sites, counted through the batch, and one row of output phases. All jobs have one
        // shape, so one gather serves them. Input rows are counted through the batch with their padding.
        let lines = lines_a_job(count * spacing, sites);
        let top_of = |line: usize| line / sites[0] * (height + 2 * padding) + line % sites[0] * step;
        let mut gather = Gather::new(lines * sites[1], 1);
        for run in 0..kernel_size {
            let starts = (0..lines).map(|line| (top_of(line) + run) * row_words);
            gather.push(
                (kernel_size + group - 1) * pixel_words,
                starts.flat_map(|start| (0..sites[1]).map(move |site| start + site * step * group * pixel_words)),
            );
        }
        let mut jobs: Vec<(usize, usize, Vec<_>)> = Vec::new();
        for (index, row) in values_mut::<M::Element>(&mut output).chunks_mut(size[1] * features).enumerate() {
            let (line, phase) = (index / spacing, index % spacing);
            if line % lines == 0 {
                jobs.push((line, phase, Vec::with_capacity(lines)));
            }
            jobs[line / lines * spacing + phase].2.push(row);
        }

        let scratch =
            || (Scratch::zeros((top_of(lines - 1) + kernel_size) * row_words), Scratch::dirty(BAND * spacing * stride));
        threads::fold(jobs, scratch, |(padded, sums), _, (first, phase_y, mut rows)| {
            let top = top_of(first) + phase_y;
            for (row, target) in (top..top + top_of(rows.len() - 1) + kernel_size).zip(padded.chunks_mut(row_words)) {
                let (image, y) = (row / (height + 2 * padding), (row % (height + 2 * padding)).wrapping_sub(padding));
                if y < height {
                    let target = bytemuck::cast_slice_mut(&mut target[padding * pixel_words..]);
                    spread(part(x, image * height + y, width * channels), channels, target, pixel_words * M::PER_WORD);
                } else {
                    target.fill(0.0);
                }
            }
            let total = rows.len() * sites[1];
            for band in (0..total).step_by(BAND).map(|start| start..total.min(start + BAND)) {
                // Each line's part of the band: its output pixels, and where their sums start.
                let pieces = (band.start / sites[1]..band.end.div_ceil(sites[1])).map(|line| {
                    let (from, to) = (band.start.max(line * sites[1]), band.end.min((line + 1) * sites[1]));
                    let x = |site: usize| (site - line * sites[1]) * spacing;
                    (line, x(from)..x(to), (from - band.start) * spacing * stride)
                });
                let start = (biases.len() == stride).then_some(&biases[..]);
                if start.is_none() {
                    for (line, pixels, at) in pieces.clone() {
                        let (image, y) = ((first + line) / sites[0], (first + line) % sites[0] * spacing + phase_y);
                        for (x, sum) in pixels.zip(sums[at..].chunks_exact_mut(stride)) {
                            sum.copy_from_slice(part(&biases, regions.row(image, y, x), stride));
                        }
                    }
                }
                for (phase_x, weights) in part(phases, phase_y, spacing).iter().enumerate() {
                    let sums = Sums::from(start, &mut sums[phase_x * stride..], spacing * stride);
                    multiply(simd, &padded[phase_x * pixel_words..], &gather, band.clone(), weights, sums);
                }
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for (line, pixels, at) in pieces {
                            let out = &mut rows[line][pixels.start * features..pixels.end * features];
                            activation.forward_rows(simd, &sums[at..], features, out, &mut []);
                        }
                    },
                );
            }
        });
        output
    }
}
