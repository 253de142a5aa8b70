"""Hides the lower half of test images and completes each several times.

A PixelCNN conditions on earlier pixels only: those above, and those to the left in the same row. Known pixels that
come later are kept but have no influence, so it continues an image downwards and cannot blend into what lies below.
"""

import argparse

import numpy as np

import pixelrs

ROWS, COMPLETIONS = 8, 6


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="a built-in set or a path")
    parser.add_argument("--minutes", type=float, default=2.0, help="the training budget")
    parser.add_argument("--size", type=int, help="scales the images to this side")
    parser.add_argument("--out", default="completion.png", help="the picture to write")
    args = parser.parse_args(argv)

    model = pixelrs.train_pixelcnn(args.data, condition=False, size=args.size, minutes=args.minutes)
    images = pixelrs.read_data(args.data, size=args.size, split="test").images[:ROWS]
    height, width, _ = model.shape
    known = np.zeros((height, width), bool)
    known[: height // 2] = True

    hidden = np.where(known[..., None], images, 128)
    completions = [np.asarray(model.complete(images, known, seed=seed)) for seed in range(COMPLETIONS)]
    rows = np.stack([images, hidden, *completions], axis=1)
    pixelrs.Images(rows.reshape(-1, *model.shape)).save(args.out, columns=rows.shape[1], scale=2)
    print(f"{args.out}: each row is an image, the part that the model sees, and {COMPLETIONS} completions")


if __name__ == "__main__":
    main()
