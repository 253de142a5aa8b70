"""PixelCNN sampling."""

from functools import partial

import torch

import pixelrs

from ..baselines.gated import Gated
from ..baselines.pixelcnn import SIDE, PixelCnn
from ..harness.contestants import GATED, SINGLE_STACK, Network, multiply_adds
from ..harness.inputs import labels_for
from ..harness.tables import Table, comparison, figure, floor_share, images
from ..harness.timing import Settings, Work

_NAIVE = "The naive loop is one timed forward pass, times the passes that it makes."


def _sample(model: pixelrs.PixelCNN, count: int) -> Work:
    return partial(model.sample, count, labels_for(count), seed=0, progress=False)


def _forward_pass(network: PixelCnn, *shape: int) -> Work:
    inputs = torch.rand(shape)
    labels = torch.from_numpy(labels_for(shape[0]))
    return torch.inference_mode()(partial(network.eval(), inputs, labels))


def grey(network: Network, many: int, settings: Settings) -> Table:
    model = network.model()
    usual = network.baseline(tuned=False)
    tuned = network.baseline(tuned=True).eval()
    rows = []
    for count in (1, settings.scaled(many)):
        cached = partial(tuned.cached_sample, torch.from_numpy(labels_for(count)))
        naive = _forward_pass(usual, count, 1, SIDE, SIDE)
        took = settings.race({"pixelrs": _sample(model, count), "Usual (naive)": naive, "Tuned (cached)": cached})
        took["Usual (naive)"] *= SIDE * SIDE
        floor = floor_share(count * multiply_adds(model), "fp32", took["pixelrs"])
        rows.append(comparison(images(count), took) | floor)
    method = f"Grey {SIDE}x{SIDE}, all in fp32. Both sides have the same network. {_NAIVE}"
    return Table(f"Sampling {network}", method, rows)


def colour(settings: Settings) -> Table:
    side = 32
    colours = 3
    count = settings.scaled(16)
    rows = []
    for head in ("softmax", "logistic"):
        model = GATED.model((side, side, colours), head)
        config = model.config
        inputs = colours * (1 + config["embedding"])
        if head == "softmax":
            outputs = colours * config["levels"]
            passes = colours
        else:
            outputs = 10 * config["mixtures"]  # a weight, and three each of means, scales and coefficients
            passes = 1
        hidden = config["head_channels"]
        usual = Gated(GATED.channels, GATED.layers, tuned=False, inputs=inputs, hidden=hidden, outputs=outputs)
        naive = _forward_pass(usual, count, inputs, side, side)
        took = settings.race({"pixelrs": _sample(model, count), "Usual (naive)": naive}, rounds=3)
        took["Usual (naive)"] *= side * side * passes
        floor = floor_share(count * multiply_adds(model), "fp32", took["pixelrs"])
        rows.append(comparison(f"{head} head, {images(count)}", took) | floor)
    method = (
        f"{GATED} at {side}x{side}, with layers of equal widths on both sides. {_NAIVE} "
        "That is one for each sub-pixel, or for each pixel with the logistic head."
    )
    return Table("Sampling in colour", method, rows)


def growth(settings: Settings) -> Table:
    count = settings.scaled(4)
    sides = (32, 64, 128)
    rows = []
    for network in (SINGLE_STACK, GATED):
        took = settings.race({side: _sample(network.model((side, side, 1)), count) for side in sides}, rounds=3)
        each = {f"{side} px": figure(1e6 * took[side] / (count * side * side)) for side in sides}
        rows.append({"Network": str(network), **each})
    return Table("Sampling larger images", f"Microseconds a pixel for pixelrs, on {count} grey images.", rows)
