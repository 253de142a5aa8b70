//! Text encoders (Reed et al. 2016, "Learning Deep Representations of Fine-Grained Visual Descriptions").
//!
//! Departures: tokens are embedded instead of one-hot, since an alphabet can hold thousands; convolutions are padded
//! and the mean over steps is masked, so a caption has no fixed length and does not depend on its batch.

pub mod captions;
pub mod objective;
mod vocabulary;

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::backend::threads;
use crate::error::{Result, ensure_within};
use crate::kernels::{Tap, largest_divisor};
use crate::model::Network;
use crate::nn::dense::Linear;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::tap_sum::{self, Finish, TapSum, Term};
use crate::nn::{self, Activation};
pub use vocabulary::Vocabulary;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Arch {
    CharCnn,
    CharCnnRnn,
    WordCnn,
    WordCnnRnn,
}

impl Arch {
    pub fn by_word(self) -> bool {
        matches!(self, Self::WordCnn | Self::WordCnnRnn)
    }

    pub fn is_recurrent(self) -> bool {
        matches!(self, Self::CharCnnRnn | Self::WordCnnRnn)
    }

    /// Each convolution's kernel, and the pooling after it.
    fn stages(self) -> [(i64, i64); 3] {
        if self.by_word() { [(3, 1), (2, 3), (2, 1)] } else { [(4, 3), (4, 3), (4, 1)] }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub arch: Arch,
    pub vocabulary: Vocabulary,
    /// Of the token embedding, then of each convolution. The GRU is as wide as the last.
    pub widths: [i64; 4],
    pub recurrent_layers: i64,
    /// Of a caption's embedding.
    pub size: i64,
}

pub struct TextEncoder {
    pub config: Config,
    tokens: Tensor,
    /// Weight and bias.
    convs: Vec<[Tensor; 2]>,
    /// In libtorch's order and layout.
    recurrent: Vec<Tensor>,
    projection: Linear,
}

impl Network for TextEncoder {
    const KIND: &str = "text-encoder";
    type Config = Config;

    fn new(config: &Config, scope: &Scope) -> Result<Self> {
        let (Config { arch, widths, size, .. }, width) = (config, config.widths[3]);
        widths.iter().chain([size]).try_for_each(|&width| ensure_within("a text encoder's width", width, 1, 8192))?;
        ensure_within(
            "layers",
            config.recurrent_layers,
            i64::from(arch.is_recurrent()),
            if arch.is_recurrent() { 8 } else { 0 },
        )?;
        let tokens = scope.get(
            "tokens",
            &[config.vocabulary.tokens(arch.by_word()), widths[0]],
            Init::normal(0.3),
            Role::Table,
        )?;
        let convs = arch.stages().into_iter().zip(widths.windows(2)).enumerate().map(|(k, ((kernel, _), pair))| {
            let (scope, init) = (scope.at("convs").at(k), Init::normal((2.0 / (kernel * pair[0]) as f64).sqrt()));
            Ok([
                scope.get("weight", &[kernel, pair[0], pair[1]], init, Role::Matrix)?,
                scope.get("bias", &[pair[1]], Init::Constant(0.0), Role::Other)?,
            ])
        });
        let convs = convs.collect::<Result<_>>()?;
        let mut recurrent = Vec::new();
        for layer in 0..config.recurrent_layers {
            for (name, rank) in [("weight_ih", 2), ("weight_hh", 2), ("bias_ih", 1), ("bias_hh", 1)] {
                recurrent.push(scope.at("gru").get(
                    &format!("{name}_l{layer}"),
                    &[3 * width, width][..rank],
                    Init::for_inputs(width),
                    Role::Other,
                )?);
            }
        }
        Ok(Self {
            config: config.clone(),
            tokens,
            convs,
            recurrent,
            projection: Linear::new(&scope.at("projection"), width, *size)?,
        })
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
        let pooling: i64 = self.config.arch.stages().iter().map(|(_, pool)| pool).product();
        let longest = captions.iter().map(|tokens| tokens.len()).max().unwrap_or(1).next_multiple_of(pooling as usize);
        let padded =
            captions.iter().flat_map(|tokens| tokens.iter().copied().chain(std::iter::repeat(0)).take(longest));
        Tensor::from_slice(&padded.collect::<Vec<_>>()).view([captions.len() as i64, -1])
    }

    /// `[N, size]`, before normalisation, from `padded` tokens on the encoder's device.
    pub fn forward(&self, tokens: &Tensor, precision: Kind) -> Tensor {
        let ((count, longest), stages) = (tokens.size2().expect("rows of tokens"), self.config.arch.stages());
        // Features past a caption's end are zeroed after every layer, as if the caption stood alone.
        // Captions are the rows of images, whose taps never leave their row. The kernels prefer few, larger images.
        let rows = largest_divisor(count as usize, 8.min(count as usize / 2)) as i64;
        let mut inside = tokens.ne(0).to_kind(precision).view([-1, rows, longest, 1]);
        let mut x =
            nn::look_up(&self.tokens, &tokens.view(-1)).view([count / rows, rows, longest, -1]).to_kind(precision)
                * &inside;
        for ([weight, bias], (kernel, pool)) in self.convs.iter().zip(stages) {
            let taps = (0..kernel).map(|k| Tap { dy: 0, dx: k - (kernel - 1) / 2 }).collect();
            let sum = TapSum {
                terms: vec![Term { input: x, taps, weight: weight.shallow_clone() }],
                addends: Vec::new(),
                bias: bias.unsqueeze(0),
            };
            x = tap_sum::evaluate(sum, Finish::Activate(Activation::Relu)) * &inside;
            if pool > 1 {
                x = x.permute([0, 3, 1, 2]).max_pool2d([1, pool], [1, pool], 0, 1, false).permute([0, 2, 3, 1]);
                inside = inside.slice(2, 0, None, pool);
            }
        }
        let exact = nn::exact(precision);
        let (width, inside) = (self.config.widths[3], inside.flatten(0, 1).to_kind(exact));
        let mut steps = x.flatten(0, 1).to_kind(exact).layer_norm([width], None::<Tensor>, None, 1e-5, false);
        for layer in self.recurrent.chunks(4) {
            // cuDNN warns on every call unless a layer's weights fill one buffer of their own.
            let flat = Tensor::cat(&Vec::from_iter(layer.iter().map(|weight| weight.view(-1))), 0).to_kind(exact);
            let parts = flat.split_with_sizes(Vec::from_iter(layer.iter().map(|weight| weight.numel() as i64)), 0);
            let weights: Vec<Tensor> = parts.iter().zip(layer).map(|(part, weight)| part.view_as(weight)).collect();
            let start = Tensor::zeros([1, count, width], (exact, tokens.device()));
            steps = steps.gru(&start, &weights, true, 1, 0.0, steps.requires_grad(), false, true).0;
        }
        self.projection
            .forward(&((steps * &inside).sum_dim_intlist(1, false, None) / inside.sum_dim_intlist(1, false, None)))
    }

    /// Unit embeddings `[N, size]` on the encoder's device, in f32 or, for that `precision`, f64.
    pub fn embed(
        &self,
        captions: &[String],
        precision: Kind,
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let (encoded, device) = (self.encode(captions)?, self.tokens.device());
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
