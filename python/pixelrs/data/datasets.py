"""Torch `Dataset`s, and anything else that yields images or (image, target) pairs."""

from collections.abc import Iterator, Mapping, Sized
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from .._stderr import STDERR
from .annotations import as_captions, as_labels
from .arrays import read_each, to_numpy
from .form import Form
from .record import Array, Data, Reading

_FIELDS = {
    "image": ("image", "img", "jpg", "png", "webp"),
    "label": ("label", "labels", "cls", "class", "fine_label"),
    "caption": ("text", "caption", "captions", "txt", "prompt", "description"),
}
_SENTENCE_WORDS = 3


def read_dataset(dataset: Any, form: Form, progress: bool) -> Reading:
    labels, captions = [], []
    has_floats = False
    place = ""

    def images() -> Iterator[object]:
        nonlocal has_floats, place
        for index, item in enumerate(_items(dataset, progress)):
            place = f"dataset item {index}: "
            image, label, caption = _fields(item)
            labels.append(label)
            captions.append(caption)
            if not isinstance(image, Image.Image):
                array = to_numpy(image)
                has_floats |= array.dtype.kind == "f"
                image = _from_torchvision(array)
            yield image
            place = ""

    try:
        reading = read_each(images(), form)
    except ValueError as error:
        if not place:
            raise
        raise ValueError(f"{place}{error}") from None
    stacked = reading.data.images
    has_labels, has_captions = (any(value is not None for value in values) for values in (labels, captions))
    # A bare string can be a class name or a caption. Short ones serve as both.
    names = (
        all(isinstance(text, str) for text in captions) and median(len(t.split()) for t in captions) < _SENTENCE_WORDS
    )
    data = Data(
        stacked,
        as_labels(labels if has_labels else captions, len(stacked)) if has_labels or names else None,
        as_captions(captions, len(stacked)) if has_captions else None,
    )
    return reading._replace(data=data, are_pictures=reading.are_pictures or has_floats)


def _items(dataset: Any, progress: bool) -> Iterator[Any]:
    count = len(dataset) if isinstance(dataset, Sized) else None
    if hasattr(dataset, "__iter__"):
        items = iter(dataset)
    elif count is not None:
        items = (dataset[index] for index in range(count))
    else:
        raise TypeError(f"{type(dataset).__name__} needs a __len__ or an __iter__ to be read as a dataset")
    yield from tqdm(items, "Reading images", count, leave=False, disable=not progress, delay=1, file=STDERR)


def _fields(item: Any) -> tuple[Any, Any, Any]:
    """The image, label and caption; `None` where absent."""
    if isinstance(item, Mapping):
        image, label, caption = (next((item[key] for key in keys if key in item), None) for keys in _FIELDS.values())
        if image is None:
            raise ValueError(f"it needs an 'image' key, and has {list(item)}")
        return image, label, caption
    if not isinstance(item, tuple | list):
        return item, None, None
    texts = [target for target in item[1:] if _is_text(target)]
    others = [target for target in item[1:] if not _is_text(target)]
    if not item or len(texts) > 1 or len(others) > 1:
        raise ValueError("it must be an image with at most one label and one caption or list of captions")
    return item[0], others[0] if others else None, texts[0] if texts else None


def _is_text(target: object) -> bool:
    return isinstance(target, str) or (isinstance(target, list | tuple) and all(isinstance(t, str) for t in target))


def _from_torchvision(array: Array) -> Array:
    """Undoes `ToTensor` and `PILToTensor`."""
    floats = array.dtype.kind == "f"
    if array.ndim == 3:
        first, last = array.shape[0] in (1, 3), array.shape[2] in (1, 3)  # which axes could be channels
        if floats and not first and not last:
            raise ValueError(f"a float image must be grey or RGB, not of shape {array.shape}: convert it to RGB first")
        if first and (floats or not last):
            array = array.transpose(1, 2, 0)
    if not floats:
        return array
    if not (array.min() > -1e-3 and array.max() < 1 + 1e-3):  # interpolation overshoots by a rounding error
        raise ValueError(
            f"float images must lie in [0, 1], not [{array.min():g}, {array.max():g}]: "
            "remove Normalize from the transform, or return integers"
        )
    return np.asarray(np.rint(array * 255), dtype=np.uint8)
