//! Compares a native kernel with its reference, in values and gradients.

use tch::{Kind, Tensor};

use super::Activation::{self, Gate, Glu, Identity, Leaky, Relu};
use crate::backend::simd::{InstructionSet, instruction_sets};
use crate::random::{self, Stream};

pub const ACTIVATIONS: [Activation; 5] = [Identity, Relu, Leaky, Glu, Gate];

#[derive(Default)]
pub struct Leaves(Vec<Tensor>);

impl Leaves {
    /// Random values that are exact in bf16, so that every type starts from the same numbers.
    pub fn normal(&mut self, rng: &mut Stream, shape: &[i64], scale: f64, kind: Kind) -> Tensor {
        let values = (random::normal(rng, shape) * scale).to_kind(Kind::BFloat16).to_kind(kind).set_requires_grad(true);
        self.0.push(values.shallow_clone());
        values
    }

    pub fn with_gradients(self, output: Tensor, rng: &mut Stream) -> Vec<Tensor> {
        let loss = (&output * random::normal(rng, &output.size())).sum(Kind::Float);
        let mut results = Tensor::run_backward(&[loss], &self.0, false, false);
        results.push(output);
        results
    }
}

/// `results(case, kind, isa)` runs on `isa`, or runs the reference where that is `None`.
pub fn compare_instruction_sets(results: impl Fn(u64, Kind, Option<InstructionSet>) -> Vec<Tensor>) {
    let mut variants: Vec<_> =
        instruction_sets().into_iter().map(|arch| (InstructionSet::Float(arch), Kind::Float, 1e-5)).collect();
    variants.extend(InstructionSet::best(Kind::BFloat16).map(|isa| (isa, Kind::BFloat16, 1e-2)));
    for case in 0..72 {
        let expected = results(case, Kind::Double, None);
        for &(isa, kind, tolerance) in &variants {
            assert_close(case, &results(case, kind, Some(isa)), &expected, tolerance);
        }
    }
}

pub fn assert_close(case: u64, found: &[Tensor], expected: &[Tensor], tolerance: f64) {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found.size(), expected.size());
        let error = (found - expected).norm().double_value(&[]);
        let size = expected.norm().double_value(&[]);
        assert!(error <= tolerance * (size + 1.0), "case {case}, result {index}: {error} of {size}, past {tolerance}");
    }
}
