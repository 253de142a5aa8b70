//! Compiles the libtorch shim, against the torch that `builder/libtorch` found.

use std::{env, path::PathBuf};

fn main() {
    let torch = PathBuf::from(env::var_os("DEP_TORCH_FOLDER").expect("the libtorch crate names its torch"));
    println!("cargo::rerun-if-changed=src/backend/shim.cpp");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").warnings(false).include(torch.join("include"));
    build.file("src/backend/shim.cpp").compile("shim");
    // Tests compile the CUDA sources for the processor that they run on, which under emulation is not this one.
    println!("cargo::rustc-env=CXX_OF_TARGET={}", build.get_compiler().path().display());

    // For tests and benchmarks. Python has loaded torch before it loads the extension.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", torch.join("lib").display());
    if env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // libtorch.so pulls in the CUDA kernels, which no symbol names.
        println!("cargo::rustc-link-arg=-Wl,--no-as-needed,-ltorch,--as-needed");
    }
}
