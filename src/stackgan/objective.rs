//! The adversarial step: the generator runs once, then the discriminators learn, then the generator.

use serde_json::Value;
use tch::{Kind, Tensor};

use super::colour;
use super::config::{Arch, Config, Text};
use super::discriminator::{Captions, Discriminator, Pixels, Projected, Published};
use super::generator::{Drawn, Generator, Stages};
use super::recipe::{self, Options, Training};
use super::start;
use super::views::{self, View};
use crate::backend::replay::{Inputs, upload, upload_all};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::features::FeatureNetwork;
use crate::model::Model;
use crate::nn::Mode;
use crate::nn::dense::Scaling;
use crate::nn::params::{Params, Scope, Source};
use crate::optim::Optimiser;
use crate::random::{self, Purpose, Stream};
use crate::text::captions::Ownership;
use crate::train::images::Examples;
use crate::train::{Dataset, Job, Objective, Recipe, Run, Step, TrainingPlan};

/// Real images whose features set the scale of a projected discriminator's inputs.
const CALIBRATION_IMAGES: i64 = 32;
/// The share of the KL term that a full handicap takes away, so that more of the caption gets through.
const DIVERGENCE_RELIEF: f64 = 0.7;

pub struct Adversarial {
    model: Model<Generator>,
    views: Vec<View>,
    /// One for each view.
    discriminators: Vec<Box<dyn Discriminator>>,
    discriminator_params: Params,
    features: Option<FeatureNetwork>,
    generator_optimiser: Optimiser,
    discriminator_optimiser: Optimiser,
    images: Examples,
    conditions: Option<(Examples, Ownership)>,
    training: Training,
    run: Run,
}

impl Adversarial {
    /// The images are uint8 RGB, at least as large as the generator draws; each step crops them at random. The column
    /// "conditions" holds every caption's embedding `[captions, D]`, or every image's class index `[N]`.
    pub fn new(options: Options, job: &Job) -> Result<Self> {
        let Job { run, data, .. } = job;
        let photographs = data.images()?;
        let count = photographs.size()[0];
        let model = start::generator(&options, recipe::scale(count as usize, run), job)?;
        let config = &model.config;
        check_images(photographs, config)?;
        config.text.check(data.tensor("conditions"))?;
        ensure!(config.recipe == Recipe::Fast || job.features.is_none(), "only recipe=\"fast\" has features");
        let features = job.features.as_ref().map(|weights| FeatureNetwork::new(weights.tensors_under(""), run.device));
        let features = features.transpose()?;
        let mut conditions = None;
        if let Some((standardiser, values)) = model.network.standardiser.as_ref().zip(data.tensor("conditions")) {
            match &options.text {
                Some(Text::Classes { labels }) => standardiser.fit_one_hot(labels.len()),
                Some(_) => standardiser.fit(values, Scaling::Shared),
                None => {}
            }
            let ownership = Ownership::new(&data.counts()?, count, values.size()[0] as usize)?;
            conditions = Some((Examples::new(values, run.device), ownership));
        }

        let images = Examples::new(photographs, run.device);
        let training = recipe::training(config, &options, features.is_some(), images.count(), run);
        let views = views::of(config);
        let examples: Vec<_> =
            views.iter().map(|view| Some(real_features(view, &images, features.as_ref()?, run))).collect();
        let (discriminators, discriminator_params) = Params::build(Source::Seed(!run.seed), run.device, |scope| {
            let each = views.iter().zip(&examples);
            each.map(|(view, examples)| discriminator(scope, config, view, examples.as_deref(), &training)).collect()
        })?;
        // All of V2's stages learn, and the last of V1's.
        let learning = if config.arch == Arch::V1 { format!("stages.{}.", views[0].stage) } else { "stages.".into() };
        let learners = model.params.entries.iter().filter(|param| param.name.starts_with(&learning));
        Ok(Self {
            generator_optimiser: Optimiser::new(learners, training.generator),
            discriminator_optimiser: Optimiser::new(&discriminator_params.entries, training.discriminators),
            model,
            views,
            discriminators,
            discriminator_params,
            features,
            images,
            conditions,
            training,
            run: *run,
        })
    }

    /// One caption for each image of `batch`, the noise, and the corners of any windows.
    fn random_prompts(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let count = batch.size()[0];
        let mut inputs = Inputs::new();
        if let Some((all, ownership)) = &self.conditions {
            inputs.insert("captions", all.pick(&Tensor::from_slice(&ownership.pick(batch, rng))));
        }
        inputs.insert("noise", random::normal(rng, &[count, self.model.config.noise_size()]));
        let corners: Vec<Tensor> = self.views.iter().filter_map(|view| view.random_corners(count, rng)).collect();
        if !corners.is_empty() {
            inputs.insert("corners", Tensor::stack(&corners, 0));
        }
        inputs
    }

    /// The standardised embeddings of `random_prompts`, and one image for each view.
    fn generate(&self, generator: &Generator, inputs: &Inputs, mode: Mode) -> (Option<Tensor>, Drawn) {
        let rows = |(all, _): &(Examples, _)| all.rows_unless(inputs.get("fresh conditions"), &inputs["captions"]);
        let embeddings = self.conditions.as_ref().map(rows).and_then(|rows| generator.standardised(&rows));
        let stages = Stages {
            wanted: self.views[0].stage..=self.views[self.views.len() - 1].stage,
            corners: &inputs.get("corners").map(|corners| corners.unbind(0)).unwrap_or_default(),
        };
        let drawn = generator.forward(embeddings.as_ref(), &inputs["noise"], &stages, mode);
        (embeddings, drawn)
    }

    /// What each discriminator takes in. `side` is 0 for real images and 1 for generated ones.
    fn shown(&self, images: &[Tensor], inputs: &Inputs, side: i64) -> Vec<Vec<Tensor>> {
        let show = |(index, view): (usize, &View)| {
            let discriminator = &self.discriminators[index];
            let Some((network, handicap)) = self.features.as_ref().zip(discriminator.handicap()) else {
                return vec![view.pixels(&images[index])];
            };
            let noisy = view.with_noise(&images[index], &inputs["grain"], &handicap);
            discriminator.prepare(view.features(network, &noisy, &inputs["shifts"].get(index as i64).get(side)))
        };
        self.views.iter().enumerate().map(show).collect()
    }
}

fn check_images(images: &Tensor, config: &Config) -> Result<()> {
    let [height, width] = config.size.sides();
    let fits = matches!(images.size()[..], [_, rows, columns, 3] if rows >= height && columns >= width);
    ensure!(
        fits && images.kind() == Kind::Uint8,
        "StackGAN trains on 8-bit RGB images of at least {} pixels a side",
        config.size
    );
    Ok(())
}

fn real_features(view: &View, images: &Examples, network: &FeatureNetwork, run: &Run) -> Vec<Tensor> {
    let rng = &mut random::stream(run.seed, Purpose::Calibration, u64::MAX);
    let picked = images.pick(&random::integers(rng, CALIBRATION_IMAGES, images.count() as i64));
    let crops = view.random_crops(images, CALIBRATION_IMAGES, false, rng);
    let shifts = view.random_shifts(CALIBRATION_IMAGES, rng).get(0);
    let [picked, crops, shifts] = [picked, crops, shifts].map(|tensor| upload(&tensor, run.device));
    view.features(network, &view.real(&images.rows(&picked), &crops, run.precision), &shifts)
}

/// `examples` are some real images' features, if there is a frozen network.
fn discriminator(
    scope: &Scope,
    config: &Config,
    view: &View,
    examples: Option<&[Tensor]>,
    training: &Training,
) -> Result<Box<dyn Discriminator>> {
    let side = config.sizes()[view.stage][0];
    let scope = &scope.at(side);
    // A window shows too little to be matched with its caption.
    let embedding = config.text.size().filter(|_| !view.is_window());
    Ok(match (config.recipe, examples) {
        (Recipe::Paper, _) => Box::new(Published::new(scope, config, side)?),
        (Recipe::Fast, Some(examples)) => {
            Box::new(Projected::new(scope, examples, embedding, training.matching_weight)?)
        }
        (Recipe::Fast, None) => Box::new(Pixels::new(scope, view.canvas(), embedding, training.matching_weight)?),
    })
}

impl Objective for Adversarial {
    fn plan(&self) -> TrainingPlan {
        self.training.plan
    }

    fn resolved_options(&self) -> Result<Value> {
        let config = &self.model.config;
        let settled = Options {
            flip: Some(self.training.flip),
            colour_consistency: Some(self.training.colour_consistency),
            matching_weight: (config.recipe == Recipe::Fast).then_some(self.training.matching_weight),
            ..Options::default()
        };
        Ok(serde_json::to_value(settled.with_network(config))?)
    }

    fn random_inputs(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let count = batch.size()[0];
        // Whole views share one crop, so that a real image is the same picture at each size.
        let shared = self.images.random_crops(count, self.model.config.size.sides(), self.training.flip, rng);
        let crop = |view: &View| match view.is_window() {
            true => view.random_crops(&self.images, count, self.training.flip, rng),
            false => shared.shallow_clone(),
        };
        let crops: Vec<Tensor> = self.views.iter().map(crop).collect();
        let mut inputs = self.random_prompts(batch, rng);
        inputs.extend([("images", self.images.pick(batch)), ("crops", Tensor::stack(&crops, 0))]);
        if self.features.is_some() {
            let shifts: Vec<Tensor> = self.views.iter().map(|view| view.random_shifts(count, rng)).collect();
            inputs.insert("grain", views::random_grain(&self.views, rng));
            inputs.insert("shifts", Tensor::stack(&shifts, 0));
        }
        inputs
    }

    fn fresh_inputs(&self, fresh: &Dataset, rng: &mut Stream) -> Result<Inputs> {
        let images = fresh.images()?;
        check_images(images, &self.model.config)?;
        let mut inputs = Inputs::from([("fresh images", self.images.alike(images)?)]);
        if let Some(values) = fresh.tensor("conditions") {
            self.model.config.text.check(Some(values))?;
            let ownership = Ownership::new(&fresh.counts()?, images.size()[0], values.size()[0] as usize)?;
            inputs
                .insert("fresh conditions", values.index_select(0, &Tensor::from_slice(&ownership.pick_for_all(rng))));
        }
        Ok(inputs)
    }

    fn step(&mut self, step: &mut Step) {
        let Step { inputs, precision, .. } = *step;
        let photographs = self.images.rows_unless(inputs.get("fresh images"), &inputs["images"]);
        let crops = self.views.iter().zip(inputs["crops"].unbind(0));
        let real_images: Vec<Tensor> = crops.map(|(view, crops)| view.real(&photographs, &crops, precision)).collect();
        let (embeddings, drawn) = self.generate(&self.model.network, inputs, Mode::training(precision));
        // The generated images' features serve both players.
        let real = self.shown(&real_images, inputs, 0);
        let fake = self.shown(&drawn.images, inputs, 1);
        let captions = (embeddings.as_ref().zip(drawn.condition.as_ref()))
            .map(|(embeddings, condition)| Captions { embeddings, mean: &condition.mean });
        let captions_of = |index: usize| captions.filter(|_| !self.views[index].is_window());

        let handicap = self.discriminators[0].handicap();
        let own_loss = |(index, discriminator): (usize, &dyn Discriminator)| {
            let fake: Vec<Tensor> = fake[index].iter().map(Tensor::detach).collect();
            discriminator.own_loss(&real[index], &fake, captions_of(index), precision)
        };
        let own_losses: Vec<Tensor> = self.discriminators.iter().map(Box::as_ref).enumerate().map(own_loss).collect();
        let loss: Tensor = own_losses.iter().sum();
        step.minimise(&mut self.discriminator_optimiser, &loss);
        step.log("discriminator_loss", &loss);

        let adversarial_loss = |(index, discriminator): (usize, &dyn Discriminator)| {
            let weight = if self.views[index].is_window() { self.training.window_weight } else { 1.0 };
            discriminator.generator_loss(&real[index], &fake[index], captions_of(index), precision) * weight
        };
        let mut loss: Tensor = self.discriminators.iter().map(Box::as_ref).enumerate().map(adversarial_loss).sum();
        if let Some(divergence) = drawn.condition.as_ref().and_then(|condition| condition.divergence()) {
            step.log("kl", &divergence);
            let relief = handicap.as_ref().map_or_else(|| divergence.zeros_like(), |level| level * DIVERGENCE_RELIEF);
            loss += divergence * (1f64 - relief) * self.training.divergence_weight;
        }
        if let Some(handicap) = &handicap {
            step.log("handicap", handicap);
        }
        if let Some(guidance) = self.training.colour_guidance {
            // At the smallest size, which the larger ones build on.
            let strength = handicap.unwrap_or_else(|| guidance.strength(&own_losses[0], &inputs["step"]));
            loss += colour::mean_gap(&real_images[0], &drawn.images[0], guidance.cells) * strength;
        }
        if self.training.colour_consistency > 0.0 {
            for pair in drawn.images.windows(2) {
                loss += colour::change(&pair[0], &pair[1]) * self.training.colour_consistency;
            }
        }
        step.minimise(&mut self.generator_optimiser, &loss);
        step.log("generator_loss", &loss);
    }

    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>) {
        let networks = vec![&self.model.params, &self.discriminator_params];
        (networks, vec![&self.generator_optimiser, &self.discriminator_optimiser])
    }

    fn snapshot(&self) -> Result<Checkpoint> {
        let _guard = tch::no_grad_guard();
        let model = self.model.copy_with(self.generator_optimiser.ema())?;
        let batch_size = self.training.plan.batch_size.max(8) as u64;
        // Averaged weights need batch-norm statistics of their own.
        for pass in 0..256u64.div_ceil(batch_size) {
            let rng = &mut random::stream(self.run.seed, Purpose::Calibration, pass);
            let batch = random::integers(rng, batch_size as i64, self.images.count() as i64);
            let inputs = upload_all(&self.random_prompts(&batch, rng), self.run.device);
            self.generate(&model.network, &inputs, Mode::calibration(self.run.precision, pass));
        }
        Ok(model.checkpoint())
    }
}
