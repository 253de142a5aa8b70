"""The pixelrs trainers and models under test. Models are untrained, since the weights do not change the work."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
from numpy.typing import NDArray

import pixelrs
from pixelrs import _native

from ..baselines.gated import Gated
from ..baselines.pixelcnn import CLASSES, SIDE, PixelCnn
from ..baselines.single_stack import KERNEL, SingleStack
from ..baselines.stackgan_tuned import FEATURES
from .inputs import GREY, Shape, labels_for, random_embeddings, random_images
from .timing import PRECISIONS

_AS_THE_BASELINE = {"embedding": 0, "head_channels": 0, "dilations": [1]}
_IMAGES_IN_15_MINUTES = 90_000


def fastest_precision(cuda: int | None) -> str:
    return PRECISIONS[0] if cuda is None else "bf16"


def run_options(batch: int, precision: str, cuda: int | None = None, steps: int = 1000) -> dict[str, Any]:
    return {"seed": 0, "cuda": cuda, "precision": precision, "batch_size": batch, "budget": {"steps": steps}}


def labelled_trainer(
    network: dict[str, Any], images: NDArray[Any], labels: NDArray[Any], run: dict[str, Any]
) -> _native.Trainer:
    condition = {"kind": "classes", "labels": list(range(CLASSES))}
    return _native.Trainer(
        pixelrs.PixelCNN.KIND,
        run=run,
        options={"network": network, "condition": condition},
        data={"images": images, "conditions": labels},
    )


def pixelcnn_trainer(
    network: dict[str, Any], images: NDArray[Any], precision: str, cuda: int | None = None
) -> _native.Trainer:
    """Each step takes all the images, with labels."""
    return labelled_trainer(network, images, labels_for(len(images)), run_options(len(images), precision, cuda))


def autoencoder_trainer(network: dict[str, Any], images: NDArray[Any], *, latent: int, batch: int) -> _native.Trainer:
    return _native.Trainer(
        pixelrs.Autoencoder.KIND,
        run=run_options(batch, PRECISIONS[0]),
        options={"network": network, "decoder": "pixelcnn", "latent": latent},
        data={"images": images},
    )


def text_trainer(arch: str, captions: list[str], precision: str) -> _native.Trainer:
    count = len(captions)
    return _native.Trainer(
        pixelrs.TextEncoder.KIND,
        run=run_options(count, precision),
        options={"arch": arch, "recipe": "fast"},
        data={"images": random_images(count, (38, 38, 3)), "conditions": captions, "counts": np.ones(count, np.int64)},
    )


@functools.cache
def _random_features() -> _native.Checkpoint:
    state = timm.create_model(FEATURES).state_dict()
    return _native.Checkpoint("features", {}, {name: tensor for name, tensor in state.items() if tensor.ndim})


def gan_trainer(
    arch: str, recipe: str, *, size: int, batch: int, embedding: int, cuda: int | None = None
) -> _native.Trainer:
    """On given embeddings of length `embedding`. The fast generator is the one for 15 minutes."""
    text = {"kind": "embeddings", "size": embedding}
    side = size * 76 // 64  # with room to crop
    return _native.Trainer(
        pixelrs.StackGAN.KIND,
        run=run_options(batch, fastest_precision(cuda), cuda, steps=_IMAGES_IN_15_MINUTES // batch),
        options={"arch": arch, "recipe": recipe, "size": size, "augment": True, "text": text},
        data={
            "images": random_images(batch, (side, side, 3)),
            "conditions": random_embeddings(batch, embedding),
            "counts": np.ones(batch, np.int64),
        },
        features=_random_features() if recipe == "fast" else None,
    )


@dataclass(frozen=True)
class Network:
    """A class-conditional PixelCNN that both pixelrs and a baseline can build."""

    arch: str
    channels: int
    layers: int

    def __str__(self) -> str:
        return f"`{self.arch}` {self.channels}x{self.layers}"

    def baseline(self, *, tuned: bool, side: int = SIDE) -> PixelCnn:
        build = SingleStack if self.arch == "single-stack" else Gated
        return build(self.channels, self.layers, tuned=tuned, side=side)

    def _options(self, colours: int, head: str) -> dict[str, Any]:
        kernel = KERNEL if self.arch == "single-stack" else 3
        options: dict[str, Any] = {
            "arch": self.arch,
            "head": head,
            "channels": self.channels,
            "layers": self.layers,
            "kernel": kernel,
        }
        if colours == 1:
            options |= _AS_THE_BASELINE
        return options

    def trainer(
        self, batch: int, precision: str, shape: Shape = GREY, head: str = "softmax", cuda: int | None = None
    ) -> _native.Trainer:
        return pixelcnn_trainer(self._options(shape[2], head), random_images(batch, shape), precision, cuda)

    def model(self, shape: Shape = GREY, head: str = "softmax") -> pixelrs.PixelCNN:
        return pixelrs.PixelCNN(self.trainer(2, "fp32", shape, head).snapshot(), None)

    def module(self, side: int = SIDE) -> pixelrs.nn.PixelCNN:
        return pixelrs.nn.PixelCNN(colours=1, classes=CLASSES, size=side, **self._options(colours=1, head="softmax"))


SINGLE_STACK = Network("single-stack", 16, 8)
GATED = Network("gated", 64, 8)
BATCHES = {SINGLE_STACK: 128, GATED: 32}


def multiply_adds(model: pixelrs.PixelCNN) -> int:
    """Of one image's forward pass. A model stores no masked weights, so each kernel weight is used once a pixel."""
    tensors = model._checkpoint.tensors()
    layers = (tensor for name, tensor in tensors.items() if not name.startswith(("embedding", "condition.")))
    kernel_weights = sum(tensor.numel() for tensor in layers if tensor.ndim > 1)
    return kernel_weights * model.shape[0] * model.shape[1]
