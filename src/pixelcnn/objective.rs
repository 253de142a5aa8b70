//! Training by maximum likelihood.

use std::f64::consts::LN_2;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::{Kind, Tensor};

use super::PixelCnn;
use super::conditioning::Conditions;
use super::config::{Arch, Condition};
use super::recipe;
use crate::backend::replay::{Inputs, upload_all};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::nn::Mode;
use crate::nn::dense::Scaling;
use crate::nn::params::{Params, Source};
use crate::optim::Optimiser;
use crate::random::{self, Purpose, Stream};
use crate::text::captions::Ownership;
use crate::train::images::Examples;
use crate::train::{Job, Objective, Run, Step, TrainingPlan};

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub network: recipe::Options,
    pub flip: Option<bool>,
    /// That of a new network.
    #[serde(skip_serializing)]
    pub condition: Option<Condition>,
}

/// Training images with their conditions.
pub struct ImageSet {
    images: Examples,
    /// One per image or, with `ownership`, one per caption.
    conditions: Option<Examples>,
    ownership: Option<Ownership>,
    pub flip: bool,
}

impl ImageSet {
    pub fn of_images(images: &Tensor, flip: Option<bool>, run: &Run) -> Self {
        let images = Examples::new(images, run.device);
        Self { images, conditions: None, ownership: None, flip: flip.unwrap_or(false) }
    }

    /// Has `forward` compute batch norm's statistics afresh. Running ones trail the weights, badly so in a short run.
    pub fn calibrate(&self, arch: Arch, run: &Run, forward: impl Fn(&Tensor, Option<&Tensor>, Mode) -> Tensor) {
        if arch != Arch::SingleStack {
            return;
        }
        let _guard = tch::no_grad_guard();
        let examples = self.images.count();
        let batch_size = recipe::plan(arch, examples, run).batch_size.min(64);
        for pass in 0..4 {
            let rng = &mut random::stream(run.seed, Purpose::Calibration, pass);
            let batch = random::integers(rng, batch_size as i64, examples as i64);
            let (images, conditions) = self.take(&upload_all(&self.random_inputs(&batch, None, rng), run.device));
            drop(forward(&images, conditions.as_ref(), Mode::calibration(run.precision, pass)));
        }
    }

    /// The host's part of a step, with the dropout of any `network`.
    pub fn random_inputs(&self, batch: &Tensor, network: Option<&PixelCnn>, rng: &mut Stream) -> Inputs {
        let count = batch.size()[0];
        let owners = self.ownership.as_ref();
        let rows = owners.map_or_else(|| batch.shallow_clone(), |owners| Tensor::from_slice(&owners.pick(batch, rng)));
        let inputs = [
            ("images", Some(self.images.pick(batch))),
            ("conditions", self.conditions.as_ref().map(|all| all.pick(&rows))),
            ("mirrored", self.flip.then(|| random::bytes(rng, &[count, 1, 1, 1]).ge(128))),
            ("dropout", network.and_then(|network| network.dropout_noise(count, rng))),
        ];
        inputs.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))).collect()
    }

    /// Int64 images and their conditions, from what `random_inputs` gave.
    pub fn take(&self, inputs: &Inputs) -> (Tensor, Option<Tensor>) {
        let images = self.images.rows(&inputs["images"]).to_kind(Kind::Int64);
        let conditions = self.conditions.as_ref().map(|all| all.rows(&inputs["conditions"]));
        let Some(mirrored) = inputs.get("mirrored") else { return (images, conditions) };
        // A map turns with its image.
        let turn = |x: Tensor| if x.dim() == 4 { x.flip(2).where_self(mirrored, &x) } else { x };
        (turn(images), conditions.map(turn))
    }
}

pub struct Likelihood {
    model: Model<PixelCnn>,
    optimiser: Optimiser,
    dataset: ImageSet,
    /// Of each image's loss, with a mean of one.
    weights: Option<Examples>,
    plan: TrainingPlan,
    run: Run,
}

impl Likelihood {
    /// The column "conditions" holds labels, vectors, maps or captions, and "weights" a weight for each image's loss.
    pub fn new(options: Options, job: &Job) -> Result<Self> {
        let Job { run, data, start, encoder, .. } = job;
        let images = data.images()?;
        let count = images.size()[0];
        let model = match start {
            Some(start) => {
                Model::<PixelCnn>::to_fine_tune(start, run.device, |own| options.network.config_to_fine_tune(own))?
            }
            None => {
                let config = options.network.config_to_train(images, options.condition.unwrap_or(Condition::None), run);
                let text = encoder.iter().flat_map(|encoder| encoder.tensors_under("condition.text."));
                Model::new(config, Source::Seed(run.seed), run.device)?.copy_with(text)?
            }
        };
        let network = &model.network;
        model.config.check_images(images)?;
        let mut dataset = ImageSet::of_images(images, options.flip, run);
        let conditions = if let Some((captions, text)) = data.texts("conditions").zip(network.conditioner.text.as_ref())
        {
            dataset.ownership = Some(Ownership::new(&data.counts()?, count, captions.len())?);
            Some(text.embed(captions, run.precision, |_| Ok(()))?)
        } else {
            let values = data.tensor("conditions");
            let given = values.map_or(Conditions::None, |values| Conditions::Values(values.shallow_clone()));
            network.conditioner.check(&given, count)?;
            ensure!(
                values.is_none_or(|values| values.size()[0] == count),
                "training needs one condition for each image"
            );
            values.map(Tensor::shallow_clone)
        };
        if start.is_none() {
            recipe::initialise(network, images);
            if let Some((standardiser, values)) = network.conditioner.standardiser.as_ref().zip(conditions.as_ref()) {
                let scaling = if encoder.is_some() { Scaling::Shared } else { Scaling::PerFeature };
                standardiser.fit(values, scaling);
            }
        }
        dataset.conditions = conditions.map(|values| Examples::new(&values, run.device));
        let plan = recipe::plan(model.config.arch, count as usize, run);
        let trained = model.params.entries.iter().filter(|param| !param.name.starts_with("condition.text."));
        let optimiser = Optimiser::new(trained, recipe::settings(model.config.arch, &plan));
        let weights = data.tensor("weights").map(|weights| normalised(weights, count)).transpose()?;
        let weights = weights.map(|weights| Examples::new(&weights, run.device));
        Ok(Self { model, optimiser, dataset, weights, plan, run: *run })
    }
}

/// Scaled to a mean of one, so that their unit changes neither the gradient's size nor that of the logged loss.
fn normalised(weights: &Tensor, count: i64) -> Result<Tensor> {
    ensure!(weights.size() == [count], "weights must be one number for each of the {count} images");
    let weights = weights.to_kind(Kind::Double);
    let mean = weights.mean(None).double_value(&[]);
    let least = weights.min().double_value(&[]);
    ensure!(mean.is_finite() && mean > 0.0 && least >= 0.0, "weights must be finite, not negative, and not all zero");
    Ok((weights / mean).to_kind(Kind::Float))
}

impl Objective for Likelihood {
    fn plan(&self) -> TrainingPlan {
        self.plan
    }

    fn resolved_options(&self) -> Result<Value> {
        let network = recipe::Options::of(&self.model.config);
        Ok(serde_json::to_value(Options { network, flip: Some(self.dataset.flip), condition: None })?)
    }

    fn random_inputs(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let mut inputs = self.dataset.random_inputs(batch, Some(&self.model.network), rng);
        inputs.extend(self.weights.as_ref().map(|weights| ("weights", weights.pick(batch))));
        inputs
    }

    fn step(&mut self, step: &mut Step) {
        let network = &self.model.network;
        let (images, conditions) = self.dataset.take(step.inputs);
        let conditioning = network.conditioner.forward(conditions.as_ref(), step.precision);
        let nats = network.nats(&images, &conditioning, Mode::training(step.precision), step.inputs.get("dropout"));
        let loss = match &self.weights {
            Some(weights) => {
                let of_each_image = nats.reshape([images.size()[0], -1]).mean_dim(1, false, None);
                (of_each_image * weights.rows(&step.inputs["weights"])).mean(None)
            }
            None => nats.mean(None),
        };
        step.minimise(&mut self.optimiser, &loss);
        step.log("bits_per_dim", &(loss / LN_2));
    }

    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>) {
        (vec![&self.model.params], vec![&self.optimiser])
    }

    fn snapshot(&self) -> Result<Checkpoint> {
        let model = self.model.copy_with([])?;
        self.dataset.calibrate(model.config.arch, &self.run, |images, conditions, mode| {
            model.network.nats(images, &model.network.conditioner.forward(conditions, mode.precision), mode, None)
        });
        Ok(model.checkpoint())
    }
}
