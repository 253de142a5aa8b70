"""Images that are already in memory."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from PIL import Image

from . import sixteen_bit
from .form import Form
from .pixels import fit, to_pixels, to_wide_pixels, upright
from .ragged import from_flat, is_ragged
from .record import Array, Data, Reading
from .spool import joined

_LEAST_SIDE = 8  # from here up, an axis beside one of at most 4 is a side and not a channel count


def as_images(array_like: object) -> Array:
    """Arrays, tensors, PIL images or lists of them as `[N,H,W,C]`: uint8, or int32 when a value exceeds 255.

    An array that already has this form is not copied.
    """
    return conform(array_like, Form())


def to_numpy(value: Any) -> Array:
    if hasattr(value, "detach"):  # a tensor, on any device
        value = value.detach().cpu()
        is_narrow_float = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16
        value = (value.float() if is_narrow_float else value).numpy()
    return value if isinstance(value, np.memmap) else np.asarray(value)


def refuse_lone_image(shape: tuple[int, ...]) -> None:
    """One RGB image would pass for `[N,H,W]`."""
    if len(shape) != 3 or shape[1] < _LEAST_SIDE:
        return
    grey = "If these are grey images, pass images[..., None]"
    if shape[0] == 3 and shape[2] >= _LEAST_SIDE:
        raise ValueError(
            f"shape {shape} looks like one channel-first RGB image, and [N,H,W,C] is needed: "
            f"use array.transpose(1, 2, 0)[None] or tensor.permute(1, 2, 0)[None]. {grey}"
        )
    if shape[2] == 3:
        raise ValueError(f"shape {shape} looks like one RGB image, and [N,H,W,C] is needed: use image[None]. {grey}")


def conform(images: object, form: Form, *, allows_many_channels: bool = False) -> Array:
    if isinstance(images, Image.Image):
        images = [images]
    if isinstance(images, list | tuple) or (isinstance(images, np.ndarray) and is_ragged(images)):
        return read_each(images, form).data.images
    array = _four_axes(to_numpy(images))
    _refuse_channel_first(array.shape, allows_many_channels)
    array = _narrowed(array)
    if form.size and form.size != array.shape[1:3]:
        array = _resized(array, form.size)
    form.check_size("", array.shape[1:], "", array.shape[1:])
    if form.channels and form.channels != array.shape[3]:
        array = _with_channels(array, form.channels)
    return array


def read_each(images: Iterable[Any], form: Form) -> Reading:
    """From PIL images and arrays `[H,W]` or `[H,W,C]`."""
    depth = None
    are_pictures = True
    was_resized = False

    def conformed() -> Iterator[Array]:
        nonlocal depth, are_pictures, was_resized
        for image in images:
            pixels = _conform_one(image, form)
            if pixels.dtype == np.uint16:
                depth = max(depth or 8, sixteen_bit.depth_of(int(pixels.max())))
            are_pictures &= isinstance(image, Image.Image)
            own_size = image.size[::-1] if isinstance(image, Image.Image) else np.shape(image)[:2]
            was_resized |= form.size not in (None, tuple(own_size))
            yield pixels

    stacked = stack(conformed(), form)
    return Reading(Data(stacked), depth and (form.depth or depth), are_pictures, was_resized)


def _conform_one(image: object, form: Form) -> Array:
    """`[H,W,C]`. Only a 16-bit picture gives uint16: `stack` scales those together."""
    if isinstance(image, Image.Image):
        if sixteen_bit.is_grey(image):
            return to_wide_pixels(sixteen_bit.grey_samples(upright(image)), form)
        return to_pixels(image, form)
    array = to_numpy(image)
    if array.ndim not in (2, 3):
        raise ValueError(
            f"each image must be a PIL image or an array [H,W] or [H,W,C], not {type(image).__name__} of shape "
            f"{array.shape}. Pass picture files by their folder or paths, and labels as a separate argument"
        )
    single: Array = conform(array[None], form)[0]
    return single


def stack(images: Iterable[Array], form: Form | None = None) -> Array:
    """Joins `[H,W,C]` images. Grey ones among RGB ones become RGB."""
    kinds: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
    form = form or Form(keeps_sizes=True)
    depth = 8

    def contents() -> Iterator[bytes]:
        nonlocal depth
        for image in images:
            if image.dtype == np.uint16:
                depth = max(depth, sixteen_bit.depth_of(int(image.max())))
            form.check_size(f"image {len(kinds)}", image.shape, "image 0", kinds[0][0] if kinds else image.shape)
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
    full_shapes = [(*shape[:2], max(channels)) for shape, _ in kinds]
    is_wide = np.dtype(np.int32) in dtypes or (form.keeps_16_bit and depth > 8)
    dtype = np.dtype(np.int32 if is_wide else np.uint8)
    if len(channels) > 1 or dtypes != {dtype}:
        ends = accumulate(math.prod(own) * kind.itemsize for own, kind in kinds)
        parts = zip(pairwise([0, *ends]), kinds, strict=True)
        each = (flat[start:end].view(kind).reshape(own) for (start, end), (own, kind) in parts)
        if not form.keeps_16_bit:
            each = (sixteen_bit.to_bytes(one, form.depth or depth) if one.dtype == np.uint16 else one for one in each)
        flat = joined(full.astype(dtype).tobytes() for full in map(np.broadcast_to, each, full_shapes))
    return from_flat(flat.view(dtype), full_shapes)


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
    return array if array.ndim == 4 else array[..., None]


def _refuse_channel_first(shape: tuple[int, ...], allows_many_channels: bool) -> None:
    _, first, middle, last = shape
    message = (
        f"images of shape {shape} look channel-first, and [N,H,W,C] is needed: "
        "use array.transpose(0, 2, 3, 1) or tensor.permute(0, 2, 3, 1)"
    )
    if last >= _LEAST_SIDE and (first in (1, 3) or (first in (2, 4) and first != middle)):
        raise ValueError(message)
    if first < middle == last > 4 and not allows_many_channels:  # as with a satellite's 13 bands
        raise ValueError(f"{message}. If they do have {last} channels, pass pixelrs.Data(images)")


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
