"""The built-in "shapes" set: one coloured shape on a dark ground, with a label and captions."""

from collections.abc import Callable

import numpy as np

from .record import Array, Data

SHAPES_SIZE = (32, 32)
_COUNTS = {"train": 2000, "test": 400, "val": 400}
_BACKGROUND = (16, 16, 24)
_COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 200, 70),
    "blue": (50, 100, 240),
    "yellow": (240, 220, 40),
    "purple": (170, 60, 220),
    "white": (240, 240, 240),
}
# Distance outside the edge, for a shape within [-1, 1]². y points down.
_SHAPES: dict[str, Callable[[Array, Array], Array]] = {
    "circle": lambda x, y: np.sqrt(x * x + y * y) - 1,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) - 0.85,
    "triangle": lambda x, y: np.maximum(0.866 * abs(x) - 0.5 * y - 0.433, y - 0.866),
    "cross": lambda x, y: np.maximum(np.minimum(abs(x), abs(y)) - 0.33, np.maximum(abs(x), abs(y)) - 1),
}
_RADII = {"small": (0.16, 0.22), "large": (0.32, 0.40)}  # of the shorter side
_WORDINGS = (
    "a {size} {colour} {shape}",
    "a {colour} {shape}",
    "a {size} {shape} that is {colour}",
    "this {shape} is {colour} and {size}",
    "a {size} {colour} {shape} on a dark background",
)


def make_shapes(split: str, size: tuple[int, int] | None) -> Data:
    """The same scenes at every size."""
    height, width = size or SHAPES_SIZE
    count = _COUNTS[split]
    kinds = [(shape, colour, extent) for extent in _RADII for colour in _COLOURS for shape in _SHAPES]
    # RandomState, because NumPy promises never to change its stream.
    draws = np.random.RandomState(list(_COUNTS).index(split)).random_sample((count, 3)).tolist()
    ramps = {name: np.linspace(_BACKGROUND, rgb, 256).round().astype(np.uint8) for name, rgb in _COLOURS.items()}
    images = np.empty((count, height, width, 3), np.uint8)
    images[:] = np.full((height, width, 3), _BACKGROUND, np.uint8)
    labels, captions = [], []
    for index, (grow, down, across) in enumerate(draws):
        shape, colour, extent = kinds[index % len(kinds)]
        least, most = _RADII[extent]
        radius = (least + grow * (most - least)) * min(height, width)
        (rows, y), (columns, x) = _span(height, radius, down), _span(width, radius, across)
        coverage = np.clip(0.5 - radius * _SHAPES[shape](x[None], y[:, None]), 0, 1)  # a one-pixel ramp at the edge
        images[index, rows, columns] = ramps[colour].take((coverage * 255 + 0.5).astype(np.uint8), axis=0)
        labels.append(shape)
        captions.append([wording.format(size=extent, colour=colour, shape=shape) for wording in _WORDINGS])
    return Data(images, np.array(labels), captions)


def _span(length: int, radius: float, position: float) -> tuple[slice, Array]:
    """The pixels that a shape touches along one axis, and their centres in radii from its own."""
    centre = radius + position * (length - 2 * radius)
    start, stop = max(0, int(centre - radius) - 1), min(length, int(centre + radius) + 2)
    return slice(start, stop), (np.arange(start, stop, dtype=np.float32) + (0.5 - centre)) / radius
