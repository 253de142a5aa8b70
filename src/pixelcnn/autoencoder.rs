//! A convolutional encoder trained end to end with a conditional PixelCNN, or with the paper's MSE baseline.

use std::f64::consts::LN_2;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use super::config::{self, Condition, Preparation};
use super::image_set::ImageSet;
use super::recipe::{self, Extent};
use super::{PixelCnn, mean_nats};
use crate::backend::replay::Inputs;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure, ensure_within, invalid};
use crate::model::{Model, Network};
use crate::nn::Mode;
use crate::nn::params::{Params, Scope, Source};
use crate::nn::pyramid::{Downsampler, Readout, Upsampler};
use crate::optim::Optimiser;
use crate::random::Stream;
use crate::train::images::{quantised, scaled};
use crate::train::{Dataset, Job, Objective, Run, Step, TrainingPlan, refuse_changes};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DecoderKind {
    Pixelcnn,
    Mse,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub decoder: DecoderKind,
    /// Its condition is the code. The MSE decoder takes only the image's shape and levels from it.
    pub pixelcnn: config::Config,
}

enum Decoder {
    PixelCnn(Box<PixelCnn>),
    Mse(Upsampler),
}

pub struct Autoencoder {
    image: config::Config,
    encoder: Downsampler,
    decoder: Decoder,
    device: Device,
}

impl Network for Autoencoder {
    const KIND: &str = "autoencoder";
    type Config = Config;

    fn new(config: &Config, scope: &Scope) -> Result<Self> {
        let image = config.pixelcnn.clone();
        image.check()?;
        let Condition::Vector { size: latent, .. } = image.condition else {
            return Err(invalid!("the decoder's condition must be a vector"));
        };
        ensure!(
            image.scaled_range().is_some(),
            "an auto-encoder takes pixel values, not tokens: use at most 256 levels"
        );
        let size = [image.height, image.width];
        let encoder = Downsampler::new(&scope.at("encoder"), size, image.colours, latent, Readout::Flattened)?;
        let decoder = match config.decoder {
            DecoderKind::Pixelcnn => Decoder::PixelCnn(Box::new(PixelCnn::new(&image, &scope.at("decoder"))?)),
            DecoderKind::Mse => Decoder::Mse(Upsampler::new(&scope.at("decoder"), latent, size, 64, image.colours)?),
        };
        Ok(Self { image, encoder, decoder, device: scope.device() })
    }
}

impl Autoencoder {
    /// `last` is the type of the result.
    fn codes(&self, images: &Tensor, precision: Kind, last: Kind) -> Tensor {
        // The likelihood barely resists a growing code, so it is bounded.
        (self.encoder.forward(&scaled(images, self.image.levels, precision)).to_kind(last) / 3.0).tanh() * 3.0
    }

    fn in_chunks(
        &self,
        rows: &Tensor,
        mut progress: impl FnMut(f64) -> Result<()>,
        work: impl Fn(&Tensor) -> Tensor,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let chunks = rows.split(((1 << 17) / (self.image.height * self.image.width)).max(1), 0);
        let results = chunks.iter().enumerate().map(|(done, rows)| {
            progress(done as f64 / chunks.len() as f64)?;
            Ok(work(&rows.to_device(self.device)).to_device(Device::Cpu))
        });
        Ok(Tensor::cat(&results.collect::<Result<Vec<_>>>()?, 0))
    }

    /// `[N, latent]` f32, on the CPU.
    pub fn encode(&self, images: &Tensor, progress: impl FnMut(f64) -> Result<()>) -> Result<Tensor> {
        self.image.check_images_of_own_size(images)?;
        // A code, and the image drawn from it, must not depend on its batch. That takes f64 in libtorch's products.
        let precision = if self.device == Device::Cpu { Kind::Float } else { Kind::Double };
        self.in_chunks(images, progress, |images| self.codes(images, precision, Kind::Double).to_kind(Kind::Float))
    }

    /// The MSE decoder's images, on the CPU.
    pub fn decode(&self, codes: &Tensor, progress: impl FnMut(f64) -> Result<()>) -> Result<Tensor> {
        let Decoder::Mse(decoder) = &self.decoder else {
            return Err(invalid!("a PixelCNN decoder is sampled, not evaluated"));
        };
        self.in_chunks(codes, progress, |codes| {
            quantised(&decoder.forward(codes), self.image.levels).to_kind(self.image.value_kind())
        })
    }
}

impl Model<Autoencoder> {
    /// The PixelCNN decoder as a model of its own.
    pub fn decoder(&self) -> Option<Checkpoint> {
        let is_pixelcnn = self.config.decoder == DecoderKind::Pixelcnn;
        is_pixelcnn.then(|| Checkpoint::new(PixelCnn::KIND, &self.config.pixelcnn, self.params.under("decoder.")))
    }
}

pub struct Reconstruction {
    model: Model<Autoencoder>,
    optimiser: Optimiser,
    dataset: ImageSet,
    plan: TrainingPlan,
    run: Run,
}

/// An absent value is the recipe's to choose.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    network: recipe::Options,
    decoder: Option<DecoderKind>,
    latent: Option<i64>,
    flip: Option<bool>,
    #[serde(skip_serializing)]
    preparation: Option<Preparation>,
    #[serde(skip_serializing)]
    extent: Option<Extent>,
}

impl Options {
    fn of(config: &Config, flip: Option<bool>) -> Self {
        let network = recipe::Options::of(&config.pixelcnn);
        let latent = config.pixelcnn.condition.vector_size();
        Self { network, decoder: Some(config.decoder), latent, flip, preparation: None, extent: None }
    }

    fn config_to_train(&self, images: &Tensor, extent: Extent, run: &Run) -> Result<Config> {
        let size = self.latent.unwrap_or(10);
        ensure_within("latent", size, 1, config::MOST_CONDITION_SIZE)?;
        let network = recipe::Options { spatial: self.network.spatial.or(Some(true)), ..self.network.clone() };
        let pixelcnn = network.config_to_train(images, Condition::Vector { size, units: None }, extent, run);
        Ok(Config { decoder: self.decoder.unwrap_or(DecoderKind::Pixelcnn), pixelcnn })
    }

    fn config_to_fine_tune(&self, trained: &Config) -> Result<Config> {
        let config =
            Config { decoder: trained.decoder, pixelcnn: self.network.config_to_fine_tune(&trained.pixelcnn)? };
        let resolved = Self::of(&config, self.flip);
        refuse_changes(&Self { network: resolved.network.clone(), preparation: None, ..*self }, &resolved)?;
        Ok(config)
    }
}

impl Reconstruction {
    pub fn new(options: Options, job: &Job) -> Result<Self> {
        let Job { run, data, start, .. } = job;
        let images = data.images()?;
        let dataset = ImageSet::new(data, options.flip, options.extent, run)?;
        let mut model = match start {
            Some(start) => {
                Model::<Autoencoder>::to_fine_tune(start, run.device, |own| options.config_to_fine_tune(own))?
            }
            None => {
                Model::new(options.config_to_train(images, dataset.extent, run)?, Source::Seed(run.seed), run.device)?
            }
        };
        model.config.pixelcnn.check_images_of_own_size(images)?;
        model.config.pixelcnn = model.config.pixelcnn.trained_on(dataset.size, options.preparation)?;
        if let (Decoder::PixelCnn(decoder), None) = (&model.network.decoder, start) {
            super::start::initialise_for(decoder, images);
        }
        let arch = model.config.pixelcnn.arch;
        let plan = recipe::plan_for(&model.config.pixelcnn, dataset.extent, run);
        let optimiser = Optimiser::new(&model.params.entries, recipe::settings(arch, &plan, run.may_stop_early));
        Ok(Self { model, optimiser, dataset, plan, run: *run })
    }
}

impl Objective for Reconstruction {
    fn plan(&self) -> TrainingPlan {
        self.plan
    }

    fn resolved_options(&self) -> Result<Value> {
        Ok(serde_json::to_value(Options::of(&self.model.config, Some(self.dataset.flip)))?)
    }

    fn random_inputs(&self, batch: &Tensor, rng: &mut Stream) -> Inputs {
        let decoder =
            if let Decoder::PixelCnn(decoder) = &self.model.network.decoder { Some(&**decoder) } else { None };
        self.dataset.random_inputs(batch, decoder, rng)
    }

    fn fresh_inputs(&self, fresh: &Dataset, rng: &mut Stream) -> Result<Inputs> {
        self.dataset.fresh_inputs(fresh, &self.model.config.pixelcnn, None, self.run.precision, rng)
    }

    fn step(&mut self, step: &mut Step) {
        let network = &self.model.network;
        let (images, _) = self.dataset.take(step.inputs);
        let codes = network.codes(&images, step.precision, Kind::Float);
        let (name, loss, unit) = match &network.decoder {
            Decoder::PixelCnn(decoder) => {
                let conditioning = decoder.conditioner.forward(Some(&codes), step.precision);
                let nats =
                    decoder.nats(&images, &conditioning, Mode::training(step.precision), step.inputs.get("dropout"));
                ("bits_per_dim", mean_nats(&nats, &images).mean(None), LN_2)
            }
            // Reported for values in [0, 1].
            Decoder::Mse(decoder) => {
                let error = decoder.forward(&codes.to_kind(step.precision))
                    - scaled(&images, network.image.levels, Kind::Float);
                ("mse", error.square().mean(None), 4.0)
            }
        };
        step.minimise(&mut self.optimiser, &loss);
        step.log(name, &(loss / unit));
    }

    fn parts(&self) -> (Vec<&Params>, Vec<&Optimiser>) {
        (vec![&self.model.params], vec![&self.optimiser])
    }

    fn snapshot(&self) -> Result<Checkpoint> {
        let model = self.model.copy_with(self.optimiser.ema())?;
        if let Decoder::PixelCnn(decoder) = &model.network.decoder {
            self.dataset.calibrate(decoder.config.arch, &self.run, |images, _, mode| {
                let codes = model.network.codes(images, mode.precision, Kind::Float);
                decoder.nats(images, &decoder.conditioner.forward(Some(&codes), mode.precision), mode, None)
            });
        }
        Ok(model.checkpoint())
    }
}
