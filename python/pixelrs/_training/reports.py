"""What a run folder shows of the training so far."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from .._model import Metrics, validation_metrics
from .._progress import say
from .folder import write_text

_AXES = ("step", "epoch", "seconds")


@contextmanager
def optional(what: str) -> Iterator[None]:
    """Turns a failure into a warning. It would come back at each resumption, so the run could never finish."""
    try:
        yield
    except Exception as error:
        message = f"training goes on without {what}, which failed with {type(error).__name__}: {error}"
        try:
            warn(message)
        except RuntimeWarning:  # the program makes errors of warnings
            say(message)


def warn(message: str) -> None:
    with suppress(OSError, ValueError):  # stderr may be closed
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def name_best(history: list[Metrics], best: Metrics) -> None:
    """If the model that is kept has an earlier row, `best`, the last row repeats its step and scores."""
    if best["step"] != history[-1]["step"]:
        own = {"step": best["step"]} | validation_metrics(best)
        history[-1] |= {f"best_{name}": value for name, value in own.items()}


def write_metrics(folder: Path, history: list[Metrics]) -> None:
    write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history))


def plot_losses(folder: Path, history: list[Metrics]) -> None:
    from matplotlib.figure import Figure  # slow to import, and sampling never needs it

    figure = Figure(figsize=(7, 4))
    axes = figure.add_subplot(xlabel="step")
    for name in dict.fromkeys(name for row in history for name in row if name not in _AXES):
        rows = [row for row in history if name in row]
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], ".-", label=name)
    if axes.lines:
        axes.legend(loc="upper right")
    figure.savefig(folder / "loss.png")


@contextmanager
def tensorboard(folder: Path, resumed_step: int) -> Iterator[Callable[[int, Metrics], None]]:
    """Publishes a step's metrics, if TensorBoard is installed. Older ones after `resumed_step` are hidden."""
    writer = None
    if find_spec("tensorboard") is not None:
        with optional("TensorBoard's log"):
            writer = import_module("torch.utils.tensorboard").SummaryWriter(
                folder / "tensorboard", purge_step=resumed_step + 1, flush_secs=10
            )
    if writer is None:
        yield lambda step, metrics: None
        return

    def publish(step: int, metrics: Metrics) -> None:
        with optional("TensorBoard's log"):
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

    try:
        yield publish
    finally:
        with optional("TensorBoard's log"):
            writer.close()
