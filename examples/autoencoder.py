"""The auto-encoder picture of van den Oord et al. 2016, for bottlenecks of 10 (left) and 100 (right).

Each half of a row is an input, its MSE reconstruction, and several PixelCNN reconstructions. A decoder that really
uses its code pays more bits for an image when it is given another image's code.
"""

import argparse

import numpy as np
from numpy.typing import ArrayLike

import pixelrs

BOTTLENECKS, ROWS, DRAWS = (10, 100), 8, 4


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="a built-in set or a path")
    parser.add_argument("--minutes", type=float, default=2.0, help="the training budget of all four models")
    parser.add_argument("--size", type=int, help="scales the images to this side")
    parser.add_argument("--out", default="autoencoder.png", help="the picture to write")
    args = parser.parse_args(argv)

    train = pixelrs.read_data(args.data, size=args.size)
    test = pixelrs.read_data(args.data, size=args.size, split="test").images[:500]
    shown, share = test[:ROWS], args.minutes / len(BOTTLENECKS)
    columns: list[ArrayLike] = []
    for latent in BOTTLENECKS:
        baseline = pixelrs.train_autoencoder(train, latent=latent, decoder="mse", minutes=0.2 * share)
        model = pixelrs.train_autoencoder(train, latent=latent, minutes=0.8 * share)
        columns += [shown, baseline.reconstruct(shown), *(model.reconstruct(shown, seed=k) for k in range(DRAWS))]

        assert isinstance(model.decoder, pixelrs.PixelCNN)
        codes = model.encode(test)
        right = model.decoder.bits_per_dim(test, codes)
        shuffled = model.decoder.bits_per_dim(test, np.random.default_rng(0).permutation(codes))
        print(
            f"bottleneck {latent}: test bits/dim {right:.3f} with the right codes, {shuffled:.3f} with shuffled codes"
        )

    pixelrs.Images(np.stack(columns, axis=1).reshape(-1, *shown.shape[1:])).save(args.out, len(columns), scale=2)
    print(f"{args.out}: for each bottleneck, the input, the MSE reconstruction and {DRAWS} PixelCNN reconstructions")


if __name__ == "__main__":
    main()
