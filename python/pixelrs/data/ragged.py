"""Images of mixed sizes: a one-dimensional array of objects, each an image `[H,W,C]`. Only inner calls make one."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from .record import Array


def is_ragged(images: Array) -> bool:
    return bool(images.dtype == object and images.ndim == 1)


def ragged(images: Sequence[Array]) -> Array:
    return np.fromiter(images, object, len(images))


def from_flat(values: Array, shapes: Sequence[tuple[int, ...]]) -> Array:
    """Views of images that lie one after another: `[N,H,W,C]` if they have one shape."""
    if len(set(shapes)) == 1:
        return values.reshape(-1, *shapes[0])
    bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return ragged([values[start:end].reshape(shape) for (start, end), shape in zip(bounds, shapes, strict=True)])


def batches(images: Array) -> list[Array]:
    """All the images in order, as arrays `[N,H,W,C]`."""
    return [image[None] for image in images] if is_ragged(images) else [images]


def highest(images: Array) -> int:
    return max(int(batch.max()) for batch in batches(images))
