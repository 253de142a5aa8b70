"""Tuned PyTorch with the layer sizes of any `gated` or `masked` pixelrs model, and of the auto-encoder around one.

Masks between colours are left out, which only saves these baselines work.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .gated import STEM
from .pixelcnn import gate

Config = dict[str, Any]


class Causal(nn.Conv2d):
    """A cropped kernel whose last row is the pixel's own. It is centred across, or else ends at the pixel."""

    def __init__(self, inputs: int, outputs: int, rows: int, columns: int, dilation: int = 1, centred: bool = True):
        across = (columns - 1) * dilation
        super().__init__(inputs, outputs, (rows, columns), dilation=dilation, padding=(0, across // 2 * centred))
        self.margins = (0 if centred else across, 0, (rows - 1) * dilation, 0)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.pad(x, self.margins))


class GatedTrunk(nn.Module):
    def __init__(self, config: Config, inputs: int) -> None:
        super().__init__()
        width, dilations = config["channels"], config["dilations"] * config["layers"]
        self.above, self.left = Causal(inputs, width, STEM, 2 * STEM + 1), Causal(inputs, width, 1, STEM, centred=False)
        self.blocks = [
            (
                Causal(width, 2 * width, 2, 3, dilation),
                Causal(width, 2 * width, 1, 2, dilation, centred=False),
                nn.Conv2d(2 * width, 2 * width, 1, bias=False),
                nn.Conv2d(width, width, 1),
            )
            for dilation in dilations[: config["layers"]]
        ]
        self.registered = nn.ModuleList(conv for block in self.blocks for conv in block)
        self.width, self.shifts = width, [2 * width] * (2 * config["layers"])

    def forward(self, x: Tensor, shifts: list[Tensor]) -> Tensor:
        vertical, horizontal = self.above(x), self.left(x)
        for block, upper, lower in zip(self.blocks, shifts[::2], shifts[1::2], strict=True):
            rows_of, row_of, link, out = block
            rows = rows_of(vertical)
            if block is not self.blocks[-1]:
                vertical = gate(rows + upper)
            horizontal = horizontal + out(gate(row_of(horizontal) + link(rows) + lower))
        return torch.relu(horizontal)


class MaskedTrunk(nn.Module):
    def __init__(self, config: Config, inputs: int) -> None:
        super().__init__()
        width = config["channels"]
        self.stem = Causal(inputs, 2 * width, STEM + 1, 2 * STEM + 1)
        self.blocks = [
            (nn.Conv2d(2 * width, width, 1), Causal(width, width, 2, 3), nn.Conv2d(width, 2 * width, 1))
            for _ in range(config["layers"])
        ]
        self.registered = nn.ModuleList(conv for block in self.blocks for conv in block)
        self.width, self.shifts = 2 * width, [2 * width] + [width] * config["layers"]

    def forward(self, x: Tensor, shifts: list[Tensor]) -> Tensor:
        x = self.stem(x) + shifts[0]
        for (down, middle, up), shift in zip(self.blocks, shifts[1:], strict=True):
            x = x + up((middle(down(x.relu()).relu_()) + shift).relu_())
        return torch.relu(x)


class Configured(nn.Module):
    """Its condition is a vector of length `condition`, which may be one-hot."""

    def __init__(self, config: Config, condition: int) -> None:
        super().__init__()
        self.colours, self.levels, self.mixtures = config["colours"], config["levels"], config["mixtures"]
        self.is_logistic, features = config["head"] == "logistic", config["embedding"] + (self.levels <= 256)
        self.table = nn.Embedding(self.colours * self.levels, features) if config["embedding"] else None
        self.trunk = (GatedTrunk if config["arch"] == "gated" else MaskedTrunk)(config, self.colours * features)
        self.shifts = nn.Linear(condition, sum(self.trunk.shifts), bias=False)
        rows = 1 + 2 * self.colours + self.colours * (self.colours - 1) // 2
        outputs, hidden = (
            rows * self.mixtures if self.is_logistic else self.colours * self.levels,
            config["head_channels"],
        )
        self.head = nn.Sequential(
            nn.Linear(self.trunk.width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs)
        )

    def forward(self, images: Tensor, conditions: Tensor) -> Tensor:
        """The nats of each of the int64 `[N, H, W, colours]` images."""
        scaled = images * (2 / (self.levels - 1)) - 1
        x = self.table(images + torch.arange(self.colours) * self.levels).flatten(3) if self.table else scaled
        shifts = list(self.shifts(conditions)[:, :, None, None].split(self.trunk.shifts, 1))
        outputs = self.head(self.trunk(x.movedim(3, 1), shifts).movedim(1, 3))
        if self.is_logistic:
            return self.logistic_nats(outputs.float().unflatten(3, (-1, self.mixtures)), scaled[..., None]).sum((1, 2))
        nats = functional.cross_entropy(outputs.view(-1, self.levels), images.flatten(), reduction="none")
        return nats.view(len(images), -1).sum(1)

    def logistic_nats(self, rows: Tensor, x: Tensor) -> Tensor:
        """As PixelCNN++ computes them, for one colour or three."""
        logits, means, log_scales, pulls = rows.tensor_split([1, 1 + self.colours, 1 + 2 * self.colours], 3)
        if self.colours == 3:
            pulls = pulls.tanh() * x[:, :, :, [0, 0, 1]]
            means = means + functional.pad(torch.stack([pulls[:, :, :, 0], pulls[:, :, :, 1:].sum(3)], 3), (0, 0, 1, 0))
        sharpness, centred, half = torch.exp(-log_scales.clamp(min=-7)), x - means, 1 / (self.levels - 1)
        upper, lower = sharpness * (centred + half), sharpness * (centred - half)
        inner = (upper.sigmoid() - lower.sigmoid()).clamp(min=1e-12).log()
        each = torch.where(x < half - 1, functional.logsigmoid(upper), inner)
        each = torch.where(x > 1 - half, functional.logsigmoid(-lower), each)
        return -(each.sum(3) + logits[:, :, :, 0].log_softmax(3)).logsumexp(3)


def downsampler(side: int, colours: int, outputs: int, is_pooled: bool) -> nn.Sequential:
    """Halves an image until it is at most 4x4, and maps that to a vector."""
    layers, width = nn.Sequential(), colours
    while not layers or side > 4:
        wider = 32 << min(len(layers) // 2, 2)
        layers.extend([nn.Conv2d(width, wider, 4, 2, 1 + side % 2), nn.ReLU(inplace=True)])
        width, side = wider, (side + 1) // 2
    pooling = [nn.AdaptiveAvgPool2d(1)] if is_pooled else []
    return nn.Sequential(*layers, *pooling, nn.Flatten(), nn.Linear(width * (1 if is_pooled else side**2), outputs))
