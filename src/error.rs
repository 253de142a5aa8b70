//! The one error type. Each message names the cause and, where there is one, the remedy.

use std::{any::Any, io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument or option that the caller can correct.
    #[error("{0}")]
    Invalid(String),
    #[error("{path}: {source}")]
    Io { path: PathBuf, source: io::Error },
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

/// The first line of a panic's message, without tch's wrapping or a C++ stack.
pub fn message_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("an internal error");
    let message = text.split_once("Torch(\"").map_or(text, |(_, inner)| inner);
    message.split("\\n").flat_map(str::lines).next().unwrap_or(message).trim_end_matches("\")")
}

/// Checks how many images of `values` values each one call is asked for.
pub fn ensure_returnable(images: i64, values: i64) -> Result<()> {
    ensure_within("the number of images", images, 1, (1 << 34) / values)
}
