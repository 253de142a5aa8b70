"""What is done to images before a PixelCNN sees them. Training decides it once, and the model stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..data import Data, Source
from ..data.arrays import stack
from ..data.form import Form
from ..data.ragged import highest
from ..data.read import kind_of, read_source
from ..data.record import Array, Reading

_STORED = ("size", "array_size", "depth", "reduces", "crops")
_MOST_INFERRED_LEVELS = 32


@dataclass(frozen=True)
class Preparation:
    levels: int
    colours: int | None = None
    size: Sequence[int] | None = None  # that the training images were scaled and cropped to, if any was
    array_size: Sequence[int] | None = None  # before that, if they were arrays
    depth: int | None = None  # the bits that their 16-bit pictures used
    reduces: bool = False  # whether 8-bit pictures were reduced to `levels`
    crops: bool = False  # whether training took random crops, of the model's size
    is_recorded: bool = True

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """A model of format 1 has no record. Its files were read at its size, and by their upper 8 bits."""
        unrecorded = {"size": (config["height"], config["width"]), "depth": 16, "is_recorded": False}
        return cls(config["levels"], config["colours"], **config.get("preparation", unrecorded))

    @classmethod
    def decide(
        cls, source: Source, levels: int | None, size: object, start: dict[str, Any] | None, crops: bool, progress: bool
    ) -> tuple[Data, Self]:
        """Reads training data. That for a model to fine-tune, `start`, takes its levels, its colours and its size."""
        earlier = cls.of(start) if start else cls(levels or 256)
        if start and not earlier.is_recorded:
            earlier = cls(earlier.levels, earlier.colours)
        if crops and not earlier.crops:  # `start` was resized to fit its network, which crops now do
            earlier = replace(earlier, size=None, array_size=None)
        form = replace(earlier._form(source), keeps_sizes=crops)
        if size is not None:
            form = replace(form, size=Form.parse(size, None).size)
        elif start and not form.size and not crops and kind_of(source) == "files":
            form = replace(form, size=(start["height"], start["width"]))
        reading = read_source(source, form, "train", progress)
        if levels is None and start is None:
            earlier = replace(earlier, levels=_levels_of(reading))
        is_resized = reading.was_resized and form.size
        is_array = kind_of(source) in ("array", "arrays")
        decided = replace(
            earlier,
            colours=reading.data.images[0].shape[2],
            size=form.size if is_resized or earlier.size else None,
            array_size=_first_size(source) if is_resized and is_array else earlier.array_size,
            depth=reading.depth or earlier.depth,
            reduces=earlier.reduces or earlier._looks_8_bit(reading),
            crops=crops,
        )
        return decided._finished(reading), decided

    def for_changing_items(self, has_given_levels: bool) -> Self:
        """One reading of a Dataset that changes does not show the largest value that it can give."""
        if self.levels <= 256 and self.depth not in (None, 16):
            raise ValueError(
                "the Dataset's 16-bit pictures change between readings, so their depth cannot be measured: "
                "pass levels, such as levels=4096, or have it return 8 bits"
            )
        return self if has_given_levels or self.levels == 2 else replace(self, levels=256)

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    def read(self, source: Source, split: str = "test", progress: bool = True, size: object = None) -> Data:
        """Images that training would not have resized keep their sizes, so the result may be ragged."""
        form = self._form(source)
        if size is not None:
            form = replace(form, size=Form.parse(size, None).size)
        reading = read_source(source, form, split, progress)
        if self.depth is None and self.levels <= 256 and reading.depth not in (None, 8, 16):
            raise ValueError(
                f"these 16-bit pictures use {reading.depth} bits, and the model was trained on none such: "
                "to scale them by that, pass pixelrs.read_data(...) of them"
            )
        if not self.is_recorded:
            return replace(self, reduces=self._looks_8_bit(reading))._finished(reading)
        if not self.reduces and self._looks_8_bit(reading):
            raise ValueError(
                f"these pictures have 8 bits, and the model's {self.levels} levels did not come from such pictures: "
                "quantise them as its training images were, and pass the array"
            )
        return self._finished(reading)

    def read_losslessly(self, source: Source, progress: bool) -> Data:
        """With nothing done that `as_picture` would not undo, but that grey pictures may become RGB."""
        is_widened = self.colours == 3 and kind_of(source) in ("files", "items")
        form = Form(channels=3 if is_widened else None, keeps_16_bit=True, keeps_sizes=True)
        reading = read_source(source, form, "test", progress)
        if not (self.reduces_pictures and reading.are_pictures):
            return reading.data
        return replace(reading.data, images=stack(map(self.levels_of_picture, reading.data.images)))

    @property
    def reduces_pictures(self) -> bool:
        return self.reduces or (not self.is_recorded and self.levels < 256)

    def levels_of_picture(self, pixels: Array) -> Array:
        """The inverse of `as_picture`."""
        if not self.reduces_pictures:
            return pixels
        levels = self._reduced(pixels)
        if not np.array_equal(self.as_picture(levels), pixels):
            raise ValueError(f"the model has {self.levels} levels, and reducing the picture to those would change it")
        return levels

    def as_picture(self, levels: Array) -> Array:
        """An image's pixels, as a training picture would have had them."""
        if self.levels > 256:
            return levels.astype(np.uint16)
        return np.rint(levels * (255 / (self.levels - 1))).astype(np.uint8) if self.reduces_pictures else levels

    def _form(self, source: Source) -> Form:
        """Arrays are resized only if they are like the training arrays, and their channels are left alone."""
        kind = kind_of(source)
        if kind in ("files", "items"):
            resizes = kind == "files" or self.is_recorded
        else:
            resizes = self.array_size is not None and (kind == "arrays" or _first_size(source) == (*self.array_size,))
        return Form(
            size=Form.parse(self.size, None).size if resizes else None,
            channels=self.colours if kind in ("files", "items") and self.colours in (1, 3) else None,
            depth=self.depth,
            keeps_16_bit=self.levels > 256 and self.is_recorded,
            keeps_sizes=True,
        )

    def _looks_8_bit(self, reading: Reading) -> bool:
        """Darker pictures are taken to hold levels already, as a map of labels does."""
        if not reading.are_pictures or not 1 < self.levels < 256:
            return False
        return max(self.levels, 128) <= highest(reading.data.images) <= 255

    def _finished(self, reading: Reading) -> Data:
        if not (self.reduces and reading.are_pictures):
            return reading.data
        table = self._reduced(np.arange(256))
        return replace(reading.data, images=stack(table[image] for image in reading.data.images))

    def _reduced(self, pixels: Array) -> Array:
        return (pixels.astype(np.int32) * self.levels // 256).astype(np.uint8)


def _first_size(source: Any) -> tuple[int, ...]:
    images = source.images if isinstance(source, Data) else source
    return tuple(images.shape[1:3] if hasattr(images, "shape") else np.shape(images[0])[:2])


def _levels_of(reading: Reading) -> int:
    """Of images for which none are given. Samples of 256 levels would be black, were only the lowest few used."""
    most = highest(reading.data.images)
    if most == 1 or (not reading.are_pictures and 1 < most < _MOST_INFERRED_LEVELS):
        return 1 << most.bit_length()
    return 256
