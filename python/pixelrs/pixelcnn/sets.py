"""The training and held-out images of a PixelCNN or an auto-encoder."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._extension import native
from .._model import Model
from .._training import Feed, Phase, Run, Sets
from ..data import Data, Source
from ..data.form import Form
from ..data.ragged import batches, highest, ragged
from ..data.record import Array
from ..data.rereading import Rereader, seeded
from ..data.rows import take
from .crops import Crops
from .preparation import Preparation

Windows = list[tuple[slice, slice]]
# The columns for the training images of some rows, from their latest reading and, under `crop`, their windows.
Describe = Callable[[Data, Array, Windows | None], dict[str, Any]]

_MOST_HELD_PIXELS = 2**19  # of large pictures, so that a validation is quick


@dataclass(frozen=True)
class ImageSets:
    sets: Sets
    preparation: Preparation
    crop: tuple[int, int] | None

    @classmethod
    def read(
        cls,
        source: Source,
        run: Run,
        *,
        levels: int | None,
        size: object,
        start: dict[str, Any] | None,
        crop: object = None,
        keep: Callable[[Data], Data] = lambda data: data,
    ) -> Self:
        """`start` is the configuration of a PixelCNN to fine-tune, and `keep` picks what is used of the data."""
        if crop is None and size is None and start and Preparation.of(start).crops:
            crop = start["height"], start["width"]
        sides = Form.parse(crop, None, "crop").size
        with seeded(source):
            data, preparation = Preparation.decide(source, levels, size, start, bool(sides), run.progress)

        def read_items(items: Source) -> Data:
            return keep(preparation.read(items, progress=False, size=size))

        def read_held(other: Source) -> Data:
            return keep(preparation.read(other, "val", run.progress, size))

        data = keep(data)
        rereader = Rereader.of(source, data, read_items)
        if rereader:
            preparation = preparation.for_changing_items(bool(levels or start))
        if sides and (most := highest(data.images)) >= preparation.levels:
            raise ValueError(f"the images hold values up to {most}, but levels={preparation.levels}")
        sets = Sets.named_by(run.validation, data, read_held, rereader)
        return cls(sets, preparation, sides)

    def watched(
        self,
        kind: str,
        run: Run,
        network: dict[str, Any],
        taught: Callable[[], Sequence[Collection[object]]] | None = None,
        *,
        has_maps: bool = False,
        weights: Array | None = None,
    ) -> Self:
        """See `Sets.watched`. Pictures to crop are held out in part, unless maps must stay aligned with them."""
        epochs = native.PixelCnn.planned_epochs(network, self._extent(), run.for_rust())
        if run.budget and "minutes" in run.budget:
            epochs *= 2  # a good machine is twice as fast as the nominal one
        sets = self.sets.watched(kind, run, epochs, taught=taught)
        if self.crop and not has_maps:
            if not sets.set_aside and not sets.rereader and sets.wants_watching(kind, run, epochs):
                sets = _bottoms_set_aside(sets, self.crop[0], weights)
            if sets.set_aside and sets.held:
                sets = replace(sets, held=replace(sets.held, images=_middles(sets.held.images, self.crop)))
        return replace(self, sets=sets)

    def feed(self, seed: int, describe: Describe) -> Feed | None:
        """What gives a trainer each batch afresh, if the images change or are cropped."""
        if not self.crop and not self.sets.rereader:
            return None
        crops = self._crops

        def feed(batch: Array, step: int, epoch: int) -> dict[str, Any]:
            rows = crops.rows(batch) if crops else batch
            data = self.sets.reread(rows, seed, step, epoch) if self.sets.rereader else self._stored(rows)
            return _cropped(data, rows, crops, describe, (seed, step, int(batch[0])))

        return feed

    def first_columns(self, describe: Describe) -> dict[str, Any]:
        """All the training images or, under `crop`, a sample of crops."""
        training = self.sets.training
        crops = self._crops
        if crops is None:
            return {"images": training.images} | describe(training, np.arange(len(training.images)), None)
        rows = crops.rows(crops.sample())
        return _cropped(self._stored(rows), rows, crops, describe, (0,))

    def trainer(
        self, phase: Phase[Any], columns: dict[str, Any], encoder: Model | None = None, **more: Any
    ) -> native.Trainer:
        """A network that is not yet settled takes the levels that the images have."""
        network = phase.options["network"]
        if phase.start is None and network["levels"] is None:
            network = network | {"levels": self.preparation.levels}
        more |= {"network": network, "preparation": self.preparation.stored(), "extent": self._extent()}
        return phase.trainer(columns, encoder=encoder, **more)

    @cached_property
    def _crops(self) -> Crops | None:
        return Crops.of(self.sets.training, self.crop) if self.crop else None

    def _extent(self) -> dict[str, Any]:
        training = self.sets.training
        return {
            "examples": self._crops.examples if self._crops else len(training.images),
            "pixels": math.prod(self.crop or training.images.shape[1:3]),
            "are_crops": self.crop is not None,
            "changes": self.sets.rereader is not None,
        }

    def _stored(self, rows: Array) -> Data:
        """Views, so that no more of a picture is read than its crop."""
        training = self.sets.training
        return Data(ragged([training.images[row] for row in rows]), *take((training.labels, training.captions), rows))


def _cropped(data: Data, rows: Array, crops: Crops | None, describe: Describe, key: tuple[int, ...]) -> dict[str, Any]:
    pictures = list(data.images)
    if crops is None:
        return {"images": np.stack(pictures)} | describe(data, rows, None)
    windows = crops.windows(pictures, *key)
    images = np.stack([picture[window] for picture, window in zip(pictures, windows, strict=True)])
    return {"images": images} | describe(data, rows, windows)


def _bottoms_set_aside(sets: Sets, least_rows: int, weights: Array | None) -> Sets:
    """Where there are too few pictures to hold one out: the lowest tenth of each that is tall enough."""
    whole = sets.whole
    heights = np.array([len(image) for image in whole.images])
    kept = np.maximum(heights - heights // 10, least_rows)
    if weights is not None:
        kept = np.where(weights > 0, kept, heights)
    rows = np.flatnonzero(kept < heights)
    if len(rows) == 0:
        return sets
    training = replace(whole, images=ragged([image[:top] for image, top in zip(whole.images, kept, strict=True)]))
    held = take(
        replace(whole, images=ragged([image[top:] for image, top in zip(whole.images, kept, strict=True)])), rows
    )
    return replace(sets, training=training, held=held, rows=(np.arange(len(heights)), rows), set_aside=len(rows))


def _middles(pictures: Array, crop: tuple[int, int]) -> Array:
    side = max(*crop, math.isqrt(_MOST_HELD_PIXELS // len(pictures)))

    def middle(picture: Array) -> Array:
        top, left = (max(0, (length - side) // 2) for length in picture.shape[:2])
        return np.ascontiguousarray(picture[top : top + side, left : left + side])

    return ragged([middle(picture) for picture in pictures])


def brightest(images: Array) -> list[Array]:
    """For each size, a batch of the one image with the largest value. If a model takes these, it takes them all."""
    places = (int(batch.reshape(len(batch), -1).max(1).argmax()) for batch in batches(images))
    found = [batch[place : place + 1] for batch, place in zip(batches(images), places, strict=True)]
    return list({image.shape: image for image in sorted(found, key=lambda image: int(image.max()))}.values())
