//! The optimiser: one flat buffer per network, AdamW or Muon over its segments, and the EMA of the weights.

mod muon;
mod schedule;

use tch::{Kind, Tensor};

use crate::backend::{replay::upload, shim};
use crate::nn::params::{Param, Role, Tensors};
pub use schedule::{Progress, Schedule};

#[derive(Clone, Copy)]
pub struct Settings {
    pub rate: f64,
    pub betas: [f64; 2],
    /// The rate of embeddings, as a multiple of `rate`.
    pub table_rate: f64,
    /// Trains hidden matrices with Muon, at this multiple of `rate`.
    pub muon_rate: Option<f64>,
    /// Decoupled weight decay of hidden matrices.
    pub decay: f64,
    /// The largest gradient norm.
    pub clip: Option<f64>,
    pub schedule: Schedule,
    /// Keeps an EMA of the weights over roughly this last share of the steps so far.
    pub ema: Option<f64>,
}

impl Settings {
    pub fn adam(rate: f64, betas: [f64; 2], schedule: Schedule) -> Self {
        Self { rate, betas, table_rate: 1.0, muon_rate: None, decay: 0.0, clip: None, schedule, ema: None }
    }
}

/// Neighbours in the flat buffer that one call updates.
struct Segment {
    start: i64,
    length: i64,
    role: Role,
    /// The rows and columns of each matrix, under Muon.
    muon: Option<[i64; 2]>,
}

pub struct Optimiser {
    settings: Settings,
    /// Views of `values`, in its order.
    params: Vec<Param>,
    segments: Vec<Segment>,
    values: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    ema: Option<Tensor>,
    /// What changes from step to step, on the device so that a graph can read it: the step's number, the rate, and
    /// the share of the new weights in their EMA.
    numbers: Tensor,
}

impl Optimiser {
    /// Moves `params` into one buffer, and makes them require gradients.
    pub fn new<'a>(params: impl IntoIterator<Item = &'a Param>, settings: Settings) -> Self {
        let rule = |param: &Param| {
            let columns = param.tensor.size().last().copied().unwrap_or(1);
            let is_muon = param.role == Role::Matrix && settings.muon_rate.is_some();
            (param.role, is_muon.then(|| [param.tensor.numel() as i64 / columns, columns]))
        };
        let mut params: Vec<Param> = (params.into_iter().filter(|param| param.role != Role::Statistic))
            .map(|param| Param { name: param.name.clone(), role: param.role, tensor: param.tensor.shallow_clone() })
            .collect();
        params.sort_by_key(rule);
        let values = Tensor::cat(&Vec::from_iter(params.iter().map(|param| param.tensor.detach().reshape(-1))), 0);
        for (param, view) in params.iter().zip(views(&values, &params)) {
            param.tensor.set_requires_grad(true).set_data(&view);
        }
        let mut segments: Vec<Segment> = Vec::new();
        for alike in params.chunk_by(|a, b| rule(a) == rule(b)) {
            let start = segments.last().map_or(0, |segment| segment.start + segment.length);
            let (role, muon) = rule(&alike[0]);
            segments.push(Segment {
                start,
                length: alike.iter().map(|param| param.tensor.numel() as i64).sum(),
                role,
                muon,
            });
        }
        let exp_avg = values.zeros_like();
        let exp_avg_sq = values.zeros_like();
        let ema = settings.ema.map(|_| values.copy());
        let numbers = Tensor::zeros(3, (Kind::Float, values.device()));
        Self { settings, params, segments, numbers, gradient: values.zeros_like(), values, exp_avg, exp_avg_sq, ema }
    }

    /// The flat gradient of `loss`, in a buffer that the next call reuses. Gradients of other networks' weights
    /// are never computed.
    pub fn gradient(&self, loss: &Tensor) -> Tensor {
        let leaves: Vec<&Tensor> = self.params.iter().map(|param| &param.tensor).collect();
        let gradients = Tensor::run_backward(&[loss], &leaves, false, false).into_iter().zip(leaves);
        let parts: Vec<Tensor> = gradients
            .map(|(found, leaf)| if found.defined() { found } else { leaf.zeros_like() }.reshape(-1))
            .collect();
        Tensor::cat_out(&self.gradient, &parts, 0)
    }

    /// Sets the schedule for the next `update`.
    pub fn prepare(&self, progress: Progress) {
        let Settings { rate, schedule, ema, .. } = self.settings;
        let ema_weight = 1.0 / (1.0 + ema.unwrap_or(0.0) * progress.step as f64);
        let numbers =
            [(progress.step + 1) as f64, rate * schedule.factor(progress), ema_weight].map(|number| number as f32);
        self.numbers.shallow_clone().copy_(&upload(&Tensor::from_slice(&numbers), self.numbers.device()));
    }

    /// One update. `precision` is the type of Muon's matrix products. Nothing is read back from the device.
    pub fn update(&mut self, mut gradient: Tensor, precision: Kind) {
        let _guard = tch::no_grad_guard();
        let Settings { betas, table_rate, muon_rate, decay, clip, .. } = self.settings;
        if let Some(clip) = clip {
            gradient *= (gradient.dot(&gradient).rsqrt() * clip).clamp_max(1.0);
        }
        let [step, rate, ema_weight] = [0, 1, 2].map(|index| self.numbers.get(index));
        for segment in &self.segments {
            let [values, gradient, exp_avg, exp_avg_sq] = [&self.values, &gradient, &self.exp_avg, &self.exp_avg_sq]
                .map(|flat| flat.narrow(0, segment.start, segment.length));
            let decay = if segment.role == Role::Matrix { decay } else { 0.0 };
            if let Some([rows, columns]) = segment.muon
                && let Some(multiple) = muon_rate
            {
                let [values, gradient, exp_avg] =
                    [values, gradient, exp_avg].map(|flat| flat.view([-1, rows, columns]));
                muon::update(values, &gradient, exp_avg, &(&rate * multiple), decay, precision);
            } else {
                let rate = &rate * if segment.role == Role::Table { table_rate } else { 1.0 };
                shim::adamw(&values, &gradient, [&exp_avg, &exp_avg_sq], &step, &rate, betas, decay);
            }
        }
        if let Some(ema) = &mut self.ema {
            let _ = ema.lerp_tensor_(&self.values, &ema_weight);
        }
    }

    /// Views of a buffer that is laid out as the weights are.
    pub fn by_name(&self, flat: &Tensor) -> Tensors {
        self.params.iter().map(|param| param.name.clone()).zip(views(flat, &self.params)).collect()
    }

    /// The EMA of the weights; empty where none is kept.
    pub fn ema(&self) -> Tensors {
        self.ema.as_ref().map(|ema| self.by_name(ema)).unwrap_or_default()
    }

    /// The live tensors that a resumed run needs besides the weights.
    pub fn state(&self) -> Tensors {
        // The names are those of stored run folders.
        let named = [("mean", Some(&self.exp_avg)), ("square", Some(&self.exp_avg_sq)), ("average", self.ema.as_ref())];
        named.into_iter().filter_map(|(name, tensor)| Some((name.to_owned(), tensor?.shallow_clone()))).collect()
    }
}

fn views(flat: &Tensor, params: &[Param]) -> Vec<Tensor> {
    let sizes: Vec<i64> = params.iter().map(|param| param.tensor.numel() as i64).collect();
    flat.split_with_sizes(sizes, 0).iter().zip(params).map(|(part, param)| part.view_as(&param.tensor)).collect()
}
