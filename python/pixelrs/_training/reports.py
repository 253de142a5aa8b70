"""What a run folder shows of the training so far."""

import json
from pathlib import Path

from .._model import Metrics
from .folder import write_text

_AXES = ("step", "epoch", "seconds")


def write_metrics(folder: Path, history: list[Metrics]) -> None:
    """Writes `metrics.jsonl` and `loss.png`."""
    from matplotlib.figure import Figure  # slow to import, and sampling never needs it

    write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history))
    figure = Figure(figsize=(7, 4))
    axes = figure.add_subplot(xlabel="step")
    for name in dict.fromkeys(name for row in history for name in row if name not in _AXES):
        rows = [row for row in history if name in row]
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], ".-", label=name)
    if axes.lines:
        axes.legend(loc="upper right")
    figure.savefig(folder / "loss.png")
