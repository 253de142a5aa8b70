"""The one training loop. Rust takes each step; this decides when to log, review, save and stop."""

import json
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar, cast

from .. import _graphs, _progress
from .._arguments import to_json
from .._extension import native
from .._model import MODEL_FILE, Metrics, Model, read_checkpoint
from ..images import Images
from . import reports
from .folder import write_text
from .run import Run
from .team import SharedTrainer

M = TypeVar("M", bound=Model)

STATE_FILE, LATEST_FILE, FINISHED_FILE = "state.safetensors", "latest.safetensors", "finished.json"
_LOGS, _REVIEWS = 100, 10  # in one budget
_MOST_LOGS, _MOST_PREVIEWS = 1000, 20  # which keep the folder of a long run small
_SAVE_SECONDS = 60.0
_TRAINING_PER_REVIEW = 4.0  # the least ratio of their times, in a budget of minutes
_TRAINING_PER_PREVIEW = 30.0
_STEPS_BEFORE_FAULTS, _STEPS_TO_GET_HEALTHY = 50, 500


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
    logged_at: float = 0.0  # a share of the budget
    is_review_due: bool = False
    best: float | None = None
    was_healthy: bool = False
    history: list[Metrics] = field(default_factory=list)


def fit(task: Task[M], run: Run, folder: Callable[[], Path]) -> M:
    """Trains until the budget is spent, and returns the best model. `folder` claims the run's; a saved state in it
    is resumed."""
    if run.shard["count"] == 1:
        task.trainer.record_with(_graphs.recorder_for(run.cuda))
        return _fit_in(folder(), task, run, run.cuda)
    shared = SharedTrainer(task.trainer, run.cuda)
    model = shared.lead(lambda: _fit_in(folder(), replace(task, trainer=cast(native.Trainer, shared)), run, None))
    return model._rebuilt(model.config, run.cuda)


def _fit_in(folder: Path, task: Task[M], run: Run, cuda: int | None) -> M:
    if not (folder / FINISHED_FILE).exists():
        folder.mkdir(exist_ok=True)
        _Loop(task, run, folder).train()
    model = task.kind(read_checkpoint(folder)[0], cuda)
    model.history = json.loads((folder / FINISHED_FILE).read_text("utf-8"))["history"]
    return model


class _Loop(Generic[M]):
    """Only reviews choose the model. They fall at fixed shares of the budget, so a resumed run chooses the same."""

    def __init__(self, task: Task[M], run: Run, folder: Path) -> None:
        self.task, self.run, self.folder, self.record = task, run, folder, _Record()
        pace = json.loads(task.trainer.pace())
        self.batch_size: int = pace["batch_size"]
        self.epochs_a_step: float = self.batch_size / pace["examples"]
        ((self.unit, self.amount),) = pace["budget"].items()
        if self.unit == "epochs":
            # Rounded first, or 1.1 epochs of 100 batches would be 111 steps.
            self.unit, self.amount = "steps", max(1, math.ceil(round(self.amount / self.epochs_a_step, 6)))
        if (folder / STATE_FILE).exists():
            state = native.Checkpoint.load(folder / STATE_FILE)
            task.trainer.resume(state)
            self.record = _Record(**json.loads(state.describe()[2]))
        self.reported = self.no_review_before = self.no_preview_before = time.monotonic()
        self.origin = self.reported - self.record.seconds

    def spent(self) -> float:
        return float((self.record.step if self.unit == "steps" else self.record.seconds / 60) / self.amount)

    def train(self) -> None:
        record = self.record
        if self.run.progress:
            print(
                f"{f'resuming at step {record.step}' if record.step else 'training'} in {self.folder}", file=sys.stderr
            )
        bar = _progress.bar(self.task.name, enabled=self.run.progress, done=min(self.spent(), 1.0))
        with bar, reports.tensorboard(self.folder, record.step) as publish:

            def show(metrics: Metrics | None) -> None:
                if metrics:
                    bar.set_postfix(metrics, refresh=False)
                    publish(record.step, metrics)
                _progress.advance(bar, self.spent())

            while record.is_review_due or self.spent() < 1:
                if not record.is_review_due:
                    self.train_until_saved(show)
                # All that follows can be redone from the saved state, so Ctrl-C need not wait for it.
                model = self.snapshot()
                if record.is_review_due:
                    show(self.review(model))
                if self.spent() >= 1 or self.is_report_due():
                    self.report(model)
        write_text(self.folder / FINISHED_FILE, to_json(asdict(record)))

    def train_until_saved(self, show: Callable[[Metrics | None], None]) -> None:
        record, is_save = self.record, False
        with _deferred_interrupt() as interrupted:
            while not is_save:
                before = self.spent()
                self.step(before)
                record.step, record.seconds = record.step + 1, time.monotonic() - self.origin
                spent = self.spent()
                record.is_review_due = spent >= 1 or (_crosses(before, spent, _REVIEWS) and self.wants_review())
                is_save = record.is_review_due or interrupted.is_set() or self.is_report_due()
                is_log = record.is_review_due or _crosses(before, spent, _LOGS)
                show(self.log() if is_log or (is_save and _crosses(record.logged_at, spent, _MOST_LOGS)) else None)
            self.save()
        if interrupted.is_set():
            raise KeyboardInterrupt(f"saved at step {record.step}")

    def step(self, spent: float) -> None:
        try:
            self.task.trainer.step(spent)
        except MemoryError as error:
            advice = f"try batch_size={self.batch_size // 2}" if self.batch_size > 1 else "try smaller images"
            raise MemoryError(
                f"a batch of {self.batch_size} does not fit in memory: {advice}, with another out"
            ) from error

    def wants_review(self) -> bool:
        if self.unit == "minutes" and time.monotonic() < self.no_review_before:
            return False
        return bool(self.task.validate or (self.task.fault and self.record.step >= _STEPS_BEFORE_FAULTS))

    def is_report_due(self) -> bool:
        return time.monotonic() - self.reported >= _SAVE_SECONDS

    def log(self) -> Metrics:
        record, metrics = self.record, self.task.trainer.take_metrics()
        self.require_finite(all(map(math.isfinite, metrics.values())))
        place = {"step": record.step, "epoch": record.step * self.epochs_a_step, "seconds": round(record.seconds, 2)}
        record.history.append(place | metrics)
        record.logged_at = self.spent()
        return metrics

    def require_finite(self, is_finite: bool) -> None:
        if not is_finite:
            file = self.folder / MODEL_FILE
            kept = f"{file} is the last good model" if file.exists() else "nothing was saved"
            raise FloatingPointError(
                f"training diverged to NaN or infinity by step {self.record.step}, and {kept}: "
                "try a lower lr, with another out"
            )

    def snapshot(self) -> M:
        model = self.task.kind(self.task.trainer.snapshot(), self.run.cuda)
        model.history = self.record.history
        return model

    def save(self) -> None:
        """The state goes last: if it is lost, the steps since the last one just run again."""
        record = self.record
        self.require_finite(self.task.trainer.is_finite())
        latest, history = self.task.trainer.snapshot(), to_json(record.history)
        latest.save(self.folder / LATEST_FILE, history)
        if record.best is None and not record.was_healthy:  # no review has chosen yet
            latest.save(self.folder / MODEL_FILE, history)
        reports.write_metrics(self.folder, record.history)
        self.task.trainer.save_state(self.folder / STATE_FILE, to_json(asdict(record)))

    def review(self, model: M) -> Metrics:
        """Keeps the model if it is the best so far, and returns its validation metrics."""
        task, record, began = self.task, self.record, time.monotonic()
        metrics = task.validate(model) if task.validate else {}
        self.require_finite(all(map(math.isfinite, metrics.values())))
        named = {f"validation_{name}": value for name, value in metrics.items()}
        record.history[-1] |= named
        score = metrics[task.score] if metrics and task.score else None
        is_healthy = self.check_health(model)
        if (is_healthy or not record.was_healthy) and (score is None or record.best is None or score < record.best):
            model.save(self.folder / MODEL_FILE)
            record.best = score
        record.was_healthy |= is_healthy and task.fault is not None
        record.is_review_due = False
        ended = time.monotonic()
        self.no_review_before = ended + _TRAINING_PER_REVIEW * (ended - began)
        return named

    def check_health(self, model: M) -> bool:
        """Every model starts out poor, so a fault is news only after a healthy model or at the end of a long run."""
        record, fault = self.record, self.task.fault and self.task.fault(model)
        if fault and (record.was_healthy or (self.spent() >= 1 and record.step >= _STEPS_TO_GET_HEALTHY)):
            outcome = "the last good model is kept" if record.was_healthy else "no earlier model was better"
            warnings.warn(f"at step {record.step} {fault}; {outcome}. Try a lower lr or more images", RuntimeWarning, 2)
        return not fault

    def report(self, model: M) -> None:
        if self.spent() < 1:
            self.check_health(model)  # to warn of a collapse well before the next review
        began = time.monotonic()
        if self.task.preview and (self.spent() >= 1 or began >= self.no_preview_before):
            percent = math.ceil(min(self.spent(), 1) * _MOST_PREVIEWS) * 100 // _MOST_PREVIEWS
            self.task.preview(model).save(self.folder / "samples" / f"{percent:03}-percent.png")
            self.no_preview_before = began + _TRAINING_PER_PREVIEW * (time.monotonic() - began)
        reports.write_metrics(self.folder, self.record.history)
        reports.plot_losses(self.folder, self.record.history)
        self.reported = time.monotonic()


def _crosses(before: float, after: float, parts: int) -> bool:
    """Whether two shares of the budget lie in different ones of its equal `parts`."""
    return int(round(after * parts, 9)) > int(round(before * parts, 9))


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
