"""Standard error, as a stream whose loss never ends the work that reports to it."""

import errno
import os
import sys
from contextlib import suppress
from typing import Any, TextIO, cast

_GONE_FOR_GOOD = (errno.EPIPE, errno.EBADF, errno.EIO)  # a pipe's reader, the descriptor, a terminal


class _Stderr:
    """Follows `sys.stderr`, which a program may replace, close or set to None."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        if sys.stderr is None:
            return
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _GONE_FOR_GOOD:
                _discard_output()

    def flush(self) -> None:
        """`write` has flushed."""


def _discard_output() -> None:
    """Python flushes stderr again at exit, and a failure there turns the exit status into 120."""
    with suppress(OSError, ValueError):
        descriptor = sys.stderr.fileno()
        null = os.open(os.devnull, os.O_WRONLY)
        if null != descriptor:  # it takes the place of a closed one by itself
            os.dup2(null, descriptor)
            os.close(null)


STDERR = cast(TextIO, _Stderr())
