//! Conditioning Augmentation: the condition is drawn from a normal distribution that the caption's embedding sets,
//! so that a few captions cover a smooth region.

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::config::Config;
use crate::error::{Result, ensure_within};
use crate::model::Network;
use crate::nn::dense::Linear;
use crate::nn::params::{Init, Scope};
use crate::nn::{Activation, activate};

pub struct Augmentation {
    linear: Linear,
    activation: Activation,
    is_on: bool,
}

/// Each `[N, condition]`.
pub struct Condition {
    pub value: Tensor,
    pub mean: Tensor,
    log_variance: Option<Tensor>,
}

/// Of the layer on its own, outside any generator.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sizes {
    inputs: i64,
    outputs: i64,
}

impl Network for Augmentation {
    const KIND: &str = "conditioning-augmentation";
    type Config = Sizes;

    fn new(&Sizes { inputs, outputs }: &Sizes, scope: &Scope) -> Result<Self> {
        ensure_within("inputs", inputs, 1, 65_536)?;
        ensure_within("outputs", outputs, 1, 65_536)?;
        Ok(Self { linear: Linear::new(scope, inputs, 2 * outputs)?, activation: Activation::Identity, is_on: true })
    }
}

impl Augmentation {
    pub fn inputs(&self) -> i64 {
        self.linear.weight.size()[0]
    }

    pub fn of_generator(scope: &Scope, config: &Config, embedding: i64, init: Init) -> Result<Self> {
        let activation = config.condition_activation;
        let linear = Linear::with_init(scope, embedding, 2 * config.condition * activation.halves(), init)?;
        Ok(Self { linear, activation, is_on: config.augment })
    }

    /// Starts with little noise around a mean that already follows the caption, so that the generator heeds it early.
    pub fn start_narrow(&self) {
        let [weights, biases] = [&self.linear.weight, &self.linear.bias].map(|both| both.chunk(2, -1));
        let _ = weights[0].shallow_clone().g_mul_scalar_(2.5);
        let _ = weights[1].shallow_clone().zero_();
        let _ = biases[1].shallow_clone().fill_(-2.0);
    }

    /// The mean and the standard deviation that `forward` draws with.
    pub fn distribution(&self, embeddings: &Tensor) -> [Tensor; 2] {
        let Condition { mean, log_variance, .. } = self.forward(embeddings, &embeddings.narrow(1, 0, 1).zeros_like());
        let deviation = log_variance.map_or_else(|| mean.zeros_like(), |log_variance| (log_variance * 0.5).exp());
        [mean, deviation]
    }

    /// `noise` is standard normal.
    pub fn forward(&self, embeddings: &Tensor, noise: &Tensor) -> Condition {
        let both = activate(self.activation, &self.linear.forward(embeddings));
        let [mean, log_variance] = both.chunk(2, 1).try_into().expect("two halves");
        if !self.is_on {
            return Condition { value: mean.shallow_clone(), mean, log_variance: None };
        }
        Condition { value: mean.addcmul(&(&log_variance * 0.5).exp(), noise), mean, log_variance: Some(log_variance) }
    }
}

impl Condition {
    /// The KL divergence from the standard normal. As in the official code, it is the mean over the batch and the
    /// dimensions, not their sum.
    pub fn divergence(&self) -> Option<Tensor> {
        self.log_variance
            .as_ref()
            .map(|log_variance| (self.mean.square() + log_variance.expm1() - log_variance).mean(None) * 0.5)
    }
}
