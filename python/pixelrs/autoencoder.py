"""The PixelCNN auto-encoder and its MSE baseline."""

import os
from typing import Any, Unpack

import numpy as np

from ._arguments import seed_or_random, whole
from ._conditions import as_numbers
from ._extension import native
from ._model import Metrics, Model
from ._progress import reporting
from ._training import Phase, Run, RunFolder, RunOptions, Task, fit, takes_run_options
from .data import Data, Source
from .data.ragged import is_ragged
from .data.record import Array
from .images import Images
from .pixelcnn.model import PixelCNN, read_for
from .pixelcnn.sets import ImageSets, brightest


class Autoencoder(Model):
    """A convolutional encoder and its decoder.

    Attributes:
        decoder: The PixelCNN, which takes codes as its condition; None for the MSE baseline.
    """

    KIND = "autoencoder"

    def __init__(self, checkpoint: native.Checkpoint, cuda: int | None) -> None:
        self._native = native.Autoencoder(checkpoint, cuda)
        super().__init__(checkpoint, cuda)
        decoder = self._native.decoder()
        self.decoder = None if decoder is None else PixelCNN(decoder, cuda)

    def encode(self, images: Source, *, progress: bool = True) -> Array:
        """Codes `[N,latent]`."""
        return self._encode(self._read(images, progress), progress)

    def reconstruct(self, images: Source, *, n: int = 1, seed: int | None = None, progress: bool = True) -> Images:
        """`n` consecutive reconstructions of each image. Only a PixelCNN decoder makes them differ."""
        return self.decode(self.encode(images, progress=progress), n=n, seed=seed, progress=progress)

    def decode(self, codes: object, *, n: int = 1, seed: int | None = None, progress: bool = True) -> Images:
        """`n` consecutive images of each of the codes `[N,latent]`."""
        config = self.config["pixelcnn"]
        seed = seed_or_random(seed)
        array = np.atleast_2d(as_numbers(codes, "the codes")).astype(np.float32)
        latent = config["condition"]["size"]
        if array.shape[1:] != (latent,) or not np.isfinite(array).all():
            raise ValueError(f"codes must be finite numbers of shape [N,{latent}], not of shape {array.shape}")
        array = array.repeat(whole("n", n, 1, 2**20), axis=0)
        if self.decoder:
            drawn = np.asarray(self.decoder.sample(None, array, seed=seed, progress=progress))
        else:
            with reporting("decoding", progress) as report:
                drawn = self._native.decode(array, report).numpy()
        return Images(drawn, config["levels"], n if n > 1 else None)

    def evaluate(self, images: Source, *, progress: bool = True) -> Metrics:
        """Bits per dimension given the code or, for the MSE decoder, the squared error of values in [0, 1]."""
        return self._evaluate(self._read(images, progress), progress)

    def _read(self, images: Source, progress: bool) -> Array:
        array = read_for(self.config["pixelcnn"], images, progress).images
        if is_ragged(array):
            raise ValueError("the images differ in size: pass pixelrs.read_data(..., size=...) of them")
        return array

    def _encode(self, array: Array, progress: bool) -> Array:
        with reporting("encoding", progress) as report:
            return np.asarray(self._native.encode(array, report))

    def _evaluate(self, array: Array, progress: bool) -> Metrics:
        codes = self._encode(array, progress)
        if self.decoder:
            return {"bits_per_dim": self.decoder._bits_per_dim(array, codes, progress=progress)}
        decoded = self.decode(codes, progress=progress)
        errors = [np.square(np.subtract(a, b, dtype=float)).mean() for a, b in zip(decoded, array, strict=True)]
        return {"mse": float(np.mean(errors)) / (decoded.levels - 1) ** 2}


@takes_run_options
def train_autoencoder(
    data: Source,
    *,
    latent: int | None = None,
    decoder: str | None = None,
    arch: str | None = None,
    head: str | None = None,
    levels: int | None = None,
    channels: int | None = None,
    layers: int | None = None,
    kernel: int | None = None,
    size: int | tuple[int, int] | None = None,
    residual: bool | None = None,
    spatial: bool | None = None,
    dropout: float | None = None,
    flip: bool | None = None,
    start: Autoencoder | str | os.PathLike[str] | None = None,
    **run_options: Unpack[RunOptions],
) -> Autoencoder:
    """Trains an encoder to `latent` numbers, end to end with its decoder.

    The decoder's options are those of `train_pixelcnn`. The data's labels and captions are ignored.

    Args:
        latent: Numbers in an image's code; 10 by default.
        decoder: "pixelcnn", the default, or "mse" for the baseline.
        spatial: Also turns the code into a learned map, as is the default.
    """
    run = Run.checked(run_options)
    network = {
        "arch": arch,
        "head": head,
        "levels": levels,
        "channels": channels,
        "layers": layers,
        "kernel": kernel,
        "residual": residual,
        "spatial": spatial,
        "dropout": dropout,
    }
    native.PixelCnn.check_options(network)
    options: dict[str, Any] = {"latent": latent, "decoder": decoder, "flip": flip}
    start = Autoencoder._as_start(start)
    config = start.config["pixelcnn"] if start else None
    images = ImageSets.read(data, run, levels=levels, size=size, start=config, keep=lambda data: Data(data.images))
    images = images.watched(Autoencoder.KIND, run, network)
    sets = images.sets
    identified_start = start
    if start and dropout:  # a new dropout counts as part of the model that is fine-tuned
        identified_start = start._rebuilt(
            start.config | {"pixelcnn": start.config["pixelcnn"] | {"dropout": float(dropout)}}
        )

    def preview(model: Autoencoder) -> Images:
        some = sets.training.images[:8]
        drawn = model.decode(model._encode(some, progress=False), seed=0, progress=False)
        return Images(np.concatenate([some, drawn]), drawn.levels, len(some))

    held = sets.held
    validate = (lambda model: model._evaluate(held.images, progress=False)) if held else None
    inputs = sets.inputs(held and (held, sets.held_condition)) | {"start": identified_start}
    settled = {"held_out": sets.set_aside}
    with RunFolder(Autoencoder.KIND, run, network | options, settled=settled, inputs=inputs) as folder:
        feed = images.feed(run.seed, lambda *_: {})
        options |= {"network": network}
        phase = Phase(Autoencoder, folder, "", run, options, start, may_stop_early=bool(sets.set_aside), feed=feed)
        phase = phase.resumed()
        trainer = images.trainer(phase, {"images": sets.training.images})
        first = Autoencoder(trainer.snapshot(), run.cuda)
        for image in brightest(held.images) if held else []:
            first._encode(image, progress=False)
        score = "bits_per_dim" if first.decoder else "mse"
        return fit(Task("auto-encoder", trainer, Autoencoder, preview, validate, score), phase)
