"""The training and held-out images of a PixelCNN or an auto-encoder."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from .._extension import native
from .._model import Model
from .._training import Phase, Run, Sets
from ..data import Data, Source
from ..data.ragged import batches
from ..data.record import Array
from ..data.rereading import Rereader, seeded
from .preparation import Preparation


@dataclass(frozen=True)
class ImageSets:
    sets: Sets
    preparation: Preparation

    @classmethod
    def read(
        cls,
        source: Source,
        run: Run,
        *,
        levels: int | None,
        size: object,
        start: dict[str, Any] | None,
        keep: Callable[[Data], Data] = lambda data: data,
    ) -> Self:
        """`start` is the configuration of a PixelCNN to fine-tune, and `keep` picks what is used of the data."""
        with seeded(source):
            data, preparation = Preparation.decide(source, levels, size, start, run.progress)

        def read_items(items: Source) -> Data:
            return keep(preparation.read(items, progress=False, size=size))

        def read_held(other: Source) -> Data:
            return keep(preparation.read(other, "val", run.progress, size))

        data = keep(data)
        return cls(Sets.named_by(run.validation, data, read_held, Rereader.of(source, data, read_items)), preparation)

    def watched(
        self,
        kind: str,
        run: Run,
        network: dict[str, Any],
        taught: Callable[[], Sequence[Collection[object]]] | None = None,
    ) -> Self:
        """See `Sets.watched`."""
        count, height, width, _ = self.sets.whole.images.shape
        extent = {"examples": count, "pixels": height * width, "changes": self.sets.rereader is not None}
        epochs = native.PixelCnn.planned_epochs(network, extent, run.for_rust())
        if run.budget and "minutes" in run.budget:
            epochs *= 2  # a good machine is twice as fast as the nominal one
        return replace(self, sets=self.sets.watched(kind, run, epochs, taught=taught))

    def trainer(
        self, phase: Phase[Any], columns: dict[str, Any], encoder: Model | None = None, **more: Any
    ) -> native.Trainer:
        """A network that is not yet settled takes the levels that the images have."""
        network = phase.options["network"]
        if phase.start is None and network["levels"] is None:
            network = network | {"levels": self.preparation.levels}
        data = {"images": self.sets.training.images, **columns}
        return phase.trainer(data, encoder=encoder, network=network, preparation=self.preparation.stored(), **more)


def brightest(images: Array) -> list[Array]:
    """For each size, a batch of the one image with the largest value. If a model takes these, it takes them all."""
    places = (int(batch.reshape(len(batch), -1).max(1).argmax()) for batch in batches(images))
    found = [batch[place : place + 1] for batch, place in zip(batches(images), places, strict=True)]
    return list({image.shape: image for image in sorted(found, key=lambda image: int(image.max()))}.values())
