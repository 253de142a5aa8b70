"""The `pixelrs` command."""

import inspect
import json
import os
import shlex
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import numpy as np

from . import __version__, loading
from ._arguments import cuda_index, seed_or_random
from ._cli_options import options_of
from ._progress import say
from ._training.folder import RESUME_ADVICE, default_folder
from .autoencoder import Autoencoder, train_autoencoder
from .images import Images
from .pixelcnn import PixelCNN
from .pixelcnn_training import train_pixelcnn
from .stackgan import StackGAN
from .stackgan_training import train_stackgan
from .text import TextEncoder, train_text_encoder

_DEFAULT = click.core.ParameterSource.DEFAULT
_INTERRUPTED = 130  # as shells report SIGINT
_FAILURES = (ValueError, TypeError, OSError, RuntimeError, FloatingPointError, ImportError, MemoryError)
_DATA_HELP = "DATA is a folder, an archive, a file, or one of mnist, fashion-mnist, cifar10 and shapes."

_device = click.option("--device", default="auto", show_default=True, help='"auto", "cpu", "cuda" or "cuda:N".')


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Errors and warnings are the library's own messages, without a traceback or a source line."""
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except _FAILURES as error:
            raise click.ClickException(str(error) or type(error).__name__) from error
        except KeyboardInterrupt as stop:
            click.echo(f"Stopped; {stop}." if stop.args else "Stopped.", err=True)
            ctx.exit(_INTERRUPTED)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"Warning: {message}")


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="pixelrs")
def main() -> None:
    """Trains and samples PixelCNN and StackGAN.

    \b
    pixelrs sample --caption "a flower with purple petals" -n 4 -o flowers.png
    pixelrs train pixelcnn mnist --minutes 2 --out runs/digits
    pixelrs sample runs/digits --label 7 -n 16 -o sevens.png
    """


@main.group()
def train() -> None:
    """Trains a model. The same command on the same --out resumes."""


def _training_command(kind: str, trainer: Callable[..., object]) -> click.Command:
    def run(data: str, out: str | None, **options: Any) -> None:
        folder = default_folder(kind) if out is None else Path(out).expanduser()
        source = click.get_current_context().get_parameter_source
        try:
            trainer(data, out=folder, **{key: value for key, value in options.items() if source(key) != _DEFAULT})
        except BaseException as error:
            if any(note.startswith(RESUME_ADVICE) for note in getattr(error, "__notes__", [])):
                click.echo(f"To resume, repeat the command with --out {shlex.quote(str(folder))}", err=True)
            raise
        click.echo(folder)

    summary = (inspect.getdoc(trainer) or "").partition("\n")[0].replace("`", "")
    return click.Command(
        kind,
        callback=run,
        params=[click.Argument(["data"]), *options_of(trainer)],
        help=f"{summary}\n\n{_DATA_HELP} The run folder is printed at the end.",
    )


train.add_command(_training_command(PixelCNN.KIND, train_pixelcnn))
train.add_command(_training_command(Autoencoder.KIND, train_autoencoder))
train.add_command(_training_command(TextEncoder.KIND, train_text_encoder))
train.add_command(_training_command(StackGAN.KIND, train_stackgan))


@main.command()
@click.argument("path", metavar="[MODEL]", required=False)
@click.option("--caption", "captions", multiple=True, help="What to draw. Repeat it for several captions.")
@click.option("--label", "labels", multiple=True, help="A class to draw. Repeat it for several. By default, all.")
@click.option("-n", type=click.IntRange(1), help="Images of each caption or label given, or else in all.")
@click.option("--seed", type=int, help="Makes the picture repeatable.")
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
@_device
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
    **drawing: Any,
) -> None:
    """Draws images into one picture, an animation, or a folder.

    MODEL is a model's file or its run folder; by default "flowers", the bundled StackGAN.
    """
    if path and " " in path and not captions and not Path(path).expanduser().exists():
        raise click.UsageError(f"there is no model at {path!r}; text to draw goes after --caption")
    model = loading.load(path, device=device) if path else loading.bundled(cuda_index(device))
    if not isinstance(model, PixelCNN | StackGAN):
        raise ValueError(f"{path} is of kind {model.KIND}, and only a pixelcnn or a stackgan can be sampled")
    drawing = {name: value for name, value in drawing.items() if value is not None}
    for name in drawing.keys() - inspect.signature(model.sample).parameters.keys():
        raise click.UsageError(f"a {model.KIND} takes no --{name.replace('_', '-')}")
    conditions = _conditions(model, list(captions), list(labels))
    if not stages and not walk:
        images = _draw(model, conditions, n, drawing)
    elif not isinstance(model, StackGAN):
        raise click.UsageError(f"a {model.KIND} takes no --{'walk' if walk else 'stages'}")
    elif "stage" in drawing or (stages and walk):
        raise click.UsageError("give one of --stage, --stages and --walk")
    elif walk:
        images = _walk(model, conditions, n, walk, **drawing)
    else:
        images = model.stages(conditions or None, n=n or 1, **drawing)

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


def _draw(model: PixelCNN | StackGAN, conditions: list[str], n: int | None, drawing: dict[str, Any]) -> Images:
    if isinstance(model, StackGAN):
        return model.sample(conditions or None, n=n or 1, **drawing)
    if conditions:
        return model.sample(None, [each for each in conditions for _ in range(n or 1)], **drawing)
    return model.sample(n, **drawing)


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


@main.command(epilog=_DATA_HELP)
@click.argument("path", metavar="MODEL")
@click.argument("data")
@click.option("--label", help="PixelCNN: the class of all the images, if DATA has no labels.")
@_device
def evaluate(path: str, data: str, label: str | None, device: str) -> None:
    """Prints a model's scores as JSON, on the test split of DATA if it has one."""
    model = loading.load(path, device=device)
    if isinstance(model, TextEncoder):
        raise ValueError(f"{path} is a text encoder, which has no score of its own: train it with --validation")
    if label is not None and not isinstance(model, PixelCNN):
        raise click.UsageError(f"a {model.KIND} takes no --label")
    scores = {"bits_per_dim": model.bits_per_dim(data, label)} if isinstance(model, PixelCNN) else model.evaluate(data)
    click.echo(json.dumps(scores, indent=2))


@main.command()
@click.argument("path", metavar="MODEL")
def info(path: str) -> None:
    """Prints a model's kind, size, configuration and metrics."""
    model = loading.load(path, device="cpu")
    facts = {"kind": model.KIND, "parameters": f"{model.parameter_count:,}", **model.config}
    click.echo("\n".join(_outline(facts | ({"training": model.metrics} if model.metrics else {}))))


def _outline(facts: dict[str, Any], indent: str = "") -> list[str]:
    """Long lists, such as a vocabulary, are cut short."""
    lines = []
    for name, value in facts.items():
        if isinstance(value, dict):
            lines += [f"{indent}{name}:", *_outline(value, indent + "  ")]
        elif isinstance(value, list):
            more = f", ... ({len(value)} in all)" if len(value) > 20 else ""
            lines.append(f"{indent}{name}: {', '.join(map(str, value[:20]))}{more}")
        else:
            lines.append(f"{indent}{name}: {f'{value:.6g}' if isinstance(value, float) else value}")
    return lines
