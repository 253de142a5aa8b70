"""A trained StackGAN or StackGAN++."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import nn
from .._arguments import seed_or_random, whole
from .._conditions import as_numbers, as_texts, class_indices
from .._devices import precision_on
from .._extension import native
from .._model import Model
from .._progress import reporting
from ..data import Data, Source, as_labels, read_data
from ..data.annotations import as_embeddings
from ..data.record import Array
from ..images import Images
from ..text import TextEncoder, captioned
from . import metrics, pretrained, retrieval

_EVALUATION_BATCH = 32


def are_embeddings(captions: object) -> bool:
    """As against text."""
    return hasattr(captions, "detach") or (isinstance(captions, np.ndarray) and captions.dtype.kind == "f")


class StackGAN(Model):
    """Draws images from captions. With a `seed`, image `k` depends only on the model, the seed, `k` and its caption.

    Attributes:
        sizes: The height and width of each stage's image, from the sketch on.
        noise_size: The normal values that one image takes: z, and then Conditioning Augmentation's.
    """

    KIND = "stackgan"

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self._native = native.StackGan(checkpoint, cuda)
        super().__init__(checkpoint, cuda)
        sizes, self.noise_size = self._native.layout()
        self.sizes = [(height, width) for height, width in sizes]

    @functools.cached_property
    def text_encoder(self) -> TextEncoder | None:
        """The encoder stored with the model, or None if embeddings come from elsewhere."""
        encoder = self._native.text_encoder()
        return None if encoder is None else TextEncoder(encoder, self._cuda)

    @property
    def classes(self) -> list[Any]:
        """The class labels in order; empty unless the model is conditioned on classes."""
        return list(self.config["text"].get("labels", []))

    def sample(
        self,
        caption: object = None,
        *,
        n: int = 1,
        seed: int | None = None,
        noise: object = None,
        truncation: float = 1.0,
        stage: int = -1,
        precision: str = "auto",
        progress: bool = True,
    ) -> Images:
        """Draws `n` consecutive images of each caption.

        >>> model.sample(["a red circle", "a blue square"], n=4, seed=0).save("shapes.png")

        Args:
            caption: A string or a class label, a list of them, or embeddings `[D]` or `[N,D]`. A model without captions
                takes None; so does one with classes, which then take turns.
            noise: Standard normal `[N, noise_size]`, in place of a seed: a row for each image, or the `n` rows that
                every caption gets. A lone caption gets an image for each row.
            truncation: Scales the noise. Below 1, images are more typical and less varied.
            stage: 0 gives the sketch, and -1 the last stage.
        """
        conditions = None if caption is None and self.classes else self._conditions(caption, progress)
        captions = 1 if conditions is None else len(conditions)
        each = whole("n", n)
        if noise is not None and seed is not None:
            raise ValueError("pass noise or a seed, not both")
        source: int | Array = seed_or_random(seed)
        if noise is not None:
            source = np.atleast_2d(as_numbers(noise, "the noise")).astype(np.float32)
            if captions == 1 and each == 1:
                each = len(source)
            elif len(source) == each:
                source = np.concatenate([source] * captions)
        columns = each if each > 1 and captions > 1 else None
        if caption is None and self.classes:
            conditions = np.arange(whole("n", each, 1, 2**24)) % len(self.classes)
            each = 1
        return Images(
            self._generate(
                conditions, each, source, truncation=truncation, stage=stage, precision=precision, progress=progress
            ),
            columns=columns,
        )

    def stages(self, caption: object = None, *, n: int = 1, seed: int | None = None, truncation: float = 1.0) -> Images:
        """The images of `sample`, each after its own earlier stages, which are enlarged to its size: one row each."""
        seed = seed_or_random(seed)
        height, width = self.sizes[-1]
        enlarged = []
        for stage, (own_height, own_width) in enumerate(self.sizes):
            drawn = np.asarray(self.sample(caption, n=n, seed=seed, truncation=truncation, stage=stage))
            rows = drawn.take(np.arange(height) * own_height // height, axis=1)
            enlarged.append(rows.take(np.arange(width) * own_width // width, axis=2))
        return Images(np.stack(enlarged, axis=1).reshape(-1, height, width, 3), columns=len(self.sizes))

    def condition(self, caption: object) -> tuple[Array, Array]:
        """Conditioning Augmentation's mean and standard deviation for the sketch: a row of each for each caption."""
        conditions = self._conditions(caption, progress=False)
        if conditions is None:
            raise ValueError("this model was trained without captions, so it has no condition")
        mean, deviation = self._native.condition(conditions)
        return np.asarray(mean), np.asarray(deviation)

    def interpolate(
        self,
        first: object = None,
        second: object = None,
        *,
        steps: int = 8,
        seed: int | None = None,
        seeds: tuple[int, int] | None = None,
        truncation: float = 1.0,
    ) -> Images:
        """`steps` images along the line from one caption's embedding to another's, all from the noise of `seed`.

        With `seeds`, the noise also walks from one seed's to the other's. The captions may then be one, or none.

        >>> model.interpolate("a red circle", seeds=(0, 1), steps=24).save_animation("walk.gif")
        """
        shares = np.linspace(0, 1, whole("steps", steps, 2, 2**20), dtype=np.float32)[:, None]
        if seeds is None and second is None:
            raise ValueError(
                "interpolate takes one caption for each end, of a model trained with captions, or seeds=(a, b) to walk "
                "the noise"
            )
        if seeds is None:
            seeds = (seed_or_random(seed),) * 2
        elif seed is not None or np.shape(seeds) != (2,):
            raise ValueError("seeds must be two integers, and takes the place of seed")
        ends = [native.StackGan.noise(whole("each seed", each, 0, 2**64 - 1), 1, self.noise_size) for each in seeds]
        noise = _arc(np.asarray(ends[0])[0], np.asarray(ends[1])[0], shares)
        start, end = (self._one_embedding(caption) for caption in (first, first if second is None else second))
        if start is None or end is None:
            return Images(self._generate(None, steps, noise, truncation=truncation), columns=steps)
        return Images(
            self._generate(start * (1 - shares) + end * shares, 1, noise, truncation=truncation), columns=steps
        )

    def to_torch(self) -> "nn.Generator":
        """A module with a copy of the weights, on this model's device and in evaluation mode."""
        return nn.Generator.from_model(self)

    def evaluate(
        self,
        data: Source,
        captions: object = None,
        *,
        extractor: str | torch.nn.Module = metrics.DEFAULT_EXTRACTOR,
        n: int = 10_000,
        seed: int = 0,
        progress: bool = True,
    ) -> dict[str, Any]:
        """Draws one image for a caption of each real image in `data`'s test split, and compares the two sets.

        Needs the `metrics` extra. Figures are comparable only at the same extractor and sample count.

        >>> model.evaluate("shapes")["frechet_distance"]

        Args:
            captions: As in `train_stackgan`. By default, those that come with `data`.
            extractor: A timm model's name, "inception" for the standard weights, or a module that maps floats
                `[N,3,H,W]` in [0, 1] to features `[N,F]` or to a pair of features and class logits.
            n: The most real images to use. A larger set is sampled at random.

        Returns:
            `extractor`, `samples` (in each set), `frechet_distance` (named `fid` with "inception" only),
            `kernel_distance`, `coverage`, and `inception_score` if the extractor gives logits. With two different
            captions or more, `r_precision` is how often a generated image retrieves its caption, beside
            `r_precision_real` for held-out real images and `r_precision_chance`; `caption_auc` and `caption_auc_real`
            are how often it prefers its caption to one other.
        """
        n = whole("n", n, metrics.LEAST_IMAGES)
        rng = np.random.default_rng(seed_or_random(seed))
        network = metrics.open_extractor(extractor, self.device)
        real = read_data(data, size=self.sizes[-1], channels=3, split="test", progress=progress)
        if len(real.images) < metrics.LEAST_IMAGES or real.images.dtype != np.uint8:
            raise ValueError(
                f"evaluate needs at least {metrics.LEAST_IMAGES} 8-bit images, "
                f"not {len(real.images)} of type {real.images.dtype}"
            )
        rows = np.sort(rng.permutation(len(real.images))[:n])
        conditions, descriptions = self._prompts(real, captions, rows, rng, progress)

        def batches(description: str) -> Iterator[slice]:
            with reporting(description, progress) as report:
                for start in range(0, len(rows), _EVALUATION_BATCH):
                    report(start / len(rows))
                    yield slice(start, start + _EVALUATION_BATCH)

        def draw(part: slice) -> Array:
            own_seed = int(rng.integers(2**63))
            if conditions is None:
                return self._generate(None, len(rows[part]), own_seed, progress=False)
            return self._generate(conditions[part], 1, own_seed, progress=False)

        generated, logits = network(map(draw, batches("generated images")))
        features, _ = network(real.images[rows[part]] for part in batches("real images"))
        scores = metrics.image_scores(features, generated, logits, network.is_standard)
        if descriptions is not None:
            scores |= retrieval.scores(features, generated, descriptions)
        return {"extractor": network.name, "samples": len(rows), **scores}

    def _prompts(
        self, data: Data, captions: object, rows: Array, rng: np.random.Generator, progress: bool
    ) -> tuple[Array | None, retrieval.Descriptions | None]:
        """A random caption of each of `rows`: as the generator takes it, and as retrieval does.

        One with no known word counts against the model, and is no error.
        """
        kind = self.config["text"]["kind"]
        if kind == "none":
            return self._conditions(captions, progress), None
        if kind == "classes":
            labels = data.labels if captions is None else as_labels(captions, len(data.images))
            if labels is None:
                raise ValueError("this model draws classes, and the data has no labels: pass them as captions")
            indices = class_indices(labels[rows], self.classes)
            return indices, retrieval.Descriptions.of_vectors(self._one_hot(indices)[:, None], np.zeros_like(indices))
        if kind == "embeddings" or are_embeddings(captions):
            if captions is not None and not are_embeddings(captions):
                self._conditions(captions, progress)  # refuses text
            given = data.embeddings if captions is None else as_embeddings(captions, len(data.images))
            if given is None:
                raise ValueError("this model has no text encoder and the data no embeddings: pass them as captions")
            picks = rng.integers(given.shape[1], size=len(rows))
            return given[rows, picks], retrieval.Descriptions.of_vectors(given[rows], picks)
        every = captioned(data, captions).captions or []
        owned = [every[row] for row in rows]
        asked = [texts[rng.integers(len(texts))] for texts in owned]
        descriptions = retrieval.Descriptions.of_words(owned, asked)
        if self.text_encoder:
            return self.text_encoder._embed(asked, progress=progress), descriptions
        return self._embed_pretrained(asked, progress), descriptions

    def _conditions(self, caption: object, progress: bool) -> Array | None:
        """Embeddings `[N,D]`, or class indices `[N]`."""
        source = self.config["text"]
        if source["kind"] == "none":
            if caption is not None:
                raise ValueError("this model was trained without captions, so it takes none: use sample(n=...)")
            return None
        if source["kind"] == "classes":
            if caption is None:
                raise ValueError(f"this model draws classes: pass a label, such as {self.classes[0]!r}")
            return class_indices(caption, self.classes)
        if are_embeddings(caption):
            return np.ascontiguousarray(np.atleast_2d(as_numbers(caption, "the embeddings")), np.float32)
        if source["kind"] == "embeddings":
            raise ValueError(f"this model has no text encoder: pass float embeddings [N,{source['size']}], not text")
        if self.text_encoder:
            return self.text_encoder.encode(as_texts(caption), progress=progress)
        return self._embed_pretrained(as_texts(caption), progress)

    def _one_embedding(self, caption: object) -> Array | None:
        conditions = self._conditions(caption, progress=False)
        if conditions is None:
            return None
        if len(conditions) != 1:
            raise ValueError("interpolate takes one caption for each end")
        self._native.condition(conditions)  # checks its length
        return self._one_hot(conditions) if self.classes else conditions

    def _one_hot(self, indices: Array) -> Array:
        return np.equal.outer(indices, np.arange(len(self.classes))).astype(np.float32)

    def _embed_pretrained(self, captions: list[str], progress: bool) -> Array:
        return pretrained.embed_checked(self.config["text"], captions, self.device, progress)

    def _generate(
        self,
        conditions: Array | None,
        each: int,
        noise: int | Array,
        *,
        truncation: float = 1.0,
        stage: int = -1,
        precision: str = "auto",
        progress: bool = True,
    ) -> Array:
        """`noise` is a seed, or a row for each image."""
        precision = precision_on(self._cuda, precision)
        request = {"each": each, "truncation": truncation, "stage": stage, "precision": precision}
        with reporting("sampling", progress) as report:
            return self._native.sample(request, conditions=conditions, noise=noise, report=report).numpy()


def _arc(first: Array, second: Array, shares: Array) -> Array:
    """Spherical interpolation. A straight line would pass through noise much shorter than any seen in training."""
    if np.array_equal(first, second):
        return np.tile(first, (len(shares), 1))
    angle = np.arccos(np.clip(first @ second / np.linalg.norm(first) / np.linalg.norm(second), -1, 1))
    weights = np.sin((1 - shares) * angle) / np.sin(angle), np.sin(shares * angle) / np.sin(angle)
    return np.asarray(weights[0] * first + weights[1] * second, np.float32)
