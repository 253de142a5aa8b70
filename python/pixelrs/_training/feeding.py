"""Training on examples that are read afresh for every step."""

from collections.abc import Callable
from typing import Any

from .._extension import native
from .phase import Feed


class FedTrainer:
    """Stands in for a trainer."""

    def __init__(self, trainer: native.Trainer, feed: Feed) -> None:
        self._trainer = trainer
        self._feed = feed
        self._plan = trainer.plan()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def step(self, spent: float) -> None:
        self._read_batch()
        self._trainer.step(spent)

    def step_together(self, spent: float, all_reduce: Callable[[Any], None]) -> None:
        self._read_batch()
        self._trainer.step_together(spent, all_reduce)

    def _read_batch(self) -> None:
        step, batch = self._trainer.next_batch()
        epoch = step * self._plan["batch_size"] // self._plan["examples"]
        self._trainer.feed(dict(self._feed(batch.numpy(), step, epoch)))
