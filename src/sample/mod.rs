//! Exact, cached sampling. A PixelCNN is lowered once to a `Plan`, which every back end reads.

mod cpu;
pub mod distribution;
mod draw;
mod order;
pub mod persistent;
pub mod plan;
mod tensor;
#[cfg(test)]
pub mod tests;

use std::ops::Range;
use std::sync::Arc;

use rand::Rng;
use tch::{Device, Kind, Tensor};

use crate::backend::{cuda::Program, memory::values_mut, replay::Recorder, simd::InstructionSet, threads};
use crate::error::{Result, ensure, ensure_returnable, invalid};
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::conditioning::{Conditioning, Conditions};
use crate::random::{self, Purpose};
use distribution::Chooser;
use draw::Draw;
use persistent::Persistent;
use plan::{Orders, Plan};

/// Floats of cache for one image.
const MOST_STATE: usize = 1 << 30;

/// How a value is drawn from its distribution.
#[derive(Clone, Copy)]
pub struct SamplingOptions {
    /// The reciprocal of the temperature.
    inverse_temperature: f64,
    /// Values tied with the k-th likeliest are kept too.
    top_k: Option<i64>,
}

impl SamplingOptions {
    /// A temperature of 0 takes the likeliest value.
    pub fn new(temperature: f64, top_k: Option<i64>) -> Result<Self> {
        ensure!(temperature.is_finite() && temperature >= 0.0, "temperature must be 0 or more, not {temperature}");
        ensure!(top_k.is_none_or(|k| k >= 1), "top_k must be 1 or more, not {}", top_k.unwrap_or(0));
        Ok(if temperature < 1e-6 {
            Self { inverse_temperature: 1.0, top_k: Some(1) }
        } else {
            Self { inverse_temperature: 1.0 / temperature, top_k }
        })
    }
}

pub struct Request<'a> {
    pub count: i64,
    pub seed: u64,
    pub options: SamplingOptions,
    pub conditions: &'a Conditions,
    /// Images, and a mask of the sub-pixels to keep. Each has one entry for all images, or one each,
    /// and the sampler's size.
    pub known: Option<(&'a Tensor, &'a Tensor)>,
    /// Gives the tensor back end its graphs, for each batch.
    pub recorder: &'a dyn Fn() -> Option<Box<dyn Recorder>>,
}

/// The inputs of some consecutive images.
struct Batch {
    /// `[B, H, W, colours]`
    noise: Tensor,
    /// `[B, H, W, colours]` int32 on the CPU: the value to keep, or -1 to draw one.
    given: Tensor,
    conditioning: Conditioning,
}

/// Tells the caller which share of the work is done. An error stops it.
type Progress<'a> = &'a mut dyn FnMut(f64) -> Result<()>;

enum Backend {
    Native(cpu::Native),
    Tensor,
    Persistent(Persistent),
}

pub struct Sampler {
    plan: Plan,
    backend: Backend,
}

/// One uniform number in (0, 1) for each sub-pixel of the images numbered `images`.
pub fn noise(seed: u64, images: Range<i64>, shape: [i64; 3]) -> Tensor {
    noise_of_rows(seed, images, 0..shape[0], shape)
}

fn noise_of_rows(seed: u64, images: Range<i64>, rows: Range<i64>, [_, width, colours]: [i64; 3]) -> Tensor {
    const VALUES_A_TASK: usize = 1 << 14;
    let shape = [images.end - images.start, rows.end - rows.start, width, colours];
    let mut noise = Tensor::empty(shape, (Kind::Float, Device::Cpu));
    let each = values_mut::<f32>(&mut noise).chunks_mut(shape[1..].iter().product::<i64>() as usize).zip(images);
    let tasks = each.flat_map(|(own, image)| own.chunks_mut(VALUES_A_TASK).enumerate().map(move |part| (image, part)));
    threads::map(tasks, |(image, (task, values))| {
        let mut rng = random::stream(seed, Purpose::Image, image as u64);
        // Each number takes one word.
        rng.set_word_pos((rows.start * width * colours) as u128 + (task * VALUES_A_TASK) as u128);
        values.fill_with(|| rng.random::<f32>().max(0.5f32.powi(25)));
    });
    noise
}

impl Request<'_> {
    /// As `Batch` holds them, for some rows of some images of `shape`.
    fn noise_and_given(&self, images: Range<i64>, rows: Range<i64>, shape: [i64; 3]) -> (Tensor, Tensor) {
        let noise = noise_of_rows(self.seed, images.clone(), rows.clone(), shape);
        let mut given = Tensor::full(noise.size(), -1, (Kind::Int, Device::Cpu));
        if let Some((values, mask)) = self.known {
            let own = |all: &Tensor| {
                let all = all.expand([self.count, shape[0], shape[1], shape[2]], false);
                all.slice(0, images.start, images.end, 1).slice(1, rows.start, rows.end, 1)
            };
            given = own(values).to_kind(Kind::Int).where_self(&own(mask), &given).contiguous();
        }
        (noise, given)
    }
}

impl Sampler {
    /// Natively, for a model on the CPU.
    pub fn native(model: &PixelCnn, size: [i64; 2]) -> Result<Self> {
        Self::on(model, size, InstructionSet::best(Kind::Float))
    }

    /// The native back end on `target`, or else the tensor one.
    pub fn on(model: &PixelCnn, size: [i64; 2], target: Option<InstructionSet>) -> Result<Self> {
        let plan = lower(model, size, if target.is_some() { Orders::Any } else { Orders::OfSmallImages })?;
        let backend = target.map_or(Backend::Tensor, |target| Backend::Native(cpu::Native::new(&plan, target)));
        Ok(Self { plan, backend })
    }

    /// The persistent kernel, on the model's device.
    pub fn persistent(model: &PixelCnn, size: [i64; 2], program: Arc<dyn Program>) -> Result<Self> {
        let _guard = tch::no_grad_guard();
        let plan = lower(model, size, Orders::OfSmallImages)?;
        Ok(Self { backend: Backend::Persistent(Persistent::new(&plan, program)?), plan })
    }

    pub fn size(&self) -> [i64; 2] {
        let [height, width, _] = self.plan.shape();
        [height, width]
    }

    /// `[count, H, W, colours]` on the CPU: uint8, or int32 above 256 levels. `model` is the one that was lowered.
    pub fn sample(
        &self,
        model: &PixelCnn,
        request: &Request,
        progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let plan = &self.plan;
        let shape = plan.shape();
        if let Some((images, _)) = request.known {
            ensure!(model.config.check_images(images)? == self.size(), "the known images have another size");
        }
        if let Backend::Native(_) = self.backend {
            let draw = &mut Draw::new(request, shape, plan.levels);
            return self.choose(model, request.count, request.conditions, draw, progress);
        }
        let fill = |result: &mut Tensor, images: Range<i64>, conditioning, progress: Progress| {
            let (noise, given) = request.noise_and_given(images.clone(), 0..shape[0], shape);
            let batch = Batch { noise, given, conditioning };
            let drawn = match &self.backend {
                Backend::Persistent(kernel) => kernel.sample(plan, batch, request.options, progress),
                _ => tensor::sample(plan, batch, request.options, (request.recorder)(), progress),
            }?;
            result.slice(0, images.start, images.end, 1).copy_(&drawn);
            Ok(())
        };
        self.in_batches(model, request.count, request.conditions, fill, progress)
    }

    /// As `sample`, with the values that `chooser` chooses. Only the native back end can.
    pub fn choose(
        &self,
        model: &PixelCnn,
        count: i64,
        conditions: &Conditions,
        chooser: &mut impl Chooser,
        progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let Backend::Native(native) = &self.backend else { return Err(invalid!("this needs the native back end")) };
        let fill = |result: &mut Tensor, images: Range<i64>, conditioning, progress: Progress| {
            let batch = images.start as usize..images.end as usize;
            native.run(&self.plan, (result, batch), conditioning, chooser, progress)
        };
        self.in_batches(model, count, conditions, fill, progress)
    }

    fn in_batches(
        &self,
        model: &PixelCnn,
        count: i64,
        conditions: &Conditions,
        mut fill: impl FnMut(&mut Tensor, Range<i64>, Conditioning, Progress) -> Result<()>,
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let [height, width, colours] = self.plan.shape();
        ensure_returnable(count, height * width * colours)?;
        model.conditioner.check(conditions, count, [height, width])?;
        let mut result = Tensor::empty([count, height, width, colours], (model.config.value_kind(), Device::Cpu));
        let most = match self.backend {
            Backend::Native(_) => cpu::most_images(&self.plan),
            Backend::Tensor | Backend::Persistent(_) => tensor::most_images(&self.plan),
        };
        // Equal batches leave no thread idle in the last one.
        let size = (count as usize).div_ceil((count as usize).div_ceil(most));
        for start in (0..count).step_by(size) {
            let length = (size as i64).min(count - start);
            let conditioning = model.conditioner.evaluate(conditions, start..start + length, Kind::Double)?;
            let progress = &mut |share: f64| progress((start as f64 + share * length as f64) / count as f64);
            fill(&mut result, start..start + length, conditioning, progress)?;
        }
        Ok(result)
    }
}

fn lower(model: &PixelCnn, size: [i64; 2], orders: Orders) -> Result<Plan> {
    model.config.check_size(size)?;
    let plan = tch::no_grad(|| Plan::lower(model, size.map(|side| side as usize), orders));
    ensure!(
        plan.state_size() <= MOST_STATE,
        "sampling one image would cache {} GiB; the limit is 4: use fewer layers or channels, or smaller images",
        plan.state_size() >> 28
    );
    Ok(plan)
}
