//! Compiles torch-sys's C++ wrappers against the installed torch, whichever supported release that is.
//!
//! Each torch-sys release accepts one torch, and Cargo cannot choose among them at build time. Their wrappers differ
//! only in operations that pixelrs never calls, so one release serves all once those are left out.

use std::path::{Path, PathBuf};
use std::{env, fs, process::Command};

use cargo_metadata::MetadataCommand;

/// Wrappers of operations that torch removed or changed after 2.11. A call to one fails to link.
const LEFT_OUT: [&str; 8] = [
    "_flash_attention_backward",
    "_scaled_dot_product_attention_math_for_mps",
    "align_as",
    "align_tensors",
    "cholesky",
    "cholesky_out",
    "qr",
    "qr_q",
];

fn main() {
    let torch = torch_folder();
    let include = torch.join("include");
    let wrappers = wrappers_folder();
    let generated = Path::new(&variable("OUT_DIR")).join("torch_api_generated.cpp");
    fs::write(&generated, without_left_out(&read(&wrappers.join("torch_api_generated.cpp")))).expect("a build folder");
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .warnings(false)
        .includes([&wrappers, &include, &include.join("torch/csrc/api/include")])
        .files([wrappers.join("torch_api.cpp"), generated])
        // torch-sys needs these symbols, and may come later on the linker's command line.
        .link_lib_modifier("+whole-archive")
        .compile("tch");

    println!("cargo::rustc-link-search=native={}", torch.join("lib").display());
    for library in ["torch_cpu", "c10"] {
        println!("cargo::rustc-link-lib={library}");
    }
    println!("cargo::rustc-env=TORCH_RELEASE={}", release(&torch));
    println!("cargo::metadata=folder={}", torch.display());
}

/// `PIXELRS_TORCH`, or else the `torch` package of the Python in use.
fn torch_folder() -> PathBuf {
    for name in ["PIXELRS_TORCH", "VIRTUAL_ENV", "CONDA_PREFIX"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    if let Some(folder) = env::var_os("PIXELRS_TORCH") {
        return folder.into();
    }
    let python = env::var("PYO3_PYTHON").unwrap_or_else(|_| "python3".into());
    let script = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])";
    let found = Command::new(&python).args(["-c", script]).output().ok().filter(|output| output.status.success());
    let found = found.unwrap_or_else(|| panic!("{python} has no torch: activate an environment that has"));
    String::from_utf8(found.stdout).expect("torch's path is UTF-8").trim().into()
}

/// Without a local part such as `+cu130`: one build serves a release's CPU and CUDA wheels.
fn release(torch: &Path) -> String {
    let file = torch.join("version.py");
    println!("cargo::rerun-if-changed={}", file.display());
    let source = read(&file);
    let value = source.lines().find_map(|line| line.strip_prefix("__version__ = ")).expect("torch names its version");
    value.trim_matches(['\'', '"']).split('+').next().unwrap_or_default().into()
}

fn wrappers_folder() -> PathBuf {
    let options = ["--filter-platform".into(), variable("TARGET")];
    let metadata = MetadataCommand::new().other_options(options).exec().expect("cargo lists the dependencies");
    let torch_sys = metadata.packages.into_iter().find(|package| package.name == "torch-sys").expect("a dependency");
    torch_sys.manifest_path.with_file_name("libtch").into()
}

/// Only a wrapper's last brace starts a line.
fn without_left_out(source: &str) -> String {
    let is_kept = |wrapper: &&str| !LEFT_OUT.iter().any(|name| wrapper.contains(&format!("atg_{name}(")));
    source.split_inclusive("\n}\n").filter(is_kept).collect()
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()))
}

fn variable(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}
