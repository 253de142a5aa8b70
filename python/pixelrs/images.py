"""The images that models return."""

import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from ._arguments import number, whole
from .data import as_images
from .data.record import Array

ANIMATION_SUFFIXES = (".gif", ".webp", ".png", ".apng")
_GAP = 2


class Images:
    """A batch of images. `np.asarray(images)` is `[N,H,W,C]`: uint8, or int32 above 256 levels.

    Pictures made from it stretch the `levels` values over black to white.
    """

    def __init__(self, images: object, levels: int = 256, columns: int | None = None) -> None:
        is_batch = isinstance(images, np.ndarray) and images.ndim == 4 and images.dtype in (np.uint8, np.int32)
        self._array = np.asarray(images) if is_batch else as_images(images)
        self.levels, self._columns = whole("levels", levels, 2), columns

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return self._array.astype(dtype or self._array.dtype, copy=bool(copy))

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._array)

    def __getitem__(self, index: Any) -> Any:
        """An integer gives one `[H,W,C]` array; a slice, list or mask gives `Images`."""
        part = self._array[index]
        return Images(part, self.levels) if part.ndim == 4 else part

    def __repr__(self) -> str:
        return f"Images(shape={self.shape}, levels={self.levels})"

    def to_pil(self) -> list[Image.Image]:
        """One picture for each image."""
        return [_picture(image) for image in self._bytes()]

    def grid(self, columns: int | None = None, *, scale: int = 1) -> Image.Image:
        """All images in one picture, row by row, with each pixel enlarged `scale` times."""
        images = self._bytes().repeat(whole("scale", scale, 1, 64), axis=1).repeat(scale, axis=2)
        count, height, width, channels = images.shape
        if count == 0:
            raise ValueError("there are no images to show")
        columns = min(count, whole("columns", self._columns or _columns_for(count) if columns is None else columns))
        sheet = np.full((-(-count // columns) * (height + _GAP), columns * (width + _GAP), channels), 255, np.uint8)
        for index, image in enumerate(images):
            top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
            sheet[top : top + height, left : left + width] = image
        return _picture(sheet[:-_GAP, :-_GAP])

    def save(self, path: str | os.PathLike[str], columns: int | None = None, *, scale: int = 1) -> None:
        """Writes the `grid`, in the format that the file's extension names."""
        picture, path = self.grid(columns, scale=scale), Path(path).expanduser()
        if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
            raise ValueError(f"cannot tell the picture format of {str(path)!r}: end it in .png or .jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, compress_level=3)  # of a PNG: about a tenth larger than the default, in under half the time

    def save_each(self, folder: str | os.PathLike[str], *, scale: int = 1) -> list[Path]:
        """Writes one PNG for each image, and returns their paths. Their numbers follow any in `folder` already."""
        folder = Path(folder).expanduser()
        scale = whole("scale", scale, 1, 64)
        folder.mkdir(parents=True, exist_ok=True)
        first = max((int(path.stem) + 1 for path in folder.glob("*.png") if path.stem.isdecimal()), default=0)
        paths = [folder / f"{first + index:05}.png" for index in range(len(self))]
        for index, path in enumerate(paths):
            self[index : index + 1].save(path, scale=scale)
        return paths

    def save_animation(self, path: str | os.PathLike[str], *, fps: float = 12, scale: int = 1) -> None:
        """Writes the images as the frames of a looping GIF, WebP or PNG."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in ANIMATION_SUFFIXES:
            raise ValueError(f"cannot tell the animation format of {str(path)!r}: end it in .gif, .webp or .png")
        if len(self) == 0:
            raise ValueError("there are no images to show")
        milliseconds = round(1000 / number("fps", fps))
        first, *rest = (self[index : index + 1].grid(scale=scale) for index in range(len(self)))
        path.parent.mkdir(parents=True, exist_ok=True)
        first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        Images(self._array[:256], self.levels, self._columns).grid().save(file, "PNG")
        return file.getvalue()

    def _bytes(self) -> Array:
        """Channels that no picture format has are laid side by side in grey."""
        array = self._array
        if array.max(initial=0) >= self.levels:
            raise ValueError(f"the images hold values up to {array.max()}, but levels={self.levels}")
        if self.levels != 256 or array.dtype != np.uint8:
            array = np.rint(array * (255 / (self.levels - 1))).astype(np.uint8)
        return array if array.shape[3] in (1, 3) else np.concatenate(np.split(array, array.shape[3], 3), axis=2)


def _picture(image: Array) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def _columns_for(count: int) -> int:
    """Near a square, and with full rows where that is possible."""
    side = math.ceil(math.sqrt(count))
    return next((columns for columns in range(side, 2 * side) if count % columns == 0), side)
