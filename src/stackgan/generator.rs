//! The generators of StackGAN (Zhang et al. 2017) and StackGAN++ (Zhang et al. 2018), in the shape of their official
//! PyTorch releases. Stage-II at 128 pixels, which neither release builds, leaves out the last doubling.

use std::ops::RangeInclusive;

use tch::Tensor;

use super::augmentation::{Augmentation, Condition};
use super::config::{Arch, Config, Text};
use crate::error::Result;
use crate::model::Network;
use crate::nn::conv::{Conv, Shape, Spec};
use crate::nn::dense::Standardiser;
use crate::nn::params::{Init, Scope};
use crate::nn::{Activation, Mode};
use crate::text::TextEncoder;
use crate::train::Recipe;

/// How the weights of a generator or a published discriminator start.
pub fn weight_init(config: &Config) -> Init {
    if (config.arch, config.recipe) == (Arch::V2, Recipe::Paper) { Init::Orthogonal } else { Init::normal(0.02) }
}

/// A convolution with batch norm.
pub fn normalised(config: &Config, shape: Shape, inputs: i64, outputs: i64, activation: Activation) -> Spec {
    let (norm, init) = (Some(Init::Normal { mean: 1.0, deviation: 0.02 }), Some(weight_init(config)));
    Spec { has_bias: false, norm, init, ..Spec::biased(shape, inputs, outputs, activation) }
}

/// Convolutions named 0, 1, ...
pub fn series(scope: &Scope, specs: impl IntoIterator<Item = Spec>) -> Result<Vec<Conv>> {
    specs.into_iter().enumerate().map(|(index, spec)| Conv::new(&scope.at(index), spec)).collect()
}

pub fn through(convs: &[Conv], x: &Tensor, mode: Mode) -> Tensor {
    convs.iter().fold(x.shallow_clone(), |x, conv| conv.forward(&x, mode))
}

struct Stage {
    augmentation: Option<Augmentation>,
    /// Stage-II's, from the sketch down to 16 pixels.
    encoder: Vec<Conv>,
    /// Takes in the condition. In the first stage it is the linear map from z and c to 4x4 features.
    joint: Conv,
    residuals: Vec<Vec<Conv>>,
    ups: Vec<Conv>,
    image: Conv,
}

impl Stage {
    fn new(scope: &Scope, config: &Config, index: usize) -> Result<Self> {
        let (Config { arch, widths, later_width: later, activation, .. }, init) = (config.clone(), weight_init(config));
        let block = |shape, inputs, outputs| normalised(config, shape, inputs, outputs, activation);
        // The width at each size, from the joint on.
        let (encoder, widths) = match (arch, index) {
            (_, 0) => (Vec::new(), widths.to_vec()),
            (Arch::V1, _) => {
                let encoder = vec![block(Shape::Down, later, 2 * later), block(Shape::Down, 2 * later, 4 * later)];
                let first = Spec { norm: None, ..block(Shape::Same, 3, later) };
                (
                    [vec![first], encoder].concat(),
                    (0..=(config.size / 16).ilog2()).map(|doublings| (4 * later) >> doublings).collect(),
                )
            }
            (Arch::V2, 1) => (Vec::new(), vec![widths[4], later]),
            (Arch::V2, _) => (Vec::new(), vec![later, later / 2]),
        };
        let (width, embedding) = (widths[0], config.text.size());
        let joint = match index {
            0 => block(Shape::Pointwise, config.noise + embedding.map_or(0, |_| config.condition), 16 * width),
            // Without captions, z is tiled in place of c.
            _ => Spec {
                condition: embedding.map_or(config.noise, |_| config.condition),
                ..block(Shape::Same, width, width)
            },
        };
        let residual =
            [block(Shape::Same, width, width), normalised(config, Shape::Same, width, width, Activation::Identity)];
        let residuals =
            (0..if index == 0 { 0 } else { config.residuals }).map(|k| series(&scope.at("residuals").at(k), residual));
        let augmentation = embedding.filter(|_| index == 0 || arch == Arch::V1);
        Ok(Self {
            augmentation: augmentation
                .map(|size| Augmentation::new(&scope.at("augmentation"), config, size, init))
                .transpose()?,
            encoder: series(&scope.at("encoder"), encoder)?,
            joint: Conv::new(&scope.at("joint"), joint)?,
            residuals: residuals.collect::<Result<_>>()?,
            ups: series(&scope.at("ups"), widths.windows(2).map(|pair| block(Shape::Up, pair[0], pair[1])))?,
            image: Conv::new(
                &scope.at("image"),
                Spec {
                    norm: None,
                    ..normalised(config, Shape::Same, widths[widths.len() - 1], 3, Activation::Identity)
                },
            )?,
        })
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

pub struct Drawn {
    /// `[N, size, size, 3]` in [-1, 1], for each stage asked for.
    pub images: Vec<Tensor>,
    /// The last one drawn.
    pub condition: Option<Condition>,
}

impl Generator {
    pub fn augmentations(&self) -> impl Iterator<Item = &Augmentation> {
        self.stages.iter().filter_map(|stage| stage.augmentation.as_ref())
    }

    /// Draws `stages` from standardised `[N, D]` embeddings and `[N, noise_size]` noise. Earlier stages run frozen.
    pub fn forward(
        &self,
        embeddings: Option<&Tensor>,
        noise: &Tensor,
        stages: RangeInclusive<usize>,
        mode: Mode,
    ) -> Drawn {
        let Config { arch, noise: z_size, condition: c_size, .. } = self.config;
        let (z, mut drawn) = (noise.narrow(1, 0, z_size), Drawn { images: Vec::new(), condition: None });
        let mut carried = Tensor::new();
        for (index, stage) in self.stages[..=*stages.end()].iter().enumerate() {
            let is_wanted = stages.contains(&index);
            let (mode, _guard) =
                if is_wanted { (mode, None) } else { (Mode::frozen(mode.precision), Some(tch::no_grad_guard())) };
            if let Some((augmentation, embeddings)) = stage.augmentation.as_ref().zip(embeddings) {
                drawn.condition =
                    Some(augmentation.forward(embeddings, &noise.narrow(1, z_size + index as i64 * c_size, c_size)));
            }
            let c = drawn.condition.as_ref().map(|condition| &condition.value);
            let mut x = if index == 0 {
                let inputs =
                    Tensor::cat(&[Some(&z), c].into_iter().flatten().collect::<Vec<_>>(), 1).to_kind(mode.precision);
                stage.joint.forward(&inputs.unsqueeze(1).unsqueeze(1), mode).view([z.size()[0], 4, 4, -1])
            } else {
                stage.joint.forward_with(
                    &through(&stage.encoder, &carried, mode),
                    Some(c.unwrap_or(&z)),
                    &stage.joint.weight,
                    mode,
                )
            };
            for residual in &stage.residuals {
                let sum = through(residual, &x, mode) + x;
                x = if arch == Arch::V1 { sum.relu() } else { sum };
            }
            carried = through(&stage.ups, &x, mode);
            if is_wanted || arch == Arch::V1 {
                let image = stage.image.forward(&carried, mode).tanh();
                drawn.images.extend(is_wanted.then(|| image.shallow_clone()));
                carried = if arch == Arch::V1 { image } else { carried };
            }
        }
        drawn
    }
}
