"""`train_stackgan`: one call for the text encoder and every stage."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import _stackgan_conditions as conditions
from . import text
from ._arguments import Device, choice, number, to_json, whole
from ._extension import native
from ._features import Features, open_features
from ._model import checkpoint_of
from ._stackgan_conditions import Embedded, TextSource
from ._training import Run, RunFolder, Task, fit, hold_out, resumed_model, stored_call
from .data import Data, Source, as_images, read_data
from .data.record import Array
from .images import Images
from .stackgan import StackGAN
from .text import TextEncoder

ARCHS = ("v1", "v2")
_DEFAULTS: dict[str, Any] = {"arch": "v2", "recipe": "fast", "size": 128, "augment": True}
_SKETCH_SHARE = 0.4  # of the generator's budget, where Stage-II follows
_COLLAPSE = 0.08  # of the variety among real images
_FORMAT_1_STEPS = 40_000  # the fast recipe's default budget in run folders of that format


def train_stackgan(
    data: Source,
    captions: object = None,
    *,
    arch: str | None = None,
    size: int | tuple[int, int] | None = None,
    text_encoder: object = None,
    recipe: str | None = None,
    features: str | os.PathLike[str] | bool | None = None,
    flip: bool | None = None,
    augment: bool | None = None,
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
            those that come with `data`, or else its class labels. With none of these, or False, "v2" has no condition.
        arch: "v2", the default, is StackGAN++. "v1" is StackGAN, and Stage-I alone at `size=64`.
        size: A side or `(height, width)`, each from 64 to 512. By default 128, or that of `start`. The paper's recipe
            takes 64, 128 or 256.
        text_encoder: A trained `TextEncoder` or its path, an architecture to train, or a sentence-transformers model
            or its "owner/name". By default a "bag-of-bigrams" is trained, or that of `start` learns any new words.
        recipe: "fast", the default, or "paper" for the published sizes, losses and schedule.
        features: The frozen network that the fast recipe's discriminator reads: a timm name, a path, or False for
            none. By default EfficientNet-Lite0, which is downloaded once, or none if that fails.
        flip: Mirrors half of the training images, so samples face either way. By default only the paper's recipe does.
        augment: Whether to use Conditioning Augmentation, as is the default.
        colour_consistency: The weight of StackGAN++'s loss on colour changes between sizes, in the paper's recipe.
        matching_weight: How hard the fast recipe holds images to their captions. Less gives more variety.
        start: A model or its path to fine-tune, or "flowers" for the bundled one. It keeps its own network, at any
            `size`. Its discriminators are not stored, so they start afresh.
        validation: Held-out data on which the losses are logged. They say too little to pick the best model by.

    The other options are those of `train_pixelcnn`.
    """
    run = Run.checked(epochs, steps, minutes, batch_size, lr, seed, device, precision, progress)
    start = StackGAN._as_start(start)
    options = _network_options(arch, recipe, size, augment, start)
    options["colour_consistency"] = _weight("colour_consistency", colour_consistency)
    options["matching_weight"] = _weight("matching_weight", matching_weight)
    if options["recipe"] != "fast" and (matching_weight is not None or features):
        raise ValueError('only recipe="fast" has a matching_weight and features')

    # What the call leaves open, a run that it resumes has settled already.
    stored = stored_call(out, StackGAN.KIND, run)
    if flip is None:
        flip = stored.get("flip", options["recipe"] == "paper")
    options["flip"] = bool(flip)
    if features is None and stored:
        features = stored["features"]
    if stored and stored["text_encoder"] is None:
        captions = False
    if text_encoder is None and stored.get("text_encoder") in text.ARCHS:
        text_encoder = stored["text_encoder"]
    native.StackGan.check_options(to_json(options), checkpoint_of(start))

    def read(source: Source, split: str = "val") -> Data:
        roomy = _read(source, options["size"], True, split, progress)
        return roomy if crops else _read(roomy, options["size"], False, split, progress)

    crops = stored.get("crops", True)
    whole_set = read(data, "train")
    if not stored and options["recipe"] == "fast" and _has_plain_ground(whole_set.images):
        crops = False  # a crop would cut the objects, and the generator would learn that
        whole_set = _read(whole_set, options["size"], crops, "train", progress)
    whole_set = conditions.described(whole_set, captions)
    source = conditions.source_for(whole_set, text_encoder, options["recipe"], start)
    if source is None and options["arch"] == "v1":
        raise ValueError('arch="v1" needs captions or labels: pass some, or use arch="v2" to train without them')
    if source is None:
        whole_set = Data(whole_set.images)
    (training, _), held = hold_out((whole_set, None), validation, read)
    sets = [training, *([conditions.described(*held)] if held else [])]
    frozen = open_features(features) if options["recipe"] == "fast" else None

    is_inherited = start is not None and source is start.text_encoder
    learns_words = is_inherited and stored.get("text_encoder") != "given" and text.has_new_words(source, training)
    encoder_name = "extended" if learns_words else "given" if isinstance(source, TextEncoder) else source
    call = {"model": StackGAN.KIND, "text_encoder": encoder_name, "features": frozen.name if frozen else False}
    call["crops"] = crops
    inputs = {
        "data": training,
        "validation": held,
        "start": start,
        "encoder": source if isinstance(source, TextEncoder) else None,
        "feature_weights": frozen and list(frozen.weights.values()),
    }
    with RunFolder(out, call | options | run.identity(), inputs) as folder:
        if frozen:
            native.StackGan.check_features(_as_checkpoint(frozen))
        if learns_words or source in text.ARCHS:
            source, run = text.train_first(source, options["recipe"], training, run, folder)
        if stored.get("pixelrs_run") == 1 and run.budget is None and options["recipe"] == "fast":
            run = dataclasses.replace(run, budget={"steps": _FORMAT_1_STEPS})
        stored_text = conditions.stored_form(source, whole_set, start, run)
        embedded = [conditions.embed(each, source, stored_text, run) for each in sets]
        phase = _Phase(options, sets, embedded, source, stored_text, frozen)
        sketch_size = native.StackGan.sketch_size(to_json(options))
        if options["arch"] == "v1" and start is None and sketch_size != _sides(options["size"]):
            size = sketch_size[0] if sketch_size[0] == sketch_size[1] else sketch_size
            sketches = [_read(each, size, crops, "train", False) for each in sets]
            first = dataclasses.replace(phase, options=options | {"size": size}, sets=sketches)
            start = first.fit(None, run.share(_SKETCH_SHARE), folder, "stage-1")
            run = run.share(1 - _SKETCH_SHARE)
        return phase.fit(start, run, folder, "")


def _network_options(
    arch: str | None, recipe: str | None, size: object, augment: bool | None, start: StackGAN | None
) -> dict[str, Any]:
    """What is not given is the default, or that of `start`."""
    asked: dict[str, Any] = {
        "arch": None if arch is None else choice("arch", arch, ARCHS),
        "recipe": None if recipe is None else choice("recipe", recipe, text.RECIPES),
        "size": None if size is None else _size(size),
        "augment": None if augment is None else bool(augment),
    }
    given = {name: value for name, value in asked.items() if value is not None}
    if start is None:
        return _DEFAULTS | given
    # A lone first stage is the same in both architectures, so either can extend it.
    kept = ("recipe", "augment", *(["arch"] if len(start.sizes) > 1 else []))
    for name in given.keys() & kept:
        if given[name] != start.config[name]:
            raise ValueError(f"start keeps its own network, with {name}={start.config[name]!r}, not {given[name]!r}")
    return _DEFAULTS | {name: start.config[name] for name in (*kept, "size")} | given


def _size(size: object) -> int | list[int]:
    """As a configuration stores it."""
    if not isinstance(size, tuple | list):
        return whole("size", size)
    if len(size) != 2:
        raise ValueError(f"size must be a side or (height, width), not {size!r:.80}")
    height, width = (whole("each side of size", side) for side in size)
    return height if height == width else [height, width]


def _sides(size: int | list[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else size


def _weight(name: str, weight: float | None) -> float | None:
    return None if weight is None else number(name, weight, allow_zero=True)


def _read(source: Source, size: int | list[int], crops: bool, split: str, progress: bool) -> Data:
    """At 76/64 of `size` if there are to be random `crops`. Arrays that have `size` already stay whole."""
    height, width = _sides(size)
    array = source.images if isinstance(source, Data) else source
    is_exact = hasattr(array, "__array__") and as_images(array).shape[1:3] == (height, width)
    roomy = (height, width) if is_exact or not crops else (height * 76 // 64, width * 76 // 64)
    return read_data(source, size=roomy, channels=3, split=split, progress=progress)


def _has_plain_ground(images: Array) -> bool:
    """Whether the edge of a typical picture is all one colour, as that of a drawing, a sprite or a product is."""
    some = _evenly(images, 64).astype(int)
    edges = np.concatenate([some[:, 0], some[:, -1], some[:, :, 0], some[:, :, -1]], axis=1)
    is_ground = np.abs(edges - np.median(edges, axis=1, keepdims=True)).max(axis=2) <= 8
    return bool(np.median(is_ground.mean(axis=1)) >= 0.9)


def _as_checkpoint(features: Features) -> native.Checkpoint:
    return native.Checkpoint("features", "{}", features.weights)


@dataclass(frozen=True)
class _Phase:
    """The training of one generator: all of StackGAN++, or one of StackGAN's two stages."""

    options: dict[str, Any]
    sets: list[Data]  # the training data, then any validation data
    embedded: list[Embedded]  # of each
    source: TextSource
    stored_text: dict[str, Any]
    features: Features | None

    def fit(self, start: StackGAN | None, run: Run, folder: RunFolder, name: str) -> StackGAN:
        # A run keeps the network that it began with, whatever the recipe would choose now.
        start = resumed_model(StackGAN, folder, name, run) or start
        trainer, *validators = (self._trainer(start, run, *each) for each in zip(self.sets, self.embedded, strict=True))
        validate: Callable[[StackGAN], Any] | None = (lambda _: validators[0].validate(trainer)) if validators else None
        title = f"stackgan {'x'.join(map(str, np.atleast_1d(self.options['size'])))} px"
        task = Task(title, trainer, StackGAN, self._preview, validate, fault=self._fault)
        return fit(task, run, lambda: Path(folder.path(), name))

    def _trainer(self, start: StackGAN | None, run: Run, data: Data, embedded: Embedded) -> native.Trainer:
        return native.Trainer.stackgan(
            run.for_rust(),
            to_json(self.options),
            data.images,
            to_json(None if start and self._keeps_text_of(start) else self.stored_text),
            embedded.values,
            embedded.counts,
            checkpoint_of(self.source),
            checkpoint_of(start),
            self.features and _as_checkpoint(self.features),
        )

    def _keeps_text_of(self, start: StackGAN) -> bool:
        """If it does, the embeddings are standardised as they were when `start` was trained."""
        own = start.config["text"]
        if isinstance(self.source, TextEncoder):
            return start.text_encoder is not None and start.text_encoder._equals(self.source)
        return bool({**own, "probe": None} == {**self.stored_text, "probe": None})

    def _preview(self, model: StackGAN) -> Images:
        values = self.embedded[0].values
        if values is None or model.classes:
            return model.sample(n=32, seed=0, progress=False)
        return model.sample(_evenly(values, 8), n=4, seed=0, progress=False)

    def _fault(self, model: StackGAN) -> str | None:
        real_variety = _variety(_evenly(self.sets[0].images, 32))
        share = _variety(np.asarray(self._preview(model))) / max(real_variety, 1e-9)
        if share < _COLLAPSE and real_variety:
            return f"the generator has collapsed: its images vary {share:.0%} as much as real ones"
        return None


def _evenly(rows: Array, count: int) -> Array:
    return np.take(rows, np.linspace(0, len(rows) - 1, count).astype(int), axis=0)


def _variety(images: Array) -> float:
    """How much images differ from each other, or within themselves if that is less: flat colour scores 0 too."""
    return float(min(images.std(axis=0).mean(), images.std(axis=(1, 2)).mean()))
