"""The training of one network within a call: its text encoder, a first stage, or the model itself."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from .._extension import native
from .._model import Model, checkpoint_of
from ..data.record import Array
from .folder import FINISHED_FILE, LATEST_FILE, STATE_FILE, RunFolder
from .run import Run

M = TypeVar("M", bound=Model)
Columns = Mapping[str, Array | list[str] | None]
Feed = Callable[[Array, int, int], Columns]  # a new reading of some training examples, for a step and its epoch

_PLANNED = ("batch_size", "lr", "budget")


@dataclass(frozen=True)
class Phase(Generic[M]):
    kind: type[M]
    folder: RunFolder
    name: str  # of its folder within the run's; empty for the model itself
    run: Run
    options: dict[str, Any]  # Rust's. What is None, the recipe chooses
    start: M | None
    may_stop_early: bool = False
    feed: Feed | None = None

    def resumed(self) -> Self:
        """A phase that has begun keeps its network and what it resolved, whatever the recipe would choose now."""
        resolved, latest = self.run.on_rank_0(self._saved)
        run = dataclasses.replace(self.run, **{name: resolved[name] for name in _PLANNED if name in resolved})
        options = self.options | resolved.get("options", {})
        return dataclasses.replace(self, run=run, options=options, start=latest or self.start)

    def _saved(self) -> tuple[dict[str, Any], M | None]:
        resolved = self.folder.resolved(self.name)
        saved = self.folder.location / self.name
        if resolved is None or not (saved / STATE_FILE).exists() or not (saved / LATEST_FILE).exists():
            return resolved or {}, None
        return resolved, self.kind._as_start(saved / LATEST_FILE)

    def trainer(
        self, data: Columns, *, encoder: Model | None = None, features: native.Checkpoint | None = None, **more: object
    ) -> native.Trainer:
        """`more` are options that follow from the data."""
        return native.Trainer(
            self.kind.KIND,
            run=self.run.for_rust() | {"may_stop_early": self.may_stop_early},
            options=self.options | more,
            data=dict(data),
            start=checkpoint_of(self.start),
            encoder=checkpoint_of(encoder),
            features=features,
        )

    def claim(self, trainer: native.Trainer) -> Path:
        """Its folder, once the run's records what `trainer` has resolved."""
        path = self.folder.path() / self.name
        if not (path / FINISHED_FILE).exists():
            plan = trainer.plan()
            self.folder.record(
                self.name, {name: plan[name] for name in _PLANNED} | {"options": trainer.resolved_options()}
            )
        return path
