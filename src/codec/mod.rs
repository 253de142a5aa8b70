//! Lossless compression: the sampler's loop, with a range coder that chooses each value.
//!
//! A stream must decode on every machine and in every later release. So the sampler's arithmetic, its order of pixels
//! and the symbols below are all part of the format, and `tests/streams` pins them.

mod coders;
pub mod stream;
mod symbols;
#[cfg(test)]
mod tests;

use tch::Tensor;

use crate::backend::memory::values;
use crate::error::{Result, ensure, invalid};
use crate::nn::params::Params;
use crate::pixelcnn::PixelCnn;
use crate::pixelcnn::conditioning::Conditions;
use crate::pixelcnn::config::{Condition, Config};
use crate::sample::Sampler;
use coders::{Decoder, Encoder};
use stream::{Header, ModelFacts};

pub struct Codec<'a> {
    network: &'a PixelCnn,
    facts: ModelFacts,
}

/// Of the weights alone, since a later release may spell the same configuration differently.
pub fn fingerprint(params: &Params) -> u16 {
    let mut digest = stream::CRC_32.digest();
    for tensor in params.under("").values() {
        digest.update(bytemuck::cast_slice(values::<f32>(&tensor.to_device(tch::Device::Cpu).contiguous())));
    }
    digest.finalize() as u16
}

/// libtorch computes these, and its rounding differs between machines.
fn refuse_inexact(config: &Config) -> Result<()> {
    let kind = match config.condition {
        Condition::Caption { .. } => "captions",
        _ if config.spatial => "a learned map (spatial=True)",
        _ => return Ok(()),
    };
    Err(invalid!("a model conditioned on {kind} cannot compress: another machine would compute other probabilities"))
}

fn bytes_of(images: &Tensor) -> &[u8] {
    if images.kind() == tch::Kind::Uint8 { values(images) } else { bytemuck::cast_slice(values::<i32>(images)) }
}

fn checksums(images: &Tensor) -> impl Iterator<Item = u32> {
    let bytes = bytes_of(images);
    bytes.chunks(bytes.len() / images.size()[0] as usize).map(|image| stream::CRC_32.checksum(image))
}

impl<'a> Codec<'a> {
    pub fn new(network: &'a PixelCnn, fingerprint: u16) -> Result<Self> {
        let config = &network.config;
        refuse_inexact(config)?;
        let classes = if let Condition::Classes { labels } = &config.condition { labels.len() } else { 0 };
        Ok(Self { network, facts: ModelFacts { fingerprint, colours: config.colours, classes } })
    }

    /// A stream for each of `images`, which have the size of `sampler`.
    pub fn compress(
        &self,
        sampler: &Sampler,
        images: &Tensor,
        conditions: &Conditions,
        progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Vec<Vec<u8>>> {
        let config = &self.network.config;
        let size = config.check_images(images)?;
        ensure!(size == sampler.size(), "the images do not have the sampler's size");
        let count = images.size()[0];
        let images = images.to_kind(config.value_kind()).contiguous();
        let mut encoder = Encoder::new(&images, config.levels as usize);
        drop(sampler.choose(self.network, count, conditions, &mut encoder, progress)?);
        let class = |image: i64| match conditions {
            Conditions::Values(indices) if self.facts.classes > 0 => indices.int64_value(&[image % indices.size()[0]]),
            _ => 0,
        };
        let streams = (0..).zip(encoder.finish()).zip(checksums(&images)).map(|((image, payload), checksum)| {
            stream::write(Header { size, class: class(image), checksum }, &payload, self.facts)
        });
        Ok(streams.collect())
    }

    /// Refuses a stream that is damaged or another model's, and takes no memory.
    pub fn header(&self, stream: &[u8]) -> Result<Header> {
        Ok(stream::read(stream, self.facts)?.0)
    }

    /// The images of `streams`, which have the size of `sampler`. A class is in its stream, and need not be given.
    pub fn decompress(
        &self,
        sampler: &Sampler,
        streams: &[&[u8]],
        conditions: &Conditions,
        progress: impl FnMut(f64) -> Result<()>,
    ) -> Result<Tensor> {
        let parts = streams.iter().map(|stream| stream::read(stream, self.facts));
        let (headers, payloads): (Vec<Header>, Vec<&[u8]>) = parts.collect::<Result<_>>()?;
        ensure!(headers.iter().all(|header| header.size == sampler.size()), "the streams differ in size");
        let count = headers.len() as i64;
        let classes = Tensor::from_slice(&Vec::from_iter(headers.iter().map(|header| header.class)));
        if let (Conditions::Values(given), 1..) = (conditions, self.facts.classes) {
            self.network.conditioner.check(conditions, count, sampler.size())?;
            ensure!(
                given.expand_as(&classes) == classes,
                "a stream was compressed under another class than the one given"
            );
        }
        let stored = Conditions::Values(classes);
        let conditions = if self.facts.classes > 0 { &stored } else { conditions };
        let mut decoder = Decoder::new(&payloads, self.network.config.levels as usize);
        let images = sampler.choose(self.network, count, conditions, &mut decoder, progress)?;
        ensure!(
            checksums(&images).eq(headers.iter().map(|header| header.checksum)),
            "the pixels fail their checksum: the model or the condition is not the one that compressed them"
        );
        Ok(images)
    }
}
