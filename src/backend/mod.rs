//! Foreign calls, raw tensor memory, SIMD and CUDA.

pub mod cuda;
pub mod memory;
pub mod panics;
pub mod pool;
pub mod replay;
pub mod shim;
pub mod simd;
pub mod threads;
