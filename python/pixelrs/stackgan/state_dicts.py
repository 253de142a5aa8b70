"""Weights that PyTorch programs saved."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from .legacy_files import read_legacy


def read_state_dict(path: Path) -> Mapping[str, torch.Tensor]:
    """From a safetensors file, or from `torch.save`'s. Neither runs code from the file."""
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load(file.read())
            is_zip = file.peek(2).startswith(b"PK")
            stored = torch.load(file, map_location="cpu", weights_only=True) if is_zip else read_legacy(file)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(
                f"cannot load {path}: it is damaged, or holds more than tensors. Pass a file written by "
                "torch.save(network.state_dict(), ...); pixelrs's own files open with pixelrs.load"
            ) from error
    if not isinstance(stored, Mapping):
        raise ValueError(f"cannot load {path}: it holds a {type(stored).__name__}, not a state dictionary")
    return stored
