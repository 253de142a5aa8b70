"""PixelCNN as a module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import sides_of, whole
from .._conditions import MissingConditionError, as_texts, convert
from .._extension import native
from .module import NativeModule, torch_seed

Size = int | tuple[int, int]


class PixelCNN(NativeModule):
    """An autoregressive model of integer images `[N,H,W,C]`, of any height and width.

    >>> net = PixelCNN(colours=1, classes=10)
    >>> loss = -net.log_prob(images, labels).mean()

    A `condition` has a row for each image, or one for all: class indices `[N]`, or floats `[N,D]` or `[N,H,W,K]`.
    Under `DistributedDataParallel`, which watches only `forward`, call `net(images, condition, log_prob=True)`.

    Args:
        colours: Channels of the image.
        classes: The number of classes, if they are the condition.
        condition_size: The length of a float condition.
        map_channels: The channels of a float map as the condition, which has the image's size.
        size: The images' side or `(height, width)`, for `sample` and `to_model`. By default, the last one seen. A
            network that learns a map (`spatial=True`, or a "single-stack" with classes) needs it, and takes no other.

    The other options are those of `train_pixelcnn`. By default there are 8 layers, of 48 channels if "gated",
    and a softmax: for photographs, pass `residual=True`.
    """

    KIND = "pixelcnn"
    _has_size = True
    _follows_images = False

    def __init__(
        self,
        colours: int = 3,
        levels: int | None = None,
        *,
        classes: int | None = None,
        condition_size: int | None = None,
        map_channels: int | None = None,
        size: Size | None = None,
        arch: str | None = None,
        head: str | None = None,
        channels: int | None = None,
        layers: int | None = None,
        kernel: int | None = None,
        dilations: Sequence[int] | None = None,
        head_channels: int | None = None,
        embedding: int | None = None,
        mixtures: int | None = None,
        residual: bool | None = None,
        spatial: bool | None = None,
        dropout: float | None = None,
    ) -> None:
        super().__init__()
        network = {
            "arch": arch,
            "head": head,
            "levels": levels,
            "channels": channels,
            "layers": layers,
            "kernel": kernel,
            "dilations": None if dilations is None else np.ravel(dilations).tolist(),
            "head_channels": head_channels,
            "embedding": embedding,
            "mixtures": mixtures,
            "residual": residual,
            "spatial": spatial,
            "dropout": dropout,
        }
        shape = [*sides_of(1 if size is None else size), whole("colours", colours)]
        condition = _condition(classes, condition_size, map_channels)
        options = {"network": network, "shape": shape, "condition": condition, "seed": torch_seed()}
        self._adopt(native.Functional.new_pixelcnn(options))
        self._has_size = size is not None
        self._follows_images = size is None
        if size is None and self._learns_map:
            raise ValueError("this network learns a map of the image, so it needs size=")

    @property
    def _learns_map(self) -> bool:
        return any(name.startswith(("condition.map.", "condition.label_map.")) for name in self._tensors())

    def forward(self, images: Tensor, condition: object = None, *, log_prob: bool = False) -> Tensor:
        """`[N,H,W,C,levels]` logits of each value, given the earlier ones; with `log_prob`, what that gives."""
        if not isinstance(images, Tensor) or images.is_floating_point() or images.is_complex():
            raise TypeError(f"images must be an integer tensor, not {getattr(images, 'dtype', type(images).__name__)}")
        if images.ndim != 4 or len(images) == 0:
            raise ValueError(f"images must have shape [N,H,W,{self.config['colours']}], not {list(images.shape)}")
        if images.device != self._example.device:
            raise ValueError(f"the images are on {images.device}, but the network is on {self._example.device}")
        config = self._at_size((images.shape[1], images.shape[2]))
        seed = torch_seed() if self.training and config["dropout"] else None
        output = "log_prob" if log_prob else "logits"
        given = self._given(condition, images.shape[1:3])
        with self._state(config) as state:
            result = native.Functional.pixelcnn(state, images.long(), given, output=output, seed=seed)
        if self._follows_images:
            self.config = config
            self._has_size = True
        return result

    def log_prob(self, images: Tensor, condition: object = None) -> Tensor:
        """`[N]` nats. The loss is fused with the last layer, so this is quicker than going through logits."""
        result: Tensor = self(images, condition, log_prob=True)
        return result

    def sample(
        self,
        n: int,
        condition: object = None,
        *,
        size: Size | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """`[n,H,W,C]` int64 on the network's device, from the native sampler and the current weights."""
        config = self._at_size(size)
        given = self._given(condition, (config["height"], config["width"]))
        sampler = native.PixelCnn(self._checkpoint(config), None)
        request = {
            "count": n,
            "seed": torch_seed() if seed is None else seed,
            "temperature": temperature,
            "top_k": top_k,
        }
        images = sampler.sample(request, given=given.detach().cpu() if isinstance(given, Tensor) else given)
        return images.to(self._example.device, torch.int64)

    def to_model(self, *, size: Size | None = None) -> Any:
        """A `pixelrs.PixelCNN` with a copy of the current weights."""
        return self._to_model(self._at_size(size))

    def _at_size(self, size: Size | None) -> dict[str, Any]:
        if size is None and not self._has_size:
            raise ValueError("this network has seen no images yet, so it needs size=")
        own = self.config["height"], self.config["width"]
        height, width = own if size is None else sides_of(size)
        if (height, width) != own and self._learns_map:
            raise ValueError(f"this network has learned a map of size {own}, so it cannot take {(height, width)}")
        return self.config | {"height": height, "width": width}

    def _given(self, condition: Any, size: Sequence[int]) -> Tensor | list[str] | None:
        kind = self.config["condition"]["kind"]
        if condition is None and kind != "none":
            raise MissingConditionError(f"this network is conditional ({kind}): pass a condition")
        if condition is None:
            return None
        if kind == "none":
            raise ValueError("this network has no condition, so it takes none")
        if kind == "caption":
            return as_texts(condition)
        if kind == "map" and {"categories", "labels"} & self.config["condition"].keys():
            return torch.as_tensor(convert(condition, self.config["condition"], size))
        values = torch.as_tensor(condition, dtype=torch.float64 if "units" in self.config["condition"] else None)
        if kind != "classes":
            values = values if "units" in self.config["condition"] else values.float()
            return values[None] if values.ndim == (1 if kind == "vector" else 3) else values
        if values.is_floating_point():
            raise TypeError(f"the condition must be class indices, not {values.dtype}")
        return values.long()[None] if values.ndim == 0 else values.long()

    def extra_repr(self) -> str:
        names = ("arch", "head", "colours", "levels", "channels", "layers")
        return ", ".join([*(f"{name}={self.config[name]!r}" for name in names), super().extra_repr()]).rstrip(", ")


def _condition(classes: int | None, condition_size: int | None, map_channels: int | None) -> dict[str, Any]:
    if sum(each is not None for each in (classes, condition_size, map_channels)) > 1:
        raise ValueError("give one of classes, condition_size and map_channels")
    if classes is not None:
        return {"kind": "classes", "labels": list(range(whole("classes", classes, 1, 2**16)))}
    if condition_size is not None:
        return {"kind": "vector", "size": whole("condition_size", condition_size)}
    return (
        {"kind": "none"} if map_channels is None else {"kind": "map", "channels": whole("map_channels", map_channels)}
    )
