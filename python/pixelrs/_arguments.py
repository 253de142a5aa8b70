"""Checks of the scalar arguments that many calls share. A model's own options are checked in Rust."""

import json
import math
import secrets
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np


def whole(name: str, value: object, least: int = 1, most: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r:.80}")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if int(value) < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return int(value)


def number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """A finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r:.80}")
    if not (0 < float(value) < math.inf or (allow_zero and value == 0)):
        raise ValueError(f"{name} must be a finite number {'of at least' if allow_zero else 'above'} 0, not {value}")
    return float(value)


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.80}")
    return value


def seed_or_random(seed: int | None) -> int:
    return secrets.randbits(64) if seed is None else whole("seed", seed, 0, 2**64 - 1)


def to_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, default=np.generic.item)


def sides_of(size: object) -> tuple[int, int]:
    """From a side or `(height, width)`."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be a side or (height, width), not {size!r:.80}")
    return whole("each side of size", sides[0]), whole("each side of size", sides[1])
