//! What each discriminator is shown: a stage's whole image or a window of it, as pixels or as frozen features.

use tch::{Kind, Tensor};

use super::config::{Arch, Config};
use super::generator::WINDOW_SIDE;
use crate::features::{FeatureNetwork, STRIDE};
use crate::nn::images::windows;
use crate::random::{self, Stream};
use crate::train::images::{Examples, scaled_crops};

/// A window's detail shows in the frozen network's first depths alone.
const WINDOW_LEVELS: usize = 2;
/// The most that an image moves before the frozen network sees it, as a share of its shorter side.
const SHIFT: f64 = 1.0 / 16.0;
/// The deviation of the noise on a discriminator's images in [-1, 1], at its full handicap.
const MOST_NOISE: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct View {
    pub stage: usize,
    /// Of the image shown.
    pub size: [i64; 2],
    /// Real pixels along one of its pixels.
    factor: i64,
    /// For a window, the size of the image whose part it doubles.
    within: Option<[i64; 2]>,
}

/// The published generators draw each stage's image afresh, so each needs a discriminator. A modulated one is judged
/// whole after its first doubling, which judges the sketch too. Its later stages add only local detail, so a window of
/// each is enough, and costs the same at any size.
pub fn of(config: &Config) -> Vec<View> {
    let halvings = config.halvings();
    let last = halvings.len() - 1;
    let whole = |stage: usize| View { stage, size: config.sizes()[stage], factor: 1 << halvings[stage], within: None };
    if config.arch == Arch::V1 {
        return vec![whole(last)];
    }
    if !config.modulated {
        return (0..=last).map(whole).collect();
    }
    let mut views = vec![whole(last.min(1))];
    for stage in 2..=last {
        views.push(View { size: [WINDOW_SIDE; 2], within: Some(views[stage - 2].size), ..whole(stage) });
    }
    views
}

impl View {
    pub fn is_window(&self) -> bool {
        self.within.is_some()
    }

    /// `size`, rounded up to what a discriminator can halve.
    pub fn canvas(&self) -> [i64; 2] {
        self.size.map(|side| (side + STRIDE - 1) / STRIDE * STRIDE)
    }

    /// `[3, count, 1]`: where the real images are cropped.
    pub fn random_crops(&self, images: &Examples, count: i64, flip: bool, rng: &mut Stream) -> Tensor {
        images.random_crops(count, self.size.map(|side| side * self.factor), flip, rng)
    }

    /// `[count, 2]`: where the generator draws its window.
    pub fn random_corners(&self, count: i64, rng: &mut Stream) -> Option<Tensor> {
        let along = |side: i64| random::integers(rng, count, side - WINDOW_SIDE / 2 + 1);
        Some(Tensor::stack(&self.within?.map(along), 1))
    }

    /// `[2, count, 2]`: how far the real images move, and then the generated ones.
    pub fn random_shifts(&self, count: i64, rng: &mut Stream) -> Tensor {
        let reach = if self.is_window() { 0 } else { (self.size[0].min(self.size[1]) as f64 * SHIFT) as i64 };
        random::integers(rng, 4 * count, 2 * reach + 1).view([2, count, 2]) - reach
    }

    /// From uint8 `images`.
    pub fn real(&self, images: &Tensor, crops: &Tensor, precision: Kind) -> Tensor {
        scaled_crops(images, crops, self.size, self.factor, precision)
    }

    /// Instance noise (Sonderby et al. 2017), from `random_grain`. A frozen network sees the faintest ripple in a flat
    /// colour, and would tell drawings from generated ones by nothing else.
    pub fn with_noise(&self, images: &Tensor, grain: &Tensor, handicap: &Tensor) -> Tensor {
        let grain = grain.narrow(0, 0, self.size[0]).narrow(1, 0, self.size[1]);
        images + (grain * (handicap * MOST_NOISE)).to_kind(images.kind())
    }

    pub fn pixels(&self, images: &Tensor) -> Tensor {
        match [0, 1].map(|axis| self.canvas()[axis] - self.size[axis]) {
            [0, 0] => images.shallow_clone(),
            [below, right] => images.constant_pad_nd([0, 0, 0, right, 0, below]),
        }
    }

    /// At each depth, after moving each image by its row of `shifts`.
    pub fn features(&self, network: &FeatureNetwork, images: &Tensor, shifts: &Tensor) -> Vec<Tensor> {
        network.forward(&windows(images, shifts, self.canvas()), if self.is_window() { WINDOW_LEVELS } else { 4 })
    }
}

/// One image of noise with a variance of 1, which is enough for a whole batch of any view.
pub fn random_grain(views: &[View], rng: &mut Stream) -> Tensor {
    let [height, width] = [0, 1].map(|axis| views.iter().map(|view| view.size[axis]).max().unwrap_or(0));
    (random::bytes(rng, &[height, width, 3]).to_kind(Kind::Float) - 127.5) * (12f64.sqrt() / 256.0)
}
