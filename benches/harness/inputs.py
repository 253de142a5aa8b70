"""Random inputs, since their values do not change the work."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..baselines.pixelcnn import CLASSES, LEVELS, SIDE

Shape = tuple[int, int, int]  # height, width, colours

CAPTION = "this flower has large purple petals and a small yellow centre"
GREY = (SIDE, SIDE, 1)


def random_images(count: int, shape: Shape = GREY, levels: int = LEVELS) -> NDArray[Any]:
    dtype = np.int32 if levels > 256 else np.uint8
    return np.random.default_rng(0).integers(levels, size=(count, *shape), dtype=dtype)


def random_embeddings(count: int, size: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((count, size), np.float32)


def random_captions(count: int) -> list[str]:
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(CAPTION.split(), rng.integers(8, 17))) for _ in range(count)]


def labels_for(count: int) -> NDArray[np.int64]:
    return np.arange(count, dtype=np.int64) % CLASSES
