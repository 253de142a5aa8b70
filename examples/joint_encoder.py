"""Trains a PyTorch encoder jointly with a PixelCNN: its code is the condition, and `log_prob` is the only loss."""

import argparse
import math
import time

import torch
from torch import nn

import pixelrs

LATENT = 16


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="a built-in set or a path")
    parser.add_argument("--minutes", type=float, default=1.0, help="the training budget")
    parser.add_argument("--size", type=int, help="scales the images to this side")
    parser.add_argument("--out", default="joint_encoder.png", help="the picture to write")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images = torch.tensor(pixelrs.read_data(args.data, size=args.size).images)
    values = images[0].numel()
    encoder = nn.Sequential(
        nn.Flatten(), nn.Linear(values, 256), nn.ReLU(), nn.Linear(256, LATENT), nn.LayerNorm(LATENT)
    )
    size = (images.shape[1], images.shape[2])
    decoder = pixelrs.nn.PixelCNN(
        images.shape[3], condition_size=LATENT, spatial=True, size=size, channels=32, layers=4
    )
    optimiser = torch.optim.AdamW(decoder.parameters(), 3e-3)
    optimiser.add_param_group({"params": encoder.parameters(), "lr": 5e-4})

    deadline = time.monotonic() + 60 * args.minutes
    while time.monotonic() < deadline:
        batch = images[torch.randint(len(images), (16,))]
        loss = -decoder.log_prob(batch, encoder(batch / 255)).mean() / values
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()

    test = torch.tensor(pixelrs.read_data(args.data, size=args.size, split="test").images[:200])
    with torch.no_grad():
        codes = encoder(test / 255)
        own, other = (-decoder.log_prob(test, each).mean() / values / math.log(2) for each in (codes, codes.roll(1, 0)))
    print(f"test bits/dim: {own:.3f} with its own code, {other:.3f} with another image's")
    pixelrs.Images(torch.cat([test[:10], decoder.sample(10, codes[:10]).byte()])).save(args.out, 10, scale=2)
    print(f"{args.out}: test images, above samples from their codes")


if __name__ == "__main__":
    main()
