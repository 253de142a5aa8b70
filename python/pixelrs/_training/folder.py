"""A run folder, which belongs to one call."""

import hashlib
import json
import os
import secrets
import time
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from .._arguments import to_json
from .._model import Model
from ..data import Data
from ..data.ragged import is_ragged
from ..data.tree import RUN_FOLDER_KEY
from .calls import CONFIG_FILE, FORMAT_VERSION, differences, read_call
from .process_group import require_same_call
from .run import Run

STATE_FILE = "state.safetensors"
LATEST_FILE = "latest.safetensors"
FINISHED_FILE = "finished.json"
_LOCK = ".lock"


def fingerprint(*values: Any) -> str:
    """A short digest of arrays, data, models and plain values."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Data):
            # Without the names: the same images in another folder are the same data.
            images = list(value.images) if is_ragged(value.images) else value.images
            value = fingerprint(images, value.labels, value.captions, value.embeddings)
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

    def __init__(
        self, kind: str, run: Run, options: dict[str, Any], *, settled: dict[str, Any], inputs: dict[str, Any]
    ) -> None:
        """`options` are the model's, None where left open. `settled` is what the call has made of those and of its
        data before any phase. `inputs` are stored as fingerprints."""
        self.location = default_folder(kind).absolute() if run.out is None else Path(run.out).expanduser()
        options = options | run.identity()
        self._left_open = [name for name, value in options.items() if value is None]
        self._given = [name for name in options if name not in (*self._left_open, "processes")]
        prints = {name: None if value is None else fingerprint(value) for name, value in inputs.items()}
        self._call = json.loads(to_json({RUN_FOLDER_KEY: FORMAT_VERSION, "model": kind} | options | settled | prints))
        self._lock = FileLock(self.location / _LOCK)
        self._is_claimed = False

    def __enter__(self) -> "RunFolder":
        require_same_call(self._call)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lock.release()
        if self._is_claimed and isinstance(error, KeyboardInterrupt | OSError):
            error.add_note(f"To resume, repeat the call with out={str(self.location)!r}")
            vars(error)["is_resumable"] = True

    def path(self) -> Path:
        if not self._is_claimed:
            self._claim(self.location)
            self._is_claimed = True
        return self.location

    def resolved(self, phase: str) -> dict[str, Any] | None:
        """What a phase has recorded, or None if the run has not begun. Nothing is claimed."""
        stored = self._own_call()
        return stored and stored["phases"].get(phase, {})

    def record(self, phase: str, resolved: dict[str, Any]) -> None:
        stored = self._own_call()
        if stored and stored["phases"].get(phase) != resolved:
            self._write(stored | {"phases": stored["phases"] | {phase: resolved}})

    def _write(self, call: dict[str, Any]) -> None:
        write_text(self.location / CONFIG_FILE, json.dumps(call, indent=2) + "\n")

    def _own_call(self) -> dict[str, Any] | None:
        """None for a new or empty folder. Any other run in it is an error."""
        stored = read_call(self.location)
        if stored and (found := differences(stored, self._call, self._left_open)):
            raise ValueError(
                f"{self.location} holds a different run ({'; '.join(found)}). Repeat that call to resume it, or pass "
                "another out; to train its model further, also pass it as start"
            )
        return stored

    def _claim(self, folder: Path) -> None:
        self._own_call()  # so that not even the lock is put in a foreign folder
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise RuntimeError(f"another run is using {folder}: wait for it, or pass another out") from None
        if self._own_call() is None:
            self._write(self._call | {"given": self._given, "phases": {}})
        for leftover in folder.rglob(".partial-*"):
            leftover.unlink()


def is_resumable(error: BaseException) -> bool:
    """Whether it ended a call whose run folder can be resumed."""
    return "is_resumable" in vars(error)


def stored_call(kind: str, run: Run) -> dict[str, Any]:
    """The call that `run.out` holds, if it trains a `kind`. It settles what a resuming call leaves open."""
    stored = run.on_rank_0(lambda: None if run.out is None else read_call(Path(run.out).expanduser()))
    return stored if stored and stored.get("model") == kind else {}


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
