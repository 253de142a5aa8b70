//! The encoders of Reed et al. 2016, "Learning Deep Representations of Fine-Grained Visual Descriptions".
//!
//! Departures: tokens are embedded instead of one-hot, since an alphabet can hold thousands; convolutions are padded
//! and the mean over steps is masked, so a caption has no fixed length and does not depend on its batch.

use tch::{Kind, Tensor};

use super::{Arch, Config};
use crate::error::Result;
use crate::kernels::{Tap, largest_divisor};
use crate::nn::dense::Linear;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::tap_sum::{self, Finish, TapSum, Term};
use crate::nn::{self, Activation};

/// Each convolution's kernel, and the pooling after it.
pub fn stages(arch: Arch) -> [(i64, i64); 3] {
    if arch.by_word() { [(3, 1), (2, 3), (2, 1)] } else { [(4, 3), (4, 3), (4, 1)] }
}

pub struct Convolutional {
    arch: Arch,
    /// Weight and bias.
    convs: Vec<[Tensor; 2]>,
    /// In libtorch's order and layout.
    recurrent: Vec<Tensor>,
    projection: Linear,
}

impl Convolutional {
    pub fn new(config: &Config, scope: &Scope) -> Result<Self> {
        let Config { arch, widths, size, .. } = *config;
        let width = widths[3];
        let convs = stages(arch).into_iter().zip(widths.windows(2)).enumerate().map(|(k, ((kernel, _), pair))| {
            let scope = scope.at("convs").at(k);
            let init = Init::normal((2.0 / (kernel * pair[0]) as f64).sqrt());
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
        Ok(Self { arch, convs, recurrent, projection: Linear::new(&scope.at("projection"), width, size)? })
    }

    /// `table` holds each token's embedding.
    pub fn forward(&self, table: &Tensor, tokens: &Tensor, precision: Kind) -> Tensor {
        let (count, longest) = tokens.size2().expect("rows of tokens");
        // Features past a caption's end are zeroed after every layer, as if the caption stood alone.
        // Captions are the rows of images, whose taps never leave their row. The kernels prefer few, larger images.
        let rows = largest_divisor(count as usize, 8.min(count as usize / 2)) as i64;
        let mut inside = tokens.ne(0).to_kind(precision).view([-1, rows, longest, 1]);
        let mut x =
            nn::look_up(table, &tokens.view(-1)).view([count / rows, rows, longest, -1]).to_kind(precision) * &inside;
        for ([weight, bias], (kernel, pool)) in self.convs.iter().zip(stages(self.arch)) {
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
        let width = x.size()[3];
        let inside = inside.flatten(0, 1).to_kind(exact);
        let mut steps = x.flatten(0, 1).to_kind(exact).layer_norm([width], None::<Tensor>, None, 1e-5, false);
        // cuDNN's GRU rounds f32 to TF32, and has no switch for one call. That suits training alone.
        let gru_kind = if steps.device().is_cuda() && !steps.requires_grad() { Kind::Double } else { exact };
        for layer in self.recurrent.chunks(4) {
            // cuDNN warns on every call unless a layer's weights fill one buffer of their own.
            let flat = Tensor::cat(&Vec::from_iter(layer.iter().map(|weight| weight.view(-1))), 0).to_kind(gru_kind);
            let parts = flat.split_with_sizes(Vec::from_iter(layer.iter().map(|weight| weight.numel() as i64)), 0);
            let weights: Vec<Tensor> = parts.iter().zip(layer).map(|(part, weight)| part.view_as(weight)).collect();
            let start = Tensor::zeros([1, count, width], (gru_kind, tokens.device()));
            let has_biases = true;
            let train = steps.requires_grad();
            let bidirectional = false;
            let batch_first = true;
            let inputs = steps.to_kind(gru_kind);
            steps =
                inputs.gru(&start, &weights, has_biases, 1, 0.0, train, bidirectional, batch_first).0.to_kind(exact);
        }
        self.projection
            .forward(&((steps * &inside).sum_dim_intlist(1, false, None) / inside.sum_dim_intlist(1, false, None)))
    }
}
