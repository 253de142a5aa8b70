//! The native back end. Each thread samples a block of whole images, whose pixels are the rows of small matrix
//! products over weights packed once. Nothing is allocated per pixel.

use std::ops::Range;

use tch::Tensor;

use super::draw::ValueSampler;
use super::plan::{Buffer, Op, Plan, Site};
use super::{Batch, Progress, SamplingOptions};
use crate::backend::memory::{values, values_mut};
use crate::backend::pool::Scratch;
use crate::backend::simd::{Float, InstructionSet, Kernel, SimdBackend};
use crate::backend::threads;
use crate::error::Result;
use crate::kernels::matmul::{Gather, Panels, Sums, multiply};
use crate::kernels::{Tap, part};
use crate::nn::Activation;
use crate::pixelcnn::graph::{MAP, PIXELS};
use crate::pixelcnn::logistic::Mixture;

/// Rows in one product.
const BAND: usize = 48;
/// Multiply-adds that a thread does between two reports of progress: a few tens of milliseconds.
const WORK_BETWEEN_REPORTS: usize = 1 << 31;

/// Images sampled at once. A thread takes enough to fill a band: at least one, and more only within 64 MB of caches.
pub fn most_images(plan: &Plan) -> usize {
    let wavefront = (plan.height * plan.width).div_ceil(plan.steps());
    (BAND / wavefront).min((1 << 24) / plan.state_size()).clamp(1, 24) * threads::count()
}

/// The same buffer, from feature `first` on.
fn from_feature(buffer: Buffer, first: usize) -> Buffer {
    Buffer { start: buffer.start + first, ..buffer }
}

/// One pixel of one image.
struct Row {
    image: usize,
    /// Where the image's state starts.
    state: usize,
    site: Site,
}

impl Row {
    #[inline(always)]
    fn address(&self, buffer: &Buffer, tap: Tap) -> usize {
        self.state + buffer.start + buffer.place(self.site, tap) * buffer.width
    }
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
            runs: op.runs().map(|(id, tap, length)| (buffers[id], tap, length)).collect(),
            weights: isa.run(Pack(&op.weight)),
            columns: op.weight.size()[1] as usize,
            addends: op.addends.iter().map(|&(id, first)| from_feature(buffers[id], first)).collect(),
            activation: op.activation,
            norm: op.norm.as_ref().map(|norm| norm.each_ref().map(|part| values::<f32>(part).to_vec())),
            target: from_feature(buffers[op.target], op.features.start),
            width: op.features.len(),
        };
        let ops = plan.ops().map(pack).collect();
        // An odd number of cache lines spreads the images of a block over the cache's sets.
        Self { isa, ops, buffers, state_size: plan.state_size() | 16, table: values::<f32>(&plan.table).to_vec() }
    }

    pub fn sample(&self, plan: &Plan, batch: Batch, options: SamplingOptions, progress: Progress) -> Result<Tensor> {
        self.isa.run(Job { native: self, plan, batch, options, progress })
    }
}

struct Job<'a> {
    native: &'a Native,
    plan: &'a Plan,
    batch: Batch,
    options: SamplingOptions,
    progress: Progress<'a>,
}

/// What the threads need of a plan, for one step.
struct Step {
    row_sites: Vec<Site>,
    sites: Vec<Site>,
}

/// What all blocks share.
struct Shared<'a> {
    native: &'a Native,
    /// By op: `[1 or images, columns]`.
    biases: Vec<&'a [f32]>,
    row_ops: usize,
    /// The ops of each pass, and the colours that it draws.
    passes: Vec<(Range<usize>, Range<usize>)>,
    outputs: Buffer,
    mixture: Option<Mixture>,
    /// Height, width, colours and levels.
    shape: [usize; 4],
    noise: &'a [f32],
}

/// One thread's images.
struct Block<'a> {
    first: usize,
    /// `[images, H, W, colours]`; negative until drawn.
    values: &'a mut [i32],
    state: Scratch,
    rows: Vec<Row>,
    gather: Gather,
    sums: Scratch,
    sampler: ValueSampler,
}

impl Kernel for Job<'_> {
    type Output = Result<Tensor>;

    fn run<M: SimdBackend>(self, simd: M) -> Result<Tensor> {
        let Self { native, plan, batch: Batch { noise, given: mut images, conditioning }, options, progress } = self;
        let simd = Float(simd.token());
        let count = noise.size()[0] as usize;
        let pixels = plan.height * plan.width;
        let biases: Vec<Tensor> = plan.ops().map(|op| op.bias(conditioning.bias.as_ref())).collect();
        let mut next = plan.row_ops.len();
        let passes = plan.passes.iter().enumerate().map(|(pass, ops)| {
            next += ops.len();
            (next - ops.len()..next, plan.colours_of(pass))
        });
        let shared = Shared {
            native,
            biases: biases.iter().map(values).collect(),
            row_ops: plan.row_ops.len(),
            passes: passes.collect(),
            outputs: native.buffers[plan.outputs],
            mixture: plan.mixture,
            shape: [plan.height, plan.width, plan.colours, plan.levels],
            noise: values(&noise),
        };

        let each = count.div_ceil(threads::count());
        let map = conditioning.map.map(|map| map.contiguous());
        let map = map.as_ref().map_or(&[][..], values::<f32>);
        let widest = native.ops.iter().map(|op| op.weights.stride).max();
        let blocks = values_mut::<i32>(&mut images).chunks_mut(each * pixels * plan.colours).enumerate();
        let mut blocks: Vec<Block> = threads::map(blocks, |(block, values)| {
            let first = block * each;
            let [height, width, colours, levels] = shared.shape;
            let mut state = Scratch::zeros(values.len() / (height * width * colours) * native.state_size);
            for (image, state) in (first..).zip(state.chunks_mut(native.state_size)) {
                let own = part(map, image, map.len() / count);
                state[native.buffers[MAP].start..][..own.len()].copy_from_slice(own);
            }
            let gather = Gather::new(0, 1);
            let sums = Scratch::zeros(BAND * widest.unwrap_or(0));
            Block { first, values, state, rows: Vec::new(), gather, sums, sampler: ValueSampler::new(options, levels) }
        });

        for Range { start, end } in plan.stretches(WORK_BETWEEN_REPORTS / each) {
            let steps: Vec<Step> = (start..end)
                .map(|step| Step { row_sites: plan.row_sites(step).collect(), sites: plan.sites(step).collect() })
                .collect();
            threads::map(&mut blocks, |block| steps.iter().for_each(|step| block.advance(simd, &shared, step)));
            progress(end as f64 / plan.steps() as f64)?;
        }
        drop(blocks);
        Ok(images)
    }
}

impl Block<'_> {
    fn advance<M: SimdBackend<Element = f32>>(&mut self, simd: M, shared: &Shared, step: &Step) {
        self.select(shared, &step.row_sites);
        (0..shared.row_ops).for_each(|op| self.run(simd, &shared.native.ops[op], shared.biases[op]));
        self.select(shared, &step.sites);
        for (ops, colours) in &shared.passes {
            ops.clone().for_each(|op| self.run(simd, &shared.native.ops[op], shared.biases[op]));
            self.draw(simd, shared, colours.clone());
        }
    }

    fn select(&mut self, shared: &Shared, sites: &[Site]) {
        let first = self.first;
        let size = shared.native.state_size;
        self.rows.clear();
        for image in 0..self.state.len() / size {
            self.rows.extend(sites.iter().map(|&site| Row { image: first + image, state: image * size, site }));
        }
    }

    fn run<M: SimdBackend<Element = f32>>(&mut self, simd: M, op: &Packed, biases: &[f32]) {
        let state = &mut self.state[..];
        let sums = &mut self.sums[..];
        let gather = &mut self.gather;
        let stride = op.weights.stride;
        let bias_step = if biases.len() > op.columns { op.columns } else { 0 };
        for rows in self.rows.chunks(BAND) {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (row, sum) in rows.iter().zip(sums.chunks_exact_mut(stride)) {
                        let bias = &biases[row.image * bias_step..][..op.columns];
                        for at in simd.starts(op.columns) {
                            simd.store_f32(&mut sum[at..], simd.load_f32(&bias[at..]));
                        }
                        for addend in &op.addends {
                            let addend = &state[row.address(addend, Tap::CENTRE)..][..op.columns];
                            for at in simd.starts(op.columns) {
                                let total = simd.load_f32(&sum[at..]) + simd.load_f32(&addend[at..]);
                                simd.store_f32(&mut sum[at..], total);
                            }
                        }
                    }
                    if !op.runs.is_empty() {
                        gather.reset(rows.len());
                        for (buffer, tap, length) in &op.runs {
                            gather.push(*length, rows.iter().map(|row| row.address(buffer, *tap)));
                        }
                        multiply(simd, state, gather, 0..rows.len(), &op.weights, Sums::added_to(sums, stride));
                    }
                    for (row, sum) in rows.iter().zip(sums.chunks_exact(stride)) {
                        let out = &mut state[row.address(&op.target, Tap::CENTRE)..][..op.width];
                        op.activation.forward(simd, sum, out, &mut []);
                        if let Some([scale, shift]) = &op.norm {
                            for at in simd.starts(op.width) {
                                let normal = simd
                                    .load_f32(&out[at..])
                                    .mul_add(simd.load_f32(&scale[at..]), simd.load_f32(&shift[at..]));
                                simd.store_f32(&mut out[at..], normal);
                            }
                        }
                    }
                },
            );
        }
    }

    /// Draws `pass_colours` of each selected pixel, and writes their input features.
    fn draw<M: SimdBackend>(&mut self, simd: M, shared: &Shared, pass_colours: Range<usize>) {
        let [height, width, colours, levels] = shared.shape;
        let native = shared.native;
        let features = native.table.len() / (colours * levels);
        simd.vectorize(
            #[inline(always)]
            || {
                for row in &self.rows {
                    let pixel = |image: usize| ((image * height + row.site.0) * width + row.site.1) * colours;
                    let values = &mut self.values[pixel(row.image - self.first)..][..colours];
                    let noise = &shared.noise[pixel(row.image)..];
                    let outputs = &self.state[row.address(&shared.outputs, Tap::CENTRE)..];
                    if let Some(mixture) = shared.mixture {
                        self.sampler.mixture(simd, mixture, outputs, noise, values);
                    } else if values[pass_colours.start] < 0 {
                        values[pass_colours.start] = self.sampler.softmax(
                            simd,
                            part(outputs, pass_colours.start, levels),
                            noise[pass_colours.start],
                        ) as i32;
                    }
                    for colour in pass_colours.clone() {
                        let embedded = part(&native.table, colour * levels + values[colour] as usize, features);
                        let at = row.address(&native.buffers[PIXELS], Tap::CENTRE) + colour * features;
                        self.state[at..][..features].copy_from_slice(embedded);
                    }
                }
            },
        );
    }
}
