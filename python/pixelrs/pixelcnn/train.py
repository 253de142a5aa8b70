"""`train_pixelcnn`."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Sequence
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from .. import _conditions, text
from .._extension import native
from .._model import Metrics
from .._training import Phase, Run, RunFolder, RunOptions, Task, fit, takes_run_options
from ..data import Data, Source
from ..data.arrays import stack
from ..images import Images
from ..text import TextEncoder
from .conditions import Conditions
from .model import PixelCNN
from .sets import ImageSets, brightest

_PREVIEW_WORK = 2 * 10**11  # multiply-adds: a second or two


@takes_run_options
def train_pixelcnn(
    data: Source,
    condition: object = None,
    *,
    arch: str | None = None,
    head: str | None = None,
    levels: int | None = None,
    channels: int | None = None,
    layers: int | None = None,
    kernel: int | None = None,
    size: int | tuple[int, int] | None = None,
    crop: int | tuple[int, int] | None = None,
    dilations: Sequence[int] | None = None,
    head_channels: int | None = None,
    embedding: int | None = None,
    mixtures: int | None = None,
    residual: bool | None = None,
    spatial: bool | None = None,
    dropout: float | None = None,
    flip: bool | None = None,
    weights: ArrayLike | None = None,
    start: PixelCNN | str | os.PathLike[str] | None = None,
    **run_options: Unpack[RunOptions],
) -> PixelCNN:
    """Trains a PixelCNN. What is left at None is chosen to suit the budget, or kept from `start`.

    >>> model = train_pixelcnn("shapes", minutes=1)

    Args:
        data: Integer images `[N,H,W]` or `[N,H,W,C]`, a Dataset, a path or a built-in set. See `read_data`.
        condition: Class labels, vectors `[N,D]`, maps `[N,H,W,K]`, grids of categories `[N,H,W]`, a pair of maps and
            labels, or a `TextEncoder` for the data's captions. By default the data's labels, or else its captions.
            False ignores them.
        arch: "gated", the default, "masked" or "single-stack".
        head: "softmax", or "logistic" for a mixture of discretised logistics, which photographs get by default.
        levels: Values run from 0 to `levels - 1`; 256 by default, or fewer where the values need no more. 8-bit
            pictures are reduced to fewer than 256, and 16-bit ones keep their values above it; arrays must fit.
            Above 256, the softmax treats values as unordered tokens.
        channels: Features of a hidden layer, and not colours: for those, pass `read_data(..., channels=1)`.
        layers: The number of layers.
        kernel: The side of each layer's convolution.
        size: Scales and crops the images to a side or `(height, width)`.
        crop: Trains on fresh random crops of this side or `(height, width)`, from pictures of any sizes.
        dilations: Of successive layers, repeated as needed.
        head_channels: The width of a hidden layer before the outputs, or 0 for none.
        embedding: Learned features of each input value, or 0 for the scaled value alone.
        mixtures: Components of the logistic head.
        residual: Has the logistic head predict each pixel as a correction to its neighbours, as photographs do by
            default.
        spatial: Also turns the class, vector or caption into a learned map.
        dropout: The share of features that training drops; none by default.
        flip: Mirrors half of the images.
        weights: One number for each image, which scales its share of the training loss. Only their ratios count.
        start: A model, or its path, to fine-tune. It keeps its own network.
    """
    run = Run.checked(run_options)
    network = {
        "arch": arch,
        "head": head,
        "levels": levels,
        "channels": channels,
        "layers": layers,
        "kernel": kernel,
        "dilations": None if dilations is None else np.ravel(dilations).tolist(),
        "head_channels": head_channels,
        "embedding": embedding,
        "mixtures": mixtures,
        "residual": residual,
        "spatial": spatial,
        "dropout": dropout,
    }
    native.PixelCnn.check_options(network)
    if channels in (1, 3):
        warnings.warn(f"channels={channels} is the network's width; for colours, see read_data's", stacklevel=2)
    start = PixelCNN._as_start(start)
    images = ImageSets.read(data, run, levels=levels, size=size, start=start.config if start else None, crop=crop)
    conditions = Conditions.of(images.sets, condition, weights, start)
    kind = conditions.kind
    taught = functools.partial(conditions.taught, images.sets.whole)
    has_maps = kind["kind"] == "map"
    images = images.watched(PixelCNN.KIND, run, network, taught, has_maps=has_maps, weights=conditions.weights)
    sets = images.sets
    held_values, held_weights = conditions.held(sets)
    if images.crop and (spatial or (arch == "single-stack" and kind["kind"] == "classes")):
        raise ValueError("this network learns a map of the whole image, so it cannot train on crops")
    encoder = condition if isinstance(condition, TextEncoder) else None
    if start and encoder and not _embeds_with(start, encoder):
        raise ValueError("start keeps its own text encoder, so it takes no other as its condition")
    # A new dropout counts as part of the model that is fine-tuned.
    identified_start = start._rebuilt(start.config | {"dropout": float(dropout)}) if start and dropout else start
    inputs = sets.inputs(sets.held and (sets.held, held_values)) | conditions.inputs(sets) | {"start": identified_start}
    if encoder:
        inputs["condition"] = encoder

    def validate(model: PixelCNN) -> Metrics:
        assert sets.held
        given = model._given_for(sets.held, held_values)
        return {"bits_per_dim": model._bits_per_dim(sets.held.images, given, weights=held_weights, progress=False)}

    given_options = network | {"flip": flip, "crop": images.crop}
    settled = {"conditioned_on": kind["kind"], "held_out": sets.set_aside}
    with RunFolder(PixelCNN.KIND, run, given_options, settled=settled, inputs=inputs) as folder:
        options = {"network": network, "flip": flip}
        describe = conditions.describer(sets)
        feed = images.feed(run.seed, describe)
        phase = Phase(PixelCNN, folder, "", run, options, start, may_stop_early=bool(sets.set_aside), feed=feed)
        if kind["kind"] == "caption" and sets.held:
            _check_held_captions(sets.held, held_values)
        columns = images.first_columns(describe)
        if kind["kind"] == "caption" and start is None:
            if encoder is None:
                # Bad options and data should fail now, and not after the encoder has trained.
                vectors = {"conditions": np.zeros((len(columns["images"]), 1), np.float32), "counts": None}
                trial = images.trainer(phase, columns | vectors, condition={"kind": "vector", "size": 1})
                if sets.held:
                    _check_validation(PixelCNN(trial.snapshot(), run.cuda), sets.held, [0.0])
                pictures = _in_bytes(sets.identified(sets.whole), trial.resolved_options()["network"]["levels"])
                encoder, rest = text.train_first("char-cnn-rnn", "fast", pictures, run, folder)
                phase = dataclasses.replace(phase, run=rest)
            kind = {"kind": "caption", "encoder": encoder.config}
        phase = phase.resumed()
        trainer = images.trainer(phase, columns, encoder, condition=kind)
        if sets.held:
            _check_validation(PixelCNN(trainer.snapshot(), run.cuda), sets.held, held_values)
        preview = functools.partial(_preview, columns["conditions"])
        task = Task(PixelCNN.KIND, trainer, PixelCNN, preview, validate if sets.held else None, "bits_per_dim")
        return fit(task, phase)


def _preview(conditions: _conditions.Given, model: PixelCNN) -> Images:
    """Some of each class, or else the first training conditions; fewer where each image is costly."""
    most = max(1, min(40, _PREVIEW_WORK // (model.parameter_count * math.prod(model.shape[:2]))))
    classes = model.classes[:10] if model._has_only_classes else []
    if classes:
        conditions = np.tile(np.arange(len(classes)), 4)
    given = None if conditions is None else conditions[:most]
    drawn = model._sample(most if given is None else len(given), given, {"temperature": 1}, seed=0, progress=False)
    return Images(drawn, drawn.levels, len(classes) or None)


def _embeds_with(model: PixelCNN, encoder: TextEncoder) -> bool:
    own = model._arrays()
    return all(np.array_equal(own.get(f"condition.text.{name}", ()), each) for name, each in encoder._arrays().items())


def _in_bytes(data: Data, levels: int) -> Data:
    """The same pictures over 0 to 255."""
    as_byte = np.linspace(0, 255, levels).astype(np.uint8)
    return data if levels == 256 else dataclasses.replace(data, images=stack(as_byte[image] for image in data.images))


def _check_held_captions(data: Data, captions: object) -> None:
    if captions is None and data.captions is None:
        raise ValueError("validation: this model is conditional: pass captions as validation=(images, captions)")
    text.check_lengths(text.all_captions(data) if captions is None else _conditions.as_texts(captions))


def _check_validation(model: PixelCNN, data: Data, condition: object) -> None:
    """Fails before training if the validation set does not suit the model."""
    try:
        first = _conditions.of_image(model._given_for(data, condition), 0)
        for image in brightest(data.images):
            model._native.score(image, first, detail="images")
    except _conditions.MissingConditionError as error:
        raise ValueError(f"validation: {error}. It goes in as validation=(images, condition)") from None
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
