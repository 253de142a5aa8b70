"""Many picture files into one array: in parallel, and through the disk cache unless the set is small."""

import math
import os
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import BinaryIO

import numpy as np
import torch
from torch.distributed import is_torchelastic_launched
from tqdm.auto import tqdm

from .._stderr import STDERR
from .cache import Entry
from .form import Form, check_sides, mixed_sizes
from .pixels import Box, decode, is_grey, open_picture
from .problems import Problems
from .record import Array
from .tree import Tree

# A set below both is decoded straight into memory.
_CACHED_FROM_FILES = 500
_CACHED_FROM_BYTES = 32 * 2**20
_MAX_THREADS = 16


def decode_all(
    tree: Tree,
    names: Sequence[str],
    boxes: Mapping[str, Box],
    form: Form,
    part: object,
    problems: Problems,
    progress: bool,
) -> Array:
    """`[N,H,W,C]` uint8. Raises `problems`, with the broken pictures added, if there are any.

    `part` says how `names` were picked from the tree, so that each split has a cache entry of its own.
    """
    state = ((name, tree.stamp(name), boxes.get(name)) for name in names)
    entry = Entry([tree.location.resolve(), form, part], state, ".npy")
    if not entry.path.exists():
        form = Form(form.size, form.channels or (1 if _all_grey(tree, names) else 3))

        def read(name: str) -> Array:
            return decode(tree.read(name), form, boxes.get(name))

        with closing(_decoded(read, names, problems, progress)) as images:
            first = next(images)
            if (
                len(names) < _CACHED_FROM_FILES
                and max(first.nbytes * len(names), sum(tree.stamp(name)[0] for name in names)) < _CACHED_FROM_BYTES
            ):
                return np.stack([first, *images])
            entry.fill(lambda file: _write(file, entry, first, images, len(names)))
    problems.raise_any()
    try:
        mapped: Array = np.load(entry.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        raise ValueError(f"the cache file {entry.path} is damaged: delete it") from None
    return mapped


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
    # torchrun gives each process one thread, but only one of them decodes.
    threads = min(_MAX_THREADS, os.cpu_count() or 1 if is_torchelastic_launched() else torch.get_num_threads())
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
    if math.prod(shape) > shutil.disk_usage(entry.path.parent).free:
        raise OSError(f"images of shape {shape} need {math.prod(shape) / 1e9:.1f} GB, more than is free")
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    file.write(first.tobytes())
    for image in rest:
        file.write(image.tobytes())
