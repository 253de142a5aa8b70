//! The one error type. Each message names the cause and, where there is one, the remedy.

use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument or option that the caller can correct.
    #[error("{0}")]
    Invalid(String),
    #[error("{path}: {source}")]
    Io { path: PathBuf, source: io::Error },
    #[error("out of memory; use a smaller batch_size, image size or model ({0})")]
    OutOfMemory(String),
    /// A failure of CUDA's driver or compiler.
    #[error("{0}")]
    Device(String),
    /// A failure of libtorch, or a fault of ours.
    #[error("{0}")]
    Internal(String),
    /// A progress callback asked to stop.
    #[error("interrupted")]
    Interrupted,
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Error::Invalid(error.to_string())
    }
}

/// An `Error::Invalid` from a format string.
macro_rules! invalid {
    ($($message:tt)+) => { $crate::error::Error::Invalid(format!($($message)+)) };
}

/// Returns an `Error::Invalid` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid};

/// Checks a size against its stated limits.
pub fn ensure_within(name: &str, value: i64, least: i64, most: i64) -> Result<()> {
    ensure!((least..=most).contains(&value), "{name} must be from {least} to {most}, not {value}");
    Ok(())
}

/// Checks how many images of `values` values each one call is asked for.
pub fn ensure_returnable(images: i64, values: i64) -> Result<()> {
    ensure_within("the number of images", images, 1, (1 << 34) / values)
}
