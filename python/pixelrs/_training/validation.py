"""Splits off or reads the data that `validation` names."""

import os
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from ..data import Data, Source
from ..data.record import Array
from ..data.spool import joined

Examples = tuple[Data, Any]  # with a condition or captions of their own, or None


def hold_out(examples: Examples, validation: Any, read: Callable[[Source], Data]) -> tuple[Examples, Examples | None]:
    """`validation` is a share of the examples, other data, or a pair of other data and its condition."""
    if validation is None:
        return examples, None
    if not isinstance(validation, Real):
        is_pair = isinstance(validation, tuple) and len(validation) == 2
        source, extra = validation if is_pair else (validation, None)
        own, other = examples[0].images, (data := read(source)).images
        if isinstance(source, str | os.PathLike) and own.shape == other.shape and all(map(np.array_equal, own, other)):
            warnings.warn(f"{source} has no splits, so it is the training data: try validation=0.1", stacklevel=3)
        return examples, (data, extra)
    count = len(examples[0].images)
    held = max(1, round(float(validation) * count)) if 0 < float(validation) < 1 else count
    if held >= count:
        raise ValueError(f"validation={validation} must be a share between 0 and 1 that leaves some of {count} images")
    # Data often comes sorted by class. The split ignores the seed, so that runs can be compared.
    order = np.random.default_rng(0).permutation(count)
    return _subset(examples, np.sort(order[held:])), _subset(examples, np.sort(order[:held]))


def _subset(examples: Examples, rows: Array) -> Examples:
    return Data(*(_take(values, rows) for values in vars(examples[0]).values())), _take(examples[1], rows)


def _take(values: Any, rows: Array) -> Any:
    """A large array may be a memory map of more than memory holds, so its rows are spooled."""
    if values is None or isinstance(values, list):
        return values and [values[row] for row in rows]
    flat = joined(values[row : row + 1].tobytes() for row in rows)
    return flat.view(values.dtype).reshape(len(rows), *values.shape[1:])
