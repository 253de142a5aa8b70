//! The extension module `pixelrs._native`, and the only code that knows of Python.

mod boundary;
mod checkpoint;
mod functional;
mod models;
mod options;
mod recorder;
mod tensors;
mod training;

use pyo3::prelude::*;

use crate::backend::simd;

/// For tests and rehearsals. See `nn::USES_KERNELS`.
#[pyfunction]
fn use_kernels(is_on: bool) {
    crate::nn::USES_KERNELS.store(is_on, std::sync::atomic::Ordering::Relaxed);
}

/// Hands back the memory that training steps have been reusing.
#[pyfunction]
fn release_memory() {
    crate::backend::pool::shrink(0);
}

/// Every CUDA kernel's machine code for a compute capability, with the compiler's report.
#[pyfunction]
fn compile_kernels(py: Python, capability: i32) -> PyResult<Vec<(Vec<u8>, String)>> {
    let sources = [crate::sample::persistent::SOURCE, crate::kernels::fused::SOURCE];
    boundary::detached(py, || {
        sources.iter().map(|source| crate::backend::cuda::nvrtc::compile(source, capability)).collect()
    })
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    // Panics reach Python as exceptions, so they need not print. This hook is the extension's own.
    crate::backend::panics::note_places();
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("BUILD_MARK", libtorch::MARK)?;
    module.add("INSTRUCTION_SET", simd::InstructionSet::best(tch::Kind::Float).map(simd::InstructionSet::name))?;
    module.add("CPU_PREFERS_BF16", simd::is_bf16_faster())?;
    module.add_function(wrap_pyfunction!(use_kernels, module)?)?;
    module.add_function(wrap_pyfunction!(release_memory, module)?)?;
    module.add_function(wrap_pyfunction!(compile_kernels, module)?)?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<functional::Functional>()?;
    module.add_class::<models::PixelCnn>()?;
    module.add_class::<models::Autoencoder>()?;
    module.add_class::<models::TextEncoder>()?;
    module.add_class::<models::StackGan>()?;
    module.add_class::<training::Trainer>()
}
