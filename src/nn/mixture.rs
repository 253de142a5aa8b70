//! The logistic mixture in tensor operations: the reference of its native loss and draws, and the path elsewhere.

use tch::{Kind, Tensor};

use crate::backend::shim;
use crate::backend::simd::InstructionSet;
use crate::kernels::mixture::LEAST_LOG_SCALE;
pub use crate::kernels::mixture::{Mixture, Targets};
use crate::kernels::mixture_levels::AllLevels;

/// The mixtures of some pixels.
pub struct Mixtures {
    mixture: Mixture,
    /// Each `[.., components]`.
    rows: Vec<Tensor>,
    /// Each `[.., 1]`: the colours' centres, and then the unit.
    frame: Vec<Tensor>,
}

impl Mixtures {
    /// `outputs` are `[.., outputs]`, and `frames` are `[.., colours + 1]` for a residual mixture.
    pub fn new(mixture: Mixture, outputs: &Tensor, frames: Option<&Tensor>) -> Self {
        let outputs = outputs.to_kind(super::exact(outputs.kind()));
        let whole_range =
            || Tensor::full([mixture.colours + 1], f64::from(mixture.half_range()), (outputs.kind(), outputs.device()));
        let frames = frames.map_or_else(whole_range, |frames| frames.to_kind(outputs.kind()));
        Self { mixture, rows: outputs.split(mixture.components, -1), frame: frames.split(1, -1) }
    }

    fn row(&self, index: i64) -> &Tensor {
        &self.rows[index as usize]
    }

    fn unit(&self) -> &Tensor {
        &self.frame[self.mixture.colours as usize]
    }

    fn in_frame(&self, colour: i64, levels: &Tensor) -> Tensor {
        (levels - &self.frame[colour as usize]) / self.unit()
    }

    /// Each component's mean and inverse scale in the frame, for `colour` given the earlier colours in `values`.
    fn logistics(&self, values: &[Tensor], colour: i64) -> [Tensor; 2] {
        let mixture = self.mixture;
        let mut mean = self.row(mixture.mean_row(colour)).shallow_clone();
        for (earlier, known) in (0..colour).zip(values) {
            let coefficient = self.row(mixture.coefficient_row(colour, earlier));
            let known = self.in_frame(earlier, known);
            mean = match mixture.is_residual {
                true => mean.addcmul(coefficient, &(known - self.row(mixture.mean_row(earlier)))),
                false => mean.addcmul(&coefficient.tanh(), &known),
            };
        }
        let inverse_scale = (-self.row(mixture.log_scale_row(colour)).clamp_min(LEAST_LOG_SCALE)).exp();
        [mean, inverse_scale]
    }

    /// Each component's log-probability of `value` `[.., 1]` for `colour`, given the earlier colours in `values`.
    fn component_log_probs(&self, values: &[Tensor], colour: i64, value: &Tensor) -> Tensor {
        let [mean, inverse_scale] = self.logistics(values, colour);
        let middle = (self.in_frame(colour, value) - mean) * &inverse_scale;
        let half = inverse_scale * 0.5 / self.unit();
        // sigmoid(b) - sigmoid(a) = sigmoid(b) * sigmoid(-a) * (1 - e^(a - b)), which has no cancellation.
        // An edge bin takes its tail: the lowest keeps only the first factor, and the highest only the second.
        let has_lower = value.gt(0).to_kind(half.kind());
        let has_upper = value.lt(self.mixture.levels - 1).to_kind(half.kind());
        let width = (-(&half * -2.0).expm1()).clamp_min(1e-30).log();
        (&middle + &half).log_sigmoid() * &has_upper
            + (half - middle).log_sigmoid() * &has_lower
            + width * (has_lower * has_upper)
    }

    /// The log joint probability of each component and the first 0, 1, ... `values.len()` colours.
    fn joints(&self, values: &[Tensor]) -> Vec<Tensor> {
        let mut joints = vec![self.rows[0].log_softmax(-1, None)];
        for (colour, value) in values.iter().enumerate() {
            joints.push(&joints[colour] + self.component_log_probs(values, colour as i64, value));
        }
        joints
    }

    /// The nats of each sub-pixel of `images` `[.., colours]`, given the earlier colours of its pixel.
    pub fn nats(&self, images: &Tensor) -> Tensor {
        let colours = self.mixture.colours;
        let evidence = Tensor::stack(&self.joints(&images.split(1, -1)), -2).logsumexp(-1, false);
        evidence.narrow(-1, 0, colours) - evidence.narrow(-1, 1, colours)
    }

    /// `[.., levels]` logits of `colour`, given the earlier colours in `images`.
    pub fn logits(&self, images: &Tensor, colour: i64) -> Tensor {
        // The kernel has no backward pass.
        let isa = super::native(self.row(0)).filter(|_| !shim::is_recording(&[self.row(0)]));
        self.logits_on(isa, images, colour)
    }

    /// Natively on `isa`, or else in tensor operations.
    pub fn logits_on(&self, isa: Option<InstructionSet>, images: &Tensor, colour: i64) -> Tensor {
        if let Some(isa) = isa {
            let known = &images.split(1, -1)[..colour as usize];
            let [mean, inverse_scale] = self.logistics(known, colour);
            return isa.run(AllLevels {
                log_weights: self.joints(known)[known.len()].contiguous(),
                means: (mean * self.unit() + &self.frame[colour as usize]).contiguous(),
                inverse_scales: (inverse_scale / self.unit()).contiguous(),
                levels: self.mixture.levels as usize,
            });
        }
        let for_each_level = |parts: &[Tensor]| parts.iter().map(|part| part.unsqueeze(-2)).collect();
        let wide = Self { mixture: self.mixture, rows: for_each_level(&self.rows), frame: for_each_level(&self.frame) };
        let known = &images.unsqueeze(-2).split(1, -1)[..colour as usize];
        let candidates = Tensor::arange(self.mixture.levels, (Kind::Int64, images.device())).unsqueeze(1);
        (&wide.joints(known)[known.len()] + wide.component_log_probs(known, colour, &candidates)).logsumexp(-1, false)
    }
}

impl Targets {
    /// Under a layer's `outputs`.
    pub fn nats(&self, outputs: &Tensor) -> Tensor {
        let nats = Mixtures::new(self.mixture, outputs, self.frames.as_ref()).nats(&self.images);
        if self.by_colour { nats } else { nats.sum_dim_intlist(-1, true, None) }
    }
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::nn::{neighbourhood, testing};
    use crate::random::{self, Purpose};

    #[test]
    fn native_logits_match_the_reference_on_every_instruction_set() {
        testing::compare_instruction_sets(|case, kind, isa| {
            let rng = &mut random::stream(case, Purpose::Step, 0);
            let [n, h, w, colours, components] = [2, 4, 5, 4, 11].map(|most| rng.random_range(1..=most));
            let levels = [2, 21, 256][case as usize % 3];
            let mixture = Mixture { components, colours, levels, is_residual: case % 2 == 0 };
            let images = random::integers(rng, n * h * w * colours, levels).view([n, h, w, colours]);
            let frames = mixture.is_residual.then(|| neighbourhood::describe(&images, levels, Kind::Float).frames);
            let outputs = testing::Leaves::default().normal(rng, &[n, h, w, mixture.outputs()], 2.0, kind).detach();
            let mixtures = Mixtures::new(mixture, &outputs, frames.as_ref());
            (0..colours).map(|colour| mixtures.logits_on(isa, &images, colour)).collect()
        });
    }
}
