//! Square convolutions that keep, halve or double the resolution, for the GANs. These have large weights and images
//! as small as 4x4, so the rows of a product run through the whole batch.

mod gradient;

use tch::{Device, Kind, Tensor};

use super::activation::Activation;
use super::matmul::{Gather, Panels, multiply, spread};
use super::{last, part};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::{self, Scratch};
use crate::backend::simd::{Kernel, Machine, Target};
use crate::backend::{shim, threads};
use gradient::{ThroughActivation, WeightGradient};

/// Pixels in one product.
const BAND: usize = 48;

/// A weight is `[k, k, fine channels, coarse channels]`, and takes the fine grid to the coarse one. A 3x3 keeps the
/// size and a 4x4 halves it, both with a border of 1; a 1x1 has no border.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Direct,
    /// From the coarse grid to the fine one: the transposed convolution.
    Adjoint,
}

pub fn stride_of(kernel: usize) -> usize {
    if kernel == 4 { 2 } else { 1 }
}

/// Which row of a `[1 or N, regions, regions, columns]` bias applies to a pixel. With 3 regions, the first and last
/// rows and columns of the image have biases of their own.
#[derive(Clone, Copy)]
struct Regions {
    per_image: bool,
    count: usize,
    size: [usize; 2],
}

impl Regions {
    fn new(bias_size: &[i64], size: [usize; 2]) -> Self {
        Self { per_image: bias_size[0] > 1, count: bias_size[1] as usize, size }
    }

    #[inline(always)]
    fn row(self, image: usize, y: usize, x: usize) -> usize {
        let region = |at: usize, size: usize| {
            if self.count == 1 { 0 } else { usize::from(at > 0) + usize::from(at + 1 == size) }
        };
        ((if self.per_image { image } else { 0 } * self.count) + region(y, self.size[0])) * self.count
            + region(x, self.size[1])
    }
}

/// Weights packed for one machine and direction.
pub struct Packed {
    target: Target,
    /// Input pixels that one output reads along each axis.
    span: usize,
    border: usize,
    /// Steps of the input and of the output from one site to the next.
    strides: [usize; 2],
    /// One for each output pixel of a site.
    phases: Vec<Panels>,
    columns: usize,
}

impl Packed {
    /// `weight` has the type that `target` stores.
    pub fn new(target: Target, weight: &Tensor, direction: Direction) -> Self {
        target.run(Pack(target, &weight.contiguous(), direction))
    }

    /// `activation(convolution + bias)`, with no autograd history.
    pub fn apply(&self, x: &Tensor, bias: &Tensor, activation: Activation) -> Tensor {
        self.target.run(Apply { packed: self, x: &x.contiguous(), bias: &bias.contiguous(), activation })
    }
}

/// The differentiable `activation(convolution + bias)`, for an activation of one half.
pub fn convolve(
    target: Target,
    x: &Tensor,
    weight: &Tensor,
    direction: Direction,
    bias: &Tensor,
    activation: Activation,
) -> Tensor {
    assert_eq!(activation.halves(), 1);
    let (input, narrow) = (pool::converted(x, x.kind()), pool::converted(weight, x.kind()));
    let output = tch::no_grad(|| Packed::new(target, &narrow, direction).apply(&input, bias, activation));
    if shim::is_recording(&[x, weight, bias]) {
        let (saved, bias_size) = (output.detach(), bias.size());
        shim::record(&output, &[x, weight, bias], move |upstream, wanted| {
            let bias_size = wanted[2].then_some(&bias_size[..]);
            let (of_sum, of_bias) = target.run(ThroughActivation {
                upstream: &upstream.contiguous(),
                saved: &saved,
                activation,
                bias_size,
            });
            let (back, fine, coarse) = match direction {
                Direction::Direct => (Direction::Adjoint, &input, &of_sum),
                Direction::Adjoint => (Direction::Direct, &of_sum, &input),
            };
            let no_bias = Tensor::zeros([1, 1, 1, last(&input) as i64], (Kind::Float, Device::Cpu));
            let of_x =
                wanted[0].then(|| Packed::new(target, &narrow, back).apply(&of_sum, &no_bias, Activation::Identity));
            let of_weight =
                wanted[1].then(|| target.run(WeightGradient { fine, coarse, kernel: narrow.size()[0] as usize }));
            vec![of_x, of_weight, of_bias]
        });
    }
    output
}

struct Pack<'a>(Target, &'a Tensor, Direction);

impl Kernel for Pack<'_> {
    type Output = Packed;

    fn run<M: Machine>(self, machine: M) -> Packed {
        let Self(target, weight, direction) = self;
        let [kernel, _, fine, coarse] = [0, 1, 2, 3].map(|axis| weight.size()[axis] as usize);
        let (weight, stride, border) = (values::<M::Element>(weight), stride_of(kernel), usize::from(kernel > 1));
        if direction == Direction::Direct {
            let phases = vec![Panels::of(machine, weight.chunks(fine * coarse), coarse)];
            return Packed { target, span: kernel, border, strides: [stride, 1], phases, columns: coarse };
        }
        // Output phase p reads coarse pixels from p - 1 on, through taps k - 1 - p, k - 1 - p - stride, ...
        let taps = |phase: usize| (0..kernel - phase).rev().step_by(stride);
        let phases = threads::map(0..stride * stride, |phase| {
            let row = |y| taps(phase % stride).map(move |x| part(weight, y * kernel + x, fine * coarse));
            Panels::of_transposed::<M>(&taps(phase / stride).flat_map(row).collect::<Vec<_>>(), fine)
        });
        Packed { target, span: kernel / stride, border, strides: [1, stride], phases, columns: fine }
    }
}

struct Apply<'a> {
    packed: &'a Packed,
    x: &'a Tensor,
    bias: &'a Tensor,
    activation: Activation,
}

impl Kernel for Apply<'_> {
    type Output = Tensor;

    fn run<M: Machine>(self, machine: M) -> Tensor {
        let Self {
            packed: &Packed { span, border, strides: [step, spacing], ref phases, columns, .. },
            x,
            bias,
            activation,
        } = self;
        let [count, height, width, channels] = [0, 1, 2, 3].map(|axis| x.size()[axis] as usize);
        let (sites, features) = ([height / step, width / step], columns / activation.halves() as usize);
        let size = sites.map(|sites| sites * spacing);
        let mut output = pool::tensor(&[count, size[0], size[1], features].map(|size| size as i64), x.kind());
        let (x, regions, bias) = (values::<M::Element>(x), Regions::new(&bias.size(), size), values::<f32>(bias));
        let (pixel_words, stride) = (channels.div_ceil(M::PER_WORD), phases[0].stride);
        let row_words = (width + 2 * border) * pixel_words;

        // A job is some lines of sites, counted through the batch, and one row of output phases.
        let lines = (4 * BAND).div_ceil(sites[1]).min((count * sites[0] * spacing).div_ceil(threads::count()));
        let mut jobs: Vec<(usize, usize, Vec<_>)> = Vec::new();
        for (index, row) in values_mut::<M::Element>(&mut output).chunks_mut(size[1] * features).enumerate() {
            let (line, phase) = (index / spacing, index % spacing);
            if line % lines == 0 {
                jobs.push((line, phase, Vec::new()));
            }
            jobs[line / lines * spacing + phase].2.push(row);
        }
        let scratch = || (Scratch::default(), Vec::new(), Gather::new(0, 1), Scratch::zeros(BAND * stride));
        threads::fold(jobs, scratch, |(bordered, pixels, gather, sums), _, (first, phase_y, mut rows)| {
            // Copy the input rows that the job reads. Rows are counted through the batch with their borders.
            let top_of = |line: usize| line / sites[0] * (height + 2 * border) + line % sites[0] * step + phase_y;
            let (top, bottom) = (top_of(first), top_of(first + rows.len() - 1) + span);
            bordered.reserve((bottom - top) * row_words);
            for (row, target) in (top..bottom).zip(bordered.chunks_mut(row_words)) {
                let (image, y) = (row / (height + 2 * border), (row % (height + 2 * border)).wrapping_sub(border));
                if y < height {
                    let target = bytemuck::cast_slice_mut(&mut target[border * pixel_words..]);
                    spread(part(x, image * height + y, width * channels), channels, target, pixel_words * M::PER_WORD);
                } else {
                    target.fill(0.0);
                }
            }
            for phase_x in 0..spacing {
                // Each pixel's first input word, bias row, output row and output column.
                pixels.clear();
                for (row, line) in (first..first + rows.len()).enumerate() {
                    let (start, image, y) =
                        ((top_of(line) - top) * row_words, line / sites[0], line % sites[0] * spacing + phase_y);
                    pixels.extend((0..sites[1]).map(|site| {
                        let x = site * spacing + phase_x;
                        [start + (site * step + phase_x) * pixel_words, regions.row(image, y, x), row, x]
                    }));
                }
                for band in pixels.chunks(BAND) {
                    machine.vectorize(
                        #[inline(always)]
                        || {
                            gather.reset(band.len());
                            for run in 0..span {
                                gather.push(span * pixel_words, band.iter().map(|[start, ..]| start + run * row_words));
                            }
                            for (&[_, region, ..], sum) in band.iter().zip(sums.chunks_exact_mut(stride)) {
                                let bias = part(bias, region, columns);
                                for at in machine.starts(columns) {
                                    machine.store_f32(&mut sum[at..], machine.load_f32(&bias[at..]));
                                }
                            }
                            multiply(
                                machine,
                                bordered,
                                gather,
                                0..band.len(),
                                &phases[phase_y * spacing + phase_x],
                                sums,
                            );
                            for (&[.., row, x], sum) in band.iter().zip(sums.chunks_exact(stride)) {
                                activation.forward(machine, sum, &mut rows[row][x * features..][..features], &mut []);
                            }
                        },
                    );
                }
            }
        });
        output
    }
}
