"""How time and memory grow with the work, and how time falls with threads."""

import time
from collections.abc import Callable
from functools import partial

import torch

import pixelrs

from ..harness import memory
from ..harness.contestants import gan_trainer, pixelcnn_trainer, text_trainer
from ..harness.inputs import labels_for, random_captions, random_embeddings, random_images
from ..harness.tables import Table, figure, megabytes
from ..harness.timing import PRECISIONS, Settings, Work

_SMALL = {"channels": 24, "layers": 3}


def _pixelcnn_step(count: int) -> Work:
    return partial(pixelcnn_trainer(_SMALL, random_images(count), PRECISIONS[0]).step, 0.0)


def _pixelcnn() -> pixelrs.PixelCNN:
    return pixelrs.PixelCNN(pixelcnn_trainer(_SMALL, random_images(2), "fp32").snapshot(), None)


def _pixelcnn_sample(count: int) -> Work:
    return partial(_pixelcnn().sample, count, labels_for(count), progress=False)


def _log_prob(count: int) -> Work:
    return partial(_pixelcnn().log_prob, random_images(count), labels_for(count), progress=False)


def _gan_step(count: int) -> Work:
    return partial(gan_trainer("v1", "fast", size=64, batch=count, embedding=128).step, 0.0)


def _gan_sample(count: int) -> Work:
    model = pixelrs.StackGAN(gan_trainer("v1", "fast", size=64, batch=2, embedding=128).snapshot(), None)
    return partial(model.sample, random_embeddings(count, 128), progress=False)


def _encode(count: int) -> Work:
    captions = random_captions(count)
    model = pixelrs.TextEncoder(text_trainer("char-cnn-rnn", captions[:64], "fp32").snapshot(), None)
    return partial(model.encode, captions, progress=False)


# Each call on a number of examples, and a usual such number.
CALLS: dict[str, tuple[Callable[[int], Work], int]] = {
    "PixelCNN step": (_pixelcnn_step, 32),
    "PixelCNN `sample`": (_pixelcnn_sample, 100),
    "`log_prob`": (_log_prob, 200),
    "Stage-I step": (_gan_step, 16),
    "Stage-I `sample`": (_gan_sample, 100),
    "Text `encode`": (_encode, 1000),
}


def _peak_bytes(name: str, count: int) -> int:
    build, _ = CALLS[name]
    work = build(count)
    before = memory.reset_peak()
    work()
    return memory.peak() - before


def size(settings: Settings) -> Table:
    rows = []
    for name, (build, usual) in CALLS.items():
        counts = settings.scaled(usual), 10 * settings.scaled(usual)
        few, many = settings.race({count: build(count) for count in counts}, rounds=2).values()
        row = {"Call": name, "Examples": f"{counts[0]:,}", "Seconds": figure(few), "At ten times": f"{many / few:.1f}x"}
        if memory.IS_MEASURABLE:
            row["MB"] = " to ".join(megabytes(memory.in_fresh_process(_peak_bytes, name, count)) for count in counts)
        rows.append(row)
    return Table("Ten times the work", "Memory is the growth of its peak in a fresh process, with the output.", rows)


def threads(settings: Settings) -> Table:
    most = torch.get_num_threads()
    rows = []
    for name, (build, usual) in CALLS.items():
        work = build(settings.scaled(usual))
        row = {"Call": name}
        for count in sorted({1, most}):
            torch.set_num_threads(count)
            processor = time.process_time()
            wall = time.perf_counter()
            took = settings.race({name: work}, rounds=3)[name]
            busy = (time.process_time() - processor) / (time.perf_counter() - wall)
            row[f"`set_num_threads({count})`"] = f"{figure(took)} ({busy:.1f} busy)"
        rows.append(row)
    return Table("Threads", "Seconds, and how many cores were busy on average.", rows)
