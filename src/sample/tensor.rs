//! The plan in tensor operations, for any device. It is also the readable account of what the native back end does.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use tch::{Kind, Tensor};

use super::order::{Buffer, Layout, Order, Site};
use super::plan::{Op, Plan};
use super::{Batch, Progress, SamplingOptions};
use crate::backend::replay::{Inputs, Recorder, Replay};
use crate::error::Result;
use crate::kernels::Tap;
use crate::nn::activate;
use crate::nn::mixture::Mixtures;
use crate::nn::neighbourhood::{self, NEIGHBOURS};
use crate::pixelcnn::graph::{CONTEXT, Id, MAP, PIXELS};

/// Images sampled at once: about a gigabyte of caches.
pub fn most_images(plan: &Plan) -> usize {
    ((1 << 28) / plan.state_size()).clamp(1, 1024)
}

/// A buffer's rows, columns and layout.
type Arrangement = (usize, usize, Layout);

struct State<'a> {
    plan: &'a Plan,
    /// Each `[B, places, width]`.
    buffers: Vec<Tensor>,
    /// `[H * W, taps]` places, made on first use. Buffers of one arrangement share theirs.
    places: RefCell<HashMap<(Arrangement, Vec<Tap>), Tensor>>,
}

/// Sites are given as their indices in the image, on the device, so that one graph serves many steps.
impl State<'_> {
    /// A view of some features of a buffer, and the places of `taps` around each site in it.
    fn locate(&self, id: Id, features: Range<usize>, sites: &Tensor, taps: &[Tap]) -> (Tensor, Tensor) {
        let Order { height, width, .. } = self.plan.order;
        let buffer = self.plan.buffers[id];
        let mut known = self.places.borrow_mut();
        let places = known.entry(((buffer.rows, buffer.columns, buffer.layout), taps.to_vec())).or_insert_with(|| {
            let around =
                |index: usize| taps.iter().map(move |&tap| buffer.place((index / width, index % width), tap) as i64);
            let places: Vec<i64> = (0..height * width).flat_map(around).collect();
            Tensor::from_slice(&places).view([-1, taps.len() as i64]).to_device(sites.device())
        });
        let view = self.buffers[id].narrow(2, features.start as i64, features.len() as i64);
        (view, places.index_select(0, sites).view(-1))
    }

    /// `[B, sites, taps * features]`
    fn read(&self, id: Id, features: Range<usize>, sites: &Tensor, taps: &[Tap]) -> Tensor {
        let (view, places) = self.locate(id, features, sites, taps);
        view.index_select(1, &places).reshape([view.size()[0], sites.size()[0], -1])
    }

    fn write(&self, id: Id, features: Range<usize>, sites: &Tensor, values: &Tensor) {
        let (mut view, places) = self.locate(id, features, sites, &[Tap::CENTRE]);
        let _ = view.index_copy_(1, &places, values);
    }

    fn run(&self, op: &Op, bias: &Tensor, sites: &Tensor) {
        let reads: Vec<Tensor> =
            op.reads.iter().map(|read| self.read(read.buffer, 0..read.features, sites, &read.taps)).collect();
        let product = (!reads.is_empty()).then(|| Tensor::cat(&reads, 2).matmul(&op.weight));
        let columns = op.weight.size()[1] as usize;
        let addends =
            op.addends.iter().map(|&(id, start)| self.read(id, start..start + columns, sites, &[Tap::CENTRE]));
        let mut values =
            activate(op.activation, &addends.chain(product).fold(bias.unsqueeze(1), |sum, part| part + sum));
        if let Some([scale, shift]) = &op.norm {
            values = shift.addcmul(&values, scale);
        }
        self.write(op.target, op.features.clone(), sites, &values);
    }
}

/// Unnormalised probabilities after temperature and top-k.
pub fn weights(logits: &Tensor, options: SamplingOptions) -> Tensor {
    let weights = ((logits - logits.amax(-1, true)) * options.inverse_temperature).exp();
    match options.top_k.filter(|&k| k < logits.size()[logits.dim() - 1]) {
        Some(k) => weights * logits.ge_tensor(&logits.topk(k, -1, true, false).0.amin(-1, true)),
        None => weights,
    }
}

pub fn sample(
    plan: &Plan,
    batch: Batch,
    options: SamplingOptions,
    recorder: Option<Box<dyn Recorder>>,
    progress: Progress,
) -> Result<Tensor> {
    let device = plan.table.device();
    let size = batch.noise.size();
    let noise = batch.noise.to_device(device).flatten(1, 2);
    let mut images = batch.given.to_device(device).to_kind(Kind::Int64).flatten(1, 2);
    let zeros =
        |buffer: &Buffer| Tensor::zeros([size[0], buffer.places() as i64, buffer.width as i64], (Kind::Float, device));
    let state = State { plan, buffers: plan.buffers.iter().map(zeros).collect(), places: RefCell::default() };
    if let Some(map) = &batch.conditioning.map {
        state.buffers[MAP].narrow(1, 0, size[1] * size[2]).copy_(&map.flatten(1, 2));
    }
    let biases: Vec<Tensor> = plan.ops().map(|op| op.bias(batch.conditioning.bias.as_ref())).collect();
    let levels = plan.levels as i64;
    let features = plan.table.size()[1] as usize;
    let (row_biases, pass_biases) = biases.split_at(plan.row_ops.len());

    let mut advance = |inputs: &Inputs| {
        let row = &inputs["row"];
        if row.numel() > 0 {
            plan.row_ops.iter().zip(row_biases).for_each(|(op, bias)| state.run(op, bias, row));
        }
        let sites = &inputs["sites"];
        let mut biases = pass_biases.iter();
        let noise = noise.index_select(1, sites);
        let values = images.index_select(1, sites);
        let frames = inputs.get("neighbours").map(|neighbours| {
            let known = images.index_select(1, &neighbours.view(-1).clamp_min(0)).unflatten(1, neighbours.size());
            let known = known.masked_fill(&neighbours.lt(0).unsqueeze(2), -1).transpose(2, 3).to_kind(Kind::Float);
            let (context, frames) = neighbourhood::context(&known, levels);
            state.write(CONTEXT, 0..plan.buffers[CONTEXT].width, sites, &context);
            frames
        });
        for (pass, ops) in plan.passes.iter().enumerate() {
            ops.iter().zip(&mut biases).for_each(|(op, bias)| state.run(op, bias, sites));
            let outputs = state.read(plan.outputs, ops[ops.len() - 1].features.clone(), sites, &[Tap::CENTRE]);
            for colour in plan.colours_of(pass) {
                let logits = match plan.mixture {
                    Some(mixture) => {
                        Mixtures::new(mixture, &outputs, frames.as_ref()).logits_on(None, &values, colour as i64)
                    }
                    None => outputs.shallow_clone(),
                };
                let below = weights(&logits, options).cumsum(-1, Kind::Float);
                let threshold = noise.narrow(2, colour as i64, 1) * below.narrow(2, levels - 1, 1);
                let drawn = below.lt_tensor(&threshold).sum_dim_intlist(-1, false, Kind::Int64);
                let mut value = values.select(2, colour as i64);
                value.copy_(&drawn.where_self(&value.lt(0), &value));
                if frames.is_none() {
                    let embedded = Tensor::embedding(&plan.table, &(value + colour as i64 * levels), -1, false, false);
                    state.write(PIXELS, colour * features..(colour + 1) * features, sites, &embedded);
                }
            }
        }
        if let Some(frames) = &frames {
            let features = neighbourhood::features(&values.to_kind(Kind::Float), frames, levels);
            state.write(PIXELS, 0..plan.buffers[PIXELS].width, sites, &features);
        }
        let _ = images.index_copy_(1, sites, &values);
    };
    let mut replay = Replay::new(device, recorder);
    for step in 0..plan.order.steps() {
        replay.run(&sites_of(plan, step), &mut advance)?;
        progress((step + 1) as f64 / plan.order.steps() as f64)?;
    }
    Ok(images.view(&size[..]))
}

/// The indices of a step's pixels, of the row that it starts, and of any neighbours: -1 outside the image.
fn sites_of(plan: &Plan, step: usize) -> Inputs {
    let width = plan.order.width as i64;
    let index = |(y, x): Site, tap: Tap| {
        let (y, x) = (y as i64 + tap.dy, x as i64 + tap.dx);
        if y >= 0 && (0..width).contains(&x) { y * width + x } else { -1 }
    };
    let row = Vec::from_iter(plan.row_sites(step).map(|site| index(site, Tap::CENTRE)));
    let sites = Vec::from_iter(plan.order.sites(step).map(|site| index(site, Tap::CENTRE)));
    let mut inputs = Inputs::from([("row", Tensor::from_slice(&row)), ("sites", Tensor::from_slice(&sites))]);
    if plan.mixture.is_some_and(|mixture| mixture.is_residual) {
        let neighbours = Vec::from_iter(plan.order.sites(step).flat_map(|site| NEIGHBOURS.map(|tap| index(site, tap))));
        inputs.insert("neighbours", Tensor::from_slice(&neighbours).view([sites.len() as i64, -1]));
    }
    inputs
}
