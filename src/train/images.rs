//! Per-example data, and the augmentation of a batch of images.

use tch::{Device, Kind, Tensor};

use crate::backend::shim;
use crate::error::{Result, ensure};
use crate::random::{self, Stream};
use crate::{kernels, nn};

/// Data moves to a GPU whole if it takes at most one part in this many of the free memory, which leaves the rest to
/// the activations. Larger data stays where it is, perhaps in a memory map.
const PARTS_OF_FREE_MEMORY: usize = 4;

/// A tensor with one row per example.
pub struct Examples {
    rows: Tensor,
    device: Device,
}

impl Examples {
    pub fn new(rows: &Tensor, device: Device) -> Self {
        let bytes = rows.numel() * rows.kind().elt_size_in_bytes();
        let fits = match device {
            Device::Cuda(index) => bytes <= shim::cuda_free_bytes(index) / PARTS_OF_FREE_MEMORY,
            _ => true,
        };
        Self { rows: if fits { rows.to_device(device) } else { rows.shallow_clone() }, device }
    }

    pub fn count(&self) -> usize {
        self.rows.size()[0] as usize
    }

    /// What a step must send to the device for these examples: their indices, or else the rows themselves.
    pub fn pick(&self, indices: &Tensor) -> Tensor {
        if self.rows.device() == self.device { indices.shallow_clone() } else { self.rows.index_select(0, indices) }
    }

    /// The rows, from what `pick` gave, once that is on the device.
    pub fn rows(&self, picked: &Tensor) -> Tensor {
        if self.rows.device() == self.device { self.rows.index_select(0, picked) } else { picked.shallow_clone() }
    }

    /// As `rows`, unless they were read afresh.
    pub fn rows_unless(&self, fresh: Option<&Tensor>, picked: &Tensor) -> Tensor {
        fresh.map_or_else(|| self.rows(picked), Tensor::shallow_clone)
    }

    /// Checks that rows which were read afresh can stand in for these.
    pub fn alike(&self, fresh: &Tensor) -> Result<Tensor> {
        let [own, now] = [&self.rows, fresh].map(|rows| rows.size()[1..].to_vec());
        ensure!(own == now, "the Dataset's items had shape {own:?} when first read, and now have {now:?}");
        Ok(fresh.to_kind(self.rows.kind()))
    }

    /// A random crop of `size` for each of `count` images, of which `flip` mirrors half: `[3, count, 1]` on the CPU.
    pub fn random_crops(&self, count: i64, size: [i64; 2], flip: bool, rng: &mut Stream) -> Tensor {
        let room = [self.rows.size()[1] - size[0], i64::from(flip), self.rows.size()[2] - size[1]];
        Tensor::stack(&room.map(|room| random::integers(rng, count, room + 1)), 0).unsqueeze(2)
    }
}

/// Applies `Examples::random_crops` to `[N, H, W, C]` images.
pub fn crop_and_flip(images: &Tensor, size: [i64; 2], crops: &Tensor) -> Tensor {
    let (count, height, _, colours) = images.size4().expect("a batch of images");
    let [top, mirrored, left] = [0, 1, 2].map(|index| crops.get(index));
    let places = |side: i64| Tensor::arange(side, (Kind::Int64, images.device()));
    let rows = top + places(size[0]) + places(count).view([-1, 1]) * height;
    let columns = left + (places(size[1]) - mirrored * (size[1] - 1)).abs();
    // As one gather along each row's bytes, which is far quicker than indexing pixels.
    let values = (columns.unsqueeze(-1) * colours + places(colours)).view([count, 1, -1]);
    let rows = images.reshape([count * height, -1]).index_select(0, &rows.view(-1));
    rows.view([count, size[0], -1])
        .gather(2, &values.expand([count, size[0], -1], false), false)
        .view([count, size[0], size[1], colours])
}

/// Values of `levels` levels, scaled to [-1, 1].
pub fn scaled(images: &Tensor, levels: i64, precision: Kind) -> Tensor {
    let exact = nn::exact(precision);
    (images.to_kind(exact) * (2.0 / (levels - 1) as f64) - 1.0).to_kind(precision)
}

/// The inverse of `scaled`, rounded and clamped, as floats.
pub fn quantised(images: &Tensor, levels: i64) -> Tensor {
    ((images.to_kind(Kind::Float) + 1.0) * ((levels - 1) as f64 / 2.0)).round().clamp(0.0, (levels - 1) as f64)
}

/// Crops of `factor` times `size` from uint8 RGB images, shrunk to `size` and scaled to [-1, 1].
pub fn scaled_crops(images: &Tensor, crops: &Tensor, size: [i64; 2], factor: i64, precision: Kind) -> Tensor {
    if nn::uses_kernels(images.device()) {
        return kernels::images::scaled_crops(images, crops, size, factor).to_kind(precision);
    }
    let large = scaled(&crop_and_flip(images, size.map(|side| side * factor), crops), 256, Kind::Float);
    nn::images::shrunk(&large, factor).to_kind(precision)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    #[test]
    fn every_result_is_a_window_of_its_own_image_and_both_directions_occur() {
        let images = Tensor::arange(20 * 5 * 6 * 2, (Kind::Int64, Device::Cpu)).view([20, 5, 6, 2]);
        let crops = Examples::new(&images, Device::Cpu).random_crops(
            20,
            [3, 4],
            true,
            &mut random::stream(0, Purpose::Step, 0),
        );
        let crops = crop_and_flip(&images, [3, 4], &crops);
        let is_window =
            |k: i64, crop: Tensor| (0..9).any(|at| images.get(k).narrow(0, at / 3, 3).narrow(1, at % 3, 4) == crop);
        let plain: Vec<bool> = (0..20).map(|k| is_window(k, crops.get(k))).collect();
        assert!((0..20).all(|k| plain[k as usize] != is_window(k, crops.get(k).flip(1))));
        assert!(plain.contains(&true) && plain.contains(&false));
    }

    #[test]
    fn native_scaled_crops_match_the_tensor_operations() {
        let rng = &mut random::stream(0, Purpose::Step, 0);
        let images = random::bytes(rng, &[9, 45, 60, 3]);
        for factor in [1, 2, 4, 8] {
            let size = [5 * factor, 7 * factor];
            let crops = Examples::new(&images, Device::Cpu).random_crops(9, size, true, rng);
            let expected = nn::images::shrunk(&scaled(&crop_and_flip(&images, size, &crops), 256, Kind::Float), factor);
            assert!(scaled_crops(&images, &crops, [5, 7], factor, Kind::Float).allclose(&expected, 0.0, 1e-5, false));
        }
    }
}
