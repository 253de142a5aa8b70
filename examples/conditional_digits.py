"""Trains a class-conditional PixelCNN, draws a column of each class, and uses the model as a classifier."""

import argparse

import pixelrs


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="a built-in set or a path")
    parser.add_argument("--minutes", type=float, default=2.0, help="the training budget")
    parser.add_argument("--size", type=int, help="scales the images to this side")
    parser.add_argument("--out", default="conditional_digits.png", help="the picture to write")
    args = parser.parse_args(argv)

    test = pixelrs.read_data(args.data, size=args.size, split="test")
    if test.labels is None:
        parser.error("the data needs labels, such as class folders")
    model = pixelrs.train_pixelcnn(args.data, size=args.size, minutes=args.minutes)

    model.sample(condition=model.classes * 8, seed=0).save(args.out, columns=len(model.classes), scale=2)
    print(f"{args.out}: a column for each of {model.classes}")

    images, labels = test.images[:500], test.labels[:500]
    print(f"test bits/dim: {model.bits_per_dim(images, labels):.3f}")
    print(f"accuracy of the likeliest class: {(model.classify(images) == labels).mean():.3f}")


if __name__ == "__main__":
    main()
