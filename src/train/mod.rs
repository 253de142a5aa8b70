//! The one training step, and the state that resumes it. This module knows no model.

pub mod batches;
pub mod images;
mod job;

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::Value;
use tch::{Kind, Tensor};

use crate::backend::replay::{Inputs, Recorder, Replay, upload_all};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::nn::params::{self, Params, Tensors};
use crate::optim::{Optimiser, Progress};
use crate::random::{self, Purpose, Stream};
use batches::Batches;
pub use job::{Budget, Column, Dataset, Job, Recipe, Run, Shard, TrainingPlan, refuse_changes};

const STATE_KIND: &str = "training-state";

/// A model, its data and its losses.
pub trait Objective: Send {
    fn plan(&self) -> TrainingPlan;
    /// The options with nothing left open. With them and a snapshot to start from, the same objective is built again.
    fn resolved_options(&self) -> Result<Value>;
    /// The host's part of a step: all that is random about a `[B]` batch of examples' indices, on the CPU.
    fn random_inputs(&self, batch: &Tensor, rng: &mut Stream) -> Inputs;
    /// What stands in for the stored examples of a batch, whose columns `fresh` holds as they read now.
    fn fresh_inputs(&self, fresh: &Dataset, rng: &mut Stream) -> Result<Inputs>;
    /// The device's part: computes each loss from `step.inputs`, and hands it to `step.minimise`. It keeps the rules
    /// of `backend::replay`.
    fn step(&mut self, step: &mut Step);
    /// Everything that training changes.
    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>);
    /// The model for users as it now stands. Taking it does not affect training.
    fn snapshot(&self) -> Result<Checkpoint>;
}

pub struct Step<'a> {
    /// The objective's random inputs, which depend on the seed and the step's number alone, and that number as "step".
    pub inputs: &'a Inputs,
    pub precision: Kind,
    totals: &'a mut BTreeMap<&'static str, Tensor>,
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
            Action::Update(group) => {
                let mut gradient = optimiser.gradient(loss);
                if let Some((share, all_reduce)) = group {
                    gradient *= *share;
                    all_reduce(&gradient);
                }
                optimiser.update(gradient, self.precision);
            }
            Action::Inspect(gradients) => gradients.push(optimiser.by_name(&optimiser.gradient(loss).copy())),
            Action::Nothing => {}
        }
    }

    /// Adds a scalar to a running total that stays on the device.
    pub fn log(&mut self, name: &'static str, value: &Tensor) {
        let value = value.detach().to_kind(Kind::Float);
        *self.totals.entry(name).or_insert_with(|| value.zeros_like()) += &value;
    }
}

pub struct Trainer {
    pub objective: Box<dyn Objective>,
    run: Run,
    batches: Batches,
    steps: u64,
    /// Of each metric, over the last `logged` steps.
    totals: BTreeMap<&'static str, Tensor>,
    logged: u32,
    replay: Replay,
    /// For the next step, from `feed`.
    fresh: Inputs,
}

impl Trainer {
    pub fn new(objective: impl Objective + 'static, run: Run) -> Self {
        let TrainingPlan { examples, batch_size, .. } = objective.plan();
        let batches = Batches::new(examples, batch_size, run.seed);
        let replay = Replay::new(run.device, None);
        let objective = Box::new(objective);
        Self { objective, run, batches, steps: 0, totals: BTreeMap::new(), logged: 0, replay, fresh: Inputs::new() }
    }

    /// Has `step` run as a graph from now on.
    pub fn record_with(&mut self, recorder: Option<Box<dyn Recorder>>) {
        self.replay = Replay::new(self.run.device, recorder);
    }

    /// Trains on the next batch, with `spent` of the budget gone.
    pub fn step(&mut self, spent: f64) -> Result<()> {
        let on_host = self.prepare(spent);
        let precision = self.run.precision;
        self.replay.run(&on_host, |inputs| {
            self.objective.step(&mut Step {
                inputs,
                precision,
                totals: &mut self.totals,
                action: Action::Update(None),
            });
        })?;
        self.steps += 1;
        Ok(())
    }

    /// As `step`, on this process's part of the batch.
    pub fn step_together(&mut self, spent: f64, all_reduce: AllReduce) {
        let share = self.own_rows().len() as f64 / self.objective.plan().batch_size as f64;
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
    pub fn validate(&mut self, trained: &Trainer) -> Result<BTreeMap<&'static str, f64>> {
        const MOST_BATCHES: usize = 32;
        let _guard = tch::no_grad_guard();
        let TrainingPlan { examples, batch_size, .. } = self.objective.plan();
        self.resume(&trained.state())?;
        for batch in 0..(examples / batch_size).clamp(1, MOST_BATCHES) {
            self.steps = batch as u64;
            self.run_step(0.0, Action::Nothing);
        }
        Ok(self.take_metrics())
    }

    fn own_rows(&self) -> Range<usize> {
        let Shard { rank, count } = self.run.shard;
        let size = self.objective.plan().batch_size;
        rank * size / count..(rank + 1) * size / count
    }

    /// The host's part of the next step.
    fn prepare(&mut self, spent: f64) -> Inputs {
        self.objective.parts().1.iter().for_each(|optimiser| optimiser.prepare(Progress { step: self.steps, spent }));
        self.logged += 1;
        self.next_inputs()
    }

    /// The next step's number, and the indices of this process's examples in it.
    pub fn next_batch(&mut self) -> (u64, Tensor) {
        let rows = self.own_rows();
        (self.steps, self.batches.at(self.steps).narrow(0, rows.start as i64, rows.len() as i64))
    }

    /// Has the next step train on `fresh`, a new reading of the examples of `next_batch`.
    pub fn feed(&mut self, fresh: &Dataset) -> Result<()> {
        self.fresh = self.objective.fresh_inputs(fresh, &mut self.stream(Purpose::Rereading))?;
        Ok(())
    }

    fn stream(&self, purpose: Purpose) -> Stream {
        let mut rng = random::stream(self.run.seed, purpose, self.steps);
        rng.set_stream(self.run.shard.rank as u64);
        rng
    }

    /// All that is random about the next step.
    pub fn next_inputs(&mut self) -> Inputs {
        let (step, batch) = self.next_batch();
        let mut inputs = self.objective.random_inputs(&batch, &mut self.stream(Purpose::Step));
        inputs.insert("step", Tensor::from(step as f32));
        inputs.append(&mut self.fresh);
        inputs
    }

    /// A step that is never a graph.
    fn run_step(&mut self, spent: f64, action: Action) {
        let inputs = &upload_all(&self.prepare(spent), self.run.device);
        let precision = self.run.precision;
        self.objective.step(&mut Step { inputs, precision, totals: &mut self.totals, action });
    }

    /// The mean of each metric since the last call. This waits for the device.
    pub fn take_metrics(&mut self) -> BTreeMap<&'static str, f64> {
        let steps = f64::from(std::mem::take(&mut self.logged));
        let take = |(&name, total): (_, &mut Tensor)| {
            let mean = total.double_value(&[]) / steps;
            let _ = total.zero_();
            (name, mean)
        };
        self.totals.iter_mut().filter(|_| steps > 0.0).map(take).collect()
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
