"""Trains StackGAN variants at one budget, and prints a Markdown table of their scores. Needs the `metrics` extra."""

import argparse
from typing import Any

import pixelrs

BASE: dict[str, Any] = {"arch": "v1", "size": 64}
VARIANTS: dict[str, dict[str, Any]] = {
    "Stage-I, char-CNN-RNN, fast": {},
    "No Conditioning Augmentation": {"augment": False},
    "char-CNN": {"text_encoder": "char-cnn"},
    "word-CNN": {"text_encoder": "word-cnn"},
    "word-CNN-RNN": {"text_encoder": "word-cnn-rnn"},
    "Paper recipe": {"recipe": "paper"},
    "v1 at 128 px": {"size": 128},
    "v2 at 128 px": {"arch": "v2", "size": 128},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="captioned images with a train and a test split")
    parser.add_argument("--minutes", type=float, default=2.0, help="the budget of each variant")
    parser.add_argument("--samples", type=int, default=400, help="test images to score on")
    arguments = parser.parse_args()

    print("| Variant | Frechet distance | Kernel distance | Inception score | R-precision |\n|---|---|---|---|---|")
    for name, changes in VARIANTS.items():
        model = pixelrs.train_stackgan(arguments.data, minutes=arguments.minutes, **BASE | changes)
        scores = model.evaluate(arguments.data, n=arguments.samples)
        print(
            f"| {name} | {scores['frechet_distance']:.1f} | {scores['kernel_distance']:.3f} "
            f"| {scores['inception_score']:.2f} | {scores['r_precision']:.3f} |",
            flush=True,
        )
    print(
        f"\n{scores['extractor']}, {scores['samples']} images. Chance R-precision: {scores['r_precision_chance']:.3f}"
    )


if __name__ == "__main__":
    main()
