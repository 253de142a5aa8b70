"""A trained StackGAN or StackGAN++."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from . import _pretrained, metrics
from ._arguments import precision_on, seed_or_random, whole
from ._conditions import as_floats, as_texts
from ._extension import native
from ._model import Model
from ._progress import reporting
from .data import Data, Source, read_data
from .data.annotations import as_embeddings
from .data.record import Array
from .images import Images
from .text import TextEncoder, captioned

_EVALUATION_BATCH = 32


def are_embeddings(captions: object) -> bool:
    """As against text."""
    return hasattr(captions, "detach") or (isinstance(captions, np.ndarray) and captions.dtype.kind == "f")


class StackGAN(Model):
    """Draws images from captions. With a `seed`, image `k` depends only on the model, the seed, `k` and its caption."""

    KIND = "stackgan"

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self._native = native.StackGan(checkpoint, cuda)
        super().__init__(checkpoint, cuda)

    @functools.cached_property
    def text_encoder(self) -> TextEncoder | None:
        """The encoder stored with the model, or None if embeddings come from elsewhere."""
        encoder = self._native.text_encoder()
        return None if encoder is None else TextEncoder(encoder, self._cuda)

    def sample(
        self,
        caption: object = None,
        *,
        n: int = 1,
        seed: int | None = None,
        stage: int = -1,
        precision: str = "auto",
        progress: bool = True,
    ) -> Images:
        """Draws `n` consecutive images of each caption. `stage=0` gives the 64-pixel sketch.

        `caption` is a string, a list of strings, embeddings `[D]` or `[N,D]`, or None for a model without captions.

        >>> model.sample(["a red circle", "a blue square"], n=4, seed=0).save("shapes.png")
        """
        embeddings, n = self._embed(caption, progress), whole("n", n)
        columns = n if n > 1 and embeddings is not None and len(embeddings) > 1 else None
        return Images(self._draw(embeddings, n, seed, False, stage, precision, progress), columns=columns)

    def interpolate(self, first: object, second: object, *, steps: int = 8, seed: int | None = None) -> Images:
        """`steps` images along the line from one caption's embedding to another's, all from the same noise."""
        ends = [self._embed(caption, False) for caption in (first, second)]
        if ends[0] is None or ends[1] is None or len(ends[0]) != 1 or ends[0].shape != ends[1].shape:
            raise ValueError("interpolate takes one caption for each end, and a model that was trained with captions")
        line = np.linspace(ends[0][0], ends[1][0], whole("steps", steps, 2, 2**20), dtype=np.float32)
        return Images(self._draw(line, 1, seed, True, -1, "auto", True), columns=steps)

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
            `kernel_distance`, and `inception_score` if the extractor gives logits. With two different captions or
            more, `r_precision` is how often a generated image retrieves its caption, beside `r_precision_real` for
            held-out real images and `r_precision_chance`.
        """
        n, rng = whole("n", n, metrics.LEAST_IMAGES), np.random.default_rng(seed_or_random(seed))
        network = metrics.open_extractor(extractor, self.device)
        real = read_data(data, size=self.config["size"], channels=3, split="test", progress=progress)
        if len(real.images) < metrics.LEAST_IMAGES or real.images.dtype != np.uint8:
            raise ValueError(
                f"evaluate needs at least {metrics.LEAST_IMAGES} 8-bit images, "
                f"not {len(real.images)} of type {real.images.dtype}"
            )
        rows = np.sort(rng.permutation(len(real.images))[:n])
        embeddings = self._embed_one_each(real, captions, rows, rng, progress)

        def batches(description: str) -> Iterator[slice]:
            with reporting(description, progress) as report:
                for start in range(0, len(rows), _EVALUATION_BATCH):
                    report(start / len(rows))
                    yield slice(start, start + _EVALUATION_BATCH)

        def draw(part: slice) -> Array:
            given, each = (None, len(rows[part])) if embeddings is None else (embeddings[part], 1)
            return self._draw(given, each, int(rng.integers(2**63)), False, -1, "auto", False)

        generated, logits = network(map(draw, batches("generated images")))
        features, _ = network(real.images[rows[part]] for part in batches("real images"))
        scores = metrics.image_scores(features, generated, logits, network.is_standard)
        if embeddings is not None:
            scores |= metrics.retrieval_scores(features, generated, embeddings)
        return {"extractor": network.name, "samples": len(rows), **scores}

    def _embed_one_each(
        self, data: Data, captions: object, rows: Array, rng: np.random.Generator, progress: bool
    ) -> Array | None:
        """A random caption of each of `rows`. One with no known word counts against the model, and is no error."""
        kind = self.config["text"]["kind"]
        if kind == "none":
            return self._embed(captions, progress)
        if kind == "embeddings" or are_embeddings(captions):
            if captions is not None and not are_embeddings(captions):
                return self._embed(captions, progress)  # refuses text
            given = data.embeddings if captions is None else as_embeddings(captions, len(data.images))
            if given is None:
                raise ValueError("this model has no text encoder and the data no embeddings: pass them as captions")
            return given[rows, rng.integers(given.shape[1], size=len(rows))]
        owned = captioned(data, captions).captions or []
        # Embedded once each, so that equal captions have equal embeddings to the last bit.
        texts, places = np.unique([owned[row][rng.integers(len(owned[row]))] for row in rows], return_inverse=True)
        if self.text_encoder:
            return self.text_encoder._embed(texts.tolist(), False, "fp32", progress)[places]
        return self._embed_pretrained(texts.tolist(), progress)[places]

    def _embed(self, caption: object, progress: bool) -> Array | None:
        source = self.config["text"]
        if source["kind"] == "none":
            if caption is not None:
                raise ValueError("this model was trained without captions, so it takes none: use sample(n=...)")
            return None
        if are_embeddings(caption):
            return np.atleast_2d(as_floats(caption, "the embeddings"))
        if source["kind"] == "embeddings":
            raise ValueError(f"this model has no text encoder: pass float embeddings [N,{source['size']}], not text")
        if self.text_encoder:
            return self.text_encoder.encode(as_texts(caption), progress=progress)
        return self._embed_pretrained(as_texts(caption), progress)

    def _embed_pretrained(self, captions: list[str], progress: bool) -> Array:
        return _pretrained.embed_checked(self.config["text"], captions, self.device, progress)

    def _draw(
        self,
        embeddings: Array | None,
        each: int,
        seed: int | None,
        shares_noise: bool,
        stage: int,
        precision: str,
        progress: bool,
    ) -> Array:
        seed, stage, precision = (
            seed_or_random(seed),
            whole("stage", stage, -(2**62)),
            precision_on(self._cuda, precision),
        )
        with reporting("sampling", progress) as report:
            return np.asarray(self._native.sample(embeddings, each, seed, shares_noise, stage, precision, report))
