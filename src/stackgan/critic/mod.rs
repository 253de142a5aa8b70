//! The discriminator of one image size, with both players' losses. Every one is matching-aware: it also learns
//! whether an image belongs to its caption.

mod contrastive;
mod published;

use tch::{Kind, Tensor};

use super::config::Config;
use crate::error::Result;
use crate::nn::params::Scope;
use crate::train::Recipe;

/// What a discriminator is told of the batch's captions.
#[derive(Clone, Copy)]
pub struct Captions<'a> {
    /// Standardised embeddings.
    pub embeddings: &'a Tensor,
    /// The mean of Conditioning Augmentation.
    pub mean: &'a Tensor,
}

pub trait Critic: Send {
    /// The discriminator's loss. `fake` carries no gradient.
    fn own_loss(&self, real: &Tensor, fake: &Tensor, captions: Option<Captions>, precision: Kind) -> Tensor;
    fn generator_loss(&self, fake: &Tensor, captions: Option<Captions>, precision: Kind) -> Tensor;
}

pub fn new(scope: &Scope, config: &Config, size: i64, matching_weight: Option<f64>) -> Result<Box<dyn Critic>> {
    Ok(match config.recipe {
        Recipe::Fast => Box::new(contrastive::Contrastive::new(scope, config, size, matching_weight)?),
        Recipe::Paper => Box::new(published::Published::new(scope, config, size)?),
    })
}
