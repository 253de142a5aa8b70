"""StackGAN++: sampling, the training step, and a caption to an image."""

import functools
from functools import partial
from itertools import pairwise
from typing import Any

import torch

import pixelrs
from pixelrs import _native

from ..baselines import stackgan_tuned
from ..baselines.stackgan import ACTIVATIONS, Generator, stage_widths
from ..baselines.stackgan_step import training_step
from ..baselines.text_encoder import TextEncoder
from ..harness.contestants import gan_trainer
from ..harness.inputs import CAPTION, random_embeddings
from ..harness.tables import Table, comparison, floor_share, images
from ..harness.timing import PRECISIONS, Settings, Work

_PAPER_EMBEDDING = 1024
_BATCH = 8


@functools.cache
def _paper_sized(settings: Settings) -> tuple[_native.Trainer, pixelrs.StackGAN]:
    """Built once, since that takes many seconds. A quick run has the first stage alone."""
    size = 64 if settings.quick else 256
    trainer = gan_trainer("v2", "paper", size=size, batch=settings.scaled(_BATCH), embedding=_PAPER_EMBEDDING)
    return trainer, pixelrs.StackGAN(trainer.snapshot(), None)


def _multiply_adds(config: dict[str, Any]) -> int:
    """The least that one image's convolutions need: a doubling has four taps a pixel, and tiled text is a bias."""
    _, halves = ACTIVATIONS[config["activation"]]
    widths = stage_widths(config)
    doubled = enumerate(pairwise(config["widths"] + widths[1:]))
    doublings = sum((8 << depth) ** 2 * 4 * inputs * halves * outputs for depth, (inputs, outputs) in doubled)
    squares = halves + config["residuals"] * (halves + 1)  # a branch's 3x3 kernels, in units of its width squared
    branches = sum((64 << depth) ** 2 * 9 * squares * width**2 for depth, width in enumerate(widths[:-1]))
    return int(doublings + branches + config["size"] ** 2 * 9 * widths[-1] * 3)


def sampling(settings: Settings) -> Table:
    _, model = _paper_sized(settings)
    usual = Generator(model.config, _PAPER_EMBEDDING).eval()
    rows = []
    for count in (1, settings.scaled(16)):
        given = random_embeddings(count, _PAPER_EMBEDDING)
        ours = {name: partial(model.sample, given, seed=0, precision=name, progress=False) for name in PRECISIONS}
        took = settings.race({**ours, "Usual": partial(usual.sample, torch.from_numpy(given))}, rounds=3)
        for precision in PRECISIONS:
            row = comparison(f"{images(count)}, {precision}", {"pixelrs": took[precision], "Usual": took["Usual"]})
            rows.append(row | floor_share(count * _multiply_adds(model.config), precision, took[precision]))
    method = f"Published widths at {model.config['size']} px, from embeddings. Usual PyTorch is always in fp32."
    return Table("Sampling StackGAN++", method, rows)


def step(settings: Settings) -> Table:
    trainer, model = _paper_sized(settings)
    batch = settings.scaled(_BATCH)
    generator = Generator(model.config, _PAPER_EMBEDDING)
    embeddings = torch.from_numpy(random_embeddings(batch, _PAPER_EMBEDDING))
    usual = training_step(generator, embeddings, model.config["condition"])
    took = settings.race({"pixelrs": partial(trainer.step, 0.0), "Usual": usual}, rounds=2)
    method = (
        f"Published widths at {model.config['size']} px. Usual PyTorch is the released step in fp32, in which other "
        "images make the mismatched pairs; pixelrs reuses the real images' features for those."
    )
    return Table("Training StackGAN++", method, [comparison(f"step of {batch}, {PRECISIONS[0]}", took)])


def caption(settings: Settings) -> Table:
    model = pixelrs.load("flowers", device="cpu")
    text = model.config["text"]["encoder"]
    encoder = TextEncoder(text).eval()
    generator = stackgan_tuned.Generator(model.config, text["size"])

    def tuned(precision: str) -> Work:
        sample = stackgan_tuned.sampler(generator, precision)
        return lambda: sample(encoder.encode([CAPTION]))

    ours = partial(pixelrs.sample_stackgan, CAPTION, device="cpu")
    seconds = settings.race_variants({"pixelrs": [ours], "Tuned": [tuned(each) for each in PRECISIONS]}, rounds=10)
    method = "A warm `sample_stackgan` of the bundled model, text encoder included. PyTorch takes its faster precision."
    return Table("From a caption to an image", method, [comparison(f"1 image of {model.config['size']} px", seconds)])
