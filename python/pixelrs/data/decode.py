"""Many picture files into one array: in parallel, and through the disk cache unless the set is small."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import torch
from torch.distributed import is_torchelastic_launched
from tqdm.auto import tqdm

from .._stderr import STDERR
from . import sixteen_bit
from .cache import Entry
from .catalogue import Catalogue
from .filenames import suffix
from .form import Form, check_sides, mixed_sizes
from .pixels import decode, is_grey, open_picture, samples_of
from .problems import Problems
from .record import Array
from .tree import Tree

# A set below both is decoded straight into memory.
_CACHED_FROM_FILES = 500
_CACHED_FROM_BYTES = 32 * 2**20
_MAX_THREADS = 16
_ALWAYS_8_BIT = (".jpg", ".jpeg", ".webp", ".bmp", ".gif")
_PNG_DEPTH_AT = 24


def decode_all(
    catalogue: Catalogue, names: Sequence[str], form: Form, part: object, progress: bool
) -> tuple[Array, int | None]:
    """`[N,H,W,C]`, and the depth of any 16-bit pictures. Raises the catalogue's problems, and broken pictures.

    `part` says how `names` were picked from the tree, so that each split has a cache entry of its own.
    """
    tree = catalogue.tree
    identity = [tree.location.resolve(), form, part]
    state = [(name, tree.files[name].stamp(), catalogue.boxes.get(name)) for name in names]
    entry = Entry(identity, state, ".npy")
    depth = None
    if not entry.path.exists() and any(_is_16_bit(tree, name) for name in names):
        depth = form.depth or _depth(tree, catalogue.pictures, progress)
        entry = Entry(identity, [*state, depth], ".npy")
    if not entry.path.exists():
        form = replace(form, channels=form.channels or (1 if _all_grey(tree, names) else 3), depth=depth)
        dtype = np.int32 if form.keeps_16_bit and (depth or 8) > 8 else np.uint8
        form = replace(form, keeps_16_bit=dtype is np.int32)

        def read(name: str) -> Array:
            return decode(tree.read(name), form, catalogue.boxes.get(name)).astype(dtype, copy=False)

        with closing(_decoded(read, names, catalogue.problems, progress)) as images:
            first = next(images)
            if _is_small(tree, names) and first.nbytes * len(names) < _CACHED_FROM_BYTES:
                return np.stack([first, *images]), depth
            entry.fill(lambda file: _write(file, entry, first, images, len(names)))
    catalogue.problems.raise_any()
    try:
        mapped: Array = np.load(entry.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise ValueError(f"the cache file {entry.path} is damaged: delete it") from None
    return mapped, depth


def _is_small(tree: Tree, names: Sequence[str]) -> bool:
    return len(names) < _CACHED_FROM_FILES and sum(map(tree.size, names)) < _CACHED_FROM_BYTES


def _is_16_bit(tree: Tree, name: str) -> bool:
    """Most files show at their start that they are not."""
    with suppress(Exception):  # decoding reports it
        start = b"" if suffix(name) in _ALWAYS_8_BIT else tree.files[name].read(_PNG_DEPTH_AT + 1)
        if start and not (start.startswith(b"\x89PNG") and start[_PNG_DEPTH_AT] < 16):
            return sixteen_bit.is_16_bit(open_picture(tree.read(name)))
    return False


def _depth(tree: Tree, names: Sequence[str], progress: bool) -> int:
    """The bits that the 16-bit pictures among `names` use. Those are all the splits, so that they share one scale."""

    def highest(name: str) -> Array:
        return np.asarray(samples_of(tree.read(name)).max() if _is_16_bit(tree, name) else 0)

    def measure() -> int:
        depth = 8
        with ThreadPoolExecutor(_threads()) as pool:
            futures = _ahead(pool, highest, names, 4 * _threads())
            for future in tqdm(futures, "Measuring images", len(names), leave=False, disable=not progress, delay=1):
                depth = max(depth, sixteen_bit.depth_of(0 if future.exception() else int(future.result())))
                if depth == 16:
                    break
        return depth

    def write(file: BinaryIO) -> None:
        file.write(bytes([measure()]))

    if _is_small(tree, names):
        return measure()
    entry = Entry([tree.location.resolve(), "depth"], ((name, tree.files[name].stamp()) for name in names), ".depth")
    return entry.fill(write).read_bytes()[0]


def _threads() -> int:
    # torchrun gives each process one thread, but only one of them decodes.
    return min(_MAX_THREADS, os.cpu_count() or 1 if is_torchelastic_launched() else torch.get_num_threads())


def _all_grey(tree: Tree, names: Sequence[str]) -> bool:
    for name in names:
        with suppress(Exception):  # decoding reports it
            if not is_grey(open_picture(tree.read(name))):
                return False
    return True


def _decoded(
    read: Callable[[str], Array], names: Sequence[str], problems: Problems, progress: bool
) -> Generator[Array, None, None]:
    """Images of one shape, in order. Raises `problems` after the last, so a broken set is never kept."""
    first: tuple[str, tuple[int, ...]] | None = None
    threads = _threads()
    with ThreadPoolExecutor(threads) as pool:
        futures = _ahead(pool, read, names, 4 * threads)
        bar = tqdm(futures, "Reading images", len(names), leave=False, disable=not progress, delay=1, file=STDERR)
        for future, name in zip(bar, names, strict=True):
            if error := future.exception():  # Pillow's decoders raise many types
                problems.add("Broken images", f"{name}: {str(error) or type(error).__name__}")
                continue
            image = future.result()
            first = first or (name, image.shape)
            check_sides(*image.shape[:2])
            if image.shape != first[1]:
                raise mixed_sizes(*first, name, image.shape)
            yield image
    problems.raise_any()


def _ahead(
    pool: ThreadPoolExecutor, read: Callable[[str], Array], names: Sequence[str], depth: int
) -> Iterator[Future[Array]]:
    """Unlike `pool.map`, holds at most `depth` results, so memory stays flat and Ctrl-C is quick."""
    pending: deque[Future[Array]] = deque()
    for name in names:
        pending.append(pool.submit(read, name))
        if len(pending) == depth:
            yield pending.popleft()
    yield from pending


def _write(file: BinaryIO, entry: Entry, first: Array, rest: Iterator[Array], count: int) -> None:
    """Plain writes: through a memory map, a full disk would kill the process."""
    shape = (count, *first.shape)
    needed = count * first.nbytes
    if needed > shutil.disk_usage(entry.path.parent).free:
        raise OSError(f"images of shape {shape} need {needed / 1e9:.1f} GB, more than is free")
    np.lib.format.write_array_header_1_0(file, {"descr": first.dtype.str, "fortran_order": False, "shape": shape})
    file.write(first.tobytes())
    for image in rest:
        file.write(image.tobytes())
