//! The generator that training starts from: a new one, or as much of a trained one as fits.

use tch::{Kind, Tensor};

use super::augmentation::Augmentation;
use super::config::{Arch, Config};
use super::generator::Generator;
use super::recipe::{Options, Scale};
use crate::error::{Result, ensure};
use crate::model::Model;
use crate::nn::params::{Source, Tensors};
use crate::train::{Job, Recipe, refuse_changes};

pub fn generator(options: &Options, scale: Scale, job: &Job) -> Result<Model<Generator>> {
    let Job { run, start, encoder, .. } = job;
    let earlier = start.as_ref().map(|stored| Model::<Generator>::from_checkpoint(stored, run.device)).transpose()?;
    let mut config = config_for(options, scale, earlier.as_ref().map(|earlier| &earlier.config))?;
    config.text = options.text.clone().unwrap_or(config.text);
    let fresh = Model::<Generator>::new(config, Source::Seed(run.seed), run.device)?;
    if fresh.config.recipe == Recipe::Fast {
        fresh.network.augmentations().for_each(Augmentation::start_narrow);
    }
    let mut tensors = earlier.map(|earlier| inherited(options, &earlier, &fresh)).unwrap_or_default();
    tensors.extend(encoder.iter().flat_map(|encoder| encoder.tensors_under("text.")));
    fresh.copy_with(tensors)
}

/// Under another condition, the layers that read it keep what fits, and learn its meaning anew.
fn inherited(options: &Options, earlier: &Model<Generator>, fresh: &Model<Generator>) -> Tensors {
    let is_of_text = |name: &str| name.starts_with("text.") || name.starts_with("standard.");
    let mut stored = earlier.params.under("");
    let mut tensors = Tensors::new();
    for (name, new) in fresh.params.under("") {
        let Some(mut old) = stored.remove(&name).filter(|_| options.text.is_none() || !is_of_text(&name)) else {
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

/// A new generator, or `earlier` at the size asked for: its stages stay, and larger ones are added or dropped.
pub fn config_for(options: &Options, scale: Scale, earlier: Option<&Config>) -> Result<Config> {
    let config = earlier.map_or_else(|| Ok(options.config(scale)), |earlier| resized(options, scale, earlier))?;
    config.check_size()?;
    options.check_weights(config.recipe)?;
    Ok(config)
}

fn resized(options: &Options, scale: Scale, earlier: &Config) -> Result<Config> {
    let size = options.size.unwrap_or(earlier.size);
    let is_lone_sketch = earlier.size.doublings() == 0;
    ensure!(
        earlier.arch == Arch::V2 || is_lone_sketch || size == earlier.size,
        "a trained Stage-II cannot change its size: keep size={}, or start from the run's stage-1 folder",
        earlier.size
    );
    let mut config = Config { size, ..earlier.clone() };
    // A lone first stage is the same in both architectures, so either can extend it.
    if is_lone_sketch && size.doublings() > 0 {
        let later = Options { recipe: Some(earlier.recipe), ..options.clone() }.config(scale);
        config = Config { arch: later.arch, later_width: later.later_width, residuals: later.residuals, ..config };
    } else if is_lone_sketch {
        config.arch = options.arch.unwrap_or(earlier.arch);
    }
    refuse_changes(options, &options.with_network(&config))?;
    Ok(config)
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
