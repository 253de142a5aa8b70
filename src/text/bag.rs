//! The mean of a caption's word embeddings, and of a low-rank product of each two neighbours.
//!
//! Each word adds its own direction, so a rare word such as "spiky" is not drowned by the colours, and a prompt of two
//! words means what they mean in a sentence. The products tell "red on blue" from "blue on red".

use tch::{Kind, Tensor};

use super::vocabulary::SPECIAL_TOKENS;
use crate::error::Result;
use crate::nn;
use crate::nn::params::{Init, Role, Scope};

pub struct Bag {
    /// `[size, 2 * size]`: a word's factor as the first of a pair, and as the second.
    factors: Tensor,
}

impl Bag {
    pub fn new(size: i64, scope: &Scope) -> Result<Self> {
        Ok(Self { factors: scope.get("factors", &[size, 2 * size], Init::for_inputs(size), Role::Other)? })
    }

    /// Padding and unknown words add nothing.
    pub fn forward(&self, table: &Tensor, tokens: &Tensor, kind: Kind) -> Tensor {
        let (count, length) = tokens.size2().expect("rows of tokens");
        let is_known = tokens.ge(SPECIAL_TOKENS).to_kind(kind).unsqueeze(2);
        let words = nn::look_up(table, &tokens.view(-1)).view([count, length, -1]).to_kind(kind) * &is_known;
        let factors = words.matmul(&self.factors.to_kind(kind)).chunk(2, 2);
        let pairs = factors[0].slice(1, 0, -1, 1) * factors[1].slice(1, 1, None, 1);
        let total = |terms: &Tensor| terms.sum_dim_intlist(1, false, None);
        (total(&words) + total(&pairs)) / total(&is_known).clamp_min(1.0)
    }
}
