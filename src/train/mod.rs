//! The one training step, and the state that resumes it. This module knows no model.

pub mod batches;
pub mod images;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::nn::params::{self, Params, Tensors};
use crate::optim::{Optimiser, Progress};
use crate::random::{self, Purpose, Stream};
use batches::Batches;

const STATE_KIND: &str = "training-state";

/// What every trainer is told. An absent value is the recipe's to choose.
#[derive(Clone, Copy)]
pub struct Run {
    pub seed: u64,
    pub device: Device,
    /// The type of activations. Weights and losses are f32.
    pub precision: Kind,
    pub batch_size: Option<usize>,
    pub rate: Option<f64>,
    pub budget: Option<Budget>,
    pub shard: Shard,
}

/// This process's place among those that share each batch.
#[derive(Clone, Copy, Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub count: usize,
}

impl Default for Shard {
    fn default() -> Self {
        Self { rank: 0, count: 1 }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Budget {
    Epochs(f64),
    Steps(u64),
    Minutes(f64),
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Recipe {
    /// Whatever measures best.
    Fast,
    /// The published sizes, losses and schedule.
    Paper,
}

/// What a recipe settles for the loop.
#[derive(Clone, Copy, Serialize)]
pub struct Pace {
    pub examples: usize,
    pub batch_size: usize,
    pub budget: Budget,
}

impl Run {
    /// The caller's choices, or else the recipe's.
    pub fn pace(&self, examples: usize, batch_size: usize, budget: Budget) -> Pace {
        Pace {
            examples,
            batch_size: self.batch_size.unwrap_or(batch_size * self.shard.count).min(examples).max(self.shard.count),
            budget: self.budget.unwrap_or(budget),
        }
    }
}

/// A model, its data and its losses.
pub trait Objective: Send {
    fn pace(&self) -> Pace;
    /// Computes each loss on `step.batch`, and hands it to `step.minimise`.
    fn step(&mut self, step: &mut Step);
    /// Everything that training changes.
    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>);
    /// The model for users as it now stands. Taking it does not affect training.
    fn snapshot(&self) -> Result<Checkpoint>;
}

/// One step's batch and randomness, which depend on the seed and the step's number alone.
pub struct Step<'a> {
    /// Indices of examples: `[B]` int64, on the CPU.
    pub batch: Tensor,
    pub rng: Stream,
    pub precision: Kind,
    progress: Progress,
    metrics: &'a mut BTreeMap<&'static str, (Tensor, u32)>,
    action: Action<'a>,
}

/// Replaces a gradient with its sum over all processes.
pub type AllReduce<'a> = &'a dyn Fn(&Tensor);

/// What a step does with each loss.
enum Action<'a> {
    /// With the share of the batch that this process holds, if there are others.
    Update(Option<(f64, AllReduce<'a>)>),
    Inspect(&'a mut Vec<Tensors>),
    Nothing,
}

impl Step<'_> {
    pub fn minimise(&mut self, optimiser: &mut Optimiser, loss: &Tensor) {
        match &mut self.action {
            Action::Update(team) => {
                let mut gradient = optimiser.gradient(loss);
                if let Some((share, all_reduce)) = team {
                    gradient *= *share;
                    all_reduce(&gradient);
                }
                optimiser.update(gradient, self.progress, self.precision);
            }
            Action::Inspect(gradients) => gradients.push(optimiser.by_name(&optimiser.gradient(loss).copy())),
            Action::Nothing => {}
        }
    }

    /// Adds a scalar to a running mean that stays on the device.
    pub fn log(&mut self, name: &'static str, value: &Tensor) {
        let value = value.detach().to_kind(Kind::Float);
        let (total, count) = self.metrics.entry(name).or_insert_with(|| (value.zeros_like(), 0));
        *total += value;
        *count += 1;
    }
}

pub struct Trainer {
    pub objective: Box<dyn Objective>,
    run: Run,
    batches: Batches,
    steps: u64,
    metrics: BTreeMap<&'static str, (Tensor, u32)>,
}

impl Trainer {
    pub fn new(objective: impl Objective + 'static, run: Run) -> Self {
        let Pace { examples, batch_size, .. } = objective.pace();
        let batches = Batches::new(examples, batch_size, run.seed);
        Self { objective: Box::new(objective), run, batches, steps: 0, metrics: BTreeMap::new() }
    }

    /// Trains on the next batch, with `spent` of the budget gone.
    pub fn step(&mut self, spent: f64) {
        self.run_step(spent, Action::Update(None));
        self.steps += 1;
    }

    /// As `step`, on this process's part of the batch.
    pub fn step_together(&mut self, spent: f64, all_reduce: AllReduce) {
        let share = self.own_rows().len() as f64 / self.objective.pace().batch_size as f64;
        self.run_step(spent, Action::Update(Some((share, all_reduce))));
        self.steps += 1;
    }

    /// The gradients of the next step by name, for each loss in turn. No weight is updated.
    pub fn gradients(&mut self) -> Vec<Tensors> {
        let mut gradients = Vec::new();
        self.run_step(0.0, Action::Inspect(&mut gradients));
        gradients
    }

    /// The mean metrics of `trained`'s networks on this trainer's data, over the same first batches every time.
    pub fn assess(&mut self, trained: &Trainer) -> Result<BTreeMap<&'static str, f64>> {
        const MOST_BATCHES: usize = 32;
        let (_guard, Pace { examples, batch_size, .. }) = (tch::no_grad_guard(), self.objective.pace());
        self.resume(&trained.state())?;
        for batch in 0..(examples / batch_size).clamp(1, MOST_BATCHES) {
            self.steps = batch as u64;
            self.run_step(0.0, Action::Nothing);
        }
        Ok(self.take_metrics())
    }

    fn own_rows(&self) -> Range<usize> {
        let (Shard { rank, count }, size) = (self.run.shard, self.objective.pace().batch_size);
        rank * size / count..(rank + 1) * size / count
    }

    fn run_step<'a>(&'a mut self, spent: f64, action: Action<'a>) {
        let (rows, mut rng) = (self.own_rows(), random::stream(self.run.seed, Purpose::Step, self.steps));
        rng.set_stream(self.run.shard.rank as u64);
        let mut step = Step {
            batch: self.batches.at(self.steps).narrow(0, rows.start as i64, rows.len() as i64),
            rng,
            precision: self.run.precision,
            progress: Progress { step: self.steps, spent },
            metrics: &mut self.metrics,
            action,
        };
        self.objective.step(&mut step);
    }

    /// The mean of each metric since the last call. This waits for the device.
    pub fn take_metrics(&mut self) -> BTreeMap<&'static str, f64> {
        let metrics = std::mem::take(&mut self.metrics).into_iter();
        metrics.map(|(name, (total, count))| (name, total.double_value(&[]) / f64::from(count))).collect()
    }

    fn live_tensors(&self) -> Tensors {
        let (networks, optimisers) = self.objective.parts();
        let networks = networks.iter().enumerate().map(|(k, params)| (format!("network{k}"), params.under("")));
        let optimisers =
            optimisers.iter().enumerate().map(|(k, optimiser)| (format!("optimiser{k}"), optimiser.state()));
        let named = |(prefix, tensors): (String, Tensors)| {
            tensors.into_iter().map(move |(name, tensor)| (format!("{prefix}.{name}"), tensor))
        };
        networks.chain(optimisers).flat_map(named).collect()
    }

    pub fn is_finite(&self) -> bool {
        self.live_tensors().values().all(|tensor| tensor.isfinite().all().int64_value(&[]) == 1)
    }

    /// All that `resume` needs. It shares the live tensors, so save it before the next step.
    pub fn state(&self) -> Checkpoint {
        Checkpoint::new(STATE_KIND, &self.steps, self.live_tensors())
    }

    pub fn resume(&mut self, state: &Checkpoint) -> Result<()> {
        ensure!(state.kind == STATE_KIND, "it holds a {}, not a {STATE_KIND}", state.kind);
        self.steps = serde_json::from_value(state.config.clone())?;
        params::assign(self.live_tensors(), state.tensors_under(""))
    }
}
