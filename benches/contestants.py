"""The pixelrs models under test. Their data is random, since it does not change the work."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
from numpy.typing import NDArray

import pixelrs
from baselines.gated import Gated
from baselines.pixelcnn import CLASSES, LEVELS, SIDE, PixelCnn
from baselines.single_stack import KERNEL, SingleStack
from baselines.stackgan_tuned import FEATURES
from pixelrs import _native
from timing import PRECISIONS

CAPTION = "this flower has large purple petals and a small yellow centre"
GREY = (SIDE, SIDE, 1)
_AS_THE_BASELINE = {"embedding": 0, "head_channels": 0, "dilations": [1]}


def run_options(batch: int, precision: str, cuda: int | None = None, budget: dict[str, int] | None = None) -> str:
    options = {
        "seed": 0,
        "cuda": cuda,
        "precision": precision,
        "batch_size": batch,
        "budget": budget or {"steps": 1000},
    }
    return json.dumps(options)


def random_images(count: int, shape: tuple[int, int, int] = GREY, levels: int = LEVELS) -> NDArray[Any]:
    return np.random.default_rng(0).integers(levels, size=(count, *shape), dtype=np.int32 if levels > 256 else np.uint8)


def random_embeddings(count: int, size: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((count, size), np.float32)


def random_captions(count: int) -> list[str]:
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(CAPTION.split(), rng.integers(8, 17))) for _ in range(count)]


def labels_for(count: int) -> NDArray[np.int64]:
    return np.arange(count, dtype=np.int64) % CLASSES


def pixelcnn_trainer(
    options: dict[str, Any], images: NDArray[Any], precision: str, cuda: int | None = None
) -> _native.Trainer:
    """Each step takes all the images, with labels."""
    condition, run = (
        json.dumps({"kind": "classes", "labels": list(range(CLASSES))}),
        run_options(len(images), precision, cuda),
    )
    return _native.Trainer.pixelcnn(
        run, json.dumps(options), images, condition, labels_for(len(images)), [], None, None
    )


def text_trainer(arch: str, captions: list[str], precision: str) -> _native.Trainer:
    count, options = len(captions), json.dumps({"arch": arch, "recipe": "fast"})
    pictures = random_images(count, (38, 38, 3))
    return _native.Trainer.text_encoder(run_options(count, precision), options, pictures, captions, [1] * count, None)


@functools.cache
def _random_features() -> _native.Checkpoint:
    state = timm.create_model(FEATURES).state_dict()
    return _native.Checkpoint("features", "{}", {name: each.numpy() for name, each in state.items() if each.ndim})


def gan_trainer(
    arch: str, recipe: str, size: int, batch: int, text: pixelrs.TextEncoder | int, cuda: int | None = None
) -> _native.Trainer:
    """`text` is an encoder, or the length of given embeddings. The fast generator is the one for 15 minutes."""
    encoder, width = (None, text) if isinstance(text, int) else (text, text.config["size"])
    source = {"kind": "encoder", "encoder": encoder.config} if encoder else {"kind": "embeddings", "size": width}
    side = size * 76 // 64
    return _native.Trainer.stackgan(
        run_options(batch, PRECISIONS[0] if cuda is None else "bf16", cuda, {"steps": 90_000 // batch}),
        json.dumps({"arch": arch, "recipe": recipe, "size": size, "augment": True}),
        random_images(batch, (side, side, 3)),
        json.dumps(source),
        random_embeddings(batch, width),
        [1] * batch,
        encoder._checkpoint if encoder else None,
        None,
        _random_features() if recipe == "fast" else None,
    )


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
        self,
        batch: int,
        precision: str,
        shape: tuple[int, int, int] = GREY,
        head: str = "softmax",
        cuda: int | None = None,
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
        return pixelcnn_trainer(options, random_images(batch, shape), precision, cuda)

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
