//! Training by maximum likelihood.

use std::f64::consts::LN_2;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::{Kind, Tensor};

use super::config::{Condition, Preparation};
use super::image_set::ImageSet;
use super::recipe::{self, Extent};
use super::{PixelCnn, mean_nats};
use crate::backend::replay::Inputs;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::nn::Mode;
use crate::nn::params::{Params, Source};
use crate::optim::Optimiser;
use crate::random::Stream;
use crate::train::images::Examples;
use crate::train::{Dataset, Job, Objective, Run, Step, TrainingPlan};

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub network: recipe::Options,
    pub flip: Option<bool>,
    /// That of a new network.
    #[serde(skip_serializing)]
    pub condition: Option<Condition>,
    #[serde(skip_serializing)]
    pub preparation: Option<Preparation>,
    /// Where batches are fed. The data is then only a sample.
    #[serde(skip_serializing)]
    pub extent: Option<Extent>,
}

pub struct Likelihood {
    model: Model<PixelCnn>,
    optimiser: Optimiser,
    dataset: ImageSet,
    /// Of each image's loss, with a mean of one, and the mean that they were given with.
    weights: Option<(Examples, f64)>,
    plan: TrainingPlan,
    run: Run,
}

impl Likelihood {
    /// The column "conditions" holds labels, vectors, maps or captions, and "weights" a weight for each image's loss.
    pub fn new(options: Options, job: &Job) -> Result<Self> {
        let Job { run, data, start, encoder, .. } = job;
        let images = data.images()?;
        let count = images.size()[0];
        let mut dataset = ImageSet::new(data, options.flip, options.extent, run)?;
        let mut model = match start {
            Some(start) => {
                Model::<PixelCnn>::to_fine_tune(start, run.device, |own| options.network.config_to_fine_tune(own))?
            }
            None => {
                let condition = options.condition.unwrap_or(Condition::None);
                let config = options.network.config_to_train(images, condition, dataset.extent, run);
                let text = encoder.iter().flat_map(|encoder| encoder.tensors_under("condition.text."));
                Model::new(config, Source::Seed(run.seed), run.device)?.copy_with(text)?
            }
        };
        model.config = model.config.trained_on(dataset.size, options.preparation)?;
        let model = model.copy_with([])?;
        let network = &model.network;
        model.config.check_images(images)?;
        let conditions = dataset.take_conditions(data, &network.conditioner, run)?;
        if start.is_none() {
            super::start::initialise_for(network, images);
            conditions.iter().for_each(|values| network.conditioner.fit(values));
        }
        let plan = recipe::plan_for(&model.config, dataset.extent, run);
        let trained = model.params.entries.iter().filter(|param| !param.name.starts_with("condition.text."));
        let optimiser = Optimiser::new(trained, recipe::settings(model.config.arch, &plan, run.may_stop_early));
        let weights = data.tensor("weights").map(|weights| normalised(weights, count)).transpose()?;
        let weights = weights.map(|(weights, mean)| (Examples::new(&weights, run.device), mean));
        Ok(Self { model, optimiser, dataset, weights, plan, run: *run })
    }
}

/// Scaled to a mean of one, so that their unit changes neither the gradient's size nor that of the logged loss.
fn normalised(weights: &Tensor, count: i64) -> Result<(Tensor, f64)> {
    ensure!(weights.size() == [count], "weights must be one number for each of the {count} images");
    let weights = weights.to_kind(Kind::Double);
    let mean = weights.mean(None).double_value(&[]);
    let least = weights.min().double_value(&[]);
    ensure!(mean.is_finite() && mean > 0.0 && least >= 0.0, "weights must be finite, not negative, and not all zero");
    Ok(((weights / mean).to_kind(Kind::Float), mean))
}

impl Objective for Likelihood {
    fn plan(&self) -> TrainingPlan {
        self.plan
    }

    fn resolved_options(&self) -> Result<Value> {
        let network = recipe::Options::of(&self.model.config);
        Ok(serde_json::to_value(Options { network, flip: Some(self.dataset.flip), ..Options::default() })?)
    }

    fn random_inputs(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let mut inputs = self.dataset.random_inputs(batch, Some(&self.model.network), rng);
        inputs.extend(self.weights.as_ref().map(|(weights, _)| ("weights", weights.pick(&self.dataset.stored(batch)))));
        inputs
    }

    fn fresh_inputs(&self, fresh: &Dataset, rng: &mut Stream) -> Result<Inputs> {
        let conditioner = &self.model.network.conditioner;
        let mut inputs =
            self.dataset.fresh_inputs(fresh, &self.model.config, Some(conditioner), self.run.precision, rng)?;
        if let Some((weights, (_, mean))) = fresh.tensor("weights").zip(self.weights.as_ref()) {
            inputs.insert("fresh weights", (weights / *mean).to_kind(Kind::Float));
        }
        Ok(inputs)
    }

    fn step(&mut self, step: &mut Step) {
        let network = &self.model.network;
        let (images, conditions) = self.dataset.take(step.inputs);
        let conditioning = network.conditioner.forward(conditions.as_ref(), step.precision);
        let nats = network.nats(&images, &conditioning, Mode::training(step.precision), step.inputs.get("dropout"));
        let mut losses = mean_nats(&nats, &images);
        if let Some((weights, _)) = &self.weights {
            losses *= weights.rows_unless(step.inputs.get("fresh weights"), &step.inputs["weights"]);
        }
        let loss = losses.mean(None);
        step.minimise(&mut self.optimiser, &loss);
        step.log("bits_per_dim", &(loss / LN_2));
    }

    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>) {
        (vec![&self.model.params], vec![&self.optimiser])
    }

    fn snapshot(&self) -> Result<Checkpoint> {
        let model = self.model.copy_with(self.optimiser.ema())?;
        self.dataset.calibrate(model.config.arch, &self.run, |images, conditions, mode| {
            model.network.nats(images, &model.network.conditioner.forward(conditions, mode.precision), mode, None)
        });
        Ok(model.checkpoint())
    }
}
