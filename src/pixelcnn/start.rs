//! A new network's head start, which saves its first few hundred steps.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use tch::{Kind, Tensor};

use super::PixelCnn;
use super::config::{Arch, Config, Head};

/// What needs no data.
pub fn initialise(network: &PixelCnn) {
    initialise_embedding(network);
    initialise_residual_head(network);
}

fn head_bias(network: &PixelCnn) -> Option<&Tensor> {
    network.graph.layers.last().and_then(|layer| layer.bias.as_ref())
}

/// Each colour follows the error of the one before, and so has a narrower scale than the first.
fn initialise_residual_head(network: &PixelCnn) {
    let mixture = network.config.mixture().filter(|mixture| mixture.is_residual);
    let Some((mixture, bias)) = mixture.zip(head_bias(network)) else { return };
    let rows = bias.view([-1, mixture.components]);
    // Components that start alike would stay alike.
    let places = Tensor::arange(mixture.components, (Kind::Float, bias.device()));
    let spread = (places + 0.5) * (2.0 / mixture.components as f64) - 1.0;
    rows.get(mixture.log_scale_row(0)).copy_(&(&spread - 1.0));
    for colour in 1..mixture.colours {
        rows.get(mixture.log_scale_row(colour)).copy_(&(&spread - 2.0));
        let _ = rows.get(mixture.coefficient_row(colour, colour - 1)).fill_(0.9);
    }
}

/// Ordered values start as sinusoids, from half a cycle over the range up to one cycle in four values.
fn initialise_embedding(network: &PixelCnn) {
    let Config { colours, levels, embedding: width, .. } = network.config;
    if let Some(embedding) = network.embedding.as_ref().filter(|_| network.config.scaled_range().is_some()) {
        let octaves = ((width - 1) / 2).max(1) as f64;
        let wave = |feature: i64, value: i64| {
            let cycles = 0.5 * (levels as f64 / 2.0).powf((feature / 2) as f64 / octaves);
            (TAU * (cycles * value as f64 / levels as f64 + (feature % 2) as f64 / 4.0)).sin()
        };
        let row = |value| (0..width).map(move |feature| (wave(feature, value) - wave(feature, 0)) * FRAC_1_SQRT_2);
        let table: Vec<f64> = (0..colours).flat_map(|_| (0..levels).flat_map(row)).collect();
        embedding.shallow_clone().copy_(&Tensor::from_slice(&table).view([-1, width]));
    }
}

/// As `initialise`, with the training images.
pub fn initialise_for(network: &PixelCnn, images: &Tensor) {
    let Config { arch, head, colours, levels, .. } = network.config;
    initialise(network);
    // The softmax starts at each colour's histogram.
    if let Some(bias) = head_bias(network).filter(|_| head == Head::Softmax && arch != Arch::SingleStack) {
        let some = images.slice(0, 0, None, images.numel().div_ceil(1 << 21) as i64).to_kind(Kind::Int64);
        let counts = (some + Tensor::arange(colours, (Kind::Int64, images.device())) * levels)
            .view(-1)
            .bincount(None::<Tensor>, colours * levels);
        let logits = (counts + 1).to_kind(Kind::Float).log();
        bias.shallow_clone().copy_(&(&logits - logits.mean(None)));
    }
}
