//! Native kernels: for the CPU, and in `fused` for CUDA. Each has a plain tensor version, which is its reference and
//! the path everywhere else.

pub mod activation;
mod depthwise;
pub mod fused;
pub mod images;
pub mod inverted_residual;
pub mod matmul;
pub mod mixture;
pub mod mixture_levels;
pub mod neighbourhood;
pub mod newton_schulz;
pub mod norm;
pub mod strided;
pub mod tap_sum;
pub mod weights;

use tch::Tensor;

/// A kernel position: the output at (y, x) reads the input at (y + dy, x + dx), or zero outside the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tap {
    pub dy: i64,
    pub dx: i64,
}

impl Tap {
    pub const CENTRE: Tap = Tap { dy: 0, dx: 0 };
}

/// How far some taps read past each edge of the image.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Reach {
    pub top: usize,
    pub bottom: usize,
    pub left: usize,
    pub right: usize,
}

impl Reach {
    pub fn of<'a>(taps: impl IntoIterator<Item = &'a Tap>) -> Self {
        let past = |reach: usize, offset: i64| reach.max(offset.max(0) as usize);
        taps.into_iter().fold(Self::default(), |reach, tap| Self {
            top: past(reach.top, -tap.dy),
            bottom: past(reach.bottom, tap.dy),
            left: past(reach.left, -tap.dx),
            right: past(reach.right, tap.dx),
        })
    }
}

pub fn largest_divisor(of: usize, most: usize) -> usize {
    (1..=most.min(of)).rfind(|divisor| of.is_multiple_of(*divisor)).unwrap_or(1)
}

fn last(tensor: &Tensor) -> usize {
    tensor.size()[tensor.dim() - 1] as usize
}

fn sizes(images: &Tensor) -> [usize; 4] {
    <[i64; 4]>::from(images.size4().expect("a batch of images")).map(|size| size as usize)
}

/// Part `index` of a slice cut into parts of `size`.
#[inline(always)]
pub fn part<T>(all: &[T], index: usize, size: usize) -> &[T] {
    &all[index * size..][..size]
}

#[inline(always)]
pub fn part_mut<T>(all: &mut [T], index: usize, size: usize) -> &mut [T] {
    &mut all[index * size..][..size]
}

/// `count` equal parts, which are empty if `all` is.
fn split<T>(all: &mut [T], count: usize) -> impl Iterator<Item = &mut [T]> {
    let size = (all.len() / count).max(1);
    all.chunks_mut(size).chain(std::iter::repeat_with(Default::default)).take(count)
}
