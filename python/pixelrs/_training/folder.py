"""A run folder, which belongs to one call."""

import hashlib
import itertools
import json
import os
import time
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from .._arguments import to_json
from .._model import Model
from ..data import Data

_CONFIG, _LOCK = "config.json", ".lock"


def fingerprint(*values: Any) -> str:
    """A short digest of arrays, data, models and plain values."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Data):
            value = fingerprint(*vars(value).values())
        elif isinstance(value, Model):
            value = fingerprint(value.config, *map(np.asarray, value._checkpoint.arrays().values()))
        elif isinstance(value, tuple):
            value = fingerprint(*value)
        elif hasattr(value, "__array__"):
            array = np.ascontiguousarray(value.detach().cpu() if hasattr(value, "detach") else value)
            digest.update(array.view(np.uint8).data if array.dtype != object else str(array.tolist()).encode())
            value = array.shape
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()[:16]


class RunFolder:
    """Claimed when first asked for, so that a call with bad arguments leaves nothing behind."""

    def __init__(self, out: str | os.PathLike[str] | None, call: dict[str, Any], inputs: dict[str, Any]) -> None:
        """`call` holds the model's kind and options, and `inputs` the data, which is stored as fingerprints."""
        self._out = None if out is None else Path(out).expanduser()
        prints = {name: None if value is None else fingerprint(value) for name, value in inputs.items()}
        self._call = json.loads(to_json(call | prints))
        self._lock: FileLock | None = None

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._lock:
            self._lock.release()

    def path(self) -> Path:
        if self._out is None:
            self._out = _new_folder(self._call["model"])
        if self._lock is None:
            self._claim(self._out)
        return self._out

    def _claim(self, folder: Path) -> None:
        config = folder / _CONFIG
        folder.mkdir(parents=True, exist_ok=True)
        if not config.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise FileExistsError(f"{folder} holds other files and is not a run folder: pass a new or empty one as out")
        self._lock = FileLock(folder / _LOCK)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise RuntimeError(f"another run is using {folder}: wait for it, or pass another out") from None
        if not config.exists():
            write_text(config, json.dumps(self._call, indent=2) + "\n")
        try:
            stored = dict(json.loads(config.read_text("utf-8")))
        except (TypeError, ValueError):
            raise FileExistsError(f"{config} is not a run's configuration: pass a new or empty folder as out") from None
        if changed := [key for key in self._call if stored.get(key) != self._call[key]]:
            differences = "; ".join(f"{key} was {stored.get(key)!r} and is now {self._call[key]!r}" for key in changed)
            raise ValueError(
                f"{folder} holds a different run ({differences}). Repeat that call to resume it, or pass another out; "
                "to train its model further, also pass it as start"
            )
        for leftover in folder.rglob(".partial-*"):
            leftover.unlink()


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically."""
    partial = path.with_name(f".partial-{path.name}")
    partial.write_text(text, "utf-8")
    partial.replace(path)


def _new_folder(kind: str) -> Path:
    stem = f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            continue
    raise AssertionError
