//! The adversarial step: the generator runs once, then the discriminators learn, then the generator.

use std::ops::RangeInclusive;

use tch::{Kind, Tensor};

use super::augmentation::Augmentation;
use super::colour;
use super::config::{Arch, Config, Text};
use super::critic::{self, Captions, Critic};
use super::generator::Generator;
use super::recipe::{self, Options, Training};
use crate::backend::replay::{Inputs, upload_all};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::nn::Mode;
use crate::nn::params::{Params, Source};
use crate::optim::Optimiser;
use crate::random::{self, Purpose, Stream};
use crate::text::captions::Ownership;
use crate::train::images::{Examples, crop_and_flip, scaled, shrunk};
use crate::train::{Objective, Pace, Recipe, Run, Step};

/// Every caption's embedding, `[captions, D]`, and how many of them each image owns.
pub type Embedded<'a> = (&'a Tensor, &'a [i64]);

/// What the generator starts from.
pub enum Start<'a> {
    /// A trained text encoder, if `Text` names one.
    Fresh(Text, Option<&'a Checkpoint>),
    /// A generator, whose stages stay. Larger ones are added to it.
    From(&'a Checkpoint),
}

pub struct Adversarial {
    model: Model<Generator>,
    /// The stages that learn: all of V2's, or the last of V1's.
    stages: RangeInclusive<usize>,
    critics: (Vec<Box<dyn Critic>>, Params),
    generator_optimiser: Optimiser,
    critic_optimiser: Optimiser,
    images: Examples,
    captions: Option<(Examples, Ownership)>,
    training: Training,
    run: Run,
}

impl Adversarial {
    /// `images` are uint8 RGB, at least `options.size` a side; each step crops them at random.
    pub fn new(
        options: &Options,
        start: Start,
        images: &Tensor,
        embedded: Option<Embedded>,
        run: &Run,
    ) -> Result<Self> {
        let (is_fresh, device) = (matches!(start, Start::Fresh(..)), run.device);
        let (config, inherited) = match start {
            Start::Fresh(text, encoder) => {
                (options.config(text), encoder.map(|encoder| encoder.tensors_under("text.")))
            }
            Start::From(earlier) => {
                let config = Model::<Generator>::from_checkpoint(earlier, device)?.config;
                ensure!(
                    options.size >= config.size,
                    "the model draws {} pixels, so size cannot be {}",
                    config.size,
                    options.size
                );
                ensure!(
                    config.arch == Arch::V2 || [64, options.size].contains(&config.size),
                    "a trained Stage-II cannot grow: keep size={}, or start from the run's stage-1 folder",
                    config.size
                );
                // A lone first stage is the same in both architectures, so either can extend it.
                let later = if config.size == 64 && options.size > 64 {
                    Options { recipe: config.recipe, ..*options }.config(Text::None)
                } else {
                    config.clone()
                };
                let Config { arch, later_width, residuals, .. } = later;
                (Config { arch, size: options.size, later_width, residuals, ..config }, Some(earlier.tensors_under("")))
            }
        };
        let fresh = Model::<Generator>::new(config, Source::Seed(run.seed), device)?;
        if fresh.config.recipe == Recipe::Fast {
            fresh.network.augmentations().for_each(Augmentation::start_narrow);
        }
        let model = fresh.copy_with(inherited.into_iter().flatten())?;
        let (config, size) = (&model.config, images.size());
        ensure!(
            images.kind() == Kind::Uint8 && size[1].min(size[2]) >= config.size && size[3] == 3,
            "StackGAN trains on 8-bit RGB images of at least {} pixels a side",
            config.size
        );
        let width = embedded.map(|(embeddings, _)| embeddings.size()[1]);
        ensure!(
            width == config.text.size(),
            "the model takes embeddings of size {:?}, not {width:?}",
            config.text.size()
        );
        let mut captions = None;
        if let Some((standardiser, (embeddings, counts))) = model.network.standardiser.as_ref().zip(embedded) {
            ensure!(embeddings.isfinite().all().int64_value(&[]) == 1, "an embedding holds NaN or infinity");
            if is_fresh {
                standardiser.fit(embeddings, true);
            }
            captions = Some((
                Examples::new(embeddings, device),
                Ownership::new(counts, size[0], embeddings.size()[0] as usize)?,
            ));
        }

        ensure!(
            options.matching_weight.is_none() || config.recipe == Recipe::Fast,
            "only the fast recipe has a matching_weight"
        );
        let sizes = config.sizes();
        let stages = if config.arch == Arch::V1 { sizes.len() - 1 } else { 0 }..=sizes.len() - 1;
        let critics = Params::build(Source::Seed(!run.seed), device, |scope| {
            sizes[stages.clone()]
                .iter()
                .map(|&size| critic::new(&scope.at(size), config, size, options.matching_weight))
                .collect()
        })?;
        let mut training = recipe::training(config, size[0] as usize, run);
        training.colour_consistency = options.colour_consistency.unwrap_or(training.colour_consistency);
        let learns = |name: &str| stages.clone().any(|stage| name.starts_with(&format!("stages.{stage}.")));
        Ok(Self {
            generator_optimiser: Optimiser::new(
                model.params.entries.iter().filter(|param| learns(&param.name)),
                training.generator,
            ),
            critic_optimiser: Optimiser::new(&critics.1.entries, training.critics),
            images: Examples::new(images, device),
            model,
            stages,
            critics,
            captions,
            training,
            run: *run,
        })
    }

    /// One caption for each image of `batch`, and noise.
    fn draw_prompts(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let captions = self.captions.as_ref();
        let captions =
            captions.map(|(all, owners)| ("captions", all.pick(&Tensor::from_slice(&owners.pick(batch, rng)))));
        let noise = random::normal(rng, &[batch.size()[0], self.model.config.noise_size()]);
        captions.into_iter().chain([("noise", noise)]).collect()
    }

    /// Standardised.
    fn embeddings(&self, inputs: &Inputs) -> Option<Tensor> {
        let ((all, _), standardiser) = self.captions.as_ref().zip(self.model.network.standardiser.as_ref())?;
        Some(standardiser.forward(&all.rows(&inputs["captions"])))
    }
}

impl Objective for Adversarial {
    fn pace(&self) -> Pace {
        self.training.pace
    }

    fn draw(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let crops = self.images.random_crops(batch.size()[0], [self.model.config.size; 2], rng);
        self.draw_prompts(batch, rng)
            .into_iter()
            .chain([("images", self.images.pick(batch)), ("crops", crops)])
            .collect()
    }

    fn step(&mut self, step: &mut Step) {
        let (size, precision, inputs) = (self.model.config.size, step.precision, step.inputs);
        let real = crop_and_flip(&self.images.rows(&inputs["images"]), [size, size], &inputs["crops"]);
        let (real, embeddings) = (scaled(&real, 256, precision), self.embeddings(inputs));
        let drawn = self.model.network.forward(
            embeddings.as_ref(),
            &inputs["noise"],
            self.stages.clone(),
            Mode::training(precision),
        );
        let (mean, players) =
            (drawn.condition.as_ref().map(|condition| &condition.mean), || self.critics.0.iter().zip(&drawn.images));
        let captions = embeddings.as_ref().zip(mean).map(|(embeddings, mean)| Captions { embeddings, mean });

        let real_like = |fake: &Tensor| shrunk(&real, size / fake.size()[1]);
        let own_losses: Vec<Tensor> = players()
            .map(|(critic, fake)| critic.own_loss(&real_like(fake), &fake.detach(), captions, precision))
            .collect();
        let loss: Tensor = own_losses.iter().sum();
        step.minimise(&mut self.critic_optimiser, &loss);
        step.log("discriminator_loss", &loss);

        let mut loss: Tensor = players().map(|(critic, fake)| critic.generator_loss(fake, captions, precision)).sum();
        if let Some(divergence) = drawn.condition.as_ref().and_then(|condition| condition.divergence()) {
            step.log("kl", &divergence);
            loss += divergence * self.training.divergence_weight;
        }
        if let Some(guidance) = self.training.colour_guidance {
            // At the smallest size, which the larger ones build on.
            loss += guidance.loss(&real, &drawn.images[0], &own_losses[0], &inputs["step"]);
        }
        for pair in drawn.images.windows(2).filter(|_| self.training.colour_consistency > 0.0) {
            loss += colour::change(&pair[0], &pair[1]) * self.training.colour_consistency;
        }
        step.minimise(&mut self.generator_optimiser, &loss);
        step.log("generator_loss", &loss);
    }

    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>) {
        (vec![&self.model.params, &self.critics.1], vec![&self.generator_optimiser, &self.critic_optimiser])
    }

    fn snapshot(&self) -> Result<Checkpoint> {
        let _guard = tch::no_grad_guard();
        let (model, pace) = (self.model.copy_with(self.generator_optimiser.averaged())?, self.training.pace);
        // Averaged weights need batch-norm statistics of their own.
        for pass in 0..256u64.div_ceil(pace.batch_size.max(8) as u64) {
            let rng = &mut random::stream(self.run.seed, Purpose::Calibration, pass);
            let batch = random::integers(rng, pace.batch_size.max(8) as i64, pace.examples as i64);
            let inputs = upload_all(&self.draw_prompts(&batch, rng), self.run.device);
            model.network.forward(
                self.embeddings(&inputs).as_ref(),
                &inputs["noise"],
                self.stages.clone(),
                Mode::calibration(self.run.precision, pass),
            );
        }
        Ok(model.checkpoint())
    }
}
