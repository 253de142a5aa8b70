//! An ordered, strict store of named tensors. A network is built from a seed or straight from stored tensors, so a
//! file can never make it allocate more than the file holds.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tch::{Device, Kind, Tensor};

use crate::error::{Result, ensure, invalid};
use crate::random::{self, Purpose, Stream};

/// The most values that a new network may hold.
const MOST_VALUES: i64 = 2_000_000_000;

pub type Tensors = BTreeMap<String, Tensor>;

/// How the optimiser treats a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// A linear map. As a matrix, its last dimension gives the columns.
    Matrix,
    /// An embedding, whose rows are each updated rarely.
    Table,
    Other,
    /// Stored, but not trained.
    Statistic,
}

#[derive(Clone, Copy)]
pub enum Init {
    Constant(f64),
    Normal {
        mean: f64,
        deviation: f64,
    },
    /// Within plus and minus this bound.
    Uniform(f64),
    /// As a matrix whose columns are the last dimension.
    Orthogonal,
}

impl Init {
    /// PyTorch's default for linear maps.
    pub fn for_inputs(inputs: i64) -> Self {
        Self::Uniform((inputs as f64).powf(-0.5))
    }

    pub fn normal(deviation: f64) -> Self {
        Self::Normal { mean: 0.0, deviation }
    }
}

pub struct Param {
    pub name: String,
    pub role: Role,
    pub tensor: Tensor,
}

pub enum Source {
    Seed(u64),
    Stored(Tensors),
}

pub struct Params {
    pub entries: Vec<Param>,
    pub device: Device,
}

enum Supply {
    Stored(Tensors),
    Random(Box<Stream>),
    /// Only adds up the sizes.
    Counted(i64),
}

struct Builder {
    supply: RefCell<Supply>,
    params: RefCell<Params>,
}

/// A place in the tree of names, from which a layer takes its tensors.
pub struct Scope<'a> {
    builder: &'a Builder,
    prefix: String,
}

impl<'a> Scope<'a> {
    pub fn at(&self, name: impl std::fmt::Display) -> Scope<'a> {
        Scope { builder: self.builder, prefix: format!("{}{name}.", self.prefix) }
    }

    pub fn device(&self) -> Device {
        self.builder.params.borrow().device
    }

    pub fn get(&self, name: &str, shape: &[i64], init: Init, role: Role) -> Result<Tensor> {
        let builder = self.builder;
        let name = format!("{}{name}", self.prefix);
        let tensor = match &mut *builder.supply.borrow_mut() {
            Supply::Stored(stored) => take(stored, &name, shape)?,
            Supply::Random(rng) => match init {
                Init::Constant(value) => Tensor::full(shape, value, (Kind::Float, Device::Cpu)),
                Init::Normal { mean, deviation } => random::normal(rng, shape) * deviation + mean,
                Init::Uniform(bound) => (random::uniform(rng, shape) * 2.0 - 1.0) * bound,
                Init::Orthogonal => orthogonal(&random::normal(rng, shape)),
            },
            Supply::Counted(values) => {
                *values = values.saturating_add(shape.iter().fold(1, |count, &size| size.saturating_mul(count)));
                ensure!(*values <= MOST_VALUES, "the model would have over {MOST_VALUES} parameters; make it smaller");
                return Ok(Tensor::new());
            }
        };
        let mut params = builder.params.borrow_mut();
        let tensor = tensor.to_device(params.device);
        params.entries.push(Param { name, role, tensor: tensor.shallow_clone() });
        Ok(tensor)
    }
}

fn orthogonal(noise: &Tensor) -> Tensor {
    let matrix = noise.flatten(0, -2);
    let tall = |x: Tensor| if matrix.size()[0] < matrix.size()[1] { x.tr() } else { x };
    let (q, r) = Tensor::linalg_qr(&tall(matrix.shallow_clone()), "reduced");
    tall(q * r.diagonal(0, 0, 1).sign()).contiguous().view_as(noise)
}

fn take(stored: &mut Tensors, name: &str, shape: &[i64]) -> Result<Tensor> {
    let tensor = stored.remove(name).ok_or_else(|| invalid!("tensor '{name}' is missing"))?;
    ensure!(tensor.size() == shape, "tensor '{name}' has shape {:?}, but the model needs {shape:?}", tensor.size());
    Ok(tensor)
}

fn ensure_used_up(stored: &Tensors) -> Result<()> {
    stored.keys().next().map_or(Ok(()), |name| Err(invalid!("tensor '{name}' is not part of this model")))
}

/// Overwrites each of `live` with its namesake in `stored`, which must hold exactly those.
pub fn assign(live: Tensors, mut stored: Tensors) -> Result<()> {
    let _guard = tch::no_grad_guard();
    for (name, mut tensor) in live {
        tensor.copy_(&take(&mut stored, &name, &tensor.size())?);
    }
    ensure_used_up(&stored)
}

impl Params {
    pub fn build<N>(source: Source, device: Device, network: impl Fn(&Scope) -> Result<N>) -> Result<(N, Self)> {
        let build = |supply| {
            let builder =
                Builder { supply: RefCell::new(supply), params: RefCell::new(Self { entries: Vec::new(), device }) };
            let network = network(&Scope { builder: &builder, prefix: String::new() })?;
            if let Supply::Stored(left) = builder.supply.into_inner() {
                ensure_used_up(&left)?;
            }
            Ok((network, builder.params.into_inner()))
        };
        match source {
            Source::Stored(tensors) => build(Supply::Stored(tensors)),
            // Too large a network is refused before any of it is allocated.
            Source::Seed(seed) => build(Supply::Counted(0))
                .and_then(|_| build(Supply::Random(Box::new(random::stream(seed, Purpose::Weights, 0))))),
        }
    }

    /// The live tensors whose names start with `prefix`, named by the rest.
    pub fn under(&self, prefix: &str) -> Tensors {
        let named = |param: &Param| Some((param.name.strip_prefix(prefix)?.to_owned(), param.tensor.detach()));
        self.entries.iter().filter_map(named).collect()
    }
}
