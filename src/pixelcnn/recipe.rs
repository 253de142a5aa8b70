//! The defaults: which network and optimiser a user's options, data and budget get.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use serde::Deserialize;
use tch::{Kind, Tensor};

use super::PixelCnn;
use super::config::{Arch, Condition, Config, Head};
use crate::optim::{Schedule, Settings};
use crate::train::{Budget, Run, TrainingPlan};

const SHORT_MINUTES: f64 = 6.0;

/// An absent value is the recipe's to choose. See `Config` for each one's meaning.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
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
    pub dropout: f64,
    pub spatial: bool,
    pub flip: bool,
}

impl Options {
    fn arch(&self) -> Arch {
        self.arch.unwrap_or(Arch::Gated)
    }

    pub fn plan(&self, examples: usize, run: &Run) -> TrainingPlan {
        match self.arch() {
            Arch::SingleStack => run.plan(examples, 128, Budget::Epochs(25.0)),
            _ => {
                let is_short = matches!(run.budget, Some(Budget::Minutes(..SHORT_MINUTES)));
                run.plan(
                    examples,
                    if run.device.is_cuda() {
                        64
                    } else if is_short {
                        8
                    } else {
                        16
                    },
                    Budget::Steps(5000),
                )
            }
        }
    }

    /// `images` are `[N, H, W, colours]`.
    pub fn config(&self, images: &Tensor, condition: Condition, run: &Run) -> Config {
        let (count, height, width, colours) = images.size4().expect("a batch of images");
        let (arch, head, levels) = (self.arch(), self.head.unwrap_or(Head::Softmax), self.levels.unwrap_or(256));
        let is_tutorial = arch == Arch::SingleStack;
        let (channels, layers) =
            if is_tutorial { (16, 8) } else { size_for(self.plan(count as usize, run), height * width, run) };
        // Each group of features needs a useful width of its own.
        let groups = if head == Head::Softmax { colours } else { 1 };
        let channels = self.channels.unwrap_or(channels.max(16 * groups));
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
            layers: self.layers.unwrap_or(layers),
            kernel: self.kernel.unwrap_or(if is_tutorial { 7 } else { 3 }),
            dilations: self.dilations.clone().unwrap_or(if is_dilated { vec![1, 2, 4, 1] } else { vec![1] }),
            head_channels: self.head_channels.unwrap_or(if is_tutorial { 0 } else { 2 * channels }),
            mixtures: self.mixtures.unwrap_or(10),
            embedding: self.embedding.unwrap_or(embedding),
            dropout: self.dropout,
            condition,
            spatial: self.spatial,
        }
    }
}

/// Channels and layers. A short budget is best spent on a small network.
fn size_for(plan: TrainingPlan, pixels: i64, run: &Run) -> (i64, i64) {
    // A nominal rate turns pixels into minutes. It never depends on the machine, so a call always builds one network.
    const PIXELS_A_MINUTE: f64 = 3e7;
    let minutes = match plan.budget {
        Budget::Minutes(minutes) => minutes * if run.device.is_cuda() { 100.0 } else { 1.0 },
        Budget::Steps(steps) => steps as f64 * plan.batch_size as f64 * pixels as f64 / PIXELS_A_MINUTE,
        Budget::Epochs(epochs) => epochs * plan.examples as f64 * pixels as f64 / PIXELS_A_MINUTE,
    };
    match minutes {
        ..SHORT_MINUTES => (32, 4),
        ..60.0 => (48, 8),
        _ => (96, 12),
    }
}

pub fn settings(arch: Arch, run: &Run) -> Settings {
    if arch == Arch::SingleStack {
        return Settings::adam(run.rate.unwrap_or(1e-3), [0.9, 0.999], Schedule::Constant);
    }
    let adam = Settings::adam(run.rate.unwrap_or(0.01), [0.9, 0.99], Schedule::Trapezoid { warm_up: 150, decay: 0.97 });
    Settings { table_rate: 3.0, muon_rate: Some(1.0), decay: 0.05, clip: Some(1.0), ..adam }
}

/// Gives a new network a head start, which saves its first few hundred steps.
pub fn initialise(network: &PixelCnn, images: &Tensor) {
    let Config { arch, head, colours, levels, embedding: width, .. } = network.config;
    // Ordered values start as sinusoids, from half a cycle over the range up to one cycle in four values.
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
