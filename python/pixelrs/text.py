"""Text encoders, trained to put a caption near its image."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from ._arguments import Device, choice, refuse_changes, to_json, whole
from ._conditions import as_texts
from ._extension import native
from ._model import Model, checkpoint_of
from ._progress import reporting
from ._training import Run, RunFolder, Task, fingerprint, fit, hold_out, resumed_model, stored_call
from .data import Data, Source, as_captions, read_data
from .data.record import Array

ARCHS = ("bag-of-bigrams", "char-cnn", "char-cnn-rnn", "word-cnn", "word-cnn-rnn")
RECIPES = ("fast", "paper")
_BUDGET_SHARE = 0.08  # of a call that trains an encoder before its own model
_MOST_BAG_MINUTES = 0.25  # of such a call: enough for a bag's default steps
_FEW_NEW_WORDS = 0.01  # of all the words of a set's captions
_IMAGE_SIZE = 38


class TextEncoder(Model):
    """Maps a caption to a vector. Its alphabet and words are those of its training captions."""

    KIND = "text-encoder"

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self._native = native.TextEncoder(checkpoint, cuda)
        super().__init__(checkpoint, cuda)

    def encode(self, captions: str | Sequence[str], *, progress: bool = True) -> Array:
        """Unit vectors `[N,D]`, for one caption or a list. A caption of which no word is known is an error."""
        return self._embed(as_texts(captions), True, "fp32", progress)

    def _equals(self, other: "TextEncoder") -> bool:
        return fingerprint(self) == fingerprint(other)

    def _extended(self, data: Data) -> "TextEncoder":
        """A copy that has tokens for the new words and characters of `data`'s captions."""
        return TextEncoder(self._native.extended(flattened(data)[0]), self._cuda)

    def _embed(self, captions: list[str], checked: bool, precision: str, progress: bool) -> Array:
        with reporting("embedding captions", progress) as report:
            return np.asarray(self._native.embed(captions, checked, precision, report))


def train_text_encoder(
    data: Source,
    captions: object = None,
    *,
    arch: str | None = None,
    recipe: str = "fast",
    layers: int | None = None,
    start: TextEncoder | str | os.PathLike[str] | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    validation: object = None,
    seed: int = 0,
    device: Device = "auto",
    precision: str = "auto",
    progress: bool = True,
    out: str | os.PathLike[str] | None = None,
) -> TextEncoder:
    """Trains a text encoder on captioned images, with no download.

    Args:
        captions: One string or a list of strings for each image. By default, those that come with `data`.
        arch: "bag-of-bigrams", the default, "word-cnn", "word-cnn-rnn", "char-cnn" or "char-cnn-rnn". The default of
            the paper's recipe, and where there are `layers`, is "char-cnn-rnn".
        recipe: "fast" is small, with a contrastive loss. "paper" has the published widths and hinge loss.
        layers: Recurrent layers; 1 by default.
        start: An encoder, or its path, to fine-tune. It also learns the captions' new words.

    The other options are those of `train_pixelcnn`.
    """
    run = Run.checked(epochs, steps, minutes, batch_size, lr, seed, device, precision, progress)
    start = TextEncoder._as_start(start)
    layers = None if layers is None else whole("layers", layers)
    if start:
        own = start.config | {"layers": start.config["recurrent_layers"]}
        refuse_changes(train_text_encoder, own, {"arch": arch, "layers": layers})
    if arch is None:
        usual = default_arch(recipe) if layers is None else "char-cnn-rnn"
        arch = stored_call(out, TextEncoder.KIND, run).get("arch", start.config["arch"] if start else usual)
    options = {"arch": choice("arch", arch, ARCHS), "recipe": choice("recipe", recipe, RECIPES), "layers": layers}

    def read(source: Source, split: str = "val") -> Data:
        return read_data(source, size=_IMAGE_SIZE, channels=3, split=split, progress=progress)

    (training, _), held = hold_out((captioned(read(data, "train"), captions), None), validation, read)
    held_data = held and captioned(*held)
    inputs = {"data": training, "validation": held_data, "start": start}
    with RunFolder(out, {"model": TextEncoder.KIND, **options, **run.identity()}, inputs) as folder:
        return _fit(options, training, held_data, start, run, folder, "")


def default_arch(recipe: str) -> str:
    return "bag-of-bigrams" if recipe == "fast" else "char-cnn-rnn"


def has_new_words(encoder: TextEncoder, data: Data) -> bool:
    """Whether `encoder` would miss more than a stray word of `data`'s captions."""
    return encoder._native.unknown_share(flattened(data)[0]) > _FEW_NEW_WORDS


def train_first(
    source: TextEncoder | str, recipe: str, data: Data, run: Run, folder: RunFolder
) -> tuple[TextEncoder, Run]:
    """Trains an architecture or fine-tunes an encoder for a call's own model. Also returns what is left of `run`."""
    small = read_data(Data(data.images, captions=data.captions), size=_IMAGE_SIZE, channels=3)
    start = source if isinstance(source, TextEncoder) else None
    arch = start.config["arch"] if start else source
    share = _BUDGET_SHARE
    if arch == "bag-of-bigrams" and run.budget and "minutes" in run.budget:
        share = min(share, _MOST_BAG_MINUTES / run.budget["minutes"])
    # The call's batch size and rate are for its own model.
    own_run = dataclasses.replace(run.share(share), batch_size=None, lr=None)
    options = {"arch": arch, "recipe": recipe}
    return _fit(options, small, None, start, own_run, folder, TextEncoder.KIND), run.share(1 - share)


def captioned(data: Data, captions: object) -> Data:
    """`data` with `captions` in place of its own, if they are given."""
    if captions is not None:
        return dataclasses.replace(data, captions=as_captions(captions, len(data.images)), embeddings=None)
    if data.captions is None:
        raise ValueError("the data has no captions: pass captions, or put a .txt file beside each image")
    return data


def flattened(data: Data) -> tuple[list[str], list[int]]:
    """All captions in one list, and how many of them each image owns."""
    return [text for texts in data.captions or [] for text in texts], [len(texts) for texts in data.captions or []]


def _fit(
    options: object, data: Data, held: Data | None, start: TextEncoder | None, run: Run, folder: RunFolder, name: str
) -> TextEncoder:
    def trainer_on(data: Data, start: native.Checkpoint | None) -> native.Trainer:
        return native.Trainer.text_encoder(run.for_rust(), to_json(options), data.images, *flattened(data), start)

    start = resumed_model(TextEncoder, folder, name, run) or (start and start._extended(data))
    trainer = trainer_on(data, checkpoint_of(start))
    judge = held and trainer_on(held, trainer.snapshot())
    validate = (lambda _: judge.validate(trainer)) if judge else None
    return fit(
        Task("text encoder", trainer, TextEncoder, validate=validate, score="loss"), run, lambda: folder.path() / name
    )
