//! The discriminator of one stage, with both players' losses. Every one is matching-aware: it also learns whether an
//! image belongs to its caption.

mod pixels;
mod projected;
mod published;

use tch::{Kind, Tensor};

pub use pixels::Pixels;
pub use projected::Projected;
pub use published::Published;

/// What a discriminator is told of the batch's captions.
#[derive(Clone, Copy)]
pub struct Captions<'a> {
    /// Standardised embeddings.
    pub embeddings: &'a Tensor,
    /// The mean of Conditioning Augmentation.
    pub mean: &'a Tensor,
}

/// Its inputs are the images alone or, for `Projected`, their features at each depth.
pub trait Discriminator: Send {
    /// What is done to its inputs once, for both players.
    fn prepare(&self, inputs: Vec<Tensor>) -> Vec<Tensor> {
        inputs
    }

    /// A scalar from 0 to 1, which rises while this discriminator wins outright. It scales the noise on its images,
    /// and has the generator lean on its captions.
    fn handicap(&self) -> Option<Tensor> {
        None
    }

    /// The discriminator's loss. `fake` carries no gradient.
    fn own_loss(&self, real: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor;
    fn generator_loss(&self, real: &[Tensor], fake: &[Tensor], captions: Option<Captions>, precision: Kind) -> Tensor;
}
