//! Small tables that layers need on their device. Each is copied there once: a copy in every step would make the
//! host wait, and could not be part of a CUDA graph.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use tch::{Device, Tensor};

/// Int64, and never to be written.
pub fn indices(values: &[i64], device: Device) -> Tensor {
    type Tables = HashMap<(Vec<i64>, Device), Tensor>;
    static TABLES: LazyLock<Mutex<Tables>> = LazyLock::new(Mutex::default);
    let mut tables = TABLES.lock().unwrap_or_else(PoisonError::into_inner);
    tables
        .entry((values.to_vec(), device))
        .or_insert_with(|| Tensor::from_slice(values).to_device(device))
        .shallow_clone()
}

/// The f32 `[rows * rows, 9]` matrix that mixes the taps of a 3x3 as `axis` does along each axis.
pub fn both_axes(axis: &[[i64; 3]], device: Device) -> Tensor {
    let row = |y: &[i64; 3], x: &[i64; 3]| y.map(|y| x.map(|x| y * x)).concat();
    let values: Vec<i64> = axis.iter().flat_map(|y| axis.iter().flat_map(move |x| row(y, x))).collect();
    indices(&values, device).view([-1, 9]).to_kind(tch::Kind::Float)
}
