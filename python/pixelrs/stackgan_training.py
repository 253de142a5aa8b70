"""`train_stackgan`: one call for the text encoder and every stage."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from . import _pretrained, text
from ._arguments import Device, choice, device_name, number, refuse_changes, to_json, whole
from ._extension import native
from ._model import checkpoint_of, is_model_path
from ._training import Run, RunFolder, Task, fit, hold_out
from .data import Data, Source, as_images, read_data
from .data.annotations import as_embeddings
from .data.record import Array
from .images import Images
from .stackgan import StackGAN, are_embeddings
from .text import TextEncoder

ARCHS = ("v1", "v2")
SIZES = (64, 128, 256)
_SKETCH_SHARE = 0.4  # of the generator's budget, where Stage-II follows
_COLLAPSE = 0.08  # of the variety among real images

Embedded = tuple[Array | None, list[int]]  # every caption's embedding, and how many of them each image owns


class _Unset(int):
    """A default, as against the same number passed in."""


def train_stackgan(
    data: Source,
    captions: object = None,
    *,
    arch: str = "v2",
    size: int = _Unset(128),
    text_encoder: object = None,
    recipe: str = "fast",
    augment: bool = True,
    colour_consistency: float | None = None,
    matching_weight: float | None = None,
    start: StackGAN | str | os.PathLike[str] | None = None,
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
) -> StackGAN:
    """Trains a text-to-image model, with its text encoder and all its stages in one budget.

    >>> model = train_stackgan("shapes", size=64, minutes=2)

    Args:
        captions: One string or a list of strings for each image, or embeddings `[N,D]` or `[N,K,D]`. By default,
            those that come with `data`. Without any, or with False, "v2" trains unconditionally.
        arch: "v1" is StackGAN, and Stage-I alone at `size=64`. "v2" is StackGAN++.
        size: 64, 128 or 256. With `start`, by default its own.
        text_encoder: A trained `TextEncoder` or its path, an architecture to train, or a sentence-transformers model
            or its "owner/name". By default a "char-cnn-rnn" is trained.
        recipe: "fast", or "paper" for the published sizes, losses and schedule.
        augment: Whether to use Conditioning Augmentation.
        colour_consistency: The weight of StackGAN++'s loss on colour changes between sizes.
        matching_weight: How hard the fast recipe holds images to their captions; 0.2 by default. Less gives more
            variety.
        start: A model, or its path, to fine-tune or to extend to a larger `size`. It keeps its own network and text
            encoder. Its discriminators are not stored, so they start afresh.
        validation: Held-out data on which the losses are logged. They say too little to pick the best model by.

    The other options are those of `train_pixelcnn`.
    """
    run = Run.checked(epochs, steps, minutes, batch_size, lr, seed, device, precision, progress)
    start = StackGAN._as_start(start)
    size = start.config["size"] if start and isinstance(size, _Unset) else whole("size", size)
    if size not in SIZES:
        raise ValueError(f"size must be 64, 128 or 256, not {size}")
    options = {"arch": choice("arch", arch, ARCHS), "recipe": choice("recipe", recipe, text.RECIPES), "size": size}
    weights = {"colour_consistency": colour_consistency, "matching_weight": matching_weight}
    options |= {
        name: None if weight is None else number(name, weight, allow_zero=True) for name, weight in weights.items()
    }
    options |= {"augment": bool(augment)}
    if matching_weight is not None and start is None and recipe != "fast":
        raise ValueError('only recipe="fast" has a matching_weight')
    if start:
        _refuse_changes(start, options, text_encoder)

    def read(source: Source, split: str = "val") -> Data:
        return _read(source, size, split, progress)

    whole_set = _described(read(data, "train"), captions)
    source = _text_source(whole_set, text_encoder, start)
    if source is None and arch == "v1":
        raise ValueError('arch="v1" needs captions: pass some, or use arch="v2" to train without them')
    (training, _), held = hold_out((whole_set, None), validation, read)
    sets = [training, *([_described(*held)] if held else [])]
    is_trained = isinstance(source, TextEncoder)
    call = {"model": StackGAN.KIND, "text_encoder": "given" if is_trained else source, **options, **run.identity()}
    inputs = {"data": training, "validation": held, "start": start, "encoder": source if is_trained else None}

    with RunFolder(out, call, inputs) as folder:
        if source in text.ARCHS:
            source, run = text.train_first(str(source), recipe, training, run, folder), run.share(1 - text.BUDGET_SHARE)
        embedded = [_embed(each, source, run) for each in sets]
        if arch == "v1" and size > 64 and start is None:
            sketches = [_read(each, 64, "train", False) for each in sets]
            start = _fit(
                options | {"size": 64},
                sketches,
                embedded,
                source,
                None,
                run.share(_SKETCH_SHARE),
                lambda: folder.path() / "stage-1",
            )
            run = run.share(1 - _SKETCH_SHARE)
        return _fit(options, sets, embedded, source, start, run, folder.path)


def _refuse_changes(start: StackGAN, options: dict[str, Any], text_encoder: object) -> None:
    """A lone first stage is the same in both architectures, so either can extend it."""
    kept = ("recipe", "augment", *(["arch"] if start.config["size"] > 64 else []))
    refuse_changes(train_stackgan, start.config, {name: options[name] for name in kept})
    if text_encoder in text.ARCHS and (not start.text_encoder or start.text_encoder.config["arch"] != text_encoder):
        raise ValueError(f"start keeps its own text encoder, so it cannot train a {text_encoder}")


def _read(source: Source, size: int, split: str, progress: bool) -> Data:
    """At 76/64 of `size`, which leaves room for random crops. Arrays that have `size` already stay whole."""
    array = source.images if isinstance(source, Data) else source
    is_exact = hasattr(array, "__array__") and as_images(array).shape[1:3] == (size, size)
    return read_data(source, size=size if is_exact else size * 76 // 64, channels=3, split=split, progress=progress)


def _described(data: Data, captions: object) -> Data:
    if captions is False:
        return Data(data.images)
    if are_embeddings(captions):
        return Data(data.images, embeddings=as_embeddings(captions, len(data.images)))
    return dataclasses.replace(data if captions is None else text.captioned(data, captions), labels=None)


def _text_source(data: Data, text_encoder: object, start: StackGAN | None) -> TextEncoder | str | None:
    """An encoder, an architecture to train, a pretrained model's name, "embeddings", or None for no captions."""
    if start:
        stored = start.config["text"]
        text_encoder = start.text_encoder or stored.get("name", stored["kind"])
        if text_encoder == "none":
            if data.captions:
                warnings.warn("start was trained without captions, so these are ignored", stacklevel=3)
            return None
        if stored["kind"] == "pretrained":
            _pretrained.embed_checked(stored, [], start.device, False)
    elif text_encoder is None:
        return "char-cnn-rnn" if data.captions else None if data.embeddings is None else "embeddings"
    if text_encoder == "embeddings":
        return "embeddings"
    text.captioned(data, None)
    if isinstance(text_encoder, str | os.PathLike) and not start:
        path = Path(text_encoder).expanduser()
        if is_model_path(path):
            return TextEncoder._as_start(path)
        # A mistyped path must not be sent to a model hub as a name.
        if len(path.parts) > 1 and not path.exists() and Path(path.parts[0]).is_dir():
            raise FileNotFoundError(f"there is no text encoder at {path}")
    if isinstance(text_encoder, str) and "/" not in text_encoder and not start:
        return choice("text_encoder", text_encoder, (*text.ARCHS, "embeddings"))
    return text_encoder if isinstance(text_encoder, TextEncoder) else _pretrained.name_of(text_encoder)


def _embed(data: Data, source: TextEncoder | str | None, run: Run) -> Embedded:
    if source is None:
        return None, []
    if source == "embeddings":
        if data.embeddings is None:
            raise ValueError("the data has no precomputed embeddings: pass them as captions")
        count, each, width = data.embeddings.shape
        return data.embeddings.reshape(-1, width), [each] * count
    captions, counts = text.flattened(text.captioned(data, None))
    if isinstance(source, str):
        return _pretrained.embed(source, captions, device_name(run.cuda), run.progress), counts
    return TextEncoder(source._checkpoint, run.cuda)._embed(captions, False, run.precision, run.progress), counts


def _stored_text(source: TextEncoder | str | None, embeddings: Array | None, run: Run) -> dict[str, Any]:
    """How the checkpoint says where embeddings come from."""
    if source is None or embeddings is None:
        return {"kind": "none"}
    if isinstance(source, TextEncoder):
        return {"kind": "encoder", "encoder": source.config}
    if source == "embeddings":
        return {"kind": "embeddings", "size": embeddings.shape[1]}
    return _pretrained.describe(source, device_name(run.cuda))


def _fit(
    options: dict[str, Any],
    sets: list[Data],
    embedded: list[Embedded],
    source: TextEncoder | str | None,
    start: StackGAN | None,
    run: Run,
    folder: Callable[[], Path],
) -> StackGAN:
    """`sets` and `embedded` are the training data, then any validation data."""
    embeddings = embedded[0][0]
    checkpoints = checkpoint_of(source), checkpoint_of(start)
    stored = _stored_text(source, embeddings, run)
    trainer, *judges = (
        native.Trainer.stackgan(run.for_rust(), to_json(options), data.images, to_json(stored), *texts, *checkpoints)
        for data, texts in zip(sets, embedded, strict=True)
    )
    real_variety = _variety(_evenly(sets[0].images, 32))

    def preview(model: StackGAN) -> Images:
        some = None if embeddings is None else _evenly(embeddings, 8)
        return model.sample(some, n=32 if some is None else 4, seed=0, progress=False)

    def fault(model: StackGAN) -> str | None:
        share = _variety(np.asarray(preview(model))) / max(real_variety, 1e-9)
        return (
            f"the generator has collapsed: its images vary {share:.0%} as much as real ones"
            if share < _COLLAPSE and real_variety
            else None
        )

    validate = (lambda _: judges[0].assess(trainer)) if judges else None
    return fit(Task(f"stackgan {options['size']} px", trainer, StackGAN, preview, validate, fault=fault), run, folder)


def _evenly(rows: Array, count: int) -> Array:
    return np.take(rows, np.linspace(0, len(rows) - 1, count).astype(int), axis=0)


def _variety(images: Array) -> float:
    """How much images differ from each other, or within themselves if that is less: flat colour scores 0 too."""
    return float(min(images.std(axis=0).mean(), images.std(axis=(1, 2)).mean()))
