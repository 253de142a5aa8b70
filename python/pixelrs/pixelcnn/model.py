"""A trained PixelCNN."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _conditions, _graphs, nn
from .._arguments import seed_or_random, whole
from .._extension import native
from .._model import Model
from .._progress import part_of, reporting
from ..data import Data, Source, read_data
from ..data.arrays import to_numpy
from ..data.record import Array
from ..images import Images


def read_at(levels: int | None, source: Source, **options: Any) -> Data:
    """`read_data`, with 8-bit pictures reduced to `levels`. Arrays may hold tokens, so they never are."""
    data = read_data(source, **options)
    is_picture = isinstance(source, str | os.PathLike) and not os.fspath(source).lower().endswith((".npy", ".npz"))
    if (
        is_picture
        and isinstance(levels, int | np.integer)
        and 1 < levels < 256
        and max(levels, 128) <= data.images.max() <= 255
    ):
        return dataclasses.replace(data, images=(np.arange(256) * levels // 256).astype(np.uint8)[data.images])
    return data


def fitted_to(shape: Sequence[int] | None, source: Source) -> dict[str, Any]:
    """The options that read files at a model's height, width and channels. Arrays are never changed unasked."""
    if shape is None or not isinstance(source, str | os.PathLike):
        return {}
    return {"size": (shape[0], shape[1]), "channels": shape[2] if shape[2] in (1, 3) else None}


def read_for(config: dict[str, Any], images: Source) -> Data:
    """Files are read at the model's size, from the test split. Arrays are never resized, and may be a lone image."""
    size = config["height"], config["width"]
    colours = config["colours"]
    if isinstance(images, str | os.PathLike):
        return read_at(config["levels"], images, split="test", **fitted_to((*size, colours), images))
    shape = tuple(getattr(images, "shape", ()))
    is_batch = colours == 1 and shape[1:] == size
    is_lone = shape == (*size, colours) or (colours == 1 and shape == size)
    if is_batch:
        return read_data(to_numpy(images)[..., None])
    return read_data(to_numpy(images)[None] if is_lone else images)


class PixelCNN(Model):
    """An autoregressive model of images.

    A `condition` is one value for all images or one for each: a class label, a vector, a map or a caption, whichever
    the model was trained with. With a `seed`, image `k` depends only on the model, the seed, `k` and its condition.
    """

    KIND = "pixelcnn"

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self._native = native.PixelCnn(checkpoint, cuda)
        super().__init__(checkpoint, cuda)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one image: height, width and channels."""
        return self.config["height"], self.config["width"], self.config["colours"]

    @property
    def classes(self) -> list[Any]:
        """The class labels in order; empty unless the model is conditioned on classes."""
        return list(self.config["condition"].get("labels", []))

    def sample(
        self,
        n: int | None = None,
        condition: object = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        backend: str = "native",
        progress: bool = True,
    ) -> Images:
        """Draws `n` images, by default one for each condition. Without a condition, the classes take turns.

        A `temperature` below 1 favours likely values, and 0 takes the likeliest. `top_k` keeps only that many.
        The "native" `backend` runs on the CPU, wherever the model is; "tensor" runs on the model's device; "kernel" is
        one CUDA kernel for whole images, and has not yet run on a GPU.

        >>> model.sample(12, condition=7, seed=0).save("sevens.png")
        """
        if hasattr(n, "__len__") and getattr(n, "ndim", 1) > 0:
            raise TypeError("n is the number of images: pass labels, vectors or captions as condition=")
        count = None if n is None else whole("n", n, 1, 2**34 // math.prod(self.shape))
        if condition is None and self.classes:
            given: _conditions.Given = np.arange(count or len(self.classes)) % len(self.classes)
        else:
            given = self._given(condition)
        count = count or (1 if given is None else len(given))
        request = {"temperature": temperature, "top_k": top_k, "backend": backend}
        return self._sample(count, given, request, seed=seed, progress=progress)

    def complete(
        self,
        images: Source,
        known: object,
        condition: object = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        progress: bool = True,
    ) -> Images:
        """Keeps the pixels where `known` is true, and draws the rest.

        A drawn pixel depends on earlier pixels only, those above it and to its left. Known pixels that come later
        are kept, but do not influence it.

        `known` is `[H,W]` for all images, `[N,H,W]`, or `[N or 1,H,W,C]` to keep single channels.
        """
        array, given = self._read(images, condition)
        mask = _full_mask(to_numpy(known), (len(array), *self.shape))
        request = {"temperature": temperature, "top_k": top_k}
        return self._sample(len(array), given, request, seed=seed, progress=progress, known=(array, mask))

    def log_prob(
        self, images: Source, condition: object = None, *, per_pixel: bool = False, progress: bool = True
    ) -> Array:
        """Log-likelihoods in nats: `[N]`, or with `per_pixel`, each value's given the earlier ones.

        Per-pixel results have the shape of the array passed in, or else `[N,H,W,C]`.
        """
        result = self._score(images, condition, "values" if per_pixel else "images", progress)
        return result.reshape(getattr(images, "shape", result.shape)) if per_pixel else result

    def logits(self, images: Source, condition: object = None, *, progress: bool = True) -> Array:
        """`[N,H,W,C,levels]`: the log-probability of every level at each place, given the images' earlier values."""
        return self._score(images, condition, "levels", progress)

    def to_torch(self) -> "nn.PixelCNN":
        """A module with a copy of the weights, on this model's device and in evaluation mode."""
        return nn.PixelCNN.from_model(self)

    def bits_per_dim(self, images: Source, condition: object = None, *, progress: bool = True) -> float:
        """The mean negative log-likelihood of one value, in bits."""
        return float(-self.log_prob(images, condition, progress=progress).mean() / math.prod(self.shape) / math.log(2))

    def classify(self, images: Source, *, progress: bool = True) -> Array:
        """For each image, the label under which it is likeliest."""
        if not self.classes:
            raise ValueError("classify needs a model that was trained with class labels")
        array = read_for(self.config, images).images
        count = len(self.classes)
        best = np.full(len(array), -np.inf)
        winners = np.zeros(len(array), np.int64)
        with reporting("classifying", progress) as report:
            for index in range(count):
                report_class = part_of(report, index, count)
                scores = self._native.score(array, np.array([index]), detail="images", report=report_class).numpy()
                winners[scores > best] = index
                best = np.maximum(best, scores)
        return np.array(self.classes)[winners]

    def receptive_field(self, y: int | None = None, x: int | None = None) -> Images:
        """A picture of what the pixel at (`y`, `x`), by default the middle one, can see.

        That pixel is red, those that reach it are blue, earlier ones that do not are grey, and later ones are white.
        """
        height, width, _ = self.shape
        y = whole("y", height // 2 if y is None else y, 0, height - 1)
        x = whole("x", width // 2 if x is None else x, 0, width - 1)
        picture = np.full((height, width, 3), 255, np.uint8)
        picture.reshape(-1, 3)[: y * width + x] = (190, 190, 190)
        for site in self._native.receptive_field(y, x):
            picture[site] = (40, 100, 200)
        picture[y, x] = (220, 40, 40)
        return Images(picture[None])

    @functools.cached_property
    def _on_cpu(self) -> native.PixelCnn:
        return self._native if self._cuda is None else native.PixelCnn(self._checkpoint, None)

    def _given(self, condition: object) -> _conditions.Given:
        given = _conditions.convert(condition, self.config["condition"], self.shape[:2])
        if isinstance(given, list):
            self._native.check_captions(given)
        return given

    def _read(self, images: Source, condition: object) -> tuple[Array, _conditions.Given]:
        """The data's own captions are taken as they are: one odd caption should not stop a score or a run."""
        data = read_for(self.config, images)
        kind = self.config["condition"]
        if condition is None:
            return data.images, _conditions.convert(_conditions.that_came_with(data, kind), kind, self.shape[:2])
        return data.images, self._given(condition)

    def _score(self, images: Source, condition: object, detail: str, progress: bool) -> Array:
        array, given = self._read(images, condition)
        with reporting("scoring", progress) as report:
            return self._native.score(array, given, detail=detail, report=report).numpy()

    def _sample(
        self,
        count: int,
        given: _conditions.Given,
        request: dict[str, Any],
        *,
        seed: int | None,
        progress: bool,
        known: tuple[Array, Array] | None = None,
    ) -> Images:
        backend = request.get("backend", "native")
        sampler = self._on_cpu if backend == "native" else self._native
        graphs = _graphs.recorder_for(self._cuda) if backend == "tensor" else None
        request = request | {"count": count, "seed": seed_or_random(seed)}
        with reporting("sampling", progress) as report:
            images = sampler.sample(request, given=given, known=known, graphs=graphs, report=report)
        return Images(images.numpy(), self.config["levels"])


def _full_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """With four axes, each of the images' size or, for images and channels, of size 1."""
    if mask.dtype != np.bool_:
        raise TypeError(f"known must be a boolean mask, not of type {mask.dtype}: use known=mask > 0")
    count, height, width, colours = shape
    # `[N,H,W]` comes before `[H,W,C]`, for the sizes at which they look alike.
    for view in (mask[None, ..., None], mask[..., None], mask[None], mask):
        if (
            view.ndim == 4
            and view.shape[1:3] == (height, width)
            and len(view) in (1, count)
            and view.shape[3] in (1, colours)
        ):
            return np.ascontiguousarray(view)
    raise ValueError(f"known must have shape {(height, width)} or {(count, height, width)}, not {mask.shape}")
