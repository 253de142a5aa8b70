"""The PixelCNN auto-encoder and its MSE baseline."""

import os
from typing import Unpack

import numpy as np

from ._arguments import seed_or_random, whole
from ._conditions import as_floats
from ._extension import native
from ._model import Metrics, Model
from ._progress import reporting
from ._training import Phase, Run, RunFolder, RunOptions, Task, fit, hold_out, takes_run_options
from .data import Data, Source
from .data.record import Array
from .images import Images
from .pixelcnn.model import PixelCNN, read_for
from .pixelcnn.train import brightest, read_to_train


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
        with reporting("encoding", progress) as report:
            return np.asarray(self._native.encode(read_for(self.config["pixelcnn"], images).images, report))

    def reconstruct(self, images: Source, *, n: int = 1, seed: int | None = None, progress: bool = True) -> Images:
        """`n` consecutive reconstructions of each image. Only a PixelCNN decoder makes them differ."""
        return self.decode(self.encode(images, progress=progress), n=n, seed=seed, progress=progress)

    def decode(self, codes: object, *, n: int = 1, seed: int | None = None, progress: bool = True) -> Images:
        """`n` consecutive images of each of the codes `[N,latent]`."""
        config = self.config["pixelcnn"]
        seed = seed_or_random(seed)
        array = np.atleast_2d(as_floats(codes, "the codes")).astype(np.float32)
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
        array = read_for(self.config["pixelcnn"], images).images
        if self.decoder:
            codes = self.encode(array, progress=progress)
            return {"bits_per_dim": self.decoder.bits_per_dim(array, codes, progress=progress)}
        decoded = self.reconstruct(array, progress=progress)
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
        "spatial": spatial,
        "dropout": dropout,
    }
    native.PixelCnn.check_options(network)
    options = {"latent": latent, "decoder": decoder, "flip": flip}
    start = Autoencoder._as_start(start)
    whole_set, read = read_to_train(data, start.config["pixelcnn"] if start else None, levels, size, run.progress)
    (training, _), held = hold_out(
        (Data(whole_set.images), None), run.validation, lambda other: Data(read(other).images)
    )
    identified_start = start
    if start and dropout:  # a new dropout counts as part of the model that is fine-tuned
        identified_start = start._rebuilt(
            start.config | {"pixelcnn": start.config["pixelcnn"] | {"dropout": float(dropout)}}
        )

    def preview(model: Autoencoder) -> Images:
        some = training.images[:8]
        drawn = model.reconstruct(some, seed=0, progress=False)
        return Images(np.concatenate([some, drawn]), drawn.levels, len(some))

    validate = (lambda model: model.evaluate(held[0], progress=False)) if held else None
    inputs = {"data": training, "validation": held, "start": identified_start}
    with RunFolder(Autoencoder.KIND, run, network | options, settled={}, inputs=inputs) as folder:
        phase = Phase(Autoencoder, folder, "", run, options | {"network": network}, start).resumed()
        trainer = phase.trainer({"images": training.images})
        first = Autoencoder(trainer.snapshot(), run.cuda)
        if held:
            first.encode(brightest(held[0].images))
        score = "bits_per_dim" if first.decoder else "mse"
        return fit(Task("auto-encoder", trainer, Autoencoder, preview, validate, score), phase)
