"""The size and channels that a caller asks for, and the limits on them."""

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

    @staticmethod
    def parse(size: object, channels: int | None) -> "Form":
        if channels not in (None, 1, 3):
            raise ValueError(f"channels must be 1, 3 or None, not {channels!r}")
        if size is None:
            return Form(None, channels)
        sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2 or not all(isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE for side in sides):
            raise ValueError(f"size must be an integer or (height, width), from 1 to {MAX_SIDE}, not {size!r}")
        return Form((int(sides[0]), int(sides[1])), channels)


def check_sides(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise ValueError(
            f"the images are {height}x{width} and the limit is {MAX_SIDE} pixels a side: pass size=, such as size=64"
        )


def mixed_sizes(first: str, first_shape: tuple[int, ...], other: str, other_shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the images differ in size ({printable(first)} is {first_shape[0]}x{first_shape[1]}, {printable(other)} is "
        f"{other_shape[0]}x{other_shape[1]}): pass size=, such as size=64, to resize and crop them"
    )
