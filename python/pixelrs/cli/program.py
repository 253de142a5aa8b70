"""The command group, and the commands that train, evaluate and describe."""

import inspect
import json
import shlex
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .. import __version__, loading
from .._progress import say
from .._training.folder import default_folder, is_resumable
from ..autoencoder import Autoencoder, train_autoencoder
from ..data.problems import printable
from ..pixelcnn import PixelCNN, train_pixelcnn
from ..stackgan import StackGAN, train_stackgan
from ..text import TextEncoder, train_text_encoder
from .codec import compress, decompress
from .options import DATA_HELP, device_option, options_of
from .sample import sample
from .score import score

_DEFAULT = click.core.ParameterSource.DEFAULT
_INTERRUPTED = 130  # as shells report SIGINT
_FAILURES = (ValueError, TypeError, OSError, RuntimeError, FloatingPointError, ImportError, MemoryError)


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
            if is_resumable(error):
                click.echo(f"To resume, repeat the command with --out {shlex.quote(str(folder))}", err=True)
            raise
        click.echo(folder)

    summary = (inspect.getdoc(trainer) or "").partition("\n")[0].replace("`", "")
    return click.Command(
        kind,
        callback=run,
        params=[click.Argument(["data"]), *options_of(trainer)],
        help=f"{summary}\n\n{DATA_HELP} The run folder is printed at the end.",
    )


train.add_command(_training_command(PixelCNN.KIND, train_pixelcnn))
train.add_command(_training_command(Autoencoder.KIND, train_autoencoder))
train.add_command(_training_command(TextEncoder.KIND, train_text_encoder))
train.add_command(_training_command(StackGAN.KIND, train_stackgan))


main.add_command(sample)
main.add_command(score)
main.add_command(compress)
main.add_command(decompress)


@main.command(epilog=DATA_HELP)
@click.argument("path", metavar="MODEL")
@click.argument("data")
@click.option("--label", help="PixelCNN: the class of all the images, if DATA has no labels.")
@device_option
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
    click.echo(
        "\n".join(printable(line) for line in _outline(facts | ({"training": model.metrics} if model.metrics else {})))
    )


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
