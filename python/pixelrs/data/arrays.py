"""Images that are already in memory."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from PIL import Image

from .form import Form, check_sides, mixed_sizes
from .pixels import fit, to_pixels
from .record import Array
from .spool import joined

_CHANNEL_FIRST_WIDTH = 8  # from here up, the last axis of [N,1|3,H,W] is a width and not a channel count


def as_images(array_like: object) -> Array:
    """Arrays, tensors, PIL images or lists of them as `[N,H,W,C]`: uint8, or int32 when a value exceeds 255.

    An array that already has this form is not copied.
    """
    return conform(array_like, Form())


def to_numpy(value: Any) -> Array:
    if hasattr(value, "detach"):  # a tensor, on any device
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()  # NumPy has no bfloat16
    return value if isinstance(value, np.memmap) else np.asarray(value)


def conform(images: object, form: Form) -> Array:
    if isinstance(images, Image.Image):
        images = [images]
    if isinstance(images, list | tuple):
        return stack(conform_one(image, form) for image in images)
    array = _narrowed(_four_axes(to_numpy(images)))
    if form.size and form.size != array.shape[1:3]:
        array = _resized(array, form.size)
    check_sides(*array.shape[1:3])
    if form.channels and form.channels != array.shape[3]:
        array = _with_channels(array, form.channels)
    return array


def conform_one(image: object, form: Form) -> Array:
    """`[H,W,C]`."""
    if isinstance(image, Image.Image):
        return to_pixels(image, form)
    array = to_numpy(image)
    if array.ndim not in (2, 3):
        raise ValueError(
            f"each image must be a PIL image or an array [H,W] or [H,W,C], not {type(image).__name__} of shape "
            f"{array.shape}. Pass picture files by their folder, and labels as a separate argument"
        )
    single: Array = conform(array[None], form)[0]
    return single


def stack(images: Iterable[Array]) -> Array:
    """Joins `[H,W,C]` images. Grey ones among RGB ones become RGB."""
    kinds: list[tuple[tuple[int, ...], np.dtype[Any]]] = []

    def contents() -> Iterator[bytes]:
        for image in images:
            check_sides(*image.shape[:2])
            if kinds and image.shape[:2] != kinds[0][0][:2]:
                raise mixed_sizes("image 0", kinds[0][0], f"image {len(kinds)}", image.shape)
            kind = image.shape, image.dtype
            kinds.append(kinds[-1] if kinds and kinds[-1] == kind else kind)
            yield image.tobytes()

    flat = joined(contents())
    if not kinds:
        raise ValueError("there are no images: pass at least one")
    shapes, dtypes = map(set, zip(*set(kinds), strict=True))
    channels = {shape[2] for shape in shapes}
    if len(channels) > 1 and channels != {1, 3}:
        raise ValueError(f"the images have {sorted(channels)} channels: give them all the same number")
    shape, dtype = max(shapes), np.result_type(*dtypes)
    if len(shapes) > 1 or len(dtypes) > 1:
        ends = accumulate(math.prod(own) * kind.itemsize for own, kind in kinds)
        parts = zip(pairwise([0, *ends]), kinds, strict=True)
        each = (flat[start:end].view(kind).reshape(own) for (start, end), (own, kind) in parts)
        flat = joined(np.broadcast_to(image, shape).astype(dtype).tobytes() for image in each)
    return flat.view(dtype).reshape(-1, *shape)


def _four_axes(array: Array) -> Array:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"images must be an integer array, a tensor or PIL images, not values of type {array.dtype}")
    if array.size == 0:
        raise ValueError(f"there are no images, or no pixels, in an array of shape {array.shape}")
    if array.ndim not in (3, 4):
        raise ValueError(
            f"images must have shape [N,H,W] or [N,H,W,C], not {array.shape}: "
            "use image[None] for one image, and reshape flattened ones"
        )
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] >= _CHANNEL_FIRST_WIDTH:
        raise ValueError(
            f"images of shape {array.shape} look channel-first, and [N,H,W,C] is needed: "
            "use array.transpose(0, 2, 3, 1) or tensor.permute(0, 2, 3, 1)"
        )
    return array if array.ndim == 4 else array[..., None]


def _narrowed(array: Array) -> Array:
    if array.dtype.kind == "f":
        raise ValueError(
            f"images must be integers, not floats (these run from {array.min():g} to {array.max():g}): "
            "round them and convert to uint8, after multiplying by 255 if they lie in [0, 1]"
        )
    high = 255
    if array.dtype not in (np.uint8, np.bool_):
        low, high = int(array.min()), int(array.max())
        if low < 0:
            raise ValueError(f"images hold negative values (down to {low}): shift them to start at 0")
        if high > np.iinfo(np.int32).max:
            raise ValueError(f"images hold values up to {high}, more than int32 holds: renumber them from 0")
    return array.astype(np.uint8 if high <= 255 else np.int32, order="C", copy=False)


def _resized(array: Array, size: tuple[int, int]) -> Array:
    if array.dtype != np.uint8:
        raise ValueError("cannot resize images with values above 255, which may be tokens: leave size unset")
    highest = array.max()  # bicubic overshoot must not add levels

    def resize(image: Array) -> Array:
        planes = [image] if image.shape[2] == 3 else np.moveaxis(image, 2, 0)
        resized = np.dstack([np.asarray(fit(Image.fromarray(plane), size)) for plane in planes])
        return resized.clip(max=highest)

    return stack(map(resize, array))


def _with_channels(array: Array, channels: int) -> Array:
    if array.shape[3] == 1:
        return stack(image.repeat(channels, axis=2) for image in array)
    if array.shape[3] != 3 or array.dtype != np.uint8:
        raise ValueError(
            f"only 8-bit grey and RGB arrays convert to channels={channels}, and this one is {array.dtype} with "
            f"{array.shape[3]} channels: leave channels unset, or select them yourself"
        )
    return stack(to_pixels(Image.fromarray(image), Form(channels=1)) for image in array)
