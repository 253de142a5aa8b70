//! The end of a masked layer on CUDA, with its backward pass. cuDNN's convolutions come in as `parts`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use tch::{Kind, Tensor};

use super::activation::Activation;
use super::last;
use super::tap_sum::Finish;
use crate::backend::cuda::Program;
use crate::backend::shim;

pub static SOURCE: &str = include_str!("kernel.cu");
/// The activations of a PixelCNN, in the order that the CUDA sources list them.
pub const ACTIVATIONS: [Activation; 3] = [Activation::Identity, Activation::Relu, Activation::Gate];
const MOST_PARTS: usize = 4;
const THREADS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
#[repr(i32)]
enum Task {
    Activate,
    ActivationBackward,
    Nats,
    NatsBackward,
}

/// The kernel's parameter. What a task does not use is null.
#[repr(C)]
struct Job {
    parts: [*mut c_void; MOST_PARTS],
    /// Bias, targets, the output's gradient, output, saved values (sigmoid gates, or each softmax's log total), and
    /// the sum's gradient.
    tensors: [*mut c_void; 6],
    task: Task,
    activation: i32,
    is_bf16: i32,
    /// Values in one access: 1, or 16 bytes of them.
    vector: i32,
    part_count: i32,
    /// A row is a pixel's features, or one of its `groups` of logits.
    rows: i32,
    width: i32,
    groups: i32,
    pixels_an_image: i32,
    bias_stride: i32,
}

/// All that both passes share.
struct Layer {
    program: Arc<dyn Program>,
    /// Empty once an activation has run, since its backward pass reads none.
    parts: Vec<Tensor>,
    bias: Tensor,
    targets: Option<Tensor>,
    activation: Activation,
    /// Of the sum.
    size: Vec<i64>,
    kind: Kind,
}

impl Layer {
    /// `tensors` are the last four of `Job`.
    fn run(&self, task: Task, tensors: [Option<&Tensor>; 4]) {
        let address = |tensor: Option<&Tensor>| tensor.map_or(null_mut(), Tensor::data_ptr);
        let parts = std::array::from_fn(|k| address(self.parts.get(k)));
        let [grad_output, output, saved, gradient] = tensors.map(address);
        let groups = self.targets.as_ref().map_or(1, last);
        let pixels = (self.size[1] * self.size[2]) as usize;
        let rows = self.size[0] as usize * pixels * groups;
        let width = last(&self.bias) / groups / self.activation.halves() as usize;
        let wide = 16 / self.kind.elt_size_in_bytes();
        let is_aligned =
            parts.iter().chain([&grad_output, &output, &saved, &gradient]).all(|at| at.addr().is_multiple_of(16));
        let vector = if is_aligned && width.is_multiple_of(wide) { wide } else { 1 };
        let job = Job {
            parts,
            tensors: [self.bias.data_ptr(), address(self.targets.as_ref()), grad_output, output, saved, gradient],
            task,
            activation: ACTIVATIONS.iter().position(|&known| known == self.activation).expect("a known activation")
                as i32,
            is_bf16: i32::from(self.kind == Kind::BFloat16),
            vector: vector as i32,
            part_count: self.parts.len() as i32,
            rows: i32::try_from(rows).expect("a batch has under 2^31 values"),
            width: width as i32,
            groups: groups as i32,
            pixels_an_image: pixels as i32,
            bias_stride: if self.bias.size()[0] > 1 { last(&self.bias) as i32 } else { 0 },
        };
        let threads_a_row = if task == Task::Nats { 32 } else { width / vector };
        let blocks = (rows * threads_a_row).div_ceil(THREADS);
        // SAFETY: the tensors are contiguous and have the sizes that the job states.
        unsafe { self.program.launch((&raw const job).cast(), blocks as u32, THREADS as u32) }
            .unwrap_or_else(|error| panic!("{error}"));
    }
}

/// Differentiable. `parts` are `[N, H, W, columns]` in f32 or bf16, and `bias` is `[1 or N, columns]` in f32.
pub fn finish(program: Arc<dyn Program>, mut parts: Vec<Tensor>, bias: &Tensor, finish: &Finish) -> Tensor {
    if parts.len() > MOST_PARTS {
        let rest = parts.drain(MOST_PARTS - 1..).sum();
        parts.push(rest);
    }
    let operands: Vec<&Tensor> = parts.iter().chain([bias]).collect();
    let recording = shim::is_recording(&operands);
    let count = parts.len();
    let device = bias.device();
    let (activation, targets) = match finish {
        Finish::Activate(activation) => (*activation, None),
        Finish::CrossEntropy(targets) => (Activation::Identity, Some(targets.contiguous())),
        Finish::Mixture(_) => unreachable!("this kernel has no mixture, so such a layer takes tensor operations"),
    };
    let size = parts[0].size();
    let kind = parts[0].kind();
    let is_loss = targets.is_some();
    let plain = |tensor: &Tensor| tensor.detach().contiguous();
    let mut layer =
        Layer { program, parts: parts.iter().map(plain).collect(), bias: plain(bias), targets, activation, size, kind };
    let output = match &layer.targets {
        Some(targets) => Tensor::empty(targets.size(), (Kind::Float, device)),
        None => Tensor::empty([&layer.size[..3], &[layer.size[3] / activation.halves()]].concat(), (kind, device)),
    };
    let saved = (is_loss || (recording && activation == Activation::Gate)).then(|| output.empty_like());
    let task = if is_loss { Task::Nats } else { Task::Activate };
    layer.run(task, [None, Some(&output), saved.as_ref(), None]);
    if recording {
        if !is_loss {
            layer.parts.clear();
        }
        let kept = (activation != Activation::Identity).then(|| output.detach());
        shim::record(&output, &operands, move |grad_output, wanted| {
            let grad_output = grad_output.contiguous();
            let task = if is_loss { Task::NatsBackward } else { Task::ActivationBackward };
            let grad_sum = if is_loss || kept.is_some() {
                let grad_sum = Tensor::empty(&layer.size[..], (kind, device));
                layer.run(task, [Some(&grad_output), kept.as_ref(), saved.as_ref(), Some(&grad_sum)]);
                grad_sum
            } else {
                grad_output
            };
            let by_bias = [layer.bias.size()[0], -1, layer.size[3]];
            let grad_bias = wanted[count].then(|| grad_sum.view(by_bias).sum_dim_intlist(1, false, Kind::Float));
            (0..count).map(|_| Some(grad_sum.shallow_clone())).chain([grad_bias]).collect()
        });
    }
    output
}
