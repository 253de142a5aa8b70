"""The shared options of one call, checked."""

import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self, TypeVar, cast

from .._arguments import number, whole
from .._devices import cuda_index, own_gpu, precision_on
from . import process_group, rendezvous
from .options import Callback, RunOptions, with_defaults
from .process_group import ProcessGroup

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """Checked options. What is None, the recipe chooses."""

    budget: dict[str, float] | None  # one of epochs, steps or minutes
    batch_size: int | None
    lr: float | None
    seed: int
    cuda: int | None
    precision: str
    progress: bool
    asked_precision: str
    validation: object
    callback: Callback | None
    out: str | os.PathLike[str] | None
    group: ProcessGroup | None  # None where this process trains alone
    call_share: float = 1.0  # of the whole call's budget, where this is one of its phases
    finished_shares: list[float] = field(default_factory=list)  # of the phases so far, which all hold this one list

    @classmethod
    def checked(cls, given: RunOptions) -> Self:
        """Begins a call. The processes of a job meet here, before reading data can set them far apart."""
        group = process_group.join()
        options = SimpleNamespace(**with_defaults(given))
        budgets = {"epochs": options.epochs, "steps": options.steps, "minutes": options.minutes}
        budget = {
            unit: (whole if unit == "steps" else number)(unit, amount)
            for unit, amount in budgets.items()
            if amount is not None
        }
        if len(budget) > 1:
            raise ValueError(f"give one budget, not {' and '.join(budget)}")
        if options.callback is not None and not callable(options.callback):
            raise TypeError(f"callback must be a function of a row and a model, not {options.callback!r:.80}")
        cuda = cuda_index(options.device)
        _, world_size = rendezvous.rank_and_world_size()  # processes that train alone also take a GPU each
        if world_size > 1 and cuda is not None and ":" not in str(options.device):
            cuda = own_gpu(int(os.environ.get("LOCAL_RANK", cuda)))
        least_batch = group.world_size if group else 1
        return cls(
            budget=budget or None,
            batch_size=None if options.batch_size is None else whole("batch_size", options.batch_size, least_batch),
            lr=None if options.lr is None else number("lr", options.lr),
            seed=whole("seed", options.seed, 0, 2**64 - 1),
            cuda=cuda,
            precision=precision_on(cuda, options.precision),
            asked_precision=options.precision,
            progress=bool(options.progress) and (group is None or group.rank == 0),
            validation=options.validation,
            callback=options.callback,
            out=options.out,
            group=group,
        )

    @property
    def shard(self) -> dict[str, int]:
        """This process's rank, and the count of processes that share each batch."""
        return {"rank": self.group.rank, "count": self.group.world_size} if self.group else {"rank": 0, "count": 1}

    def on_rank_0(self, work: Callable[[], T]) -> T:
        """Gives every rank the result or the error of `work`. Only rank 0 need see the run folder."""
        if self.group is None:
            return work()
        outcome: T | Exception | None = None
        if self.group.rank == 0:
            try:
                outcome = work()
            except Exception as error:
                outcome = error
        outcome = self.group.broadcast(outcome)
        self.group.flush()
        if isinstance(outcome, Exception):
            raise outcome
        return cast(T, outcome)

    def share(self, share: float) -> Self:
        """The same run with a share of its budget."""
        budget = {
            unit: max(1, math.floor(amount * share + 0.5)) if unit == "steps" else amount * share
            for unit, amount in (self.budget or {}).items()
        }
        return dataclasses.replace(self, budget=budget or None, call_share=self.call_share * share)

    def for_rust(self) -> dict[str, Any]:
        names = ("budget", "batch_size", "lr", "seed", "cuda", "precision", "shard")
        return {name: getattr(self, name) for name in names}

    def identity(self) -> dict[str, object]:
        """What must stay the same for a run to resume. Defaults differ between a CPU and a GPU."""
        device = "cpu" if self.cuda is None else "cuda"
        return {
            "budget": self.budget,
            "batch_size": self.batch_size,
            "lr": self.lr,
            "seed": self.seed,
            "device": device,
            "processes": self.shard["count"] if self.batch_size is None else None,  # they set the default batch
            "precision": self.asked_precision,  # as asked, so that "auto" can resume on another processor
        }
