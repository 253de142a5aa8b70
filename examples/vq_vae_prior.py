"""Trains a two-level VQ-VAE and its two PixelCNN priors in one loop, as VQ-VAE-2 has them: a prior over the top codes,
and one over the bottom codes given the top."""

import argparse
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

import pixelrs

CODES = 64
WIDTH = 32


class Quantiser(nn.Module):
    """Codes lie on the unit sphere, which keeps most of them in use."""

    def __init__(self) -> None:
        super().__init__()
        self.codebook = nn.Parameter(torch.randn(CODES, WIDTH))

    def vectors(self, codes: Tensor) -> Tensor:
        return functional.normalize(self.codebook)[codes[..., 0]].movedim(3, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Straight-through vectors, their codes `[N,H,W,1]`, and the loss that draws features and codes together."""
        features = functional.normalize(features)
        codes = (features.movedim(1, 3) @ functional.normalize(self.codebook).T).argmax(3, keepdim=True)
        vectors = self.vectors(codes)
        return features + (vectors - features).detach(), codes, functional.mse_loss(vectors, features)


def halving(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, WIDTH, 4, 2, 1), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="a built-in set or a path")
    parser.add_argument("--minutes", type=float, default=1.0, help="the training budget")
    parser.add_argument("--size", type=int, default=28, help="scales the images to this side, a multiple of 4")
    parser.add_argument("--out", default="vq_vae_prior.png", help="the picture to write")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images = torch.tensor(pixelrs.read_data(args.data, size=args.size).images)
    colours = images.shape[3]
    encode_bottom, encode_top = halving(colours), halving(WIDTH)
    bottom, top = Quantiser(), Quantiser()
    decode = nn.Sequential(nn.ConvTranspose2d(2 * WIDTH, WIDTH, 4, 2, 1), nn.ReLU(), nn.Conv2d(WIDTH, colours, 3, 1, 1))
    top_prior = pixelrs.nn.PixelCNN(1, CODES, channels=32, layers=4)
    bottom_prior = pixelrs.nn.PixelCNN(1, CODES, channels=32, layers=4, map_channels=WIDTH)
    everything = nn.ModuleList([encode_bottom, encode_top, bottom, top, decode, top_prior, bottom_prior])
    optimiser = torch.optim.AdamW(everything.parameters(), 3e-3)

    def enlarged(top_vectors: Tensor) -> Tensor:
        larger: Tensor = functional.interpolate(top_vectors, scale_factor=2)
        return larger

    deadline = time.monotonic() + 60 * args.minutes
    while True:
        batch = images[torch.randint(len(images), (32,))].movedim(3, 1) / 255
        features = encode_bottom(batch)
        top_vectors, top_codes, top_loss = top(encode_top(features))
        bottom_vectors, bottom_codes, bottom_loss = bottom(features)
        above = enlarged(top_vectors)
        error = functional.mse_loss(decode(torch.cat([above, bottom_vectors], 1)), batch)
        nats = -top_prior.log_prob(top_codes) - bottom_prior.log_prob(bottom_codes, above.detach().movedim(1, 3))
        optimiser.zero_grad()
        (error + top_loss + bottom_loss + nats.mean()).backward()
        optimiser.step()
        if time.monotonic() > deadline:
            break
    print(f"squared error: {error.item():.4f}, nats of an image's codes: {nats.mean().item():.1f}")

    with torch.no_grad():
        above = enlarged(top.vectors(top_prior.sample(40)))
        below = bottom.vectors(bottom_prior.sample(40, above.movedim(1, 3)))
        samples = decode(torch.cat([above, below], 1)).clamp(0, 1).movedim(1, 3)
    pixelrs.Images((samples * 255).round().byte()).save(args.out, scale=2)
    print(f"{args.out}: top codes, then bottom codes, then the decoder")


if __name__ == "__main__":
    main()
