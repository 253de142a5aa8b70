"""What a run folder's config.json says of the call that it belongs to.

Its keys are the call's options, None where they were left open, and fingerprints of its data. "given" names the options
that the call gave, and "phases" has what each phase resolved.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.tree import RUN_FOLDER_KEY

CONFIG_FILE = "config.json"
FORMAT_VERSION = 2

# Format 1 stored these defaults as if they had been given.
_FORMAT_1_DEFAULTS: dict[str, Any] = {
    "head": "softmax",
    "levels": 256,
    "mixtures": 10,
    "dropout": 0.0,
    "latent": 10,
    "decoder": "pixelcnn",
    "recipe": "fast",
    "augment": True,
}
_FORMAT_1_DEFAULTS_BY_MODEL: dict[str, dict[str, Any]] = {
    "pixelcnn": {"arch": "gated", "spatial": False, "flip": False},
    "autoencoder": {"arch": "gated", "spatial": True, "flip": False},
    "text-encoder": {"arch": "char-cnn-rnn"},
    "stackgan": {"arch": "v2", "features": False, "flip": True, "crops": True},
}


def read_call(folder: Path) -> dict[str, Any] | None:
    """In the current format. None for a new or empty folder; anything else that is no run folder is an error."""
    if not folder.exists() or (folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())):
        return None
    stored = None
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        stored = json.loads((folder / CONFIG_FILE).read_text("utf-8"))
    if not isinstance(stored, dict) or RUN_FOLDER_KEY not in stored:
        raise FileExistsError(f"{folder} exists and is not a run folder: pass a new or empty folder as out")
    if stored[RUN_FOLDER_KEY] == 1:
        return _from_format_1(stored)
    if stored[RUN_FOLDER_KEY] != FORMAT_VERSION:
        raise ValueError(f"{folder} is a run folder of format {stored[RUN_FOLDER_KEY]!r}: upgrade pixelrs to resume it")
    return {"given": [], "phases": {}} | stored


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    own_defaults = _FORMAT_1_DEFAULTS_BY_MODEL.get(str(stored.get("model")), {})
    defaults = _FORMAT_1_DEFAULTS | own_defaults
    # A StackGAN's size and text encoder were stored as resolved.
    chosen = (
        name for name in stored.keys() - {"size", "text_encoder"} if stored[name] not in (None, defaults.get(name))
    )
    phases: dict[str, Any] = {}
    if stored.get("model") == "stackgan" and stored.get("recipe") == "fast" and stored.get("budget") is None:
        phases = {name: {"budget": {"steps": 40_000}} for name in ("stage-1", "")}
    if stored.get("model") in ("pixelcnn", "autoencoder") and stored.get("budget") is None:
        phases = {"": {"budget": {"epochs": 25.0} if stored.get("arch") == "single-stack" else {"steps": 5000}}}
    return own_defaults | stored | {RUN_FOLDER_KEY: FORMAT_VERSION, "given": sorted(chosen), "phases": phases}


def differences(stored: dict[str, Any], call: dict[str, Any], left_open: Collection[str]) -> list[str]:
    """An option that both calls leave open never differs, so a new option or a new default stops no run."""
    last_phase = stored["phases"].get("", {})
    options = last_phase.get("options", {})
    resolved = last_phase | options | options.get("network", {})
    found = {}
    for name, now in call.items():
        before = stored.get(name)
        if name in left_open and name in stored["given"]:
            found[name] = f"{name} was {before!r} and is now left open"
        elif (
            (name not in left_open or now is not None)
            and now != before
            and (before is not None or now != resolved.get(name))
        ):
            found[name] = f"{name} was {before!r} and is now {now!r}"
    if "model" in found:
        return [found["model"]]
    return list(found.values())
