//! The masked layer: natively fused on the CPU, and in plain tensor operations as its reference and elsewhere.

use std::env;

use tch::{Device, Kind, Tensor};

use super::{activate, constant, dense_convolution, native};
use crate::backend::cuda;
use crate::kernels::strided::Direction;
pub use crate::kernels::tap_sum::{Finish, TapSum, Term};
use crate::kernels::{Reach, Tap, fused};

pub fn evaluate(sum: TapSum, finish: Finish) -> Tensor {
    if let Some(isa) = native(sum.example()) {
        return sum.run_on(isa, finish);
    }
    match sum.example().device() {
        // The kernel has not yet run on a GPU, so it is opt-in.
        Device::Cuda(index)
            if sum.example().kind() != Kind::Double
                && !matches!(finish, Finish::Mixture(_))
                && env::var("PIXELRS_CUDA_KERNELS").is_ok_and(|on| on == "1") =>
        {
            let program = cuda::on_gpu(fused::SOURCE, index).unwrap_or_else(|error| panic!("{error}"));
            fused::finish(program, parts(&sum).collect(), &sum.bias, &finish)
        }
        _ => reference(&sum, &finish),
    }
}

fn parts(sum: &TapSum) -> impl Iterator<Item = Tensor> {
    sum.terms.iter().map(convolve).chain(sum.addends.iter().map(Tensor::shallow_clone))
}

fn reference(sum: &TapSum, finish: &Finish) -> Tensor {
    let bias = sum.bias.to_kind(sum.example().kind()).unsqueeze(1).unsqueeze(1);
    let total = parts(sum).fold(bias, |total, part| part + total);
    match finish {
        Finish::Activate(activation) => activate(*activation, &total),
        Finish::CrossEntropy(targets) => {
            let logits = total.reshape([&targets.size()[..], &[-1]].concat());
            -logits.log_softmax(-1, Kind::Float).gather(-1, &targets.unsqueeze(-1), false).squeeze_dim(-1)
        }
        Finish::Mixture(targets) => targets.nats(&total),
    }
}

/// A dense convolution over the smallest dilated rectangle that holds the taps.
fn convolve(Term { input, taps, weight }: &Term) -> Tensor {
    let weight = weight.to_kind(input.kind());
    if taps == &[Tap::CENTRE] {
        return input.matmul(&weight.get(0));
    }
    let dilation = (1..=taps.iter().map(|tap| tap.dy.abs().max(tap.dx.abs())).max().unwrap_or(1))
        .rfind(|step| taps.iter().all(|tap| tap.dy % step == 0 && tap.dx % step == 0))
        .unwrap_or(1);
    let Reach { top, bottom, left, right } = Reach::of(taps);
    let [top, bottom, left, right] = [top, bottom, left, right].map(|reach| reach as i64);
    let (rows, columns) = ((top + bottom) / dilation + 1, (left + right) / dilation + 1);
    let places: Vec<i64> =
        taps.iter().map(|tap| (top + tap.dy) / dilation * columns + (left + tap.dx) / dilation).collect();
    let (_, inputs, outputs) = weight.size3().expect("weights have three dimensions");
    let kernel = Tensor::zeros([rows * columns, inputs, outputs], (weight.kind(), weight.device()))
        .index_copy(0, &constant::indices(&places, weight.device()), &weight)
        .view([rows, columns, inputs, outputs]);
    dense_convolution(
        &input.constant_pad_nd([0, 0, left, right, top, bottom]),
        &kernel,
        [1, 0, dilation],
        Direction::Direct,
    )
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::nn::mixture::{Mixture, Targets};
    use crate::nn::{neighbourhood, testing};
    use crate::random::{self, Purpose};

    /// The output and every gradient of a random layer of awkward sizes.
    fn results(case: u64, kind: Kind, run: impl Fn(TapSum, Finish) -> Tensor) -> Vec<Tensor> {
        let rng = &mut random::stream(case, Purpose::Step, 0);
        let [n, h, w, half] = [4, 13, 31, 50].map(|most| rng.random_range(1..=most));
        // Large images are cut into strips, however many threads there are.
        let [n, h, w] = if case % 7 == 1 { [n.min(2), h + 30, w + 140] } else { [n, h, w] };
        let mut leaves = testing::Leaves::default();
        let terms: Vec<Term> = (0..case % 3)
            .map(|_| {
                let inputs = rng.random_range(1..40);
                let spread = rng.random_range(0..3);
                let window = (-2..=1).flat_map(|dy| (-2..=2).map(move |dx| Tap { dy: dy * spread, dx: dx * spread }));
                let mut taps: Vec<Tap> = window.filter(|&tap| tap != Tap::CENTRE && rng.random_bool(0.5)).collect();
                taps.push(Tap::CENTRE);
                let count = taps.len() as i64;
                let weight =
                    leaves.normal(rng, &[count, inputs, 2 * half], ((count * inputs) as f64).powf(-0.5), Kind::Float);
                Term { input: leaves.normal(rng, &[n, h, w, inputs], 1.0, kind), taps, weight }
            })
            .collect();
        let addends = (0..rng.random_range(usize::from(terms.is_empty())..3))
            .map(|_| leaves.normal(rng, &[n, h, w, 2 * half], 1.0, kind))
            .collect();
        let bias = leaves.normal(rng, &[if case % 5 < 2 { 1 } else { n }, 2 * half], 1.0, Kind::Float);
        let finish = match testing::ACTIVATIONS.get(case as usize / 3 % 6) {
            Some(&activation) => Finish::Activate(activation),
            None => Finish::CrossEntropy(random::integers(rng, n * h * w * 2, half).view([n, h, w, 2])),
        };
        leaves.with_gradients(run(TapSum { terms, addends, bias }, finish), rng)
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn the_cuda_kernel_matches_the_reference_on_the_host() {
        enum Path {
            Fused,
            Reference,
        }
        let results = |case: u64, kind, path: Path| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let mut leaves = testing::Leaves::default();
            let [n, h, w, half] = [3, 4, 5, 40].map(|most| rng.random_range(1..=most));
            let half = if case.is_multiple_of(3) { 8 * half } else { half };
            let addends = (0..=case % 5).map(|_| leaves.normal(rng, &[n, h, w, 2 * half], 1.0, kind)).collect();
            let bias = leaves.normal(rng, &[if case % 7 < 3 { 1 } else { n }, 2 * half], 1.0, Kind::Float);
            let finish = match fused::ACTIVATIONS.get(case as usize % 4) {
                Some(&activation) => Finish::Activate(activation),
                None => Finish::CrossEntropy(random::integers(rng, n * h * w * 2, half).view([n, h, w, 2])),
            };
            let program = cuda::on_host::OnHost { source: fused::SOURCE, threads: None, backwards: case % 8 < 4 };
            let output = match path {
                Path::Fused => fused::finish(std::sync::Arc::new(program), addends, &bias, &finish),
                Path::Reference => reference(&TapSum { terms: Vec::new(), addends, bias }, &finish),
            };
            leaves.with_gradients(output, rng)
        };
        for case in 0..60 {
            let expected = results(case, Kind::Double, Path::Reference);
            testing::assert_close(case, &results(case, Kind::Float, Path::Fused), &expected, 1e-5);
            // In bf16, a fifth part is rounded as it joins the fourth, which can move a ReLU across its kink.
            if case % 20 != 9 {
                testing::assert_close(case, &results(case, Kind::BFloat16, Path::Fused), &expected, 1e-2);
            }
        }
    }

    #[test]
    fn the_native_mixture_loss_matches_the_reference_on_every_instruction_set() {
        testing::compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let [n, h, w, colours, components] = [3, 9, 31, 4, 20].map(|most| rng.random_range(1..=most));
            let levels = [2, 7, 256][case as usize % 3];
            let mixture = Mixture { components, colours, levels, is_residual: case % 2 == 0 };
            let images = random::integers(rng, n * h * w * colours, levels).view([n, h, w, colours]);
            let frames = mixture.is_residual.then(|| neighbourhood::describe(&images, levels, Kind::Float).frames);
            let mut leaves = testing::Leaves::default();
            let addends = vec![leaves.normal(rng, &[n, h, w, mixture.outputs()], 0.7, kind)];
            let bias = leaves.normal(rng, &[1, mixture.outputs()], 0.3, Kind::Float);
            let sum = TapSum { terms: Vec::new(), addends, bias };
            let finish = Finish::Mixture(Targets { mixture, images, frames, by_colour: false });
            let nats = match isa {
                Some(isa) => sum.run_on(isa, finish),
                None => reference(&sum, &finish),
            };
            leaves.with_gradients(nats, rng)
        });
    }

    #[test]
    fn native_values_and_gradients_match_the_reference_on_every_instruction_set() {
        testing::compare_instruction_sets(|case, kind, isa| {
            results(case, kind, |sum, finish| match isa {
                Some(isa) => sum.run_on(isa, finish),
                None => reference(&sum, &finish),
            })
        });
    }
}
