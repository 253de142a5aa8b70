//! Links tch to the torch that `build.rs` found.

/// That torch's release, such as `2.11.0`, inside a mark that Python finds in the file before it loads the extension.
pub const MARK: &str = concat!("<built for torch ", env!("TORCH_RELEASE"), ">");
