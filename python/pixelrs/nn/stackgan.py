"""StackGAN's parts as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._conditions import as_texts
from .._extension import native
from .module import NativeModule, torch_seed


class TextEncoder(NativeModule):
    """From `pixelrs.TextEncoder.to_torch()`."""

    KIND = "text-encoder"

    def forward(self, captions: str | Sequence[str]) -> Tensor:
        """Unit vectors `[N,D]`."""
        with self._state() as state:
            return native.Functional.text_encoder(state, as_texts(captions))

    def to_model(self) -> Any:
        """A `pixelrs.TextEncoder` with a copy of the current weights."""
        return self._to_model()


class Generator(NativeModule):
    """From `pixelrs.StackGAN.to_torch()`. It holds the model's own text encoder too, as `text`."""

    KIND = "stackgan"

    @property
    def noise_size(self) -> int:
        return int(self.config["noise"] + 2 * self.config["condition"])

    def forward(self, condition: object = None, noise: Tensor | None = None, *, stage: int = -1) -> Tensor:
        """`[N,H,W,3]` floats, in which -1 is black and 1 is white. `sample` clamps them to that range.

        Args:
            condition: Captions, embeddings `[N,D]` or class indices `[N]`; None for a model that has none.
            noise: Standard normal `[N, noise_size]`. By default it is drawn with torch's generator.
        """
        device = self._example.device
        values = self._values(condition)
        if noise is None:
            noise = torch.randn(1 if values is None else len(values), self.noise_size, device=device)
        if values is not None and len(values) == 1 and noise.ndim == 2:
            values = values.expand(len(noise), *values.shape[1:])
        with self._state() as state:
            return native.Functional.generator(state, values, noise.to(device, torch.float32), stage)

    def _values(self, condition: Any) -> Tensor | None:
        if condition is None:
            return None
        items = condition if isinstance(condition, list | tuple) else [condition]
        is_text = any(isinstance(item, str) for item in items)
        if not is_text:
            values = torch.as_tensor(condition, device=self._example.device)
            if values.numel() == 0:
                raise ValueError("the condition is empty")
            if values.is_floating_point():
                return values[None].float() if values.ndim == 1 else values.float()
            return values[None].long() if values.ndim == 0 else values.long()
        if self.config["text"]["kind"] != "encoder":
            raise ValueError("this generator holds no text encoder: pass embeddings or class indices, not text")
        with self._state(self.config["text"]["encoder"], prefix="text.") as state:
            return native.Functional.text_encoder(state, as_texts(condition))

    def to_model(self) -> Any:
        """A `pixelrs.StackGAN` with a copy of the current weights."""
        return self._to_model()


class ConditioningAugmentation(NativeModule):
    """Draws a condition from a normal distribution that an embedding sets.

    >>> condition, kl = ConditioningAugmentation(1024, 128)(embeddings)
    """

    KIND = "conditioning-augmentation"

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self._adopt(native.Functional.new_augmentation({"inputs": inputs, "outputs": outputs}, torch_seed()))

    def forward(self, embeddings: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The condition `[N,outputs]`, and its KL divergence from the standard normal: a mean over all its values."""
        shape = (len(embeddings), self.config["outputs"])
        if noise is None:
            noise = torch.randn(shape, device=embeddings.device)
        if noise.shape != shape:
            raise ValueError(f"noise must have the shape {shape}, not {tuple(noise.shape)}")
        with self._state() as state:
            return native.Functional.augmentation(state, embeddings.float(), noise.float())
