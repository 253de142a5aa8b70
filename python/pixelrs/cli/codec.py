"""`pixelrs compress` and `pixelrs decompress`."""

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from .. import _progress, loading
from ..data import pixels, sixteen_bit
from ..data.form import Form
from ..data.problems import naming, printable, some
from ..data.record import Array
from ..pixelcnn import PixelCNN
from ..pixelcnn.preparation import Preparation

SUFFIX = ".pxr"
_BATCH_FILES = 256
_BATCH_BYTES = 2**24  # of files
_KEPT_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA")
_NOT_KEPT = "Only the upright pixels are kept: not the file's format, palette, metadata or colour profile."

Job = tuple[Path, Path]  # a file to read, and the one to write


@click.command(epilog=_NOT_KEPT)
@click.argument("path", metavar="MODEL")
@click.argument("source", metavar="IN", type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--out", required=True, help=f"The stream to write, or a folder for one {SUFFIX} file each.")
@click.option("--label", help="The class of all the pictures. By default their folder's name, or else the likeliest.")
def compress(path: str, source: Path, out: str, label: str | None) -> None:
    """Compresses a picture or a folder of them losslessly, with a PixelCNN. No existing file is changed."""
    model = _open(path)
    if label is not None:
        model._given(label, (1, 1))
    preparation = Preparation.of(model.config)
    jobs = _jobs(source, out, lambda file: file.suffix.lower() in pixels.SUFFIXES, lambda name: name + SUFFIX)

    def read(file: Path) -> tuple[Array, object]:
        image = _exact_pixels(file.read_bytes(), preparation)
        if not model.classes or label is not None:
            return image, label
        is_class = file.parent.name in map(str, model.classes)
        return image, file.parent.name if is_class else str(model._classify(image[None], progress=False)[0])

    def convert(items: list[tuple[Array, object]]) -> list[bytes]:
        images, labels = zip(*items, strict=True)
        return model.compress(list(images), list(labels) if model.classes else None, progress=len(jobs) == 1)

    _Conversion("compressing", read, convert).run(jobs, note=_NOT_KEPT)


@click.command()
@click.argument("path", metavar="MODEL")
@click.argument("source", metavar="IN", type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--out", required=True, help="The PNG to write, or a folder for one each.")
@click.option("--label", help="Checks the class that each stream holds.")
def decompress(path: str, source: Path, out: str, label: str | None) -> None:
    """Turns a stream or a folder of them back into PNGs, with the model that compressed them."""
    model = _open(path)
    preparation = Preparation.of(model.config)
    jobs = _jobs(source, out, lambda file: file.suffix.lower() == SUFFIX, _picture_name)
    if any(target.suffix.lower() != ".png" for _, target in jobs):
        raise click.UsageError(f"pictures are written as PNG, which is lossless: end {out!r} in .png")

    def read(file: Path) -> bytes:
        stream = file.read_bytes()
        model._on_cpu.stream_sizes([stream])
        return stream

    def convert(streams: list[bytes]) -> list[bytes]:
        images = model.decompress(streams, label, progress=len(jobs) == 1)
        return [_as_png(preparation.as_picture(image)) for image in images]

    _Conversion("decompressing", read, convert).run(jobs)


def _open(path: str) -> PixelCNN:
    model = loading.load(path, device="cpu")
    if not isinstance(model, PixelCNN):
        raise ValueError(f"{path} is of kind {model.KIND}, and only a pixelcnn compresses")
    model._on_cpu.stream_sizes([])  # refuses a model that cannot
    kind = model.config["condition"]["kind"]
    if kind in ("vector", "map"):
        raise ValueError(f"this model takes arrays as its condition ({kind}): call its methods from Python")
    colours = model.shape[2]
    if colours not in (1, 3) or (colours == 3 and model.config["levels"] > 256):
        raise ValueError("this model's images are not 8-bit RGB or grey pictures: call its methods from Python")
    return model


def _jobs(source: Path, out: str, is_wanted: Callable[[Path], bool], renamed: Callable[[str], str]) -> list[Job]:
    target = Path(out).expanduser()
    if not source.is_dir():
        is_folder = out.endswith(("/", os.sep)) or target.is_dir()
        return [(source, target / renamed(source.name) if is_folder else target)]
    files = sorted(file for file in source.rglob("*") if file.is_file())
    wanted = [file for file in files if is_wanted(file) and not file.name.startswith(".")]
    if not wanted:
        raise ValueError(f"{printable(source)} holds no files that this command takes")
    if others := sorted(set(files) - set(wanted)):
        _progress.say(f"Left out, as other kinds of file: {some([str(file) for file in others])}")
    return [(file, target / file.relative_to(source).with_name(renamed(file.name))) for file in wanted]


def _picture_name(name: str) -> str:
    """`a.png.pxr` gives `a.png`, and `a.jpg.pxr` gives `a.jpg.png`."""
    name = name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name
    return name if name.lower().endswith(".png") else f"{name}.png"


def _exact_pixels(content: bytes, preparation: Preparation) -> Array:
    """Refuses a picture that would not come back with the same pixels."""
    picture = pixels.open_picture(content)
    is_deep = sixteen_bit.is_16_bit(picture)
    if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":  # MPO: a camera's JPEG with a preview
        raise ValueError("it has several frames, and only the first would be kept")
    if is_deep != (preparation.levels > 256):
        raise ValueError(f"its depth is {16 if is_deep else 8} bits, and the model has {preparation.levels} levels")
    if picture.mode not in _KEPT_MODES and not is_deep:
        raise ValueError(f"its {picture.mode} values would be changed to RGB")
    if picture.has_transparency_data and (is_deep or np.asarray(picture.convert("RGBA"))[..., 3].min() < 255):
        raise ValueError("it has alpha, which would be lost")
    image = pixels.decode(content, Form(keeps_16_bit=True), None)
    if image.shape[2] == 3 and preparation.colours == 1 and picture.mode == "P" and not np.ptp(image, axis=2).any():
        image = image[..., :1]
    if image.shape[2] != preparation.colours:
        kinds = {1: "grey", 3: "RGB"}
        raise ValueError(f"it is {kinds[image.shape[2]]}, and the model's pictures are {kinds[4 - image.shape[2]]}")
    levels = preparation.levels_of_picture(image)
    if levels.max() >= preparation.levels:
        raise ValueError(f"it holds values up to {levels.max()}, and the model has {preparation.levels} levels")
    return levels


def _as_png(image: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(file, "PNG", compress_level=3)
    return file.getvalue()


@dataclass
class _Conversion:
    """A file that is refused is named, and stops no other."""

    name: str
    read: Callable[[Path], Any]
    convert: Callable[[list[Any]], list[bytes]]
    refused: int = 0

    def run(self, jobs: list[Job], note: str = "") -> None:
        sizes = []  # of each file that was read, and of its result
        with _progress.reporting(self.name) as report:
            for batch in _batches(jobs):
                for (source, target), content in self._converted(batch):
                    if self._attempt(source, _write_new, target, content):
                        sizes.append((source.stat().st_size, len(content)))
                report((len(sizes) + self.refused) / len(jobs))
        if sizes:
            before, after = np.sum(sizes, axis=0)
            _progress.say(f"{len(sizes)} of {len(jobs)} files: {before:,} bytes became {after:,}. {note}".strip())
        if self.refused:
            raise click.ClickException(f"{self.refused} of {len(jobs)} files were refused")

    def _converted(self, batch: list[Job]) -> list[tuple[Job, bytes]]:
        items = {job: found[0] for job in batch if (found := self._attempt(job[0], self.read, job[0]))}
        try:
            return list(zip(items, self.convert(list(items.values())), strict=True)) if items else []
        except ValueError:  # alone, each says whether it is the cause
            alone = {job: self._attempt(job[0], self.convert, [item]) for job, item in items.items()}
            return [(job, found[0][0]) for job, found in alone.items() if found]

    def _attempt(self, file: Path, work: Callable[..., Any], *arguments: object) -> list[Any]:
        """The result in a list, which is empty after a failure."""
        try:
            with naming(file):
                return [work(*arguments)]
        except ValueError as error:
            _progress.say(f"Refused {error}")
            self.refused += 1
            return []


def _batches(jobs: list[Job]) -> Iterator[list[Job]]:
    batch: list[Job] = []
    size = 0
    for job in jobs:
        batch.append(job)
        size += job[0].stat().st_size
        if len(batch) == _BATCH_FILES or size >= _BATCH_BYTES or job is jobs[-1]:
            yield batch
            batch, size = [], 0


def _write_new(target: Path, content: bytes) -> None:
    """A file with the same content is left as it is, so that a stopped command can be repeated."""
    if target.exists():
        if target.read_bytes() != content:
            raise FileExistsError(f"{target} exists, and is not overwritten: pass another --out")
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{target.name}")
    partial.write_bytes(content)
    partial.replace(target)
