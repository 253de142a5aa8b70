"""Whole calls and commands, with their files: reading, training runs, saving, loading and start-up."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import pixelrs
from pixelrs._model import BUNDLED

from ..baselines.stackgan import Generator
from ..harness.inputs import random_images
from ..harness.tables import Table, comparison, images
from ..harness.timing import Settings, Work, seconds

_SIDE = 96
_READ_SIDE = 32
_STEPS = 20
_PHOTOGRAPHS = 70


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A working folder, which also holds the cache."""
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name), mock.patch.dict(os.environ, PIXELRS_CACHE=name):
        yield Path(name)


def write_pictures(folder: Path, count: int) -> list[Path]:
    """JPEGs in ten class folders. They are smooth, so that they compress as photographs do."""
    paths = [folder / str(index % 10) / f"{index}.jpg" for index in range(count)]
    for path, pixels in zip(paths, random_images(count, (8, 8, 3)), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((_SIDE, _SIDE)).save(path)
    return paths


def _read_by_hand(paths: list[Path]) -> object:
    def read(path: Path) -> object:
        with Image.open(path) as picture:
            return np.asarray(picture.convert("RGB").resize((_READ_SIDE, _READ_SIDE)))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return np.array(list(pool.map(read, paths)))


def reading(settings: Settings) -> Table:
    rows = []
    with scratch() as folder:
        pixelrs.read_data(write_pictures(folder / "warm", 1)[0])  # loads Pillow's decoders
        for count in (10, settings.scaled(10_000)):
            paths = write_pictures(folder / f"set{count}", count)
            read = partial(pixelrs.read_data, f"set{count}", size=_READ_SIDE, progress=False)
            first = seconds(read)
            rival = seconds(partial(_read_by_hand, paths))
            rows.append(comparison(f"`read_data`, {images(count)}", {"pixelrs": first, "Pillow": rival}))
            rows.append(comparison("the same again", {"pixelrs": seconds(read), "Pillow": rival}))
    method = f"JPEGs of {_SIDE} px, read at {_READ_SIDE} px, once each. Pillow alone runs on as many threads."
    return Table("Reading files", method, rows)


def _official_state(settings: Settings) -> object:
    width = 8 if settings.quick else 64
    config = {
        "size": 256,
        "noise": 6,
        "condition": 5,
        "widths": [width << depth for depth in range(4, -1, -1)],
        "later_width": width // 2,
        "residuals": 2,
        "activation": "glu",
        "condition_activation": "glu",
    }
    return Generator(config, embedding=7).state_dict()


def _save_durably(state: object, name: str) -> None:
    with open(name, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def storing(settings: Settings) -> Table:
    model = pixelrs.load(BUNDLED, device="cpu")
    build = partial(Generator, model.config, model.config["text"]["encoder"]["size"])
    samples = model.sample("a red flower", n=64, seed=0)
    contents = {"config": model.config, "history": model.history, "tensors": model._checkpoint.tensors()}
    extractor = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())
    with scratch():
        torch.save(build().state_dict(), "rival")
        torch.save(_official_state(settings), "official")
        calls: dict[str, dict[str, Work]] = {
            "`save`": {"pixelrs": partial(model.save, "model"), "PyTorch": partial(_save_durably, contents, "whole")},
            "`load`": {
                "pixelrs": partial(pixelrs.load, "model"),
                "PyTorch": lambda: build().load_state_dict(torch.load("rival")),
            },
            "`load_official`": {"pixelrs": partial(pixelrs.load_official, "official")},
            "`evaluate`, 64 images, pooled pixels as features": {
                "pixelrs": partial(model.evaluate, "shapes", extractor=extractor, n=64, progress=False)
            },
            "pickling": {"pixelrs": partial(pickle.dumps, model), "PyTorch": partial(pickle.dumps, contents)},
            "`Images.save`, 64 images": {"pixelrs": partial(samples.save, "grid.png")},
            "`Images.to_pil`, 64 images": {"pixelrs": samples.to_pil},
        }
        rows = [comparison(name, settings.race(contestants, rounds=3)) for name, contestants in calls.items()]
    method = "The bundled model. PyTorch saves the same contents, and loads the generator alone."
    return Table("Saving and loading", method, rows)


def commands(settings: Settings) -> Table:
    def run(*arguments: str) -> float:
        return seconds(partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True))

    train = f"shapes --steps {settings.scaled(_STEPS)} --out"
    lines = [
        "--help",
        "sample --caption red -o flower.png",
        f"train pixelcnn --size 16 {train} pixelcnn",
        f"train autoencoder --size 16 {train} autoencoder",
        f"train text-encoder {train} text",
        f"train stackgan --size 64 {train} gan",
        "sample pixelcnn -n 100 -o shapes.png",
        "evaluate pixelcnn shapes",
        "info gan",
        "sample --caption red -n 30 -o flowers/",
        "sample --caption red --caption white --walk 15 -o walk.gif",
        "sample --caption red --stages -o stages.png",
        f"train pixelcnn photographs --crop 24 --condition none --steps {settings.scaled(_STEPS)} --out crops",
        "sample crops -n 1 --size 300x200 -o large.png",
        "score crops photographs --maps maps",
        "compress crops photographs -o streams",
        "decompress crops streams -o restored",
    ]
    with scratch() as folder:
        write_pictures(folder / "photographs", settings.scaled(_PHOTOGRAPHS))
        run("-c", "import pixelrs")
        start = {"pixelrs": run("-c", "import pixelrs"), "`import torch`": run("-c", "import torch")}
        rows = [comparison(f"`pixelrs {line}`", {"pixelrs": run("-m", "pixelrs", *line.split())}) for line in lines]
    method = f"Each in a new process, once. The photographs are {_PHOTOGRAPHS} JPEGs of {_SIDE} px."
    return Table("The command line", method, [comparison("`import pixelrs`", start), *rows])
