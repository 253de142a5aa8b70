"""Some rows of whatever has one for each image."""

from typing import Any, TypeVar, cast

from .ragged import is_ragged
from .record import Array, Data
from .spool import joined

T = TypeVar("T")


def take(values: T, rows: Array) -> T:
    """From a `Data`, an array, a list, a tuple of those, or None."""
    return cast(T, _take(values, rows))


def _take(values: Any, rows: Array) -> Any:
    if isinstance(values, Data):
        return Data(*_take(tuple(vars(values).values()), rows))
    if isinstance(values, tuple):
        return tuple(_take(part, rows) for part in values)
    if values is None or isinstance(values, list):
        return values and [values[row] for row in rows]
    if is_ragged(values):
        return values[rows]
    # A large array may be a memory map of more than memory holds, so its rows are spooled.
    flat = joined(values[row : row + 1].tobytes() for row in rows)
    return flat.view(values.dtype).reshape(len(rows), *values.shape[1:])
