"""The values in 16-bit pictures, which often use only 10, 12 or 14 of those bits."""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image

from .record import Array

_WHITE = 2**16 - 1
_COLOUR_LAYOUT = re.compile(r"(RGB[AX]?;16)([BLN])")  # big-endian, little-endian or native
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_16_bit(image: Image.Image) -> bool:
    """For colour, this can be told only until the pixels are loaded."""
    tiles = getattr(image, "tile", None)
    return is_grey(image) or bool(tiles and _COLOUR_LAYOUT.fullmatch(_layout(tiles[0][3])))


def is_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def depth_of(highest: int) -> int:
    return max(8, highest.bit_length())


def to_bytes(samples: Array, depth: int) -> Array:
    """The upper 8 of `depth` bits."""
    if (highest := int(samples.max())) >> depth:
        raise ValueError(f"it holds values up to {highest}, and pictures of {depth} bits are expected")
    return (samples >> (depth - 8)).astype(np.uint8)


def grey_samples(image: Image.Image) -> Array:
    """`[H,W,1]` uint16."""
    samples = np.array(image, np.uint16)[..., None]
    if "transparency" in image.info:
        samples[samples == image.info["transparency"]] = _WHITE
    return samples


def with_bytes_swapped(image: Any) -> Image.Image:
    """Pillow keeps only the high byte of a colour sample. Told the opposite byte order, it keeps the low one."""

    def swapped(arguments: Any) -> Any:
        layout = _COLOUR_LAYOUT.sub(lambda match: match[1] + _SWAPPED[match[2]], _layout(arguments))
        return (layout, *arguments[1:]) if isinstance(arguments, tuple) else layout

    def replaced(tile: Any) -> Any:
        fields = (*tile[:3], swapped(tile[3]))
        return tile._make(fields) if hasattr(tile, "_make") else fields  # a named tuple from Pillow 11 on

    image.tile = [replaced(tile) for tile in image.tile]
    opened: Image.Image = image
    return opened


def colour_samples(high_bytes: Image.Image, low_bytes: Image.Image) -> Array:
    """`[H,W,3]` uint16."""
    samples: Array = np.asarray(high_bytes, np.uint16) << 8 | np.asarray(low_bytes, np.uint16)
    colours = samples[..., :3]
    if high_bytes.mode == "RGBA":
        alpha = samples[..., 3:] / np.float32(_WHITE)
        colours = np.rint(colours * alpha + _WHITE * (1 - alpha)).astype(np.uint16)
    elif "transparency" in high_bytes.info:
        colours[(colours == high_bytes.info["transparency"]).all(2)] = _WHITE
    return colours


def _layout(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
