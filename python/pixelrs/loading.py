"""Opening saved models, and the bundled one."""

import functools
import os
from pathlib import Path
from typing import Any

from ._arguments import Device, cuda_index
from ._model import read_checkpoint
from .autoencoder import Autoencoder
from .images import Images
from .pixelcnn import PixelCNN
from .stackgan import StackGAN
from .text import TextEncoder

_KINDS = {kind.KIND: kind for kind in (PixelCNN, Autoencoder, TextEncoder, StackGAN)}
BUNDLED = Path(__file__).parent / "models" / "flowers.safetensors"


def load(path: str | os.PathLike[str], *, device: Device = "auto") -> Any:
    """Opens a `PixelCNN`, `Autoencoder`, `TextEncoder` or `StackGAN`, from its file or its run folder."""
    cuda = cuda_index(device)
    checkpoint, file = read_checkpoint(path)
    kind = checkpoint.kind()
    if kind not in _KINDS:
        raise ValueError(f"cannot load {file}: it holds a {kind}, not a model. Pass a model's file or its run folder")
    try:
        return _KINDS[kind](checkpoint, cuda)
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from None


@functools.cache
def bundled() -> StackGAN:
    model: StackGAN = load(BUNDLED)
    return model


def sample_stackgan(
    caption: object, *, model: StackGAN | str | os.PathLike[str] | None = None, n: int = 1, seed: int | None = None
) -> Images:
    """Draws `n` images of one caption, or of each in a list. The default model is the bundled one, of flowers.

    >>> sample_stackgan("this flower has large purple petals").save("flower.png")
    """
    opened = bundled() if model is None else load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(opened, StackGAN):
        raise TypeError(f"model must be a StackGAN or the path of one, not a {type(opened).__name__}")
    return opened.sample(caption, n=n, seed=seed)
