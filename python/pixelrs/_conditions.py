"""A PixelCNN's conditions, from what users pass to what Rust takes."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .data import Data, as_labels
from .data.arrays import to_numpy
from .data.problems import some
from .data.record import Array

Given = Array | list[str] | None
_NAMES = {"classes": "a class label", "vector": "a vector", "map": "a map", "caption": "a caption"}
_MOST_CATEGORIES = 2**16
_EXACT_IN_FLOAT32 = 2**24


class MissingConditionError(ValueError):
    """A conditional model was given none."""


def as_numbers(values: object, what: str) -> Array:
    array = _as_array(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold numbers, not values of type {array.dtype}")
    if array.size == 0:
        raise ValueError(f"{what} is empty")
    return array


def as_texts(captions: object) -> list[str]:
    """One caption, or a list of them."""
    texts: list[Any] = list(captions) if isinstance(captions, list | tuple | np.ndarray) else [captions]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"a caption must be a string, and several a list of strings, not {captions!r:.80}")
    if not texts or not all(text.strip() for text in texts):
        raise ValueError("a caption is empty: describe the image in words")
    return texts


def describe(condition: object, count: int) -> tuple[dict[str, Any], object]:
    """The kind of a training condition for `count` images, as a configuration stores it, and its values."""
    if pair := _map_and_class(condition):
        (kind, maps), (classes, labels) = (describe(part, count) for part in pair)
        if kind["kind"] != "map":
            raise ValueError("only a map can come with a class: append a one-hot class to a vector yourself")
        return kind | {"labels": classes["labels"]}, (maps, labels)
    array = _as_array(condition)
    if array.ndim < 2 or (array.shape[1:] == (1,) and array.dtype.kind != "f"):
        if array.dtype.kind == "f":
            raise ValueError(
                "labels must be integers or names, not floats: use astype(int) for classes, "
                "or condition[:, None] for a measurement"
            )
        labels = as_labels(condition, count)
        classes = np.unique(labels).tolist()
        if labels.dtype.kind == "U" and len(classes) > max(20, count / 2):
            warnings.warn(
                f"{count} images have {len(classes)} different labels, and each becomes a class. "
                "If they are captions, train on Data(images, captions=...) instead",
                stacklevel=4,
            )
        return {"kind": "classes", "labels": classes}, labels
    if array.ndim > 4 or len(array) != count:
        raise ValueError(
            f"a condition for {count} images must be labels [{count}], vectors [{count},D] or maps [{count},H,W,K], "
            f"not of shape {array.shape}"
        )
    array = as_numbers(array, "the condition")
    if array.ndim == 2:
        return {"kind": "vector", "size": array.shape[1]} | _units(array), array
    array = array if array.ndim == 4 else array[..., None]
    return {"kind": "map", "channels": array.shape[3]} | (_categories(array) or _units(array)), array


def _map_and_class(condition: object) -> tuple[object, object] | None:
    """The two may come in either order."""
    if not isinstance(condition, tuple) or len(condition) != 2:
        return None
    labels, maps = sorted(condition, key=lambda part: _as_array(part).ndim)
    return (maps, labels) if _as_array(labels).ndim <= 1 < _as_array(maps).ndim else None


def _categories(maps: Array) -> dict[str, Any]:
    """A grid of integers may hold categories or amounts, so each is embedded, and also counts as a number."""
    if maps.dtype.kind not in "iu" or maps.shape[3] != 1:
        return {}
    lowest, highest = int(maps.min()), int(maps.max())
    fits = 1 < highest - lowest < _MOST_CATEGORIES and max(-lowest, highest) < _EXACT_IN_FLOAT32
    return {"categories": [lowest, highest]} if fits else {}


def _units(values: Array) -> dict[str, Any]:
    """Each feature's origin and unit, if float32 could not hold some feature's differences."""
    rows = values.reshape(-1, values.shape[-1])
    lowest, highest = rows.min(axis=0).astype(float), rows.max(axis=0).astype(float)
    if not np.isfinite([lowest, highest]).all():
        return {}  # Rust refuses them
    span = np.where(highest > lowest, highest - lowest, np.maximum(np.abs(lowest), 1))
    if np.all((span > 1e-3 * np.abs(lowest)) & (span > 1e-9) & (span < 1e30)):
        return {}
    return {"units": {"origin": lowest.tolist(), "unit": span.tolist()}}


def that_came_with(data: Data, kind: dict[str, Any]) -> object:
    """The data's own labels or first captions, if the model is conditioned on those."""
    if kind["kind"] == "caption" and data.captions:
        return [texts[0] for texts in data.captions]
    if kind["kind"] != "classes":
        return None
    # A lone class tells the model nothing, so it scores pictures of any label, such as damaged ones.
    return kind["labels"] if len(kind["labels"]) == 1 else data.labels


def convert(condition: object, kind: dict[str, Any], size: Sequence[int]) -> Given:
    """One condition or several, for images of `size`, with a leading axis either way. Rust checks the shapes."""
    if isinstance(condition, bool) and kind["kind"] != "none" and not _is_binary(kind):
        raise TypeError(f"this model's condition is {_NAMES[kind['kind']]}, not {condition}")
    if kind["kind"] == "none":
        if condition is not None and condition is not False:
            raise ValueError("this model was trained without a condition, so it takes none")
        return None
    if condition is None:
        raise MissingConditionError(
            f"this model is conditional: pass {_NAMES[kind['kind']]} as condition, or one for each image"
        )
    if kind["kind"] == "caption":
        return as_texts(condition)
    if kind["kind"] == "classes":
        return class_indices(condition, kind["labels"])
    if kind["kind"] == "vector":
        return np.atleast_2d(_in_precision(as_numbers(condition, "the condition"), kind))
    if "labels" not in kind:
        return _as_maps(condition, kind, size)
    pair = _map_and_class(condition)
    if pair is None:
        raise ValueError("this model takes a map with a class: pass condition=(map, label)")
    maps = _as_maps(pair[0], kind, size)
    indices = class_indices(pair[1], kind["labels"])
    if 1 not in (len(maps), len(indices)) and len(maps) != len(indices):
        raise ValueError(f"there are {len(maps)} maps and {len(indices)} labels")
    shape = (max(len(maps), len(indices)), *maps.shape[1:-1], maps.shape[-1] + 1)
    joined = np.empty(shape, np.result_type(maps, np.float32))
    joined[..., :-1] = maps
    joined[..., -1] = indices[:, None, None]
    return joined


def cropped_maps(condition: Any, kind: dict[str, Any], images: Array, windows: Sequence[tuple[slice, slice]]) -> Array:
    """The part of each image's map in its window."""
    sizes = {image.shape[:2] for image in images}
    maps = np.asarray(convert(condition, kind, images[0].shape[:2]))
    if sizes != {maps.shape[1:3]}:
        raise ValueError(f"to be cropped with them, maps must have their images' size, not {maps.shape[1:3]}")
    return np.stack([one[window] for one, window in zip(maps, windows, strict=True)])


def of_image(given: Given, index: int) -> Given:
    return given if given is None or len(given) == 1 else given[index : index + 1]


def _in_precision(values: Array, kind: dict[str, Any]) -> Array:
    """Bytes and booleans stay as they are, since maps can be large."""
    if values.dtype in (np.uint8, np.bool_):
        return np.ascontiguousarray(values)
    return np.ascontiguousarray(values, np.float64 if "units" in kind else np.float32)


def _as_maps(condition: object, kind: dict[str, Any], size: Sequence[int]) -> Array:
    """`[N,H,W,K]`. A coarser map is enlarged, if its sides divide those of the images."""
    maps = _in_precision(as_numbers(condition, "the condition"), kind)

    def divides(sides: Sequence[int]) -> bool:
        return all(whole % side == 0 for whole, side in zip(size, sides, strict=True))

    if maps.ndim == 3 and kind["channels"] == 1 and not (maps.shape[2] == 1 and divides(maps.shape[:2])):
        maps = maps[..., None]
    elif maps.ndim == 3:
        maps = maps[None]
    elif maps.ndim == 2:
        maps = maps[None, ..., None]
    if maps.ndim == 4 and maps.shape[1:3] != tuple(size) and divides(maps.shape[1:3]):
        maps = maps.repeat(size[0] // maps.shape[1], axis=1).repeat(size[1] // maps.shape[2], axis=2)
    return maps


def _is_binary(kind: dict[str, Any]) -> bool:
    return bool(kind["kind"] == "classes" and kind["labels"] == [0, 1])


def _as_array(values: object) -> Array:
    try:
        return to_numpy(values)
    except ValueError as error:
        raise ValueError(f"the conditions must all have one shape ({error})") from None


def class_indices(condition: Any, classes: list[Any]) -> Array:
    """A number and its digits name the same class. Where no name is a number, classes also answer to their place."""
    array = _as_array(condition)
    labels = as_labels(array[None], 1) if array.ndim == 0 else as_labels(condition, len(array))
    places: dict[Any, int] = {key: place for place, label in enumerate(classes) for key in (label, str(label))}
    if isinstance(classes[0], str) and labels.dtype.kind == "i":
        numbered = {int(label): place for place, label in enumerate(classes) if label.isdecimal()}
        places = numbered or {place: place for place in range(len(classes))}
    if len(labels) == 0:
        raise ValueError("the list of labels is empty")
    try:
        return np.array([places[label] for label in labels.tolist()], np.int64)
    except KeyError as error:
        known = some([str(label) for label in classes])
        raise ValueError(f"unknown label {error.args[0]!r}: the model's {len(classes)} classes are {known}") from None
