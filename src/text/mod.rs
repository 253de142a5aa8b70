//! Text encoders: a caption's tokens, their embeddings, and a body that makes one vector of those.

mod bag;
pub mod captions;
mod convolutional;
pub mod objective;
mod vocabulary;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::backend::threads;
use crate::error::{Result, ensure_within};
use crate::model::{Model, Network};
use crate::nn;
use crate::nn::params::{Init, Role, Scope, Source};
use bag::Bag;
use convolutional::Convolutional;
pub use vocabulary::{Vocabulary, check_length};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Arch {
    BagOfBigrams,
    CharCnn,
    CharCnnRnn,
    WordCnn,
    WordCnnRnn,
}

impl Arch {
    pub fn by_word(self) -> bool {
        matches!(self, Self::BagOfBigrams | Self::WordCnn | Self::WordCnnRnn)
    }

    pub fn is_recurrent(self) -> bool {
        matches!(self, Self::CharCnnRnn | Self::WordCnnRnn)
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub arch: Arch,
    pub vocabulary: Vocabulary,
    /// Of the token embedding, then of each convolution. The GRU is as wide as the last. A bag has `size` throughout.
    pub widths: [i64; 4],
    pub recurrent_layers: i64,
    /// Of a caption's embedding.
    pub size: i64,
}

pub struct TextEncoder {
    pub config: Config,
    tokens: Tensor,
    body: Body,
}

enum Body {
    Bag(Bag),
    Convolutional(Convolutional),
}

impl Network for TextEncoder {
    const KIND: &str = "text-encoder";
    type Config = Config;

    fn new(config: &Config, scope: &Scope) -> Result<Self> {
        let Config { arch, widths, size, .. } = *config;
        for width in widths.into_iter().chain([size]) {
            ensure_within("a text encoder's width", width, 1, 8192)?;
        }
        let (least, most) = if arch.is_recurrent() { (1, 8) } else { (0, 0) };
        ensure_within("layers", config.recurrent_layers, least, most)?;
        let rows = config.vocabulary.tokens(arch.by_word());
        let table = |width, deviation| scope.get("tokens", &[rows, width], Init::normal(deviation), Role::Table);
        let (tokens, body) = match arch {
            // Small, so that a word says little until it has been learned.
            Arch::BagOfBigrams => (table(size, 0.02)?, Body::Bag(Bag::new(size, scope)?)),
            _ => (table(widths[0], 0.3)?, Body::Convolutional(Convolutional::new(config, scope)?)),
        };
        Ok(Self { config: config.clone(), tokens, body })
    }
}

impl Model<TextEncoder> {
    /// A copy with random embeddings for the new words or characters of `captions`.
    pub fn extended(&self, captions: &[String]) -> Result<Self> {
        let config = Config { vocabulary: self.config.vocabulary.extended(captions)?, ..self.config.clone() };
        let fresh = Self::new(config, Source::Seed(0), self.params.device)?;
        let known = &self.network.tokens;
        let tokens = Tensor::cat(&[known, &fresh.network.tokens.slice(0, known.size()[0], None, 1)], 0);
        fresh.copy_with(self.params.under("").into_iter().chain([("tokens".into(), tokens)]))
    }
}

impl TextEncoder {
    pub fn check(&self, captions: &[String]) -> Result<()> {
        captions.iter().try_for_each(|caption| self.config.vocabulary.check(caption))
    }

    pub fn encode(&self, captions: &[String]) -> Result<Vec<Vec<i64>>> {
        captions.iter().map(|caption| self.config.vocabulary.encode(caption, self.config.arch.by_word())).collect()
    }

    /// `[N, length]` on the CPU, with zeros after each caption up to a length that the pooling divides.
    pub fn padded(&self, captions: &[&[i64]]) -> Tensor {
        let pooling: i64 = convolutional::stages(self.config.arch).iter().map(|(_, pool)| pool).product();
        let longest = captions.iter().map(|tokens| tokens.len()).max().unwrap_or(1).next_multiple_of(pooling as usize);
        let padded =
            captions.iter().flat_map(|tokens| tokens.iter().copied().chain(std::iter::repeat(0)).take(longest));
        Tensor::from_slice(&padded.collect::<Vec<_>>()).view([captions.len() as i64, -1])
    }

    /// `padded`, on the encoder's device.
    pub fn tokens_of(&self, captions: &[String]) -> Result<Tensor> {
        let encoded = self.encode(captions)?;
        Ok(self.padded(&encoded.iter().map(Vec::as_slice).collect::<Vec<_>>()).to_device(self.tokens.device()))
    }

    /// `[N, size]`, before normalisation, from `padded` tokens on the encoder's device.
    pub fn forward(&self, tokens: &Tensor, precision: Kind) -> Tensor {
        match &self.body {
            Body::Bag(bag) => bag.forward(&self.tokens, tokens, nn::exact(precision)),
            Body::Convolutional(layers) => layers.forward(&self.tokens, tokens, precision),
        }
    }

    /// Unit embeddings `[N, size]` on the encoder's device, in f32 or, for that `precision`, f64.
    pub fn embed(
        &self,
        captions: &[String],
        precision: Kind,
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let encoded = self.encode(captions)?;
        let device = self.tokens.device();
        // Captions of like length go together, which saves padding.
        let mut order: Vec<usize> = (0..captions.len()).collect();
        order.sort_by_key(|&index| encoded[index].len());
        let kind = nn::exact(precision);
        let mut embeddings = Tensor::empty([captions.len() as i64, self.config.size], (kind, device));
        let chunk = if device == Device::Cpu { 128 } else { 2048 };
        for (done, indices) in order.chunks(chunk).enumerate() {
            let batch: Vec<&[i64]> = indices.iter().map(|&index| &encoded[index][..]).collect();
            let places = Tensor::from_slice(&indices.iter().map(|&index| index as i64).collect::<Vec<_>>());
            let tokens = self.padded(&batch).to_device(device);
            let work = || self.forward(&tokens, precision);
            let is_tiny = device == Device::Cpu && tokens.numel() as i64 * self.config.widths[3] <= 1 << 14;
            let vectors = if is_tiny { threads::alone(work) } else { work() };
            let _ = embeddings.index_copy_(0, &places.to_device(device), &nn::unit(&vectors));
            progress((done * chunk + indices.len()) as f64 / captions.len() as f64)?;
        }
        Ok(embeddings)
    }
}
