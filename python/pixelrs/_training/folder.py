"""A run folder, which belongs to one call."""

import hashlib
import json
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from .._arguments import to_json
from .._model import Model
from ..data import Data
from ..data.tree import RUN_FOLDER_KEY
from .process_group import require_same_call
from .run import Run

RESUME_ADVICE = "To resume, repeat the call"
_CONFIG, _LOCK = "config.json", ".lock"
_FORMAT_VERSION = 2
# What runs of format 1 did before these were options.
_FORMAT_1_OPTIONS: dict[str, dict[str, Any]] = {"stackgan": {"features": False, "flip": True, "crops": True}}


def fingerprint(*values: Any) -> str:
    """A short digest of arrays, data, models and plain values."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Data):
            # Without the names: the same images in another folder are the same data.
            value = fingerprint(value.images, value.labels, value.captions, value.embeddings)
        elif isinstance(value, Model):
            value = fingerprint(value.config, *value._arrays().values())
        elif isinstance(value, tuple) or (isinstance(value, list) and value and hasattr(value[0], "__array__")):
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
        self.location = default_folder(call["model"]).absolute() if out is None else Path(out).expanduser()
        prints = {name: None if value is None else fingerprint(value) for name, value in inputs.items()}
        self._call = json.loads(to_json({RUN_FOLDER_KEY: _FORMAT_VERSION} | call | prints))
        self._lock, self._is_claimed = FileLock(self.location / _LOCK), False

    def __enter__(self) -> "RunFolder":
        require_same_call(self._call)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lock.release()
        if self._is_claimed and isinstance(error, KeyboardInterrupt | OSError):
            error.add_note(f"{RESUME_ADVICE} with out={str(self.location)!r}")

    def path(self) -> Path:
        if not self._is_claimed:
            self._claim(self.location)
            self._is_claimed = True
        return self.location

    def phase_to_resume(self, name: str) -> Path | None:
        """Where a phase of this very run would have saved, if the run has begun. Nothing is claimed."""
        return self.location / name if self._holds_this_run() else None

    def _holds_this_run(self) -> bool:
        """False for a new or empty folder. Any other run in it is an error."""
        stored = _stored_call(self.location)
        if stored is None:
            return False
        changed = [key for key in self._call if key != RUN_FOLDER_KEY and stored.get(key) != self._call[key]]
        if not changed:
            return True
        keys = ["model"] if "model" in changed else changed
        differences = "; ".join(f"{key} was {stored.get(key)!r} and is now {self._call[key]!r}" for key in keys)
        if "data" in keys:
            differences += "; the data differs if its files changed, or if a Dataset has unseeded random transforms"
        raise ValueError(
            f"{self.location} holds a different run ({differences}). Repeat that call to resume it, or pass another "
            "out; to train its model further, also pass it as start"
        )

    def _claim(self, folder: Path) -> None:
        self._holds_this_run()  # so that not even the lock is put in a foreign folder
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise RuntimeError(f"another run is using {folder}: wait for it, or pass another out") from None
        if not self._holds_this_run():
            write_text(folder / _CONFIG, json.dumps(self._call, indent=2) + "\n")
        for leftover in folder.rglob(".partial-*"):
            leftover.unlink()


def stored_call(out: str | os.PathLike[str] | None, kind: str, run: Run) -> dict[str, Any]:
    """The options of the run that `out` holds, if it trains a `kind`. They settle what a resuming call leaves open."""
    stored = run.on_rank_0(lambda: None if out is None else _stored_call(Path(out).expanduser()))
    return stored if stored and stored.get("model") == kind else {}


def _stored_call(folder: Path) -> dict[str, Any] | None:
    """None for a new or empty folder. Anything else that is no run folder is an error."""
    if not folder.exists() or (folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())):
        return None
    stored = None
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        stored = json.loads((folder / _CONFIG).read_text("utf-8"))
    if not isinstance(stored, dict) or RUN_FOLDER_KEY not in stored:
        raise FileExistsError(f"{folder} exists and is not a run folder: pass a new or empty folder as out")
    if stored[RUN_FOLDER_KEY] == 1:
        return _FORMAT_1_OPTIONS.get(str(stored.get("model")), {}) | stored
    if stored[RUN_FOLDER_KEY] != _FORMAT_VERSION:
        raise ValueError(f"{folder} is a run folder of format {stored[RUN_FOLDER_KEY]!r}: upgrade pixelrs to resume it")
    return stored


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically."""
    partial = path.with_name(f".partial-{path.name}")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def default_folder(kind: str) -> Path:
    """A new name. Its random end keeps apart the runs of a sweep that start in the same second."""
    return Path("runs", f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
