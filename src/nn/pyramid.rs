//! Small convolutional networks between an image of any size and a vector.

use tch::Tensor;

use super::conv::{Conv, Shape, Spec, convolve};
use super::dense::Linear;
use super::params::{Init, Scope};
use super::{Activation, Mode, native};
use crate::error::Result;
use crate::kernels::strided::Direction;

fn halved(size: [i64; 2], times: usize) -> [i64; 2] {
    size.map(|side| (side + (1 << times) - 1) >> times)
}

fn rectified(shape: Shape, inputs: i64, outputs: i64) -> Spec {
    let taps = if shape == Shape::Down { 16 } else { 9 };
    Spec {
        init: Some(Init::normal((2.0 / (taps * inputs) as f64).sqrt())),
        ..Spec::biased(shape, inputs, outputs, Activation::Relu)
    }
}

/// Halves the image until it is at most 4x4, and maps what is left to a vector.
pub struct Downsampler {
    convs: Vec<Conv>,
    linear: Linear,
    readout: Readout,
}

/// How the last feature map becomes a vector.
#[derive(Clone, Copy)]
pub enum Readout {
    /// Averaged over the image, so the vector says what is there and not where.
    Pooled,
    Flattened,
}

impl Downsampler {
    pub fn new(scope: &Scope, size: [i64; 2], colours: i64, outputs: i64, readout: Readout) -> Result<Self> {
        let mut convs = Vec::new();
        let mut width = colours;
        while convs.is_empty() || halved(size, convs.len()).iter().any(|&side| side > 4) {
            let wider = 32 << convs.len().min(2);
            convs.push(Conv::new(&scope.at("convs").at(convs.len()), rectified(Shape::Down, width, wider))?);
            width = wider;
        }
        let places = match readout {
            Readout::Pooled => 1,
            Readout::Flattened => halved(size, convs.len()).iter().product(),
        };
        Ok(Self { convs, linear: Linear::new(&scope.at("linear"), places * width, outputs)?, readout })
    }

    pub fn forward(&self, images: &Tensor) -> Tensor {
        let features = self.convs.iter().fold(images.shallow_clone(), |x, conv| {
            let [bottom, right] = [1, 2].map(|axis| x.size()[axis] % 2);
            let even = if bottom + right > 0 { x.constant_pad_nd([0, 0, 0, right, 0, bottom]) } else { x };
            conv.forward(&even, Mode::evaluation(images.kind()))
        });
        let vectors = match self.readout {
            Readout::Pooled => features.mean_dim(&[1, 2][..], false, None),
            Readout::Flattened => features.flatten(1, -1),
        };
        // As a 1x1 convolution, whose native result does not depend on the batch.
        let Linear { weight, bias } = &self.linear;
        let [x, weight, bias] =
            [vectors.unsqueeze(1), weight.unsqueeze(0), bias.view([1, 1, -1])].map(|part| part.unsqueeze(1));
        convolve(native(&x), &x, &weight, Direction::Direct, &bias, Activation::Identity).flatten(1, -1)
    }
}

/// Maps a vector to a small image, and doubles that up to the full size.
pub struct Upsampler {
    linear: Linear,
    convs: Vec<Conv>,
    size: [i64; 2],
}

impl Upsampler {
    /// `width` is the number of features before the last doubling.
    pub fn new(scope: &Scope, inputs: i64, size: [i64; 2], width: i64, outputs: i64) -> Result<Self> {
        let times = (1..).find(|&times| halved(size, times).iter().all(|&side| side <= 8)).unwrap_or(1);
        let linear = Linear::new(&scope.at("linear"), inputs, halved(size, times).iter().product::<i64>() * width)?;
        let convs = (0..times).map(|k| {
            let spec = if k + 1 < times {
                rectified(Shape::Up, width, width)
            } else {
                Spec::biased(Shape::Up, width, outputs, Activation::Identity)
            };
            Conv::new(&scope.at("convs").at(k), spec)
        });
        Ok(Self { linear, convs: convs.collect::<Result<_>>()?, size })
    }

    pub fn forward(&self, vectors: &Tensor) -> Tensor {
        let [height, width] = halved(self.size, self.convs.len());
        let seed = self.linear.forward(vectors).relu().view([vectors.size()[0], height, width, -1]);
        let image = self.convs.iter().fold(seed, |x, conv| conv.forward(&x, Mode::evaluation(vectors.kind())));
        image.narrow(1, 0, self.size[0]).narrow(2, 0, self.size[1])
    }
}
