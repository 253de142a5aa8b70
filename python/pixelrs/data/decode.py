"""Many picture files into one array: in parallel, and through the disk cache unless the set is small."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

import numpy as np
import torch
from torch.distributed import is_torchelastic_launched
from tqdm.auto import tqdm

from .._stderr import STDERR
from . import pixel_files, sixteen_bit
from .arrays import stack
from .cache import Entry, writing
from .catalogue import Catalogue
from .filenames import suffix
from .form import Form
from .pixels import decode, is_grey, open_picture, samples_of
from .problems import Problems
from .record import Array, Data, Reading
from .tree import Tree

# A set below both is decoded straight into memory.
_CACHED_FROM_FILES = 500
_CACHED_FROM_BYTES = 32 * 2**20
_MAX_THREADS = 16
_SAMPLED_FILES = 64
_ALWAYS_8_BIT = (".jpg", ".jpeg", ".webp", ".bmp", ".gif")
_PNG_DEPTH_AT = 24


def decode_all(catalogue: Catalogue, names: Sequence[str], form: Form, part: object, progress: bool) -> Reading:
    """The images alone. Raises the catalogue's problems, and broken pictures.

    `part` says how `names` were picked from the tree, so that each split has a cache entry of its own.
    """
    tree = catalogue.tree
    identity = [tree.location.resolve(), form, part]
    state = [(name, tree.files[name].stamp(), catalogue.boxes.get(name)) for name in names]
    entry = Entry(identity, state, ".pixels")
    depth = None
    if not entry.path.exists() and any(_is_16_bit(tree, name) for name in names):
        depth = form.depth or _depth(tree, catalogue.pictures, progress)
        entry = Entry(identity, [*state, depth], ".pixels")
    images = None
    if not entry.path.exists():
        form = replace(form, channels=form.channels or (1 if _all_grey(tree, names) else 3), depth=depth)
        dtype = np.int32 if form.keeps_16_bit and (depth or 8) > 8 else np.uint8
        form = replace(form, keeps_16_bit=dtype is np.int32)

        def read(name: str) -> Array:
            return decode(tree.read(name), form, catalogue.boxes.get(name)).astype(dtype, copy=False)

        with closing(_decoded(read, names, form, catalogue.problems, progress)) as decoded:
            first = next(decoded)
            each = chain([first], decoded)
            if _is_small(tree, names) and first.nbytes * len(names) < _CACHED_FROM_BYTES:
                images = stack(each, form)
            else:
                _check_room(entry, 0 if form.keeps_sizes else first.nbytes * len(names))
                entry.fill(lambda file: pixel_files.write(file, each, len(names)))
    catalogue.problems.raise_any()
    images = pixel_files.mapped(entry.path, len(names)) if images is None else images
    return Reading(Data(images), depth, are_pictures=True, was_resized=_was_resized(tree, names, form))


def _was_resized(tree: Tree, names: Sequence[str], form: Form) -> bool:
    """By a sample, since a cached set's files are not opened otherwise."""
    sample = names[:: len(names) // _SAMPLED_FILES + 1] if form.size else []
    return any(open_picture(tree.read(name)).size[::-1] != form.size for name in sample)


def _check_room(entry: Entry, needed: int) -> None:
    with writing(entry.path.parent):
        if needed > shutil.disk_usage(entry.path.parent).free:
            raise OSError(f"the images need {needed / 1e9:.1f} GB, more than is free")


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
            bar = tqdm(futures, "Measuring images", len(names), leave=False, disable=not progress, delay=1, file=STDERR)
            for future in bar:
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
    read: Callable[[str], Array], names: Sequence[str], form: Form, problems: Problems, progress: bool
) -> Generator[Array, None, None]:
    """The images in order. Raises `problems` after the last, so a broken set is never kept."""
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
            form.check_size(name, image.shape, *first)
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
