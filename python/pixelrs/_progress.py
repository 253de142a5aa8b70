"""Progress bars over a share of the work, and lines of text beside them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from ._stderr import STDERR

Report = Callable[[float], None]  # is told the share of some work that is done


def say(line: str) -> None:
    tqdm.write(line, file=STDERR)


def bar(
    description: str, *, enabled: bool = True, done: float = 0.0, delay: float = 0.0, may_slow_down: bool = False
) -> "tqdm[Any]":
    """Counts from `done` to 1. With a `delay`, it appears only for slow work and then clears itself."""
    remaining = "at least {remaining}" if may_slow_down else "{remaining}"
    return tqdm(
        desc=description,
        total=1.0,
        initial=done,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<" + remaining + "{postfix}",
        disable=not enabled,
        delay=delay,
        leave=not delay,
        file=STDERR,
        dynamic_ncols=True,  # tqdm measures the terminal by itself only for sys.stderr
    )


def advance(shown: "tqdm[Any]", share: float) -> None:
    shown.update(min(share, 1.0) - shown.n)


@contextmanager
def reporting(description: str, enabled: bool = True) -> Iterator[Report]:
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


def part_of(report: Report, index: int, count: int) -> Report:
    """The callback for one of `count` equal parts of the work."""
    return lambda share: report((index + share) / count)
