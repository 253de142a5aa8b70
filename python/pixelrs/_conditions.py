"""A PixelCNN's conditions, from what users pass to what Rust takes."""

import warnings
from typing import Any

import numpy as np

from .data import Data, as_labels
from .data.arrays import to_numpy
from .data.problems import some
from .data.record import Array

Given = Array | list[str] | None
_NAMES = {"classes": "a class label", "vector": "a vector", "map": "a map", "caption": "a caption"}


class MissingConditionError(ValueError):
    """A conditional model was given none."""


def as_floats(values: object, what: str) -> Array:
    """Bytes and booleans stay as they are, since maps can be large."""
    array = _as_array(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold numbers, not values of type {array.dtype}")
    if array.size == 0:
        raise ValueError(f"{what} is empty")
    return np.ascontiguousarray(array, None if array.dtype in (np.uint8, np.bool_) else np.float32)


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
    if array.ndim == 2:
        return {"kind": "vector", "size": array.shape[1]}, array
    array = array if array.ndim == 4 else array[..., None]
    return {"kind": "map", "channels": array.shape[3]}, array


def that_came_with(data: Data, kind: dict[str, Any]) -> object:
    """The data's own labels or first captions, if the model is conditioned on those."""
    if kind["kind"] == "caption" and data.captions:
        return [texts[0] for texts in data.captions]
    if kind["kind"] != "classes":
        return None
    # A lone class tells the model nothing, so it scores pictures of any label, such as damaged ones.
    return kind["labels"] if len(kind["labels"]) == 1 else data.labels


def convert(condition: object, kind: dict[str, Any], size: tuple[int, int]) -> Given:
    """One condition or several, with a leading axis either way. Rust checks the shapes."""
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
    array = as_floats(condition, "the condition")
    if kind["kind"] == "vector":
        return array[None] if array.ndim == 1 else array
    lacks_channels = array.ndim == 3 and array.shape[1:] == size and array.shape != (*size, 1)
    if array.ndim == 2 or (kind["channels"] == 1 and lacks_channels):
        array = array[..., None]
    return array[None] if array.ndim == 3 else array


def _is_binary(kind: dict[str, Any]) -> bool:
    return kind.get("labels") == [0, 1]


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
