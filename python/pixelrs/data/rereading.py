"""Datasets whose items change from one reading to the next, as those with random transforms do."""

import random
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from .annotations import as_labels
from .read import Source, kind_of
from .record import Array, Data
from .rows import take

Read = Callable[[Source], Data]

_PROBED_ITEMS = 64


def is_dataset(source: object) -> bool:
    """Whether it may run code to give an item, and can be read again."""
    return kind_of(source) == "items" and not isinstance(source, Iterator | list | tuple | Image.Image)


@contextmanager
def seeded(source: object, *key: int) -> Iterator[None]:
    """While a Dataset is read, `key` fixes the generators of Python, NumPy and torch. The program's own are kept."""
    if not is_dataset(source):
        yield
        return
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # The length tells (1,) from (1, 0), and a seed of its own keeps each generator's numbers apart from the others'.
    seeds = np.random.SeedSequence([len(key), *key]).generate_state(3).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.default_generator.manual_seed(seeds[2])
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@dataclass
class Rereader:
    dataset: Any
    read: Read
    first: Data
    is_reproducible: bool = True  # false where it draws from a generator of its own
    captions: list[list[str]] | None = None  # the caller's own for each item, in place of the Dataset's
    _latest_pass: tuple[tuple[int, int], Data] | None = None

    @classmethod
    def of(cls, source: Any, first: Data, read: Read) -> "Rereader | None":
        """None unless the items of `source`, which `read` made `first` of, change."""
        if not is_dataset(source):
            return None
        rereader = cls(source, read, first)
        rows = np.linspace(0, len(first.images) - 1, _PROBED_ITEMS).astype(int)
        probe = rereader._probe(rows)
        if probe is None:
            return None
        if rereader.has_index:
            is_unchanged = _items(probe) == _items(take(first, rows))
        else:
            is_unchanged = set(_items(probe)) <= set(_items(first))  # a stream may only shuffle its items
        if is_unchanged:
            return None
        again = rereader._probe(rows)
        rereader.is_reproducible = again is not None and _items(again) == _items(probe)
        return rereader

    @property
    def has_index(self) -> bool:
        """Otherwise it is a stream, whose items may come in any order."""
        is_sequence = isinstance(self.dataset, Sized) and hasattr(self.dataset, "__getitem__")
        return is_sequence and not isinstance(self.dataset, IterableDataset)

    def require_order(self, what: str) -> None:
        """Of `what`, which the caller has given for each item in turn."""
        if not self.has_index:
            raise ValueError(f"{what} cannot follow a stream whose items change, and may come in any order")

    def rows(self, rows: Array, *, seed: int, step: int, epoch: int) -> Data:
        """As they read at one step of a run. A stream is read whole, once in each epoch."""
        data = self._rows(rows, seed, step, epoch)
        return data if self.captions is None else replace(data, captions=take(self.captions, rows))

    def _rows(self, rows: Array, seed: int, step: int, epoch: int) -> Data:
        if self.has_index:
            with seeded(self.dataset, seed, step, int(rows[0])):  # each process of a step has other rows
                return self._read(self.dataset[row] for row in rows.tolist())
        if self._latest_pass is None or self._latest_pass[0] != (seed, epoch):
            with seeded(self.dataset, seed, epoch):
                self._latest_pass = (seed, epoch), self._read(iter(self.dataset))
        whole = self._latest_pass[1]
        return take(whole, rows % len(whole.images))

    def _probe(self, rows: Array) -> Data | None:
        if self.has_index:
            return self.rows(rows, seed=0, step=2**63, epoch=0)
        with seeded(self.dataset, 1):
            items = islice(self.dataset, _PROBED_ITEMS)
            head = list(islice(items, 1))  # a stream may be used up
            return self._read(chain(head, items)) if head else None

    def _read(self, items: Iterable[object]) -> Data:
        data = self.read(items)
        if self.first.labels is not None and data.labels is None and data.captions:
            # The whole set's strings are short enough to be class names, though these few are not.
            return replace(data, labels=as_labels([texts[0] for texts in data.captions], len(data.images)))
        return data


def _items(data: Data) -> list[int]:
    """A hash of each."""
    labels = [None] * len(data.images) if data.labels is None else data.labels.tolist()
    captions = map(tuple, data.captions or [[]] * len(data.images))
    return [hash((image.tobytes(), *rest)) for image, *rest in zip(data.images, labels, captions, strict=True)]
