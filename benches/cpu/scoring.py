"""PixelCNN likelihoods, and the memory of calls on many images."""

from functools import partial

import numpy as np

from ..baselines.pixelcnn import scoring
from ..harness import memory
from ..harness.contestants import SINGLE_STACK, Network, multiply_adds
from ..harness.inputs import labels_for, random_images
from ..harness.tables import Table, comparison, floor_share, images, megabytes
from ..harness.timing import Settings, seconds

_BASELINE_BATCHES = (16, 64)
_SMALL = Network("gated", 16, 2)


def speed(settings: Settings) -> Table:
    count = settings.scaled(10_000)
    subset = 64 if settings.quick else 256
    pixels = random_images(count)
    labels = labels_for(count)
    rows = []
    for network in (SINGLE_STACK, Network("gated", 32, 4)):
        model = network.model()
        tuned = network.baseline(tuned=True)
        model.log_prob(pixels[:subset], labels[:subset], progress=False)
        took = {"pixelrs": seconds(partial(model.log_prob, pixels, labels, progress=False))}
        for name in settings.tuned_rivals:
            tries = {batch: scoring(tuned, subset, batch, compiled=name == "Compiled") for batch in _BASELINE_BATCHES}
            took[name] = min(settings.race(tries, rounds=3).values()) * count / subset
        floor = floor_share(count * multiply_adds(model), "fp32", took["pixelrs"])
        rows.append(comparison(f"{network}, {images(count)}", took) | floor)
    method = (
        f"`log_prob`, all in fp32. pixelrs is timed once, after a warm-up. PyTorch is timed on {subset} images and "
        f"scaled up, at the faster of the batch sizes {_BASELINE_BATCHES}."
    )
    return Table("Scoring", method, rows)


def _working_bytes(call: str, count: int) -> int:
    model = _SMALL.model()
    pixels = random_images(count)
    labels = labels_for(count)
    before = memory.reset_peak()
    if call == "sample":
        output = np.asarray(model.sample(count, labels, seed=0, progress=False))
    else:
        output = model.log_prob(pixels, labels, progress=False)
    return memory.peak() - before - output.nbytes


def peak_memory(settings: Settings) -> Table:
    counts = (settings.scaled(1000), settings.scaled(10_000))
    rows = []
    for call in ("sample", "log_prob"):
        sizes = {images(count): memory.in_fresh_process(_working_bytes, call, count) for count in counts}
        few, many = sizes.values()
        cells = {name: megabytes(size) for name, size in (sizes | {"Growth": many - few}).items()}
        rows.append({"Call": f"`{call}`", **cells})
    method = f"Peak resident memory of a call in MB, beyond its input and output: {_SMALL}, in a fresh process."
    return Table("Memory on many images", method, rows)
