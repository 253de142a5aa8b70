//! The defaults: which network and optimiser a user's options, data and budget get.

use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::config::{Arch, Condition, Config, Head, Preparation};
use crate::error::Result;
use crate::nn::neighbourhood::MOST_COLOURS;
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
    /// Whether examples are crops of larger pictures.
    pub are_crops: bool,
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

impl Scale {
    fn of(minutes: f64) -> Self {
        match minutes {
            ..SHORT_MINUTES => SMALL,
            ..60.0 => MEDIUM,
            _ => LARGE,
        }
    }

    /// They gain more from depth than from width.
    fn of_photographs(minutes: f64, extent: Extent) -> Self {
        match minutes {
            ..1.0 => SMALL,
            // Such a model will run over whole pictures, where a fraction of the time is worth a few more bits.
            ..60.0 if extent.are_crops => SMALL,
            ..SHORT_MINUTES => Self { channels: 32, layers: 8 },
            ..20.0 => Self { channels: 32, layers: 12 },
            ..240.0 => Self { channels: 48, layers: 16 },
            _ => Self { channels: 96, layers: 20 },
        }
    }
}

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
    pub residual: Option<bool>,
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
            residual: Some(config.residual),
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
        let may_be_residual = self.head != Some(Head::Softmax)
            && self.embedding.unwrap_or(0) == 0
            && self.arch() != Arch::SingleStack
            && colours <= MOST_COLOURS as i64;
        let residual = self.residual.unwrap_or_else(|| may_be_residual && are_photographs(images));
        let scale = if residual { Scale::of_photographs(minutes, extent) } else { Scale::of(minutes) };
        Self { residual: Some(residual), ..self.clone() }.config([height, width, colours], condition, scale)
    }

    /// A trained network takes a new dropout, and no other change.
    pub fn config_to_fine_tune(&self, trained: &Config) -> Result<Config> {
        let config = Config { dropout: self.dropout.unwrap_or(trained.dropout), ..trained.clone() };
        refuse_changes(self, &Self::of(&config))?;
        Ok(config)
    }

    pub fn config(&self, [height, width, colours]: [i64; 3], condition: Condition, scale: Scale) -> Config {
        let arch = self.arch();
        let residual = self.residual.unwrap_or(false);
        let head = self.head.unwrap_or(if residual { Head::Logistic } else { Head::Softmax });
        let levels = self.levels.unwrap_or(256);
        let is_tutorial = arch == Arch::SingleStack;
        let scale = if is_tutorial { TUTORIAL } else { scale };
        // Each group of features needs a useful width of its own.
        let groups = if head == Head::Softmax { colours } else { 1 };
        let channels = self.channels.unwrap_or(scale.channels.max(groups.saturating_mul(16)));
        // Digits gain from seeing far, and photographs from seeing their nearest pixels in every layer.
        let is_dilated = arch == Arch::Gated && colours == 1 && !residual;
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
            mixtures: self.mixtures.unwrap_or(if residual { 8 } else { 10 }),
            embedding: self.embedding.unwrap_or(embedding),
            residual,
            dropout: self.dropout.unwrap_or(0.0),
            condition,
            spatial: self.spatial.unwrap_or(false),
            preparation: Some(Preparation::default()),
        }
    }
}

/// Whether values vary by small steps from one pixel to the next. Digits and drawings are flat with sharp edges, and
/// tokens have no order.
fn are_photographs(images: &Tensor) -> bool {
    const LEAST_VALUES: i64 = 32;
    const LEAST_CHANGING_SHARE: f64 = 0.1;
    /// Of the median step between two unrelated pixels.
    const MOST_STEP: f64 = 0.3;
    let some = images.slice(0, 0, None, images.numel().div_ceil(1 << 19) as i64).to_kind(Kind::Int64);
    let some = some.flatten(0, 1);
    if some.size()[1] < 2 || some.view(-1).bincount(None::<Tensor>, 0).gt(0).sum(None).int64_value(&[]) < LEAST_VALUES {
        return false;
    }
    let steps = (some.slice(1, 1, None, 1) - some.slice(1, 0, -1, 1)).abs();
    let pixels = some.flatten(0, 1);
    // The golden ratio never brings two images into step.
    let unrelated = (&pixels - pixels.roll((pixels.size()[0] as f64 * 0.382) as i64, 0)).abs();
    let [steps, unrelated] = [steps, unrelated].map(|all| all.masked_select(&all.gt(0)));
    let median = |all: &Tensor| all.median().double_value(&[]);
    let changing_share = steps.numel() as f64 / some.numel() as f64;
    // Where most of a picture is flat, the rest must be all the smoother: it may be only blurred edges.
    let most_step = MOST_STEP * (changing_share / 0.6).min(1.0);
    changing_share >= LEAST_CHANGING_SHARE && unrelated.numel() > 0 && median(&steps) <= most_step * median(&unrelated)
}

/// As `plan`, for a network that is settled.
pub fn plan_for(config: &Config, extent: Extent, run: &Run) -> TrainingPlan {
    let plan = plan(config.arch, extent, run);
    let is_quick = config.residual && config.arch != Arch::SingleStack && config.channels * config.layers <= 256;
    TrainingPlan { lr: run.lr.unwrap_or(if is_quick { 2.0 * plan.lr } else { plan.lr }), ..plan }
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
