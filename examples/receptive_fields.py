"""The receptive fields of `masked` (left) and `gated` (right): only the first has a blind spot.

The red pixel is predicted from the blue ones. Grey ones come earlier but cannot reach it, and white ones come later.
The field follows from the architecture, so a moment's training is enough.
"""

import argparse

import numpy as np

import pixelrs


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="shapes", help="a built-in set or a path")
    parser.add_argument("--minutes", type=float, default=0.01, help="the training budget of each model")
    parser.add_argument("--size", type=int, help="scales the images to this side")
    parser.add_argument("--out", default="receptive_fields.png", help="the picture to write")
    parser.add_argument("--layers", type=int, default=6, help="the depth of both models")
    args = parser.parse_args(argv)

    images = pixelrs.read_data(args.data, size=args.size).images
    fields = []
    for arch in ("masked", "gated"):
        model = pixelrs.train_pixelcnn(
            images, arch=arch, layers=args.layers, kernel=3, dilations=[1], minutes=args.minutes
        )
        fields.append(np.asarray(model.receptive_field()))
    pixelrs.Images(np.concatenate(fields)).save(args.out, columns=2, scale=10)
    print(f"{args.out}: masked on the left, gated on the right")


if __name__ == "__main__":
    main()
