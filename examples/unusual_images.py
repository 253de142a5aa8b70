"""Finds unusual images by a likelihood ratio (Ren et al. 2019). The default sets are that paper's.

Raw likelihood mostly measures how plain an image is. A background model, trained on images with some pixels replaced
by noise, learns that too, but less of the content, so the ratio of the two likelihoods cancels it.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import pixelrs

NOISE = 0.3  # the share of values that the background model sees replaced


def auroc(usual: NDArray[np.floating], unusual: NDArray[np.floating]) -> float:
    """How often a usual image scores above an unusual one. Chance is 0.5."""
    return float((np.sign(usual[:, None] - unusual).mean() + 1) / 2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="fashion-mnist", help="the usual images: a built-in set or a path")
    parser.add_argument("--unusual", default="mnist", help="the images to tell from them")
    parser.add_argument("--minutes", type=float, default=2.0, help="the training budget of both models")
    parser.add_argument("--size", type=int, default=28, help="scales the images to this side")
    parser.add_argument("--out", default="unusual_images.png", help="the picture to write")
    args = parser.parse_args(argv)

    train = pixelrs.read_data(args.data, size=args.size, channels=1).images
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(train.shape, np.float32) < NOISE, rng.integers(0, 256, train.shape, np.uint8), train)
    model, background = (pixelrs.train_pixelcnn(images, minutes=args.minutes / 2) for images in (train, noisy))

    usual, unusual = (
        pixelrs.read_data(source, size=args.size, channels=1, split="test").images[:500]
        for source in (args.data, args.unusual)
    )
    images = np.concatenate([usual, unusual])
    likelihood = model.log_prob(images)
    scores = {"likelihood": likelihood, "likelihood ratio": likelihood - background.log_prob(images)}
    for name, score in scores.items():
        print(f"AUROC of the {name}: {auroc(score[: len(usual)], score[len(usual) :]):.3f}")
    lowest = np.concatenate([score.argsort()[:16] for score in scores.values()])
    pixelrs.Images(images[lowest]).save(args.out, columns=16, scale=2)
    print(f"{args.out}: the images of lowest likelihood, and below them those of lowest ratio")


if __name__ == "__main__":
    main()
