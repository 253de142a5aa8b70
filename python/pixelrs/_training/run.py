"""The options that every trainer takes."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Self

from .._arguments import Device, cuda_index, number, precision_on, to_json, whole
from . import team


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
    shard: dict[str, int]  # this process's rank, and the count of processes

    @classmethod
    def checked(
        cls,
        epochs: float | None,
        steps: int | None,
        minutes: float | None,
        batch_size: int | None,
        lr: float | None,
        seed: int,
        device: Device,
        precision: str,
        progress: bool,
    ) -> Self:
        budgets = {"epochs": epochs, "steps": steps, "minutes": minutes}
        budget = {
            unit: (whole if unit == "steps" else number)(unit, amount)
            for unit, amount in budgets.items()
            if amount is not None
        }
        if len(budget) > 1:
            raise ValueError(f"give one budget, not {' and '.join(budget)}")
        cuda, (rank, count) = cuda_index(device), team.place()
        if count > 1 and cuda is not None and ":" not in str(device):
            cuda = cuda_index(f"cuda:{os.environ.get('LOCAL_RANK', cuda)}")
        return cls(
            budget or None,
            None if batch_size is None else whole("batch_size", batch_size, count),
            None if lr is None else number("lr", lr),
            whole("seed", seed, 0, 2**64 - 1),
            cuda,
            precision_on(cuda, precision),
            bool(progress) and rank == 0,
            precision,
            {"rank": rank, "count": count},
        )

    def share(self, share: float) -> Self:
        """The same run with a share of its budget."""
        budget = {
            unit: max(1, math.floor(amount * share + 0.5)) if unit == "steps" else amount * share
            for unit, amount in (self.budget or {}).items()
        }
        return dataclasses.replace(self, budget=budget or None)

    def for_rust(self) -> str:
        return to_json({key: value for key, value in vars(self).items() if key not in ("progress", "asked_precision")})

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
