"""Timing contestants against each other, and the machine's arithmetic rate."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.nn import functional

from pixelrs import _native

Work = Callable[[], object]
Name = TypeVar("Name")

PRECISIONS = ("bf16", "fp32") if _native.CPU_PREFERS_BF16 else ("fp32",)  # fastest first
_LEAST_TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Settings:
    compiled: bool = False
    quick: bool = False

    @property
    def tuned_rivals(self) -> list[str]:
        return ["Tuned", "Compiled"] if self.compiled else ["Tuned"]

    def scaled(self, count: int) -> int:
        """A number of images, which a quick run cuts to a sixteenth."""
        return max(count // 16, min(count, 2)) if self.quick else count

    def race(self, contestants: Mapping[Name, Work], rounds: int = 5) -> dict[Name, float]:
        """Median seconds after a warm-up. Contestants take turns, so that a drift in speed affects them alike."""
        for work in contestants.values():
            work()
        times: dict[Name, list[float]] = {name: [] for name in contestants}
        for _ in range(1 if self.quick else rounds):
            for name, work in contestants.items():
                times[name] += _turn(work)
        return {name: statistics.median(each) for name, each in times.items()}

    def race_variants(self, contestants: Mapping[Name, Sequence[Work]], rounds: int = 5) -> dict[Name, float]:
        """Each contestant enters several ways of doing the work, and its fastest one counts."""
        entries = {(name, index): work for name, works in contestants.items() for index, work in enumerate(works)}
        took = self.race(entries, rounds)
        return {name: min(took[name, index] for index in range(len(works))) for name, works in contestants.items()}


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _turn(work: Work) -> list[float]:
    """Short work is repeated, since its first run finds the caches full of another contestant's data."""
    times = [seconds(work)]
    while sum(times) < _LEAST_TURN_SECONDS:
        times.append(seconds(work))
    return times


@functools.cache
def peak_rate(precision: str) -> float:
    """Multiply-adds a second: the best of several runs of a large matrix product and a large convolution."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(1536, 1536, dtype=dtype)
    images = torch.randn(8, 32, 32, 256, dtype=dtype).movedim(3, 1)
    kernel = torch.randn(256, 3, 3, 256, dtype=dtype).movedim(3, 1)
    probes: list[tuple[int, Work]] = [
        (len(matrix) ** 3, lambda: matrix @ matrix),
        (8 * 30 * 30 * kernel.numel(), lambda: functional.conv2d(images, kernel)),
    ]
    return max(multiply_adds / seconds(work) for multiply_adds, work in probes for _ in range(6))
