"""The process group of one training call. It is not registered with torch, so the default group stays the program's."""

import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from . import rendezvous

_COMMAND_TIMEOUT = timedelta(hours=6)  # for rank 0 to validate or save; a process that dies is noticed at once
_GRADIENT_TIMEOUT = timedelta(minutes=30)


class ProcessGroup:
    """Collectives over gloo. Its connections close when it is dropped, which tells the other ranks."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self._store = rendezvous.meet(rank, world_size)
        self._gloo: Any = c10d.ProcessGroupGloo(self._store, rank, world_size, _COMMAND_TIMEOUT)
        self._nccl_groups = 0

    def close(self) -> None:
        self._gloo = None

    def flush(self) -> None:
        """Waits until all have what was sent, which a closing connection would discard."""
        with suppress(RuntimeError):  # a rank that is past this may have closed already
            self._gloo.barrier().wait()

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """The `value` of rank `source`."""
        is_source = self.rank == source
        pickled = bytearray(pickle.dumps(value) if is_source else b"")
        length = torch.tensor([len(pickled)], device="cpu")
        with _naming_lost_ranks():
            self._gloo.broadcast(length, source).wait()
            if not is_source:
                pickled = bytearray(int(length))
            self._gloo.broadcast(torch.frombuffer(pickled, dtype=torch.uint8), source).wait()
        return value if is_source else pickle.loads(pickled)

    def mean(self, values: list[float]) -> list[float]:
        """Of each value, over the ranks."""
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        with _naming_lost_ranks():
            self._gloo.allreduce([totals]).wait()
        return (totals / self.world_size).tolist()

    def require_same(self, own: Mapping[str, object]) -> None:
        """Raises on every rank unless all pass the same."""
        first, *others = [self.broadcast(own, source) for source in range(self.world_size)]
        self.flush()
        for rank, other in enumerate(others, 1):
            if keys := [key for key in first | other if first.get(key) != other.get(key)]:
                differences = "; ".join(
                    f"{key} is {first.get(key)!r} on rank 0 and {other.get(key)!r} on rank {rank}"
                    for key in (["model"] if "model" in keys else keys)
                )
                raise ValueError(
                    f"all processes train one model, so each must make the same call on all of the data, but "
                    f"{differences}. {rendezvous.ALONE_ADVICE}"
                )

    @contextmanager
    def summing_gradients(self, cuda: int | None) -> Iterator[Callable[[torch.Tensor], None]]:
        """Yields the all-reduce for `Trainer.step_together`: over gloo on the CPU, and NCCL on a GPU."""
        options = c10d.AllreduceOptions()
        options.timeout = _GRADIENT_TIMEOUT

        def over_gloo(gradient: torch.Tensor) -> None:
            with _naming_lost_ranks():
                self._gloo.allreduce([gradient], options).wait()

        if cuda is None:
            yield over_gloo
            return
        self._nccl_groups += 1
        store = c10d.PrefixStore(f"nccl{self._nccl_groups}", self._store)
        nccl: Any = c10d.ProcessGroupNCCL(store, self.rank, self.world_size, c10d.ProcessGroupNCCL.Options())
        try:
            yield lambda gradient: nccl.allreduce([gradient], options).wait()
        except BaseException:
            nccl.abort()  # `shutdown` would wait for ranks that may be gone
            raise
        nccl.shutdown()


@contextmanager
def _naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError("another process has left the training call, or is silent: its output says why") from error


# Weak, so that a call that fails drops its group, and the other ranks do not wait for it.
_latest: ContextVar[weakref.ref[ProcessGroup] | None] = ContextVar("process_group", default=None)


def join() -> ProcessGroup | None:
    """The group for a new training call, or None if this process trains alone."""
    rank, world_size = rendezvous.rank_and_world_size()
    if world_size == 1 or os.environ.get("PIXELRS_DISTRIBUTED") == "0":
        _latest.set(None)
        return None
    if abandoned := _current():  # a stored traceback can keep it alive
        abandoned.close()
    group = ProcessGroup(rank, world_size)
    _latest.set(weakref.ref(group))
    return group


def require_same_call(call: Mapping[str, object]) -> None:
    """Compares the options and fingerprints of the call in progress with those of the other ranks, if it has any."""
    if group := _current():
        group.require_same(call)


def _current() -> ProcessGroup | None:
    reference = _latest.get()
    return reference() if reference else None
