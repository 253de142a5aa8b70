"""Progress bars over a share of the work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def bar(description: str, *, enabled: bool = True, done: float = 0.0, delay: float = 0.0) -> "tqdm[Any]":
    """Counts from `done` to 1. With a `delay`, it appears only for slow work and then clears itself."""
    return tqdm(
        desc=description, total=1.0, initial=done, bar_format=_FORMAT, disable=not enabled, delay=delay, leave=not delay
    )


def advance(shown: "tqdm[Any]", share: float) -> None:
    shown.update(min(share, 1.0) - shown.n)


@contextmanager
def reporting(description: str, enabled: bool = True) -> Iterator[Callable[[float], None]]:
    """The callback of a native call. Quick calls never use it, and so never pay for a bar."""
    shown: list[tqdm[Any]] = []

    def report(share: float) -> None:
        if not shown:
            shown.append(bar(description, enabled=enabled, delay=0.9))
        advance(shown[0], share)

    try:
        yield report
    finally:
        for each in shown:
            each.close()


def part_of(report: Callable[[float], None], index: int, count: int) -> Callable[[float], None]:
    """The callback for one of `count` equal parts of the work."""
    return lambda share: report((index + share) / count)
