//! Training a text encoder. Reed's encoders learn to put a caption near its image. The paper's image features come from
//! a pretrained GoogLeNet; here a small network learns them alongside, so that nothing is downloaded.
//!
//! That network sees little but colour. A bag needs none: it draws two captions of one image together, which keeps
//! every word that tells images apart. One of the two is cut short, as people's prompts are.

use rand::Rng;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::{Kind, Tensor};

use super::captions::Ownership;
use super::{Arch, Config, TextEncoder, Vocabulary};
use crate::backend::replay::Inputs;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::Model;
use crate::nn::params::{Params, Scope, Source};
use crate::nn::pyramid::Readout;
use crate::nn::{self, pyramid::Downsampler};
use crate::optim::{Optimiser, Schedule, Settings};
use crate::random::Stream;
use crate::train::images::{Examples, crop_and_flip, scaled};
use crate::train::{Budget, Dataset, Job, Objective, Recipe, Run, Step, TrainingPlan, refuse_changes};

/// The least share of its words that a shortened caption keeps, on average.
const LEAST_KEPT: f64 = 0.3;

/// An absent value is the recipe's to choose.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    arch: Option<Arch>,
    recipe: Option<Recipe>,
    layers: Option<i64>,
}

/// The network on the images' side.
struct ImageEncoder {
    network: Downsampler,
    params: Params,
    images: Examples,
    crop: [i64; 2],
}

impl ImageEncoder {
    fn new(images: &Tensor, size: i64, run: &Run) -> Result<Self> {
        let (_, height, width, colours) = images.size4().expect("a batch of images");
        let crop = [height, width].map(|side| (side * 16 + 18) / 19);
        let build = |scope: &Scope| Downsampler::new(&scope.at("image"), crop, colours, size, Readout::Pooled);
        let (network, params) = Params::build(Source::Seed(!run.seed), run.device, build)?;
        Ok(Self { network, params, images: Examples::new(images, run.device), crop })
    }

    fn forward(&self, step: &Step) -> Tensor {
        let images = self.images.rows_unless(step.inputs.get("fresh images"), &step.inputs["images"]);
        let images = crop_and_flip(&images, self.crop, &step.inputs["crops"]);
        self.network.forward(&scaled(&images, 256, step.precision)).to_kind(Kind::Float)
    }
}

pub struct JointEmbedding {
    model: Model<TextEncoder>,
    image_encoder: Option<ImageEncoder>,
    optimiser: Optimiser,
    recipe: Recipe,
    captions: Vec<Vec<i64>>,
    ownership: Ownership,
    plan: TrainingPlan,
}

impl Options {
    fn of(config: &Config, recipe: Option<Recipe>) -> Self {
        Self { arch: Some(config.arch), recipe, layers: Some(config.recurrent_layers) }
    }

    pub fn arch(&self) -> Arch {
        let is_bag_enough = self.recipe.unwrap_or_default() == Recipe::Fast && self.layers.is_none();
        self.arch.unwrap_or(if is_bag_enough { Arch::BagOfBigrams } else { Arch::CharCnnRnn })
    }

    /// How often a run sees each of its `examples`, at a nominal rate.
    pub fn epochs(&self, examples: usize, run: &Run) -> f64 {
        const EXAMPLES_A_MINUTE: f64 = 4e5;
        plan(self.arch(), self.recipe.unwrap_or_default(), examples, run).epochs(examples as f64 / EXAMPLES_A_MINUTE)
    }

    fn config(&self, captions: &[String]) -> Result<Config> {
        let arch = self.arch();
        let (widths, size) = match (arch, self.recipe.unwrap_or_default()) {
            (Arch::BagOfBigrams, _) => ([64; 4], 64),
            (_, Recipe::Fast) => ([32, 64, 128, 128], 128),
            (_, Recipe::Paper) => ([128, if arch.by_word() { 512 } else { 384 }, 512, 512], 1024),
        };
        let recurrent_layers = self.layers.unwrap_or(i64::from(arch.is_recurrent()));
        Ok(Config { arch, vocabulary: Vocabulary::of(captions)?, widths, recurrent_layers, size })
    }
}

fn plan(arch: Arch, recipe: Recipe, examples: usize, run: &Run) -> TrainingPlan {
    let (batch_size, lr, steps) = match (arch, recipe) {
        (Arch::BagOfBigrams, _) => (256, 6e-3, 1200),
        (_, Recipe::Fast) => (64, 4e-3, 3000),
        (_, Recipe::Paper) => (40, 7e-4, 20_000),
    };
    run.plan(TrainingPlan { examples, batch_size, lr, budget: Budget::Steps(steps) })
}

impl JointEmbedding {
    /// One caption of each image from `pick`, and for a bag a second, shortened one.
    fn tokens(&self, all: &[Vec<i64>], pick: impl Fn(&mut Stream) -> Vec<i64>, rng: &mut Stream) -> Tensor {
        let mut captions: Vec<Vec<i64>> = pick(rng).into_iter().map(|at| all[at as usize].clone()).collect();
        if self.image_encoder.is_none() {
            captions.extend(pick(rng).into_iter().map(|at| shortened(&all[at as usize], rng)));
        }
        self.model.network.padded(&captions.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    /// The images are small, about 38 pixels a side, and the column "conditions" holds their captions.
    pub fn new(options: Options, job: &Job) -> Result<Self> {
        let Job { run, data, start, .. } = job;
        let images = data.images()?;
        let captions = data.texts("conditions").unwrap_or_default();
        let examples = images.size()[0] as usize;
        let ownership = Ownership::new(&data.counts()?, examples as i64, captions.len())?;
        let model = match start {
            Some(start) => Model::<TextEncoder>::to_fine_tune(start, run.device, |own| {
                refuse_changes(&options, &Options::of(own, options.recipe))?;
                Ok(own.clone())
            })?,
            None => Model::new(options.config(captions)?, Source::Seed(run.seed), run.device)?,
        };
        let is_bag = model.config.arch == Arch::BagOfBigrams;
        let recipe = if is_bag { Recipe::Fast } else { options.recipe.unwrap_or_default() };
        let image_encoder = (!is_bag).then(|| ImageEncoder::new(images, model.config.size, run)).transpose()?;
        let plan = plan(model.config.arch, recipe, examples, run);
        let schedule = Schedule::Trapezoid { warm_up: 50, decay: 0.9 };
        let settings = Settings { decay: 0.05, clip: Some(1.0), ..Settings::adam(plan.lr, [0.9, 0.99], schedule) };
        let image_params = image_encoder.iter().flat_map(|encoder| &encoder.params.entries);
        Ok(Self {
            optimiser: Optimiser::new(model.params.entries.iter().chain(image_params), settings),
            captions: model.network.encode(captions)?,
            plan,
            model,
            image_encoder,
            recipe,
            ownership,
        })
    }
}

/// Some of a caption's words, in their order: at least one.
fn shortened(words: &[i64], rng: &mut Stream) -> Vec<i64> {
    let share = rng.random_range(LEAST_KEPT..1.0);
    let certain = rng.random_range(0..words.len());
    (0..words.len()).filter(|&index| index == certain || rng.random_bool(share)).map(|index| words[index]).collect()
}

/// DS-SJE: every mismatched pair should score at least 1 below the matching one, in both directions.
fn structured_hinge(images: &Tensor, texts: &Tensor) -> Tensor {
    let scores = images.matmul(&texts.tr());
    let margins = 1.0 - Tensor::eye(scores.size()[0], (Kind::Float, scores.device()));
    let matching = scores.diagonal(0, 0, 1).unsqueeze(1);
    ((&scores - &matching + &margins).relu() + (scores.tr() - matching + margins).relu()).mean(None)
}

impl Objective for JointEmbedding {
    fn plan(&self) -> TrainingPlan {
        self.plan
    }

    fn resolved_options(&self) -> Result<Value> {
        Ok(serde_json::to_value(Options::of(&self.model.config, Some(self.recipe)))?)
    }

    fn random_inputs(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let mut inputs = Inputs::new();
        if let Some(ImageEncoder { images, crop, .. }) = &self.image_encoder {
            let flip = self.recipe == Recipe::Paper;
            inputs.insert("crops", images.random_crops(batch.size()[0], *crop, flip, rng));
            inputs.insert("images", images.pick(batch));
        }
        inputs.insert("tokens", self.tokens(&self.captions, |rng| self.ownership.pick(batch, rng), rng));
        inputs
    }

    fn fresh_inputs(&self, fresh: &Dataset, rng: &mut Stream) -> Result<Inputs> {
        let images = fresh.images()?;
        let captions = self.model.network.encode(fresh.texts("conditions").unwrap_or_default())?;
        let ownership = Ownership::new(&fresh.counts()?, images.size()[0], captions.len())?;
        let mut inputs = Inputs::from([("tokens", self.tokens(&captions, |rng| ownership.pick_for_all(rng), rng))]);
        if let Some(encoder) = &self.image_encoder {
            inputs.insert("fresh images", encoder.images.alike(images)?);
        }
        Ok(inputs)
    }

    fn step(&mut self, step: &mut Step) {
        let images = self.image_encoder.as_ref().map(|encoder| encoder.forward(step));
        let texts = self.model.network.forward(&step.inputs["tokens"], step.precision);
        let loss = match (self.recipe, images) {
            (Recipe::Paper, Some(images)) => structured_hinge(&images, &texts),
            (Recipe::Fast, Some(images)) => nn::contrastive_loss(&images, &texts),
            (_, None) => {
                let [whole, short] = texts.chunk(2, 0).try_into().expect("two captions of each image");
                nn::contrastive_loss(&short, &whole)
            }
        };
        step.minimise(&mut self.optimiser, &loss);
        step.log("loss", &loss);
    }

    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>) {
        let image_params = self.image_encoder.iter().map(|encoder| &encoder.params);
        (std::iter::once(&self.model.params).chain(image_params).collect(), vec![&self.optimiser])
    }

    fn snapshot(&self) -> Result<Checkpoint> {
        Ok(self.model.copy_with([])?.checkpoint())
    }
}
