"""Loads the Rust extension, after the torch whose libraries it links to."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch

from . import _fork


def _torch_of_build() -> str:
    """Read from the extension's file, since loading it beside another torch can crash."""
    spec = find_spec("pixelrs._native")
    if spec is None or spec.origin is None:
        raise ImportError("pixelrs is not built: run `pip install .` or `maturin develop` in its clone")
    marks: list[bytes] = re.findall(rb"<built for torch ([\w.]+)>", Path(spec.origin).read_bytes())
    return marks[0].decode()


_BUILT_FOR = _torch_of_build()
if torch.__version__.partition("+")[0] != _BUILT_FOR:
    raise ImportError(
        f"pixelrs was built for torch {_BUILT_FOR}, but torch {torch.__version__} is installed. Build it again with "
        f"`pip install .` or `maturin develop` in its clone, or go back with `pip install torch=={_BUILT_FOR}`"
    )

from . import _native as native  # noqa: E402

_fork.guard(native)

__all__ = ["native"]
