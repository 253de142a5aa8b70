//! Seeded randomness. Every stream is addressed by (seed, purpose, index), so nothing depends on the order of
//! draws, a resumed run needs no generator state, and torch's global generator is never touched.

use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use tch::Tensor;

pub type Stream = rand_chacha::ChaCha8Rng;

/// What a stream is for. The numbers fix the output of every seed: never change one.
#[derive(Clone, Copy)]
pub enum Purpose {
    Weights = 0,
    /// Indexed by epoch.
    Order = 1,
    /// Indexed by training step.
    Step = 2,
    /// Indexed by image.
    Image = 3,
    Calibration = 4,
    /// Indexed by training step.
    Rereading = 5,
}

pub fn stream(seed: u64, purpose: Purpose, index: u64) -> Stream {
    let words = [seed, purpose as u64, index, 0].map(u64::to_le_bytes);
    Stream::from_seed(bytemuck::cast(words))
}

fn filled(shape: &[i64], draw: impl FnMut() -> f32) -> Tensor {
    let values: Vec<f32> = std::iter::repeat_with(draw).take(shape.iter().product::<i64>() as usize).collect();
    Tensor::from_slice(&values).reshape(shape)
}

/// Standard normal values, on the CPU.
pub fn normal(rng: &mut Stream, shape: &[i64]) -> Tensor {
    filled(shape, || rng.sample(StandardNormal))
}

/// Uniform values in [0, 1), on the CPU.
pub fn uniform(rng: &mut Stream, shape: &[i64]) -> Tensor {
    filled(shape, || rng.random())
}

/// `[count]` integers in `0..bound`, on the CPU.
pub fn integers(rng: &mut Stream, count: i64, bound: i64) -> Tensor {
    Tensor::from_slice(&(0..count).map(|_| rng.random_range(0..bound)).collect::<Vec<_>>())
}

/// Uniform bytes, on the CPU: the cheapest noise for masks.
pub fn bytes(rng: &mut Stream, shape: &[i64]) -> Tensor {
    let mut values = vec![0u8; shape.iter().product::<i64>() as usize];
    rng.fill(&mut values[..]);
    Tensor::from_slice(&values).reshape(shape)
}
