"""`pixelrs sample`."""

import inspect
import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import numpy as np

from .. import loading
from .._arguments import seed_or_random
from .._devices import cuda_index
from ..images import Images
from ..pixelcnn import PixelCNN
from ..stackgan import StackGAN
from .options import Parsed, device_option, parse_size


@click.command()
@click.argument("path", metavar="[MODEL]", required=False)
@click.option("--caption", "captions", multiple=True, help="What to draw. Repeat it for several captions.")
@click.option("--label", "labels", multiple=True, help="A class to draw. Repeat it for several. By default, all.")
@click.option("-n", type=click.IntRange(1), help="Images of each caption or label given, or else in all.")
@click.option("--seed", type=int, help="Makes the picture repeatable.")
@click.option("--size", type=Parsed(parse_size, "SIDE|HxW"), help="PixelCNN: by default the training size.")
@click.option("--temperature", type=float, help="PixelCNN: below 1 favours likely values.")
@click.option("--top-k", type=int, help="PixelCNN: draws from this many likeliest values.")
@click.option("--stage", type=int, help="StackGAN: 0 gives the 64-pixel sketch.")
@click.option("--stages", is_flag=True, help="StackGAN: shows each image's stages side by side.")
@click.option("--truncation", type=float, help="StackGAN: below 1 gives more typical and less varied images.")
@click.option(
    "--walk",
    type=click.IntRange(2),
    metavar="FRAMES",
    help="StackGAN: a loop through the captions or labels, or through -n noises, with this many frames between two.",
)
@click.option("--scale", type=click.IntRange(1, 64), default=1, help="Enlarges each pixel this many times.")
@device_option
@click.option("-o", "--out", required=True, help="The picture or animation to write, or FOLDER/ for a file each.")
def sample(
    path: str | None,
    captions: tuple[str, ...],
    labels: tuple[str, ...],
    n: int | None,
    stages: bool,
    walk: int | None,
    scale: int,
    device: str,
    out: str,
    **sampling: Any,
) -> None:
    """Draws images into one picture, an animation, or a folder.

    MODEL is a model's file or its run folder; by default "flowers", the bundled StackGAN.
    """
    if path and " " in path and not captions and not Path(path).expanduser().exists():
        raise click.UsageError(f"there is no model at {path!r}; text to draw goes after --caption")
    model = loading.load(path, device=device) if path else loading.bundled(cuda_index(device))
    if not isinstance(model, PixelCNN | StackGAN):
        raise ValueError(f"{path} is of kind {model.KIND}, and only a pixelcnn or a stackgan can be sampled")
    sampling = {name: value for name, value in sampling.items() if value is not None}
    for name in sampling.keys() - inspect.signature(model.sample).parameters.keys():
        raise click.UsageError(f"a {model.KIND} takes no --{name.replace('_', '-')}")
    conditions = _conditions(model, list(captions), list(labels))
    if not stages and not walk:
        images = _sample(model, conditions, n, sampling)
    elif not isinstance(model, StackGAN):
        raise click.UsageError(f"a {model.KIND} takes no --{'walk' if walk else 'stages'}")
    elif "stage" in sampling or (stages and walk):
        raise click.UsageError("give one of --stage, --stages and --walk")
    elif walk:
        images = _walk(model, conditions, n, walk, **sampling)
    else:
        images = model.stages(conditions or None, n=n or 1, **sampling)

    if out.endswith(("/", os.sep)) or Path(out).expanduser().is_dir():
        images.save_each(out, scale=scale)
    elif walk:
        images.save_animation(out, scale=scale)
    else:
        images.save(out, n if n and n > 1 and len(conditions) > 1 and not stages else None, scale=scale)
    click.echo(out)


def _conditions(model: PixelCNN | StackGAN, captions: list[str], labels: list[str]) -> list[str]:
    kind = model.config["condition" if isinstance(model, PixelCNN) else "text"]["kind"]
    if kind in ("vector", "map", "embeddings"):
        raise ValueError(f"this model takes arrays as its condition ({kind}): call its sample method from Python")
    if labels and kind != "classes":
        raise click.UsageError("this model has no classes, so it takes no --label")
    if captions and kind in ("none", "classes"):
        raise click.UsageError("this model was trained without captions, so it takes no --caption")
    if not captions and kind not in ("none", "classes"):
        raise click.UsageError("this model draws from text: pass --caption")
    return captions or labels


def _sample(model: PixelCNN | StackGAN, conditions: list[str], n: int | None, sampling: dict[str, Any]) -> Images:
    if isinstance(model, StackGAN):
        return model.sample(conditions or None, n=n or 1, **sampling)
    if conditions:
        return model.sample(None, [each for each in conditions for _ in range(n or 1)], **sampling)
    return model.sample(n, **sampling)


def _walk(
    model: StackGAN, conditions: list[str], n: int | None, frames: int, seed: int | None = None, truncation: float = 1.0
) -> Images:
    """Several conditions share one noise, unless `n` asks for more stops."""
    prompts = conditions or model.classes or [None]
    first_seed = seed_or_random(seed)
    noises = n or (1 if len(prompts) > 1 else 2)
    stops = [
        (prompts[at % len(prompts)], (first_seed + at % noises) % 2**64) for at in range(max(noises, len(prompts)))
    ]
    legs = [
        model.interpolate(first, second, steps=frames + 1, seeds=(start, end), truncation=truncation)[:-1]
        for (first, start), (second, end) in pairwise([*stops, stops[0]])
    ]
    return Images(np.concatenate(legs))
