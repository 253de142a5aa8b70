"""Whole calls and commands, with their files: reading, training runs, saving, loading and start-up."""

import contextlib
import importlib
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
from baselines.stackgan import Generator
from contestants import random_images
from tables import Table, comparison, images
from timing import Settings, Work, seconds

_TESTS = Path(__file__).resolve().parents[1] / "tests"
_SIDE, _READ_SIDE, _STEPS = 96, 32, 20


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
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
    with _scratch() as folder:
        pixelrs.read_data(write_pictures(folder / "warm", 1)[0])  # loads Pillow's decoders
        for count in (10, settings.scaled(10_000)):
            paths = write_pictures(folder / f"set{count}", count)
            read = partial(pixelrs.read_data, f"set{count}", size=_READ_SIDE, progress=False)
            first, rival = seconds(read), seconds(partial(_read_by_hand, paths))
            rows.append(comparison(f"`read_data`, {images(count)}", {"pixelrs": first, "Pillow": rival}))
            rows.append(comparison("the same again", {"pixelrs": seconds(read), "Pillow": rival}))
    method = f"JPEGs of {_SIDE} px, read at {_READ_SIDE} px, once each. Pillow alone runs on as many threads."
    return Table("Reading files", method, rows)


def _official_state(settings: Settings) -> object:
    """From the tests' reference generator, which has the keys of the released StackGAN++ files."""
    with mock.patch.object(sys, "path", [*sys.path, str(_TESTS)]):
        reference = importlib.import_module("reference.stackgan")
    width = 8 if settings.quick else 64
    sizes = {"widths": [width << depth for depth in range(4, -1, -1)], "later_width": width // 2}
    return reference.random_generator(reference.tiny_config("v2", 256, **sizes)).state_dict()


def _save_durably(state: object, name: str) -> None:
    with open(name, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def storing(settings: Settings) -> Table:
    model = pixelrs.load(pixelrs.loading.BUNDLED, device="cpu")
    build = partial(Generator, model.config, model.config["text"]["encoder"]["size"])
    rival, drawn = build(), model.sample("a red flower", n=64, seed=0)
    contents = model.config, model.history, {name: torch.from_numpy(each) for name, each in model._arrays().items()}
    extractor = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())
    with _scratch():
        torch.save(rival.state_dict(), "rival")
        torch.save(_official_state(settings), "official")
        pairs: dict[str, tuple[Work, Work | None]] = {
            "`save`": (partial(model.save, "model"), partial(_save_durably, contents, "whole")),
            "`load`": (partial(pixelrs.load, "model"), lambda: build().load_state_dict(torch.load("rival"))),
            "`load_official`": (partial(pixelrs.load_official, "official"), None),
            "`evaluate`, 64 images, pooled pixels as features": (
                partial(model.evaluate, "shapes", extractor=extractor, n=64, progress=False),
                None,
            ),
            "pickling": (partial(pickle.dumps, model), partial(pickle.dumps, contents)),
            "`Images.save`, 64 images": (partial(drawn.save, "grid.png"), None),
            "`Images.to_pil`, 64 images": (drawn.to_pil, None),
        }
        rows = [
            comparison(name, settings.race({"pixelrs": ours} | ({"PyTorch": theirs} if theirs else {}), rounds=3))
            for name, (ours, theirs) in pairs.items()
        ]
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
    ]
    with _scratch():
        run("-c", "import pixelrs")
        start = {"pixelrs": run("-c", "import pixelrs"), "`import torch`": run("-c", "import torch")}
        rows = [comparison(f"`pixelrs {line}`", {"pixelrs": run("-m", "pixelrs", *line.split())}) for line in lines]
    return Table("The command line", "Each in a new process, once.", [comparison("`import pixelrs`", start), *rows])
