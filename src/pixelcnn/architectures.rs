//! The three architectures, as lists of layers.

use std::ops::RangeInclusive;

use super::config::{Arch, Config};
use super::graph::{CONTEXT, Graph, Id, PIXELS, Spec};
use crate::error::Result;
use crate::kernels::Tap;
use crate::nn::Activation::{self, Gate, Identity, Relu};
use crate::nn::mixture::Mixture;
use crate::nn::neighbourhood::{CONTEXT_FEATURES, VALUE_FEATURES};
use crate::nn::params::Scope;

/// How far the first layer of `masked` and `gated` reaches: a 7x7 kernel.
const STEM: i64 = 3;

fn rectangle(rows: RangeInclusive<i64>, columns: RangeInclusive<i64>, dilation: i64) -> Vec<Tap> {
    rows.flat_map(|dy| columns.clone().map(move |dx| Tap { dy: dy * dilation, dx: dx * dilation })).collect()
}

/// A square kernel's taps up to and including its centre.
fn causal(reach: i64, dilation: i64) -> Vec<Tap> {
    [rectangle(-reach..=-1, -reach..=reach, dilation), rectangle(0..=0, -reach..=0, dilation)].concat()
}

fn convolution(name: &'static str, source: Id, taps: Vec<Tap>, width: i64, activation: Activation) -> Spec {
    Spec { links: vec![(name, source, taps)], has_bias: true, ..elementwise(Vec::new(), width, activation) }
}

fn pointwise(name: &'static str, source: Id, width: i64, activation: Activation) -> Spec {
    convolution(name, source, vec![Tap::CENTRE], width, activation)
}

fn elementwise(addends: Vec<Id>, width: i64, activation: Activation) -> Spec {
    let links = Vec::new();
    Spec {
        width,
        links,
        addends,
        activation,
        has_bias: false,
        is_conditioned: false,
        has_norm: false,
        dropout: 0.0,
        gain: 1.0,
    }
}

/// Adds a 1x1 convolution of the context, if the network has one.
fn with_context(mut spec: Spec, config: &Config) -> Spec {
    spec.links.extend(config.residual.then(|| ("context", CONTEXT, vec![Tap::CENTRE])));
    spec
}

pub fn build(config: &Config, scope: &Scope) -> Result<Graph> {
    let Config { colours, levels, head_channels, residual, .. } = *config;
    let [value_features, context_features] = match residual {
        true => [VALUE_FEATURES as i64, CONTEXT_FEATURES as i64],
        false => [config.embedding + i64::from(config.scaled_range().is_some()), 0],
    };
    let widths = [colours * value_features, config.map_channels().unwrap_or(0), colours * context_features];
    let mut graph = Graph::new(widths, config.groups(), config.has_condition_bias(), scope.device());
    let mut top = match config.arch {
        Arch::Masked => masked(config, scope, &mut graph),
        Arch::SingleStack => single_stack(config, scope, &mut graph),
        Arch::Gated => gated(config, scope, &mut graph),
    }?;
    if head_channels > 0 {
        top = graph.add(&scope.at("hidden"), pointwise("conv", top, head_channels, Relu))?;
    }
    let outputs = config.mixture().map_or(colours * levels, Mixture::outputs);
    // Through the context, the means are a linear prediction from the neighbours, plus the network's correction.
    let head = with_context(pointwise("conv", top, outputs, Identity), config);
    graph.add(&scope.at("head"), Spec { gain: if residual { 0.1 } else { 1.0 }, ..head })?;
    Ok(graph)
}

/// Each layer's scope and dilation.
fn layers<'a>(config: &Config, scope: &Scope<'a>) -> Vec<(Scope<'a>, i64)> {
    (0..config.layers).map(|k| scope.at("layers").at(k)).zip(config.dilations.iter().copied().cycle()).collect()
}

/// The original: residual bottlenecks of ReLUs around `channels` inner features. It has the blind spot.
fn masked(config: &Config, scope: &Scope, graph: &mut Graph) -> Result<Id> {
    let Config { channels, kernel, dropout, .. } = *config;
    let stem = with_context(convolution("conv", PIXELS, causal(STEM, 1), 2 * channels, Identity), config);
    let mut trunk = graph.add(&scope.at("stem"), Spec { is_conditioned: true, ..stem })?;
    for (scope, dilation) in layers(config, scope) {
        let active = graph.add(&scope, elementwise(vec![trunk], 2 * channels, Relu))?;
        let narrow = graph.add(&scope.at("down"), Spec { gain: 2.0, ..pointwise("conv", active, channels, Relu) })?;
        let middle = convolution("conv", narrow, causal(kernel / 2, dilation), channels, Relu);
        let middle = graph.add(&scope.at("middle"), Spec { is_conditioned: true, dropout, gain: 2.0, ..middle })?;
        trunk = graph.add(
            &scope.at("up"),
            Spec { addends: vec![trunk], gain: 0.3, ..pointwise("conv", middle, 2 * channels, Identity) },
        )?;
    }
    graph.add(scope, elementwise(vec![trunk], 2 * channels, Relu))
}

/// Gated masked layers with batch norm. The only bias is the one that comes with a conditioning map's 1x1.
fn single_stack(config: &Config, scope: &Scope, graph: &mut Graph) -> Result<Id> {
    let Config { channels, kernel, dropout, .. } = *config;
    layers(config, scope).into_iter().try_fold(PIXELS, |source, (scope, dilation)| {
        let gate = convolution("conv", source, causal(kernel / 2, dilation), channels, Gate);
        let gate = if source == PIXELS { with_context(gate, config) } else { gate };
        let has_bias = config.map_channels().is_some();
        graph.add(&scope, Spec { has_bias, is_conditioned: true, has_norm: true, dropout, ..gate })
    })
}

/// A vertical stack over the rows above feeds a horizontal stack over the row so far.
fn gated(config: &Config, scope: &Scope, graph: &mut Graph) -> Result<Id> {
    let Config { channels, kernel, dropout, .. } = *config;
    let reach = kernel / 2;
    let above = convolution("conv", PIXELS, rectangle(-STEM..=-1, -STEM..=STEM, 1), channels, Identity);
    let mut vertical = graph.add(&scope.at("above"), above)?;
    let left = convolution("conv", PIXELS, rectangle(0..=0, -STEM..=0, 1), channels, Identity);
    let mut horizontal = graph.add(&scope.at("left"), with_context(left, config))?;
    for (remaining, (scope, dilation)) in (0..config.layers).rev().zip(layers(config, scope)) {
        let rows =
            convolution("conv", vertical, rectangle(-reach..=0, -reach..=reach, dilation), 2 * channels, Identity);
        let rows = graph.add(&scope.at("vertical"), Spec { gain: 2.0, ..rows })?;
        if remaining > 0 {
            let gate = Spec { is_conditioned: true, ..elementwise(vec![rows], channels, Gate) };
            vertical = graph.add(&scope.at("vertical"), gate)?;
        }
        let mut gate = convolution("conv", horizontal, rectangle(0..=0, -reach..=0, dilation), channels, Gate);
        gate.links.push(("link", rows, vec![Tap::CENTRE]));
        let activated =
            graph.add(&scope.at("horizontal"), Spec { is_conditioned: true, dropout, gain: 3.0, ..gate })?;
        let activation = if remaining > 0 { Identity } else { Relu };
        let out = pointwise("conv", activated, channels, activation);
        horizontal = graph.add(&scope.at("out"), Spec { addends: vec![horizontal], gain: 0.3, ..out })?;
    }
    Ok(horizontal)
}
