"""A trained StackGAN or StackGAN++."""

import numpy as np

from . import _pretrained
from ._arguments import precision_on, seed_or_random, whole
from ._conditions import as_floats, as_texts
from ._extension import native
from ._model import Model
from ._progress import reporting
from .data.record import Array
from .images import Images
from .text import TextEncoder


def are_embeddings(captions: object) -> bool:
    """As against text."""
    return hasattr(captions, "detach") or (isinstance(captions, np.ndarray) and captions.dtype.kind == "f")


class StackGAN(Model):
    """Draws images from captions. With a `seed`, image `k` depends only on the model, the seed, `k` and its caption.

    Attributes:
        text_encoder: The encoder stored with the model, or None if embeddings come from elsewhere.
    """

    KIND = "stackgan"

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self._native = native.StackGan(checkpoint, cuda)
        super().__init__(checkpoint, cuda)
        encoder = self._native.text_encoder()
        self.text_encoder = encoder and TextEncoder(encoder, cuda)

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
        return _pretrained.embed(source["name"], as_texts(caption), self.device, progress)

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
