"""Trains a prior over discrete tokens, as VQ-VAE does. A k-means codebook of patches stands in for the VQ-VAE."""

import argparse

import torch

import pixelrs

TOKENS, PATCH = 512, 4


def nearest(patches: torch.Tensor, codebook: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.cdist(some, codebook).argmin(1) for some in torch.split(patches, 8192)])


def k_means(patches: torch.Tensor) -> torch.Tensor:
    """`[TOKENS,D]` centres. Repeats, such as the background, count once."""
    generator = torch.Generator().manual_seed(0)
    patches = torch.unique(patches[torch.randperm(len(patches), generator=generator)[:30_000]], dim=0)
    codebook: torch.Tensor = patches[torch.randint(len(patches), (TOKENS,), generator=generator)]
    for _ in range(10):
        owners = nearest(patches, codebook)[:, None].expand_as(patches)
        codebook.scatter_reduce_(0, owners, patches, "mean", include_self=False)
    return codebook


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="a built-in set or a path")
    parser.add_argument("--minutes", type=float, default=1.0, help="the training budget")
    parser.add_argument("--size", type=int, help="scales the images to this side")
    parser.add_argument("--out", default="token_prior.png", help="the picture to write")
    args = parser.parse_args(argv)

    data = pixelrs.read_data(args.data, size=args.size)
    patches = torch.tensor(data.images).unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH)  # [N,rows,columns,C,4,4]
    flat = patches.flatten(3).flatten(0, 2).float()
    codebook = k_means(flat)
    tokens = nearest(flat, codebook).view(patches.shape[:3])

    prior = pixelrs.train_pixelcnn(tokens, data.labels, levels=TOKENS, minutes=args.minutes)
    print(f"training bits per token: {prior.history[-1]['bits_per_dim']:.2f}")

    drawn = torch.from_numpy(prior.sample(80, seed=0)[..., 0])
    tiles = torch.unflatten(codebook[drawn], 3, patches.shape[3:])
    decoded = tiles.permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)  # [N,H,W,C]
    pixelrs.Images(decoded.round().byte().numpy()).save(args.out, scale=2)
    print(f"{args.out}: samples of {tokens.shape[1]}x{tokens.shape[2]} tokens, decoded")


if __name__ == "__main__":
    main()
