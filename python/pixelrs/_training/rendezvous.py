"""How the processes of a job find each other at the start of a training call."""

import functools
import os
import secrets
import time
from collections.abc import Callable

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from .._progress import say

ALONE_ADVICE = "To let each process train alone, set the environment variable PIXELRS_DISTRIBUTED=0"
_PROMPT_SECONDS = 10.0
_TIMEOUT_SECONDS = 1800.0  # as torch's own
_POLL_SECONDS = 0.02


def rank_and_world_size() -> tuple[int, int]:
    """In the program's own process group, or else in torchrun's job."""
    if not dist.is_available():
        return 0, 1
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if dist.is_torchelastic_launched():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def meet(rank: int, world_size: int) -> Store:
    """Waits for every rank, and returns an empty store that they share.

    The job's store outlives calls and restarts, and no count of those is the same on all nodes. So rank 0 names the
    meeting at random, and each other rank believes only an answer to a random ticket of its own.
    """
    job_store = dist.distributed_c10d._get_default_store() if dist.is_initialized() else _torchrun_store()
    store = PrefixStore("pixelrs", job_store)
    meeting = _host(store, world_size) if rank == 0 else _attend(store, rank)
    return PrefixStore(f"{meeting}/group", store)


@functools.cache
def _torchrun_store() -> Store:
    """Kept, because rank 0 is its server where torchrun's agent is not."""
    store: Store = next(dist.rendezvous("env://"))[0]  # type: ignore[attr-defined]
    return store


def _host(store: Store, world_size: int) -> str:
    meeting = secrets.token_hex(8)
    store.set("meeting", meeting)
    seats = {rank: f"{meeting}/{rank}" for rank in range(1, world_size)}
    # A program with a group of its own often makes a call on rank 0 only, and has a barrier for when it means all.
    _wait_for(
        lambda: [rank for rank, seat in seats.items() if not store.check([seat])],
        hopeless=list(seats) if dist.is_initialized() else None,
    )
    for seat in seats.values():
        store.set(store.get(seat).decode(), meeting)
    return meeting


def _attend(store: Store, rank: int) -> str:
    ticket = secrets.token_hex(8)

    def absent() -> list[int]:
        if store.check(["meeting"]):  # it may be an old one, which never answers
            store.set(f"{store.get('meeting').decode()}/{rank}", ticket)
        return [] if store.check([ticket]) else [0]

    _wait_for(absent)
    return store.get(ticket).decode()


def _wait_for(absent: Callable[[], list[int]], hopeless: list[int] | None = None) -> None:
    """Polls until no rank is absent. Gives up early if the absent ones are the `hopeless` ones."""
    began = time.monotonic()
    has_said = False
    while ranks := absent():
        waited = time.monotonic() - began
        if waited >= _TIMEOUT_SECONDS or (waited >= _PROMPT_SECONDS and ranks == hopeless):
            late_advice = "If they are only late, call torch.distributed.barrier() first. " * dist.is_initialized()
            raise RuntimeError(
                f"all processes train together, but ranks {ranks} did not make this call within {waited:.0f} s. "
                f"{late_advice}{ALONE_ADVICE}"
            )
        if waited >= _PROMPT_SECONDS and not has_said:
            say(f"waiting for ranks {ranks}, since all processes train together. {ALONE_ADVICE}")
            has_said = True
        time.sleep(_POLL_SECONDS)
