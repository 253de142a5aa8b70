//! The discretised logistic mixture of PixelCNN++, for any number of colours and levels.
//!
//! A pixel's outputs are rows of `components` values: the mixture's logits, a mean for each colour, a log-scale for
//! each colour, then a coefficient for each (colour, earlier colour). Values are scaled to [-1, 1].

use tch::{Kind, Tensor};

pub const LEAST_LOG_SCALE: f64 = -7.0;

#[derive(Clone, Copy)]
pub struct Mixture {
    pub components: i64,
    pub colours: i64,
    pub levels: i64,
}

impl Mixture {
    pub fn outputs(self) -> i64 {
        self.coefficient_row(self.colours, 0) * self.components
    }

    pub fn mean_row(self, colour: i64) -> i64 {
        1 + colour
    }

    pub fn log_scale_row(self, colour: i64) -> i64 {
        1 + self.colours + colour
    }

    pub fn coefficient_row(self, colour: i64, earlier: i64) -> i64 {
        1 + 2 * self.colours + colour * (colour - 1) / 2 + earlier
    }

    /// Half the distance between two scaled values.
    pub fn half_bin(self) -> f64 {
        1.0 / (self.levels - 1) as f64
    }

    fn scaled(self, values: &Tensor) -> Tensor {
        values.to_kind(Kind::Float) * (2.0 * self.half_bin()) - 1.0
    }

    /// Each component's log-probability of `value` `[.., 1]` for `colour`, given the earlier colours in `values`.
    fn component_log_probs(self, rows: &[Tensor], values: &[Tensor], colour: i64, value: &Tensor) -> Tensor {
        let row = |index: i64| &rows[index as usize];
        let mean =
            (0..colour).zip(values).fold(row(self.mean_row(colour)).shallow_clone(), |mean, (earlier, known)| {
                mean.addcmul(&row(self.coefficient_row(colour, earlier)).tanh(), &self.scaled(known))
            });
        let inverse_scale = (-row(self.log_scale_row(colour)).clamp_min(LEAST_LOG_SCALE)).exp();
        let middle = (self.scaled(value) - mean) * &inverse_scale;
        let half = inverse_scale * self.half_bin();
        // sigmoid(b) - sigmoid(a) = sigmoid(b) * sigmoid(-a) * (1 - e^(a - b)), which has no cancellation.
        // An edge bin takes its tail: the lowest keeps only the first factor, and the highest only the second.
        let (has_lower, has_upper) = (value.gt(0).to_kind(Kind::Float), value.lt(self.levels - 1).to_kind(Kind::Float));
        let width = (-(&half * -2.0).expm1()).clamp_min(1e-30).log();
        (&middle + &half).log_sigmoid() * &has_upper
            + (half - middle).log_sigmoid() * &has_lower
            + width * (has_lower * has_upper)
    }

    /// The log joint probability of each component and the first 0, 1, ... `values.len()` colours.
    fn joints(self, rows: &[Tensor], values: &[Tensor]) -> Vec<Tensor> {
        let mut joints = vec![rows[0].log_softmax(-1, Kind::Float)];
        for (colour, value) in values.iter().enumerate() {
            joints.push(&joints[colour] + self.component_log_probs(rows, values, colour as i64, value));
        }
        joints
    }

    /// The nats of each sub-pixel of `images` `[.., colours]`, given the earlier colours of its pixel.
    pub fn nats(self, outputs: &Tensor, images: &Tensor) -> Tensor {
        let joints = self.joints(&outputs.split(self.components, -1), &images.split(1, -1));
        let evidence = Tensor::stack(&joints, -2).logsumexp(-1, false);
        evidence.narrow(-1, 0, self.colours) - evidence.narrow(-1, 1, self.colours)
    }

    /// `[.., levels]` logits of `colour`, given the earlier colours in `images`.
    pub fn logits(self, outputs: &Tensor, images: &Tensor, colour: i64) -> Tensor {
        let rows = outputs.unsqueeze(-2).split(self.components, -1);
        let known = &images.unsqueeze(-2).split(1, -1)[..colour as usize];
        let candidates = Tensor::arange(self.levels, (Kind::Int64, outputs.device())).unsqueeze(1);
        (&self.joints(&rows, known)[known.len()] + self.component_log_probs(&rows, known, colour, &candidates))
            .logsumexp(-1, false)
    }
}
