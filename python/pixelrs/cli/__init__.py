"""The `pixelrs` command."""

from .program import main, train

__all__ = ["main", "train"]
