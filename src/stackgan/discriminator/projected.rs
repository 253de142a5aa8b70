//! The fast recipe's discriminator: one small head on each depth of a frozen network (Sauer et al. 2021, "Projected
//! GANs Converge Faster"). Departures: features are standardised and not mixed at random, and heads have group norm in
//! place of spectral and batch norm. Each head also predicts the image's caption.

use tch::{Kind, Tensor};

use super::{Captions, Discriminator};
use crate::error::Result;
use crate::nn::conv::Shape::{self, Down, Pointwise};
use crate::nn::conv::{Conv, NormSpec, Spec};
use crate::nn::dense::Linear;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::{self, Activation, Mode};
use crate::stackgan::generator::{series, through};

/// Of every head's last layer.
const WIDTH: i64 = 128;
/// Each depth's head. Deep features see much of the image already, and wider kernels on them overpower the generator.
const LAYERS: [[(Shape, i64); 2]; 4] = [
    [(Down, 64), (Down, WIDTH)],
    [(Down, 128), (Pointwise, WIDTH)],
    [(Pointwise, 256), (Pointwise, WIDTH)],
    [(Pointwise, 256), (Pointwise, WIDTH)],
];
/// Of the discriminator's own matching loss.
const MATCHING_WEIGHT: f64 = 0.5;
/// Of the cosine distance in the matching loss. The contrastive term alone is content once the colour is right.
const REGRESSION_WEIGHT: f64 = 2.0;
/// Of the maximum mean discrepancy in the generator's loss.
const DISCREPANCY_WEIGHT: f64 = 3.0;
/// The `b` of the discrepancy's kernel, `exp(b * cosine) / b`.
const INVERSE_TEMPERATURE: f64 = 3.0;
/// The hinge loss of a head below which the handicap grows. At chance that loss is 2, and on photographs about 1.
const LEAST_HINGE: f64 = 0.5;
/// The handicap moves this many times as fast as a weight.
const HANDICAP_GAIN: f64 = 5.0;
/// What a full handicap adds to the generator's matching weight, as a multiple of it. A head that wins outright has
/// steep scores, which would drown the caption.
const MATCHING_BOOST: f64 = 3.0;

struct Head {
    /// These standardise each channel of the real images' features.
    scale: Tensor,
    shift: Tensor,
    convs: Vec<Conv>,
    /// Of each patch.
    score: Linear,
}

impl Head {
    /// `examples` are some real images' features.
    fn new(scope: &Scope, layers: [(Shape, i64); 2], examples: &Tensor) -> Result<Self> {
        let channels = examples.size()[3];
        let specs = layers.into_iter().zip([channels, layers[0].1]).map(|((shape, outputs), inputs)| Spec {
            has_bias: false,
            norm: Some(NormSpec::Group),
            ..Spec::biased(shape, inputs, outputs, Activation::Leaky)
        });
        let mut head = Self {
            scale: scope.get("scale", &[channels], Init::Constant(1.0), Role::Statistic)?,
            shift: scope.get("shift", &[channels], Init::Constant(0.0), Role::Statistic)?,
            convs: series(&scope.at("convs"), specs)?,
            score: Linear::new(&scope.at("score"), WIDTH, 1)?,
        };
        // Tensors are undefined in the pass that only counts them.
        if head.scale.defined() {
            let rows = examples.flatten(0, 2).to_kind(Kind::Float);
            // A channel that hardly varies must not be blown up.
            head.scale.copy_(&(rows.std_dim(0, false, false) + rows.std(false) * 0.05 + 1e-6).reciprocal());
            head.shift.copy_(&(-rows.mean_dim(0, false, None) * &head.scale));
        }
        Ok(head)
    }
}

pub struct Projected {
    heads: Vec<Head>,
    /// `[heads, WIDTH, D]`: predicts the caption's embedding from a head's mean features.
    embedding: Option<Tensor>,
    /// The optimiser moves it as it would a Lagrange multiplier, so it is saved and shared as any weight is.
    handicap: Tensor,
    /// Of the generator's matching loss. More buys obedience with variety.
    matching_weight: f64,
}

/// Each head's scores `[N, patches]`, and all their predicted embeddings `[heads, N, D]`, of length 1.
struct Predictions {
    scores: Vec<Tensor>,
    embeddings: Option<Tensor>,
}

impl Projected {
    /// `examples` are the features of some real images, and `embedding` is the length of a caption's.
    pub fn new(scope: &Scope, examples: &[Tensor], embedding: Option<i64>, matching_weight: f64) -> Result<Self> {
        let head = |(depth, examples)| Head::new(&scope.at("heads").at(depth), LAYERS[depth], examples);
        let heads: Vec<Head> = examples.iter().enumerate().map(head).collect::<Result<_>>()?;
        let weight =
            |size| scope.get("embedding", &[heads.len() as i64, WIDTH, size], Init::for_inputs(WIDTH), Role::Other);
        Ok(Self {
            embedding: embedding.map(weight).transpose()?,
            handicap: scope.get("handicap", &[1], Init::Constant(0.5 / HANDICAP_GAIN), Role::Other)?,
            heads,
            matching_weight,
        })
    }

    fn forward(&self, features: &[Tensor], precision: Kind) -> Predictions {
        let mut scores = Vec::new();
        let mut pooled = Vec::new();
        for (head, features) in self.heads.iter().zip(features) {
            let patches = through(&head.convs, features, None, Mode::training(precision));
            let patches = patches.flatten(1, 2).to_kind(Kind::Float);
            scores.push(head.score.forward(&patches.flatten(0, 1)).view([patches.size()[0], -1]));
            pooled.push(patches.mean_dim(1, false, None));
        }
        let embeddings = self.embedding.as_ref().map(|weight| nn::unit(&Tensor::stack(&pooled, 0).bmm(weight)));
        Predictions { scores, embeddings }
    }

    fn level(&self) -> Tensor {
        (self.handicap.detach().squeeze() * HANDICAP_GAIN).clamp(0.0, 1.0)
    }

    /// Zero, with a gradient that raises the handicap while `hinge` is under `LEAST_HINGE` and keeps it near [0, 1].
    fn handicap_loss(&self, hinge: &Tensor) -> Tensor {
        let level = self.handicap.squeeze() * HANDICAP_GAIN;
        let gradient = hinge - LEAST_HINGE + (&level - level.clamp(0.0, 1.0)) * 10.0;
        (&level - level.detach()) * gradient.detach()
    }
}

impl Predictions {
    /// Each head's scores, plus the cosine with the caption. Without that, the embedding would never be trained on a
    /// generated image, and the generator could satisfy it with the wrong picture.
    fn paired_scores(&self, captions: Option<&Tensor>) -> Vec<Tensor> {
        let Some((predicted, captions)) = self.embeddings.as_ref().zip(captions) else {
            return self.scores.iter().map(Tensor::shallow_clone).collect();
        };
        self.scores.iter().zip(cosines(predicted, captions).unbind(0)).map(|(scores, cosine)| scores + cosine).collect()
    }

    /// Summed over the heads, on the first images: one for each caption.
    fn matching_loss(&self, captions: Option<&Tensor>) -> Option<Tensor> {
        let (predicted, captions) = self.embeddings.as_ref().zip(captions)?;
        let predicted = predicted.narrow(1, 0, captions.size()[0]);
        let distance = 1f64 - cosines(&predicted, captions).mean(None);
        Some((nn::contrastive_loss(&predicted, captions) + distance * REGRESSION_WEIGHT) * self.scores.len() as f64)
    }
}

/// `[heads, N, 1]`
fn cosines(predicted: &Tensor, captions: &Tensor) -> Tensor {
    (predicted * nn::unit(captions)).sum_dim_intlist(2, true, None)
}

/// The maximum mean discrepancy between two batches of whole feature maps, less its constant term. Heads that score
/// patches hardly notice when all images share one layout, and this pushes such images apart.
fn discrepancy(real: &Tensor, fake: &Tensor) -> Tensor {
    let count = fake.size()[0];
    let both = Tensor::cat(&[fake, real], 0).flatten(1, -1).to_kind(Kind::Float);
    let products = both.matmul(&both.tr());
    let inverse_lengths = (products.diagonal(0, 0, 1) + 1e-12).rsqrt();
    let cosines = (products * inverse_lengths.outer(&inverse_lengths)).narrow(0, 0, count);
    let kernel = ((cosines * INVERSE_TEMPERATURE).exp() / INVERSE_TEMPERATURE).split(count, 1);
    // An image is not compared with itself, nor with the real one that shares its caption.
    let others = 1f64 - Tensor::eye(count, (Kind::Float, fake.device()));
    ((&kernel[0] - &kernel[1] * 2f64) * others).sum(None) / (count * (count - 1)).max(1) as f64
}

impl Discriminator for Projected {
    fn prepare(&self, features: Vec<Tensor>) -> Vec<Tensor> {
        self.heads.iter().zip(&features).map(|(head, x)| nn::norm::fixed_affine(x, &head.scale, &head.shift)).collect()
    }

    fn handicap(&self) -> Option<Tensor> {
        Some(self.level())
    }

    fn own_loss(&self, real: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let count = real[0].size()[0];
        let both: Vec<Tensor> = real.iter().zip(fake).map(|(real, fake)| Tensor::cat(&[real, fake], 0)).collect();
        let predictions = self.forward(&both, precision);
        let captions = captions.map(|captions| captions.embeddings);
        let signs = nn::constant::indices(&[-1, 1], real[0].device()).view([2, 1, 1]);
        let hinge = |scores: &Tensor| (scores.view([2, count, -1]) * &signs + 1.0).relu().mean(None) * 2.0;
        let hinges: Tensor =
            predictions.paired_scores(captions.map(|all| all.repeat([2, 1])).as_ref()).iter().map(hinge).sum();
        let loss = &hinges + self.handicap_loss(&(&hinges / self.heads.len() as f64));
        match predictions.matching_loss(captions) {
            Some(matching) => loss + matching * MATCHING_WEIGHT,
            None => loss,
        }
    }

    fn generator_loss(&self, real: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor {
        let predictions = self.forward(fake, precision);
        let captions = captions.map(|captions| captions.embeddings);
        let mut loss: Tensor = predictions.paired_scores(captions).iter().map(|scores| -scores.mean(None)).sum();
        // The first depth is too fine to show a layout.
        for (real, fake) in real.iter().zip(fake).skip(1) {
            loss += discrepancy(real, fake) * DISCREPANCY_WEIGHT;
        }
        let weight = (self.level() * MATCHING_BOOST + 1.0) * self.matching_weight;
        match predictions.matching_loss(captions) {
            Some(matching) => loss + matching * &weight,
            None => loss,
        }
    }
}
