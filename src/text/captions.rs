//! Which captions belong to which image, when all captions lie in one list.

use rand::Rng;
use tch::Tensor;

use crate::backend::memory::values;
use crate::error::{Result, ensure};
use crate::random::Stream;

pub struct Ownership {
    /// Image `k` owns captions `starts[k]..starts[k + 1]`.
    starts: Vec<i64>,
}

impl Ownership {
    pub fn new(counts: &[i64], images: i64, captions: usize) -> Result<Self> {
        ensure!(
            counts.len() as i64 == images && counts.iter().all(|&count| count > 0),
            "every image needs at least one caption"
        );
        ensure!(counts.iter().sum::<i64>() == captions as i64, "the caption counts do not add up to the captions");
        let ends = counts.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        Ok(Self { starts: std::iter::once(0).chain(ends).collect() })
    }

    /// One random caption of every image.
    pub fn pick_for_all(&self, rng: &mut Stream) -> Vec<i64> {
        self.pick(&Tensor::arange(self.starts.len() as i64 - 1, tch::kind::INT64_CPU), rng)
    }

    /// One random caption of each image in `batch`.
    pub fn pick(&self, batch: &Tensor, rng: &mut Stream) -> Vec<i64> {
        values::<i64>(batch)
            .iter()
            .map(|&image| rng.random_range(self.starts[image as usize]..self.starts[image as usize + 1]))
            .collect()
    }
}
