"""The PixelCNN auto-encoder and its MSE baseline."""

import os

import numpy as np

from ._arguments import Device, choice, refuse_changes, seed_or_random, to_json, whole
from ._conditions import as_floats
from ._extension import native
from ._model import Metrics, Model, checkpoint_of
from ._progress import reporting
from ._training import Run, RunFolder, Task, fit, hold_out
from .data import Data, Source
from .data.record import Array
from .images import Images
from .pixelcnn import PixelCNN, read_for
from .pixelcnn_training import brightest, network_options, read_to_train, to_fine_tune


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
        config, seed = self.config["pixelcnn"], seed_or_random(seed)
        array, latent = np.atleast_2d(as_floats(codes, "the codes")).astype(np.float32), config["condition"]["size"]
        if array.shape[1:] != (latent,) or not np.isfinite(array).all():
            raise ValueError(f"codes must be finite numbers of shape [N,{latent}], not of shape {array.shape}")
        array = array.repeat(whole("n", n, 1, 2**20), axis=0)
        if self.decoder:
            drawn = self.decoder.sample(None, array, seed=seed, progress=progress)
        else:
            with reporting("decoding", progress) as report:
                drawn = self._native.decode(array, report)
        return Images(np.asarray(drawn), config["levels"], n if n > 1 else None)

    def evaluate(self, images: Source, *, progress: bool = True) -> Metrics:
        """Bits per dimension given the code or, for the MSE decoder, the squared error of values in [0, 1]."""
        array = read_for(self.config["pixelcnn"], images).images
        if self.decoder:
            codes = self.encode(array, progress=progress)
            return {"bits_per_dim": self.decoder.bits_per_dim(array, codes, progress=progress)}
        decoded = self.reconstruct(array, progress=progress)
        errors = [np.square(np.subtract(a, b, dtype=float)).mean() for a, b in zip(decoded, array, strict=True)]
        return {"mse": float(np.mean(errors)) / (decoded.levels - 1) ** 2}


def train_autoencoder(
    data: Source,
    *,
    latent: int = 10,
    decoder: str = "pixelcnn",
    arch: str = "gated",
    head: str = "softmax",
    levels: int = 256,
    channels: int | None = None,
    layers: int | None = None,
    kernel: int | None = None,
    size: int | tuple[int, int] | None = None,
    spatial: bool = True,
    dropout: float = 0.0,
    flip: bool = False,
    start: Autoencoder | str | os.PathLike[str] | None = None,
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
) -> Autoencoder:
    """Trains an encoder to `latent` numbers, end to end with a "pixelcnn" or "mse" `decoder`.

    The other options are those of `train_pixelcnn`. The data's labels and captions are ignored.
    """
    run = Run.checked(epochs, steps, minutes, batch_size, lr, seed, device, precision, progress)
    options = network_options(arch, head, None, dropout, levels=levels, channels=channels, layers=layers, kernel=kernel)
    options |= {"spatial": bool(spatial), "flip": bool(flip)}
    latent, decoder = whole("latent", latent, 1, 65_536), choice("decoder", decoder, ("pixelcnn", "mse"))
    if start := Autoencoder._as_start(start):
        start = start._rebuilt(
            start.config | {"pixelcnn": to_fine_tune(start.config["pixelcnn"], options | {"spatial": False})}
        )
        own = start.config["pixelcnn"]["condition"]["size"]
        refuse_changes(train_autoencoder, start.config | {"latent": own}, {"latent": latent, "decoder": decoder})

    whole_set, read = read_to_train(data, start.config["pixelcnn"] if start else None, levels, size, progress)
    (training, _), held = hold_out((Data(whole_set.images), None), validation, lambda other: Data(read(other).images))
    trainer = native.Trainer.autoencoder(
        run.for_rust(), to_json(options), training.images, decoder, latent, checkpoint_of(start)
    )
    first = Autoencoder(trainer.snapshot(), run.cuda)
    if held:
        first.encode(brightest(held[0].images))

    def preview(model: Autoencoder) -> Images:
        some = training.images[:8]
        drawn = model.reconstruct(some, seed=0, progress=False)
        return Images(np.concatenate([some, drawn]), drawn.levels, len(some))

    validate = (lambda model: model.evaluate(held[0], progress=False)) if held else None
    task = Task("auto-encoder", trainer, Autoencoder, preview, validate, "bits_per_dim" if first.decoder else "mse")
    call = {"model": Autoencoder.KIND, "latent": latent, "decoder": decoder, **options, **run.identity()}
    with RunFolder(out, call, {"data": training, "validation": held, "start": start}) as folder:
        return fit(task, run, folder.path)
