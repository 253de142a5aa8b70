"""The PixelCNNs under test, each as a pixelrs model and as its PyTorch baseline. Their data is random."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import pixelrs
from baselines.gated import Gated
from baselines.pixelcnn import CLASSES, LEVELS, SIDE, PixelCnn
from baselines.single_stack import KERNEL, SingleStack
from pixelrs import _native

GREY = (SIDE, SIDE, 1)
_AS_THE_BASELINE = {"embedding": 0, "head_channels": 0, "dilations": [1]}


def run_options(batch: int, precision: str) -> str:
    options = {"seed": 0, "cuda": None, "precision": precision, "batch_size": batch, "budget": {"steps": 1000}}
    return json.dumps(options)


def random_images(count: int, shape: tuple[int, int, int] = GREY) -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(LEVELS, size=(count, *shape), dtype=np.uint8)


def labels_for(count: int) -> NDArray[np.int64]:
    return np.arange(count, dtype=np.int64) % CLASSES


@dataclass(frozen=True)
class Network:
    arch: str
    channels: int
    layers: int

    def __str__(self) -> str:
        return f"`{self.arch}` {self.channels}x{self.layers}"

    def baseline(self, tuned: bool) -> PixelCnn:
        build: Callable[[bool, int, int], PixelCnn] = SingleStack if self.arch == "single-stack" else Gated
        return build(tuned, self.channels, self.layers)

    def trainer(
        self, batch: int, precision: str, shape: tuple[int, int, int] = GREY, head: str = "softmax"
    ) -> _native.Trainer:
        kernel = KERNEL if self.arch == "single-stack" else 3
        options: dict[str, object] = {
            "arch": self.arch,
            "head": head,
            "channels": self.channels,
            "layers": self.layers,
            "kernel": kernel,
        }
        if shape[2] == 1:
            options |= _AS_THE_BASELINE
        condition = {"kind": "classes", "labels": list(range(CLASSES))}
        return _native.Trainer.pixelcnn(
            run_options(batch, precision),
            json.dumps(options),
            random_images(batch, shape),
            json.dumps(condition),
            labels_for(batch),
            [],
            None,
            None,
        )

    def model(self, shape: tuple[int, int, int] = GREY, head: str = "softmax") -> pixelrs.PixelCNN:
        """Untrained, since the weights do not change the work."""
        return pixelrs.PixelCNN(self.trainer(2, "fp32", shape, head).snapshot(), None)


SINGLE_STACK = Network("single-stack", 16, 8)
GATED = Network("gated", 64, 8)


def multiply_adds(model: pixelrs.PixelCNN) -> int:
    """Of one image's forward pass. A model stores no masked weights, so each kernel weight is used once a pixel."""
    arrays = {name: np.asarray(array) for name, array in model._checkpoint.arrays().items()}
    kernels = (array for name, array in arrays.items() if not name.startswith(("embedding", "condition.")))
    return sum(kernel.size for kernel in kernels if kernel.ndim > 1) * model.shape[0] * model.shape[1]
