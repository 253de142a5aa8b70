"""Finds the noise that makes a StackGAN draw a given picture, by gradient descent through the generator."""

import argparse
import time

import numpy as np
import torch

import pixelrs

STARTS = 8  # the loss has many local minima, so several searches run as one batch


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a picture, or a set whose first is taken; by default one of its own")
    parser.add_argument("--caption", default="this flower has large purple petals", help="what the picture shows")
    parser.add_argument("--model", default="flowers", help="a StackGAN's file or run folder")
    parser.add_argument("--minutes", type=float, default=0.3, help="the budget of the search")
    parser.add_argument("--out", default="find_noise.png", help="the picture to write")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model = pixelrs.load(args.model, device="cpu")
    source = args.data or model.sample(args.caption, seed=1)
    picture, small = (pixelrs.read_data(source, size=model.sizes[stage], channels=3).images[:1] for stage in (-1, 0))
    target = torch.tensor(small) / 127.5 - 1

    generator = model.to_torch().requires_grad_(False)
    noise = torch.randn(STARTS, model.noise_size, requires_grad=True)
    optimiser = torch.optim.Adam([noise], 0.1)
    deadline = time.monotonic() + 60 * args.minutes
    while True:
        # The sketch fixes all but the fine detail, and is the quickest to draw.
        errors = (generator(args.caption, noise, stage=0) - target).square().mean((1, 2, 3))
        if time.monotonic() > deadline:
            break
        optimiser.zero_grad()
        (errors.sum() + 1e-3 * noise.square().mean(1).sum()).backward()
        optimiser.step()

    print(f"squared error of the best search: {errors.min().item():.4f}")
    found = model.sample(args.caption, noise=noise[errors.argmin()])
    pixelrs.Images(np.concatenate([picture, found])).save(args.out)
    print(f"{args.out}: the picture, beside what the model draws from the noise that was found")


if __name__ == "__main__":
    main()
