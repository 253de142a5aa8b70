//! Every architecture is a list of one kind of layer. Training runs the list over whole images, and the samplers lower
//! it to a plan, so each architecture is defined once.
//!
//! Only live weights exist. A layer names its taps; with colour, the centre tap is stored as one block per group.

use std::collections::BTreeSet;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::conditioning::Conditioning;
use crate::error::Result;
use crate::kernels::{Reach, Tap};
use crate::nn::neighbourhood::NEIGHBOURS;
use crate::nn::norm::BatchNorm;
use crate::nn::params::{Init, Role, Scope};
use crate::nn::tap_sum::{self, Finish, TapSum, Term};
use crate::nn::{self, Activation, Mode};

/// Names a feature map: the embedded image, the conditioning map, what is known of each pixel's neighbours, or a
/// layer's output.
pub type Id = usize;
pub const PIXELS: Id = 0;
pub const MAP: Id = 1;
pub const CONTEXT: Id = 2;
pub const FIRST_LAYER: Id = 3;

#[derive(Clone, Copy)]
pub struct Features {
    pub width: i64,
    /// Whether they depend on earlier rows alone, and so are known before their row is drawn.
    pub is_early: bool,
}

/// A convolution into a layer.
pub struct Link {
    pub source: Id,
    /// In raster order.
    pub taps: Vec<Tap>,
    /// `[taps, inputs, columns]`, without the centre where that is split.
    whole: Option<Tensor>,
    /// For each group, `[visible inputs, halves * group width]`; `None` where it sees nothing.
    centre: Vec<Option<Tensor>>,
}

pub struct Layer {
    pub links: Vec<Link>,
    pub addends: Vec<Id>,
    pub bias: Option<Tensor>,
    /// Where this layer's columns start in the conditioning bias.
    pub condition: Option<i64>,
    pub activation: Activation,
    /// Follows the activation.
    pub norm: Option<BatchNorm>,
    dropout: f64,
}

/// What an architecture asks of `Graph::add`.
pub struct Spec {
    pub width: i64,
    /// The name, source and taps of each convolution. The masks at the centre tap follow from the source.
    pub links: Vec<(&'static str, Id, Vec<Tap>)>,
    pub addends: Vec<Id>,
    pub activation: Activation,
    pub has_bias: bool,
    pub is_conditioned: bool,
    pub has_norm: bool,
    pub dropout: f64,
    /// Scales the initial weights.
    pub gain: f64,
}

pub struct Graph {
    /// By `Id`.
    pub features: Vec<Features>,
    pub layers: Vec<Layer>,
    pub groups: i64,
    pub conditioned_columns: i64,
    has_condition_bias: bool,
    pub device: Device,
}

impl Graph {
    /// `widths` are those of the inputs, by `Id`. One of width 0 is absent.
    pub fn new(widths: [i64; FIRST_LAYER], groups: i64, has_condition_bias: bool, device: Device) -> Self {
        let features = (0..).zip(widths).map(|(id, width)| Features { width, is_early: id == MAP }).collect();
        Self { features, layers: Vec::new(), groups, conditioned_columns: 0, has_condition_bias, device }
    }

    /// The pixels that the context is made of. A pixel's own features depend on them too.
    pub fn neighbours(&self) -> &'static [Tap] {
        if self.features[CONTEXT].width > 0 { &NEIGHBOURS } else { &[] }
    }

    /// One group's share of `width` features.
    pub fn share(&self, width: i64, group: i64) -> Range<i64> {
        group * width / self.groups..(group + 1) * width / self.groups
    }

    /// How many of `source`'s features `group` sees at the centre tap: mask A for the image, and B for later features.
    pub fn visible(&self, source: Id, group: i64) -> i64 {
        let Features { width, is_early } = self.features[source];
        match source {
            _ if is_early => width,
            PIXELS => self.share(width, group).start,
            _ => self.share(width, group).end,
        }
    }

    /// Whether a convolution's input is known before the row is drawn.
    pub fn reads_early(&self, source: Id, taps: &[Tap]) -> bool {
        self.features[source].is_early || taps.iter().all(|tap| tap.dy < 0)
    }

    pub fn add(&mut self, scope: &Scope, mut spec: Spec) -> Result<Id> {
        let width = spec.width;
        let halves = spec.activation.halves();
        if spec.is_conditioned && self.features[MAP].width > 0 {
            spec.links.push(("map", MAP, vec![Tap::CENTRE]));
        }
        let is_early = spec.links.iter().all(|(_, source, taps)| self.reads_early(*source, taps))
            && spec.addends.iter().all(|&addend| self.features[addend].is_early);
        let inputs: i64 =
            spec.links.iter().map(|(_, source, taps)| taps.len() as i64 * self.features[*source].width).sum();
        let init = Init::Uniform(spec.gain / (inputs as f64).sqrt());
        let mut links = Vec::new();
        for (name, source, mut taps) in spec.links {
            let scope = scope.at(name);
            let inputs = self.features[source].width;
            let is_masked = taps.last() == Some(&Tap::CENTRE) && self.visible(source, 0) < inputs;
            let role = if source == MAP { Role::Other } else { Role::Matrix };
            let shape = [taps.len() as i64 - i64::from(is_masked), inputs, halves * width];
            let whole = (shape[0] > 0).then(|| scope.get("weight", &shape, init, role)).transpose()?;
            let block = |group| {
                let rows = self.visible(source, group);
                let share = self.share(width, group);
                let shape = [rows, halves * (share.end - share.start)];
                (rows > 0).then(|| scope.get(&format!("centre{group}"), &shape, init, role)).transpose()
            };
            let mut centre = if is_masked { (0..self.groups).map(block).collect::<Result<_>>()? } else { Vec::new() };
            if is_masked && centre.iter().all(Option::is_none) {
                taps.pop();
                centre.clear();
            }
            links.push(Link { source, taps, whole, centre });
        }
        let condition = (spec.is_conditioned && self.has_condition_bias).then_some(self.conditioned_columns);
        if condition.is_some() {
            self.conditioned_columns += halves * width;
        }
        self.layers.push(Layer {
            links,
            addends: spec.addends,
            bias: spec
                .has_bias
                .then(|| scope.get("bias", &[halves * width], Init::Constant(0.0), Role::Other))
                .transpose()?,
            condition,
            activation: spec.activation,
            norm: spec.has_norm.then(|| BatchNorm::new(&scope.at("norm"), width, Init::Constant(1.0))).transpose()?,
            dropout: spec.dropout,
        });
        self.features.push(Features { width, is_early });
        Ok(self.features.len() - 1)
    }

    /// `[taps, inputs, columns]` of a link into layer `id`, with zeros where the centre is masked.
    pub fn weight(&self, id: Id, link: &Link) -> Tensor {
        let inputs = self.features[link.source].width;
        let halves = self.layers[id - FIRST_LAYER].activation.halves();
        let blocks = link.centre.iter().zip(0..).map(|(block, group)| {
            let share = self.share(self.features[id].width, group);
            let shape = [inputs, halves, share.end - share.start];
            match block {
                Some(block) => block.constant_pad_nd([0, 0, 0, inputs - block.size()[0]]).view(shape),
                None => Tensor::zeros(shape, (Kind::Float, self.device)),
            }
        });
        let centre =
            (!link.centre.is_empty()).then(|| Tensor::cat(&blocks.collect::<Vec<_>>(), 2).view([1, inputs, -1]));
        match (&link.whole, centre) {
            (Some(whole), Some(centre)) => Tensor::cat(&[whole, &centre], 0),
            (Some(whole), None) => whole.shallow_clone(),
            (None, centre) => centre.expect("a link has a tap"),
        }
    }

    /// `[1, columns]` of layer `id`, before conditioning.
    pub fn bias(&self, id: Id) -> Tensor {
        let layer = &self.layers[id - FIRST_LAYER];
        let zeros =
            || Tensor::zeros([1, layer.activation.halves() * self.features[id].width], (Kind::Float, self.device));
        layer.bias.as_ref().map_or_else(zeros, |bias| bias.unsqueeze(0))
    }

    /// Runs every layer, and ends the last with `finish`. Dropout is on where there is `noise` for it.
    pub fn forward(
        &self,
        (pixels, context): (Tensor, Option<Tensor>),
        conditioning: &Conditioning,
        finish: Finish,
        mode: Mode,
        noise: Option<&Tensor>,
    ) -> Tensor {
        let map = conditioning.map.as_ref().map(|map| map.to_kind(mode.precision));
        let mut maps = vec![Some(pixels), map, context];
        let mut finish = Some(finish);
        let widths =
            self.layers.iter().zip(&self.features[FIRST_LAYER..]).filter(|(layer, _)| layer.condition.is_some());
        let widths: Vec<i64> = widths.map(|(layer, features)| layer.activation.halves() * features.width).collect();
        let mut shifts = conditioning.bias.iter().flat_map(|bias| bias.split_with_sizes(&widths, 1));
        let mut noises = noise.into_iter().flat_map(|noise| noise.unbind(0));
        let mut last_reader = vec![0; self.features.len()];
        for (id, layer) in (FIRST_LAYER..).zip(&self.layers) {
            layer.sources().for_each(|source| last_reader[source] = id);
        }
        for (id, layer) in (FIRST_LAYER..).zip(&self.layers) {
            let read = |source: Id| maps[source].as_ref().expect("a map lives until its last reader").shallow_clone();
            let term =
                |link: &Link| Term { input: read(link.source), taps: link.taps.clone(), weight: self.weight(id, link) };
            let terms = layer.links.iter().map(term).collect();
            let addends = layer.addends.iter().copied().map(read).collect();
            let bias = if layer.condition.is_some()
                && let Some(shift) = shifts.next()
            {
                self.bias(id) + shift
            } else {
                self.bias(id)
            };
            let is_last = id + 1 == self.features.len();
            let finish = if is_last {
                finish.take().expect("one layer is the last")
            } else {
                Finish::Activate(layer.activation)
            };
            let mut output = tap_sum::evaluate(TapSum { terms, addends, bias }, finish);
            if let Some(norm) = &layer.norm {
                output = norm.forward(&output, Activation::Identity, mode);
            }
            if layer.dropout > 0.0
                && let Some(noise) = noises.next()
            {
                output = nn::dropout(&output, layer.dropout, &noise);
            }
            layer.sources().filter(|&source| last_reader[source] == id).for_each(|source| maps[source] = None);
            maps.push(Some(output));
        }
        maps.pop().flatten().expect("the last layer's output")
    }

    /// How many rows above its own an output can depend on.
    pub fn rows_seen(&self) -> i64 {
        let mut seen = vec![Reach::of(self.neighbours()).top as i64; FIRST_LAYER];
        for layer in &self.layers {
            let linked = layer.links.iter().map(|link| seen[link.source] + Reach::of(&link.taps).top as i64);
            seen.push(linked.chain(layer.addends.iter().map(|&addend| seen[addend])).max().unwrap_or(0));
        }
        seen[seen.len() - 1]
    }

    /// The (y, x) of every pixel that a path of taps inside the image joins to the outputs at `target`.
    pub fn receptive_field(&self, target: (i64, i64), width: i64) -> BTreeSet<(i64, i64)> {
        let read = |sites: &BTreeSet<(i64, i64)>, taps: &[Tap]| -> BTreeSet<_> {
            let read = taps.iter().flat_map(|tap| sites.iter().map(|(y, x)| (y + tap.dy, x + tap.dx)));
            read.filter(|(y, x)| *y >= 0 && (0..width).contains(x)).collect()
        };
        let mut reached = vec![BTreeSet::new(); self.features.len()];
        reached[self.features.len() - 1].insert(target);
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let sites = std::mem::take(&mut reached[FIRST_LAYER + index]);
            layer.addends.iter().for_each(|&addend| reached[addend].extend(&sites));
            layer.links.iter().for_each(|link| reached[link.source].extend(read(&sites, &link.taps)));
        }
        let neighbours = read(&(&reached[PIXELS] | &reached[CONTEXT]), self.neighbours());
        &reached[PIXELS] | &neighbours
    }
}

impl Layer {
    fn sources(&self) -> impl Iterator<Item = Id> {
        self.links.iter().map(|link| link.source).chain(self.addends.iter().copied())
    }
}
