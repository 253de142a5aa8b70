//! PixelCNN and StackGAN on libtorch. Each module uses only those listed above it.

// tch's C++ side.
use libtorch as _;

pub mod error;
pub mod random;

pub mod backend;

pub mod kernels;

pub mod nn;

pub mod checkpoint;
pub mod codec;
pub mod model;
pub mod optim;

pub mod train;

pub mod features;
pub mod text;

pub mod pixelcnn;
pub mod stackgan;

pub mod sample;

#[cfg(feature = "python")]
mod python;

pub use error::{Error, Result};
