"""Every model's calls at sizes that the kernels were not tuned to, against tuned PyTorch."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import pixelrs
from baselines import stackgan_tuned
from baselines.configured import Configured, downsampler
from baselines.pixelcnn import CLASSES
from baselines.step import channels_last, descent
from baselines.text_encoder import TextEncoder, contrastive_loss
from contestants import (
    gan_trainer,
    labels_for,
    multiply_adds,
    pixelcnn_trainer,
    random_captions,
    random_embeddings,
    random_images,
    run_options,
    text_trainer,
)
from pixelrs import _native
from tables import Row, Table, comparison, floor_share, images
from timing import PRECISIONS, Settings, Work

METHOD = (
    f"Steps and GAN samples are in {PRECISIONS[0]}, and tuned PyTorch takes the faster precision. "
    "The other calls are in fp32 on both sides."
)
# The options of `train_pixelcnn`, the images' side and colours, and the batch.
PIXELCNNS: dict[str, tuple[dict[str, Any], int, int, int]] = {
    "`gated` 24x3, 8 px": ({"channels": 24, "layers": 3}, 8, 1, 1000),
    "`gated` 32x4, 28 px": ({"channels": 32, "layers": 4}, 28, 1, 1),
    "`gated` 100x2, 20 px": ({"channels": 100, "layers": 2}, 20, 1, 12),
    "`gated` 24x3, 128 px": ({"channels": 24, "layers": 3}, 128, 1, 2),
    "`masked` 40x5, 32 px": ({"arch": "masked", "channels": 40, "layers": 5}, 32, 1, 10),
    "`gated` 48x4, colour, 32 px": ({"channels": 48, "layers": 4}, 32, 3, 10),
    "`gated` 40x4, logistic colour, 32 px": ({"channels": 40, "layers": 4, "head": "logistic"}, 32, 3, 10),
    "`gated` 56x3, 1,000 tokens, 12 px": ({"channels": 56, "layers": 3, "levels": 1000}, 12, 1, 30),
}
GAN_SIZES = (64, 128, 256)


def _counted(work: Work) -> int:
    """The multiply-adds of a baseline's products."""
    with FlopCounterMode(display=False) as counter:
        work()
    return int(counter.get_total_flops()) // 2


def _row(
    settings: Settings, name: str, ours: Work, tuned: Callable[[str], Work] | None, arithmetic: int | None, narrow: bool
) -> Row:
    """`tuned` gives the rival in a precision. Without `arithmetic`, the rival's is the floor."""
    precisions = PRECISIONS if narrow else ("fp32",)
    rivals = {precision: tuned(precision) for precision in precisions} if tuned else {}
    took = settings.race({"pixelrs": ours, **rivals}, rounds=3)
    seconds = {"pixelrs": took["pixelrs"]} | ({"Tuned": min(took[each] for each in rivals)} if rivals else {})
    arithmetic = _counted(rivals["fp32"]) if arithmetic is None else arithmetic
    return comparison(name, seconds) | (floor_share(arithmetic, precisions[0], took["pixelrs"]) if arithmetic else {})


def _pixelcnn(settings: Settings, name: str, options: dict[str, Any], side: int, colours: int, batch: int) -> list[Row]:
    batch = settings.scaled(batch)
    pixels, labels = random_images(batch, (side, side, colours), options.get("levels", 256)), labels_for(batch)
    trainer = pixelcnn_trainer(options, pixels, PRECISIONS[0])
    model = pixelrs.PixelCNN(trainer.snapshot(), None)
    rival, arithmetic = channels_last(Configured(model.config, CLASSES)), batch * multiply_adds(model)
    nats = partial(rival, torch.from_numpy(pixels).long(), torch.eye(CLASSES)[labels])
    calls: dict[str, tuple[Work, Callable[[str], Work] | None, int, bool]] = {
        "step": (partial(trainer.step, 0.0), partial(descent, rival, lambda: nats().mean()), 3 * arithmetic, True),
        "`log_prob`": (
            partial(model.log_prob, pixels, labels, progress=False),
            lambda _: torch.inference_mode()(nats),
            arithmetic,
            False,
        ),
        "`sample`": (partial(model.sample, batch, labels, seed=0, progress=False), None, arithmetic, False),
    }
    return [_row(settings, f"{name}: {call} of {batch:,}", *each) for call, each in calls.items()]


def pixelcnn(settings: Settings) -> Table:
    rows = [row for name, case in PIXELCNNS.items() for row in _pixelcnn(settings, name, *case)]
    count, pixels = settings.scaled(50), random_images(settings.scaled(50))
    model = pixelrs.PixelCNN(pixelcnn_trainer({"channels": 24, "layers": 3}, pixels, "fp32").snapshot(), None)
    arithmetic, upper = count * multiply_adds(model), np.arange(28 * 28).reshape(28, 28) < 14 * 28
    others: dict[str, tuple[Work, int]] = {
        "complete": (partial(model.complete, pixels, upper, labels_for(count), seed=0, progress=False), arithmetic),
        "classify": (partial(model.classify, pixels, progress=False), CLASSES * arithmetic),
        "bits_per_dim": (partial(model.bits_per_dim, pixels, labels_for(count), progress=False), arithmetic),
        "receptive_field": (model.receptive_field, 0),
    }
    for call, (work, total) in others.items():
        rows.append(_row(settings, f"`gated` 24x3, 28 px: `{call}`, {images(count)}", work, None, total, False))
    return Table("PixelCNNs of many shapes", f"{METHOD} pixelrs steps with Muon, and PyTorch with Adam.", rows)


def autoencoder(settings: Settings) -> Table:
    batch, many, latent, side = 12, settings.scaled(1000), 20, 32
    pixels, options = random_images(many, (side, side, 1)), json.dumps({"channels": 24, "layers": 3})
    trainer = _native.Trainer.autoencoder(run_options(batch, PRECISIONS[0]), options, pixels, "pixelcnn", latent, None)
    model, values = pixelrs.Autoencoder(trainer.snapshot(), None), torch.from_numpy(pixels).long()
    encoder, decoder = downsampler(side, 1, latent, False), Configured(model.config["pixelcnn"], latent)
    both, some = channels_last(torch.nn.ModuleList([encoder, decoder])), values[:batch]

    def codes(of: torch.Tensor) -> torch.Tensor:
        return torch.tanh(encoder(of.movedim(3, 1) / 127.5 - 1))

    def encoding(count: int, _: str) -> Work:
        return torch.inference_mode()(lambda: [codes(values[at:count][:128]) for at in range(0, count, 128)])

    step = partial(descent, both, lambda: decoder(some, codes(some)).mean())
    rows = [_row(settings, f"step of {batch}", partial(trainer.step, 0.0), step, None, True)]
    for count in (1, many):
        ours = partial(model.encode, pixels[:count], progress=False)
        rows.append(_row(settings, f"`encode`, {images(count)}", ours, partial(encoding, count), None, False))
    assert model.decoder
    arithmetic = batch * multiply_adds(model.decoder)
    calls: dict[str, Work] = {
        "decode": partial(model.decode, model.encode(pixels[:batch]), seed=0, progress=False),
        "reconstruct": partial(model.reconstruct, pixels[:batch], seed=0, progress=False),
        "evaluate": partial(model.evaluate, pixels[:batch], progress=False),
    }
    rows += [
        _row(settings, f"`{call}`, {images(batch)}", work, None, arithmetic, False) for call, work in calls.items()
    ]
    return Table("The auto-encoder", f"A `gated` 24x3 decoder at {side} px. {METHOD}", rows)


def _text_encoder(settings: Settings, arch: str) -> list[Row]:
    batch, captions = 48, random_captions(settings.scaled(1000))
    trainer = text_trainer(arch, captions[:batch], PRECISIONS[0])
    model = pixelrs.TextEncoder(trainer.snapshot(), None)
    rival, tower = TextEncoder(model.config), channels_last(downsampler(32, 3, model.config["size"], True))
    tokens, pictures = rival.tokenise(captions[:batch]), torch.rand(batch, 32, 32, 3).movedim(3, 1)

    def loss() -> torch.Tensor:
        if rival.factors:
            return contrastive_loss(*rival(tokens.repeat(2, 1)).chunk(2))
        return contrastive_loss(tower(pictures), rival(tokens))

    step = partial(descent, rival if rival.factors else torch.nn.ModuleList([rival, tower]), loss)

    def encoding(some: list[str]) -> Row:
        ours, name = partial(model.encode, some, progress=False), f"{arch}: `encode` of {len(some):,}"
        return _row(settings, name, ours, lambda _: partial(rival.encode, some), None, False)

    training = _row(settings, f"{arch}: step of {batch}", partial(trainer.step, 0.0), step, None, True)
    return [training, encoding(captions[:1]), encoding(captions)]


def text(settings: Settings) -> Table:
    rows = [row for arch in pixelrs.text.ARCHS for row in _text_encoder(settings, arch)]
    return Table("Text encoders", f"The fast recipe, on captions of 8 to 16 words. {METHOD}", rows)


def _gan(settings: Settings, size: int) -> list[Row]:
    batch = 8
    width = 64
    trainer = gan_trainer("v2", "fast", size, batch, width)
    model = pixelrs.StackGAN(trainer.snapshot(), None)
    given = random_embeddings(settings.scaled(100), width)
    embeddings = torch.from_numpy(given)
    rival = stackgan_tuned.Generator(model.config, width)

    def sampling(count: int, precision: str) -> Work:
        return partial(stackgan_tuned.sampler(rival, precision), embeddings[:count])

    step = partial(stackgan_tuned.training_step, rival, embeddings[:1].repeat(batch, 1))
    rows = [_row(settings, f"{size} px: step of {batch}", partial(trainer.step, 0.0), step, None, True)]
    for count in (1, len(given)):
        ours = partial(model.sample, given[:count], seed=0, progress=False)
        rows.append(_row(settings, f"{size} px: `sample` of {count}", ours, partial(sampling, count), None, True))
    line = partial(model.interpolate, *given[:2], seeds=(0, 1))
    return [*rows, _row(settings, f"{size} px: `interpolate` of 8", line, partial(sampling, 8), None, True)]


def gan(settings: Settings) -> Table:
    rows = [row for size in GAN_SIZES[: 1 if settings.quick else None] for row in _gan(settings, size)]
    return Table("The fast recipe's StackGAN++", f"From embeddings. {METHOD}", rows)
