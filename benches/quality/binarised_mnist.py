"""Trains on MNIST with each pixel sampled once as 0 or 1, in proportion to its brightness, and prints the test nats."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pixelrs


def _binarised(data: str, split: str, rng: np.random.Generator) -> NDArray[np.bool_]:
    grey = pixelrs.read_data(data, split=split).images
    return rng.integers(255, size=grey.shape, dtype=np.uint8) < grey


def binarised_nats(data: str, minutes: float, out: Path | None = None) -> str:
    rng = np.random.default_rng(0)
    train = _binarised(data, "train", rng)
    test = _binarised(data, "test", rng)
    model = pixelrs.train_pixelcnn(train, levels=2, minutes=minutes, out=out)
    return f"{-model.log_prob(test).mean():.2f} nats after {model.history[-1]['epoch']:.1f} epochs"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.quality.binarised_mnist", description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="the built-in set, or a folder of its files")
    parser.add_argument("--minutes", type=float, default=3.0)
    arguments = parser.parse_args()

    print(binarised_nats(arguments.data, arguments.minutes))


if __name__ == "__main__":
    main()
