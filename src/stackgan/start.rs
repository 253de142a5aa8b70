//! The generator that training starts from: a new one, or as much of a trained one as fits.

use tch::{Kind, Tensor};

use super::augmentation::Augmentation;
use super::config::{Arch, Config, Text};
use super::generator::Generator;
use super::recipe::{Options, Scale};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::nn::params::{Source, Tensors};
use crate::train::{Recipe, Run};

pub struct Start<'a> {
    /// None keeps the generator's own.
    pub text: Option<Text>,
    /// The trained text encoder, if `text` names one.
    pub encoder: Option<&'a Checkpoint>,
    pub generator: Option<&'a Checkpoint>,
}

impl Start<'_> {
    pub fn build(&self, options: &Options, scale: Scale, run: &Run) -> Result<Model<Generator>> {
        let earlier =
            self.generator.map(|stored| Model::<Generator>::from_checkpoint(stored, run.device)).transpose()?;
        let mut config = config_for(options, scale, earlier.as_ref().map(|earlier| &earlier.config))?;
        config.text = self.text.clone().unwrap_or(config.text);
        let fresh = Model::<Generator>::new(config, Source::Seed(run.seed), run.device)?;
        if fresh.config.recipe == Recipe::Fast {
            fresh.network.augmentations().for_each(Augmentation::start_narrow);
        }
        let mut tensors = earlier.map(|earlier| self.inherited(&earlier, &fresh)).unwrap_or_default();
        tensors.extend(self.encoder.iter().flat_map(|encoder| encoder.tensors_under("text.")));
        fresh.copy_with(tensors)
    }

    /// Under another condition, the layers that read it keep what fits, and learn its meaning anew.
    fn inherited(&self, earlier: &Model<Generator>, fresh: &Model<Generator>) -> Tensors {
        let is_of_text = |name: &str| name.starts_with("text.") || name.starts_with("standard.");
        let mut stored = earlier.params.under("");
        let mut tensors = Tensors::new();
        for (name, new) in fresh.params.under("") {
            let Some(mut old) = stored.remove(&name).filter(|_| self.text.is_none() || !is_of_text(&name)) else {
                continue;
            };
            if name.starts_with("stages.0.joint.") {
                old = regridded(&old, earlier.config.grid(), fresh.config.grid());
            }
            // Where z and c are joined, z comes first. So a generator that gains or loses c keeps its weights for z.
            let merged = new.copy();
            let mut shared = merged.shallow_clone();
            for axis in 0..new.dim() {
                let length = old.size()[axis].min(new.size()[axis]);
                [shared, old] = [shared, old].map(|tensor| tensor.narrow(axis as i64, 0, length));
            }
            shared.copy_(&old);
            tensors.insert(name, merged);
        }
        tensors
    }
}

/// A new generator, or `earlier` at the size asked for: its stages stay, and larger ones are added or dropped.
pub fn config_for(options: &Options, scale: Scale, earlier: Option<&Config>) -> Result<Config> {
    let Some(config) = earlier else { return Ok(options.config(scale)) };
    let is_lone_sketch = config.size.doublings() == 0;
    ensure!(
        config.arch == Arch::V2 || is_lone_sketch || options.size == config.size,
        "a trained Stage-II cannot change its size: keep size={}, or start from the run's stage-1 folder",
        config.size
    );
    let mut resized = Config { size: options.size, ..config.clone() };
    // A lone first stage is the same in both architectures, so either can extend it.
    if is_lone_sketch && options.size.doublings() > 0 {
        let later = Options { recipe: config.recipe, ..*options }.config(scale);
        resized = Config { arch: later.arch, later_width: later.later_width, residuals: later.residuals, ..resized };
    }
    Ok(resized)
}

/// Stretches the grid of features that the last dimension of `tensor` holds.
fn regridded(tensor: &Tensor, from: [i64; 2], to: [i64; 2]) -> Tensor {
    let mut grid = tensor.unflatten(-1, [from[0], from[1], -1]);
    for axis in 0..2 {
        let nearest =
            (Tensor::arange(to[axis], (Kind::Int64, tensor.device())) * from[axis]).floor_divide_scalar(to[axis]);
        grid = grid.index_select(axis as i64 - 3, &nearest);
    }
    grid.flatten(-3, -1)
}
