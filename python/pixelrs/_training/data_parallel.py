"""Data-parallel training. Rank 0 runs the loop and alone touches files; the others follow its commands. Every step,
each rank takes its part of the batch, and the gradients are summed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .._extension import native
from .._model import Metrics, arrays_of
from .process_group import ProcessGroup
from .signals import StopSignals

T = TypeVar("T")


@dataclass
class SharedTrainer:
    """Stands in for rank 0's trainer, and has the others repeat the calls that concern them."""

    trainer: native.Trainer
    group: ProcessGroup
    all_reduce: Callable[[Any], None]
    signals: StopSignals
    _is_in_command: bool = False  # the others are then in its collectives, and not listening

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trainer, name)

    def step(self, spent: float) -> None:
        self._command("_step", spent)

    def take_metrics(self) -> Metrics:
        metrics: Metrics = self._command("_mean_metrics")
        return metrics

    def resume(self, state: native.Checkpoint) -> None:
        self._command("_resume", state.kind(), state.config(), arrays_of(state))

    def save_state(self, path: Path, record: dict[str, Any]) -> None:
        self.trainer.save_state(path, record)
        self._command("_deliver_signals")

    def run_on_rank_0(self, work: Callable[[], T]) -> T:
        """Every rank gets the result of `work`, or an exception."""
        try:
            result: T = self._lead(work) if self.group.rank == 0 else self._follow()
        except BaseException:
            self.group.close()  # so that no rank goes on waiting for this one
            raise
        return result

    def _lead(self, work: Callable[[], T]) -> T:
        try:
            result = work()
        except BaseException as error:
            if not self._is_in_command:
                with suppress(Exception):  # the others may be gone, and not every error can be pickled
                    self.group.broadcast(("raise", error))
                    self.group.flush()
            raise
        self.group.broadcast(("return", result))
        self.group.flush()
        return result

    def _follow(self) -> Any:
        name, *arguments = self.group.broadcast(None)
        while name not in ("return", "raise"):
            getattr(self, name)(*arguments)
            name, *arguments = self.group.broadcast(None)
        self.group.flush()
        if name == "raise":
            raise arguments[0]
        return arguments[0]

    def _command(self, name: str, *arguments: Any) -> Any:
        self._is_in_command = True
        self.group.broadcast((name, *arguments))
        result = getattr(self, name)(*arguments)
        self._is_in_command = False
        return result

    def _step(self, spent: float) -> None:
        self.trainer.step_together(spent, self.all_reduce)
        # A signal may reach one node alone, and rank 0 must save before that node goes.
        (signalled_share,) = self.group.mean([self.signals.is_pending])
        self.signals.is_pending_elsewhere = signalled_share > 0

    def _mean_metrics(self) -> Metrics:
        metrics = self.trainer.take_metrics()
        return dict(zip(metrics, self.group.mean(list(metrics.values())), strict=True))

    def _resume(self, kind: str, config: object, arrays: dict[str, Any]) -> None:
        self.trainer.resume(native.Checkpoint(kind, config, arrays))

    def _deliver_signals(self) -> None:
        self.group.flush()
        if self.group.rank > 0:  # the loop delivers rank 0's
            self.signals.deliver()
