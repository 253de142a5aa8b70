"""Holds back the signals that stop a process until its run is saved."""

import inspect
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Terminated(SystemExit):
    """Unwinds the stack before a signal ends the process. Its code is the status that a shell reports."""


class StopSignals:
    """Within the block, a signal waits for `deliver`, `interruptible` or the block's end. It then does what it would
    have done: it ends the process, raises `KeyboardInterrupt` or calls the program's own handler.

    A second Ctrl-C does not wait. A second SIGTERM does, since a scheduler and torchrun each send one.
    """

    def __init__(self) -> None:
        self.is_pending_elsewhere = False  # in another process of the group
        self._pending: set[int] = set()
        self._previous: dict[int, Any] = {}
        self._saved: str | None = None  # says what is saved, while nothing would be lost
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python lets no other set a handler
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if handler not in (signal.SIG_IGN, None):  # None was set outside Python, and cannot be put back
                    self._previous[number] = handler
                    signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._receive:  # the program may have set a new one since
                signal.signal(number, handler)
        for number in self._pending:
            if self._previous[number] is signal.SIG_DFL:
                signal.raise_signal(number)
        self.deliver()  # a container's first process survives a signal that has no handler, and exits here

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    @contextmanager
    def interruptible(self, saved: str) -> Iterator[None]:
        """For work that can be redone. `saved` becomes the message of a `KeyboardInterrupt`."""
        try:
            self._saved = saved
            self.deliver()
            yield
        finally:
            self._saved = None

    def deliver(self) -> None:
        for number in sorted(self._pending, reverse=True):
            handler = self._previous[number]
            if handler is signal.SIG_DFL:
                raise Terminated(128 + number)  # it stays pending, for the block's end
            self._pending.discard(number)
            if handler is signal.default_int_handler and self._saved:
                raise KeyboardInterrupt(self._saved)
            handler(number, inspect.currentframe())

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker, which has nothing to save
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        is_second_ctrl_c = number == signal.SIGINT and number in self._pending
        self._pending.add(number)
        if self._saved or is_second_ctrl_c:
            self.deliver()
