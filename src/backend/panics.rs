//! Panics as errors. tch panics where libtorch throws, so this is also how libtorch's failures arrive.

use std::any::Any;
use std::backtrace::Backtrace;
use std::panic::PanicHookInfo;
use std::sync::{Mutex, PoisonError};

use crate::error::Error;

/// The message and the place of the latest panic. A panic may be caught on another thread than its own.
static LATEST: Mutex<Option<(String, String)>> = Mutex::new(None);
const PLACE_PREFIX: &str = " (in pixelrs, at ";

/// From now on a panic prints nothing, and `describe` knows where it happened.
pub fn note_places() {
    std::panic::set_hook(Box::new(|info| {
        *LATEST.lock().unwrap_or_else(PoisonError::into_inner) =
            Some((message_of(info.payload()).into(), place_of(info)));
    }));
}

/// The line, or for a panic inside a library, the function of ours that called it.
fn place_of(info: &PanicHookInfo) -> String {
    let line = info.location().map(|location| format!("{}:{}", location.file(), location.line())).unwrap_or_default();
    if line.starts_with("src") {
        return line;
    }
    let backtrace = Backtrace::force_capture().to_string();
    let functions = backtrace.lines().filter_map(|frame| Some(frame.split_once(": ")?.1));
    let mut ours = functions.filter(|name| name.trim_start_matches('<').starts_with("pixelrs::"));
    ours.find(|name| !name.contains(module_path!())).map_or(line, String::from)
}

/// The first line of a panic's message, without tch's wrapping or a C++ stack.
fn message_of(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("an internal error");
    let message = text.split_once("Torch(\"").map_or(text, |(_, inner)| inner);
    message.split("\\n").flat_map(str::lines).next().unwrap_or(message).trim_end_matches("\")")
}

/// The message with its place. One that has passed through a backward pass has its first place already.
pub fn describe(panic: &(dyn Any + Send)) -> String {
    let message = message_of(panic);
    match &*LATEST.lock().unwrap_or_else(PoisonError::into_inner) {
        Some((latest, place)) if latest == message && !message.contains(PLACE_PREFIX) => {
            format!("{message}{PLACE_PREFIX}{place})")
        }
        _ => message.into(),
    }
}

/// tch keeps only the text of libtorch's exceptions, so this is the one place that has to go by it.
pub fn to_error(panic: &(dyn Any + Send)) -> Error {
    let message = describe(panic);
    if message.contains("out of memory") || message.contains("can't allocate memory") {
        return Error::OutOfMemory(message);
    }
    Error::Internal(message)
}
