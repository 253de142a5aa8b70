//! Moving and resampling the pixels of `[N, H, W, C]` images. With three channels, libtorch's own operations spend
//! longer on this than a small network does on its convolutions. `nn::images` defines each one.

use bytemuck::cast_slice_mut;
use tch::{Kind, Tensor};

use super::{part, part_mut, sizes};
use crate::backend::memory::{values, values_mut};
use crate::backend::simd::{InstructionSet, Kernel, SimdBackend};
use crate::backend::{pool, shim, threads};

pub fn windows(isa: InstructionSet, images: &Tensor, corners: &Tensor, size: [i64; 2]) -> Tensor {
    let corners = corners.contiguous();
    let output = isa.run(Windows { images: &pool::converted(images, images.kind()), corners: &corners, size });
    if shim::is_recording(&[images]) {
        let whole = [images.size()[1], images.size()[2]];
        shim::record(&output, &[images], move |grad_output, _| {
            vec![Some(windows(isa, &grad_output.detach(), &corners.neg(), whole))]
        });
    }
    output
}

struct Windows<'a> {
    images: &'a Tensor,
    corners: &'a Tensor,
    size: [i64; 2],
}

impl Kernel for Windows<'_> {
    type Output = Tensor;

    fn run<M: SimdBackend>(self, _: M) -> Tensor {
        let [count, height, width, channels] = sizes(self.images);
        let [rows, columns] = self.size;
        let mut output = pool::tensor(&[count as i64, rows, columns, channels as i64], self.images.kind());
        let images = values::<M::Element>(self.images).chunks(height * width * channels);
        let windows = values_mut::<M::Element>(&mut output).chunks_mut((rows * columns) as usize * channels);
        threads::map(images.zip(windows).zip(values::<i64>(self.corners).chunks(2)), |((image, window), corner)| {
            let (top, left) = (corner[0], corner[1]);
            let inside = (-left).clamp(0, columns)..(width as i64 - left).clamp(0, columns);
            let length = (inside.end - inside.start) as usize * channels;
            cast_slice_mut::<_, u8>(window).fill(0);
            for (y, row) in (top..).zip(window.chunks_exact_mut(columns as usize * channels)) {
                if (0..height as i64).contains(&y) && length > 0 {
                    let start = (y * width as i64 + left + inside.start) as usize * channels;
                    row[inside.start as usize * channels..][..length].copy_from_slice(&image[start..][..length]);
                }
            }
        });
        output
    }
}

/// F32, from RGB images of any float type.
pub fn refine(coarse: &Tensor, detail: &Tensor) -> Tensor {
    let [_, height, width, _] = sizes(coarse);
    let inputs = [coarse, detail].map(|input| pool::converted(input, Kind::Float));
    let mut output = pool::tensor(&detail.size(), Kind::Float);
    let area = height * width * 3;
    let images = values::<f32>(&inputs[0]).chunks(area).zip(values::<f32>(&inputs[1]).chunks(4 * area));
    threads::map(images.zip(values_mut::<f32>(&mut output).chunks_mut(4 * area)), |((coarse, detail), fine)| {
        for_each_block([height, width], |block| {
            let details = block.fine.map(|at| detail[at]);
            let level = coarse[block.coarse] - details.iter().sum::<f32>() / 4.0;
            let [down, across] = block.neighbours.map(|[before, after]| (coarse[after] - coarse[before]) / 8.0);
            let slopes = [-down - across, across - down, down - across, down + across];
            (0..4).for_each(|corner| fine[block.fine[corner]] = level + slopes[corner] + details[corner]);
        });
    });
    if shim::is_recording(&[coarse, detail]) {
        let coarse_size = coarse.size();
        shim::record(&output, &[coarse, detail], move |grad_output, _| {
            refine_backward(&pool::converted(grad_output, Kind::Float), &coarse_size).map(Some).into()
        });
    }
    output
}

fn refine_backward(grad_output: &Tensor, coarse_size: &[i64]) -> [Tensor; 2] {
    let mut grad_coarse = pool::tensor(coarse_size, Kind::Float);
    let mut grad_detail = pool::tensor(&grad_output.size(), Kind::Float);
    let [_, height, width, _] = sizes(&grad_coarse);
    let area = height * width * 3;
    let gradients =
        values_mut::<f32>(&mut grad_coarse).chunks_mut(area).zip(values_mut(&mut grad_detail).chunks_mut(4 * area));
    threads::map(gradients.zip(values::<f32>(grad_output).chunks(4 * area)), |((coarse, detail), fine)| {
        coarse.fill(0.0);
        for_each_block([height, width], |block| {
            let [a, b, c, d] = block.fine.map(|at| fine[at]);
            let total = a + b + c + d;
            coarse[block.coarse] += total;
            for ([before, after], slope) in block.neighbours.into_iter().zip([c + d - a - b, b + d - a - c]) {
                coarse[after] += slope / 8.0;
                coarse[before] -= slope / 8.0;
            }
            block.fine.into_iter().for_each(|at| detail[at] = fine[at] - total / 4.0);
        });
    });
    [grad_coarse, grad_detail]
}

/// The places of one colour of a coarse pixel, and of the 2x2 fine pixels that it covers.
struct Block {
    coarse: usize,
    /// Above and below, then left and right. At an edge, the pixel stands in for its neighbour.
    neighbours: [[usize; 2]; 2],
    fine: [usize; 4],
}

#[inline(always)]
fn for_each_block([height, width]: [usize; 2], mut work: impl FnMut(Block)) {
    let row = 3 * width;
    for y in 0..height {
        let above = if y > 0 { row } else { 0 };
        let below = if y + 1 < height { row } else { 0 };
        for x in 0..width {
            let left = if x > 0 { 3 } else { 0 };
            let right = if x + 1 < width { 3 } else { 0 };
            for colour in 0..3 {
                let coarse = y * row + 3 * x + colour;
                let corner = 4 * y * row + 6 * x + colour;
                work(Block {
                    coarse,
                    neighbours: [[coarse - above, coarse + below], [coarse - left, coarse + right]],
                    fine: [corner, corner + 3, corner + 2 * row, corner + 2 * row + 3],
                });
            }
        }
    }
}

/// F32 in [-1, 1], from uint8 RGB. `crops` is `[3, N, 1]`: each top, whether it is mirrored, and each left.
pub fn scaled_crops(images: &Tensor, crops: &Tensor, size: [i64; 2], factor: i64) -> Tensor {
    let [count, height, width, _] = sizes(images);
    let mut output = pool::tensor(&[count as i64, size[0], size[1], 3], Kind::Float);
    let [rows, columns] = size.map(|side| side as usize);
    let factor = factor as usize;
    let scale = 2.0 / (255 * factor * factor) as f32;
    let inputs = [images, crops].map(Tensor::contiguous);
    let images = values::<u8>(&inputs[0]);
    let crops = values::<i64>(&inputs[1]);
    threads::map(values_mut::<f32>(&mut output).chunks_mut(rows * columns * 3).enumerate(), |(index, crop)| {
        let [top, mirrored, left] = [0, 1, 2].map(|field| crops[field * count + index] as usize);
        let mut sums = vec![0u16; columns * factor * 3];
        for (y, row) in crop.chunks_exact_mut(columns * 3).enumerate() {
            sums.fill(0);
            for line in 0..factor {
                let source = &part(images, index * height + top + y * factor + line, width * 3)[left * 3..];
                sums.iter_mut().zip(source).for_each(|(sum, &value)| *sum += u16::from(value));
            }
            for (x, block) in sums.chunks_exact(factor * 3).enumerate() {
                let totals = block.chunks_exact(3).fold([0; 3], |sum, rgb| [0, 1, 2].map(|at| sum[at] + rgb[at]));
                let pixel = part_mut(row, if mirrored == 1 { columns - 1 - x } else { x }, 3);
                pixel.copy_from_slice(&totals.map(|total| f32::from(total) * scale - 1.0));
            }
        }
    });
    output
}
