"""`train_stackgan`: one call for the text encoder and every stage."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from .. import text
from .._arguments import sides_of
from .._extension import native
from .._model import checkpoint_of
from .._training import (
    Columns,
    Feed,
    Phase,
    Run,
    RunFolder,
    RunOptions,
    Sets,
    Task,
    fit,
    stored_call,
    takes_run_options,
)
from ..data import Data, Source, as_images, read_data
from ..data.record import Array
from ..data.rereading import Rereader, seeded
from ..data.rows import take
from ..images import Images
from ..text import TextEncoder
from . import conditions
from .conditions import TextSource
from .features import open_features
from .model import StackGAN

_SKETCH_SHARE = 0.4  # of the generator's budget, where Stage-II follows
_COLLAPSE = 0.08  # of the variety among real images
_NETWORK_OPTIONS = ("arch", "recipe", "size", "augment")


@takes_run_options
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
    **run_options: Unpack[RunOptions],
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
    """
    run = Run.checked(run_options)
    start = StackGAN._as_start(start)
    given = {
        "arch": arch,
        "recipe": recipe,
        "size": None if size is None else _size(size),
        "augment": augment,
        "flip": flip,
        "colour_consistency": colour_consistency,
        "matching_weight": matching_weight,
    }
    # What the call leaves open, a run that it resumes has settled already.
    stored = stored_call(StackGAN.KIND, run)
    earlier = {name: stored.get(name) for name in ("flip", *(() if start else _NETWORK_OPTIONS)) if given[name] is None}
    options, sketch_size = native.StackGan.resolve(given | earlier, checkpoint_of(start))
    is_fast = options["recipe"] == "fast"
    if features and not is_fast:
        raise ValueError('only recipe="fast" has features')
    if features is None and stored:
        features = stored["features"]
    if stored and stored["text_encoder"] is None:
        captions = False
    if text_encoder is None and stored.get("text_encoder") in text.ARCHS:
        text_encoder = stored["text_encoder"]

    sides = _sides(options["size"])
    with seeded(data):
        roomy = _read(data, sides, "train", run, with_margin=True)
    # A crop would cut an object on a plain ground, and the generator would learn that.
    crops = stored["crops"] if stored else not (is_fast and _has_plain_ground(roomy.images))

    def fitted(roomy: Data) -> Data:
        return roomy if crops else _read(roomy, sides, "train", run, with_margin=False)

    def read(other: Source) -> Data:
        return fitted(_read(other, sides, "val", run, with_margin=True))

    first = fitted(roomy)
    rereader = Rereader.of(data, first, read)
    if rereader and captions is not None and captions is not False:
        rereader.require_order("captions")
    whole_set = conditions.described(first, captions)
    source = conditions.source_for(whole_set, text_encoder, options["recipe"], start)
    if source is None and options["arch"] == "v1":
        raise ValueError('arch="v1" needs captions or labels: pass some, or use arch="v2" to train without them')
    if source is None:
        whole_set = Data(whole_set.images)
    split = Sets.named_by(run.validation, whole_set, read, rereader)
    training = split.training
    held = split.held
    if rereader and split.rows and captions is not None:
        held = take(whole_set, split.rows[1])  # the caller's own captions come with the first reading
    sets = [training, *([conditions.described(held, split.held_condition)] if held else [])]
    conditions.check(sets, source, start)
    frozen = open_features(features) if is_fast else None
    frozen_weights = native.Checkpoint("features", {}, frozen.weights) if frozen else None
    if frozen_weights:
        native.StackGan.check_features(frozen_weights)

    encoder = source if isinstance(source, TextEncoder) else None
    is_inherited = start is not None and encoder is start.text_encoder and stored.get("text_encoder") != "given"
    learns_words = is_inherited and encoder is not None and text.has_new_words(encoder, training)
    settled = {
        **{name: options[name] for name in (() if start else _NETWORK_OPTIONS)},
        "size": options["size"],
        "text_encoder": "extended" if learns_words else "given" if encoder else source,
        "features": frozen.name if frozen else False,
        "crops": crops,
    }
    inputs = split.inputs(held and (held, split.held_condition)) | {
        "start": start,
        "encoder": encoder,
        "feature_weights": frozen and [frozen.weights[name] for name in sorted(frozen.weights)],
    }
    with RunFolder(StackGAN.KIND, run, given, settled=settled, inputs=inputs) as folder:
        if source and (learns_words or source in text.ARCHS):
            source, run = text.train_first(source, options["recipe"], training, run, folder)
        stored_text = conditions.stored_form(source, whole_set, start, run)
        columns = [conditions.columns(each, source, stored_text, run) for each in sets]
        material = _Material(sets, columns, source, stored_text, frozen_weights)

        def feed(sides: list[int]) -> Feed | None:
            def fresh_columns(fresh: Data) -> Columns:
                images = {"images": _read(Data(fresh.images), sides, "train", run, with_margin=crops).images}
                if captions is not None:
                    return images
                return images | conditions.columns(fresh, source, stored_text, dataclasses.replace(run, progress=False))

            return split.feed(run.seed, fresh_columns)

        if options["arch"] == "v1" and start is None and sketch_size != sides:
            sketches = [_read(each, sketch_size, "train", run, with_margin=crops) for each in sets]
            sketch_options = options | {"size": _size(sketch_size)}
            stage = Phase(
                StackGAN, folder, "stage-1", run.share(_SKETCH_SHARE), sketch_options, None, feed=feed(sketch_size)
            )
            start = dataclasses.replace(material, sets=sketches).fit(stage)
            run = run.share(1 - _SKETCH_SHARE)
        return material.fit(Phase(StackGAN, folder, "", run, options, start, feed=feed(sides)))


def _size(size: object) -> int | list[int]:
    """As a configuration stores it."""
    height, width = sides_of(size)
    return height if height == width else [height, width]


def _sides(size: int | list[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else size


def _read(source: Source, sides: list[int], split: str, run: Run, *, with_margin: bool) -> Data:
    """The margin, up to 76/64 of `sides`, leaves room for random crops. Arrays of just that size get none."""
    height, width = sides
    array = source.images if isinstance(source, Data) else source
    is_exact = hasattr(array, "__array__") and as_images(array).shape[1:3] == (height, width)
    size = (height * 76 // 64, width * 76 // 64) if with_margin and not is_exact else (height, width)
    return read_data(source, size=size, channels=3, split=split, progress=run.progress)


def _has_plain_ground(images: Array) -> bool:
    """Whether the edge of a typical picture is all one colour, as that of a drawing, a sprite or a product is."""
    some = _evenly(images, 64).astype(int)
    edges = np.concatenate([some[:, 0], some[:, -1], some[:, :, 0], some[:, :, -1]], axis=1)
    is_ground = np.abs(edges - np.median(edges, axis=1, keepdims=True)).max(axis=2) <= 8
    return bool(np.median(is_ground.mean(axis=1)) >= 0.9)


@dataclass(frozen=True)
class _Material:
    """What trains one generator: all of StackGAN++, or one of StackGAN's two stages."""

    sets: list[Data]  # the training data, then any validation data
    columns: list[dict[str, Any]]  # the conditions of each
    source: TextSource
    stored_text: dict[str, Any]
    features: native.Checkpoint | None

    def fit(self, phase: Phase[StackGAN]) -> StackGAN:
        phase = phase.resumed()
        new_text = None if phase.start and self._keeps_text_of(phase.start) else self.stored_text
        encoder = self.source if isinstance(self.source, TextEncoder) else None
        trainer, *validators = (
            phase.trainer({"images": data.images, **columns}, encoder=encoder, features=self.features, text=new_text)
            for data, columns in zip(self.sets, self.columns, strict=True)
        )
        validate = (lambda _: validators[0].validate(trainer)) if validators else None
        title = f"stackgan {'x'.join(map(str, np.atleast_1d(phase.options['size'])))} px"
        return fit(Task(title, trainer, StackGAN, self._preview, validate, fault=self._fault), phase)

    def _keeps_text_of(self, start: StackGAN) -> bool:
        """If it does, the embeddings are standardised as they were when `start` was trained."""
        own = start.config["text"]
        if isinstance(self.source, TextEncoder):
            return start.text_encoder is not None and start.text_encoder._equals(self.source)
        return bool({**own, "probe": None} == {**self.stored_text, "probe": None})

    def _preview(self, model: StackGAN) -> Images:
        values = self.columns[0].get("conditions")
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
