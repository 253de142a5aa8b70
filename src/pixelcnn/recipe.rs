//! The defaults: which network and optimiser a user's options, data and budget get.

use serde::Deserialize;
use tch::Tensor;

use super::config::{Arch, Condition, Config, Head};
use crate::optim::{Schedule, Settings};
use crate::train::{Budget, Pace, Run};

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

    pub fn pace(&self, examples: usize, run: &Run) -> Pace {
        match self.arch() {
            Arch::SingleStack => run.pace(examples, 128, Budget::Epochs(25.0)),
            _ => run.pace(examples, if run.device.is_cuda() { 64 } else { 16 }, Budget::Steps(5000)),
        }
    }

    /// `images` are `[N, H, W, colours]`.
    pub fn config(&self, images: &Tensor, condition: Condition, run: &Run) -> Config {
        let (count, height, width, colours) = images.size4().expect("a batch of images");
        let (arch, head, levels) = (self.arch(), self.head.unwrap_or(Head::Softmax), self.levels.unwrap_or(256));
        let is_tutorial = arch == Arch::SingleStack;
        let (channels, layers) =
            if is_tutorial { (16, 8) } else { size_for(self.pace(count as usize, run), height * width, run) };
        // Each group of features needs a useful width of its own.
        let groups = if head == Head::Softmax { colours } else { 1 };
        let channels = self.channels.unwrap_or(channels.max(16 * groups));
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
            dilations: self.dilations.clone().unwrap_or(if arch == Arch::Gated { vec![1, 2, 4, 1] } else { vec![1] }),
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
fn size_for(pace: Pace, pixels: i64, run: &Run) -> (i64, i64) {
    // A nominal rate turns pixels into minutes. It never depends on the machine, so a call always builds one network.
    const PIXELS_A_MINUTE: f64 = 3e7;
    let minutes = match pace.budget {
        Budget::Minutes(minutes) => minutes * if run.device.is_cuda() { 100.0 } else { 1.0 },
        Budget::Steps(steps) => steps as f64 * pace.batch_size as f64 * pixels as f64 / PIXELS_A_MINUTE,
        Budget::Epochs(epochs) => epochs * pace.examples as f64 * pixels as f64 / PIXELS_A_MINUTE,
    };
    match minutes {
        ..5.0 => (32, 4),
        ..60.0 => (48, 8),
        _ => (96, 12),
    }
}

pub fn settings(arch: Arch, run: &Run) -> Settings {
    if arch == Arch::SingleStack {
        return Settings::adam(run.rate.unwrap_or(1e-3), [0.9, 0.999], Schedule::Constant);
    }
    let adam = Settings::adam(run.rate.unwrap_or(3e-3), [0.9, 0.99], Schedule::Trapezoid { warm_up: 50, decay: 0.95 });
    Settings { table_rate: 5.0, muon_rate: Some(3.0), decay: 0.01, clip: Some(1.0), ..adam }
}
