"""Data-parallel training under `torchrun`. The first process runs the loop and alone touches files; the others do as
it says. Every step, each process takes its part of the batch, and the gradients are summed."""

import atexit
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .._extension import native
from .._model import arrays_of

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # for the first process to validate or save; torchrun reports a death at once


def place() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if not dist.is_torchelastic_launched():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@functools.cache
def _groups(backend: str) -> tuple[Any, Any]:
    """For orders, and for gradients. They are separate from any group that the program uses itself."""
    if not dist.is_initialized():
        # A restarted job meets in the same store, where the addresses of its dead processes still stand.
        store, rank, count = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        prefix = f"pixelrs{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        attempt = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=attempt, rank=rank, world_size=count)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.new_group(backend="gloo", timeout=_PATIENCE), dist.new_group(backend=backend)


@dataclass
class SharedTrainer:
    """Stands in for the first process's trainer, and has the others repeat the calls that concern them."""

    trainer: native.Trainer
    cuda: int | None

    def __post_init__(self) -> None:
        self._orders, self._gradients = _groups("gloo" if self.cuda is None else "nccl")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trainer, name)

    def step(self, spent: float) -> None:
        self._order("_step", spent)

    def take_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = self._order("_mean_metrics")
        return metrics

    def resume(self, state: native.Checkpoint) -> None:
        self._order("_resume", *state.describe()[:2], arrays_of(state))

    def lead(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first process alone. Every process gets its result or its exception."""
        if dist.get_rank() > 0:
            with _ignoring_interrupts():
                while (order := self._broadcast(None))[0] not in ("return", "raise"):
                    getattr(self, order[0])(*order[1:])
            if order[0] == "raise":
                raise order[1]
            result: T = order[1]
            return result
        try:
            result = work()
        except BaseException as error:
            with suppress(RuntimeError):  # the others may be gone
                self._broadcast(("raise", error))
            raise
        self._broadcast(("return", result))
        return result

    def _broadcast(self, message: Any) -> Any:
        box = [message]
        dist.broadcast_object_list(box, 0, self._orders)
        return box[0]

    def _order(self, name: str, *arguments: Any) -> Any:
        self._broadcast((name, *arguments))
        return getattr(self, name)(*arguments)

    def _step(self, spent: float) -> None:
        def all_reduce(gradient: Any) -> None:
            shared = (
                torch.from_numpy(np.asarray(gradient))
                if self.cuda is None
                else torch.as_tensor(gradient, device=self.cuda)
            )
            dist.all_reduce(shared, group=self._gradients)

        self.trainer.step_together(spent, all_reduce)

    def _mean_metrics(self) -> dict[str, float]:
        metrics = self.trainer.take_metrics()
        totals = torch.tensor(list(metrics.values()), dtype=torch.float64)
        dist.all_reduce(totals, group=self._orders)
        return dict(zip(metrics, (totals / dist.get_world_size()).tolist(), strict=True))

    def _resume(self, kind: str, config: str, arrays: dict[str, Any]) -> None:
        self.trainer.resume(native.Checkpoint(kind, config, arrays))


@contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    """Ctrl-C reaches every process, and the first needs the others to finish its step."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
