//! Compiles the libtorch shim and links against the torch of the Python environment in use.
//!
//! torch-sys caches a library path that pip's isolated builds delete, and gives test binaries no rpath, so torch is
//! located again here.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo:rerun-if-env-changed=VIRTUAL_ENV");
    let python = env::var("PYO3_PYTHON").unwrap_or_else(|_| "python3".into());
    let script = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])";
    let found = Command::new(&python).args(["-c", script]).output().ok().filter(|output| output.status.success());
    let found = found.unwrap_or_else(|| {
        panic!("{python} has no torch: activate an environment with the torch that pyproject.toml pins")
    });
    let root = String::from_utf8(found.stdout).expect("torch's path is UTF-8");
    let (include, lib) = (Path::new(root.trim()).join("include"), Path::new(root.trim()).join("lib"));

    println!("cargo:rerun-if-changed=src/backend/shim.cpp");
    println!("cargo:rerun-if-changed={}", include.join("ATen/Config.h").display());
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .warnings(false)
        .include(include)
        .file("src/backend/shim.cpp")
        .compile("shim");

    println!("cargo:rustc-link-search=native={}", lib.display());
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
    if env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // libtorch.so pulls in the CUDA kernels, which no symbol names.
        println!("cargo:rustc-link-arg=-Wl,--no-as-needed,-ltorch,--as-needed");
    }
}
