//! Batch norm over the last dimension, fused with the activation after it. Only the input is kept for the backward
//! pass, which computes the rest again.

use tch::{Kind, Tensor};

use super::activation::Activation;
use super::last;
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::{self, Scratch};
use crate::backend::simd::{Kernel, Machine, Target};
use crate::backend::{shim, threads};

/// Rows in one item of parallel work: about 4,096 values, few enough to sum in f32 and to stay in cache.
fn block_rows(columns: usize) -> usize {
    (4096 / columns).max(1)
}

/// `activation((x - mean) * inverse_deviation * weight + bias)`, with statistics taken from `x` itself.
/// Also returns the mean and the biased variance.
pub fn normalise(
    target: Target,
    x: &Tensor,
    weight: &Tensor,
    bias: &Tensor,
    activation: Activation,
    eps: f64,
) -> [Tensor; 3] {
    let x = x.contiguous();
    let (layer, output, [mean, variance]) = tch::no_grad(|| {
        let [mean, variance] = target.run(Moments(&x));
        let inverse_deviation = (&variance + eps).rsqrt();
        let scale = weight * &inverse_deviation;
        let layer = Layer {
            x: x.detach(),
            shift: bias - &mean * &scale,
            mean: mean.shallow_clone(),
            inverse_deviation,
            scale,
            activation,
        };
        let output = target.run(&layer);
        (layer, output, [mean, variance])
    });
    if shim::is_recording(&[&x, weight, bias]) {
        shim::record(&output, &[&x, weight, bias], move |upstream, _| {
            target.run(Backward(&layer, &upstream.contiguous()))
        });
    }
    [output, mean, variance]
}

/// Column sums of `a - centre` and of `(a - centre) * (b - centre of b)`, kept in f64 between blocks.
struct Sums(Vec<[f64; 2]>);

impl Sums {
    fn new(columns: usize) -> Self {
        Self(vec![[0.0; 2]; columns])
    }

    /// Each operand is a block of rows and the row to subtract from them.
    #[inline(always)]
    fn add<M: Machine>(&mut self, machine: M, a: (&[M::Element], &[f32]), b: (&[M::Element], &[f32])) {
        let columns = self.0.len();
        for at in machine.starts(columns) {
            let (centre_a, centre_b) = (machine.load_f32(&a.1[at..]), machine.load_f32(&b.1[at..]));
            let (mut plain, mut product) = (machine.splat(0.0), machine.splat(0.0));
            for (a, b) in a.0.chunks_exact(columns).zip(b.0.chunks_exact(columns)) {
                let a = machine.load(&a[at..]) - centre_a;
                (plain, product) = (plain + a, a.mul_add(machine.load(&b[at..]) - centre_b, product));
            }
            let mut lanes = [[0.0; 16]; 2];
            machine.store_f32(&mut lanes[0], plain);
            machine.store_f32(&mut lanes[1], product);
            for (lane, sums) in self.0[at..].iter_mut().take(M::LANES).enumerate() {
                *sums = [sums[0] + f64::from(lanes[0][lane]), sums[1] + f64::from(lanes[1][lane])];
            }
        }
    }

    /// The two totals over all threads, in f64.
    fn totals(shares: impl Iterator<Item = Self>) -> [Tensor; 2] {
        let shares: Vec<Tensor> = shares.map(|share| Tensor::from_slice(share.0.as_flattened())).collect();
        let totals = Tensor::stack(&shares, 0).sum_dim_intlist(0, false, None).view([-1, 2]);
        [totals.select(1, 0), totals.select(1, 1)]
    }
}

struct Moments<'a>(&'a Tensor);

impl Kernel for Moments<'_> {
    type Output = [Tensor; 2];

    fn run<M: Machine>(self, machine: M) -> [Tensor; 2] {
        let (x, columns) = (values::<M::Element>(self.0), last(self.0));
        // Centring on the first row keeps the variance exact when the mean is far from zero.
        let first = self.0.view([-1, columns as i64]).get(0).to_kind(Kind::Float);
        let centre = values::<f32>(&first);
        let shares = threads::fold(
            x.chunks(block_rows(columns) * columns),
            || Sums::new(columns),
            |sums, _, block| {
                machine.vectorize(
                    #[inline(always)]
                    || sums.add(machine, (block, centre), (block, centre)),
                );
            },
        );
        let [offset, square] = Sums::totals(shares.into_iter()).map(|total| total / (x.len() / columns) as f64);
        [&offset + &first, (square - offset.square()).relu()].map(|moment| moment.to_kind(Kind::Float))
    }
}

struct Layer {
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    /// The normalised value is `x * scale + shift`.
    scale: Tensor,
    shift: Tensor,
    activation: Activation,
}

/// `row * scale + shift` for each row of `x`, into rows that are padded to whole vectors.
#[inline(always)]
fn affine<M: Machine>(machine: M, x: &[M::Element], scale: &[f32], shift: &[f32], sums: &mut [f32]) {
    let (columns, stride) = (scale.len(), scale.len().next_multiple_of(M::LANES));
    for at in machine.starts(columns) {
        let (scale, shift) = (machine.load_f32(&scale[at..]), machine.load_f32(&shift[at..]));
        for (row, sum) in x.chunks_exact(columns).zip(sums.chunks_exact_mut(stride)) {
            machine.store_f32(&mut sum[at..at + M::LANES], machine.load(&row[at..]).mul_add(scale, shift));
        }
    }
}

impl Kernel for &Layer {
    type Output = Tensor;

    fn run<M: Machine>(self, machine: M) -> Tensor {
        let (columns, activation) = (last(&self.x), self.activation);
        let (width, rows) = (columns / activation.halves() as usize, block_rows(columns));
        let (scale, shift) = (values::<f32>(&self.scale), values::<f32>(&self.shift));
        let size = [&self.x.size()[..self.x.dim() - 1], &[width as i64]].concat();
        let mut output = pool::tensor(&size, self.x.kind());
        let blocks =
            values::<M::Element>(&self.x).chunks(rows * columns).zip(values_mut(&mut output).chunks_mut(rows * width));
        threads::fold(
            blocks,
            || Scratch::dirty(rows * columns.next_multiple_of(M::LANES)),
            |sums, _, (x, output)| {
                machine.vectorize(
                    #[inline(always)]
                    || {
                        affine(machine, x, scale, shift, sums);
                        activation.forward_rows(machine, sums, width, output, &mut []);
                    },
                );
            },
        );
        output
    }
}

/// The layer and its upstream gradient.
struct Backward<'a>(&'a Layer, &'a Tensor);

impl Kernel for Backward<'_> {
    type Output = Vec<Option<Tensor>>;

    fn run<M: Machine>(self, machine: M) -> Vec<Option<Tensor>> {
        let Self(layer, upstream) = self;
        let (columns, width, activation) = (last(&layer.x), last(upstream), layer.activation);
        let [mean, scale, shift] = [&layer.mean, &layer.scale, &layer.shift].map(values::<f32>);
        let (x, upstream, rows) = (values::<M::Element>(&layer.x), values::<M::Element>(upstream), block_rows(columns));
        let (mut of_x, origin) = (pool::tensor(&layer.x.size(), layer.x.kind()), vec![0.0; columns]);

        // First the gradient of the normalised values, parked in `of_x`, and its sums.
        let blocks = x.chunks(rows * columns).zip(values_mut::<M::Element>(&mut of_x).chunks_mut(rows * columns));
        let scratch = || {
            let again = vec![bytemuck::Zeroable::zeroed(); 2 * rows * width];
            (Sums::new(columns), Scratch::dirty(rows * columns.next_multiple_of(M::LANES)), again)
        };
        let shares = threads::fold(blocks, scratch, |(sums, normal, again), block, (x, gradient)| {
            machine.vectorize(
                #[inline(always)]
                || {
                    let count = x.len() / columns * width;
                    let (output, openings) = again[..2 * count].split_at_mut(count);
                    if activation != Activation::Identity {
                        affine(machine, x, scale, shift, normal);
                        activation.forward_rows(machine, normal, width, output, openings);
                    }
                    let upstream = &upstream[block * rows * width..][..count];
                    activation.backward(machine, upstream, width, [output, openings], gradient);
                    sums.add(machine, (gradient, &origin), (x, mean));
                },
            );
        });
        let [of_bias, centred] =
            Sums::totals(shares.into_iter().map(|share| share.0)).map(|total| total.to_kind(Kind::Float));
        let of_weight = centred * &layer.inverse_deviation;

        // Then through the statistics: of_x = scale * (gradient + (x - mean) * slope + offset).
        let share = -(columns as f64) / x.len() as f64;
        let (slope, offset) = (&of_weight * &layer.inverse_deviation * share, &of_bias * share);
        let (slope, offset) = (values::<f32>(&slope), values::<f32>(&offset));
        let blocks = x.chunks(rows * columns).zip(values_mut::<M::Element>(&mut of_x).chunks_mut(rows * columns));
        threads::fold(
            blocks,
            || (),
            |(), _, (x, gradient)| {
                machine.vectorize(
                    #[inline(always)]
                    || {
                        for at in machine.starts(columns) {
                            let (mean, scale) = (machine.load_f32(&mean[at..]), machine.load_f32(&scale[at..]));
                            let (slope, offset) = (machine.load_f32(&slope[at..]), machine.load_f32(&offset[at..]));
                            for (x, gradient) in x.chunks_exact(columns).zip(gradient.chunks_exact_mut(columns)) {
                                let total = (machine.load(&x[at..]) - mean)
                                    .mul_add(slope, machine.load(&gradient[at..]) + offset);
                                machine.store(&mut gradient[at..], total * scale);
                            }
                        }
                    },
                );
            },
        );
        vec![Some(of_x), Some(of_weight), Some(of_bias)]
    }
}
