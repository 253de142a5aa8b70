"""Arrays that may outgrow memory, from sources that have no cache entry."""

import itertools
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from .cache import cache_folder, writing
from .record import Array

MOST_IN_MEMORY = 2**27  # bytes


def fits_in_memory(size: int) -> bool:
    """Whether each process of a run can hold this many bytes, and leave most of the memory free."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**33
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's, in cgroup v2 and v1
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path("/sys/fs/cgroup", limit).read_text()))
    return 4 * size * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= memory


def joined(parts: Iterable[bytes]) -> Array:
    """Flat uint8. A long one maps a nameless file in the cache, which goes with the last view of the array."""
    held, parts = bytearray(), iter(parts)
    for part in parts:
        held += part
        if len(held) > MOST_IN_MEMORY:
            break
    else:
        return np.frombuffer(held, np.uint8)
    with writing(folder := cache_folder()):
        # Not the system's temporary folder, which is often memory itself.
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    with file:
        chunks: Iterable[bytes | bytearray] = itertools.chain([held], parts)
        for chunk in chunks:
            with writing(folder):
                file.write(chunk)
                file.flush()
        return np.memmap(file, np.uint8, "r")
