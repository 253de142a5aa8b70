"""Peak resident memory, measured in a fresh process. It is read from /proc, so it needs Linux."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PROCESS = Path("/proc/self")
IS_MEASURABLE = (_PROCESS / "clear_refs").exists()


def in_fresh_process(work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Freed memory of earlier work would otherwise be reused unseen."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args, **kwargs).result()


def reset_peak() -> int:
    """Lowers the recorded peak to the bytes that are resident now, and returns those."""
    (_PROCESS / "clear_refs").write_text("5")
    return peak()


def peak() -> int:
    """In bytes. Unlike `getrusage`, this does not inherit the parent's peak."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", (_PROCESS / "status").read_text())
    return int(kilobytes) * 1024
