//! The generators of StackGAN (Zhang et al. 2017) and StackGAN++ (Zhang et al. 2018).
//!
//! The published shape is that of their official PyTorch releases. Stage-II at 128 pixels, which neither builds, leaves
//! out the last doubling. The modulated shape departs from it twice: z and c reach every layer through its norm (Chen et
//! al. 2019, "On Self Modulation for GANs"), and a later stage adds only detail that the image before it cannot hold.

use std::ops::RangeInclusive;

use tch::{Kind, Tensor};

use super::augmentation::{Augmentation, Condition};
use super::config::{Arch, Config, Text};
use crate::error::Result;
use crate::model::Network;
use crate::nn::conv::{Conv, NormSpec, Shape, Spec};
use crate::nn::dense::Standardiser;
use crate::nn::images::{refine, shrunk, windows};
use crate::nn::params::{Init, Scope};
use crate::nn::{Activation, Mode};
use crate::text::TextEncoder;
use crate::train::Recipe;

/// The side of the window that a stage draws when it is given a corner.
pub const WINDOW_SIDE: i64 = 64;
/// Scales c where a modulated generator lays out its first features. At full strength the caption alone sets the layout.
const CONDITION_IN_LAYOUT: f64 = 0.3;
/// Scales what a modulated stage draws. Its images have no tanh, in which a colour could saturate for good.
const IMAGE_GAIN: f64 = 0.5;

/// How the weights of a generator or a published discriminator start.
pub fn weight_init(config: &Config) -> Init {
    if (config.arch, config.recipe) == (Arch::V2, Recipe::Paper) { Init::Orthogonal } else { Init::normal(0.02) }
}

/// A convolution with batch norm.
pub fn normalised(config: &Config, shape: Shape, inputs: i64, outputs: i64, activation: Activation) -> Spec {
    let norm = Some(NormSpec::Batch(Init::Normal { mean: 1.0, deviation: 0.02 }));
    Spec { has_bias: false, norm, init: Some(weight_init(config)), ..Spec::biased(shape, inputs, outputs, activation) }
}

/// Convolutions named 0, 1, ...
pub fn series(scope: &Scope, specs: impl IntoIterator<Item = Spec>) -> Result<Vec<Conv>> {
    specs.into_iter().enumerate().map(|(index, spec)| Conv::new(&scope.at(index), spec)).collect()
}

/// `vector` goes to those that tile one, or that one modulates.
pub fn through(convs: &[Conv], x: &Tensor, vector: Option<&Tensor>, mode: Mode) -> Tensor {
    convs.iter().fold(x.shallow_clone(), |x, conv| conv.forward_with(&x, vector, &conv.weight, mode))
}

struct Stage {
    augmentation: Option<Augmentation>,
    /// Stage-II's, from the sketch down to a quarter of its size.
    encoder: Vec<Conv>,
    /// In the first stage, the linear map from z and c to a grid of features. Later it takes in the tiled condition.
    joint: Option<Conv>,
    residuals: Vec<Vec<Conv>>,
    ups: Vec<Conv>,
    image: Conv,
}

impl Stage {
    fn new(scope: &Scope, config: &Config, index: usize) -> Result<Self> {
        let Config { arch, later_width: later, activation, modulated, .. } = *config;
        let embedding = config.text.size();
        let latent = config.noise + embedding.map_or(0, |_| config.condition);
        let layer = |shape, inputs, outputs, activation| Spec {
            modulation: if modulated { latent } else { 0 },
            ..normalised(config, shape, inputs, outputs, activation)
        };
        let block = |shape, inputs, outputs| layer(shape, inputs, outputs, activation);
        let bare = |spec: Spec| Spec { norm: None, modulation: 0, ..spec };

        let mut encoder = Vec::new();
        // The width at each size, from the joint on.
        let widths = match (arch, index) {
            (_, 0) => config.widths.to_vec(),
            (Arch::V1, _) => {
                encoder.push(bare(block(Shape::Same, 3, later)));
                encoder.extend([later, 2 * later].map(|width| block(Shape::Down, width, 2 * width)));
                (0..=config.size.doublings() + 2).map(|doublings| ((4 * later) >> doublings).max(1)).collect()
            }
            (Arch::V2, 1) => vec![config.widths[4], later],
            (Arch::V2, _) if modulated => vec![later, later],
            (Arch::V2, _) => vec![later, later / 2],
        };
        let width = widths[0];
        let seed = config.grid().iter().product::<i64>() * width;
        let joint = match (index, modulated) {
            (0, false) => Some(block(Shape::Pointwise, latent, seed)),
            (0, true) => {
                Some(Spec { modulation: 0, init: Some(Init::normal(0.06)), ..block(Shape::Pointwise, latent, seed) })
            }
            // Without captions, z is tiled in place of c.
            (_, false) => Some(Spec {
                condition: embedding.map_or(config.noise, |_| config.condition),
                ..block(Shape::Same, width, width)
            }),
            (_, true) => None,
        };
        let residual = [block(Shape::Same, width, width), layer(Shape::Same, width, width, Activation::Identity)];
        let residuals =
            (0..if index == 0 { 0 } else { config.residuals }).map(|k| series(&scope.at("residuals").at(k), residual));
        let augmentation = embedding.filter(|_| index == 0 || arch == Arch::V1);
        let image = bare(layer(Shape::Same, widths[widths.len() - 1], 3, Activation::Identity));
        let ups = widths.windows(2).map(|pair| block(Shape::Up, pair[0], pair[1]));
        Ok(Self {
            augmentation: augmentation
                .map(|size| Augmentation::of_generator(&scope.at("augmentation"), config, size, weight_init(config)))
                .transpose()?,
            encoder: series(&scope.at("encoder"), encoder)?,
            joint: joint.map(|joint| Conv::new(&scope.at("joint"), joint)).transpose()?,
            residuals: residuals.collect::<Result<_>>()?,
            ups: series(&scope.at("ups"), ups)?,
            image: Conv::new(&scope.at("image"), image)?,
        })
    }

    /// The stage's last features. `x` is the one pixel that holds z and c, or what the stage before carries over.
    fn features(&self, config: &Config, x: &Tensor, vector: &Tensor, mode: Mode) -> Tensor {
        let is_first = x.size()[1] == 1;
        let mut x = through(&self.encoder, x, Some(vector), mode);
        x = through(self.joint.as_slice(), &x, Some(vector), mode);
        if is_first {
            let [height, width] = config.grid();
            x = x.view([x.size()[0], height, width, -1]);
        }
        for residual in &self.residuals {
            let sum = through(residual, &x, Some(vector), mode) + x;
            x = if config.arch == Arch::V1 { sum.relu() } else { sum };
        }
        through(&self.ups, &x, Some(vector), mode)
    }
}

pub struct Generator {
    pub config: Config,
    pub text: Option<TextEncoder>,
    pub standardiser: Option<Standardiser>,
    stages: Vec<Stage>,
}

impl Network for Generator {
    const KIND: &str = "stackgan";
    type Config = Config;

    fn new(config: &Config, scope: &Scope) -> Result<Self> {
        config.check()?;
        let text = if let Text::Encoder { encoder } = &config.text {
            Some(TextEncoder::new(encoder, &scope.at("text"))?)
        } else {
            None
        };
        let standardiser = config.text.size().map(|size| Standardiser::new(&scope.at("standard"), size)).transpose()?;
        let stages = (0..config.sizes().len()).map(|index| Stage::new(&scope.at("stages").at(index), config, index));
        Ok(Self { config: config.clone(), text, standardiser, stages: stages.collect::<Result<_>>()? })
    }
}

/// Which images a forward pass draws.
pub struct Stages<'a> {
    /// Earlier stages run frozen.
    pub wanted: RangeInclusive<usize>,
    /// `[N, 2]` for each of the last stages, which then doubles only the window at that corner of the image before it.
    pub corners: &'a [Tensor],
}

impl Stages<'_> {
    pub fn whole(wanted: RangeInclusive<usize>) -> Self {
        Self { wanted, corners: &[] }
    }
}

pub struct Drawn {
    /// `[N, height, width, 3]` in about [-1, 1], for each stage asked for.
    pub images: Vec<Tensor>,
    /// The last one drawn.
    pub condition: Option<Condition>,
}

impl Generator {
    pub fn augmentations(&self) -> impl Iterator<Item = &Augmentation> {
        self.stages.iter().filter_map(|stage| stage.augmentation.as_ref())
    }

    /// Standardised `[N, D]`, from embeddings or from `[N]` class indices.
    pub fn standardised(&self, conditions: &Tensor) -> Option<Tensor> {
        let standardiser = self.standardiser.as_ref()?;
        let Text::Classes { labels } = &self.config.text else { return Some(standardiser.forward(conditions)) };
        if conditions.dim() == 2 {
            return Some(standardiser.forward(conditions));
        }
        let classes = Tensor::arange(labels.len() as i64, (Kind::Int64, conditions.device()));
        Some(standardiser.forward(&conditions.unsqueeze(1).eq_tensor(&classes).to_kind(Kind::Float)))
    }

    /// Draws from standardised `[N, D]` embeddings and `[N, noise_size]` noise.
    pub fn forward(&self, embeddings: Option<&Tensor>, noise: &Tensor, stages: &Stages, mode: Mode) -> Drawn {
        let config = &self.config;
        let last = *stages.wanted.end();
        let sizes = config.sizes();
        let z = noise.narrow(1, 0, config.noise);
        let mut drawn = Drawn { images: Vec::new(), condition: None };
        let mut carried = Tensor::new();
        let mut image = Tensor::new();
        for (index, stage) in self.stages[..=last].iter().enumerate() {
            let is_wanted = stages.wanted.contains(&index);
            let is_frozen = !is_wanted && config.arch == Arch::V1;
            let _guard = is_frozen.then(tch::no_grad_guard);
            let mode = if is_frozen { Mode::frozen(mode.precision) } else { mode };
            if let Some((augmentation, embeddings)) = stage.augmentation.as_ref().zip(embeddings) {
                let own_noise = noise.narrow(1, config.noise + index as i64 * config.condition, config.condition);
                drawn.condition = Some(augmentation.forward(embeddings, &own_noise));
            }
            let c = drawn.condition.as_ref().map(|condition| &condition.value);
            let latent = c.map_or_else(|| z.shallow_clone(), |c| Tensor::cat(&[&z, c], 1));
            if index == 0 {
                let share = if config.modulated { CONDITION_IN_LAYOUT } else { 1.0 };
                let inputs = c.map_or_else(|| z.shallow_clone(), |c| Tensor::cat(&[&z, &(c * share)], 1));
                carried = inputs.to_kind(mode.precision).unsqueeze(1).unsqueeze(1);
            }
            let corners = (stages.corners.len() + index).checked_sub(last + 1).map(|at| &stages.corners[at]);
            if let Some(corners) = corners {
                [carried, image] = [carried, image].map(|whole| windows(&whole, corners, [WINDOW_SIDE / 2; 2]));
            }
            let vector = if config.modulated { &latent } else { c.unwrap_or(&z) };
            carried = stage.features(config, &carried, vector, mode);
            if !is_wanted && !config.modulated && config.arch == Arch::V2 {
                continue;
            }
            let own = stage.image.forward(&carried, mode);
            image = match (config.modulated, index) {
                (false, _) => own.tanh(),
                (true, 0) => own * IMAGE_GAIN,
                (true, _) => refined(&image, &(own * IMAGE_GAIN)),
            };
            if is_wanted {
                let [height, width] = if corners.is_some() { [WINDOW_SIDE; 2] } else { sizes[index] };
                drawn.images.push(image.slice(1, 0, height, 1).slice(2, 0, width, 1).to_kind(mode.precision));
            }
            if config.arch == Arch::V1 {
                carried = image.to_kind(mode.precision);
            }
        }
        drawn
    }
}

/// `coarse` at the size of `detail`, which supplies what each doubling adds.
fn refined(coarse: &Tensor, detail: &Tensor) -> Tensor {
    if detail.size()[1] == 2 * coarse.size()[1] {
        return refine(coarse, detail);
    }
    refine(&refined(coarse, &shrunk(detail, 2)), detail)
}
