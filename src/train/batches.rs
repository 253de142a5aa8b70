//! Full batches from an endless series of shuffled epochs. A batch may span two epochs, so none is ever short.

use rand::seq::SliceRandom;
use tch::Tensor;

use crate::random::{self, Purpose};

pub struct Batches {
    size: u64,
    seed: u64,
    /// The epoch that `order` is shuffled for.
    epoch: Option<u64>,
    order: Vec<i64>,
}

impl Batches {
    pub fn new(examples: usize, size: usize, seed: u64) -> Self {
        Self { size: size as u64, seed, epoch: None, order: vec![0; examples] }
    }

    /// `[size]` int64 indices, on the CPU.
    pub fn at(&mut self, step: u64) -> Tensor {
        let indices: Vec<i64> = (step * self.size..(step + 1) * self.size).map(|place| self.example(place)).collect();
        Tensor::from_slice(&indices)
    }

    fn example(&mut self, place: u64) -> i64 {
        let examples = self.order.len() as u64;
        let epoch = place / examples;
        if self.epoch != Some(epoch) {
            self.epoch = Some(epoch);
            self.order.iter_mut().zip(0..).for_each(|(slot, index)| *slot = index);
            self.order.shuffle(&mut random::stream(self.seed, Purpose::Order, epoch));
        }
        self.order[(place % examples) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_shows_every_example_once_in_a_new_order() {
        let mut batches = Batches::new(10, 4, 0);
        let seen: Vec<i64> = (0..5).flat_map(|step| Vec::<i64>::try_from(batches.at(step)).unwrap()).collect();
        assert_ne!(seen[..10], seen[10..]);
        for epoch in seen.chunks(10) {
            assert!((0..10).all(|example| epoch.contains(&example)));
        }
        assert_eq!(Batches::new(10, 4, 0).at(3), batches.at(3));
    }
}
