"""Per-pixel scores as pictures."""

from typing import Any

import numpy as np

from .data import Data, as_images
from .data.arrays import to_numpy
from .data.record import Array
from .images import Images

_HOTTEST_QUANTILE = 0.999  # so that one extreme pixel does not darken the rest
_PICTURE_SHARE = 0.45  # of the brightness, where there is no heat


def heat_map(values: Any, images: Any = None, *, limits: tuple[float, float] | None = None) -> Images:
    """Colours high values bright, over the pictures in grey if they are given.

    >>> heat_map(-model.log_prob(images, per_pixel=True), images).save("surprise.png")

    Args:
        values: `[N,H,W]` or `[N,H,W,C]`; or one image's, which has 1 or 3 channels if it has that axis. A pixel's
            channels are added up.
        limits: The values that are coldest and hottest. By default, all the maps share the range of their values.
    """
    from matplotlib import colormaps  # slow to import

    heat = _by_pixel(values)
    coldest, hottest = np.quantile(heat, [0, _HOTTEST_QUANTILE]) if limits is None else limits
    if hottest <= coldest:
        hottest = max(heat.max(), coldest + 1e-9)
    shares = ((heat - coldest) / (hottest - coldest)).clip(0, 1).astype(np.float32)
    colours = colormaps["inferno"](shares, bytes=True)[..., :3]
    if images is None:
        return Images(np.ascontiguousarray(colours))
    ground = _grey(images, heat.shape) * _PICTURE_SHARE * (1 - shares)
    return Images(np.minimum(colours + ground[..., None], 255).astype(np.uint8))


def _by_pixel(values: Any) -> Array:
    try:
        array = to_numpy(values)
    except ValueError:
        raise ValueError("the values differ in size: make each picture's heat map alone") from None
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or array.size == 0:
        raise ValueError(f"values must be numbers [N,H,W] or [N,H,W,C], not {array.dtype} of shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError("the values hold NaN or infinity")
    if array.ndim == 3 and array.shape[2] in (1, 3):
        array = array[None]
    heat: Array = (
        array.sum(axis=3, dtype=float) if array.ndim == 4 else array.astype(float).reshape(-1, *array.shape[-2:])
    )
    return heat


def _grey(images: Any, shape: tuple[int, ...]) -> Array:
    """From 0 to 255, whatever the levels."""
    images = images.images if isinstance(images, Data) else images
    is_lone = getattr(images, "shape", ())[:2] == shape[1:] and getattr(images, "shape", ())[:3] != shape
    array = as_images(images[None] if is_lone else images)
    if array.shape[:3] != shape:
        raise ValueError(f"the values are for images of shape {shape}, and the images have {array.shape[:3]}")
    grey: Array = array.mean(axis=3, dtype=np.float32) * (255 / max(int(array.max()), 1))
    return grey
