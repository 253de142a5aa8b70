"""Trains StackGAN variants at one budget, and prints a Markdown table of their scores. Needs the `metrics` extra."""

import argparse
from typing import Any

import pixelrs

BASE: dict[str, Any] = {"size": 128}
VARIANTS: dict[str, dict[str, Any]] = {
    "Defaults": {},
    "`features=False`": {"features": False},
    "ResNet-18 features": {"features": "resnet18.a1_in1k"},
    "No Conditioning Augmentation": {"augment": False},
    "char-CNN-RNN": {"text_encoder": "char-cnn-rnn"},
    "word-CNN": {"text_encoder": "word-cnn"},
    '`arch="v1"`': {"arch": "v1"},
    "Paper recipe": {"recipe": "paper"},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.quality.ablations", description=__doc__)
    parser.add_argument("data", help="captioned images with a train and a test split")
    parser.add_argument("--minutes", type=float, default=2.0, help="the budget of each variant")
    parser.add_argument("--samples", type=int, default=400, help="test images to score on")
    arguments = parser.parse_args()

    print("| Variant | Frechet distance | Coverage | R-precision | Caption AUC |\n|---|---|---|---|---|")
    for name, changes in VARIANTS.items():
        model = pixelrs.train_stackgan(arguments.data, minutes=arguments.minutes, **BASE | changes)
        scores = model.evaluate(arguments.data, n=arguments.samples)
        print(
            f"| {name} | {scores['frechet_distance']:.0f} | {scores['coverage']:.2f} "
            f"| {scores['r_precision']:.3f} | {scores['caption_auc']:.2f} |",
            flush=True,
        )
    print(
        f"\n{scores['extractor']}, {scores['samples']} images. Chance R-precision: {scores['r_precision_chance']:.3f}"
    )


if __name__ == "__main__":
    main()
