"""Random crops of pictures of any sizes. A picture is as many examples as the crops that it would take to cover it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..data import Data
from ..data.problems import printable
from ..data.record import Array

_SAMPLED_CROPS = 512


@dataclass(frozen=True)
class Crops:
    size: tuple[int, int]
    ends: Array  # for each picture, one past its last example

    @classmethod
    def of(cls, data: Data, size: tuple[int, int]) -> Self:
        sizes = np.array([image.shape[:2] for image in data.images])
        for row in np.flatnonzero((sizes < size).any(axis=1))[:1]:
            name = printable(data.names[row]) if data.names else f"image {row}"
            height, width = sizes[row]
            raise ValueError(f"{name} is {height}x{width}, which is smaller than crop={size}: pass a smaller crop")
        return cls(size, np.cumsum(np.rint(sizes.prod(axis=1) / np.prod(size)).astype(np.int64)))

    @property
    def examples(self) -> int:
        return int(self.ends[-1])

    def rows(self, examples: Array) -> Array:
        """The picture of each example."""
        return np.searchsorted(self.ends, examples, side="right")

    def sample(self) -> Array:
        """Examples that are spread over the whole set."""
        return np.linspace(0, self.examples - 1, min(self.examples, _SAMPLED_CROPS)).astype(np.int64)

    def windows(self, pictures: list[Array], *key: int) -> list[tuple[slice, slice]]:
        """A random one in each picture, fixed by `key`."""
        room = np.array([picture.shape[:2] for picture in pictures]) - self.size
        if room.min() < 0:
            raise ValueError(f"an item of the Dataset is now smaller than crop={self.size}")
        corners = np.random.default_rng(key).integers(room + 1).tolist()
        return [np.s_[top : top + self.size[0], left : left + self.size[1]] for top, left in corners]
