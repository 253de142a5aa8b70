"""Tuned PyTorch with the layer sizes of any `gated` or `masked` pixelrs model, and of the auto-encoder around one.

Masks between colours are left out, which only saves these baselines work.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .causal import VerticalConv
from .gated import STEM, GatedTrunk

Config = dict[str, Any]


class MaskedBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(2 * channels, channels, 1)
        self.middle = VerticalConv(channels, channels, (2, 3))
        self.up = nn.Conv2d(channels, 2 * channels, 1)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        narrow = self.down(x.relu()).relu_()
        narrow = (self.middle(narrow) + bias).relu_()
        return torch.add(x, self.up(narrow))


class MaskedTrunk(nn.Module):
    """A condition enters as `[N, bias_size]` biases of the stem and the blocks."""

    def __init__(self, inputs: int, channels: int, layers: int) -> None:
        super().__init__()
        self.width = 2 * channels
        self.stem = VerticalConv(inputs, self.width, (STEM + 1, 2 * STEM + 1))
        self.blocks = nn.ModuleList(MaskedBlock(channels) for _ in range(layers))
        self.bias_sizes = [self.width] + [channels] * layers
        self.bias_size = sum(self.bias_sizes)

    def forward(self, x: Tensor, biases: Tensor) -> Tensor:
        stem_bias, *block_biases = torch.split(biases[:, :, None, None], self.bias_sizes, 1)
        x = self.stem(x) + stem_bias
        for block, bias in zip(self.blocks, block_biases, strict=True):
            x = block(x, bias)
        return torch.relu(x)


def _trunk(config: Config, inputs: int) -> GatedTrunk | MaskedTrunk:
    layers = config["layers"]
    if config["arch"] == "masked":
        return MaskedTrunk(inputs, config["channels"], layers)
    dilations = (config["dilations"] * layers)[:layers]
    return GatedTrunk(inputs, config["channels"], dilations, tuned=True)


class Configured(nn.Module):
    """Its condition is a vector of length `condition`, which may be one-hot."""

    def __init__(self, config: Config, condition: int) -> None:
        super().__init__()
        self.colours = config["colours"]
        self.levels = config["levels"]
        self.mixtures = config["mixtures"]
        self.is_logistic = config["head"] == "logistic"
        features = config["embedding"]
        if self.levels <= 256:
            features += 1  # the scaled value
        self.table = nn.Embedding(self.colours * self.levels, features) if config["embedding"] else None
        self.trunk = _trunk(config, self.colours * features)
        self.biases = nn.Linear(condition, self.trunk.bias_size, bias=False)
        per_component = 1 + 2 * self.colours + self.colours * (self.colours - 1) // 2
        outputs = per_component * self.mixtures if self.is_logistic else self.colours * self.levels
        hidden = config["head_channels"]
        self.head = nn.Sequential(
            nn.Linear(self.trunk.width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs)
        )

    def forward(self, images: Tensor, conditions: Tensor) -> Tensor:
        """The nats of each of the int64 `[N, H, W, colours]` images."""
        scaled = images * (2 / (self.levels - 1)) - 1
        x = self.table(images + torch.arange(self.colours) * self.levels).flatten(3) if self.table else scaled
        top = self.trunk(x.movedim(3, 1), self.biases(conditions))
        outputs = self.head(top.movedim(1, 3))
        if self.is_logistic:
            return self.logistic_nats(outputs.float().unflatten(3, (-1, self.mixtures)), scaled[..., None]).sum((1, 2))
        nats = functional.cross_entropy(outputs.view(-1, self.levels), images.flatten(), reduction="none")
        return nats.view(len(images), -1).sum(1)

    def logistic_nats(self, rows: Tensor, x: Tensor) -> Tensor:
        """As PixelCNN++ computes them, for one colour or three."""
        logits, means, log_scales, coefficients = rows.tensor_split([1, 1 + self.colours, 1 + 2 * self.colours], 3)
        if self.colours == 3:
            terms = coefficients.tanh() * x[:, :, :, [0, 0, 1]]
            green_and_blue = torch.stack([terms[:, :, :, 0], terms[:, :, :, 1:].sum(3)], 3)
            means = means + functional.pad(green_and_blue, (0, 0, 1, 0))
        inverse_scales = torch.exp(-log_scales.clamp(min=-7))
        centred = x - means
        half = 1 / (self.levels - 1)
        upper = inverse_scales * (centred + half)
        lower = inverse_scales * (centred - half)
        inner = (upper.sigmoid() - lower.sigmoid()).clamp(min=1e-12).log()
        each = torch.where(x < half - 1, functional.logsigmoid(upper), inner)
        each = torch.where(x > 1 - half, functional.logsigmoid(-lower), each)
        return -(each.sum(3) + logits[:, :, :, 0].log_softmax(3)).logsumexp(3)


def downsampler(side: int, colours: int, outputs: int, *, is_pooled: bool) -> nn.Sequential:
    """Halves an image until it is at most 4x4, and maps that to a vector."""
    layers = nn.Sequential()
    width = colours
    while not layers or side > 4:
        wider = 32 << min(len(layers) // 2, 2)
        layers.extend([nn.Conv2d(width, wider, 4, 2, 1 + side % 2), nn.ReLU(inplace=True)])
        width = wider
        side = (side + 1) // 2
    if is_pooled:
        layers.append(nn.AdaptiveAvgPool2d(1))
        side = 1
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * side**2, outputs))
