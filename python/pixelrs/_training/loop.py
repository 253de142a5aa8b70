"""The one training loop. Rust takes each step; this decides when to log, validate, save and stop."""

import json
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from .. import _progress
from .._arguments import to_json
from .._extension import native
from .._model import MODEL_FILE, Metrics, Model, read_checkpoint
from ..images import Images
from .reports import write_metrics
from .run import Run

M = TypeVar("M", bound=Model)

STATE_FILE = "state.safetensors"
_LOGS, _REVIEWS = 100, 10  # in one budget
_SAVE_SECONDS = 60.0


@dataclass(frozen=True)
class Task(Generic[M]):
    name: str
    trainer: native.Trainer
    kind: type[M]
    preview: Callable[[M], Images] | None = None
    validate: Callable[[M], Metrics] | None = None
    score: str | None = None  # the validation metric that the best model has least of
    fault: Callable[[M], str | None] | None = None  # says what is wrong with a model that should not be kept


@dataclass
class _Record:
    """The loop's own state, saved with the trainer's."""

    step: int = 0
    seconds: float = 0.0
    best: float | None = None
    was_healthy: bool = False
    is_done: bool = False
    history: list[Metrics] = field(default_factory=list)


def fit(task: Task[M], run: Run, folder: Path) -> M:
    """Trains in `folder` until the budget is spent, and returns the best model. A saved state is resumed."""
    folder.mkdir(exist_ok=True)
    loop = _Loop(task, run, folder)
    if not loop.record.is_done:
        loop.train()
    model = task.kind(read_checkpoint(folder)[0], run.cuda)
    model.history = loop.record.history
    return model


class _Loop(Generic[M]):
    def __init__(self, task: Task[M], run: Run, folder: Path) -> None:
        self.task, self.run, self.folder, self.record = task, run, folder, _Record()
        pace = json.loads(task.trainer.pace())
        self.epochs_a_step: float = pace["batch_size"] / pace["examples"]
        ((self.unit, self.amount),) = pace["budget"].items()
        if self.unit == "epochs":
            self.unit, self.amount = "steps", math.ceil(self.amount * pace["examples"] / pace["batch_size"])
        if (folder / STATE_FILE).exists():
            state = native.Checkpoint.load(folder / STATE_FILE)
            task.trainer.resume(state)
            self.record = _Record(**json.loads(state.describe()[2]))

    def spent(self) -> float:
        return float((self.record.step if self.unit == "steps" else self.record.seconds / 60) / self.amount)

    def train(self) -> None:
        record, saved = self.record, time.monotonic()
        origin = saved - record.seconds
        bar = _progress.bar(self.task.name, enabled=self.run.progress, done=self.spent())
        with bar, _deferred_interrupt() as interrupted:
            while not record.is_done:
                before = self.spent()
                self.task.trainer.step(before)
                record.step, record.seconds = record.step + 1, time.monotonic() - origin
                spent = self.spent()
                record.is_done = spent >= 1
                # Reviews fall at fixed shares of the budget, so a resumed run picks the same best model.
                is_review = record.is_done or bool(
                    self.task.validate and int(spent * _REVIEWS) > int(before * _REVIEWS)
                )
                is_save = is_review or interrupted.is_set() or time.monotonic() - saved > _SAVE_SECONDS
                if is_save or int(spent * _LOGS) > int(before * _LOGS):
                    bar.set_postfix(self.log(), refresh=False)
                if is_save:
                    self.save(is_review, is_quick=interrupted.is_set() and not record.is_done)
                    saved = time.monotonic()
                    if interrupted.is_set():
                        raise KeyboardInterrupt(f"saved at step {record.step}; {self.how_to_resume()}")
                _progress.advance(bar, spent)

    def how_to_resume(self) -> str:
        return f"repeat the call with out={str(self.top_folder())!r} to resume"

    def top_folder(self) -> Path:
        return self.folder if (self.folder / "config.json").exists() else self.folder.parent

    def log(self) -> Metrics:
        record, metrics = self.record, self.task.trainer.take_metrics()
        self.require_finite(all(map(math.isfinite, metrics.values())))
        place = {"step": record.step, "epoch": record.step * self.epochs_a_step, "seconds": round(record.seconds, 2)}
        record.history.append(place | metrics)
        return metrics

    def require_finite(self, is_finite: bool) -> None:
        if not is_finite:
            kept = (
                f"{self.folder} holds the last good model"
                if (self.folder / MODEL_FILE).exists()
                else "nothing was saved"
            )
            raise FloatingPointError(
                f"training diverged to NaN or infinity by step {self.record.step}, and {kept}: try a lower lr"
            )

    def save(self, is_review: bool, is_quick: bool) -> None:
        """The state goes last: if it is lost, the steps since the last one just run again."""
        task, record = self.task, self.record
        self.require_finite(task.trainer.is_finite())
        model = task.kind(task.trainer.snapshot(), self.run.cuda)
        is_best = record.best is None
        if task.validate and is_review:
            metrics = task.validate(model)
            self.require_finite(all(map(math.isfinite, metrics.values())))
            record.history[-1] |= {f"validation_{name}": value for name, value in metrics.items()}
            if task.score and (record.best is None or metrics[task.score] < record.best):
                record.best, is_best = metrics[task.score], True
        if self.is_keepable(model) and is_best:
            model.history = record.history
            model.save(self.folder / MODEL_FILE)
        if not is_quick:
            if task.preview:
                task.preview(model).save(self.folder / "samples" / f"step-{record.step:08}.png")
            write_metrics(self.folder, record.history)
        task.trainer.save_state(self.folder / STATE_FILE, to_json(asdict(record)))

    def is_keepable(self, model: M) -> bool:
        """Every model starts out poor, so a faulty one is dropped only once there has been a healthy one."""
        record, fault = self.record, self.task.fault and self.task.fault(model)
        if fault and (record.was_healthy or (record.is_done and record.step >= 500)):
            outcome = "the last good model is kept" if record.was_healthy else "no earlier model was better"
            warnings.warn(f"at step {record.step} {fault}; {outcome}. Try a lower lr or more images", RuntimeWarning, 2)
        record.was_healthy |= not fault
        return not (fault and record.was_healthy)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, and a second one interrupts at once. A program's own handler is left alone."""
    event = threading.Event()
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield event
        return

    def handle(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, handle)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
