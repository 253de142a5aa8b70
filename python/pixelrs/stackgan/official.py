"""Generators of the official PyTorch releases, StackGAN-Pytorch and StackGAN-v2, as native models."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._devices import Device, cuda_index
from .._extension import native
from ..data.problems import some
from ..data.record import Array
from .model import StackGAN
from .state_dicts import read_state_dict

_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_SKETCH = "STAGE1_G."  # Stage-I's prefix inside a Stage-II file


def load_official(
    path_or_state_dict: str | os.PathLike[str] | Mapping[str, torch.Tensor], *, device: Device = "auto"
) -> StackGAN:
    """Opens a generator of StackGAN-Pytorch (Stage-I or Stage-II) or of StackGAN-v2 (one to three branches).

    These files hold no text encoder, so the model samples from embeddings like those that it was trained on.

    >>> load_official("netG_210000.pth").sample(embeddings, seed=0).save("birds.png")
    """
    cuda = cuda_index(device)
    if isinstance(path_or_state_dict, str | os.PathLike):
        path_or_state_dict = read_state_dict(Path(path_or_state_dict).expanduser())
    elif not isinstance(path_or_state_dict, Mapping):
        raise TypeError(f"pass a generator's file or its state_dict(), not a {type(path_or_state_dict).__name__}")
    weights = _Conversion(path_or_state_dict)
    if weights.has("h_net"):
        config = _convert_v2(weights)
    elif weights.has("upsample") or weights.has(_SKETCH):
        config = _convert_v1(weights)
    else:
        keys = some(list(weights.left)) or "none"
        raise ValueError(f"this is no generator of StackGAN-Pytorch or StackGAN-v2: its keys are {keys}")
    if weights.left:
        raise ValueError(f"the state dictionary has keys that the generator does not: {some(list(weights.left))}")
    config |= {"recipe": "paper", "augment": True}
    return StackGAN(native.Checkpoint(StackGAN.KIND, config, weights.arrays), cuda)


class _Conversion:
    """Moves tensors from their official keys in `left` to their native names and layouts in `arrays`."""

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        named = ((str(key).removeprefix("module."), value) for key, value in state.items())
        self.left = {key: value for key, value in named if not key.endswith(".num_batches_tracked")}
        self.arrays: dict[str, Array] = {}

    def has(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self.left)

    def count(self, series: str) -> int:
        """Of the blocks `series.0`, `series.1`, ..."""
        return next(index for index in itertools.count() if not self.has(f"{series}.{index}."))

    def widths(self, layer: str) -> tuple[int, int]:
        """The outputs and inputs of a convolution or linear layer."""
        shape = self._find(f"{layer}.weight").shape
        if len(shape) < 2:
            raise ValueError(f"'{layer}.weight' has shape {list(shape)}, but should be a matrix or a kernel")
        return shape[0], shape[1]

    def _find(self, key: str) -> torch.Tensor:
        if key not in self.left:
            raise ValueError(f"the state dictionary has no {key!r}: is it a whole generator?")
        if not isinstance(self.left[key], torch.Tensor):
            raise ValueError(f"{key!r} is a {type(self.left[key]).__name__}, not a tensor")
        return self.left[key]

    def take(self, key: str, *shape: int) -> torch.Tensor:
        tensor = self._find(key).detach().to("cpu", torch.float32)
        if tensor.shape != shape:
            raise ValueError(f"{key!r} has shape {list(tensor.shape)}, but the other layers need {list(shape)}")
        if not tensor.isfinite().all():
            raise ValueError(f"{key!r} holds NaN or infinity")
        del self.left[key]
        return tensor

    def put(self, name: str, tensor: torch.Tensor) -> None:
        self.arrays[name] = np.array(tensor.numpy(), order="C")

    def conv(self, name: str, key: str, inputs: int, outputs: int, *, kernel: int = 3, has_norm: bool = True) -> None:
        weight = self.take(f"{key}.weight", outputs, inputs, kernel, kernel)
        self.put(f"{name}.weight", weight.permute(2, 3, 0, 1) if ".ups." in name else weight.permute(2, 3, 1, 0))
        if has_norm:
            self.norm(name, key, torch.arange(outputs))

    def norm(self, name: str, key: str, order: torch.Tensor) -> None:
        """The batch norm that comes next after layer `key`, with its features in `order`."""
        series, _, index = key.rpartition(".")
        for part in _NORM_PARTS:
            self.put(f"{name}.norm.{part}", self.take(f"{series}.{int(index) + 1}.{part}", len(order))[order])

    def augmentation(self, stage: int, key: str, embedding: int, outputs: int) -> None:
        self.put(f"stages.{stage}.augmentation.weight", self.take(f"{key}.weight", outputs, embedding).T)
        self.put(f"stages.{stage}.augmentation.bias", self.take(f"{key}.bias", outputs))
        self.put("standard.centre", torch.zeros(embedding))
        self.put("standard.spread", torch.ones(embedding))

    def root(self, prefix: str, inputs: int, z_start: int, widths: list[int], halves: int) -> None:
        """The linear layer and four doublings. Natively z comes before c, and the 4x4 features are channels-last."""
        order = torch.arange(halves * widths[0] * 16).view(halves, -1, 16).mT.flatten()
        weight = self.take(f"{prefix}fc.0.weight", len(order), inputs)
        self.put("stages.0.joint.weight", weight[order].roll(-z_start, 1).T[None, None])
        self.norm("stages.0.joint", f"{prefix}fc.0", order)
        self.ups(0, prefix, widths, halves)

    def ups(self, stage: int, prefix: str, widths: list[int], halves: int) -> None:
        for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            self.conv(f"stages.{stage}.ups.{index}", f"{prefix}upsample{index + 1}.1", inputs, halves * outputs)

    def joint(self, stage: int, key: str, width: int, tiled: int, features_start: int, halves: int) -> None:
        """Natively the features and the tiled vector have a kernel each."""
        weight = self.take(f"{key}.weight", halves * width, width + tiled, 3, 3)
        weight = weight.roll(-features_start, 1).permute(2, 3, 1, 0)
        self.put(f"stages.{stage}.joint.weight", weight[:, :, :width])
        self.put(f"stages.{stage}.joint.condition", weight[:, :, width:])
        self.norm(f"stages.{stage}.joint", key, torch.arange(halves * width))

    def residuals(self, stage: int, series: str, count: int, width: int, halves: int) -> None:
        for index in range(count):
            name, key = f"stages.{stage}.residuals.{index}", f"{series}.{index}.block"
            self.conv(f"{name}.0", f"{key}.0", width, halves * width)
            self.conv(f"{name}.1", f"{key}.3", width, width)

    def image(self, stage: int, key: str, width: int) -> None:
        self.conv(f"stages.{stage}.image", key, width, 3, has_norm=False)


def _halvings(width: int) -> list[int]:
    return [width >> times for times in range(5)]


def _convert_v1(weights: _Conversion) -> dict[str, Any]:
    first = _SKETCH if weights.has(_SKETCH) or weights.has("hr_joint") else ""
    (moments, embedding), (features, inputs) = weights.widths(f"{first}ca_net.fc"), weights.widths(f"{first}fc.0")
    condition, widths = moments // 2, _halvings(features // 16)
    weights.augmentation(0, f"{first}ca_net.fc", embedding, 2 * condition)
    weights.root(first, inputs, z_start=0, widths=widths, halves=1)
    weights.image(0, f"{first}img.0", widths[-1])
    later, residuals = max(4, 2 * widths[-1]), weights.count("residual") if first else 0
    if first:
        later = weights.widths("encoder.0")[0]
        weights.augmentation(1, "ca_net.fc", embedding, 2 * condition)
        weights.conv("stages.1.encoder.0", "encoder.0", 3, later, has_norm=False)
        weights.conv("stages.1.encoder.1", "encoder.2", later, 2 * later, kernel=4)
        weights.conv("stages.1.encoder.2", "encoder.5", 2 * later, 4 * later, kernel=4)
        weights.joint(1, "hr_joint.0", 4 * later, condition, features_start=0, halves=1)
        weights.residuals(1, "residual", residuals, 4 * later, halves=1)
        weights.ups(1, "", _halvings(4 * later), halves=1)
        weights.image(1, "img.0", later // 4)
    return {
        "arch": "v1",
        "size": 256 if first else 64,
        "text": {"kind": "embeddings", "size": embedding},
        "noise": inputs - condition,
        "condition": condition,
        "condition_activation": "relu",
        "activation": "relu",
        "widths": widths,
        "later_width": later,
        "residuals": residuals,
    }


def _convert_v2(weights: _Conversion) -> dict[str, Any]:
    """Every activation is a GLU, which halves its layer's outputs."""
    features, inputs = weights.widths("h_net1.fc.0")
    widths, condition = _halvings(features // 32), 0
    text: dict[str, Any] = {"kind": "none"}
    if weights.has("ca_net"):
        moments, embedding = weights.widths("ca_net.fc")
        text, condition = {"kind": "embeddings", "size": embedding}, moments // 4
        weights.augmentation(0, "ca_net.fc", embedding, 4 * condition)
    weights.root("h_net1.", inputs, z_start=condition, widths=widths, halves=2)
    weights.image(0, "img_net1.img.0", widths[-1])
    tiled, residuals = condition or inputs, weights.count("h_net2.residual")  # without captions, z is tiled
    branches = 3 if weights.has("h_net3") else 2 if weights.has("h_net2") else 1
    for stage in range(1, branches):
        prefix, width = f"h_net{stage + 1}", widths[-1] >> (stage - 1)
        weights.joint(stage, f"{prefix}.jointConv.0", width, tiled, features_start=tiled, halves=2)
        weights.residuals(stage, f"{prefix}.residual", residuals, width, halves=2)
        weights.conv(f"stages.{stage}.ups.0", f"{prefix}.upsample.1", width, 2 * (width // 2))
        weights.image(stage, f"img_net{stage + 1}.img.0", width // 2)
    return {
        "arch": "v2",
        "size": 32 << branches,
        "text": text,
        "noise": inputs - condition,
        "condition": tiled,
        "condition_activation": "glu",
        "activation": "glu",
        "widths": widths,
        "later_width": max(4, widths[-1] // 2),
        "residuals": residuals,
    }
