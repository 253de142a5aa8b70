"""`pixelrs score`."""

import csv
import math
import os
import sys
from pathlib import Path

import click
import numpy as np
import torch

from .. import _conditions, _progress, loading
from ..data.problems import printable
from ..data.record import Array
from ..heat_maps import heat_map
from ..pixelcnn import PixelCNN
from ..pixelcnn.model import read_for
from .options import DATA_HELP, device_option

_COLUMNS = ("name", "bits_per_dim", "worst_patch", "worst_y", "worst_x")
_FORMULA_STARTS = ("=", "+", "-", "@")
_HOTTEST = 1.25  # times the bits of a value that is drawn at random


@click.command(epilog=DATA_HELP)
@click.argument("path", metavar="MODEL")
@click.argument("data")
@click.option("--maps", type=click.Path(file_okay=False, path_type=Path), help="A folder for each file's heat map.")
@click.option("--patch", type=click.IntRange(1), default=8, show_default=True, help="The side of the worst patch.")
@click.option("--label", help="The class of all the images, if DATA has no labels.")
@device_option
def score(path: str, data: str, maps: Path | None, patch: int, label: str | None, device: str) -> None:
    """Prints a CSV row for each image of DATA, or of its test split: how unlikely a PixelCNN finds it.

    worst_patch is the bits per dimension of the least likely square, which finds small defects that the whole
    picture's mean would hide. worst_y and worst_x are its middle.
    """
    model = loading.load(path, device=device)
    if not isinstance(model, PixelCNN):
        raise ValueError(f"{path} is of kind {model.KIND}, and only a pixelcnn gives likelihoods")
    found = read_for(model.config, data)
    given = model._given_for(found, label)
    names = found.names or [str(index) for index in range(len(found.images))]
    map_paths = _map_paths(maps, names, Path(data).expanduser()) if maps else None
    table = csv.writer(sys.stdout, lineterminator="\n")
    with _progress.reporting("scoring") as report:
        for index, (name, image) in enumerate(zip(names, found.images, strict=True)):
            log_probs = model._score(image[None], _conditions.of_image(given, index), "values", progress=False)[0]
            bits = log_probs.mean(axis=2) / -math.log(2)
            if index == 0:
                table.writerow(_COLUMNS)
            worst, y, x = _worst_patch(bits, patch)
            table.writerow([_as_text(name), f"{bits.mean(dtype=float):.5f}", f"{worst:.5f}", y, x])
            if map_paths:
                # One scale for all files, so that a clean picture stays dark.
                limits = 0, _HOTTEST * math.log2(model.config["levels"])
                heat_map(bits, image[None], limits=limits).save(map_paths[index])
            report((index + 1) / len(names))


def _worst_patch(bits: Array, side: int) -> tuple[float, int, int]:
    height, width = (min(side, length) for length in bits.shape)
    columns = torch.nn.functional.avg_pool2d(torch.from_numpy(bits)[None], (height, 1), stride=1)
    means = torch.nn.functional.avg_pool2d(columns, (1, width), stride=1)[0].numpy()
    top, left = np.unravel_index(means.argmax(), means.shape)
    return float(means[top, left]), int(top) + height // 2, int(left) + width // 2


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"./{printable(name)}" if name.startswith(_FORMULA_STARTS) else printable(name)


def _map_paths(folder: Path, names: list[str], data: Path) -> list[Path]:
    """They mirror the files' own folders, and keep their extensions only where they would otherwise collide."""
    folder = folder.expanduser()
    paths = [Path(os.path.abspath(name)) for name in names]
    root = os.path.commonpath([path.parent for path in paths])
    maps = [folder / path.relative_to(root).with_suffix(".png") for path in paths]
    if len(set(maps)) < len(maps):
        maps = [folder / f"{path.relative_to(root)}.png" for path in paths]
    is_inside = data.is_dir() and folder.resolve().is_relative_to(data.resolve())
    if is_inside or {path.resolve() for path in maps} & {path.resolve() for path in paths}:
        raise ValueError(f"the heat maps would be among the pictures of {data}: pass another folder as --maps")
    return maps
