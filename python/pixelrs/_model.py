"""What every trained model has."""

import math
import os
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from ._devices import cuda_index, device_name
from ._extension import native
from .data.record import Array

Metrics = dict[str, Any]

MODEL_FILE = "model.safetensors"
BUNDLED_NAME = "flowers"
BUNDLED = Path(__file__).parent / "models" / f"{BUNDLED_NAME}.safetensors"


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[native.Checkpoint, Path]:
    """From a model's file, a run folder, or the bundled model's name."""
    # A folder of pictures may well have that name. A model or a run of that name comes first.
    if path == BUNDLED_NAME and not Path(path).is_file() and not Path(path, MODEL_FILE).exists():
        path = BUNDLED
    path = Path(path).expanduser()
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise FileNotFoundError(f"{path} holds no {MODEL_FILE}: it is no run folder, or its run has saved none yet")
        path /= MODEL_FILE
    return native.Checkpoint.load(path), path


def is_model_path(text: str | os.PathLike[str]) -> bool:
    """A model's file or run folder, as against the folder of a sentence-transformers model."""
    path = Path(text).expanduser()
    return path.suffix == ".safetensors" or ((path / MODEL_FILE).exists() and not any(path.glob("*_config.json")))


def arrays_of(checkpoint: native.Checkpoint) -> dict[str, Array]:
    return {name: tensor.numpy() for name, tensor in checkpoint.tensors().items()}


def validation_metrics(row: Metrics) -> Metrics:
    return {name: value for name, value in row.items() if name.startswith("validation_")}


def summary(row: Metrics) -> str:
    """The step and the validation metrics of a row of history."""
    scores = [f"{name}={value:.4g}" for name, value in validation_metrics(row).items()]
    return ", ".join([f"step {row['step']}", *scores])


class Model:
    """A trained model. Its weights never change, and several threads may use it.

    Attributes:
        config: What the network is, as stored in its file.
        history: One dictionary of metrics for each time that training logged them. If the run went on past this
            model, the last one also has its `best_step` and scores, such as `best_validation_bits_per_dim`.
    """

    KIND: ClassVar[str]
    KINDS: ClassVar[dict[str, type["Model"]]] = {}  # each subclass, by its KIND

    def __init_subclass__(cls) -> None:
        Model.KINDS.setdefault(cls.KIND, cls)

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self.config: dict[str, Any] = checkpoint.config()
        self.history: list[Metrics] = checkpoint.history()
        self.parameter_count = sum(map(math.prod, checkpoint.shapes().values()))
        self._checkpoint = checkpoint
        self._cuda = cuda

    @classmethod
    def _as_start(cls, start: object) -> Self | None:
        """The model that a trainer's `start` names."""
        if isinstance(start, str | os.PathLike):
            checkpoint, file = read_checkpoint(start)
            if checkpoint.kind() != cls.KIND:
                raise ValueError(f"{file} holds a {checkpoint.kind()}, where a {cls.KIND} is needed")
            return cls(checkpoint, None)
        if start is not None and not isinstance(start, cls):
            raise TypeError(f"start must be a {cls.__name__} or the path of one, not {type(start).__name__}")
        return start

    @property
    def device(self) -> str:
        return device_name(self._cuda)

    @property
    def metrics(self) -> Metrics:
        """The row of `history` that belongs to these weights: their step and their scores. Empty without a history."""
        last = self.history[-1] if self.history else {}
        if "best_step" not in last:
            return last
        return next((row for row in self.history if row["step"] == last["best_step"]), last)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file with the weights, configuration, class names, text encoder and history."""
        self._checkpoint.save(Path(path).expanduser(), self.history)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.config, self._arrays(), self.history, self.device)

    def _arrays(self) -> dict[str, Array]:
        return arrays_of(self._checkpoint)

    def _rebuilt(self, config: dict[str, Any], cuda: int | None = None) -> Self:
        """The same weights and history, under another configuration or on another device."""
        return _rebuild(type(self), config, self._arrays(), self.history, device_name(cuda))

    def __repr__(self) -> str:
        facts = [f"{key}={self.config[key]!r}" for key in ("arch", "decoder") if key in self.config]
        facts.append(f"{self.parameter_count:,} parameters")
        if "step" in self.metrics:
            facts.append(summary(self.metrics))
        return f"{type(self).__name__}({', '.join(facts)}, on {self.device})"

    def __str__(self) -> str:
        """With each layer's tensors and their sizes."""
        layers: dict[str, list[str]] = {}
        for name, shape in sorted(self._checkpoint.shapes().items(), key=lambda named: in_order(named[0])):
            layer, _, part = name.rpartition(".")
            layers.setdefault(layer, []).append(f"{part} {shape}")
        return "\n".join(
            [repr(self), *(f"  {layer}{': ' * bool(layer)}{', '.join(parts)}" for layer, parts in layers.items())]
        )


def in_order(name: str) -> list[str]:
    """So that layer 10 follows layer 9."""
    return [part.zfill(4) if part.isdecimal() else part for part in name.split(".")]


M = TypeVar("M", bound=Model)


def _rebuild(kind: type[M], config: dict[str, Any], arrays: dict[str, Array], history: list[Metrics], device: str) -> M:
    model = kind(native.Checkpoint(kind.KIND, config, arrays), cuda_index(device))
    model.history = history
    return model


def checkpoint_of(model: object) -> native.Checkpoint | None:
    return model._checkpoint if isinstance(model, Model) else None
