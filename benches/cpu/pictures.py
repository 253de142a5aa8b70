"""Whole photographs: one large picture on one thread and on all, and the recipe's own network on small ones."""

from functools import partial

import torch

import pixelrs

from ..harness.contestants import multiply_adds, pixelcnn_trainer
from ..harness.inputs import labels_for, random_images
from ..harness.tables import Table, figure, floor_share
from ..harness.timing import PRECISIONS, Settings, Work

_NETWORK = {"channels": 32, "layers": 4, "residual": True}
_CROP = (32, 32, 3)


def _model() -> pixelrs.PixelCNN:
    return pixelrs.PixelCNN(pixelcnn_trainer(_NETWORK, random_images(2, _CROP), "fp32").snapshot(), None)


def threads(settings: Settings) -> Table:
    model = _model()
    side = 128 if settings.quick else 1024
    picture = model.sample(1, 0, size=side, seed=0, progress=False)
    streams = model.compress(picture, 0, progress=False)
    forward = multiply_adds(model) // 32**2
    # Each call, its multiply-adds and their precision.
    calls: dict[str, tuple[Work, int, str]] = {
        "`log_prob`": (partial(model.log_prob, picture, 0, progress=False), forward * side**2, "fp32"),
        "`sample`": (partial(model.sample, 1, 0, size=side, seed=0, progress=False), forward * side**2, "fp32"),
        "`compress`": (partial(model.compress, picture, 0, progress=False), forward * side**2, "fp32"),
        "`decompress`": (partial(model.decompress, streams, progress=False), forward * side**2, "fp32"),
        "`sample` of ten at 32 px": (
            partial(model.sample, 10, labels_for(10), seed=0, progress=False),
            10 * multiply_adds(model),
            "fp32",
        ),
        "A step of one 64 px crop": (
            partial(pixelcnn_trainer(_NETWORK, random_images(1, (64, 64, 3)), PRECISIONS[0]).step, 0.0),
            3 * forward * 64**2,
            PRECISIONS[0],
        ),
    }
    most = torch.get_num_threads()

    def on(count: int, work: Work) -> None:
        torch.set_num_threads(count)
        work()

    rows = []
    for name, (work, arithmetic, precision) in calls.items():
        took = settings.race({count: partial(on, count, work) for count in sorted({1, most})}, rounds=3)
        times = {"One thread": figure(took[1]), "All threads": f"{figure(took[most])} ({took[1] / took[most]:.2f}x)"}
        rows.append({"Call": name} | times | floor_share(arithmetic, precision, took[most]))
    return Table(
        f"One {side}x{side} picture", "A residual `gated` 32x4 in colour, which is the default for crops.", rows
    )
