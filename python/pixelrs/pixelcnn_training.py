"""`train_pixelcnn`."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _conditions, text
from ._arguments import Device, choice, number, refuse_changes, to_json, whole
from ._extension import native
from ._model import Metrics, checkpoint_of
from ._training import Run, RunFolder, Task, fit, hold_out
from .data import Data, Source
from .data.record import Array
from .images import Images
from .pixelcnn import PixelCNN, fitted_to, read_at
from .text import TextEncoder

ARCHS = ("masked", "single-stack", "gated")
HEADS = ("softmax", "logistic")
_MOST_SIDE = 1024
_PREVIEW_WORK = 2 * 10**11  # multiply-adds: a second or two


def network_options(
    arch: str, head: str, dilations: Sequence[int] | None, dropout: float, **sizes: int | None
) -> dict[str, Any]:
    """Checks the types. Rust checks the limits, and fills in what is None."""
    return {
        "arch": choice("arch", arch, ARCHS),
        "head": choice("head", head, HEADS),
        "dilations": None
        if dilations is None
        else [whole("each dilation", each) for each in np.ravel(dilations).tolist()],
        "dropout": number("dropout", dropout, allow_zero=True),
        **{name: None if size is None else whole(name, size, 0) for name, size in sizes.items()},
    }


def to_fine_tune(config: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A trained network's configuration with any new dropout. Other changes are refused."""
    refuse_changes(train_pixelcnn, config, {name: value for name, value in options.items() if name != "dropout"})
    return config | {"dropout": options["dropout"] or config["dropout"]}


def read_to_train(
    data: Source, start: dict[str, Any] | None, levels: int, size: object, progress: bool
) -> tuple[Data, Callable[[Source], Data]]:
    """The training data, and a reader of validation data. Files take the shape of `start`, or else of the former."""

    def read(source: Source, split: str, shape: Sequence[int] | None) -> Data:
        options = fitted_to(shape, source) | ({} if size is None else {"size": size})
        return read_at(start["levels"] if start else levels, source, split=split, progress=progress, **options)

    training = read(data, "train", [start[key] for key in ("height", "width", "colours")] if start else None)
    if max(training.images.shape[1:3]) > _MOST_SIDE:
        raise ValueError(f"a PixelCNN's height and width must be at most {_MOST_SIDE}: pass size=, such as size=32")
    return training, lambda source: read(source, "val", training.images.shape[1:])


def train_pixelcnn(
    data: Source,
    condition: object = None,
    *,
    arch: str = "gated",
    head: str = "softmax",
    levels: int = 256,
    channels: int | None = None,
    layers: int | None = None,
    kernel: int | None = None,
    size: int | tuple[int, int] | None = None,
    dilations: Sequence[int] | None = None,
    head_channels: int | None = None,
    embedding: int | None = None,
    mixtures: int = 10,
    spatial: bool = False,
    dropout: float = 0.0,
    flip: bool = False,
    start: PixelCNN | str | os.PathLike[str] | None = None,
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
) -> PixelCNN:
    """Trains a PixelCNN. Sizes left at None are chosen to suit the budget.

    >>> model = train_pixelcnn("shapes", minutes=1)

    Args:
        data: Integer images `[N,H,W]` or `[N,H,W,C]`, a Dataset, a path or a built-in set. See `read_data`.
        condition: Class labels, vectors `[N,D]`, maps `[N,H,W,K]`, or a `TextEncoder` for the data's captions.
            By default the data's labels, or else its captions. False ignores them.
        arch: "gated", "masked" or "single-stack".
        head: "softmax", or "logistic" for a mixture of `mixtures` discretised logistics.
        levels: Values run from 0 to `levels - 1`. Pictures from files and built-in sets are reduced to fewer
            than 256; arrays must fit. Above 256, the softmax treats values as unordered tokens.
        channels: Features of a hidden layer, and not colours: for those, pass `read_data(..., channels=1)`.
        size: Scales and crops the images to a side or `(height, width)`.
        dilations: Of successive layers, repeated as needed.
        head_channels: The width of a hidden layer before the outputs, or 0 for none.
        embedding: Learned features of each input value, or 0 for the scaled value alone.
        spatial: Also turns the class, vector or caption into a learned map.
        flip: Mirrors half of the images.
        start: A model, or its path, to fine-tune. It keeps its own network.
        epochs, steps, minutes: One budget, which the learning-rate schedule fits.
        validation: A share of the data, other data, or `(data, condition)`. The best model on it is returned.
        precision: Of training: "fp32", "bf16", or "auto" for bf16 where the device has it.
        out: The run folder; by default a new one under `runs/`. The same call on the same folder resumes.
    """
    run = Run.checked(epochs, steps, minutes, batch_size, lr, seed, device, precision, progress)
    sizes = {"channels": channels, "layers": layers, "kernel": kernel, "head_channels": head_channels}
    options = network_options(
        arch, head, dilations, dropout, levels=levels, embedding=embedding, mixtures=mixtures, **sizes
    )
    options |= {"spatial": bool(spatial), "flip": bool(flip)}
    if channels in (1, 3):
        warnings.warn(f"channels={channels} is the network's width; for colours, see read_data's", stacklevel=2)
    if start := PixelCNN._as_start(start):
        start = start._rebuilt(to_fine_tune(start.config, options))
        levels = start.config["levels"]

    whole_set, read = read_to_train(data, start.config if start else None, levels, size, progress)
    kind, values = _condition_of(whole_set, condition, start)
    (training, values), held = hold_out((whole_set, values), validation, read)
    encoder = condition if isinstance(condition, TextEncoder) else None
    inputs = {"data": training, "condition": encoder or values, "validation": held, "start": start}
    call = {"model": PixelCNN.KIND, "conditioned_on": kind["kind"], **options, **run.identity()}

    def build(kind: dict[str, Any], values: object) -> native.Trainer:
        captions, counts = text.flattened(training)
        given = captions if kind["kind"] == "caption" else _conditions.convert(values, kind, training.images.shape[1:3])
        network = run.for_rust(), to_json(options), training.images, to_json(kind)
        return native.Trainer.pixelcnn(*network, given, counts, checkpoint_of(encoder), checkpoint_of(start))

    def preview(model: PixelCNN) -> Images:
        """Some of each class, or else the first images' conditions; fewer where each image is costly."""
        most = max(1, min(40, _PREVIEW_WORK // (model.parameter_count * math.prod(model.shape[:2]))))
        classes = model.classes[:10]
        own: Any = classes * 4 or (_conditions.that_came_with(training, kind) if values is None else values)
        given = _conditions.convert(None if own is None else own[:most], kind, model.shape[:2])
        drawn = model._draw(most if given is None else len(given), given, (1.0, None), 0, False)
        return Images(drawn, levels, len(classes) or None)

    def validate(model: PixelCNN) -> Metrics:
        return {"bits_per_dim": model.bits_per_dim(*held, progress=False)} if held else {}

    with RunFolder(out, call, inputs) as folder:
        if kind["kind"] == "caption" and start is None:
            if encoder is None:
                # Bad options should fail now, and not after the encoder has trained.
                build({"kind": "vector", "size": 1}, np.zeros((len(training.images), 1)))
                encoder, run = text.train_first("char-cnn-rnn", "fast", _in_bytes(training, levels), run, folder)
            kind = {"kind": "caption", "encoder": encoder.config}
        trainer = build(kind, values)
        if held:
            _check_validation(PixelCNN(trainer.snapshot(), run.cuda), *held)
        task = Task(PixelCNN.KIND, trainer, PixelCNN, preview, validate if held else None, "bits_per_dim")
        return fit(task, run, folder.path)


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
        model._native.log_prob(brightest(images), None if given is None else given[:1], False, float)
    except ValueError as error:
        hint = ". It goes in as validation=(images, condition)" if "is conditional" in str(error) else ""
        raise ValueError(f"validation: {error}{hint}") from None


def brightest(images: Array) -> Array:
    """The image with the largest value, as a batch of one. If a model takes it, it takes them all."""
    index = int(images.reshape(len(images), -1).max(1).argmax())
    return images[index : index + 1]
