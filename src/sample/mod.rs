//! Exact, cached sampling. A PixelCNN is lowered once to a `Plan`, which every back end reads.

mod cpu;
mod draw;
pub mod persistent;
pub mod plan;
mod tensor;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use crate::backend::{cuda::Program, replay::Recorder, simd::InstructionSet};
use crate::error::{Result, ensure, ensure_returnable};
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::conditioning::{Conditioning, Conditions};
use crate::random::{self, Purpose};
use persistent::Persistent;
use plan::Plan;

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
    /// Images, and a mask of the sub-pixels to keep. Each has one entry for all images, or one each.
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
    let each: Vec<Tensor> =
        images.map(|image| random::uniform(&mut random::stream(seed, Purpose::Image, image as u64), &shape)).collect();
    Tensor::stack(&each, 0).clamp_min(0.5f64.powi(25))
}

impl Sampler {
    /// Natively, for a model on the CPU.
    pub fn native(model: &PixelCnn) -> Self {
        Self::on(model, InstructionSet::best(Kind::Float))
    }

    /// The native back end on `target`, or else the tensor one.
    pub fn on(model: &PixelCnn, target: Option<InstructionSet>) -> Self {
        let plan = tch::no_grad(|| Plan::lower(model));
        let backend = target.map_or(Backend::Tensor, |target| Backend::Native(cpu::Native::new(&plan, target)));
        Self { plan, backend }
    }

    /// The persistent kernel, on the model's device.
    pub fn persistent(model: &PixelCnn, program: Arc<dyn Program>) -> Result<Self> {
        let _guard = tch::no_grad_guard();
        let plan = Plan::lower(model);
        Ok(Self { backend: Backend::Persistent(Persistent::new(&plan, program)?), plan })
    }

    /// `[count, H, W, colours]` on the CPU: uint8, or int32 above 256 levels. `model` is the one that was lowered.
    pub fn sample(
        &self,
        model: &PixelCnn,
        request: &Request,
        mut progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let _guard = tch::no_grad_guard();
        let plan = &self.plan;
        let count = request.count;
        let shape = [plan.height, plan.width, plan.colours].map(|size| size as i64);
        ensure_returnable(count, shape.iter().product())?;
        ensure!(
            plan.state_size() <= MOST_STATE,
            "sampling one image would cache {} GiB; the limit is 4: use fewer layers or channels, or smaller images",
            plan.state_size() >> 28
        );
        model.conditioner.check(request.conditions, count, model.config.size())?;
        request.known.map_or(Ok(()), |(images, _)| model.config.check_images_of_own_size(images))?;
        let full = [count, shape[0], shape[1], shape[2]];
        let known = request.known.map(|(images, mask)| (images.expand(full, false), mask.expand(full, false)));
        let batch = |images: Range<i64>| {
            let noise = noise(request.seed, images.clone(), shape);
            let mut given = Tensor::full(noise.size(), -1, (Kind::Int, Device::Cpu));
            if let Some((values, mask)) = &known {
                let [values, mask] = [values, mask].map(|all| all.slice(0, images.start, images.end, 1));
                given = values.to_kind(Kind::Int).where_self(&mask, &given).contiguous();
            }
            Ok::<_, crate::Error>(Batch {
                noise,
                given,
                conditioning: model.conditioner.evaluate(request.conditions, images, Kind::Double)?,
            })
        };

        let result = Tensor::empty(full, (model.config.value_kind(), Device::Cpu));
        let most = match self.backend {
            Backend::Native(_) => cpu::most_images(plan),
            Backend::Tensor | Backend::Persistent(_) => tensor::most_images(plan),
        };
        // Equal batches leave no thread idle in the last one.
        let size = (count as usize).div_ceil((count as usize).div_ceil(most));
        for start in (0..count).step_by(size) {
            let length = (size as i64).min(count - start);
            let batch = batch(start..start + length)?;
            let options = request.options;
            let progress = &mut |share: f64| progress((start as f64 + share * length as f64) / count as f64);
            result.narrow(0, start, length).copy_(&match &self.backend {
                Backend::Native(native) => native.sample(plan, batch, options, progress),
                Backend::Tensor => tensor::sample(plan, batch, options, (request.recorder)(), progress),
                Backend::Persistent(kernel) => kernel.sample(plan, batch, options, progress),
            }?);
        }
        Ok(result)
    }
}
