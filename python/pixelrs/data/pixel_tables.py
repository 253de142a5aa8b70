"""CSV files with an image on each row, and perhaps its label."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

import numpy as np

from .annotations import MISSING_CELLS, labels_from_text
from .filenames import suffix
from .flat import as_squares, image_shape
from .problems import naming
from .record import Array, Data
from .spool import joined
from .tree import File

_LEAST_PIXELS = 9
_NUMBERS = re.compile(rf"""([,;\t|])(?:[ "]*\d+(?:\.\d*)?(?:e\+\d+)?[ "]*(?:\1|\r|$)){{{_LEAST_PIXELS - 1}}}""", re.M)
_LABEL = re.compile(r"labels?|class|category|target|y", re.IGNORECASE)
_ROW_NUMBER = re.compile(r"|id|index|unnamed:?\s*\d*")


def is_pixel_table(file: File) -> bool:
    return suffix(file.path) in (".csv", ".tsv") and file.stamp()[0] > 0 and _delimiter(file) is not None


def read_pixel_table(file: File) -> Data:
    with naming(file.path), io.TextIOWrapper(file.open(), "utf-8-sig", newline="") as text:
        reader = csv.reader(text, delimiter=_delimiter(file) or ",", skipinitialspace=True)
        rows = (cells for cells in map(_trimmed, reader) if cells)
        first = next(cells for cells in rows if len(cells) >= _LEAST_PIXELS)  # above it is a title
        has_header = _is_header(first)
        start = _start(first) if has_header else 0
        width = len(first) - start
        names_label = has_header and any(_LABEL.fullmatch(cell.strip()) for cell in first)
        has_label = names_label or not image_shape(width)
        shape = image_shape(width - has_label)
        if shape is None:
            raise ValueError(f"its {width} columns are not a square grey or RGB image, with or without a label")
        if names_label and not any(_LABEL.fullmatch(first[end].strip()) for end in (start, -1)):
            raise ValueError("its label must come before or after the pixels")
        ends: tuple[list[str], list[str]] = [], []  # either may be the label

        def inner_values() -> Iterator[bytes]:
            for cells in rows if has_header else chain([first], rows):
                if len(cells) != len(first):
                    raise ValueError(f"line {reader.line_num} has {len(cells)} cells, and the first has {len(first)}")
                ends[0].append(cells[start].strip())
                ends[1].append(cells[-1].strip())
                with naming(f"line {reader.line_num}"):
                    yield _whole_numbers(cells[start + 1 : -1]).tobytes()

        inner = joined(inner_values()).view(np.int32).reshape(-1, width - 2)
        label = _label_end(first[start:] if has_header else None, ends) if has_label else None
        before, after = ([] if end == label else [_whole_numbers(ends[end])[:, None]] for end in (0, 1))
        pixels = np.hstack([*before, inner, *after])
        for row, cell in enumerate([] if label is None else ends[label], 1):
            if cell in MISSING_CELLS:
                raise ValueError(f"row {row} has no label")
        return Data(as_squares(pixels, shape), None if label is None else labels_from_text(ends[label]))


def _delimiter(file: File) -> str | None:
    """From a run of numbers near the start."""
    match = _NUMBERS.search(file.read(2**20).replace(b"\0", b"").decode("ascii", "ignore"))
    return match[1] if match else None


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _is_header(cells: list[str]) -> bool:
    """pandas numbers the columns where they have no names."""
    inner = [cell.strip() for cell in cells[1:-1]]
    is_numbered = any(inner == [str(number) for number in range(first, first + len(inner))] for first in (0, 1))
    return is_numbered or not all(re.fullmatch(r"[-+.\de]*", cell) for cell in inner)


def _start(header: list[str]) -> int:
    """The first column after those that number the rows."""
    return next(index for index, cell in enumerate(header) if not _ROW_NUMBER.fullmatch(cell.strip().lower()))


def _whole_numbers(cells: list[str]) -> Array:
    values = np.array(cells, np.float64)
    if not (np.abs(values) < 2**31).all() or (values != np.rint(values)).any():
        raise ValueError("pixels must be whole numbers: multiply by 255 if they lie in [0, 1], and round them")
    return values.astype(np.int32)


def _label_end(header: list[str] | None, ends: tuple[list[str], list[str]]) -> int:
    """0 if the label comes first and 1 if it comes last: by its name, or else as the end with smaller values."""
    if header:
        patterns = [re.sub(r"\d+", "", cell) for cell in header]
        usual = Counter(patterns).most_common(1)[0][0]
        if (patterns[0] == usual) != (patterns[-1] == usual):
            return int(patterns[0] == usual)
    try:
        highest = [_whole_numbers(cells).max() for cells in ends]
    except ValueError:
        return int(all(cell.isdecimal() for cell in ends[0]))
    first, last = (value if len(set(cells)) > 1 else np.inf for value, cells in zip(highest, ends, strict=True))
    return int(last < first)  # a corner of a digit is the same in every image
