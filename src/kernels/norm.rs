//! Batch norm and group norm, fused with the activation after them. Only the input is kept for the backward pass,
//! which computes the rest again.
//!
//! Rows are summed by image where each image has a scale or statistics of its own, and otherwise all together. Either
//! is called a run here, and every small tensor is `[runs, columns]`.

use tch::{Kind, Tensor};

use super::activation::Activation;
use super::{last, part, part_mut};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::{self, Scratch};
use crate::backend::simd::{InstructionSet, Kernel, Lanes, SimdBackend};
use crate::backend::{shim, threads};

pub const EPS: f64 = 1e-5;

/// Besides the pixels, what a mean and a variance are taken over.
#[derive(Clone, Copy, PartialEq)]
pub enum Over {
    /// Batch norm.
    Images = 0,
    /// Group norm, with one group.
    Channels = 1,
}

/// `activation((x - mean) / deviation * weight + bias)`, with statistics taken from `x` itself. `weight` and `bias`
/// are `[columns]` or `[N, columns]`. Also returns the mean and the biased variance.
pub fn normalise(
    isa: InstructionSet,
    x: &Tensor,
    [weight, bias]: [&Tensor; 2],
    over: Over,
    activation: Activation,
) -> [Tensor; 3] {
    let x = x.contiguous();
    let runs = if over == Over::Images && weight.dim() == 1 { 1 } else { x.size()[0] };
    let guard = tch::no_grad_guard();
    let [means, variances] = isa.run(Moments(Layout::of(&x, runs), &x));
    let mean = means.mean_dim(over as i64, true, None);
    let variance = (variances + (&means - &mean).square()).mean_dim(over as i64, true, None).to_kind(Kind::Float);
    let mean = mean.to_kind(Kind::Float);
    let inverse_deviation = (&variance + EPS).rsqrt();
    let scale = weight * &inverse_deviation;
    let affine = Affine { x: x.detach(), shift: bias - &mean * &scale, scale, activation };
    let output = isa.run(&affine);
    drop(guard);

    if shim::is_recording(&[&x, weight, bias]) {
        let layer = Layer { affine, over, mean: mean.expand_as(&means).contiguous(), inverse_deviation };
        let weight_size = weight.size();
        shim::record(&output, &[&x, weight, bias], move |grad_output, _| {
            let [grad_x, grad_weight, grad_bias] = isa.run(Backward(&layer, &grad_output.contiguous()));
            [grad_x, grad_weight.sum_to_size(&weight_size), grad_bias.sum_to_size(&weight_size)].map(Some).into()
        });
    }
    [output, mean.view(-1), variance.view(-1)]
}

/// How a tensor's values divide into runs, and those into blocks: items of parallel work of about 4,096 values, few
/// enough to sum in f32 and to stay in cache.
#[derive(Clone, Copy)]
struct Layout {
    runs: usize,
    rows: usize,
    block_rows: usize,
    columns: usize,
}

impl Layout {
    fn of(x: &Tensor, runs: i64) -> Self {
        let columns = last(x);
        let runs = runs as usize;
        Self { runs, rows: x.numel() / columns / runs, block_rows: (4096 / columns).max(1), columns }
    }

    /// Each block of rows of `width` values, with its run.
    fn blocks<T>(self, values: &[T], width: usize) -> impl Iterator<Item = (usize, &[T])> {
        let runs = values.chunks(self.rows * width).enumerate();
        runs.flat_map(move |(run, values)| values.chunks(self.block_rows * width).map(move |block| (run, block)))
    }

    fn blocks_mut<T>(self, values: &mut [T], width: usize) -> impl Iterator<Item = &mut [T]> {
        values.chunks_mut(self.rows * width).flat_map(move |values| values.chunks_mut(self.block_rows * width))
    }

    fn scratch<M: SimdBackend>(self) -> Scratch {
        Scratch::dirty(self.block_rows * self.columns.next_multiple_of(M::LANES))
    }
}

/// Two sums for each column of each run, kept in f64 between blocks.
struct Sums(Vec<[f64; 2]>);

impl Sums {
    fn new(layout: Layout) -> Self {
        Self(vec![[0.0; 2]; layout.runs * layout.columns])
    }

    /// Adds a block's sums of the vector of columns from `at` on.
    #[inline(always)]
    fn add<M: SimdBackend>(&mut self, simd: M, layout: Layout, run: usize, at: usize, sums: [Lanes<M::Simd>; 2]) {
        let mut lanes = [[0.0; 16]; 2];
        simd.store_f32(&mut lanes[0], sums[0]);
        simd.store_f32(&mut lanes[1], sums[1]);
        let own = &mut part_mut(&mut self.0, run, layout.columns)[at..];
        for (lane, totals) in own.iter_mut().take(M::LANES).enumerate() {
            *totals = [totals[0] + f64::from(lanes[0][lane]), totals[1] + f64::from(lanes[1][lane])];
        }
    }

    /// The two totals over all threads, in f64.
    fn totals(layout: Layout, shares: impl Iterator<Item = Self>) -> [Tensor; 2] {
        let shares: Vec<Self> = shares.collect();
        [0, 1].map(|which| {
            let total = |at: usize| shares.iter().map(|share| share.0[at][which]).sum();
            let totals: Vec<f64> = (0..layout.runs * layout.columns).map(total).collect();
            Tensor::from_slice(&totals).view([layout.runs as i64, -1])
        })
    }
}

/// The f64 mean and variance of each column of each run.
struct Moments<'a>(Layout, &'a Tensor);

impl Kernel for Moments<'_> {
    type Output = [Tensor; 2];

    fn run<M: SimdBackend>(self, simd: M) -> [Tensor; 2] {
        let Self(layout, x) = self;
        // Centring on a run's first row keeps the variance exact when the mean is far from zero.
        let first = x.view([layout.runs as i64, -1, layout.columns as i64]).select(1, 0);
        let first = first.to_kind(Kind::Float).contiguous();
        let centres = values::<f32>(&first);
        let shares = threads::fold(
            layout.blocks(values::<M::Element>(x), layout.columns),
            || Sums::new(layout),
            |sums, _, (run, block)| {
                let centre = part(centres, run, layout.columns);
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for at in simd.starts(layout.columns) {
                            let centre = simd.load_f32(&centre[at..]);
                            let [mut plain, mut squares] = [simd.splat(0.0); 2];
                            for row in block.chunks_exact(layout.columns) {
                                let value = simd.load(&row[at..]) - centre;
                                plain = plain + value;
                                squares = value.mul_add(value, squares);
                            }
                            sums.add(simd, layout, run, at, [plain, squares]);
                        }
                    },
                );
            },
        );
        let [offset, square] = Sums::totals(layout, shares.into_iter()).map(|total| total / layout.rows as f64);
        [&offset + &first, (square - offset.square()).relu()]
    }
}

/// `activation(x * scale + shift)`, with no autograd history. All are contiguous.
pub struct Affine {
    pub x: Tensor,
    /// `[runs, columns]`
    pub scale: Tensor,
    pub shift: Tensor,
    pub activation: Activation,
}

/// `row * scale + shift` for each row of `x`, into rows that are padded to whole vectors.
#[inline(always)]
fn affine<M: SimdBackend>(simd: M, x: &[M::Element], scale: &[f32], shift: &[f32], sums: &mut [f32]) {
    let columns = scale.len();
    let stride = columns.next_multiple_of(M::LANES);
    for at in simd.starts(columns) {
        let (scale, shift) = (simd.load_f32(&scale[at..]), simd.load_f32(&shift[at..]));
        for (row, sum) in x.chunks_exact(columns).zip(sums.chunks_exact_mut(stride)) {
            simd.store_f32(&mut sum[at..at + M::LANES], simd.load(&row[at..]).mul_add(scale, shift));
        }
    }
}

impl Kernel for &Affine {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, simd: M) -> Tensor {
        let layout = Layout::of(&self.x, self.scale.size()[0]);
        let columns = layout.columns;
        let activation = self.activation;
        let width = columns / activation.halves() as usize;
        let [scale, shift] = [&self.scale, &self.shift].map(values::<f32>);
        let size = [&self.x.size()[..self.x.dim() - 1], &[width as i64]].concat();
        let mut output = pool::tensor(&size, self.x.kind());
        threads::fold(
            layout
                .blocks(values::<M::Element>(&self.x), columns)
                .zip(layout.blocks_mut(values_mut(&mut output), width)),
            || layout.scratch::<M>(),
            |sums, _, ((run, x), output)| {
                simd.vectorize(
                    #[inline(always)]
                    || {
                        let [scale, shift] = [part(scale, run, columns), part(shift, run, columns)];
                        let Some(leak) = activation.leak() else {
                            affine(simd, x, scale, shift, sums);
                            return activation.forward_rows(simd, sums, width, output, &mut []);
                        };
                        for at in simd.starts(columns) {
                            let (scale, shift) = (simd.load_f32(&scale[at..]), simd.load_f32(&shift[at..]));
                            for (x, output) in x.chunks_exact(columns).zip(output.chunks_exact_mut(columns)) {
                                let normal = simd.load(&x[at..]).mul_add(scale, shift);
                                simd.store(&mut output[at..], normal.max(normal * leak));
                            }
                        }
                    },
                );
            },
        );
        output
    }
}

struct Layer {
    affine: Affine,
    over: Over,
    mean: Tensor,
    inverse_deviation: Tensor,
}

/// The layer and the gradient of its output. It gives those of `x`, and of each run's weight and bias.
struct Backward<'a>(&'a Layer, &'a Tensor);

impl Kernel for Backward<'_> {
    type Output = [Tensor; 3];

    fn run<M: SimdBackend>(self, simd: M) -> [Tensor; 3] {
        let Self(Layer { affine: layer, over, mean, inverse_deviation }, grad_output) = self;
        let layout = Layout::of(&layer.x, layer.scale.size()[0]);
        let columns = layout.columns;
        let width = last(grad_output);
        let activation = layer.activation;
        let [mean, scale, shift] = [mean, &layer.scale, &layer.shift].map(values::<f32>);
        let x = values::<M::Element>(&layer.x);
        let mut grad_x = pool::tensor(&layer.x.size(), layer.x.kind());

        // First the gradient of the normalised values, parked in `grad_x`, and its sums.
        let blocks = layout.blocks(x, columns).zip(layout.blocks(values::<M::Element>(grad_output), width));
        let blocks = blocks.zip(layout.blocks_mut(values_mut::<M::Element>(&mut grad_x), columns));
        let scratch = || {
            let again = vec![bytemuck::Zeroable::zeroed(); 2 * layout.block_rows * width];
            (Sums::new(layout), layout.scratch::<M>(), again)
        };
        let shares =
            threads::fold(blocks, scratch, |(sums, normal, again), _, (((run, x), (_, grad_output)), parked)| {
                let [mean, scale, shift] = [mean, scale, shift].map(|all| part(all, run, columns));
                simd.vectorize(
                    #[inline(always)]
                    || {
                        let leak = activation.leak();
                        if leak.is_none() {
                            let (output, gates) = again[..2 * grad_output.len()].split_at_mut(grad_output.len());
                            affine(simd, x, scale, shift, normal);
                            activation.forward_rows(simd, normal, width, output, gates);
                            activation.backward(simd, grad_output, width, [output, gates], parked);
                        }
                        for at in simd.starts(columns) {
                            let mean = simd.load_f32(&mean[at..]);
                            let (scale, shift) = (simd.load_f32(&scale[at..]), simd.load_f32(&shift[at..]));
                            let [mut plain, mut products] = [simd.splat(0.0); 2];
                            let rows = x.chunks_exact(columns).zip(parked.chunks_exact_mut(columns));
                            for ((x, parked), grad_output) in rows.zip(grad_output.chunks_exact(width)) {
                                let x = simd.load(&x[at..]);
                                let gradient = match leak {
                                    None => simd.load(&parked[at..]),
                                    Some(leak) => {
                                        let slope =
                                            simd.splat(1.0 - leak).where_positive(x.mul_add(scale, shift)) + leak;
                                        let gradient = simd.load(&grad_output[at..]) * slope;
                                        simd.store(&mut parked[at..], gradient);
                                        gradient
                                    }
                                };
                                plain = plain + gradient;
                                products = gradient.mul_add(x - mean, products);
                            }
                            sums.add(simd, layout, run, at, [plain, products]);
                        }
                    },
                );
            });
        let [grad_bias, centred] =
            Sums::totals(layout, shares.into_iter().map(|share| share.0)).map(|total| total.to_kind(Kind::Float));
        let grad_weight = centred * inverse_deviation;

        // Then through the statistics: grad_x = scale * gradient + (x - mean) * slope + offset.
        let pooled = |sums: Tensor| {
            let mean = (&layer.scale * sums).mean_dim(*over as i64, true, None) / -(layout.rows as f64);
            mean.expand_as(&layer.scale).contiguous()
        };
        let terms = [&grad_weight * inverse_deviation, grad_bias.shallow_clone()].map(pooled);
        let [slope, offset] = terms.each_ref().map(values::<f32>);
        threads::fold(
            layout.blocks(x, columns).zip(layout.blocks_mut(values_mut::<M::Element>(&mut grad_x), columns)),
            || (),
            |(), _, ((run, x), gradient)| {
                let [mean, scale, slope, offset] = [mean, scale, slope, offset].map(|all| part(all, run, columns));
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for at in simd.starts(columns) {
                            let mean = simd.load_f32(&mean[at..]);
                            let scale = simd.load_f32(&scale[at..]);
                            let (slope, offset) = (simd.load_f32(&slope[at..]), simd.load_f32(&offset[at..]));
                            for (x, gradient) in x.chunks_exact(columns).zip(gradient.chunks_exact_mut(columns)) {
                                let direct = simd.load(&gradient[at..]).mul_add(scale, offset);
                                simd.store(&mut gradient[at..], (simd.load(&x[at..]) - mean).mul_add(slope, direct));
                            }
                        }
                    },
                );
            },
        );
        [grad_x, grad_weight, grad_bias]
    }
}
