//! Training by maximum likelihood.

use std::f64::consts::LN_2;

use tch::{Kind, Tensor};

use super::PixelCnn;
use super::conditioning::Conditions;
use super::config::{Arch, Condition};
use super::recipe::{self, Options};
use crate::backend::replay::{Inputs, upload_all};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::nn::Mode;
use crate::nn::params::{Params, Source};
use crate::optim::Optimiser;
use crate::random::{self, Purpose, Stream};
use crate::text::captions::Ownership;
use crate::train::images::Examples;
use crate::train::{Objective, Run, Step, TrainingPlan};

/// Training images with their conditions.
pub struct ImageSet {
    images: Examples,
    /// One per image or, with `ownership`, one per caption.
    conditions: Option<Examples>,
    ownership: Option<Ownership>,
    flip: bool,
}

impl ImageSet {
    pub fn of_images(images: &Tensor, flip: bool, run: &Run) -> Self {
        Self { images: Examples::new(images, run.device), conditions: None, ownership: None, flip }
    }

    /// Has `forward` compute batch norm's statistics afresh. Running ones trail the weights, badly so in a short run.
    pub fn calibrate(&self, arch: Arch, run: &Run, forward: impl Fn(&Tensor, Option<&Tensor>, Mode) -> Tensor) {
        let (_guard, examples) = (tch::no_grad_guard(), self.images.count());
        for pass in (0..4).filter(|_| arch == Arch::SingleStack) {
            let rng = &mut random::stream(run.seed, Purpose::Calibration, pass);
            let batch = random::integers(rng, run.batch_size.unwrap_or(examples).min(64) as i64, examples as i64);
            let (images, conditions) = self.take(&upload_all(&self.draw(&batch, None, rng), run.device));
            drop(forward(&images, conditions.as_ref(), Mode::calibration(run.precision, pass)));
        }
    }

    /// The host's part of a step, with the dropout of any `network`.
    pub fn draw(&self, batch: &Tensor, network: Option<&PixelCnn>, rng: &mut Stream) -> Inputs {
        let (count, owners) = (batch.size()[0], self.ownership.as_ref());
        let rows = owners.map_or_else(|| batch.shallow_clone(), |owners| Tensor::from_slice(&owners.pick(batch, rng)));
        let inputs = [
            ("images", Some(self.images.pick(batch))),
            ("conditions", self.conditions.as_ref().map(|all| all.pick(&rows))),
            ("mirrored", self.flip.then(|| random::bytes(rng, &[count, 1, 1, 1]).ge(128))),
            ("dropout", network.and_then(|network| network.dropout_noise(count, rng))),
        ];
        inputs.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))).collect()
    }

    /// Int64 images and their conditions, from what `draw` gave.
    pub fn take(&self, inputs: &Inputs) -> (Tensor, Option<Tensor>) {
        let images = self.images.rows(&inputs["images"]).to_kind(Kind::Int64);
        let conditions = self.conditions.as_ref().map(|all| all.rows(&inputs["conditions"]));
        let Some(mirrored) = inputs.get("mirrored") else { return (images, conditions) };
        // A map turns with its image.
        let turn = |x: Tensor| if x.dim() == 4 { x.flip(2).where_self(mirrored, &x) } else { x };
        (turn(images), conditions.map(turn))
    }
}

/// The labels, vectors, maps or captions to train with.
pub struct Supervision<'a> {
    pub condition: Condition,
    pub conditions: Conditions,
    /// With captions: how many each image owns, and the trained encoder.
    pub counts: &'a [i64],
    pub encoder: Option<&'a Checkpoint>,
}

pub struct Likelihood {
    model: Model<PixelCnn>,
    optimiser: Optimiser,
    dataset: ImageSet,
    plan: TrainingPlan,
    run: Run,
}

impl Likelihood {
    /// Fine-tunes a copy of `start`, if there is one, in place of the network that `options` describe.
    pub fn new(
        options: &Options,
        images: &Tensor,
        supervision: Supervision,
        start: Option<&Checkpoint>,
        run: &Run,
    ) -> Result<Self> {
        let (Supervision { condition, conditions, counts, encoder }, count) = (supervision, images.size()[0]);
        let model = match start {
            Some(start) => Model::<PixelCnn>::from_checkpoint(start, run.device)?.copy_with([])?,
            None => Model::new(options.config(images, condition, run), Source::Seed(run.seed), run.device)?
                .copy_with(encoder.iter().flat_map(|encoder| encoder.tensors_under("condition.text.")))?,
        };
        let (network, mut dataset) = (&model.network, ImageSet::of_images(images, options.flip, run));
        model.config.check_images(images)?;
        let values = match (conditions, &network.conditioner.text) {
            (Conditions::Captions(captions), Some(encoder)) => {
                dataset.ownership = Some(Ownership::new(counts, count, captions.len())?);
                Some(encoder.embed(&captions, run.precision, |_| Ok(()))?)
            }
            (conditions, _) => {
                network.conditioner.check(&conditions, count)?;
                let values = if let Conditions::Values(values) = conditions { Some(values) } else { None };
                ensure!(
                    values.as_ref().is_none_or(|values| values.size()[0] == count),
                    "training needs one condition for each image"
                );
                values
            }
        };
        if start.is_none() {
            recipe::initialise(network, images);
            if let Some((standardiser, values)) = network.conditioner.standardiser.as_ref().zip(values.as_ref()) {
                standardiser.fit(values, encoder.is_some());
            }
        }
        dataset.conditions = values.map(|values| Examples::new(&values, run.device));
        let trained = model.params.entries.iter().filter(|param| !param.name.starts_with("condition.text."));
        let optimiser = Optimiser::new(trained, recipe::settings(model.config.arch, run));
        let plan = Options { arch: Some(model.config.arch), ..Options::default() }.plan(count as usize, run);
        Ok(Self { model, optimiser, dataset, plan, run: *run })
    }
}

impl Objective for Likelihood {
    fn plan(&self) -> TrainingPlan {
        self.plan
    }

    fn draw(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        self.dataset.draw(batch, Some(&self.model.network), rng)
    }

    fn step(&mut self, step: &mut Step) {
        let (network, (images, conditions)) = (&self.model.network, self.dataset.take(step.inputs));
        let conditioning = network.conditioner.forward(conditions.as_ref(), step.precision);
        let loss =
            network.nats(&images, &conditioning, Mode::training(step.precision), step.inputs.get("dropout")).mean(None);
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
