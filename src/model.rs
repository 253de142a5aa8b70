//! A network together with its configuration and parameters: what is trained, saved and loaded.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tch::{Device, Tensor};

use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure, invalid};
use crate::nn::params::{Params, Scope, Source};

pub trait Network: Sized {
    /// Names the network in checkpoints.
    const KIND: &str;
    type Config: Clone + Serialize + DeserializeOwned;

    /// Checks `config`, which may come from a file, and takes the network's tensors from `scope`.
    fn new(config: &Self::Config, scope: &Scope) -> Result<Self>;
}

pub struct Model<N: Network> {
    pub config: N::Config,
    pub params: Params,
    pub network: N,
}

impl<N: Network> Model<N> {
    pub fn new(config: N::Config, source: Source, device: Device) -> Result<Self> {
        let (network, params) = Params::build(source, device, |scope| N::new(&config, scope))?;
        Ok(Self { config, params, network })
    }

    /// Shares the checkpoint's tensors where they are on `device` already.
    pub fn from_checkpoint(checkpoint: &Checkpoint, device: Device) -> Result<Self> {
        ensure!(checkpoint.kind == N::KIND, "it holds a {}, not a {}", checkpoint.kind, N::KIND);
        let config = N::Config::deserialize(&checkpoint.config)
            .map_err(|error| invalid!("its configuration is invalid: {error}"))?;
        Self::new(config, Source::Stored(checkpoint.tensors_under("")), device)
    }

    /// An independent copy of a checkpoint's model, under the configuration that `change` makes of its own.
    pub fn to_fine_tune(
        checkpoint: &Checkpoint,
        device: Device,
        change: impl FnOnce(&N::Config) -> Result<N::Config>,
    ) -> Result<Self> {
        let trained = Self::from_checkpoint(checkpoint, device)?;
        Self { config: change(&trained.config)?, ..trained }.copy_with([])
    }

    /// Shares this model's tensors.
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint::new(N::KIND, &self.config, self.params.under(""))
    }

    /// An independent copy, in which `replacements` stand in for their namesakes.
    pub fn copy_with(&self, replacements: impl IntoIterator<Item = (String, Tensor)>) -> Result<Self> {
        let mut tensors = self.params.under("");
        tensors.extend(replacements);
        tensors.values_mut().for_each(|tensor| *tensor = Tensor::copy(tensor));
        Self::new(self.config.clone(), Source::Stored(tensors), self.params.device)
    }
}
