"""Command-line options made from a trainer's signature and docstring, so that each default is written once."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

from .._model import is_model_path
from ..loading import load
from ..pixelcnn import train_pixelcnn

DATA_HELP = "DATA is a folder, an archive, a file, or one of mnist, fashion-mnist, cifar10 and shapes."


def parse_size(text: str) -> int | tuple[int, int]:
    height, by, width = text.lower().partition("x")
    return (int(height), int(width)) if by else int(height)


def _integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def _share_or_data(text: str) -> float | str:
    if text == "none":
        return False
    try:
        return text if Path(text).exists() else float(text)
    except ValueError:
        return text


def _lines_or_array(text: str) -> Any:
    if text == "none":
        return False
    path = Path(text).expanduser()
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False)
    return path.read_text("utf-8-sig").strip().splitlines()


def _numbers(text: str) -> Any:
    return np.asarray(_lines_or_array(text), np.float64)


def _condition(text: str) -> Any:
    return load(text) if is_model_path(text) else _lines_or_array(text)


# What is written differently in a shell: the parser, its placeholder and its help.
_SPELLED: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "size": (parse_size, "SIDE|HxW", "Scales and crops the images."),
    "crop": (parse_size, "SIDE|HxW", "Trains on fresh random crops, from pictures of any sizes."),
    "dilations": (_integers, "N,N,...", "Of successive layers, repeated as needed."),
    "validation": (
        _share_or_data,
        "SHARE|DATA|none",
        "Held-out data: a share of DATA such as 0.1, or other data. By default, a run of four epochs or more holds "
        "some out, and stops once they get worse; a StackGAN's does not.",
    ),
    "condition": (
        _condition,
        "none|FILE",
        "A text file with one label for each image; a .npy file of labels, vectors or maps; or a text encoder for the "
        'captions. By default the data\'s labels, or else its captions. "none" ignores them.',
    ),
    "captions": (
        _lines_or_array,
        "none|FILE",
        "A text file with one caption for each image. By default, those that come with DATA. StackGAN also takes "
        'a .npy file of embeddings, or "none".',
    ),
    "weights": (_numbers, "FILE", "A text or .npy file with one number for each image, which scales its loss."),
    "features": (
        lambda text: text != "none" and text,
        "NAME|FILE|none",
        "The frozen network that the discriminator reads: a timm name or its weights. By default EfficientNet-Lite0.",
    ),
    "text_encoder": (
        str,
        "NAME|MODEL",
        "A trained text encoder, an architecture to train, or the owner/name of a sentence-transformers model.",
    ),
}


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, parse: Callable[[str], Any], name: str) -> None:
        self.parse, self.name = parse, name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value)
        except (ValueError, OSError, EOFError) as error:
            self.fail(f"{error} (expected {self.name})", param, ctx)


def options_of(trainer: Callable[..., Any]) -> list[click.Option]:
    """One option for each parameter after the data."""
    helps = _documented(train_pixelcnn) | _documented(trainer)
    options = []
    for name, parameter in list(inspect.signature(trainer).parameters.items())[1:]:
        if name == "callback":  # a shell has no functions to pass
            continue
        flag = name.replace("_", "-")
        default = parameter.default
        settings: dict[str, Any] = {"default": default, "show_default": True, "help": helps.get(name)}
        if name in _SPELLED and default is None:
            parse, placeholder, text = _SPELLED[name]
            settings |= {"type": Parsed(parse, placeholder), "metavar": placeholder, "help": text}
        elif default is None:
            kinds = get_args(parameter.annotation)
            settings["type"] = next((kind for kind in (int, float, bool) if kind in kinds), str)
        is_switch = isinstance(default, bool) or settings.get("type") is bool
        spelling = f"--{flag}/--no-{flag}" if is_switch else f"--{flag}"
        options.append(click.Option([spelling], **settings))
    return options


def _documented(function: Callable[..., Any]) -> dict[str, str]:
    """The entries under a docstring's "Args:"."""
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", inspect.getdoc(function) or "", re.MULTILINE)
    return {name: " ".join(text.replace("`", "").split()) for name, text in entries}


device_option = click.option("--device", default="auto", show_default=True, help='"auto", "cpu", "cuda" or "cuda:N".')
