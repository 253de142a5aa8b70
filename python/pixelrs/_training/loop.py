"""The one training loop. Rust takes each step; this decides when to log, validate, save and stop."""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

from .. import _graphs, _progress
from .._arguments import to_json
from .._extension import native
from .._model import MODEL_FILE, Metrics, Model, read_checkpoint, summary
from ..images import Images
from . import reports
from .data_parallel import SharedTrainer
from .feeding import FedTrainer
from .folder import FINISHED_FILE, LATEST_FILE, STATE_FILE, write_text
from .phase import Phase
from .run import Run
from .signals import StopSignals, Terminated

M = TypeVar("M", bound=Model)

_LOGS = 100  # in one budget
_VALIDATIONS = 10  # in one budget
_FIRST_EARLY_VALIDATION = 40  # a step
_EARLY_VALIDATION_RATIO = 1.2  # of the steps at two in a row
_CLEARLY_WORSE = 1.01  # times the best score
_MOST_LOGS = 1000  # this and the next keep the folder of a long run small
_MOST_PREVIEWS = 20
_SAVE_SECONDS = 60.0
_TRAINING_PER_VALIDATION = 4.0  # the least ratio of their times, in a budget of minutes
_TRAINING_PER_PREVIEW = 30.0
_STEPS_BEFORE_FAULTS = 50
_STEPS_TO_GET_HEALTHY = 500


@dataclass(frozen=True)
class Task(Generic[M]):
    name: str
    trainer: native.Trainer
    kind: type[M]
    preview: Callable[[M], Images] | None = None
    validate: Callable[[M], Metrics] | None = None
    score: str | None = None  # the validation metric that the best model has least of
    fault: Callable[[M], str | None] | None = None  # says what is wrong with a model that should not be kept
    may_stop_early: bool = False


@dataclass
class _Record:
    """The loop's own state, saved with the trainer's."""

    step: int = 0
    seconds: float = 0.0
    logged_at: float = 0.0  # a share of the budget
    is_validation_due: bool = False
    best: float | None = None
    was_healthy: bool = False
    history: list[Metrics] = field(default_factory=list)

    def stored(self) -> dict[str, Any]:
        stored = asdict(self)
        stored["is_review_due"] = stored.pop("is_validation_due")  # its name in format version 1
        return stored

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        stored["is_validation_due"] = stored.pop("is_review_due")
        return cls(**stored)


def fit(task: Task[M], phase: Phase[M]) -> M:
    """Trains until the budget is spent, and returns the best model. A saved state of the phase is resumed."""
    run = phase.run
    folder = functools.partial(phase.claim, task.trainer)
    trainer = cast(native.Trainer, FedTrainer(task.trainer, phase.feed)) if phase.feed else task.trainer
    task = replace(task, trainer=trainer, may_stop_early=phase.may_stop_early)
    with StopSignals() as signals, ExitStack() as cleanup:
        cleanup.callback(native.release_memory)
        if run.group is None:
            task.trainer.record_with(_graphs.recorder_for(run.cuda))
            model = _fit_in(folder(), task, run, signals, run.cuda)
        else:
            with run.group.summing_gradients(run.cuda) as all_reduce:
                shared = SharedTrainer(task.trainer, run.group, all_reduce, signals)
                shared_task = replace(task, trainer=cast(native.Trainer, shared))
                on_cpu = shared.run_on_rank_0(lambda: _fit_in(folder(), shared_task, run, signals, None))
            model = on_cpu._rebuilt(on_cpu.config, run.cuda)
    run.finished_shares.append(run.call_share)
    return model


def _fit_in(folder: Path, task: Task[M], run: Run, signals: StopSignals, cuda: int | None) -> M:
    if not (folder / FINISHED_FILE).exists():
        folder.mkdir(exist_ok=True)
        _Loop(task, run, folder).train(signals)
    model = task.kind(read_checkpoint(folder)[0], cuda)
    try:
        history = json.loads((folder / FINISHED_FILE).read_text("utf-8"))["history"]
    except (ValueError, KeyError) as error:
        raise ValueError(f"{folder / FINISHED_FILE} is damaged: delete it, and repeat the call") from error
    reports.name_best(history, model.metrics)  # an earlier release's folder lacks it
    model.history = history
    if run.progress and "best_step" in history[-1]:
        _progress.say(f"kept the best model of {history[-1]['step']} steps: {summary(model.metrics)}")
    return model


class _Loop(Generic[M]):
    """Only validations choose the model. They fall at fixed steps and shares of the budget, so a resumed run chooses
    the same."""

    signals: StopSignals

    def __init__(self, task: Task[M], run: Run, folder: Path) -> None:
        self.task = task
        self.run = run
        self.folder = folder
        self.record = _Record()
        plan = task.trainer.plan()
        self.batch_size: int = plan["batch_size"]
        self.epochs_a_step: float = self.batch_size / plan["examples"]
        ((self.unit, self.amount),) = plan["budget"].items()
        if self.unit == "epochs":
            self.unit = "steps"
            # Rounded first, or 1.1 epochs of 100 batches would be 111 steps.
            self.amount = max(1, math.ceil(round(self.amount / self.epochs_a_step, 6)))
        if (folder / STATE_FILE).exists():
            state = native.Checkpoint.load(folder / STATE_FILE)
            task.trainer.resume(state)
            self.record = _Record.from_stored(state.history())
        self.reported = self.no_validation_before = self.no_preview_before = time.monotonic()
        self.origin = self.reported - self.record.seconds

    def spent(self) -> float:
        return float((self.record.step if self.unit == "steps" else self.record.seconds / 60) / self.amount)

    def is_over(self) -> bool:
        return self.spent() >= 1 or (self.task.may_stop_early and self.has_overfitted())

    def has_overfitted(self) -> bool:
        """Whether the run has gone on for as long again since its best validation, and the last two are worse."""
        name = f"validation_{self.task.score}"
        rows = [row for row in self.record.history if name in row]
        best = min(rows, key=lambda row: row[name], default=None)
        if best is None or rows[-1]["step"] < 2 * max(best["step"], _FIRST_EARLY_VALIDATION):
            return False
        return all(row[name] > _CLEARLY_WORSE * best[name] for row in rows[-2:])

    def spent_of_call(self) -> float:
        return sum(self.run.finished_shares) + self.run.call_share * min(self.spent(), 1.0)

    def train(self, signals: StopSignals) -> None:
        self.signals = signals
        record = self.record
        with self.showing_progress() as show:
            while record.is_validation_due or not self.is_over():
                if not record.is_validation_due:
                    self.train_until_saved(show)
                # All that follows can be redone from the saved state, so a signal need not wait for it.
                with signals.interruptible(f"saved at step {record.step}"):
                    model = self.snapshot()
                    if record.is_validation_due:
                        show(self.validate(model))
                        self.call_back()
                    if self.is_over() or self.is_report_due():
                        self.report(model)
        self.finish()

    @contextmanager
    def showing_progress(self) -> Iterator[Callable[[Metrics | None], None]]:
        """One bar spans the call's phases, so that the time left is the whole call's."""
        run = self.run
        record = self.record
        say = _progress.say if run.progress else lambda line: None
        say(f"{f'resuming at step {record.step}' if record.step else 'training'} in {self.folder}")
        is_last_phase = math.isclose(sum(run.finished_shares) + run.call_share, 1)
        may_slow_down = self.unit != "minutes" and not is_last_phase  # later phases train larger networks
        bar = _progress.bar(
            self.task.name, enabled=run.progress, done=self.spent_of_call(), may_slow_down=may_slow_down
        )

        def show(metrics: Metrics | None) -> None:
            if metrics:
                bar.set_postfix(metrics, refresh=False)
                publish(record.step, metrics)
            _progress.advance(bar, self.spent_of_call())

        try:
            with bar, reports.tensorboard(self.folder, record.step) as publish:
                yield show
        except Terminated:
            say(f"terminated at step {record.step}; the same call with the same out resumes")
            raise

    def train_until_saved(self, show: Callable[[Metrics | None], None]) -> None:
        record = self.record
        is_save = False
        while not is_save:
            before = self.spent()
            self.step(before)
            record.step += 1
            record.seconds = time.monotonic() - self.origin
            spent = self.spent()
            is_validation = _crosses(before, spent, _VALIDATIONS) or self.is_early_validation()
            record.is_validation_due = spent >= 1 or (is_validation and self.wants_validation())
            is_signalled = self.signals.is_pending or self.signals.is_pending_elsewhere
            is_save = record.is_validation_due or is_signalled or self.is_report_due()
            is_log = record.is_validation_due or _crosses(before, spent, _LOGS)
            is_log |= is_save and _crosses(record.logged_at, spent, _MOST_LOGS)
            show(self.log() if is_log else None)
            if is_log and not record.is_validation_due:  # else the row is not complete yet
                self.call_back()
        self.save()

    def call_back(self) -> None:
        if self.run.callback is None:
            return
        try:
            self.run.callback(dict(self.record.history[-1]), self.snapshot())
        except Exception:
            self.save()
            raise

    def step(self, spent: float) -> None:
        try:
            self.task.trainer.step(spent)
        except MemoryError as error:
            advice = f"try batch_size={self.batch_size // 2}" if self.batch_size > 1 else "try smaller images"
            raise MemoryError(
                f"a batch of {self.batch_size} does not fit in memory: {advice}, with another out"
            ) from error

    def is_early_validation(self) -> bool:
        """A small set may be learned by heart long before a tenth of the budget is spent."""
        step = self.record.step
        if not self.task.score or step < _FIRST_EARLY_VALIDATION or step * self.epochs_a_step < 2:
            return False
        is_sooner = self.spent() * (_EARLY_VALIDATION_RATIO - 1) < 1 / _VALIDATIONS
        before, now = (int(math.log(each, _EARLY_VALIDATION_RATIO)) for each in (step - 1, step))
        return is_sooner and now > before

    def wants_validation(self) -> bool:
        if self.unit == "minutes" and time.monotonic() < self.no_validation_before:
            return False
        return bool(self.task.validate or (self.task.fault and self.record.step >= _STEPS_BEFORE_FAULTS))

    def is_report_due(self) -> bool:
        return time.monotonic() - self.reported >= _SAVE_SECONDS

    def log(self) -> Metrics:
        record = self.record
        metrics = self.task.trainer.take_metrics()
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
        latest = self.task.trainer.snapshot()
        latest.save(self.folder / LATEST_FILE, record.history)
        if record.best is None and not record.was_healthy:  # no validation has chosen yet
            latest.save(self.folder / MODEL_FILE, record.history)
        reports.write_metrics(self.folder, record.history)
        self.task.trainer.save_state(self.folder / STATE_FILE, record.stored())

    def validate(self, model: M) -> Metrics:
        """Keeps the model if it is the best so far, and returns its validation metrics."""
        task = self.task
        record = self.record
        began = time.monotonic()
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
        record.is_validation_due = False
        ended = time.monotonic()
        self.no_validation_before = ended + _TRAINING_PER_VALIDATION * (ended - began)
        return named

    def check_health(self, model: M) -> bool:
        """Every model starts out poor, so a fault is news only after a healthy model or at the end of a long run."""
        record = self.record
        fault = None
        if self.task.fault:
            with reports.optional("a check of its samples"):
                fault = self.task.fault(model)
        if fault and (record.was_healthy or (self.spent() >= 1 and record.step >= _STEPS_TO_GET_HEALTHY)):
            outcome = "the last good model is kept" if record.was_healthy else "no earlier model was better"
            reports.warn(f"at step {record.step} {fault}; {outcome}. Try a lower lr or more images")
        return not fault

    def report(self, model: M) -> None:
        if not self.is_over():
            self.check_health(model)  # to warn of a collapse well before the next validation
        began = time.monotonic()
        if self.task.preview and (self.is_over() or began >= self.no_preview_before):
            percent = math.ceil(min(self.spent(), 1) * _MOST_PREVIEWS) * 100 // _MOST_PREVIEWS
            with reports.optional("a picture of samples"):
                self.task.preview(model).save(self.folder / "samples" / f"{percent:03}-percent.png")
            self.no_preview_before = began + _TRAINING_PER_PREVIEW * (time.monotonic() - began)
        reports.write_metrics(self.folder, self.record.history)
        with reports.optional("loss.png"):
            reports.plot_losses(self.folder, self.record.history)
        self.reported = time.monotonic()

    def finish(self) -> None:
        kept_history = read_checkpoint(self.folder)[0].history()
        reports.name_best(self.record.history, kept_history[-1])
        reports.write_metrics(self.folder, self.record.history)
        write_text(self.folder / FINISHED_FILE, to_json(self.record.stored()))


def _crosses(before: float, after: float, parts: int) -> bool:
    """Whether two shares of the budget lie in different ones of its equal `parts`."""
    return int(round(after * parts, 9)) > int(round(before * parts, 9))
