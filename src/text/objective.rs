//! The joint image-text embedding. The paper's image features come from a pretrained GoogLeNet; here a small network
//! learns them alongside, so that nothing is downloaded.

use serde::Deserialize;
use tch::{Kind, Tensor};

use super::captions::Ownership;
use super::{Arch, Config, TextEncoder, Vocabulary};
use crate::backend::replay::Inputs;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::Model;
use crate::nn::params::{Params, Source};
use crate::nn::{self, pyramid::Downsampler};
use crate::optim::{Optimiser, Schedule, Settings};
use crate::random::Stream;
use crate::train::images::{Examples, crop_and_flip, scaled};
use crate::train::{Budget, Objective, Pace, Recipe, Run, Step};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    arch: Arch,
    recipe: Recipe,
    layers: Option<i64>,
}

pub struct JointEmbedding {
    model: Model<TextEncoder>,
    tower: (Downsampler, Params),
    optimiser: Optimiser,
    options: Options,
    images: Examples,
    crop: [i64; 2],
    captions: Vec<Vec<i64>>,
    ownership: Ownership,
    pace: Pace,
}

impl JointEmbedding {
    /// `images` are small, about 38 pixels a side. Image `k` owns the next `counts[k]` captions.
    /// Fine-tunes a copy of `start`, if there is one.
    pub fn new(
        options: Options,
        images: &Tensor,
        captions: &[String],
        counts: &[i64],
        start: Option<&Checkpoint>,
        run: &Run,
    ) -> Result<Self> {
        let Options { arch, recipe, .. } = options;
        let (count, height, width, colours) = images.size4().expect("a batch of images");
        let ownership = Ownership::new(counts, count, captions.len())?;
        let (widths, size, batch_size, rate, steps) = match recipe {
            Recipe::Fast => ([32, 64, 128, 128], 128, 64, 4e-3, 3000),
            Recipe::Paper => ([128, if arch.by_word() { 512 } else { 384 }, 512, 512], 1024, 40, 7e-4, 20_000),
        };
        let recurrent_layers = options.layers.unwrap_or(i64::from(arch.is_recurrent()));
        let model = match start {
            Some(start) => Model::<TextEncoder>::from_checkpoint(start, run.device)?.copy_with([])?,
            None => {
                let config = Config { arch, vocabulary: Vocabulary::of(captions)?, widths, recurrent_layers, size };
                Model::new(config, Source::Seed(run.seed), run.device)?
            }
        };
        let crop = [height, width].map(|side| (side * 16 + 18) / 19);
        let tower = Params::build(Source::Seed(!run.seed), run.device, |scope| {
            Downsampler::new(&scope.at("image"), crop, colours, model.config.size, true)
        })?;
        let schedule = Schedule::Trapezoid { warm_up: 50, decay: 0.9 };
        let settings = Settings {
            decay: 0.05,
            clip: Some(1.0),
            ..Settings::adam(run.rate.unwrap_or(rate), [0.9, 0.99], schedule)
        };
        Ok(Self {
            optimiser: Optimiser::new(model.params.entries.iter().chain(&tower.1.entries), settings),
            captions: model.network.encode(captions)?,
            images: Examples::new(images, run.device),
            pace: run.pace(count as usize, batch_size, Budget::Steps(steps)),
            model,
            tower,
            options,
            crop,
            ownership,
        })
    }
}

/// DS-SJE: every mismatched pair should score at least 1 below the matching one, in both directions.
fn structured_hinge(images: &Tensor, texts: &Tensor) -> Tensor {
    let scores = images.matmul(&texts.tr());
    let margins = 1.0 - Tensor::eye(scores.size()[0], (Kind::Float, scores.device()));
    let matching = scores.diagonal(0, 0, 1).unsqueeze(1);
    ((&scores - &matching + &margins).relu() + (scores.tr() - matching + margins).relu()).mean(None)
}

impl Objective for JointEmbedding {
    fn pace(&self) -> Pace {
        self.pace
    }

    fn draw(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let crops = self.images.random_crops(batch.size()[0], self.crop, rng);
        let picked = self.ownership.pick(batch, rng);
        let captions: Vec<&[i64]> = picked.iter().map(|&index| &self.captions[index as usize][..]).collect();
        [("images", self.images.pick(batch)), ("crops", crops), ("tokens", self.model.network.padded(&captions))].into()
    }

    fn step(&mut self, step: &mut Step) {
        let images = crop_and_flip(&self.images.rows(&step.inputs["images"]), self.crop, &step.inputs["crops"]);
        let images = self.tower.0.forward(&scaled(&images, 256, step.precision)).to_kind(Kind::Float);
        let texts = self.model.network.forward(&step.inputs["tokens"], step.precision);
        let loss = match self.options.recipe {
            Recipe::Fast => nn::contrastive_loss(&images, &texts),
            Recipe::Paper => structured_hinge(&images, &texts),
        };
        step.minimise(&mut self.optimiser, &loss);
        step.log("loss", &loss);
    }

    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>) {
        (vec![&self.model.params, &self.tower.1], vec![&self.optimiser])
    }

    fn snapshot(&self) -> Result<Checkpoint> {
        Ok(self.model.copy_with([])?.checkpoint())
    }
}
