"""A call's training and held-out examples: those that `validation` names, or else some that the run sets aside."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np

from ..data import Data
from ..data.record import Array
from ..data.rereading import Read, Rereader, seeded
from ..data.rows import take
from .folder import stored_call
from .phase import Columns, Feed
from .run import Run

T = TypeVar("T")

_WATCHED_FROM_EPOCHS = 4.0
_HELD_SHARE = 0.1
_MOST_HELD = 500
_LEAST_HELD_READINGS = 64  # of a Dataset whose items change


@dataclass(frozen=True)
class Sets:
    whole: Data
    training: Data
    held: Data | None = None
    held_condition: Any = None  # from `validation=(data, condition)`
    rows: tuple[Array, Array] | None = None  # of `training` and of `held`, where both are parts of `whole`
    set_aside: int | None = None  # the count of examples, where the run itself holds them out
    rereader: Rereader | None = None

    @classmethod
    def named_by(cls, validation: Any, data: Data, read: Read, rereader: Rereader | None = None) -> Self:
        """`validation` is a share of the examples, other data, a pair of other data and its condition, or neither."""
        sets = cls(data, data, rereader=rereader)
        count = len(data.images)
        if validation is None or validation is False:
            return sets
        if isinstance(validation, Real):
            held = max(1, round(float(validation) * count)) if 0 < float(validation) < 1 else count
            if held >= count:
                raise ValueError(
                    f"validation={validation} must be a share between 0 and 1 that leaves some of {count} images"
                )
            if rereader and not rereader.has_index:
                raise ValueError("no share can be held out of a stream whose items change: pass other data")
            return sets._without(_shuffled(count)[:held])
        is_pair = isinstance(validation, tuple) and len(validation) == 2
        source, condition = validation if is_pair else (validation, None)
        with seeded(source):
            other = read(source)
        if isinstance(source, str | os.PathLike) and _are_equal(data.images, other.images):
            raise ValueError(f"{source} has no splits, so it is the training data: try validation=0.1")
        return replace(sets, held=other, held_condition=condition)

    def watched(
        self,
        kind: str,
        run: Run,
        epochs: float,
        *,
        taught: Callable[[], Sequence[Collection[object]]] | None = None,
        least: int = 1,
    ) -> Self:
        """Where `validation` is left open and the run will see each example for `epochs`, sets some aside.

        Args:
            taught: Gives each example's class or words. The last example of one is never held out.
            least: Fewer than these would say nothing.
        """
        if not self.wants_watching(kind, run, epochs):
            return self
        total = len(self.whole.images)
        wanted = min(int(total * _HELD_SHARE), _MOST_HELD)
        rows = _dispensable(taught() if taught else [()] * total, wanted) if wanted else []
        return self if len(rows) < least else replace(self._without(np.array(rows)), set_aside=len(rows))

    def wants_watching(self, kind: str, run: Run, epochs: float) -> bool:
        """A run that has begun goes on as it began."""
        if run.validation is not None or (self.rereader and not self.rereader.has_index):
            return False
        stored = stored_call(kind, run)
        return bool(stored.get("held_out")) if stored else epochs >= _WATCHED_FROM_EPOCHS

    def parts(self, values: T) -> tuple[T, T | None]:
        """Of values for the whole set: those of the training examples, and those of any held out of it."""
        return (values, None) if self.rows is None else (take(values, self.rows[0]), take(values, self.rows[1]))

    def identified(self, values: T) -> T:
        """The part of the whole set's values by which a run folder knows its call."""
        return values if self.set_aside or self.rows is None else take(values, self.rows[0])

    def inputs(self, held: object) -> dict[str, object]:
        """The data, and `held` for its validation data, as a run folder knows them."""
        if self.rereader and not self.rereader.is_reproducible:
            sizes = [len(self.training.images), *self.whole.images[0].shape[2:]]
            return {"data": sizes, "validation": None if self.rows else held}
        return {"data": self.whole if self.set_aside else self.training, "validation": None if self.set_aside else held}

    def feed(self, seed: int, columns: Callable[[Data], Columns]) -> Feed | None:
        """What gives a trainer each batch afresh, if the examples change."""
        if self.rereader is None:
            return None
        return lambda batch, step, epoch: columns(self.reread(batch, seed, step, epoch))

    def reread(self, rows: Array, seed: int, step: int, epoch: int) -> Data:
        """Some of the training examples of a Dataset that changes."""
        assert self.rereader
        return self.rereader.rows(rows if self.rows is None else self.rows[0][rows], seed=seed, step=step, epoch=epoch)

    def _without(self, held: Array) -> Self:
        kept = np.setdiff1d(np.arange(len(self.whole.images)), held)
        held = np.sort(held)
        if self.rereader:
            held = np.tile(held, -(-_LEAST_HELD_READINGS // len(held)))
        data = self.rereader.rows(held, seed=0, step=2**63, epoch=0) if self.rereader else take(self.whole, held)
        return replace(self, training=take(self.whole, kept), held=data, rows=(kept, held))


def words_of(data: Data) -> list[set[str]]:
    return [set(re.findall(r"\w+", " ".join(texts).casefold())) for texts in data.captions or []]


def _shuffled(count: int) -> Array:
    """Data often comes sorted by class. The order ignores the seed, so that runs can be compared."""
    return np.random.default_rng(0).permutation(count)


def _dispensable(taught: Sequence[Collection[object]], most: int) -> list[int]:
    """Stored runs depend on this choice."""
    left = Counter(lesson for lessons in taught for lesson in lessons)
    rows: list[int] = []
    for row in _shuffled(len(taught)).tolist():
        if len(rows) < most and all(left[lesson] > 1 for lesson in taught[row]):
            rows.append(row)
            left.subtract(taught[row])
    return rows


def _are_equal(images: Array, others: Array) -> bool:
    return len(images) == len(others) and all(map(np.array_equal, images, others))
