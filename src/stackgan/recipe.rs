//! The two recipes: sizes, optimisers and loss weights.

use serde::{Deserialize, Serialize};

use super::colour::Guidance;
use super::config::{Arch, Config, Size, Text};
use crate::error::{Result, ensure};
use crate::nn::Activation::{Glu, Identity, Leaky, Relu};
use crate::optim::{Schedule, Settings};
use crate::train::{Budget, Recipe, Run, TrainingPlan};

/// Fewer images than this count as a small set.
const SMALL_SET: usize = 4096;
const FEATURES_LR: f64 = 2.5e-3;
const PIXELS_LR: f64 = 6e-4;

/// An absent value is the recipe's to choose, or that of the generator to start from.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub arch: Option<Arch>,
    pub recipe: Option<Recipe>,
    pub size: Option<Size>,
    pub augment: Option<bool>,
    /// Whether half of the real images are mirrored.
    pub flip: Option<bool>,
    /// The weight of StackGAN++'s colour consistency.
    pub colour_consistency: Option<f64>,
    /// The weight of the fast generator's matching loss.
    pub matching_weight: Option<f64>,
    /// Where the conditions come from.
    #[serde(skip_serializing)]
    pub text: Option<Text>,
}

/// Of the fast recipe's generator.
#[derive(Clone, Copy)]
pub enum Scale {
    Small,
    Medium,
    Large,
}

/// By the images that the run will see, which by default follow the size of the set.
pub fn scale(examples: usize, run: &Run) -> Scale {
    let TrainingPlan { batch_size, budget, .. } = fast_plan(examples, FEATURES_LR, run);
    // One core's plan at 128 pixels, whatever the machine, so that a call always gives one network. A GPU's is a guess.
    let images_a_minute = if run.device.is_cuda() { 100_000.0 } else { 6000.0 };
    let images = match budget {
        Budget::Minutes(minutes) => minutes * images_a_minute,
        Budget::Steps(steps) => steps as f64 * batch_size as f64,
        Budget::Epochs(epochs) => epochs * examples as f64,
    };
    match images {
        ..20_000.0 => Scale::Small,
        ..200_000.0 => Scale::Medium,
        _ => Scale::Large,
    }
}

impl Options {
    /// With those that `config` settles.
    pub fn with_network(&self, config: &Config) -> Self {
        let Config { arch, recipe, size, augment, .. } = *config;
        Self { arch: Some(arch), recipe: Some(recipe), size: Some(size), augment: Some(augment), ..self.clone() }
    }

    pub fn check_weights(&self, recipe: Recipe) -> Result<()> {
        for (name, weight) in
            [("colour_consistency", self.colour_consistency), ("matching_weight", self.matching_weight)]
        {
            let weight = weight.unwrap_or(0.0);
            ensure!(weight.is_finite() && weight >= 0.0, "{name} must be a finite number of at least 0, not {weight}");
        }
        ensure!(recipe == Recipe::Fast || self.matching_weight.is_none(), "only recipe=\"fast\" has a matching_weight");
        Ok(())
    }

    /// Without captions.
    pub fn config(&self, scale: Scale) -> Config {
        let arch = self.arch.unwrap_or(Arch::V2);
        let recipe = self.recipe.unwrap_or_default();
        let size = self.size.unwrap_or(Size::Square(128));
        let augment = self.augment.unwrap_or(true);
        // A short z is learned sooner. A generator that cannot master a long one learns to ignore it.
        let (noise, widths) = match scale {
            Scale::Small => (6, [128, 96, 64, 32, 16]),
            Scale::Medium => (12, [256, 192, 128, 64, 32]),
            Scale::Large => (16, [384, 256, 160, 96, 48]),
        };
        let published = Config {
            arch,
            recipe,
            size,
            text: Text::None,
            noise: 100,
            condition: 128,
            augment,
            condition_activation: Glu,
            activation: Glu,
            widths: [1024, 512, 256, 128, 64],
            later_width: 32,
            residuals: 2,
            modulated: false,
        };
        match (recipe, arch) {
            (Recipe::Paper, Arch::V2) => published,
            (Recipe::Paper, Arch::V1) => Config {
                condition_activation: Leaky,
                activation: Relu,
                later_width: 128,
                residuals: 1 << size.doublings(),
                ..published
            },
            (Recipe::Fast, _) => Config {
                noise,
                condition: 16,
                condition_activation: Identity,
                activation: Leaky,
                widths,
                later_width: if arch == Arch::V1 { 32 } else { 16 },
                residuals: if arch == Arch::V1 { 2 } else { 0 },
                modulated: true,
                ..published
            },
        }
    }
}

pub struct Training {
    pub plan: TrainingPlan,
    pub generator: Settings,
    pub discriminators: Settings,
    pub flip: bool,
    pub divergence_weight: f64,
    pub matching_weight: f64,
    /// Of a window's discriminator in the generator's loss.
    pub window_weight: f64,
    pub colour_consistency: f64,
    pub colour_guidance: Option<Guidance>,
}

pub fn training(config: &Config, options: &Options, has_features: bool, examples: usize, run: &Run) -> Training {
    let recipe = match config.recipe {
        Recipe::Paper => paper(config, examples, run),
        Recipe::Fast if has_features => on_features(config, examples, run),
        Recipe::Fast => on_pixels(config, examples, run),
    };
    Training {
        flip: options.flip.unwrap_or(recipe.flip),
        matching_weight: options.matching_weight.unwrap_or(recipe.matching_weight),
        // A modulated generator's stages agree in colour by construction.
        colour_consistency: options
            .colour_consistency
            .filter(|_| !config.modulated)
            .unwrap_or(recipe.colour_consistency),
        ..recipe
    }
}

fn paper(config: &Config, examples: usize, run: &Run) -> Training {
    let (batch_size, schedule, ema) = match config.arch {
        Arch::V1 => (64, Schedule::Halving { periods: 6 }, None),
        Arch::V2 => (24, Schedule::Constant, Some(0.01)),
    };
    let plan = run.plan(TrainingPlan { examples, batch_size, lr: 2e-4, budget: Budget::Epochs(600.0) });
    let discriminators = Settings::adam(plan.lr, [0.5, 0.999], schedule);
    Training {
        plan,
        generator: Settings { ema, ..discriminators },
        discriminators,
        flip: true,
        divergence_weight: 2.0,
        matching_weight: 0.0,
        window_weight: 0.0,
        colour_consistency: if config.text.size().is_none() { 50.0 } else { 0.0 },
        colour_guidance: None,
    }
}

fn adam(rate: f64) -> Settings {
    Settings::adam(rate, [0.0, 0.99], Schedule::Trapezoid { warm_up: 50, decay: 0.3 })
}

fn on_features(config: &Config, examples: usize, run: &Run) -> Training {
    let plan = fast_plan(examples, FEATURES_LR, run);
    Training {
        plan,
        generator: Settings { ema: Some(0.05), ..adam(plan.lr) },
        // A discriminator that learns as fast as the generator makes it circle.
        discriminators: adam(0.35 * plan.lr),
        flip: false,
        divergence_weight: 1.0,
        matching_weight: 0.15,
        window_weight: 0.5,
        colour_consistency: 0.0,
        colour_guidance: config.text.size().map(|_| Guidance { starts_on: false, cells: 8 }),
    }
}

/// By default each image is seen about 50 times, within limits that a small set needs and a large one can afford.
fn fast_plan(examples: usize, lr: f64, run: &Run) -> TrainingPlan {
    let (batch_size, most_steps) = if run.device.is_cuda() { (32, 100_000) } else { (8, 40_000) };
    let steps = (50 * examples / batch_size).clamp(4000, most_steps);
    run.plan(TrainingPlan { examples, batch_size, lr, budget: Budget::Steps(steps as u64) })
}

fn on_pixels(config: &Config, examples: usize, run: &Run) -> Training {
    let plan = fast_plan(examples, PIXELS_LR, run);
    // Where each stage has a discriminator, their losses add up, so the KL term grows with their number.
    let judged = if config.arch == Arch::V2 && !config.modulated { config.sizes().len() } else { 1 };
    Training {
        plan,
        generator: Settings { ema: Some(0.05), ..adam(plan.lr) },
        discriminators: adam(3.0 * plan.lr),
        divergence_weight: 0.7 * judged as f64,
        matching_weight: 0.2,
        colour_guidance: config.text.size().map(|_| Guidance { starts_on: examples < SMALL_SET, cells: 1 }),
        ..on_features(config, examples, run)
    }
}
