//! CPU tensors as slices.

use std::marker::PhantomData;

use tch::{Device, Kind, Tensor};

use super::shim;

/// A type that tensors hold. tch's own trait of this name calls bf16 `Kind::Half`.
pub trait Element: bytemuck::Pod + Send + Sync {
    const KIND: Kind;
}

macro_rules! elements {
    ($($type:ty => $kind:ident),+) => { $(impl Element for $type { const KIND: Kind = Kind::$kind; })+ };
}
elements!(f32 => Float, f64 => Double, half::bf16 => BFloat16, u8 => Uint8, i32 => Int, i64 => Int64);

fn checked<T: Element>(tensor: &Tensor) -> (*mut T, usize) {
    assert!(tensor.device() == Device::Cpu && tensor.is_contiguous() && tensor.kind() == T::KIND);
    match tensor.numel() {
        0 => (std::ptr::dangling_mut(), 0),
        count => (tensor.data_ptr().cast(), count),
    }
}

/// The values of a contiguous CPU tensor. No other handle may write them meanwhile.
pub fn values<T: Element>(tensor: &Tensor) -> &[T] {
    let (start, count) = checked::<T>(tensor);
    // SAFETY: the layout was checked, and the borrow keeps the storage alive.
    unsafe { std::slice::from_raw_parts(start, count) }
}

/// The values of a contiguous CPU tensor that no other handle shares.
pub fn values_mut<T: Element>(tensor: &mut Tensor) -> &mut [T] {
    let (start, count) = checked::<T>(tensor);
    assert!(count == 0 || shim::is_unshared(tensor), "only a tensor's one handle may write it");
    // SAFETY: as in `values`, and nothing else reaches the memory.
    unsafe { std::slice::from_raw_parts_mut(start, count) }
}

/// A slice that several threads read and write, each in places that no other writes meanwhile.
#[derive(Clone, Copy)]
pub struct SharedSlice<'a, T>(*mut [T], PhantomData<&'a mut [T]>);

// SAFETY: every access is unsafe, and its caller rules out races.
unsafe impl<T: Send> Send for SharedSlice<'_, T> {}
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self(slice, PhantomData)
    }

    pub fn whole(self) -> *const [T] {
        self.0
    }

    /// # Safety
    /// Nothing may write these places while the result lives.
    #[inline(always)]
    pub unsafe fn part(self, start: usize, length: usize) -> &'a [T] {
        assert!(start <= self.0.len() && length <= self.0.len() - start);
        unsafe { std::slice::from_raw_parts(self.0.cast::<T>().add(start), length) }
    }

    /// # Safety
    /// Nothing else may read or write these places while the result lives.
    #[inline(always)]
    pub unsafe fn part_mut(self, start: usize, length: usize) -> &'a mut [T] {
        assert!(start <= self.0.len() && length <= self.0.len() - start);
        unsafe { std::slice::from_raw_parts_mut(self.0.cast::<T>().add(start), length) }
    }
}

/// Starts bringing `values` into the cache, so that a product can run while they come.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in values.chunks(64 / size_of::<T>()) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a hint, on an address inside the slice.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
    let _ = values;
}
