//! One thread's part of each step. Nothing is allocated per pixel.
//!
//! The unsafe blocks rest on one fact: in a step, a row's places are written only by the worker that has that row, and
//! what it reads of other rows was written in earlier steps. See `plan::least_skew`.

use std::ops::Range;

use tch::Tensor;

use super::{BAND, Native, Packed};
use crate::backend::memory::{SharedSlice, values};
use crate::backend::pool::Scratch;
use crate::backend::simd::SimdBackend;
use crate::kernels::matmul::{Gather, Sums, multiply_shared};
use crate::kernels::mixture::Mixture;
use crate::kernels::neighbourhood::Neighbourhood;
use crate::kernels::{Tap, part};
use crate::pixelcnn::graph::{CONTEXT, PIXELS};
use crate::sample::distribution::{Chooser, Components, Distribution, Place};
use crate::sample::order::{Buffer, Order, Site};
use crate::sample::plan::Plan;

/// All of a call's images, as far as they are chosen.
#[derive(Clone, Copy)]
pub enum Images<'a> {
    Bytes(SharedSlice<'a, u8>),
    Words(SharedSlice<'a, i32>),
}

/// What all workers share.
pub struct Shared<'a> {
    native: &'a Native,
    order: Order,
    is_large: bool,
    /// By op: `[1 or images, columns]`.
    biases: Vec<&'a [f32]>,
    row_ops: usize,
    /// The ops of each pass, and the colours that it draws.
    pub passes: Vec<(Range<usize>, Range<usize>)>,
    outputs: Buffer,
    mixture: Option<Mixture>,
    neighbourhood: Option<Neighbourhood>,
    colours: usize,
    levels: usize,
    state: SharedSlice<'a, f32>,
    images: Images<'a>,
    /// The number of the batch's first image.
    first: usize,
}

impl<'a> Shared<'a> {
    pub fn new(
        native: &'a Native,
        plan: &Plan,
        biases: &'a [Tensor],
        state: SharedSlice<'a, f32>,
        images: Images<'a>,
        first: usize,
    ) -> Self {
        let Plan { order, is_large, colours, levels, mixture, .. } = *plan;
        let mut next = plan.row_ops.len();
        let passes = plan.passes.iter().enumerate().map(|(pass, ops)| {
            next += ops.len();
            (next - ops.len()..next, plan.colours_of(pass))
        });
        let is_residual = mixture.is_some_and(|mixture| mixture.is_residual);
        Self {
            native,
            order,
            is_large,
            biases: biases.iter().map(values).collect(),
            row_ops: plan.row_ops.len(),
            passes: passes.collect(),
            outputs: native.buffers[plan.outputs],
            mixture,
            neighbourhood: is_residual.then_some(Neighbourhood { colours, levels, width: order.width }),
            colours,
            levels,
            state,
            images,
            first,
        }
    }

    /// Where the values of one of the batch's images start.
    #[inline(always)]
    fn start_of(&self, image: usize) -> usize {
        (self.first + image) * self.order.height * self.order.width * self.colours
    }
}

/// Some of a batch's images, and one of the equal `parts` of their open rows.
pub struct Share {
    pub images: Range<usize>,
    pub part: usize,
    pub parts: usize,
}

/// One pixel of one of the batch's images.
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

/// On cache lines of its own.
#[repr(align(128))]
pub struct Worker<'a, C: Chooser> {
    shared: &'a Shared<'a>,
    share: Share,
    rows: Vec<Row>,
    gather: Gather,
    sums: Scratch,
    /// For each of `rows`, under a mixture.
    components: Vec<Components>,
    pub scratch: C::Scratch,
}

impl<'a, C: Chooser> Worker<'a, C> {
    pub fn new(shared: &'a Shared, share: Share, scratch: C::Scratch) -> Self {
        let widest = shared.native.ops.iter().map(|op| op.weights.stride).max();
        let pixels = share.images.len() * shared.order.most_sites();
        let components = (0..pixels).filter_map(|_| shared.mixture.map(Components::new)).collect();
        let sums = Scratch::zeros(BAND * widest.unwrap_or(0));
        Self { shared, share, rows: Vec::new(), gather: Gather::new(0, 1), sums, components, scratch }
    }

    pub fn step<M: SimdBackend<Element = f32>>(&mut self, simd: M, chooser: &C, step: usize) {
        for (pass, (_, colours)) in self.shared.passes.iter().enumerate() {
            self.compute(simd, step, pass);
            colours.clone().for_each(|colour| self.choose(simd, chooser, colour));
        }
    }

    /// Runs the network for one pass, and leaves the step's pixels selected.
    pub fn compute<M: SimdBackend<Element = f32>>(&mut self, simd: M, step: usize, pass: usize) {
        let shared = self.shared;
        if pass == 0 {
            self.run_row_ops(simd, step);
            self.select_wavefront(step, 0);
            shared.neighbourhood.into_iter().for_each(|neighbourhood| self.describe(simd, neighbourhood));
        }
        shared.passes[pass].0.clone().for_each(|op| self.run(simd, &shared.native.ops[op], shared.biases[op]));
    }

    fn run_row_ops<M: SimdBackend<Element = f32>>(&mut self, simd: M, step: usize) {
        let shared = self.shared;
        let Order { width, skew, .. } = shared.order;
        if !shared.is_large && (shared.row_ops == 0 || !step.is_multiple_of(skew)) {
            return;
        }
        if !shared.is_large {
            self.select((0..width).map(|x| (step / skew, x)));
        }
        let mut selected = None;
        for (op, biases) in shared.native.ops[..shared.row_ops].iter().zip(&shared.biases) {
            if shared.is_large && selected.replace(op.lead) != Some(op.lead) {
                self.select_wavefront(step, op.lead);
            }
            self.run(simd, op, biases);
        }
    }

    fn select_wavefront(&mut self, step: usize, lead: usize) {
        let order = self.shared.order;
        let open = order.open_rows(step..step + 1);
        let Share { part, parts, .. } = self.share;
        let [first, end] = [part, part + 1].map(|part| open.start + open.len() * part / parts);
        let rows = order.rows(step, lead);
        self.select((rows.start.max(first)..rows.end.min(end)).map(|y| order.site(step, lead, y)));
    }

    fn select(&mut self, sites: impl Iterator<Item = Site> + Clone) {
        let size = self.shared.native.state_size;
        self.rows.clear();
        for image in self.share.images.clone() {
            self.rows.extend(sites.clone().map(|site| Row { image, state: image * size, site }));
        }
    }

    /// Writes each selected pixel's context, and keeps its frame.
    fn describe<M: SimdBackend>(&mut self, simd: M, neighbourhood: Neighbourhood) {
        let shared = self.shared;
        let buffer = &shared.native.buffers[CONTEXT];
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, Components { frame, .. }) in self.rows.iter().zip(&mut self.components) {
                    let start = shared.start_of(row.image);
                    let context = unsafe { shared.state.part_mut(row.address(buffer, Tap::CENTRE), buffer.width) };
                    match shared.images {
                        Images::Bytes(all) => {
                            let read = |index: usize| f32::from(unsafe { all.part(start + index, 1) }[0]);
                            neighbourhood.context(simd, read, row.site, context, frame);
                        }
                        Images::Words(all) => {
                            let read = |index: usize| unsafe { all.part(start + index, 1) }[0] as f32;
                            neighbourhood.context(simd, read, row.site, context, frame);
                        }
                    }
                }
            },
        );
    }

    fn run<M: SimdBackend<Element = f32>>(&mut self, simd: M, op: &Packed, biases: &[f32]) {
        let state = self.shared.state;
        let sums = &mut self.sums[..];
        let gather = &mut self.gather;
        let stride = op.weights.stride;
        let bias_step = if biases.len() > op.columns { op.columns } else { 0 };
        // Equal bands, since a short last one could not keep the multipliers busy.
        let band = self.rows.len().div_ceil(self.rows.len().div_ceil(BAND).max(1)).next_multiple_of(6).max(1);
        for rows in self.rows.chunks(band) {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (row, sum) in rows.iter().zip(sums.chunks_exact_mut(stride)) {
                        let bias = &biases[row.image * bias_step..][..op.columns];
                        for at in simd.starts(op.columns) {
                            simd.store_f32(&mut sum[at..], simd.load_f32(&bias[at..]));
                        }
                        for addend in &op.addends {
                            let addend = unsafe { state.part(row.address(addend, Tap::CENTRE), op.columns) };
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
                        let sums = Sums::added_to(sums, stride);
                        unsafe { multiply_shared(simd, state.whole(), gather, 0..rows.len(), &op.weights, sums) };
                    }
                    for (row, sum) in rows.iter().zip(sums.chunks_exact(stride)) {
                        let out = unsafe { state.part_mut(row.address(&op.target, Tap::CENTRE), op.width) };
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

    /// Chooses `colour` of each selected pixel, and writes its input features.
    pub fn choose<M: SimdBackend>(&mut self, simd: M, chooser: &C, colour: usize) {
        let shared = self.shared;
        let Shared { native, state, colours, levels, .. } = *shared;
        let pixels = &native.buffers[PIXELS];
        let features = pixels.width / colours;
        let outputs =
            |row: &Row| unsafe { state.part(row.address(&shared.outputs, Tap::CENTRE), shared.outputs.width) };
        let inputs = |row: &Row| unsafe { state.part_mut(row.address(pixels, Tap::CENTRE), pixels.width) };
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, components) in self.rows.iter().zip(&mut self.components) {
                    components.advance(simd, outputs(row), colour);
                }
                for components in self.components.iter_mut().take(self.rows.len()) {
                    components.weigh(simd);
                }
                for (at, row) in self.rows.iter().enumerate() {
                    let index = (row.site.0 * shared.order.width + row.site.1) * colours + colour;
                    let from = match self.components.get(at) {
                        Some(components) => Distribution::Mixture(components),
                        None => Distribution::Softmax(part(outputs(row), colour, levels)),
                    };
                    let step = row.site.1 + row.site.0 * shared.order.skew;
                    let turn = (step * colours + colour) * shared.order.height + row.site.0;
                    let place = Place { image: shared.first + row.image, index, turn };
                    let value = chooser.choose(simd, &mut self.scratch, from, place);
                    match shared.images {
                        Images::Bytes(all) => unsafe {
                            all.part_mut(shared.start_of(row.image) + index, 1)[0] = value as u8
                        },
                        Images::Words(all) => unsafe {
                            all.part_mut(shared.start_of(row.image) + index, 1)[0] = value as i32
                        },
                    }
                    if let Some(components) = self.components.get_mut(at) {
                        components.values[colour] = value as f32;
                    }
                    if shared.neighbourhood.is_none() {
                        let embedded = part(&native.table, colour * levels + value, features);
                        inputs(row)[colour * features..][..features].copy_from_slice(embedded);
                    }
                }
                if let Some(neighbourhood) = shared.neighbourhood.filter(|_| colour + 1 == colours) {
                    for (row, Components { values, frame, .. }) in self.rows.iter().zip(&self.components) {
                        neighbourhood.features(simd, values, frame, inputs(row));
                    }
                }
            },
        );
    }
}
