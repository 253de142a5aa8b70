"""Text encoders, trained to put a caption near its image."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from . import nn
from ._conditions import as_texts
from ._extension import native
from ._model import Model
from ._progress import reporting
from ._training import Phase, Run, RunFolder, RunOptions, Sets, Task, fingerprint, fit, takes_run_options, words_of
from .data import Data, Source, as_captions, read_data
from .data.record import Array
from .data.rereading import Rereader, seeded

ARCHS = ("bag-of-bigrams", "char-cnn", "char-cnn-rnn", "word-cnn", "word-cnn-rnn")
_BUDGET_SHARE = 0.08  # of a call that trains an encoder before its own model
_MOST_BAG_MINUTES = 0.25  # of such a call: enough for a bag's default steps
_FEW_NEW_WORDS = 0.01  # of all the words of a set's captions
_IMAGE_SIZE = 38
_LEAST_HELD = 8  # the loss contrasts images with each other


class TextEncoder(Model):
    """Maps a caption to a vector. Its alphabet and words are those of its training captions."""

    KIND = "text-encoder"

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self._native = native.TextEncoder(checkpoint, cuda)
        super().__init__(checkpoint, cuda)

    def encode(self, captions: str | Sequence[str], *, progress: bool = True) -> Array:
        """Unit vectors `[N,D]`, for one caption or a list. A caption of which no word is known is an error."""
        return self._embed(as_texts(captions), checked=True, progress=progress)

    def to_torch(self) -> "nn.TextEncoder":
        """A module with a copy of the weights, on this model's device and in evaluation mode."""
        return nn.TextEncoder.from_model(self)

    def _equals(self, other: "TextEncoder") -> bool:
        return fingerprint(self) == fingerprint(other)

    def _extended(self, data: Data) -> "TextEncoder":
        """A copy that has tokens for the new words and characters of `data`'s captions."""
        return TextEncoder(self._native.extended(all_captions(data)), self._cuda)

    def _embed(self, captions: list[str], *, checked: bool = False, precision: str = "fp32", progress: bool) -> Array:
        with reporting("embedding captions", progress) as report:
            return self._native.embed(captions, checked=checked, precision=precision, report=report).numpy()


@takes_run_options
def train_text_encoder(
    data: Source,
    captions: object = None,
    *,
    arch: str | None = None,
    recipe: str | None = None,
    layers: int | None = None,
    start: TextEncoder | str | os.PathLike[str] | None = None,
    **run_options: Unpack[RunOptions],
) -> TextEncoder:
    """Trains a text encoder on captioned images, with no download.

    Args:
        captions: One string or a list of strings for each image. By default, those that come with `data`.
        arch: "bag-of-bigrams", the default, "word-cnn", "word-cnn-rnn", "char-cnn" or "char-cnn-rnn". The default of
            the paper's recipe, and where there are `layers`, is "char-cnn-rnn".
        recipe: "fast", the default, is small, with a contrastive loss. "paper" has the published widths and hinge loss.
        layers: Recurrent layers; 1 by default.
        start: An encoder, or its path, to fine-tune. It also learns the captions' new words.
    """
    run = Run.checked(run_options)
    options = {"arch": arch, "recipe": recipe, "layers": layers}
    native.TextEncoder.arch_for(options)  # refuses an option of the wrong type, before any data is read
    start = TextEncoder._as_start(start)

    def read(source: Source, split: str = "val", progress: bool = run.progress) -> Data:
        return read_data(source, size=_IMAGE_SIZE, channels=3, split=split, progress=progress)

    with seeded(data):
        first = read(data, "train")
    whole_set = captioned(first, captions)
    rereader = Rereader.of(data, first, lambda items: read(items, progress=False))
    if rereader and captions is not None:
        rereader.require_order("captions")
        rereader.captions = whole_set.captions
    sets = Sets.named_by(run.validation, whole_set, read, rereader)
    planned = options | ({"arch": start.config["arch"]} if start else {})
    epochs = native.TextEncoder.planned_epochs(planned, len(whole_set.images), run.for_rust())
    sets = sets.watched(TextEncoder.KIND, run, epochs, taught=lambda: words_of(whole_set), least=_LEAST_HELD)
    held = sets.held and captioned(sets.held, sets.held_condition)
    inputs = sets.inputs(held) | {"start": start}
    with RunFolder(TextEncoder.KIND, run, options, settled={"held_out": sets.set_aside}, inputs=inputs) as folder:
        feed = sets.feed(run.seed, lambda fresh: {"images": fresh.images, **caption_columns(fresh)})
        phase = Phase(TextEncoder, folder, "", run, options, start, may_stop_early=bool(sets.set_aside), feed=feed)
        return _fit(phase, sets.training, held)


def default_arch(recipe: str) -> str:
    return native.TextEncoder.arch_for({"recipe": recipe})


def check_lengths(captions: list[str]) -> None:
    native.TextEncoder.check_lengths(captions)


def has_new_words(encoder: TextEncoder, data: Data) -> bool:
    """Whether `encoder` would miss more than a stray word of `data`'s captions."""
    return encoder._native.unknown_share(all_captions(data)) > _FEW_NEW_WORDS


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
    # The call's batch size, rate and callback are for its own model.
    own_run = dataclasses.replace(run.share(share), batch_size=None, lr=None, callback=None)
    phase = Phase(TextEncoder, folder, TextEncoder.KIND, own_run, {"arch": arch, "recipe": recipe}, start)
    return _fit(phase, small, None), run.share(1 - share)


def captioned(data: Data, captions: object) -> Data:
    """`data` with `captions` in place of its own, if they are given."""
    if captions is not None:
        return dataclasses.replace(data, captions=as_captions(captions, len(data.images)), embeddings=None)
    if data.captions is None:
        raise ValueError("the data has no captions: pass captions, or put a .txt file beside each image")
    return data


def all_captions(data: Data) -> list[str]:
    return [text for texts in data.captions or [] for text in texts]


def caption_columns(data: Data) -> dict[str, Any]:
    """All captions in one list, and how many of them each image owns."""
    return {
        "conditions": all_captions(data),
        "counts": np.array([len(texts) for texts in data.captions or []], np.int64),
    }


def _fit(phase: Phase[TextEncoder], data: Data, held: Data | None) -> TextEncoder:
    phase = dataclasses.replace(phase, start=phase.start and phase.start._extended(data)).resumed()
    trainer = phase.trainer({"images": data.images, **caption_columns(data)})
    validator = None
    if held:
        twin = dataclasses.replace(phase, start=TextEncoder(trainer.snapshot(), None))
        validator = twin.trainer({"images": held.images, **caption_columns(held)})
    validate = (lambda _: validator.validate(trainer)) if validator else None
    return fit(Task("text encoder", trainer, TextEncoder, validate=validate, score="loss"), phase)
