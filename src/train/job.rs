//! All that an objective is built from: its data, the run's options and any trained networks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use crate::backend::memory::values;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure, invalid};

pub struct Job {
    pub run: Run,
    pub data: Dataset,
    /// The model to fine-tune.
    pub start: Option<Checkpoint>,
    /// The text encoder that embeds the captions.
    pub encoder: Option<Checkpoint>,
    /// The weights of a frozen feature network.
    pub features: Option<Checkpoint>,
}

pub enum Column {
    Tensor(Tensor),
    Texts(Vec<String>),
}

/// Named columns. "images" has a row for each example. "conditions" has too, unless "counts" says how many of its rows
/// each image owns.
pub struct Dataset(pub BTreeMap<String, Column>);

impl Dataset {
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        if let Some(Column::Tensor(tensor)) = self.0.get(name) { Some(tensor) } else { None }
    }

    pub fn texts(&self, name: &str) -> Option<&[String]> {
        if let Some(Column::Texts(texts)) = self.0.get(name) { Some(texts) } else { None }
    }

    /// `[N, H, W, C]`
    pub fn images(&self) -> Result<&Tensor> {
        let images = self.tensor("images").filter(|images| images.dim() == 4 && images.numel() > 0);
        images.ok_or_else(|| invalid!("training needs images [N, H, W, C]"))
    }

    pub fn counts(&self) -> Result<Vec<i64>> {
        let examples = self.images()?.size()[0] as usize;
        Ok(self.tensor("counts").map_or_else(|| vec![1; examples], |counts| values(counts).to_vec()))
    }
}

/// What every trainer is told. An absent value is the recipe's to choose.
#[derive(Clone, Copy)]
pub struct Run {
    pub seed: u64,
    pub device: Device,
    /// The type of activations. Weights and losses are f32.
    pub precision: Kind,
    pub batch_size: Option<usize>,
    pub lr: Option<f64>,
    pub budget: Option<Budget>,
    pub shard: Shard,
    /// Whether the loop stops the run once held-out examples get worse.
    pub may_stop_early: bool,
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

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Recipe {
    /// Whatever measures best.
    #[default]
    Fast,
    /// The published sizes, losses and schedule.
    Paper,
}

/// What a recipe settles for the loop.
#[derive(Clone, Copy, Serialize)]
pub struct TrainingPlan {
    pub examples: usize,
    pub batch_size: usize,
    pub lr: f64,
    pub budget: Budget,
}

impl TrainingPlan {
    /// Of the whole budget, where one takes `minutes`.
    pub fn epochs(&self, minutes: f64) -> f64 {
        match self.budget {
            Budget::Epochs(epochs) => epochs,
            Budget::Steps(steps) => steps as f64 * self.batch_size as f64 / self.examples as f64,
            Budget::Minutes(budget) => budget / minutes,
        }
    }
}

impl Run {
    /// The caller's choices, or else the recipe's `defaults`, whose batch is one process's.
    pub fn plan(&self, defaults: TrainingPlan) -> TrainingPlan {
        let batch_size = self.batch_size.unwrap_or(defaults.batch_size * self.shard.count);
        TrainingPlan {
            examples: defaults.examples,
            batch_size: batch_size.min(defaults.examples).max(self.shard.count),
            lr: self.lr.unwrap_or(defaults.lr),
            budget: self.budget.unwrap_or(defaults.budget),
        }
    }
}

/// A model to fine-tune keeps its network. So each option that is `given` must equal its namesake in `resolved`.
pub fn refuse_changes(given: &impl Serialize, resolved: &impl Serialize) -> Result<()> {
    let resolved = serde_json::to_value(resolved)?;
    let Value::Object(given) = serde_json::to_value(given)? else { return Ok(()) };
    for (name, value) in given.iter().filter(|(_, value)| !value.is_null()) {
        let own = resolved.get(name).unwrap_or(value);
        ensure!(own == value, "start keeps its own network, with {name}={}, not {}", as_python(own), as_python(value));
    }
    Ok(())
}

fn as_python(value: &Value) -> String {
    match value {
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::String(text) => format!("'{text}'"),
        other => other.to_string(),
    }
}
