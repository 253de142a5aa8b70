//! A PixelCNN lowered to buffers, matrix products and an order of pixels. Each activation is computed once.
//!
//! With a vertical stack, pixels go in raster order, and all that depends on earlier rows alone runs once per row.
//! Without one, a pixel needs only a few columns of lead in the row above, so each step draws a skewed wavefront.
//! A large image always goes by wavefronts, in which the vertical stack's layers run a few columns ahead.
//! With colour, each pass computes only its own group of features.
//!
//! The order of pixels and of each sum is part of the format of compressed streams.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::order::{Buffer, Layout, Order, Site};
use crate::kernels::{Reach, Tap};
use crate::nn::Activation;
use crate::nn::mixture::Mixture;
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::graph::{FIRST_LAYER, Graph, Id, Link, MAP};

/// An image is large from this height and width on, if its wavefronts hold `LARGE_WAVEFRONT` pixels.
const LARGE_SIZE: [usize; 2] = [16, 64];
const LARGE_WAVEFRONT: usize = 8;

/// Which orders a back end can follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Orders {
    OfSmallImages,
    Any,
}

/// The first `features` of a buffer at each of some taps.
pub struct Read {
    pub buffer: Id,
    pub taps: Vec<Tap>,
    pub features: usize,
}

/// `target[features] = activation(reads x weight + bias + addends) * scale + shift`
pub struct Op {
    pub reads: Vec<Read>,
    /// `[values read, columns]`
    pub weight: Tensor,
    /// `[1, columns]`
    bias: Tensor,
    /// This op's columns of the conditioning bias.
    condition: Option<Tensor>,
    /// A buffer, and where this op's columns start in it.
    pub addends: Vec<(Id, usize)>,
    pub activation: Activation,
    pub norm: Option<[Tensor; 2]>,
    pub target: Id,
    pub features: Range<usize>,
    /// Columns ahead of the drawn pixel, in a large image.
    pub lead: usize,
}

impl Op {
    /// The reads as a buffer, a tap, and the floats to read from there on: taps that are neighbours in memory join.
    pub fn runs<'a>(&'a self, buffers: &'a [Buffer]) -> impl Iterator<Item = (Id, Tap, usize)> + 'a {
        self.reads.iter().flat_map(|read| {
            let has_rows = matches!(buffers[read.buffer].layout, Layout::Rows { .. });
            let runs = read.taps.chunk_by(move |a, b| has_rows && a.dy == b.dy && a.dx + 1 == b.dx);
            runs.map(|run| (read.buffer, run[0], run.len() * read.features))
        })
    }

    /// `[1 or N, columns]`, given the images' conditioning bias.
    pub fn bias(&self, conditioning: Option<&Tensor>) -> Tensor {
        match self.condition.as_ref().zip(conditioning) {
            Some((columns, conditioning)) => conditioning.index_select(1, columns) + &self.bias,
            None => self.bias.shallow_clone(),
        }
    }
}

pub struct Plan {
    pub order: Order,
    pub is_large: bool,
    pub colours: usize,
    pub levels: usize,
    /// By the graph's `Id`, then any that lowering added.
    pub buffers: Vec<Buffer>,
    /// Those that depend on earlier rows alone. They run over a whole row before its first pixel or, in a large image,
    /// first in each step.
    pub row_ops: Vec<Op>,
    /// Run in each step. After each pass, its colours are drawn from the `outputs` buffer.
    pub passes: Vec<Vec<Op>>,
    pub outputs: Id,
    /// What a drawn value writes to the pixel buffer, unless the mixture is residual: `[colours * levels, features]`.
    pub table: Tensor,
    pub mixture: Option<Mixture>,
}

impl Plan {
    pub fn lower(model: &PixelCnn, [height, width]: [usize; 2], orders: Orders) -> Self {
        let graph = &model.graph;
        let leads = leads(graph);
        let skew = least_skew(graph, &leads);
        let is_large =
            orders == Orders::Any && height >= LARGE_SIZE[0] && width >= LARGE_SIZE[1].max(LARGE_WAVEFRONT * skew);
        let is_raster = !is_large && graph.features[FIRST_LAYER..].iter().any(|features| features.is_early);
        let order = Order {
            height,
            width,
            skew: if is_raster { width } else { width.min(skew) },
            lead: if is_large { leads[FIRST_LAYER..].iter().copied().max().unwrap_or(0) } else { 0 },
        };
        let mut widths: Vec<usize> = graph.features.iter().map(|features| features.width as usize).collect();
        let mut row_ops = Vec::new();
        let mut passes = Vec::from_iter((0..graph.groups).map(|_| Vec::new()));
        for (id, layer) in (FIRST_LAYER..).zip(&graph.layers) {
            if graph.features[id].is_early {
                let op = lower_layer(graph, id, None, &Vec::from_iter(&layer.links));
                row_ops.push(Op { lead: if is_large { leads[id] } else { 0 }, ..op });
                continue;
            }
            let (early, late): (Vec<&Link>, Vec<&Link>) =
                layer.links.iter().partition(|link| is_raster && graph.reads_early(link.source, &link.taps));
            for (group, pass) in (0..).zip(&mut passes) {
                let mut op = lower_layer(graph, id, Some(group), &late);
                if !early.is_empty() {
                    // Summed once per row, which also keeps these weights out of the cache between pixels.
                    let sum = bare_sum(lower_layer(graph, id, Some(group), &early), widths.len());
                    widths.push(sum.features.len());
                    op.addends.push((sum.target, 0));
                    row_ops.push(sum);
                }
                pass.push(op);
            }
        }
        let mut plan = Self {
            order,
            is_large,
            colours: model.config.colours as usize,
            levels: model.config.levels as usize,
            buffers: Vec::new(),
            row_ops,
            passes,
            outputs: graph.features.len() - 1,
            table: model.input_table(),
            mixture: model.config.mixture(),
        };
        for (id, features) in widths.into_iter().enumerate() {
            let is_early = graph.features.get(id).is_none_or(|features| features.is_early);
            plan.buffers.push(plan.next_buffer(features, is_early));
        }
        plan
    }

    /// Large enough that nothing is overwritten before its last reader.
    fn next_buffer(&self, width: usize, is_early: bool) -> Buffer {
        let id = self.buffers.len();
        let order = self.order;
        // Each tap that reads it, with its reader's lead.
        let mut readers: Vec<(Tap, usize)> = Vec::new();
        for op in self.ops() {
            let taps = op.reads.iter().filter(|read| read.buffer == id).flat_map(|read| read.taps.iter().copied());
            let added = op.addends.iter().filter(|addend| addend.0 == id).map(|_| Tap::CENTRE);
            readers.extend(taps.chain(added).map(|tap| (tap, op.lead)));
        }
        let reach = Reach::of(readers.iter().map(|(tap, _)| tap));
        let (rows, columns, layout) = if id == MAP {
            (order.height, order.width, Layout::Rows { left: 0 })
        } else if self.is_large {
            let lead = self.ops().find(|op| op.target == id).map_or(0, |op| op.lead as i64);
            let age = |(tap, reader): &(Tap, usize)| lead - *reader as i64 - tap.dx - tap.dy * order.skew as i64;
            let wavefronts = readers.iter().map(age).max().unwrap_or(0) as usize + 1;
            let layout = Layout::Wavefronts { skew: order.skew, image_width: order.width };
            (order.most_sites(), wavefronts.next_power_of_two(), layout)
        } else {
            let is_passing = reach == Reach::default() && !is_early;
            let columns = if is_passing { 1 } else { reach.left + order.width + reach.right };
            (order.most_sites() + reach.top, columns, Layout::Rows { left: reach.left })
        };
        Buffer { start: self.state_size(), width, rows: rows.next_power_of_two(), columns, layout }
    }

    /// Height, width and colours.
    pub fn shape(&self) -> [i64; 3] {
        [self.order.height, self.order.width, self.colours].map(|size| size as i64)
    }

    /// All the steps, in equal stretches of at most about `work` multiply-adds for one image.
    pub fn stretches(&self, work: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let Order { height, width, .. } = self.order;
        let total = height * width * self.ops().map(|op| op.weight.numel() + 64).sum::<usize>();
        let steps = self.order.steps();
        let length = steps.div_ceil(total.div_ceil(work));
        (0..steps).step_by(length).map(move |start| start..steps.min(start + length))
    }

    /// The pixels that `row_ops` cover before `step` of a small image: none, or the row that it starts.
    pub fn row_sites(&self, step: usize) -> impl Iterator<Item = Site> + use<> {
        let Order { width, skew, .. } = self.order;
        let starts_row = !self.row_ops.is_empty() && step.is_multiple_of(skew);
        let count = if starts_row { width } else { 0 };
        (0..count).map(move |x| (step / skew, x))
    }

    /// The colours drawn after `pass`.
    pub fn colours_of(&self, pass: usize) -> Range<usize> {
        let each = self.colours / self.passes.len();
        pass * each..(pass + 1) * each
    }

    /// Row ops, then each pass's.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.row_ops.iter().chain(self.passes.iter().flatten())
    }

    /// Floats of cache for one image.
    pub fn state_size(&self) -> usize {
        self.buffers.last().map_or(0, Buffer::end)
    }
}

/// By `Id`: how many columns ahead of the drawn pixel a feature map must be known, in that pixel's own row.
fn leads(graph: &Graph) -> Vec<usize> {
    let mut leads = vec![0; graph.features.len()];
    for (index, layer) in graph.layers.iter().enumerate().rev() {
        let own = leads[FIRST_LAYER + index];
        let linked = layer.links.iter().flat_map(|link| link.taps.iter().map(|tap| (link.source, *tap)));
        for (source, tap) in linked.chain(layer.addends.iter().map(|&addend| (addend, Tap::CENTRE))) {
            if tap.dy == 0 {
                leads[source] = leads[source].max(usize::saturating_add_signed(own, tap.dx as isize));
            }
        }
    }
    leads
}

/// With it, all that a step reads of other rows comes from earlier steps. So a step's rows are independent.
fn least_skew(graph: &Graph, leads: &[usize]) -> usize {
    let links =
        (FIRST_LAYER..).zip(&graph.layers).flat_map(|(id, layer)| layer.links.iter().map(move |link| (id, link)));
    let reads = links
        .flat_map(|(id, link)| link.taps.iter().map(move |tap| (leads[id] as i64 - leads[link.source] as i64, tap)));
    let above = reads.chain(graph.neighbours().iter().map(|tap| (0, tap))).filter(|(_, tap)| tap.dy < 0);
    above.map(|(ahead, tap)| (ahead + tap.dx).max(0) / -tap.dy).max().unwrap_or(0) as usize + 1
}

/// The products of `op` alone, into a buffer of their own.
fn bare_sum(op: Op, target: Id) -> Op {
    let features = 0..op.weight.size()[1] as usize;
    let bias = op.bias.zeros_like();
    let activation = Activation::Identity;
    Op { bias, condition: None, addends: Vec::new(), activation, norm: None, target, features, ..op }
}

/// One group of a layer's features, or all of them, from `links` alone.
fn lower_layer(graph: &Graph, id: Id, group: Option<i64>, links: &[&Link]) -> Op {
    let layer = &graph.layers[id - FIRST_LAYER];
    let width = graph.features[id].width;
    let share = group.map_or(0..width, |group| graph.share(width, group));
    let halves =
        (0..layer.activation.halves()).flat_map(|half| share.clone().map(move |feature| half * width + feature));
    let columns = Tensor::from_slice(&halves.collect::<Vec<_>>()).to_device(graph.device);
    let mut reads = Vec::new();
    let mut blocks = vec![Tensor::zeros([0, columns.size()[0]], (Kind::Float, graph.device))];
    for link in links {
        let weight = graph.weight(id, link).index_select(2, &columns);
        let inputs = graph.features[link.source].width;
        let visible = match group {
            Some(group) if link.taps.last() == Some(&Tap::CENTRE) => graph.visible(link.source, group),
            _ => inputs,
        };
        let (whole, centre) = link.taps.split_at(link.taps.len() - usize::from(visible < inputs));
        for (taps, features) in [(whole, inputs), (centre, visible)] {
            if !taps.is_empty() && features > 0 {
                reads.push(Read { buffer: link.source, taps: taps.to_vec(), features: features as usize });
            }
        }
        blocks.push(weight.flatten(0, 1).narrow(0, 0, whole.len() as i64 * inputs + centre.len() as i64 * visible));
    }
    Op {
        reads,
        weight: Tensor::cat(&blocks, 0),
        bias: graph.bias(id).index_select(1, &columns),
        condition: layer.condition.map(|start| &columns + start),
        addends: layer.addends.iter().map(|&addend| (addend, share.start as usize)).collect(),
        activation: layer.activation,
        norm: layer
            .norm
            .as_ref()
            .map(|norm| norm.folded_exactly().map(|part| part.slice(0, share.start, share.end, 1))),
        target: id,
        features: share.start as usize..share.end as usize,
        lead: 0,
    }
}
