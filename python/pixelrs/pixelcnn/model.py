"""A trained PixelCNN."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _conditions, _graphs, nn
from .._arguments import seed_or_random, sides_of, whole
from .._extension import native
from .._model import Model
from .._progress import Report, part_of, reporting
from ..data import Data, Source
from ..data.arrays import to_numpy
from ..data.ragged import batches, is_ragged
from ..data.read import kind_of
from ..data.record import Array
from ..images import Images
from . import codec
from .preparation import Preparation


def read_for(config: dict[str, Any], images: Source, progress: bool = True) -> Data:
    """Prepared as the model's training data was, from the test split."""
    return Preparation.of(config).read(_as_batch(config, images), progress=progress)


def _as_batch(config: dict[str, Any], images: Source) -> Source:
    """An array may be a lone image."""
    shape = tuple(getattr(images, "shape", ()))
    if kind_of(images) != "array" or len(shape) not in (2, 3):
        return images
    array = to_numpy(images)
    size = config["height"], config["width"]
    if config["colours"] > 1:
        return array[None] if shape[2:] == (config["colours"],) else array
    if len(shape) == 2:
        are_flat_digits = size == (28, 28) and shape[1] == math.prod(size)
        return array if are_flat_digits else array[None, ..., None]
    if shape[1:] == size:
        return array[..., None]
    return array[None] if shape[2] == 1 else array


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

    @property
    def _has_only_classes(self) -> bool:
        return bool(self.config["condition"]["kind"] == "classes")

    def sample(
        self,
        n: int | None = None,
        condition: object = None,
        *,
        size: int | tuple[int, int] | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        backend: str = "native",
        progress: bool = True,
    ) -> Images:
        """Draws `n` images, by default one for each condition. Without a condition, the classes take turns.

        `size` is a side or `(height, width)`, by default the training size.
        A `temperature` below 1 favours likely values, and 0 takes the likeliest. `top_k` keeps only that many.
        The "native" `backend` runs on the CPU, wherever the model is; "tensor" runs on the model's device; "kernel" is
        one CUDA kernel for whole images, and has not yet run on a GPU.

        >>> model.sample(12, condition=7, seed=0).save("sevens.png")
        """
        if hasattr(n, "__len__") and getattr(n, "ndim", 1) > 0:
            raise TypeError("n is the number of images: pass labels, vectors or captions as condition=")
        sides = self.shape[:2] if size is None else sides_of(size)
        count = None if n is None else whole("n", n, 1, 2**34 // math.prod((*sides, self.shape[2])))
        if condition is None and self._has_only_classes:
            given: _conditions.Given = np.arange(count or len(self.classes)) % len(self.classes)
        else:
            given = self._given(condition, sides)
        count = count or (1 if given is None else len(given))
        request = {"temperature": temperature, "top_k": top_k, "backend": backend, "size": sides}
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
        array, given = self._read(images, condition, progress)
        if is_ragged(array):
            raise ValueError("the images differ in size, and share one mask: complete them one at a time")
        mask = _full_mask(to_numpy(known), array.shape)
        request = {"temperature": temperature, "top_k": top_k, "size": array.shape[1:3]}
        return self._sample(len(array), given, request, seed=seed, progress=progress, known=(array, mask))

    def log_prob(
        self, images: Source, condition: object = None, *, per_pixel: bool = False, progress: bool = True
    ) -> Any:
        """Log-likelihoods in nats: `[N]`, or with `per_pixel`, each value's given the earlier ones.

        Per-pixel results have the shape of the array passed in, or else `[N,H,W,C]`. For pictures of mixed sizes,
        they are a list.
        """
        result = self._score(*self._read(images, condition, progress), "values" if per_pixel else "images", progress)
        shape = getattr(images, "shape", ())
        return result.reshape(shape) if per_pixel and len(shape) > 1 and math.prod(shape) == result.size else result

    def logits(self, images: Source, condition: object = None, *, progress: bool = True) -> Any:
        """`[N,H,W,C,levels]`: the log-probability of every level at each place, given the images' earlier values."""
        return self._score(*self._read(images, condition, progress), "levels", progress)

    def compress(self, images: Source, condition: object = None, *, progress: bool = True) -> list[bytes]:
        """A lossless stream for each image, of about its likelihood's length. It decodes on any machine.

        Images are never resized or reduced, whatever was done in training.
        """
        self._on_cpu.stream_sizes([])  # refuses a model that cannot, before any data is read
        data = Preparation.of(self.config).read_losslessly(_as_batch(self.config, images), progress)
        return codec.compress(self._on_cpu, data.images, self._given_for(data, condition), progress)

    def decompress(self, streams: Sequence[bytes] | bytes, condition: object = None, *, progress: bool = True) -> Any:
        """`Images`, or a list of arrays where the sizes differ. A stream holds its class, but no vector or map."""
        images = codec.decompress(self._on_cpu, streams, condition, self.config["condition"], progress)
        return images if isinstance(images, list) else Images(images, self.config["levels"])

    def to_torch(self) -> "nn.PixelCNN":
        """A module with a copy of the weights, on this model's device and in evaluation mode."""
        return nn.PixelCNN.from_model(self)

    def bits_per_dim(self, images: Source, condition: object = None, *, progress: bool = True) -> float:
        """The mean negative log-likelihood of one value, in bits."""
        return self._bits_per_dim(*self._read(images, condition, progress), progress=progress)

    def classify(self, images: Source, *, progress: bool = True) -> Array:
        """For each image, the label under which it is likeliest."""
        if not self._has_only_classes:
            raise ValueError("classify needs a model that was trained with class labels alone")
        return self._classify(read_for(self.config, images, progress).images, progress)

    def _classify(self, array: Array, progress: bool) -> Array:
        count = len(self.classes)
        best = np.full(len(array), -np.inf)
        winners = np.zeros(len(array), np.int64)
        with reporting("classifying", progress) as report:
            for index in range(count):
                scores = self._score_each(array, np.array([index]), "images", part_of(report, index, count))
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

    def _given(self, condition: object, size: Sequence[int]) -> _conditions.Given:
        given = _conditions.convert(condition, self.config["condition"], size)
        if isinstance(given, list):
            self._native.check_captions(given)
        return given

    def _read(self, images: Source, condition: object, progress: bool) -> tuple[Array, _conditions.Given]:
        data = read_for(self.config, images, progress)
        return data.images, self._given_for(data, condition)

    def _given_for(self, data: Data, condition: object) -> _conditions.Given:
        """The data's own captions are taken as they are: one odd caption should not stop a score or a run."""
        kind = self.config["condition"]
        size = data.images[0].shape[:2]
        if kind["kind"] == "map" and is_ragged(data.images):
            raise ValueError("the images differ in size, and so must their maps: pass them one at a time")
        if condition is None:
            given = _conditions.convert(_conditions.that_came_with(data, kind), kind, size)
        else:
            given = self._given(condition, size)
        if given is not None and len(given) not in (1, len(data.images)):
            raise ValueError(
                f"there are {len(given)} conditions for {len(data.images)} images; give one for all, or one each"
            )
        return given

    def _bits_per_dim(
        self, images: Array, given: _conditions.Given, *, weights: Array | None = None, progress: bool
    ) -> float:
        sizes = [image.size for image in images] if is_ragged(images) else np.full(len(images), images[0].size)
        nats = -self._score(images, given, "images", progress)
        return float(np.average(nats, weights=weights) / np.average(sizes, weights=weights) / math.log(2))

    def _score(self, images: Array, given: _conditions.Given, detail: str, progress: bool) -> Any:
        with reporting("scoring", progress) as report:
            return self._score_each(images, given, detail, report)

    def _score_each(self, images: Array, given: _conditions.Given, detail: str, report: Report) -> Any:
        """An array or, where the shapes of the images' results differ, a list."""
        if not is_ragged(images):
            return self._native.score(images, given, detail=detail, report=report).numpy()
        results = []
        for index, image in enumerate(batches(images)):
            own_report = part_of(report, index, len(images))
            results.append(self._score_each(image, _conditions.of_image(given, index), detail, own_report)[0])
            own_report(1.0)
        return np.array(results) if detail == "images" else results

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
