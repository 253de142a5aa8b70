"""PixelCNN sampling."""

from functools import partial

import torch

import pixelrs
from baselines.gated import Gated
from baselines.pixelcnn import SIDE, PixelCnn
from contestants import GATED, SINGLE_STACK, Network, labels_for, multiply_adds
from tables import Table, comparison, figure, floor_share, images
from timing import Settings, Work

_NAIVE = "The naive loop is one timed forward pass, times the passes that it makes."


def _sample(model: pixelrs.PixelCNN, count: int) -> Work:
    return partial(model.sample, count, labels_for(count), seed=0, progress=False)


def _forward_pass(network: PixelCnn, *shape: int) -> Work:
    inputs, labels = torch.rand(shape), torch.from_numpy(labels_for(shape[0]))
    return torch.inference_mode()(partial(network.eval(), inputs, labels))


def grey(network: Network, many: int, settings: Settings) -> Table:
    model, usual, tuned, rows = network.model(), network.baseline(False), network.baseline(True).eval(), []
    for count in (1, settings.scaled(many)):
        cached = partial(tuned.cached_sample, torch.from_numpy(labels_for(count)))
        naive = _forward_pass(usual, count, 1, SIDE, SIDE)
        took = settings.race({"pixelrs": _sample(model, count), "Usual (naive)": naive, "Tuned (cached)": cached})
        took["Usual (naive)"] *= SIDE * SIDE
        floor = floor_share(count * multiply_adds(model), "fp32", took["pixelrs"])
        rows.append(comparison(images(count), took) | floor)
    return Table(
        f"Sampling {network}", f"Grey {SIDE}x{SIDE}, all in fp32. Both sides have the same network. {_NAIVE}", rows
    )


def colour(settings: Settings) -> Table:
    side, colours, count, rows = 32, 3, settings.scaled(16), []
    for head in ("softmax", "logistic"):
        model = GATED.model((side, side, colours), head)
        config, inputs = model.config, colours * (1 + model.config["embedding"])
        # A logistic component has a weight, and three each of means, scales and coefficients.
        outputs, passes = (colours * config["levels"], colours) if head == "softmax" else (10 * config["mixtures"], 1)
        usual = Gated(False, config["channels"], config["layers"], inputs, config["head_channels"], outputs)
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
    count, sides, rows = settings.scaled(4), (32, 64, 128), []
    for network in (SINGLE_STACK, GATED):
        took = settings.race({side: _sample(network.model((side, side, 1)), count) for side in sides}, rounds=3)
        each = {f"{side} px": figure(1e6 * took[side] / (count * side * side)) for side in sides}
        rows.append({"Network": str(network), **each})
    return Table("Sampling larger images", f"Microseconds a pixel for pixelrs, on {count} grey images.", rows)
