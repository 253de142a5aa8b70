"""Every model's calls at sizes that the kernels were not tuned to, against tuned PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import pixelrs

from ..baselines import stackgan_tuned
from ..baselines.configured import Configured, downsampler
from ..baselines.pixelcnn import CLASSES, LEVELS, SIDE
from ..baselines.step import channels_last, descent
from ..baselines.text_encoder import TextEncoder, contrastive_loss
from ..harness.contestants import autoencoder_trainer, gan_trainer, multiply_adds, pixelcnn_trainer, text_trainer
from ..harness.inputs import labels_for, random_captions, random_embeddings, random_images
from ..harness.tables import Row, Table, comparison, floor_share, images
from ..harness.timing import PRECISIONS, Settings, Work


@dataclass(frozen=True)
class Case:
    options: dict[str, Any]  # of `train_pixelcnn`
    side: int
    batch: int
    colours: int = 1

    @property
    def levels(self) -> int:
        return int(self.options.get("levels", LEVELS))


METHOD = (
    f"Steps and GAN samples are in {PRECISIONS[0]}, and tuned PyTorch takes the faster precision. "
    "The other calls are in fp32 on both sides."
)
_SMALL = {"channels": 24, "layers": 3}
PIXELCNNS = {
    "`gated` 24x3, 8 px": Case(_SMALL, side=8, batch=1000),
    "`gated` 32x4, 28 px": Case({"channels": 32, "layers": 4}, side=28, batch=1),
    "`gated` 100x2, 20 px": Case({"channels": 100, "layers": 2}, side=20, batch=12),
    "`gated` 24x3, 128 px": Case(_SMALL, side=128, batch=2),
    "`masked` 40x5, 32 px": Case({"arch": "masked", "channels": 40, "layers": 5}, side=32, batch=10),
    "`gated` 48x4, colour, 32 px": Case({"channels": 48, "layers": 4}, side=32, batch=10, colours=3),
    "`gated` 40x4, logistic colour, 32 px": Case(
        {"channels": 40, "layers": 4, "head": "logistic"}, side=32, batch=10, colours=3
    ),
    "`gated` 56x3, 1,000 tokens, 12 px": Case({"channels": 56, "layers": 3, "levels": 1000}, side=12, batch=30),
}
GAN_SIZES = (64, 128, 256)


def _counted(work: Work) -> int:
    """The multiply-adds of a baseline's products."""
    with FlopCounterMode(display=False) as counter:
        work()
    return int(counter.get_total_flops()) // 2


def fp32_row(
    settings: Settings, name: str, ours: Work, *, tuned: Work | None = None, arithmetic: int | None = None
) -> Row:
    """Of a call in fp32. Without `arithmetic`, the rival's is the floor."""
    return _raced_row(settings, name, ours, {"fp32": tuned} if tuned else {}, "fp32", arithmetic)


def _mixed_precision_row(
    settings: Settings, name: str, ours: Work, *, tuned: Callable[[str], Work], arithmetic: int | None = None
) -> Row:
    """Of a call in the fastest precision. `tuned` gives the rival in a precision."""
    rivals = {precision: tuned(precision) for precision in PRECISIONS}
    return _raced_row(settings, name, ours, rivals, PRECISIONS[0], arithmetic)


def _raced_row(
    settings: Settings, name: str, ours: Work, rivals: dict[str, Work], precision: str, arithmetic: int | None
) -> Row:
    contestants = {"pixelrs": [ours]}
    if rivals:
        contestants["Tuned"] = list(rivals.values())
    took = settings.race_variants(contestants, rounds=3)
    row = comparison(name, took)
    if arithmetic is None and rivals:
        arithmetic = _counted(rivals["fp32"])
    if arithmetic:
        row |= floor_share(arithmetic, precision, took["pixelrs"])
    return row


def _pixelcnn(settings: Settings, name: str, case: Case) -> list[Row]:
    batch = settings.scaled(case.batch)
    pixels = random_images(batch, (case.side, case.side, case.colours), case.levels)
    labels = labels_for(batch)
    trainer = pixelcnn_trainer(case.options, pixels, PRECISIONS[0])
    model = pixelrs.PixelCNN(trainer.snapshot(), None)
    arithmetic = batch * multiply_adds(model)
    step = partial(trainer.step, 0.0)
    log_prob = partial(model.log_prob, pixels, labels, progress=False)
    sample = partial(model.sample, batch, labels, seed=0, progress=False)

    rival = channels_last(Configured(model.config, CLASSES))
    nats = partial(rival, torch.from_numpy(pixels).long(), torch.eye(CLASSES)[labels])
    rival_step = partial(descent, rival, lambda: nats().mean())
    rival_log_prob = torch.inference_mode()(nats)
    return [
        _mixed_precision_row(settings, f"{name}: step of {batch:,}", step, tuned=rival_step, arithmetic=3 * arithmetic),
        fp32_row(settings, f"{name}: `log_prob` of {batch:,}", log_prob, tuned=rival_log_prob, arithmetic=arithmetic),
        fp32_row(settings, f"{name}: `sample` of {batch:,}", sample, arithmetic=arithmetic),
    ]


def pixelcnn(settings: Settings) -> Table:
    rows = [row for name, case in PIXELCNNS.items() for row in _pixelcnn(settings, name, case)]
    count = settings.scaled(50)
    pixels = random_images(count)
    labels = labels_for(count)
    model = pixelrs.PixelCNN(pixelcnn_trainer(_SMALL, pixels, "fp32").snapshot(), None)
    one_pass = count * multiply_adds(model)
    upper_half = np.indices((SIDE, SIDE))[0] < SIDE // 2
    # Each call, and its multiply-adds.
    others: dict[str, tuple[Work, int]] = {
        "complete": (partial(model.complete, pixels, upper_half, labels, seed=0, progress=False), one_pass),
        "classify": (partial(model.classify, pixels, progress=False), CLASSES * one_pass),
        "bits_per_dim": (partial(model.bits_per_dim, pixels, labels, progress=False), one_pass),
        "receptive_field": (model.receptive_field, 0),
    }
    for call, (work, arithmetic) in others.items():
        rows.append(fp32_row(settings, f"`gated` 24x3, 28 px: `{call}`, {images(count)}", work, arithmetic=arithmetic))
    return Table("PixelCNNs of many shapes", f"{METHOD} pixelrs steps with Muon, and PyTorch with Adam.", rows)


def autoencoder(settings: Settings) -> Table:
    batch = 12
    latent = 20
    side = 32
    pixels = random_images(settings.scaled(1000), (side, side, 1))
    trainer = autoencoder_trainer(_SMALL, pixels, latent=latent, batch=batch)
    model = pixelrs.Autoencoder(trainer.snapshot(), None)

    encoder = downsampler(side, 1, latent, is_pooled=False)
    decoder = Configured(model.config["pixelcnn"], latent)
    both = channels_last(torch.nn.ModuleList([encoder, decoder]))
    values = torch.from_numpy(pixels).long()
    some = values[:batch]

    def codes(of: torch.Tensor) -> torch.Tensor:
        return torch.tanh(encoder(of.movedim(3, 1) / 127.5 - 1))

    @torch.inference_mode()
    def encode(count: int) -> list[torch.Tensor]:
        return [codes(values[at:count][:128]) for at in range(0, count, 128)]

    step = partial(descent, both, lambda: decoder(some, codes(some)).mean())
    rows = [_mixed_precision_row(settings, f"step of {batch}", partial(trainer.step, 0.0), tuned=step)]
    for count in (1, len(pixels)):
        ours = partial(model.encode, pixels[:count], progress=False)
        rows.append(fp32_row(settings, f"`encode`, {images(count)}", ours, tuned=partial(encode, count)))
    assert model.decoder
    arithmetic = batch * multiply_adds(model.decoder)
    calls: dict[str, Work] = {
        "decode": partial(model.decode, model.encode(pixels[:batch]), seed=0, progress=False),
        "reconstruct": partial(model.reconstruct, pixels[:batch], seed=0, progress=False),
        "evaluate": partial(model.evaluate, pixels[:batch], progress=False),
    }
    rows += [
        fp32_row(settings, f"`{call}`, {images(batch)}", work, arithmetic=arithmetic) for call, work in calls.items()
    ]
    return Table("The auto-encoder", f"A `gated` 24x3 decoder at {side} px. {METHOD}", rows)


def _text_step(rival: TextEncoder, size: int, captions: list[str], precision: str) -> Work:
    """A bag of bigrams learns from pairs of captions, and the others against an image encoder."""
    tokens = rival.tokenise(captions)
    if rival.factors:
        return descent(rival, lambda: contrastive_loss(*rival(tokens.repeat(2, 1)).chunk(2)), precision)
    image_encoder = channels_last(downsampler(32, 3, size, is_pooled=True))
    pictures = torch.rand(len(captions), 32, 32, 3).movedim(3, 1)
    both = torch.nn.ModuleList([rival, image_encoder])
    return descent(both, lambda: contrastive_loss(image_encoder(pictures), rival(tokens)), precision)


def _text_encoder(settings: Settings, arch: str) -> list[Row]:
    batch = 48
    captions = random_captions(settings.scaled(1000))
    trainer = text_trainer(arch, captions[:batch], PRECISIONS[0])
    model = pixelrs.TextEncoder(trainer.snapshot(), None)
    rival = TextEncoder(model.config)
    step = partial(_text_step, rival, model.config["size"], captions[:batch])
    rows = [_mixed_precision_row(settings, f"{arch}: step of {batch}", partial(trainer.step, 0.0), tuned=step)]
    for some in (captions[:1], captions):
        ours = partial(model.encode, some, progress=False)
        rows.append(fp32_row(settings, f"{arch}: `encode` of {len(some):,}", ours, tuned=partial(rival.encode, some)))
    return rows


def text(settings: Settings) -> Table:
    rows = [row for arch in pixelrs.text.ARCHS for row in _text_encoder(settings, arch)]
    return Table("Text encoders", f"The fast recipe, on captions of 8 to 16 words. {METHOD}", rows)


def _gan(settings: Settings, size: int) -> list[Row]:
    batch = 8
    width = 64
    trainer = gan_trainer("v2", "fast", size=size, batch=batch, embedding=width)
    model = pixelrs.StackGAN(trainer.snapshot(), None)
    given = random_embeddings(settings.scaled(100), width)
    embeddings = torch.from_numpy(given)
    rival = stackgan_tuned.Generator(model.config, width)

    def sampling(count: int, precision: str) -> Work:
        return partial(stackgan_tuned.sampler(rival, precision), embeddings[:count])

    step = partial(stackgan_tuned.training_step, rival, embeddings[:1].repeat(batch, 1))
    row = partial(_mixed_precision_row, settings)
    rows = [row(f"{size} px: step of {batch}", partial(trainer.step, 0.0), tuned=step)]
    for count in (1, len(given)):
        ours = partial(model.sample, given[:count], seed=0, progress=False)
        rows.append(row(f"{size} px: `sample` of {count}", ours, tuned=partial(sampling, count)))
    interpolate = partial(model.interpolate, *given[:2], seeds=(0, 1))
    rows.append(row(f"{size} px: `interpolate` of 8", interpolate, tuned=partial(sampling, 8)))
    return rows


def gan(settings: Settings) -> Table:
    sizes = GAN_SIZES[:1] if settings.quick else GAN_SIZES
    rows = [row for size in sizes for row in _gan(settings, size)]
    return Table("The fast recipe's StackGAN++", f"From embeddings. {METHOD}", rows)
