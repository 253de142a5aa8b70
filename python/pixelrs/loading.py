"""Opening saved models, and the bundled one."""

import functools
import os
from typing import Any

from ._devices import Device, cuda_index, device_name
from ._model import BUNDLED, Model, read_checkpoint
from .images import Images
from .stackgan import StackGAN


def load(path: str | os.PathLike[str], *, device: Device = "auto") -> Any:
    """Opens a `PixelCNN`, `Autoencoder`, `TextEncoder` or `StackGAN`, from its file or its run folder.

    "flowers" is the bundled StackGAN.
    """
    cuda = cuda_index(device)
    checkpoint, file = read_checkpoint(path)
    kind = checkpoint.kind()
    if kind not in Model.KINDS:
        raise ValueError(f"cannot load {file}: it holds a {kind}, not a model. Pass a model's file or its run folder")
    try:
        return Model.KINDS[kind](checkpoint, cuda)
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from None


@functools.cache
def bundled(cuda: int | None) -> StackGAN:
    model: StackGAN = load(BUNDLED, device=device_name(cuda))
    return model


def sample_stackgan(
    caption: object,
    *,
    model: StackGAN | str | os.PathLike[str] | None = None,
    n: int = 1,
    seed: int | None = None,
    truncation: float = 1.0,
    device: Device = "auto",
) -> Images:
    """Draws `n` images of one caption, or of each in a list. The default model is the bundled one, of flowers.

    >>> sample_stackgan("this flower has large purple petals").save("flower.png")
    """
    if model is None:
        opened = bundled(cuda_index(device))
    else:
        opened = load(model, device=device) if isinstance(model, str | os.PathLike) else model
    if not isinstance(opened, StackGAN):
        raise TypeError(f"model must be a StackGAN or the path of one, not a {type(opened).__name__}")
    if device != "auto" and opened._cuda != cuda_index(device):
        opened = opened._rebuilt(opened.config, cuda_index(device))
    return opened.sample(caption, n=n, seed=seed, truncation=truncation)
