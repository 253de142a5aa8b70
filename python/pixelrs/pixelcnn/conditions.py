"""What a PixelCNN is trained on besides its images: their condition, and the weights of their losses."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _conditions, text
from .._training import Sets, words_of
from ..data import Data
from ..data.record import Array
from ..data.rows import take
from ..text import TextEncoder
from .model import PixelCNN
from .sets import Describe, Windows


@dataclass(frozen=True)
class Conditions:
    """Of a call's whole set."""

    kind: dict[str, Any]  # as a configuration stores it
    values: Any  # None for the data's captions
    weights: Array | None
    are_own_labels: bool  # the data's, which change with it

    @classmethod
    def of(cls, sets: Sets, condition: object, weights: ArrayLike | None, start: PixelCNN | None) -> Self:
        kind, values = _condition_of(sets.whole, condition, start)
        count = len(sets.whole.images)
        loss_weights = None if weights is None else np.asarray(weights, np.float64)
        if loss_weights is not None and loss_weights.shape != (count,):
            raise ValueError(f"weights must be one number for each of the {count} images, not {loss_weights.shape}")
        are_own_labels = condition is None and kind["kind"] == "classes"
        if sets.rereader and kind["kind"] == "map":
            raise ValueError("a map cannot follow the Dataset's random transforms: apply them first, or use flip=True")
        if sets.rereader and (weights is not None or (values is not None and not are_own_labels)):
            sets.rereader.require_order("a separate condition or weights")
        return cls(kind, values, loss_weights, are_own_labels)

    def taught(self, data: Data) -> list[Collection[object]]:
        """What training would lack without each image. See `Sets.watched`."""
        taught: list[set[Any]] = [set() for _ in range(len(data.images))]
        if self.kind["kind"] == "caption":
            taught = words_of(data)
        elif "labels" in self.kind and self.values is not None:
            labels = self.values[1] if isinstance(self.values, tuple) else self.values
            taught = [{label} for label in labels.tolist()]
        if self.weights is None:
            return list(taught)
        # An image of no weight would say nothing if it were held out, so it counts as the only one of its kind.
        weighed = zip(taught, self.weights, strict=True)
        return [
            {*own, ("weight",)} if weight > 0 else {("no weight", row)} for row, (own, weight) in enumerate(weighed)
        ]

    def held(self, sets: Sets) -> tuple[Any, Array | None]:
        """The condition and the weights of the validation data. A condition of None is that data's own."""
        _, values = sets.parts(self.values)
        _, weights = sets.parts(self.weights)
        if weights is not None and not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
            raise ValueError("weights must be finite, not negative, and not all zero among the held-out images")
        is_reread = self.are_own_labels and sets.rereader
        return (sets.held_condition if sets.rows is None or is_reread else values), weights

    def inputs(self, sets: Sets) -> dict[str, object]:
        """As a run folder knows them."""
        values = None if self.are_own_labels and sets.rereader else self.values
        return {"condition": sets.identified(values), "weights": sets.identified(self.weights)}

    def describer(self, sets: Sets) -> Describe:
        values, _ = sets.parts(self.values)
        weights, _ = sets.parts(self.weights)

        def columns(data: Data, rows: Array, windows: Windows | None) -> dict[str, Any]:
            if self.kind["kind"] == "caption":
                return text.caption_columns(data)
            given = values if data is sets.training else take(values, rows)
            own = data.labels if self.are_own_labels else given
            if self.kind["kind"] == "map" and windows:
                return {"conditions": _conditions.cropped_maps(own, self.kind, data.images, windows)}
            return {"conditions": _conditions.convert(own, self.kind, data.images[0].shape[:2])}

        return lambda data, rows, windows: columns(data, rows, windows) | {"weights": take(weights, rows)}


def _condition_of(data: Data, condition: object, start: PixelCNN | None) -> tuple[dict[str, Any], object]:
    """The kind of condition, and its values unless they are the data's captions."""
    fixed = start.config["condition"] if start else None
    if condition is False or (fixed and fixed["kind"] == "none" and condition is None):
        return fixed or {"kind": "none"}, None
    has_only_captions = condition is None and data.labels is None and data.captions
    wants_captions = fixed["kind"] == "caption" if fixed else has_only_captions
    if wants_captions or isinstance(condition, TextEncoder):
        text.captioned(data, None)
        return fixed or {"kind": "caption"}, None
    if condition is None and data.labels is None:
        return fixed or {"kind": "none"}, None
    if fixed and isinstance(condition, str | int):  # one class of the model, for all the images
        condition = [condition] * len(data.images)
    kind, values = _conditions.describe(data.labels if condition is None else condition, len(data.images))
    return fixed or kind, values
