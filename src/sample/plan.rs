//! A PixelCNN lowered to buffers, matrix products and an order of pixels. Each activation is computed once.
//!
//! With a vertical stack, pixels go in raster order, and all that depends on earlier rows alone runs once per row.
//! Without one, a pixel needs only a few columns of lead in the row above, so each step draws a skewed wavefront.
//! With colour, each pass computes only its own group of features.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::kernels::{Reach, Tap};
use crate::nn::Activation;
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::graph::{FIRST_LAYER, Graph, Id, Link, MAP};
use crate::pixelcnn::logistic::Mixture;

/// (y, x)
pub type Site = (usize, usize);

/// One feature map of one image: a ring of recent rows, between padding that stays zero.
#[derive(Clone, Copy)]
pub struct Buffer {
    /// Its place in the state of an image, on a cache line.
    pub start: usize,
    pub width: usize,
    /// A power of two. Rows above the image wrap to slots that are still zero.
    pub rows: usize,
    /// 1 for features that are only read in the step that writes them.
    pub columns: usize,
    pub left: usize,
}

impl Buffer {
    pub fn places(&self) -> usize {
        self.rows * self.columns
    }

    fn end(&self) -> usize {
        self.start + (self.places() * self.width).next_multiple_of(16)
    }

    #[inline(always)]
    pub fn place(&self, (y, x): Site, tap: Tap) -> usize {
        let row = y.wrapping_add_signed(tap.dy as isize) & (self.rows - 1);
        row * self.columns + (x + self.left).wrapping_add_signed(tap.dx as isize).min(self.columns - 1)
    }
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
}

impl Op {
    /// The reads as a buffer, a tap, and the floats to read from there on: neighbouring taps join into one run.
    pub fn runs(&self) -> impl Iterator<Item = (Id, Tap, usize)> {
        self.reads.iter().flat_map(|read| {
            let runs = read.taps.chunk_by(|a, b| a.dy == b.dy && a.dx + 1 == b.dx);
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
    pub height: usize,
    pub width: usize,
    pub colours: usize,
    pub levels: usize,
    /// By the graph's `Id`, then any that lowering added.
    pub buffers: Vec<Buffer>,
    /// Run over a whole row before its first pixel.
    pub row_ops: Vec<Op>,
    /// Run in each step. After each pass, its colours are drawn from the `outputs` buffer.
    pub passes: Vec<Vec<Op>>,
    pub outputs: Id,
    /// Steps between the starts of two rows.
    pub skew: usize,
    /// What a drawn value writes to the pixel buffer: `[colours * levels, features]`.
    pub table: Tensor,
    pub mixture: Option<Mixture>,
}

impl Plan {
    pub fn lower(model: &PixelCnn) -> Self {
        let graph = &model.graph;
        let config = &model.config;
        let (height, width) = (config.height as usize, config.width as usize);
        let is_raster = graph.features[FIRST_LAYER..].iter().any(|features| features.is_early);
        let mut widths: Vec<usize> = graph.features.iter().map(|features| features.width as usize).collect();
        let mut row_ops = Vec::new();
        let mut passes = Vec::from_iter((0..graph.groups).map(|_| Vec::new()));
        for (id, layer) in (FIRST_LAYER..).zip(&graph.layers) {
            if graph.features[id].is_early {
                row_ops.push(lower_layer(graph, id, None, &Vec::from_iter(&layer.links)));
                continue;
            }
            let (early, late): (Vec<&Link>, Vec<&Link>) =
                layer.links.iter().partition(|link| is_raster && graph.reads_early(link.source, &link.taps));
            for (group, pass) in (0..).zip(&mut passes) {
                let mut op = lower_layer(graph, id, Some(group), &late);
                if !early.is_empty() {
                    // Summed once per row, which also keeps these weights out of the cache between pixels.
                    let Op { reads, weight, bias, .. } = lower_layer(graph, id, Some(group), &early);
                    let target = widths.len();
                    let columns = weight.size()[1] as usize;
                    let bias = bias.zeros_like();
                    let activation = Activation::Identity;
                    let features = 0..columns;
                    row_ops.push(Op {
                        reads,
                        weight,
                        bias,
                        condition: None,
                        addends: Vec::new(),
                        activation,
                        norm: None,
                        target,
                        features,
                    });
                    widths.push(columns);
                    op.addends.push((target, 0));
                }
                pass.push(op);
            }
        }

        let reads = || row_ops.iter().chain(passes.iter().flatten()).flat_map(|op: &Op| &op.reads);
        let lead =
            reads().flat_map(|read| &read.taps).filter(|tap| tap.dy < 0).map(|tap| tap.dx.max(0) / -tap.dy).max();
        let skew = if is_raster { width } else { width.min(lead.unwrap_or(0) as usize + 1) };
        let open_rows = width.div_ceil(skew).min(height);
        let mut taps = vec![Vec::new(); widths.len()];
        reads().for_each(|read| taps[read.buffer].extend(&read.taps));
        let mut start = 0;
        let buffers = widths.iter().enumerate().map(|(id, &features)| {
            let reach = Reach::of(&taps[id] as &Vec<Tap>);
            let is_early = graph.features.get(id).is_none_or(|features| features.is_early);
            let rows = if id == MAP { height } else { open_rows + reach.top }.next_power_of_two();
            let columns = if reach == Reach::default() && !is_early { 1 } else { reach.left + width + reach.right };
            let buffer = Buffer { start, width: features, rows, columns, left: reach.left };
            start = buffer.end();
            buffer
        });
        Self {
            height,
            width,
            colours: config.colours as usize,
            levels: config.levels as usize,
            buffers: buffers.collect(),
            row_ops,
            passes,
            outputs: graph.features.len() - 1,
            skew,
            table: model.input_table(),
            mixture: model.mixture(),
        }
    }

    pub fn steps(&self) -> usize {
        (self.height - 1) * self.skew + self.width
    }

    /// All the steps, in equal stretches of at most about `work` multiply-adds for one image.
    pub fn stretches(&self, work: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let total = self.height * self.width * self.ops().map(|op| op.weight.numel() + 64).sum::<usize>();
        let steps = self.steps();
        let length = self.steps().div_ceil(total.div_ceil(work));
        (0..steps).step_by(length).map(move |start| start..steps.min(start + length))
    }

    /// The pixels that `step` draws, each in a row of its own.
    pub fn sites(&self, step: usize) -> impl Iterator<Item = Site> + use<> {
        let skew = self.skew;
        let rows = (step + 1).saturating_sub(self.width).div_ceil(skew)..self.height.min(step / skew + 1);
        rows.map(move |y| (y, step - y * skew))
    }

    /// The pixels that `row_ops` cover before `step`: none, or the row that it starts.
    pub fn row_sites(&self, step: usize) -> impl Iterator<Item = Site> + use<> {
        let y = step / self.skew;
        let starts_row = !self.row_ops.is_empty() && step.is_multiple_of(self.skew);
        let count = if starts_row { self.width } else { 0 };
        (0..count).map(move |x| (y, x))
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
        norm: layer.norm.as_ref().map(|norm| norm.folded().map(|part| part.slice(0, share.start, share.end, 1))),
        target: id,
        features: share.start as usize..share.end as usize,
    }
}
