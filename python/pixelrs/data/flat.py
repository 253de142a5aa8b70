"""Images that are stored as one row each."""

import math

import numpy as np

from .record import Array

_SAMPLED = 256  # images


def image_shape(length: int) -> tuple[int, int, int] | None:
    """The square grey or RGB image that has this many values."""
    for channels in (1, 3):
        side = math.isqrt(length // channels)
        if side > 1 and side * side * channels == length:
            return side, side, channels
    return None


def unflattened(rows: Array) -> Array:
    """`[N,D]` as `[N,S,S,C]`. Other arrays are returned as they are, and so is a square one, which is one image."""
    shape = image_shape(rows.shape[1]) if rows.ndim == 2 and 0 < len(rows) != rows.shape[1] else None
    return rows if shape is None else as_squares(rows, shape)


def as_squares(rows: Array, shape: tuple[int, int, int]) -> Array:
    """Colours lie in planes, as in CIFAR and ImageNet, unless interleaved ones give clearly smoother pictures."""
    interleaved = rows.reshape(-1, *shape)
    if shape[2] == 1:
        return interleaved
    planar = from_planes(rows, shape)
    return interleaved if _roughness(interleaved) < 0.8 * _roughness(planar) else planar


def from_planes(rows: Array, shape: tuple[int, int, int]) -> Array:
    return rows.reshape(-1, shape[2], *shape[:2]).transpose(0, 2, 3, 1)


def _roughness(images: Array) -> float:
    sample = images[:_SAMPLED].astype(np.float32)
    return float(np.abs(np.diff(sample, axis=1)).mean() + np.abs(np.diff(sample, axis=2)).mean())
