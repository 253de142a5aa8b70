//! The defaults: which network and optimiser a user's options, data and budget get.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::PixelCnn;
use super::config::{Arch, Condition, Config, Head, Preparation};
use crate::error::Result;
use crate::optim::{Schedule, Settings};
use crate::train::{Budget, Run, TrainingPlan, refuse_changes};

const SHORT_MINUTES: f64 = 6.0;
/// Beyond these, a larger network only learns the set by heart.
const MOST_USEFUL_EPOCHS: f64 = 100.0;

/// How much training data there is.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Extent {
    pub examples: usize,
    /// Of one example.
    pub pixels: i64,
    /// Whether each reading of an example differs.
    pub changes: bool,
}

impl Extent {
    /// Of an epoch on a CPU. The rate never depends on the machine, so a call always builds one network.
    fn nominal_minutes(self) -> f64 {
        const PIXELS_A_MINUTE: f64 = 3e7;
        self.examples as f64 * self.pixels as f64 / PIXELS_A_MINUTE
    }
}

/// The size of a network for which none is given.
#[derive(Clone, Copy)]
pub struct Scale {
    channels: i64,
    layers: i64,
}

const SMALL: Scale = Scale { channels: 32, layers: 4 };
pub const MEDIUM: Scale = Scale { channels: 48, layers: 8 };
const LARGE: Scale = Scale { channels: 96, layers: 12 };
/// The single stack's, at any budget.
const TUTORIAL: Scale = Scale { channels: 16, layers: 8 };

/// An absent value is the recipe's to choose. See `Config` for each one's meaning.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub arch: Option<Arch>,
    pub head: Option<Head>,
    pub levels: Option<i64>,
    pub channels: Option<i64>,
    pub layers: Option<i64>,
    pub kernel: Option<i64>,
    pub dilations: Option<Vec<i64>>,
    pub head_channels: Option<i64>,
    pub mixtures: Option<i64>,
    pub embedding: Option<i64>,
    pub dropout: Option<f64>,
    pub spatial: Option<bool>,
}

impl Options {
    /// Those that give `config`.
    pub fn of(config: &Config) -> Self {
        Self {
            arch: Some(config.arch),
            head: Some(config.head),
            levels: Some(config.levels),
            channels: Some(config.channels),
            layers: Some(config.layers),
            kernel: Some(config.kernel),
            dilations: Some(config.dilations.clone()),
            head_channels: Some(config.head_channels),
            mixtures: Some(config.mixtures),
            embedding: Some(config.embedding),
            dropout: Some(config.dropout),
            spatial: Some(config.spatial),
        }
    }

    fn arch(&self) -> Arch {
        self.arch.unwrap_or(Arch::Gated)
    }

    /// How often a run sees each example. A budget in minutes counts at the nominal rate.
    pub fn epochs(&self, extent: Extent, run: &Run) -> f64 {
        let minutes = extent.nominal_minutes() / if run.device.is_cuda() { 100.0 } else { 1.0 };
        plan(self.arch(), extent, run).epochs(minutes)
    }

    /// A new network for `[N, H, W, colours]` images. A short budget or a small set is best served by a small one.
    pub fn config_to_train(&self, images: &Tensor, condition: Condition, extent: Extent, run: &Run) -> Config {
        let (_, height, width, colours) = images.size4().expect("a batch of images");
        let mut epochs = self.epochs(extent, run);
        if !extent.changes {
            epochs = epochs.min(MOST_USEFUL_EPOCHS);
        }
        // Rounded, so that a budget in minutes comes back as it was given.
        let minutes = (epochs * extent.nominal_minutes() * 1e6).round() / 1e6;
        let scale = match minutes {
            ..SHORT_MINUTES => SMALL,
            ..60.0 => MEDIUM,
            _ => LARGE,
        };
        self.config([height, width, colours], condition, scale)
    }

    /// A trained network takes a new dropout, and no other change.
    pub fn config_to_fine_tune(&self, trained: &Config) -> Result<Config> {
        let config = Config { dropout: self.dropout.unwrap_or(trained.dropout), ..trained.clone() };
        refuse_changes(self, &Self::of(&config))?;
        Ok(config)
    }

    pub fn config(&self, [height, width, colours]: [i64; 3], condition: Condition, scale: Scale) -> Config {
        let arch = self.arch();
        let head = self.head.unwrap_or(Head::Softmax);
        let levels = self.levels.unwrap_or(256);
        let is_tutorial = arch == Arch::SingleStack;
        let scale = if is_tutorial { TUTORIAL } else { scale };
        // Each group of features needs a useful width of its own.
        let groups = if head == Head::Softmax { colours } else { 1 };
        let channels = self.channels.unwrap_or(scale.channels.max(groups.saturating_mul(16)));
        // Digits gain from seeing far, and photographs from seeing their nearest pixels in every layer.
        let is_dilated = arch == Arch::Gated && colours == 1;
        let embedding = match levels {
            257.. if head == Head::Softmax => 32,
            _ if is_tutorial || head == Head::Logistic => 0,
            _ => (levels - 1).min(if colours == 1 { 15 } else { 7 }),
        };
        Config {
            arch,
            head,
            height,
            width,
            colours,
            levels,
            channels,
            layers: self.layers.unwrap_or(scale.layers),
            kernel: self.kernel.unwrap_or(if is_tutorial { 7 } else { 3 }),
            dilations: self.dilations.clone().unwrap_or(if is_dilated { vec![1, 2, 4, 1] } else { vec![1] }),
            head_channels: self.head_channels.unwrap_or(if is_tutorial { 0 } else { channels.saturating_mul(2) }),
            mixtures: self.mixtures.unwrap_or(10),
            embedding: self.embedding.unwrap_or(embedding),
            dropout: self.dropout.unwrap_or(0.0),
            condition,
            spatial: self.spatial.unwrap_or(false),
            preparation: Some(Preparation::default()),
        }
    }
}

pub fn plan(arch: Arch, extent: Extent, run: &Run) -> TrainingPlan {
    let examples = extent.examples;
    if arch == Arch::SingleStack {
        let budget = if 25 * examples < 128 * 1000 { Budget::Steps(1000) } else { Budget::Epochs(25.0) };
        return run.plan(TrainingPlan { examples, batch_size: 128, lr: 1e-3, budget });
    }
    let batch_size = match run.budget {
        _ if run.device.is_cuda() => 64,
        Some(Budget::Minutes(..SHORT_MINUTES)) => 8,
        _ => 16,
    };
    // Twenty epochs of a small set, and one of a large one.
    let epoch = examples.div_ceil(run.batch_size.unwrap_or(batch_size)) as u64;
    let most_steps = epoch.clamp(5000, 50_000);
    let steps = if extent.changes { most_steps } else { (20 * epoch).clamp(300, most_steps) };
    run.plan(TrainingPlan { examples, batch_size, lr: 0.01, budget: Budget::Steps(steps) })
}

/// A run that `may_stop_early` averages its weights, which stands in for the decay of the rate that it would miss.
pub fn settings(arch: Arch, plan: &TrainingPlan, may_stop_early: bool) -> Settings {
    if arch == Arch::SingleStack {
        return Settings::adam(plan.lr, [0.9, 0.999], Schedule::Constant);
    }
    let adam = Settings::adam(plan.lr, [0.9, 0.99], Schedule::Trapezoid { warm_up: 150, decay: 0.97 });
    let ema = may_stop_early.then_some(0.05);
    Settings { table_rate: 3.0, muon_rate: Some(1.0), decay: 0.05, clip: Some(1.0), ema, ..adam }
}

/// Ordered values start as sinusoids, from half a cycle over the range up to one cycle in four values.
pub fn initialise_embedding(network: &PixelCnn) {
    let Config { colours, levels, embedding: width, .. } = network.config;
    if let Some(embedding) = network.embedding.as_ref().filter(|_| network.config.scaled_range().is_some()) {
        let octaves = ((width - 1) / 2).max(1) as f64;
        let wave = |feature: i64, value: i64| {
            let cycles = 0.5 * (levels as f64 / 2.0).powf((feature / 2) as f64 / octaves);
            (TAU * (cycles * value as f64 / levels as f64 + (feature % 2) as f64 / 4.0)).sin()
        };
        let row = |value| (0..width).map(move |feature| (wave(feature, value) - wave(feature, 0)) * FRAC_1_SQRT_2);
        let table: Vec<f64> = (0..colours).flat_map(|_| (0..levels).flat_map(row)).collect();
        embedding.shallow_clone().copy_(&Tensor::from_slice(&table).view([-1, width]));
    }
}

/// Gives a new network a head start, which saves its first few hundred steps.
pub fn initialise(network: &PixelCnn, images: &Tensor) {
    let Config { arch, head, colours, levels, .. } = network.config;
    initialise_embedding(network);
    let bias = network.graph.layers.last().and_then(|layer| layer.bias.as_ref());
    // The softmax starts at each colour's histogram.
    if let Some(bias) = bias.filter(|_| head == Head::Softmax && arch != Arch::SingleStack) {
        let some = images.slice(0, 0, None, images.numel().div_ceil(1 << 21) as i64).to_kind(Kind::Int64);
        let counts = (some + Tensor::arange(colours, (Kind::Int64, images.device())) * levels)
            .view(-1)
            .bincount(None::<Tensor>, colours * levels);
        let logits = (counts + 1).to_kind(Kind::Float).log();
        bias.shallow_clone().copy_(&(&logits - logits.mean(None)));
    }
}
