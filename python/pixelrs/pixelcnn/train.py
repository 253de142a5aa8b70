"""`train_pixelcnn`."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from .. import _conditions, text
from .._extension import native
from .._model import Metrics
from .._training import Phase, Run, RunFolder, RunOptions, Task, fit, hold_out, takes_run_options
from ..data import Data, Source, read_data
from ..data.record import Array
from ..images import Images
from ..text import TextEncoder
from .model import PixelCNN, fitted_to, read_at

_PREVIEW_WORK = 2 * 10**11  # multiply-adds: a second or two


def read_to_train(
    data: Source, start: dict[str, Any] | None, levels: int | None, size: object, progress: bool
) -> tuple[Data, Callable[[Source], Data]]:
    """The training data, and a reader of validation data. Files take the shape of `start`, or else of the former."""

    def read(source: Source, split: str, shape: Sequence[int] | None) -> Data:
        options = fitted_to(shape, source) | ({} if size is None else {"size": size})
        return read_at(start["levels"] if start else levels, source, split=split, progress=progress, **options)

    training = read(data, "train", [start[key] for key in ("height", "width", "colours")] if start else None)
    return training, lambda source: read(source, "val", training.images.shape[1:])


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
    dilations: Sequence[int] | None = None,
    head_channels: int | None = None,
    embedding: int | None = None,
    mixtures: int | None = None,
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
        condition: Class labels, vectors `[N,D]`, maps `[N,H,W,K]`, or a `TextEncoder` for the data's captions.
            By default the data's labels, or else its captions. False ignores them.
        arch: "gated", the default, "masked" or "single-stack".
        head: "softmax", the default, or "logistic" for a mixture of discretised logistics.
        levels: Values run from 0 to `levels - 1`; 256 by default. Pictures from files and built-in sets are reduced to
            fewer than 256; arrays must fit. Above 256, the softmax treats values as unordered tokens.
        channels: Features of a hidden layer, and not colours: for those, pass `read_data(..., channels=1)`.
        layers: The number of layers.
        kernel: The side of each layer's convolution.
        size: Scales and crops the images to a side or `(height, width)`.
        dilations: Of successive layers, repeated as needed.
        head_channels: The width of a hidden layer before the outputs, or 0 for none.
        embedding: Learned features of each input value, or 0 for the scaled value alone.
        mixtures: Components of the logistic head.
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
        "spatial": spatial,
        "dropout": dropout,
    }
    native.PixelCnn.check_options(network)
    if channels in (1, 3):
        warnings.warn(f"channels={channels} is the network's width; for colours, see read_data's", stacklevel=2)
    start = PixelCNN._as_start(start)
    whole_set, read = read_to_train(data, start.config if start else None, levels, size, run.progress)
    kind, values = _condition_of(whole_set, condition, start)
    (training, values), held = hold_out((whole_set, values), run.validation, read)
    loss_weights, held_weights = _split_weights(weights, whole_set, run.validation)
    encoder = condition if isinstance(condition, TextEncoder) else None
    if start and encoder and not _embeds_with(start, encoder):
        raise ValueError("start keeps its own text encoder, so it takes no other as its condition")
    # A new dropout counts as part of the model that is fine-tuned.
    identified_start = start._rebuilt(start.config | {"dropout": float(dropout)}) if start and dropout else start
    inputs = {
        "data": training,
        "condition": encoder or values,
        "weights": loss_weights,
        "validation": held,
        "start": identified_start,
    }

    def build(phase: Phase[PixelCNN], kind: dict[str, Any], values: object) -> native.Trainer:
        if kind["kind"] == "caption":
            columns = text.caption_columns(training)
        else:
            columns = {"conditions": _conditions.convert(values, kind, training.images.shape[1:3])}
        if loss_weights is not None:
            columns["weights"] = loss_weights
        return phase.trainer({"images": training.images, **columns}, encoder=encoder, condition=kind)

    def preview(model: PixelCNN) -> Images:
        """Some of each class, or else the first images' conditions; fewer where each image is costly."""
        most = max(1, min(40, _PREVIEW_WORK // (model.parameter_count * math.prod(model.shape[:2]))))
        classes = model.classes[:10]
        own: Any = classes * 4 or (_conditions.that_came_with(training, kind) if values is None else values)
        given = _conditions.convert(None if own is None else own[:most], kind, model.shape[:2])
        drawn = model._sample(most if given is None else len(given), given, {"temperature": 1}, seed=0, progress=False)
        return Images(drawn, drawn.levels, len(classes) or None)

    def validate(model: PixelCNN) -> Metrics:
        if held is None:
            return {}
        nats = -np.average(model.log_prob(*held, progress=False), weights=held_weights)
        return {"bits_per_dim": float(nats) / math.prod(model.shape) / math.log(2)}

    settled = {"conditioned_on": kind["kind"]}
    with RunFolder(PixelCNN.KIND, run, network | {"flip": flip}, settled=settled, inputs=inputs) as folder:
        phase = Phase(PixelCNN, folder, "", run, {"network": network, "flip": flip}, start)
        if kind["kind"] == "caption" and start is None:
            if encoder is None:
                # Bad options should fail now, and not after the encoder has trained.
                trial = build(phase, {"kind": "vector", "size": 1}, np.zeros((len(training.images), 1)))
                pictures = _in_bytes(training, trial.resolved_options()["network"]["levels"])
                encoder, rest = text.train_first("char-cnn-rnn", "fast", pictures, run, folder)
                phase = dataclasses.replace(phase, run=rest)
            kind = {"kind": "caption", "encoder": encoder.config}
        phase = phase.resumed()
        trainer = build(phase, kind, values)
        if held:
            _check_validation(PixelCNN(trainer.snapshot(), run.cuda), *held)
        return fit(Task(PixelCNN.KIND, trainer, PixelCNN, preview, validate if held else None, "bits_per_dim"), phase)


def _split_weights(weights: ArrayLike | None, data: Data, validation: object) -> tuple[Array | None, Array | None]:
    """Those of the training images, and those of any images that `validation` holds out of them."""
    if weights is None:
        return None, None
    values = np.asarray(weights, np.float64)
    if values.shape != (len(data.images),):
        raise ValueError(f"weights must be one number for each of the {len(data.images)} images, not {values.shape}")
    share = validation if isinstance(validation, Real) else None
    (training, _), held = hold_out((Data(values), None), share, read_data)
    if held is None:
        return values, None
    if not (held[0].images.min() >= 0 and 0 < held[0].images.sum() < math.inf):
        raise ValueError("weights must be finite, not negative, and not all zero among the held-out images")
    return training.images, held[0].images


def _embeds_with(model: PixelCNN, encoder: TextEncoder) -> bool:
    own = model._arrays()
    return all(np.array_equal(own.get(f"condition.text.{name}", ()), each) for name, each in encoder._arrays().items())


def _in_bytes(data: Data, levels: int) -> Data:
    """The same pictures over 0 to 255."""
    as_byte = np.linspace(0, 255, levels).astype(np.uint8)
    return data if levels == 256 else dataclasses.replace(data, images=as_byte[data.images])


def _condition_of(data: Data, condition: object, start: PixelCNN | None) -> tuple[dict[str, Any], object]:
    """The kind of condition, and its values unless they are the data's captions."""
    fixed = start.config["condition"] if start else None
    if condition is False or (fixed and fixed["kind"] == "none" and condition is None):
        return fixed or {"kind": "none"}, None
    has_only_captions = condition is None and data.labels is None and data.captions
    wants_captions = fixed["kind"] == "caption" if fixed else has_only_captions
    if wants_captions or isinstance(condition, TextEncoder):
        text.captioned(data, None)
        return fixed or {"kind": "caption"}, None
    if condition is None and data.labels is None:
        return fixed or {"kind": "none"}, None
    if fixed and isinstance(condition, str | int):  # one class of the model, for all the images
        condition = [condition] * len(data.images)
    kind, values = _conditions.describe(data.labels if condition is None else condition, len(data.images))
    return fixed or kind, values


def _check_validation(model: PixelCNN, data: Data, condition: object) -> None:
    """Fails before training if the validation set does not suit the model."""
    try:
        images, given = model._read(data, condition)
        if given is not None and len(given) not in (1, len(images)):
            raise ValueError(f"there are {len(given)} conditions for {len(images)} images")
        first = None if given is None else given[:1]
        model._native.score(brightest(images), first, detail="images")
    except _conditions.MissingConditionError as error:
        raise ValueError(f"validation: {error}. It goes in as validation=(images, condition)") from None
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None


def brightest(images: Array) -> Array:
    """The image with the largest value, as a batch of one. If a model takes it, it takes them all."""
    index = int(images.reshape(len(images), -1).max(1).argmax())
    return images[index : index + 1]
