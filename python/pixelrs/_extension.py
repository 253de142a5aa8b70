"""Loads the Rust extension, after the torch whose libraries it links to."""

from importlib.metadata import requires

import torch

from . import _fork

_PIN = next(line.replace(" ", "") for line in requires("pixelrs") or [] if line.startswith("torch"))
if f"torch=={torch.__version__.partition('+')[0]}" != _PIN:
    raise ImportError(f"pixelrs is built for {_PIN}, but torch {torch.__version__} is installed: pip install {_PIN}")

from . import _native as native  # noqa: E402

_fork.guard(native)

__all__ = ["native"]
