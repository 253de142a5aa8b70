//! One safetensors file: f32 tensors, with the format version, kind, configuration and history as metadata.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use crate::backend::memory::values;
use crate::error::{Error, Result, ensure, invalid};
use crate::nn::params::Tensors;

pub const FORMAT_VERSION: u32 = 2;

pub struct Checkpoint {
    pub kind: String,
    pub config: Value,
    /// The metrics that a loaded file came with.
    pub history: Value,
    pub tensors: Tensors,
}

impl Checkpoint {
    pub fn new(kind: &str, config: &impl serde::Serialize, tensors: Tensors) -> Self {
        let config = serde_json::to_value(config).expect("configurations are plain data");
        Self { kind: kind.into(), config, history: Value::Array(Vec::new()), tensors }
    }

    /// The same tensors, with `prefix` before each name.
    pub fn tensors_under(&self, prefix: &str) -> Tensors {
        self.tensors.iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor.shallow_clone())).collect()
    }

    /// Replaces `path` atomically: a crash or a full disk leaves the old file whole.
    pub fn save(&self, path: &Path, history: &Value) -> Result<()> {
        let metadata = [
            ("pixelrs_format", FORMAT_VERSION.to_string()),
            ("kind", self.kind.clone()),
            ("config", self.config.to_string()),
            ("history", history.to_string()),
        ];
        let on_cpu: Vec<Tensor> =
            self.tensors.values().map(|tensor| tensor.to_device(Device::Cpu).contiguous()).collect();
        let views = on_cpu.iter().map(|tensor| {
            let shape = tensor.size().iter().map(|&size| size as usize).collect();
            TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values::<f32>(tensor)))
                .expect("the shape fits the data")
        });
        let metadata = HashMap::from(metadata.map(|(key, value)| (key.to_owned(), value)));
        let bytes = safetensors::serialize(self.tensors.keys().zip(views), Some(metadata))
            .map_err(|error| invalid!("cannot save {}: {error}", path.display()))?;
        write_atomically(path, &bytes).map_err(|source| Error::Io { path: path.into(), source })
    }

    pub fn load(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|source| Error::Io { path: path.into(), source })?;
        Self::parse(&bytes).map_err(|error| invalid!("cannot load {}: {error}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged = |error| invalid!("the file is truncated, damaged or not in safetensors format ({error})");
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let field = |key: &str| {
            let value = header.metadata().as_ref().and_then(|metadata| metadata.get(key));
            value.ok_or_else(|| invalid!("it is not a pixelrs checkpoint: its metadata has no '{key}'"))
        };
        let version = field("pixelrs_format")?;
        ensure!(
            version.parse().is_ok_and(|version: u32| (1..=FORMAT_VERSION).contains(&version)),
            "it has format version {version}, and this release reads up to version {FORMAT_VERSION}; upgrade pixelrs"
        );
        let mut tensors = Tensors::new();
        for (name, view) in SafeTensors::deserialize(bytes).map_err(damaged)?.iter() {
            ensure!(view.dtype() == Dtype::F32, "tensor '{name}' has type {}, not F32", view.dtype());
            let shape: Vec<i64> = view.shape().iter().map(|&size| size as i64).collect();
            let tensor = Tensor::from_data_size(view.data(), &shape, Kind::Float);
            ensure!(
                // Without an early exit, this vectorises.
                values::<f32>(&tensor).iter().fold(true, |all, value| all & value.is_finite()),
                "tensor '{name}' holds NaN or infinity"
            );
            tensors.insert(name.to_owned(), tensor);
        }
        let (config, history) = (serde_json::from_str(field("config")?)?, serde_json::from_str(field("history")?)?);
        Ok(Self { kind: field("kind")?.clone(), config, history, tensors })
    }
}

fn write_atomically(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    // Opened as any new file is, so that the umask decides who can read it.
    let mut file =
        tempfile::Builder::new().prefix(".partial-").make_in(folder, |path| std::fs::File::create_new(path))?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}
