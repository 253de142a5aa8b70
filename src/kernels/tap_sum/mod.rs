//! A whole layer in one pass: convolutions, addends and bias, then an activation or a loss.
//! The sum itself lives only in a band of pixels that fits the first-level cache.

mod backward;
mod convolution;
mod forward;
mod strips;
mod weight_gradient;

use std::ops::Range;

use tch::{Kind, Tensor};

use super::activation::Activation;
use super::mixture::Targets;
use super::{Tap, last};
use crate::backend::simd::InstructionSet;
use crate::backend::{pool, shim};
use backward::Backward;
use convolution::Shape;
use forward::Forward;

/// Pixels in a band: a multiple of every tile height.
const BAND: usize = 48;

/// One convolution.
pub struct Term {
    /// `[N, H, W, inputs]`
    pub input: Tensor,
    pub taps: Vec<Tap>,
    /// `[taps, inputs, columns]`, f32
    pub weight: Tensor,
}

/// Convolutions, addends and a bias, added up. There is at least one term or addend.
pub struct TapSum {
    pub terms: Vec<Term>,
    /// `[N, H, W, columns]`
    pub addends: Vec<Tensor>,
    /// `[1 or N, columns]`, f32
    pub bias: Tensor,
}

/// What becomes of the sum.
pub enum Finish {
    Activate(Activation),
    /// The nats of `[N, H, W, groups]` int64 targets, each under a softmax over its share of the columns.
    CrossEntropy(Tensor),
    /// The nats of pixels, under the mixtures whose outputs the columns are.
    Mixture(Targets),
}

impl TapSum {
    /// An input, for its batch size, image size, type and device.
    pub fn example(&self) -> &Tensor {
        self.terms.first().map_or_else(|| &self.addends[0], |term| &term.input)
    }

    /// The batch size, and the shape of one image of the sum.
    fn shape(&self) -> (usize, Shape) {
        let size = self.example().size();
        (size[0] as usize, Shape { height: size[1] as usize, width: size[2] as usize, channels: last(&self.bias) })
    }

    /// In the order of their gradients.
    fn operands(&self) -> Vec<&Tensor> {
        let terms = self.terms.iter().flat_map(|term| [&term.input, &term.weight]);
        terms.chain(&self.addends).chain([&self.bias]).collect()
    }

    fn empty(&self, channels: usize, kind: Kind) -> Tensor {
        pool::tensor(&[&self.example().size()[..3], &[channels as i64]].concat(), kind)
    }

    /// The native, differentiable result.
    pub fn run_on(self, isa: InstructionSet, finish: Finish) -> Tensor {
        let sum = Self {
            terms: self.terms.into_iter().map(|term| Term { input: term.input.contiguous(), ..term }).collect(),
            addends: self.addends.iter().map(Tensor::contiguous).collect(),
            bias: self.bias.contiguous(),
        };
        let recording = shim::is_recording(&sum.operands());
        assert!(!(recording && matches!(&finish, Finish::Mixture(targets) if targets.nats_per_pixel() > 1)));
        // A gate with no convolution is quick to run again, which in f32 is worth the memory.
        let is_gate = matches!(finish, Finish::Activate(activation) if activation.halves() == 2);
        let is_rerun = is_gate && sum.terms.is_empty() && sum.example().kind() == Kind::Float;
        let run = move |forward: Forward| tch::no_grad(|| isa.run(forward));
        let (output, saved) = run(Forward { sum: &sum, finish: &finish, recording: recording && !is_rerun });
        if recording {
            let operands: Vec<Tensor> = sum.operands().into_iter().map(Tensor::shallow_clone).collect();
            let is_linear =
                matches!(finish, Finish::Activate(Activation::Identity) | Finish::CrossEntropy(_) | Finish::Mixture(_));
            let kept = if is_linear { sum.empty(0, saved.kind()) } else { output.detach() };
            // Otherwise the backward pass reads no addend, so it keeps only their number.
            let addends = sum.addends.len();
            let sum = if is_rerun { sum } else { Self { addends: vec![sum.example().shallow_clone()], ..sum } };
            shim::record(&output, &operands.iter().collect::<Vec<_>>(), move |grad_output, wanted| {
                let saved = if is_rerun {
                    run(Forward { sum: &sum, finish: &finish, recording: true }).1
                } else {
                    saved.shallow_clone()
                };
                let saved = [kept.shallow_clone(), saved];
                let grad_output = &grad_output.contiguous();
                isa.run(Backward { sum: &sum, addends, finish: &finish, saved: &saved, grad_output, wanted })
            });
        }
        output
    }
}

fn bands(pixels: usize) -> impl Iterator<Item = Range<usize>> {
    (0..pixels).step_by(BAND).map(move |start| start..pixels.min(start + BAND))
}
