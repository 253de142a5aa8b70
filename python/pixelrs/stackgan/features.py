"""The weights of the frozen network that the fast recipe's discriminator reads."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..data.record import Array
from .state_dicts import read_state_dict

DEFAULT = "efficientnet_lite0.ra_in1k"
_FILE = "model.safetensors"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_NAME = re.compile(r"(?:(?:hf[-_]hub:)?timm/)?(\w+\.\w+)")


@dataclass(frozen=True)
class Features:
    name: str  # a timm name, or a path
    weights: dict[str, Array]


def open_features(features: object) -> Features | None:
    """From a timm name or a path. None takes the default where it can be had, and False takes none."""
    if features is False:
        return None
    if features is None:
        return _default()
    if features is True:
        features = DEFAULT
    if not isinstance(features, str | os.PathLike):
        raise TypeError(f"features must be a timm name, a path or False, not {features!r:.80}")
    name = os.fspath(features)
    path = Path(name).expanduser()
    if path.exists():
        return Features(name, _arrays(read_state_dict(path / _FILE if path.is_dir() else path)))
    # A mistyped path must not be sent to the hub as a name.
    match = _NAME.fullmatch(name) if isinstance(features, str) and path.suffix not in _SUFFIXES else None
    if not match:
        raise FileNotFoundError(f"features={name!r} is no file, nor a timm name with its tag, such as {DEFAULT!r}")
    return Features(name, _arrays(read_state_dict(_download(match[1]))))


def _default() -> Features | None:
    if chosen := os.environ.get("PIXELRS_FEATURES"):
        return open_features(chosen)
    try:
        return open_features(DEFAULT)
    except OSError as error:
        warnings.warn(f"{error}. This run trains without them, which learns photographs more slowly", stacklevel=4)
        return None


def _download(name: str) -> Path:
    """Once the file is in the hub's cache, the network is left alone."""
    import huggingface_hub  # slow to import, and sampling never needs it

    repository = f"timm/{name}"
    cached = huggingface_hub.try_to_load_from_cache(repository, _FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _FILE))
    except Exception as error:  # those of its HTTP client share no base with its own
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise OSError(f"cannot get the features {name!r} from huggingface.co ({reason})") from error


def _arrays(state: Mapping[str, object]) -> dict[str, Array]:
    """Without the counters of batch norm."""
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor) and value.ndim > 0}
    return {
        name.removeprefix("module."): value.detach().float().contiguous().numpy() for name, value in tensors.items()
    }
