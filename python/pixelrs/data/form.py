"""The size and channels that a caller asks for, and the limits on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from .problems import printable

MAX_SIDE = 2048


@dataclass(frozen=True)
class Form:
    """`None` keeps what the images have."""

    size: tuple[int, int] | None = None  # height, width
    channels: int | None = None
    depth: int | None = None  # the bits that 16-bit pictures use; None measures it
    keeps_16_bit: bool = False  # their values are not scaled to 8 bits
    keeps_sizes: bool = False  # the images may be ragged, and of any size

    @staticmethod
    def parse(size: object, channels: int | None, name: str = "size") -> "Form":
        if channels not in (None, 1, 3):
            raise ValueError(f"channels must be 1, 3 or None, not {channels!r}")
        if size is None:
            return Form(None, channels)
        sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2 or not all(isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE for side in sides):
            raise ValueError(f"{name} must be an integer or (height, width), from 1 to {MAX_SIDE}, not {size!r}")
        return Form((int(sides[0]), int(sides[1])), channels)

    def check_size(self, name: str, shape: Sequence[int], first_name: str, first_shape: Sequence[int]) -> None:
        """Of one image of a set, and of the set's first."""
        if self.keeps_sizes:
            return
        height, width = shape[:2]
        if max(height, width) > MAX_SIDE:
            raise ValueError(
                f"the images are {height}x{width} and the limit is {MAX_SIDE} pixels a side: "
                "pass size=, such as size=64, or to train a PixelCNN, crop="
            )
        if (height, width) != tuple(first_shape[:2]):
            raise ValueError(
                f"the images differ in size ({printable(first_name)} is {first_shape[0]}x{first_shape[1]}, "
                f"{printable(name)} is {height}x{width}): pass size=, such as size=64, to resize and crop them, "
                "or to train a PixelCNN, crop="
            )
