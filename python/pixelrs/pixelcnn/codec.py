"""Compresses and decompresses images of any sizes. Those of one size go to Rust together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import _conditions
from .._extension import native
from .._progress import Report, part_of, reporting
from ..data.ragged import is_ragged
from ..data.record import Array

_BYTES = (bytes, bytearray, memoryview)


def compress(network: native.PixelCnn, images: Array, given: _conditions.Given, progress: bool) -> list[bytes]:
    with reporting("compressing", progress) as report:
        if not is_ragged(images):
            return network.compress(images, given, report)
        streams = [b""] * len(images)
        for _, rows, own_report in _by_size([image.shape[:2] for image in images], report):
            found = network.compress(np.stack(list(images[rows])), _of_rows(given, rows), own_report)
            for row, stream in zip(rows, found, strict=True):
                streams[row] = stream
        return streams


def decompress(
    network: native.PixelCnn, streams: object, condition: object, kind: dict[str, Any], progress: bool
) -> Array | list[Array]:
    """A list where the sizes differ."""
    listed = _as_streams(streams)
    sizes = network.stream_sizes(listed)
    given = None if condition is None and kind["kind"] == "classes" else _conditions.convert(condition, kind, sizes[0])
    if given is not None and len(given) not in (1, len(listed)):
        raise ValueError(f"there are {len(given)} conditions for {len(listed)} streams; give one for all, or one each")
    images: dict[int, Array] = {}
    with reporting("decompressing", progress) as report:
        for size, rows, own_report in _by_size(sizes, report):
            batch = network.decompress([listed[row] for row in rows], size, _of_rows(given, rows), own_report).numpy()
            if len(rows) == len(listed):
                return batch
            images |= zip(rows, batch, strict=True)
    return [images[row] for row in range(len(listed))]


def _as_streams(streams: object) -> list[bytes]:
    listed: list[Any] = [streams] if isinstance(streams, _BYTES) or not isinstance(streams, Iterable) else list(streams)
    if not all(isinstance(stream, _BYTES) for stream in listed):
        raise TypeError(f"streams must be bytes or a list of them, as compress returns, not {streams!r:.80}")
    if not listed:
        raise ValueError("there are no streams: pass at least one")
    return [bytes(stream) for stream in listed]


def _by_size(sizes: Sequence[tuple[int, int]], report: Report) -> Iterator[tuple[tuple[int, int], list[int], Report]]:
    """Each size, the rows that have it, and the callback for their part of the work."""
    groups: dict[tuple[int, int], list[int]] = {}
    for row, size in enumerate(sizes):
        groups.setdefault(size, []).append(row)
    for index, (size, rows) in enumerate(groups.items()):
        yield size, rows, part_of(report, index, len(groups))
        report((index + 1) / len(groups))


def _of_rows(given: Any, rows: list[int]) -> _conditions.Given:
    own: _conditions.Given = given if given is None or len(given) == 1 else given[rows]
    return own
