"""A cached set of decoded images: a table of each one's shape and bytes for a value, and then all their values."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .ragged import from_flat
from .record import Array

_ROW = np.dtype((np.int64, 4))


def write(file: BinaryIO, images: Iterable[Array], count: int) -> None:
    """Plain writes: through a memory map, a full disk would kill the process."""
    table = np.empty(count, _ROW)
    file.seek(table.nbytes)
    for index, image in enumerate(images):
        table[index] = (*image.shape, image.itemsize)
        file.write(image.tobytes())
    file.seek(0)
    file.write(table.tobytes())


def mapped(path: Path, count: int) -> Array:
    with suppress(ValueError, IndexError):
        table = np.fromfile(path, _ROW, count)
        values = np.memmap(path, np.uint8 if table[0, 3] == 1 else np.int32, "r", table.nbytes)
        if len(table) == count and table.prod(axis=1).sum() == values.nbytes:
            return from_flat(values, list(map(tuple, table[:, :3].tolist())))
    raise ValueError(f"the cache file {path} is damaged: delete it")
