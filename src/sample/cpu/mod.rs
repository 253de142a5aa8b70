//! The native back end: one loop for drawing, completing, encoding and decoding. Pixels are the rows of small matrix
//! products over weights packed once. Each thread takes whole images, or else some rows of a large one's wavefront.

mod worker;

use std::ops::Range;

use tch::{Kind, Tensor};

use super::Progress;
use super::distribution::Chooser;
use super::order::Buffer;
use super::plan::{Op, Plan};
use crate::backend::memory::{SharedSlice, values, values_mut};
use crate::backend::pool::Scratch;
use crate::backend::simd::{Float, InstructionSet, Kernel, SimdBackend};
use crate::backend::threads;
use crate::error::Result;
use crate::kernels::matmul::Panels;
use crate::kernels::{Tap, part};
use crate::nn::Activation;
use crate::pixelcnn::conditioning::Conditioning;
use crate::pixelcnn::graph::MAP;
use worker::{Images, Share, Shared, Worker};

/// Rows in one product.
const BAND: usize = 48;
/// Multiply-adds that a thread does between two reports of progress: a few tens of milliseconds.
const WORK_BETWEEN_REPORTS: usize = 1 << 31;
/// Of one step, for each thread that shares it. With fewer, waiting for the others costs more than sharing saves.
const LEAST_SHARED_WORK: usize = 1 << 19;

/// Images sampled at once. A thread takes enough to fill a band: at least one, and more only within 64 MB of caches.
pub fn most_images(plan: &Plan) -> usize {
    let wavefront = (plan.order.height * plan.order.width).div_ceil(plan.order.steps());
    (BAND / wavefront).min((1 << 24) / plan.state_size()).clamp(1, 24) * threads::count()
}

/// The same buffer, from feature `first` on.
fn from_feature(buffer: Buffer, first: usize) -> Buffer {
    Buffer { start: buffer.start + first, ..buffer }
}

/// An `Op` as plain memory, which threads can share.
struct Packed {
    runs: Vec<(Buffer, Tap, usize)>,
    weights: Panels,
    columns: usize,
    addends: Vec<Buffer>,
    activation: Activation,
    norm: Option<[Vec<f32>; 2]>,
    target: Buffer,
    width: usize,
    lead: usize,
}

pub struct Native {
    isa: InstructionSet,
    /// In the order of `Plan::ops`.
    ops: Vec<Packed>,
    buffers: Vec<Buffer>,
    state_size: usize,
    table: Vec<f32>,
}

impl Native {
    pub fn new(plan: &Plan, isa: InstructionSet) -> Self {
        struct Pack<'a>(&'a Tensor);
        impl Kernel for Pack<'_> {
            type Output = Panels;
            fn run<M: SimdBackend>(self, simd: M) -> Panels {
                Panels::of(Float(simd.token()), [values(self.0)], self.0.size()[1] as usize)
            }
        }

        let buffers = plan.buffers.clone();
        let pack = |op: &Op| Packed {
            runs: op.runs(&buffers).map(|(id, tap, length)| (buffers[id], tap, length)).collect(),
            weights: isa.run(Pack(&op.weight)),
            columns: op.weight.size()[1] as usize,
            addends: op.addends.iter().map(|&(id, first)| from_feature(buffers[id], first)).collect(),
            activation: op.activation,
            norm: op.norm.as_ref().map(|norm| norm.each_ref().map(|part| values::<f32>(part).to_vec())),
            target: from_feature(buffers[op.target], op.features.start),
            width: op.features.len(),
            lead: op.lead,
        };
        let ops = plan.ops().map(pack).collect();
        // An odd number of cache lines spreads the images of a block over the cache's sets.
        Self { isa, ops, buffers, state_size: plan.state_size() | 16, table: values::<f32>(&plan.table).to_vec() }
    }

    /// Fills the images numbered `batch` of `result` with what `chooser` chooses.
    pub fn run(
        &self,
        plan: &Plan,
        (result, batch): (&mut Tensor, Range<usize>),
        conditioning: Conditioning,
        chooser: &mut impl Chooser,
        progress: Progress,
    ) -> Result<()> {
        let images = match result.kind() {
            Kind::Uint8 => Images::Bytes(SharedSlice::new(values_mut(result))),
            _ => Images::Words(SharedSlice::new(values_mut(result))),
        };
        self.isa.run(Job { native: self, plan, images, batch, conditioning, chooser, progress })
    }

    /// Zeros, and each image's conditioning map.
    fn first_state(&self, count: usize, map: Option<Tensor>) -> Scratch {
        let map = map.map(|map| map.contiguous());
        let map = map.as_ref().map_or(&[][..], values::<f32>);
        let mut state = Scratch::dirty(count * self.state_size);
        threads::map(state.chunks_mut(self.state_size).enumerate(), |(image, state)| {
            let own = part(map, image, map.len() / count);
            state.fill(0.0);
            state[self.buffers[MAP].start..][..own.len()].copy_from_slice(own);
        });
        state
    }
}

struct Job<'a, C> {
    native: &'a Native,
    plan: &'a Plan,
    images: Images<'a>,
    batch: Range<usize>,
    conditioning: Conditioning,
    chooser: &'a mut C,
    progress: Progress<'a>,
}

/// What each thread takes of a batch of `count` images.
fn shares(plan: &Plan, count: usize) -> Vec<Share> {
    let work = count * plan.order.most_sites() * plan.ops().map(|op| op.weight.numel()).sum::<usize>();
    let parts = (work / LEAST_SHARED_WORK).min(threads::count());
    if plan.is_large && parts > count {
        return (0..parts).map(|part| Share { images: 0..count, part, parts }).collect();
    }
    let each = count.div_ceil(threads::count());
    (0..count).step_by(each).map(|first| Share { images: first..count.min(first + each), part: 0, parts: 1 }).collect()
}

impl<C: Chooser> Kernel for Job<'_, C> {
    type Output = Result<()>;

    fn run<M: SimdBackend>(self, simd: M) -> Result<()> {
        let Self { native, plan, images, batch, conditioning, chooser, progress } = self;
        let simd = Float(simd.token());
        let biases: Vec<Tensor> = plan.ops().map(|op| op.bias(conditioning.bias.as_ref())).collect();
        let mut state = native.first_state(batch.len(), conditioning.map);
        let shared = Shared::new(native, plan, &biases, SharedSlice::new(&mut state), images, batch.start);
        let shares = shares(plan, batch.len());
        let (each, is_split) = (shares[0].images.len(), shares[0].parts > 1);
        let mut workers: Vec<_> =
            shares.into_iter().map(|share| Worker::new(&shared, share, chooser.scratch())).collect();
        for steps in plan.stretches(WORK_BETWEEN_REPORTS / each) {
            chooser.prepare(batch.clone(), plan.order.open_rows(steps.clone()));
            let common = &*chooser;
            if is_split {
                steps.clone().for_each(|step| split_step(simd, &shared, &mut workers, common, step));
            } else {
                threads::map(&mut workers, |worker| steps.clone().for_each(|step| worker.step(simd, common, step)));
            }
            chooser.collect(workers.iter_mut().map(|worker| &mut worker.scratch).collect());
            progress(steps.end as f64 / plan.order.steps() as f64)?;
        }
        Ok(())
    }
}

/// One step whose rows the workers share.
fn split_step<M: SimdBackend<Element = f32>, C: Chooser>(
    simd: M,
    shared: &Shared,
    workers: &mut [Worker<C>],
    chooser: &C,
    step: usize,
) {
    if !C::IS_ORDERED {
        threads::map(workers, |worker| worker.step(simd, chooser, step));
        return;
    }
    for (pass, (_, colours)) in shared.passes.iter().enumerate() {
        threads::map(&mut *workers, |worker| worker.compute(simd, step, pass));
        for colour in colours.clone() {
            workers.iter_mut().for_each(|worker| worker.choose(simd, chooser, colour));
        }
    }
}
