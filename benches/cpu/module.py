"""`pixelrs.nn.PixelCNN` in a user's own training loop."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import pixelrs

from ..baselines.pixelcnn import LEVELS, SIDE, PixelCnn, nats_of, random_batch
from ..baselines.step import autocast
from ..harness.contestants import BATCHES
from ..harness.inputs import labels_for
from ..harness.tables import Table, comparison
from ..harness.timing import PRECISIONS, Settings, Work

Update = Callable[[Tensor, Tensor], None]  # one step on images and their labels

_GRIDS = 256
_GRID_SIDE = 16
_METHOD = (
    f"Both sides have the same network and step with fused AdamW. The module's step is in {PRECISIONS[0]}, and tuned "
    "PyTorch takes the faster precision."
)


def _update(network: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], precision: str) -> Update:
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)

    def update(images: Tensor, labels: Tensor) -> None:
        optimiser.zero_grad()
        with autocast(precision):
            value = loss(images, labels)
        torch.autograd.backward(value)
        optimiser.step()

    return update


def _module_update(net: pixelrs.nn.PixelCNN) -> Update:
    return _update(net, lambda images, labels: -net.log_prob(images, labels).mean(), PRECISIONS[0])


def _baseline_update(baseline: PixelCnn, precision: str, *, compiled: bool) -> Update:
    nats = nats_of(baseline, compiled=compiled)
    return _update(baseline, lambda images, labels: nats(images, labels).mean(), precision)


def step(settings: Settings) -> Table:
    rows = []
    for network, full_batch in BATCHES.items():
        batch = settings.scaled(full_batch)
        images, labels = random_batch(batch)
        contestants: dict[str, list[Work]] = {
            "pixelrs": [partial(_module_update(network.module()), images[..., None], labels)],
            "`train_pixelcnn`": [partial(network.trainer(batch, PRECISIONS[0]).step, 0.0)],
        }
        for name in settings.tuned_rivals:
            contestants[name] = []
            for precision in PRECISIONS:
                update = _baseline_update(network.baseline(tuned=True), precision, compiled=name == "Compiled")
                contestants[name].append(partial(update, images, labels))
        rows.append(comparison(f"{network}, step of {batch}", settings.race_variants(contestants)))
    method = (
        f"`-net.log_prob(images, labels).mean()` on grey {SIDE}x{SIDE}. {_METHOD} "
        "`train_pixelcnn` steps with its own optimiser."
    )
    return Table("A module's training step", method, rows)


def module_loop(net: pixelrs.nn.PixelCNN, labels: Tensor) -> Work:
    update = _module_update(net)
    return lambda: update(net.sample(len(labels), labels), labels)


def cached_loop(baseline: PixelCnn, labels: Tensor, precision: str) -> Work:
    update = _baseline_update(baseline, precision, compiled=False)

    def iteration() -> None:
        grids = baseline.cached_sample(labels) * (LEVELS - 1)
        update(grids.round().long(), labels)

    return iteration


def loop(settings: Settings) -> Table:
    labels = torch.from_numpy(labels_for(settings.scaled(_GRIDS)))
    rows = []
    for network in BATCHES:
        rivals = [cached_loop(network.baseline(tuned=True, side=_GRID_SIDE), labels, each) for each in PRECISIONS]
        contestants = {"pixelrs": [module_loop(network.module(_GRID_SIDE), labels)], "Tuned (cached)": rivals}
        work = f"{network}, {len(labels)} grids of {_GRID_SIDE}x{_GRID_SIDE}"
        rows.append(comparison(work, settings.race_variants(contestants, rounds=3)))
    method = f"Sampling in fp32 from the current weights, then `log_prob` of the samples and a step. {_METHOD}"
    return Table("Sampling inside a loop", method, rows)
