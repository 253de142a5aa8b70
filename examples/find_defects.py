"""Finds defects as the least likely patches of a picture, under a model that has seen only good ones.

Tiles of the test pictures are damaged at random, so that the rate of detection can be measured. A flat patch shows
where likelihood misleads: it is easier to predict than what it covers, and only its edge gives it away.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

import pixelrs

Tile = NDArray[np.uint8]
PATCH = 8  # the side of the squares that are scored
DEFECT = 12  # the side of the square that holds a defect
FALSE_ALARMS = 0.05
TILES = 200


def scratch(square: Tile, rng: np.random.Generator) -> None:
    along = np.arange(DEFECT)
    square[along, along] = np.clip(square[along, along] + rng.integers(30, 60, square.shape[2]), 0, 255)


def speckle(square: Tile, rng: np.random.Generator) -> None:
    square[:] = np.clip(square + rng.normal(0, 4, square.shape).round(), 0, 255)


def flat_patch(square: Tile, rng: np.random.Generator) -> None:
    square[:] = square.mean(axis=(0, 1))


DEFECTS: dict[str, Callable[[Tile, np.random.Generator], None]] = {
    "scratch": scratch,
    "speckle": speckle,
    "flat patch": flat_patch,
}


def random_square(image: Tile, side: int, rng: np.random.Generator) -> Tile:
    top, left = (rng.integers(length - side + 1) for length in image.shape[:2])
    return image[top : top + side, left : left + side]


def worst_patches(surprise: NDArray[np.floating]) -> NDArray[np.floating]:
    """`pixelrs score` prints the same number for each file."""
    means = torch.nn.functional.avg_pool2d(torch.from_numpy(surprise.mean(axis=3)), PATCH, stride=1)
    return means.amax((1, 2)).numpy()


def auroc(higher: NDArray[np.floating], lower: NDArray[np.floating]) -> float:
    """How often a score that should be higher is. Chance is 0.5."""
    return float((np.sign(higher[:, None] - lower).mean() + 1) / 2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="shapes", help="good pictures, with a train and a test split")
    parser.add_argument("--minutes", type=float, default=1.0, help="the training budget")
    parser.add_argument("--size", type=int, help="scales and crops the pictures, as those of mixed sizes need")
    parser.add_argument("--out", default="defects.png", help="the picture to write")
    args = parser.parse_args(argv)

    model = pixelrs.train_pixelcnn(args.data, False, size=args.size, crop=32, minutes=args.minutes)
    pictures = pixelrs.read_data(args.data, size=args.size, split="test").images
    rng = np.random.default_rng(0)
    side = min(128, *pictures.shape[1:3])
    good = np.stack([random_square(pictures[index % len(pictures)], side, rng) for index in range(TILES)])
    good_scores = worst_patches(-model.log_prob(good, per_pixel=True))
    threshold = np.quantile(good_scores, 1 - FALSE_ALARMS)

    shown: list[Tile] = []
    for name, damage in DEFECTS.items():
        damaged = good.copy()
        for tile in damaged:
            damage(random_square(tile, DEFECT, rng), rng)
        scores = worst_patches(-model.log_prob(damaged, per_pixel=True))
        print(f"{name}: AUROC {auroc(scores, good_scores):.3f}, {np.mean(scores > threshold):.0%} found")
        shown.append(damaged[2 * len(shown) :][:2])
    tiles = np.concatenate(shown)
    maps = pixelrs.heat_map(-model.log_prob(tiles, per_pixel=True), tiles)
    pixelrs.Images(np.concatenate([np.broadcast_to(tiles, maps.shape), maps])).save(args.out, columns=len(tiles))
    print(f"{args.out}: damaged tiles over their heat maps. {FALSE_ALARMS:.0%} of good tiles count as found too")


if __name__ == "__main__":
    main()
