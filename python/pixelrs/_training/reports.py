"""What a run folder shows of the training so far."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from .._model import Metrics
from .folder import write_text

_AXES = ("step", "epoch", "seconds")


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
    if find_spec("tensorboard") is None:
        yield lambda step, metrics: None
        return
    writer = import_module("torch.utils.tensorboard").SummaryWriter(
        folder / "tensorboard", purge_step=resumed_step + 1, flush_secs=10
    )

    def publish(step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    with closing(writer):
        yield publish
