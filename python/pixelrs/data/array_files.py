"""One array from a `.npy` or an idx file."""

import gzip
import math
from typing import IO

import numpy as np

from .filenames import suffix
from .problems import naming
from .record import Array
from .spool import fits_in_memory, joined
from .tree import DiskFile, File

MAX_IDX_BYTES = 2**34
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_array(file: File) -> Array:
    with naming(file.path), file.open() as content:
        if suffix(file.path) != ".npy":
            return _idx(gzip.GzipFile(fileobj=content) if suffix(file.path) == ".gz" else content)
        if not isinstance(file, DiskFile):
            return _npy(content)
        mapped = np.lib.format.open_memmap(file.path, mode="r")  # checks the length, and refuses object arrays
        # Saving over a mapped file kills the process that reads it.
        return np.lib.format.read_array(content, allow_pickle=False) if fits_in_memory(mapped.nbytes) else mapped


def _npy(file: IO[bytes]) -> Array:
    """From inside an archive, where it cannot be mapped as it lies."""
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("Object arrays could run code when loaded: save numbers or strings")
    flat = joined(iter(lambda: file.read(2**22), b""))
    if len(flat) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"its length does not fit its shape {shape}; save it again")
    return flat.view(dtype).reshape(shape, order="F" if is_fortran else "C")


def _idx(file: IO[bytes] | gzip.GzipFile) -> Array:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError("not an idx file; if it is compressed, end its name in .gz")
    shape = tuple(int.from_bytes(file.read(4)) for _ in range(magic[3]))
    dtype = np.dtype(_IDX_TYPES[magic[2]])
    expected = math.prod(shape) * dtype.itemsize
    if expected > MAX_IDX_BYTES:
        raise ValueError(f"its shape {shape} is over the limit of {MAX_IDX_BYTES:,} bytes")
    content = file.read(expected + 1)
    if len(content) != expected:
        raise ValueError(f"its length does not fit its shape {shape}; fetch it again")
    return np.frombuffer(content, dtype).reshape(shape).copy()
