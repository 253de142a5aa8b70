//! The masked layer: natively fused on the CPU, and in plain tensor operations as its reference and elsewhere.

use tch::{Kind, Tensor};

use super::{activate, constant, dense_convolution, native};
pub use crate::kernels::tap_sum::{Finish, TapSum, Term};
use crate::kernels::{Reach, Tap};

pub fn evaluate(sum: TapSum, finish: Finish) -> Tensor {
    match native(sum.example()) {
        Some(target) => sum.run_on(target, finish),
        None => reference(&sum, &finish),
    }
}

fn reference(sum: &TapSum, finish: &Finish) -> Tensor {
    let bias = sum.bias.to_kind(sum.example().kind()).unsqueeze(1).unsqueeze(1);
    let parts = sum.terms.iter().map(convolve).chain(sum.addends.iter().map(Tensor::shallow_clone));
    let total = parts.fold(bias, |total, part| part + total);
    match finish {
        Finish::Activate(activation) => activate(*activation, &total),
        Finish::CrossEntropy(targets) => {
            let logits = total.reshape([&targets.size()[..], &[-1]].concat());
            -logits.log_softmax(-1, Kind::Float).gather(-1, &targets.unsqueeze(-1), false).squeeze_dim(-1)
        }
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
    dense_convolution(&input.constant_pad_nd([0, 0, left, right, top, bottom]), &kernel, [1, 0, dilation], false)
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::nn::testing;
    use crate::random::{self, Purpose};

    /// The output and every gradient of a random layer of awkward sizes.
    fn results(case: u64, kind: Kind, run: impl Fn(TapSum, Finish) -> Tensor) -> Vec<Tensor> {
        let rng = &mut random::stream(case, Purpose::Step, 0);
        let [n, h, w, half] = [4, 13, 31, 50].map(|most| rng.random_range(1..=most));
        let mut leaves = testing::Leaves::default();
        let terms: Vec<Term> = (0..case % 3)
            .map(|_| {
                let (inputs, spread) = (rng.random_range(1..40), rng.random_range(0..3));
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
    fn native_values_and_gradients_match_the_reference_on_every_machine() {
        testing::compare_machines(|case, kind, target| {
            results(case, kind, |sum, finish| match target {
                Some(target) => sum.run_on(target, finish),
                None => reference(&sum, &finish),
            })
        });
    }
}
