"""The generator of StackGAN++ (Zhang et al. 2018), layer for layer as its authors released it.

Its `state_dict()` has the keys of their files.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

# Each activation, and how many inputs it takes for one output.
ACTIVATIONS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "identity": (nn.Identity, 1),
    "relu": (lambda: nn.ReLU(inplace=True), 1),
    "leaky": (lambda: nn.LeakyReLU(0.2, inplace=True), 1),
    "glu": (lambda: nn.GLU(1), 2),
}


def block(inputs: int, outputs: int, activation: str, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    activate, halves = ACTIVATIONS[activation]
    conv = nn.Conv2d(inputs, halves * outputs, kernel, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(halves * outputs), activate())


def doubling(inputs: int, outputs: int, activation: str) -> nn.Sequential:
    return nn.Sequential(nn.Upsample(scale_factor=2), *block(inputs, outputs, activation))


def with_tiled(condition: Tensor, features: Tensor) -> Tensor:
    return torch.cat([condition[:, :, None, None].expand(-1, -1, *features.shape[2:]), features], 1)


def stage_widths(config: dict[str, Any]) -> list[int]:
    """The features under each stage's image, from 64 pixels up."""
    widths = {64: config["widths"][-1], 128: config["later_width"], 256: config["later_width"] // 2}
    return [width for size, width in widths.items() if size <= config["size"]]


class Residual(nn.Module):
    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.block = nn.Sequential(*block(width, width, activation), *block(width, width, "identity"))

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.block(x))


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _root(inputs: int, widths: list[int], activation: str) -> nn.Sequential:
    """From the condition and the noise to features at 64 pixels."""
    activate, halves = ACTIVATIONS[activation]
    outputs = halves * 16 * widths[0]
    fc = nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), activate())
    doublings = {f"upsample{number}": doubling(*pair, activation) for number, pair in enumerate(pairwise(widths), 1)}
    return _named(fc=fc, unflatten=nn.Unflatten(1, (widths[0], 4, 4)), **doublings)


def _branch(config: dict[str, Any], inputs: int, outputs: int) -> nn.Sequential:
    activation = config["activation"]
    return _named(
        jointConv=block(config["condition"] + inputs, inputs, activation),
        residual=nn.Sequential(*(Residual(inputs, activation) for _ in range(config["residuals"]))),
        upsample=doubling(inputs, outputs, activation),
    )


class Generator(nn.Module):
    """With the sizes in the `config` of a pixelrs model, for embeddings of length `embedding`."""

    def __init__(self, config: dict[str, Any], embedding: int) -> None:
        super().__init__()
        self.noise: int = config["noise"]
        condition = config["condition"]
        activate, halves = ACTIVATIONS[config["condition_activation"]]
        self.ca_net = _named(fc=nn.Linear(embedding, halves * 2 * condition), activation=activate())
        widths = stage_widths(config)
        root = _root(condition + self.noise, config["widths"], config["activation"])
        self.stages = [root, *(_branch(config, *pair) for pair in pairwise(widths))]
        self.heads = [_named(img=nn.Sequential(nn.Conv2d(width, 3, 3, padding=1, bias=False))) for width in widths]
        for number, (stage, head) in enumerate(zip(self.stages, self.heads, strict=True), 1):
            self.add_module(f"h_net{number}", stage)
            self.add_module(f"img_net{number}", head)

    def forward(self, embeddings: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Every stage's images, and the mean and log-variance of the condition."""
        mean, log_variance = self.ca_net(embeddings).chunk(2, 1)
        condition = mean + torch.randn_like(mean) * torch.exp(log_variance / 2)
        noise = mean.new_empty(len(mean), self.noise).normal_()
        root, *branches = self.stages
        features = [root(torch.cat([condition, noise], 1))]
        for branch in branches:
            features.append(branch(with_tiled(condition, features[-1])))
        return [head(x).tanh() for head, x in zip(self.heads, features, strict=True)], mean, log_variance

    @torch.inference_mode()
    def sample(self, embeddings: Tensor) -> Tensor:
        """The last stage, as uint8 `[N, size, size, 3]`. For evaluation mode."""
        images: Tensor = self(embeddings)[0][-1]
        return images.add_(1).mul_(127.5).round_().byte().movedim(1, 3)
