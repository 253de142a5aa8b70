"""Compresses each test image alone with a model, with PNG and with JPEG XL, and prints sizes and times.

JPEG XL comes from `pip install imagecodecs`.
"""

import argparse
import io
import math
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import pixelrs
from pixelrs.pixelcnn.model import read_for

from ..harness.tables import Row, Table, figure


def _png(image: NDArray[Any]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image.squeeze(2) if image.shape[2] == 1 else image).save(file, "PNG", optimize=True)
    return file.getvalue()


def _row(name: str, images: Any, encode: Callable[[Any], list[bytes]], decode: Callable[[list[bytes]], Any]) -> Row:
    start = time.perf_counter()
    streams = encode(images)
    middle = time.perf_counter()
    decoded = decode(streams)
    end = time.perf_counter()
    if not all(
        np.array_equal(np.ravel(before), np.ravel(after)) for before, after in zip(images, decoded, strict=True)
    ):
        raise RuntimeError(f"{name} changed an image")
    bits = 8 * sum(map(len, streams)) / sum(image.size for image in images)
    return {
        "Codec": name,
        "Bits/dim": f"{bits:.3f}",
        "Encode, s": figure(middle - start),
        "Decode, s": figure(end - middle),
    }


def compared(model: pixelrs.PixelCNN, data: str) -> Table:
    codecs = import_module("imagecodecs")
    found = read_for(model.config, data)
    images = list(found.images)
    labels = found.labels if model.classes else None
    streams: list[bytes] = []

    def compress(images: Any) -> list[bytes]:
        streams.extend(model.compress(images, labels, progress=False))
        return streams

    rows = [
        _row(
            "PNG",
            images,
            lambda all: list(map(_png, all)),
            lambda all: [np.array(Image.open(io.BytesIO(one))) for one in all],
        ),
        _row(
            f"JPEG XL ({codecs.jpegxl_version()}, effort 7)",
            images,
            lambda all: [codecs.jpegxl_encode(one, lossless=True, effort=7, usecontainer=False) for one in all],
            lambda all: list(map(codecs.jpegxl_decode, all)),
        ),
        _row("pixelrs", images, compress, lambda all: model.decompress(all, progress=False)),
    ]
    ideal = -model.log_prob(images, labels, progress=False) / math.log(2) / 8
    excess = np.array(list(map(len, streams))) - ideal
    method = (
        f"{len(images):,} images. The model takes {4e-6 * model.parameter_count:.2f} MB. A stream exceeds its "
        f"likelihood by {excess.mean():.1f} bytes on average, and by at most {excess.max():.1f}."
    )
    return Table(Path(data).name, method, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.quality.compression", description=__doc__)
    parser.add_argument("model", help="a PixelCNN's file or run folder")
    parser.add_argument("data", help="a path or a built-in set, whose test split is compressed")
    arguments = parser.parse_args()
    model = pixelrs.load(arguments.model, device="cpu")
    if not isinstance(model, pixelrs.PixelCNN):
        parser.error("the model must be a PixelCNN")
    print(compared(model, arguments.data))


if __name__ == "__main__":
    main()
