//! The two recipes: sizes, optimisers and loss weights.

use serde::Deserialize;

use super::colour::Guidance;
use super::config::{Arch, Config, Text};
use crate::nn::Activation::{Glu, Identity, Leaky, Relu};
use crate::optim::{Schedule, Settings};
use crate::train::{Budget, Pace, Recipe, Run};

/// Fewer images than this count as a small set.
const SMALL_SET: usize = 4096;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub arch: Arch,
    pub recipe: Recipe,
    pub size: i64,
    pub augment: bool,
    /// The weight of StackGAN++'s colour consistency. The recipe's if absent.
    pub colour_consistency: Option<f64>,
    /// The weight of the fast generator's contrastive loss.
    pub matching_weight: Option<f64>,
}

impl Options {
    pub fn config(&self, text: Text) -> Config {
        let Self { arch, recipe, size, augment, .. } = *self;
        let (noise, condition, condition_activation, activation, widths, later_width, residuals) = match (recipe, arch)
        {
            (Recipe::Paper, Arch::V1) => (100, 128, Leaky, Relu, [1024, 512, 256, 128, 64], 128, size / 64),
            (Recipe::Paper, Arch::V2) => (100, 128, Glu, Glu, [1024, 512, 256, 128, 64], 32, 2),
            (Recipe::Fast, Arch::V1) => (48, 16, Identity, Relu, [192, 96, 64, 32, 16], 16, size / 64),
            (Recipe::Fast, Arch::V2) => (48, 16, Identity, Relu, [192, 96, 64, 32, 16], 16, 1),
        };
        Config {
            arch,
            recipe,
            size,
            text,
            noise,
            condition,
            augment,
            condition_activation,
            activation,
            widths,
            later_width,
            residuals,
        }
    }
}

pub struct Training {
    pub pace: Pace,
    pub generator: Settings,
    pub critics: Settings,
    pub divergence_weight: f64,
    pub colour_consistency: f64,
    pub colour_guidance: Option<Guidance>,
}

pub fn training(config: &Config, examples: usize, run: &Run) -> Training {
    let colour_consistency = if config.text.size().is_none() && config.recipe == Recipe::Paper { 50.0 } else { 0.0 };
    if config.recipe == Recipe::Paper {
        let (batch_size, schedule, average) = match config.arch {
            Arch::V1 => (64, Schedule::Halving { periods: 6 }, None),
            Arch::V2 => (24, Schedule::Constant, Some(0.01)),
        };
        let critics = Settings::adam(run.rate.unwrap_or(2e-4), [0.5, 0.999], schedule);
        let pace = run.pace(examples, batch_size, Budget::Epochs(600.0));
        return Training {
            pace,
            generator: Settings { average, ..critics },
            critics,
            divergence_weight: 2.0,
            colour_guidance: None,
            colour_consistency,
        };
    }
    let adam = |rate| Settings::adam(rate, [0.0, 0.99], Schedule::Trapezoid { warm_up: 50, decay: 0.3 });
    let rate = run.rate.unwrap_or(6e-4);
    let pace = run.pace(examples, if run.device.is_cuda() { 64 } else { 8 }, Budget::Steps(40_000));
    let generator = Settings { average: Some(0.05), ..adam(rate) };
    // The branches' losses add up, so the KL term grows with their number.
    let divergence_weight = 0.7 * if config.arch == Arch::V2 { config.sizes().len() as f64 } else { 1.0 };
    let colour_guidance = config.text.size().map(|_| Guidance { starts_on: examples < SMALL_SET });
    Training { pace, generator, critics: adam(3.0 * rate), divergence_weight, colour_consistency, colour_guidance }
}
