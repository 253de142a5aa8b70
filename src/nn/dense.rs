//! Layers over the last dimension.

use tch::{Kind, Tensor};

use super::params::{Init, Role, Scope};
use crate::error::Result;

pub struct Linear {
    /// `[inputs, outputs]`
    pub weight: Tensor,
    pub bias: Tensor,
}

impl Linear {
    pub fn new(scope: &Scope, inputs: i64, outputs: i64) -> Result<Self> {
        Self::with_init(scope, inputs, outputs, Init::for_inputs(inputs))
    }

    pub fn with_init(scope: &Scope, inputs: i64, outputs: i64, init: Init) -> Result<Self> {
        let weight = scope.get("weight", &[inputs, outputs], init, Role::Matrix)?;
        Ok(Self { weight, bias: scope.get("bias", &[outputs], Init::Constant(0.0), Role::Other)? })
    }

    /// `x` is `[N, inputs]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_with(x, &self.weight)
    }

    pub fn forward_with(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        self.bias.to_kind(x.kind()).addmm(x, &weight.to_kind(x.kind()))
    }
}

/// Centres and scales features by statistics of the training data. It starts as the identity.
pub struct Standardiser {
    centre: Tensor,
    spread: Tensor,
}

#[derive(Clone, Copy)]
pub enum Scaling {
    /// One scale for all features, which keeps the angles between embeddings.
    Shared,
    PerFeature,
}

impl Standardiser {
    pub fn new(scope: &Scope, width: i64) -> Result<Self> {
        Ok(Self {
            centre: scope.get("centre", &[width], Init::Constant(0.0), Role::Statistic)?,
            spread: scope.get("spread", &[width], Init::Constant(1.0), Role::Statistic)?,
        })
    }

    pub fn fit(&self, examples: &Tensor, scaling: Scaling) {
        const MOST_VALUES: usize = 1 << 24;
        let step = examples.numel().div_ceil(MOST_VALUES) as i64;
        let rows = examples.slice(0, 0, None, step).flatten(0, -2).to_kind(Kind::Double);
        let centre = rows.mean_dim(0, false, None);
        let squares = (rows - &centre).square();
        // A feature that is rarely set is scaled by its extreme, or it would dwarf the rest.
        let variance = match scaling {
            Scaling::Shared => squares.mean(None),
            Scaling::PerFeature => squares.mean_dim(0, false, None).maximum(&(squares.amax(0, false) / 25.0)),
        };
        self.centre.shallow_clone().copy_(&centre);
        self.spread.shallow_clone().copy_(&variance.sqrt().masked_fill(&variance.lt(1e-24), 1.0));
    }

    /// As `fit` would with a shared scale, on the one-hot vectors of equally common classes.
    pub fn fit_one_hot(&self, classes: usize) {
        let share = 1.0 / classes as f64;
        let _ = self.centre.shallow_clone().fill_(share);
        let _ = self.spread.shallow_clone().fill_((share * (1.0 - share)).sqrt().max(share));
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        (x - &self.centre) / &self.spread
    }
}
