//! The CUDA back end: the plan as tables of integers, which `kernel.cu` interprets. torch owns all the memory.

use std::ffi::c_void;
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::order::{Buffer, Layout};
use super::plan::Plan;
use super::{Batch, Progress, SamplingOptions};
use crate::backend::cuda::{self, Program};
use crate::error::{Result, ensure, invalid};
use crate::kernels::mixture::LEAST_LOG_SCALE;
use crate::kernels::{Tap, fused::ACTIVATIONS};
use crate::pixelcnn::graph::{CONTEXT, MAP, PIXELS};

pub static SOURCE: &str = include_str!("kernel.cu");
/// The kernel's `MOST_THREADS`.
const THREADS: u32 = 512;
/// Multiply-adds that a block does between two reports of progress.
const WORK_BETWEEN_REPORTS: usize = 1 << 30;

/// The kernel's parameter. Tables, then a batch's tensors, then sizes.
#[repr(C)]
struct Job {
    /// For each op: its first place, which is its target; how many runs and then addends follow that; where its
    /// weights, biases and norm start; and its activation.
    ops: *mut c_void,
    /// See `place`. The first three are the pixels, the head's outputs and the context, which may be empty.
    places: *mut c_void,
    pass_ends: *mut c_void,
    /// For each step: its first site, its number of sites, and whether the row ops run.
    steps: *mut c_void,
    weights: *mut c_void,
    table: *mut c_void,
    /// `[1 or B, every op's columns]`
    biases: *mut c_void,
    noise: *mut c_void,
    values: *mut c_void,
    /// `[B, state_size]`: the plan's buffers; from `frames` on, those of a step's pixels; and from `scratch` on, room
    /// for their logits and weights.
    state: *mut c_void,
    first_step: i32,
    last_step: i32,
    row_ops: i32,
    passes: i32,
    skew: i32,
    /// Height, width, colours, levels, input features of a value, and components: 0 for a softmax.
    shape: [i32; 6],
    bias_stride: i32,
    state_size: i32,
    frames: i32,
    scratch: i32,
    top_k: i32,
    inverse_temperature: f32,
    least_log_scale: f32,
}

pub fn on_gpu(device: Device) -> Result<Arc<dyn Program>> {
    let Device::Cuda(index) = device else {
        return Err(invalid!("backend=\"kernel\" needs a model on a GPU: load it with device=\"cuda\""));
    };
    cuda::on_gpu(SOURCE, index)
}

pub struct Persistent {
    program: Arc<dyn Program>,
    /// The first five fields of `Job`.
    tables: [Tensor; 5],
    state_size: usize,
}

/// `length` floats of a buffer, from feature `first` of the pixel at `tap`.
fn place(buffer: Buffer, tap: Tap, first: usize, length: usize) -> [i32; 7] {
    let Buffer { start, width, rows, columns, layout: Layout::Rows { left } } = buffer else {
        unreachable!("the kernel is given the order of a small image")
    };
    let [start, width, row_mask, columns, left, length] =
        [start + first, width, rows - 1, columns, left, length].map(|size| size as i32);
    [start, width, row_mask, columns, tap.dy as i32, tap.dx as i32 + left, length]
}

fn scratch_start(plan: &Plan) -> usize {
    plan.state_size() + plan.order.most_sites() * (plan.colours + 1)
}

impl Persistent {
    pub fn new(plan: &Plan, program: Arc<dyn Program>) -> Result<Self> {
        let centre = |id: usize, first, length| place(plan.buffers[id], Tap::CENTRE, first, length);
        let mut ops = Vec::new();
        let mut places = vec![centre(PIXELS, 0, 0), centre(plan.outputs, 0, 0), centre(CONTEXT, 0, 0)];
        let mut weights = Vec::new();
        let mut stored = 0;
        let mut bias = 0;
        for op in plan.ops() {
            let target = places.len();
            places.push(centre(op.target, op.features.start, op.features.len()));
            places.extend(op.runs(&plan.buffers).map(|(id, tap, length)| place(plan.buffers[id], tap, 0, length)));
            let runs = places.len() - target - 1;
            places.extend(op.addends.iter().map(|&(id, first)| centre(id, first, 0)));
            let norm = if op.norm.is_some() { (stored + op.weight.numel()) as i32 } else { -1 };
            let activation =
                ACTIVATIONS.iter().position(|&known| known == op.activation).expect("the activation of a PixelCNN");
            ops.extend([target, runs, op.addends.len(), stored, bias].map(|index| index as i32));
            ops.extend([norm, activation as i32]);
            for part in [&op.weight].into_iter().chain(op.norm.iter().flatten()) {
                stored += part.numel();
                weights.push(part.reshape(-1));
            }
            bias += op.weight.size()[1] as usize;
        }
        let pass_ends = plan.passes.iter().scan(plan.row_ops.len(), |end, ops| {
            *end += ops.len();
            Some(*end as i32)
        });
        let step = |step: usize| {
            let (y, x) = plan.order.sites(step).next().unwrap_or_default();
            [y, x, plan.order.sites(step).count(), plan.row_sites(step).count()].map(|number| number as i32)
        };
        let table = |values: &[i32]| Tensor::from_slice(values).to_device(plan.table.device());
        let state_size = scratch_start(plan) + 2 * plan.order.most_sites() * plan.levels;
        ensure!(stored.max(state_size) < 1 << 31, "the model is too large for this backend: use backend=\"tensor\"");
        let tables = [
            table(&ops),
            table(places.as_flattened()),
            table(&pass_ends.collect::<Vec<_>>()),
            table(&(0..plan.order.steps()).flat_map(step).collect::<Vec<_>>()),
            Tensor::cat(&weights, 0),
        ];
        Ok(Self { program, tables, state_size })
    }

    pub(super) fn sample(
        &self,
        plan: &Plan,
        batch: Batch,
        options: SamplingOptions,
        progress: Progress,
    ) -> Result<Tensor> {
        let device = plan.table.device();
        let count = batch.noise.size()[0];
        let [noise, values, table] =
            [&batch.noise, &batch.given, &plan.table].map(|all| all.to_device(device).contiguous());
        let state = Tensor::zeros([count, self.state_size as i64], (Kind::Float, device));
        if let Some(map) = batch.conditioning.map.map(|map| map.flatten(1, -1)) {
            state.narrow(1, plan.buffers[MAP].start as i64, map.size()[1]).copy_(&map);
        }
        let shifts = batch.conditioning.bias.as_ref();
        let rows = if shifts.is_some() { count } else { 1 };
        let biases = Tensor::cat(&Vec::from_iter(plan.ops().map(|op| op.bias(shifts).expand([rows, -1], false))), 1);
        let [ops, places, pass_ends, steps, weights] = self.tables.each_ref().map(Tensor::data_ptr);
        let features = plan.buffers[PIXELS].width / plan.colours;
        let components = plan.mixture.map_or(0, |mixture| mixture.components);
        let mut job = Job {
            ops,
            places,
            pass_ends,
            steps,
            weights,
            table: table.data_ptr(),
            biases: biases.data_ptr(),
            noise: noise.data_ptr(),
            values: values.data_ptr(),
            state: state.data_ptr(),
            first_step: 0,
            last_step: 0,
            row_ops: plan.row_ops.len() as i32,
            passes: plan.passes.len() as i32,
            skew: plan.order.skew as i32,
            shape: [plan.order.height, plan.order.width, plan.colours, plan.levels, features, components as usize]
                .map(|n| n as i32),
            bias_stride: if rows > 1 { biases.size()[1] as i32 } else { 0 },
            state_size: self.state_size as i32,
            frames: plan.state_size() as i32,
            scratch: scratch_start(plan) as i32,
            top_k: options.top_k.unwrap_or(i64::MAX).min(plan.levels as i64) as i32,
            inverse_temperature: options.inverse_temperature as f32,
            least_log_scale: LEAST_LOG_SCALE as f32,
        };
        for steps in plan.stretches(WORK_BETWEEN_REPORTS) {
            job.first_step = steps.start as i32;
            job.last_step = steps.end as i32;
            // SAFETY: the job's tensors outlive the launch, which the next line waits for.
            unsafe { self.program.launch((&raw const job).cast(), count as u32, THREADS) }?;
            values.int64_value(&[0, 0, 0, 0]);
            progress(steps.end as f64 / plan.order.steps() as f64)?;
        }
        Ok(values)
    }
}
