//! Reuses the kernels' memory. The system allocator hands large blocks back to the kernel, which faults every page in
//! again on the next step. A reused block is also still in cache.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use aligned_vec::AVec;
use tch::{Kind, Tensor};

use super::shim;

/// Free blocks by size, the latest last, each with the calls of `trim` that it will still outlast.
type Free = BTreeMap<usize, Vec<(AVec<f32>, u8)>>;

/// Enough that logging between two steps, or a second trainer, does not empty the pool.
const LIVES: u8 = 3;
/// Bytes: enough that small calls never fault their pages in again.
const ALWAYS_KEPT: usize = 96 << 20;

fn free() -> MutexGuard<'static, Free> {
    static FREE: Mutex<Free> = Mutex::new(BTreeMap::new());
    FREE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Releases the blocks that have gone unused for `LIVES` calls.
pub fn trim() {
    free().retain(|_, blocks| {
        blocks.retain(|(_, lives)| *lives > 0);
        blocks.iter_mut().for_each(|(_, lives)| *lives -= 1);
        !blocks.is_empty()
    });
}

fn bytes_of(free: &Free) -> usize {
    free.iter().map(|(size, blocks)| size * blocks.len() * size_of::<f32>()).sum()
}

pub fn free_bytes() -> usize {
    bytes_of(&free())
}

/// Releases the blocks used last, until the free ones take at most `most_bytes`, or `ALWAYS_KEPT`.
pub fn shrink(most_bytes: usize) {
    let mut free = free();
    let mut excess = bytes_of(&free).saturating_sub(most_bytes.max(ALWAYS_KEPT));
    if excess == 0 {
        return;
    }
    for least_lives in (0..=LIVES).rev() {
        for (size, blocks) in free.iter_mut().rev() {
            while excess > 0 && blocks.pop_if(|(_, lives)| *lives >= least_lives).is_some() {
                excess = excess.saturating_sub(size * size_of::<f32>());
            }
        }
    }
    // glibc keeps freed blocks of up to 32 MB for itself.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> i32;
        }
        malloc_trim(0);
    }
}

/// Floats that start on a cache line.
pub struct Scratch {
    block: AVec<f32>,
    length: usize,
}

impl Scratch {
    /// Holds whatever its last user left.
    pub fn dirty(length: usize) -> Self {
        if length == 0 {
            return Self::default();
        }
        // Thirty-two sizes to an octave, so that similar requests share blocks.
        let size = length.next_multiple_of((length.next_power_of_two() / 64).max(16));
        let reused = free().get_mut(&size).and_then(Vec::pop);
        let block = reused.map_or_else(|| fresh(size), |(block, _)| block);
        Self { block, length }
    }

    pub fn zeros(length: usize) -> Self {
        let mut scratch = Self::dirty(length);
        scratch.fill(0.0);
        scratch
    }

    /// Becomes `length` zeros if it is shorter than that.
    pub fn reserve(&mut self, length: usize) {
        if self.length < length {
            *self = Self::zeros(length);
        }
    }
}

fn fresh(size: usize) -> AVec<f32> {
    // AVec aborts where memory runs out. libtorch's allocator fails with an error, so it goes first.
    drop(Tensor::empty(size as i64, tch::kind::FLOAT_CPU));
    let mut block = AVec::with_capacity(0, size);
    // SAFETY: the capacity is `size`, and zero bytes are zero floats.
    unsafe {
        std::ptr::write_bytes::<f32>(block.as_mut_ptr(), 0, size);
        block.set_len(size);
    }
    block
}

impl Default for Scratch {
    fn default() -> Self {
        Self { block: AVec::new(0), length: 0 }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.block.is_empty() {
            let block = std::mem::replace(&mut self.block, AVec::new(0));
            free().entry(block.len()).or_default().push((block, LIVES));
        }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.block[..self.length]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.block[..self.length]
    }
}

/// A contiguous f32 or bf16 CPU tensor of arbitrary values, whose memory returns to the pool.
pub fn tensor(shape: &[i64], kind: Kind) -> Tensor {
    let bytes = shape.iter().product::<i64>() as usize * kind.elt_size_in_bytes();
    let mut scratch = Scratch::dirty(bytes.div_ceil(4));
    // SAFETY: the block is large enough, and stays where it is when `scratch` moves.
    unsafe { shim::adopt(scratch.as_mut_ptr().cast(), shape, kind, scratch) }
}

/// `source` as a contiguous `kind`, with no autograd history. It is copied only if it must be.
pub fn converted(source: &Tensor, kind: Kind) -> Tensor {
    if source.kind() == kind && source.is_contiguous() {
        return source.detach();
    }
    let mut copy = tensor(&source.size(), kind);
    copy.copy_(&source.detach());
    copy
}
