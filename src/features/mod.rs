//! A frozen image classifier, read at four depths. Its weights have timm's names, which also say what network it is.

mod layers;

use tch::{Device, Kind, Tensor};

use crate::error::{Result, ensure, invalid};
use crate::kernels::inverted_residual::Weights;
use crate::nn::Activation::{self, Identity, Relu};
use crate::nn::params::Tensors;
use layers::{Conv, InvertedResidual, Layer};

/// The sides of an image must be multiples of this.
pub const STRIDE: i64 = 32;

/// ImageNet's colour statistics, for values in [0, 1].
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// For each stage of MobileNetV2 and EfficientNet-Lite: its stride, and the level that it belongs to.
const MOBILE_STAGES: [(i64, usize); 7] = [(1, 0), (2, 0), (2, 1), (2, 2), (1, 2), (2, 3), (1, 3)];

pub struct FeatureNetwork {
    /// Those that lead to a 4th, an 8th, a 16th and a 32nd of the image's size.
    levels: [Vec<Layer>; 4],
    /// `MEAN`, for values in [-1, 1].
    mean: Tensor,
}

impl FeatureNetwork {
    /// From a ResNet, a MobileNetV2 or an EfficientNet-Lite. A classifier's last layers are ignored.
    pub fn new(tensors: Tensors, device: Device) -> Result<Self> {
        let mut state = StateDict { tensors, device, channels: 3 };
        let levels = if state.has("conv_stem") { state.mobile()? } else { state.resnet()? };
        let is_of_head =
            |name: &str| ["fc.", "classifier.", "conv_head.", "bn2."].iter().any(|head| name.starts_with(head));
        if let Some(name) =
            state.tensors.keys().find(|name| !is_of_head(name) && !name.ends_with("num_batches_tracked"))
        {
            return Err(unknown(&format!("it has a tensor '{name}'")));
        }
        Ok(Self { levels, mean: (Tensor::from_slice(&MEAN) * 2.0 - 1.0).to_device(device) })
    }

    /// The first `count` levels' features of `[N, H, W, 3]` images in [-1, 1]. They are differentiable in the images.
    pub fn forward(&self, images: &Tensor, count: usize) -> Vec<Tensor> {
        // By rows: an inner loop of three values is slow on the CPU.
        let row = self.mean.repeat(images.size()[2]).to_kind(images.kind());
        let mut x = (images.flatten(2, 3) - row).view_as(images);
        let mut features = Vec::new();
        for level in &self.levels[..count] {
            x = level.iter().fold(x, |x, layer| layer.forward(&x));
            features.push(x.shallow_clone());
        }
        features
    }
}

fn unknown(cause: &str) -> crate::Error {
    invalid!(
        "features must be a ResNet, MobileNetV2 or EfficientNet-Lite with timm's names, such as \
         \"efficientnet_lite0.ra_in1k\" or \"resnet18.a1_in1k\", but {cause}"
    )
}

/// The tensors that no layer has taken yet.
struct StateDict {
    tensors: Tensors,
    device: Device,
    /// Of the last layer built.
    channels: i64,
}

impl StateDict {
    fn has(&self, layer: &str) -> bool {
        self.tensors.contains_key(&format!("{layer}.weight"))
    }

    fn take(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.tensors.remove(name).ok_or_else(|| unknown(&format!("it has no tensor '{name}'")))?;
        Ok(tensor.to_kind(Kind::Float).to_device(self.device))
    }

    /// A `[k, k, inputs, outputs]` weight and its bias, with the batch norm after it folded in.
    fn folded(&mut self, conv: &str, norm: &str, inputs: i64, kernels: &[i64]) -> Result<[Tensor; 2]> {
        let weight = self.take(&format!("{conv}.weight"))?;
        let [scale, bias, mean, variance] =
            ["weight", "bias", "running_mean", "running_var"].map(|name| self.take(&format!("{norm}.{name}")));
        let parts = [scale?, bias?, mean?, variance?];
        let fits = |&[outputs, given, rows, columns]: &[i64; 4]| {
            let is_even = outputs > 0 && outputs % 2 == 0;
            let has_norm = parts.iter().all(|part| part.size() == [outputs]);
            given == inputs && rows == columns && kernels.contains(&rows) && is_even && has_norm
        };
        if !weight.size().try_into().is_ok_and(|size| fits(&size)) {
            return Err(unknown(&format!("'{conv}.weight' has shape {:?}", weight.size())));
        }
        let [scale, bias, mean, variance] = parts;
        let scale = scale * (variance + 1e-5).rsqrt();
        let folded = [(weight.permute([2, 3, 1, 0]) * &scale).contiguous(), bias - mean * scale];
        let is_finite = folded.iter().all(|part| part.isfinite().all().int64_value(&[]) == 1);
        ensure!(is_finite, "the features' layer '{conv}' holds NaN or infinity");
        self.channels = folded[1].size()[0];
        Ok(folded)
    }

    /// The first convolution, which also divides the centred image by `DEVIATION`.
    fn stem(&mut self, conv: &str, activation: Activation) -> Result<Layer> {
        let [weight, bias] = self.folded(conv, "bn1", 3, &[3, 7])?;
        let deviation = Tensor::from_slice(&DEVIATION).to_device(self.device).view([3, 1]) * 2.0;
        Ok(Layer::Conv(Conv::new(weight / deviation, bias, 2, activation)))
    }

    fn mobile(&mut self) -> Result<[Vec<Layer>; 4]> {
        // The first block applies the stem's ReLU6.
        let mut levels = [vec![self.stem("conv_stem", Identity)?], vec![], vec![], vec![]];
        for (stage, (stride, level)) in MOBILE_STAGES.into_iter().enumerate() {
            for index in 0.. {
                let block = format!("blocks.{stage}.{index}");
                if index > 0 && (stage == 0 || !self.has(&format!("{block}.conv_dw"))) {
                    break;
                }
                let weights = self.inverted_residual(&block, stage > 0, if index == 0 { stride } else { 1 })?;
                levels[level].push(Layer::InvertedResidual(InvertedResidual::new(weights)));
            }
        }
        Ok(levels)
    }

    fn inverted_residual(&mut self, block: &str, expands: bool, stride: i64) -> Result<Weights> {
        let mut norms = (1..).map(|number| format!("{block}.bn{number}"));
        let mut next = |state: &mut Self, conv: &str, inputs: i64, kernels: &[i64]| {
            state.folded(&format!("{block}.{conv}"), &norms.next().unwrap_or_default(), inputs, kernels)
        };
        let matrix = |[weight, bias]: [Tensor; 2]| [weight.flatten(0, 2), bias];
        let expand = if expands { Some(matrix(next(self, "conv_pw", self.channels, &[1])?)) } else { None };
        let hidden = self.channels;
        let [weight, bias] = next(self, "conv_dw", 1, &[3, 5])?;
        if self.channels != hidden {
            return Err(unknown(&format!("'{block}.conv_dw' changes the number of channels")));
        }
        let project = matrix(next(self, if expands { "conv_pwl" } else { "conv_pw" }, hidden, &[1])?);
        Ok(Weights { expand, depthwise: [weight.squeeze_dim(2), bias], project, stride })
    }

    fn resnet(&mut self) -> Result<[Vec<Layer>; 4]> {
        let mut levels = [vec![self.stem("conv1", Relu)?, Layer::MaxPool], vec![], vec![], vec![]];
        for (level, layers) in levels.iter_mut().enumerate() {
            for index in 0.. {
                let block = format!("layer{}.{index}", level + 1);
                if index > 0 && !self.has(&format!("{block}.conv1")) {
                    break;
                }
                layers.push(self.residual(&block, if level > 0 && index == 0 { 2 } else { 1 })?);
            }
        }
        Ok(levels)
    }

    /// A basic block, or a bottleneck, whose 3x3 in the middle has the stride.
    fn residual(&mut self, block: &str, stride: i64) -> Result<Layer> {
        let inputs = self.channels;
        let count = if self.has(&format!("{block}.conv3")) { 3 } else { 2 };
        let mut branch = Vec::new();
        for number in 1..=count {
            let [conv, norm] = ["conv", "bn"].map(|kind| format!("{block}.{kind}{number}"));
            let [weight, bias] = self.folded(&conv, &norm, self.channels, &[1, 3])?;
            let own_stride = if number == count - 1 { stride } else { 1 };
            branch.push(Conv::new(weight, bias, own_stride, if number == count { Identity } else { Relu }));
        }
        let outputs = self.channels;
        let mut shortcut = None;
        if stride > 1 || inputs != outputs {
            let [conv, norm] = [0, 1].map(|number| format!("{block}.downsample.{number}"));
            let [weight, bias] = self.folded(&conv, &norm, inputs, &[1])?;
            shortcut = Some(Conv::new(weight, bias, stride, Identity));
        }
        if self.channels != outputs {
            return Err(unknown(&format!("the shortcut of '{block}' does not fit it")));
        }
        Ok(Layer::Residual { branch, shortcut })
    }
}
