//! Foreign calls, raw tensor memory and SIMD.

pub mod memory;
pub mod pool;
pub mod shim;
pub mod simd;
pub mod threads;
