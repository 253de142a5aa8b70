//! The forward pass, one band of pixels at a time.

use tch::{Kind, Tensor};

use super::convolution::{Convolution, Shape};
use super::strips::Strips;
use super::{BAND, Finish, TapSum, Term, bands};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::Scratch;
use crate::backend::simd::{Kernel, SimdBackend};
use crate::backend::threads;
use crate::kernels::activation::cross_entropy;
use crate::kernels::matmul::Sums;
use crate::kernels::mixture::Loss;
use crate::kernels::{last, part, part_mut};

pub struct Forward<'a> {
    pub sum: &'a TapSum,
    pub finish: &'a Finish,
    pub recording: bool,
}

impl Kernel for Forward<'_> {
    /// The output, and what else the backward pass needs: the sigmoid gates, or the gradient of each loss.
    type Output = (Tensor, Tensor);

    fn run<M: SimdBackend>(self, simd: M) -> (Tensor, Tensor) {
        let Self { sum, finish, recording } = self;
        let (count, shape) = sum.shape();
        let strips = Strips::new(count, shape);
        let kind = sum.example().kind();
        let columns = shape.channels;
        let stride = columns.next_multiple_of(M::LANES);
        let (activation, mixture, targets, frames, groups) = match finish {
            Finish::Activate(activation) => (Some(*activation), None, &[][..], &[][..], 0),
            Finish::CrossEntropy(targets) => (None, None, values::<i64>(targets), &[][..], last(targets)),
            Finish::Mixture(targets) => {
                let frames = targets.frames.as_ref().map_or(&[][..], values::<f32>);
                (None, Some(targets.mixture), values::<i64>(&targets.images), frames, targets.nats_per_pixel())
            }
        };
        let width = activation.map_or(0, |activation| columns / activation.halves() as usize);
        let kept = if recording { columns - width } else { 0 };
        let mut output = sum.empty(width, kind);
        let mut nats = sum.empty(groups, Kind::Float);
        let mut saved = sum.empty(kept, kind);

        let terms: Vec<(Convolution, &[M::Element])> = (sum.terms.iter())
            .map(|Term { input, taps, weight }| {
                let shape = Shape { channels: last(input), ..strips.shape };
                (Convolution::new(simd, shape, taps, values(&weight.to_kind(kind).contiguous())), values(input))
            })
            .collect();
        let addends: Vec<&[M::Element]> = sum.addends.iter().map(values).collect();
        let biases = values::<f32>(&sum.bias);

        let parts = (strips.split(values_mut::<M::Element>(&mut output)))
            .zip(strips.split(values_mut::<f32>(&mut nats)))
            .zip(strips.split(values_mut::<M::Element>(&mut saved)));
        let scratch = || {
            (
                [1, BAND].map(|rows| Scratch::zeros(rows * stride)),
                Vec::from_iter(terms.iter().map(|_| Scratch::default())),
                mixture.map(|mixture| Loss::new(simd, mixture)),
            )
        };
        threads::fold(parts, scratch, |([start, sums], padded_strips, loss), strip, ((output, nats), saved)| {
            let (image, rows) = strips.locate(strip);
            let pixels = rows.len() * shape.width;
            let bias = part(biases, image % (biases.len() / columns), columns);
            start[..columns].copy_from_slice(bias);
            let inputs: Vec<&[f32]> = (terms.iter().zip(padded_strips))
                .map(|((convolution, input), scratch)| {
                    convolution.padded::<M>(part(input, image, input.len() / count), 0, rows.start, scratch)
                })
                .collect();
            let addends: Vec<_> = addends.iter().map(|addend| strips.rows_of(addend, image, rows.clone())).collect();
            let targets = strips.rows_of(targets, image, rows.clone());
            let frames = strips.rows_of(frames, image, rows.clone());
            for band in bands(pixels) {
                simd.vectorize(
                    #[inline(always)]
                    || {
                        let sums = &mut sums[..band.len() * stride];
                        // Whichever comes first starts from the bias.
                        let mut start = Some(&start[..]);
                        for addend in &addends {
                            let rows = &addend[band.start * columns..][..band.len() * columns];
                            add_to_rows(simd, rows, columns, Sums::from(start.take(), sums, stride));
                        }
                        let written =
                            [&output[band.start * width..band.end * width], &saved[band.start * kept..band.end * kept]];
                        for (k, ((convolution, _), input)) in terms.iter().zip(&inputs).enumerate() {
                            let sums = Sums::from(start.take(), sums, stride).fetching(written[k % 2]);
                            convolution.multiply(simd, input, band.clone(), sums);
                        }
                        if let Some(activation) = activation {
                            let output = &mut output[band.start * width..band.end * width];
                            let saved = &mut saved[band.start * kept..band.end * kept];
                            return activation.forward_rows(simd, sums, width, output, saved);
                        }
                        if let Some(loss) = loss {
                            let own = |length: usize| band.start * (length / pixels)..band.end * (length / pixels);
                            let targets = (&targets[own(targets.len())], &frames[own(frames.len())]);
                            let [in_nats, in_saved] = [own(nats.len()), own(saved.len())];
                            return loss.run(simd, sums, targets, &mut nats[in_nats], &mut saved[in_saved]);
                        }
                        for (pixel, sum) in band.clone().zip(sums.chunks_exact_mut(stride)) {
                            let saved = part_mut(saved, pixel, kept);
                            for group in 0..groups {
                                let target = targets[pixel * groups + group] as usize;
                                let logits = part_mut(sum, group, columns / groups);
                                let saved = part_mut(saved, group, kept / groups);
                                nats[pixel * groups + group] = cross_entropy(simd, logits, target, saved);
                            }
                        }
                    },
                );
            }
        });
        (if activation.is_some() { output } else { nats }, saved)
    }
}

/// Adds rows of `columns` values to `sums`.
#[inline(always)]
fn add_to_rows<M: SimdBackend>(simd: M, rows: &[M::Element], columns: usize, sums: Sums) {
    for (row, sum) in rows.chunks_exact(columns).zip(sums.values.chunks_exact_mut(sums.stride)) {
        for (at, sum) in simd.starts(columns).zip(sum.chunks_exact_mut(M::LANES)) {
            let before = simd.load_f32(sums.start.map_or(sum, |start| &start[at..at + M::LANES]));
            simd.store_f32(sum, before + simd.load(&row[at..]));
        }
    }
}
