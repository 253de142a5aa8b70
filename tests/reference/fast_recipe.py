"""The fast recipe's generator, discriminator and step, as plain functions of tensors with their native names.

Images are `[N,C,H,W]` here. The frozen network is timm's own.
"""

import torch
from torch.nn import functional

WINDOW = 64
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def conv(x, weight):
    """With a `[k, k, inputs, outputs]` weight, which halves the image if `k` is 4."""
    return functional.conv2d(x, weight.permute(3, 2, 0, 1), stride=1 + (len(weight) == 4), padding=int(len(weight) > 1))


def window(images, corners, size):
    padded = functional.pad(images, [64] * 4)
    return torch.stack(
        [each[:, y:, x:][:, : size[0], : size[1]] for each, (y, x) in zip(padded, corners + 64, strict=True)]
    )


def doubled(images):
    return functional.interpolate(images, scale_factor=2)


def refine(coarse, detail):
    if detail.shape[2] > 2 * coarse.shape[2]:
        coarse = refine(coarse, functional.avg_pool2d(detail, 2))
    edged = functional.pad(coarse, [1] * 4, mode="replicate")
    down = (edged[:, :, 2:, 1:-1] - edged[:, :, :-2, 1:-1]) / 8
    across = (edged[:, :, 1:-1, 2:] - edged[:, :, 1:-1, :-2]) / 8
    corners = [coarse + y * down + x * across for y in (-1, 1) for x in (-1, 1)]
    enlarged = functional.pixel_shuffle(torch.stack(corners, 2).flatten(1, 2), 2)
    return enlarged + detail - doubled(functional.avg_pool2d(detail, 2))


class Generator:
    def __init__(self, config, weights, training):
        self.config, self.weights, self.training = config, weights, training

    def count(self, series):
        return len({name.removeprefix(series).split(".")[1] for name in self.weights if name.startswith(series)})

    def layer(self, name, x, latent, slope=0.2):
        weights = self.weights
        x = conv(doubled(x), weights[f"{name}.weight"].mT) if ".ups." in name else conv(x, weights[f"{name}.weight"])
        if f"{name}.norm.weight" in weights:
            statistics = [weights[f"{name}.norm.running_{each}"].clone() for each in ("mean", "var")]
            scale, shift = weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"]
            if f"{name}.modulation" in weights:
                more_scale, more_shift = (latent @ weights[f"{name}.modulation"]).chunk(2, 1)
                scale, shift = scale + more_scale, shift + more_shift
            x = functional.batch_norm(x, *statistics, training=self.training)
            x = x * scale[..., None, None] + shift[..., None, None]
        return functional.leaky_relu(x, slope)

    def series(self, name, x, latent):
        for index in range(self.count(name)):
            x = self.layer(f"{name}.{index}", x, latent)
        return x

    def __call__(self, embeddings, noise, grid, corners=()):
        """Each stage's images. The last `len(corners)` stages draw windows."""
        z, *draws = noise.split([self.config["noise"], self.config["condition"], self.config["condition"]], 1)
        c, images, self.divergence, stages = z[:, :0], [], 0, self.count("stages")
        for index in range(stages):
            stage = f"stages.{index}"
            if f"{stage}.augmentation.weight" in self.weights:
                both = (
                    embeddings @ self.weights[f"{stage}.augmentation.weight"]
                    + self.weights[f"{stage}.augmentation.bias"]
                )
                mean, log_variance = both.chunk(2, 1)
                c = mean + (log_variance / 2).exp() * draws[index]
                self.divergence = (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
            latent = torch.cat([z, c], 1)
            if index == 0:
                x = self.layer(f"{stage}.joint", torch.cat([z, 0.3 * c], 1)[..., None, None], None)
                x = x.view(len(z), *grid, -1).movedim(3, 1)
            else:
                coarse = images[-1]
                x = self.series(f"{stage}.encoder", coarse, latent) if self.config["arch"] == "v1" else x
            if index >= stages - len(corners):
                x, coarse = (window(each, corners[index - stages], [WINDOW // 2] * 2) for each in (x, coarse))
            for block in range(self.count(f"{stage}.residuals")):
                inner = self.layer(f"{stage}.residuals.{block}.0", x, latent)
                x = (x + self.layer(f"{stage}.residuals.{block}.1", inner, latent, slope=1)).relu()
            x = self.series(f"{stage}.ups", x, latent)
            own = 0.5 * conv(x, self.weights[f"{stage}.image.weight"])
            images.append(refine(coarse, own) if index else own)
        return images


class Discriminator:
    def __init__(self, weights, network, depths):
        """`network` is a timm model whose `forward_intermediates` end at a 4th to a 32nd of the size."""
        self.weights, self.network, self.depths = weights, network, depths
        self.handicap = (5 * weights["handicap"].detach()).clamp(0, 1)

    def features(self, images, grain, shifts):
        height, width = images.shape[2:]
        noisy = images + 0.25 * self.handicap * grain[:height, :width].movedim(2, 0)
        moved = window(noisy, shifts, [-(-side // 32) * 32 for side in (height, width)])
        maps = self.network.forward_intermediates(((moved + 1) / 2 - MEAN) / DEVIATION, intermediates_only=True)[-4:]
        parts = [
            [self.weights[f"heads.{k}.{name}"].view(-1, 1, 1) for name in ("scale", "shift")]
            for k in range(self.depths)
        ]
        return [x * scale + shift for x, (scale, shift) in zip(maps, parts, strict=False)]

    def head(self, depth, x, captions):
        """Patch scores, and the matching loss."""
        weights = {name.removeprefix(f"heads.{depth}."): each for name, each in self.weights.items()}
        for layer in ("convs.0", "convs.1"):
            x = conv(x, weights[f"{layer}.weight"])
            x = functional.group_norm(x, 1, weights[f"{layer}.norm.weight"], weights[f"{layer}.norm.bias"])
            x = functional.leaky_relu(x, 0.2)
        scores = (x.flatten(2).mT @ weights["score.weight"] + weights["score.bias"])[..., 0]
        if "embedding" not in weights:
            return scores, 0
        cosines = functional.cosine_similarity((x.mean((2, 3)) @ weights["embedding"][depth])[:, None], captions, dim=2)
        own = torch.arange(len(x))
        contrastive = (functional.cross_entropy(10 * cosines, own) + functional.cross_entropy(10 * cosines.T, own)) / 2
        return scores + cosines.diag()[:, None], contrastive + 2 * (1 - cosines.diag().mean())

    def own_loss(self, real, fake, captions):
        """The loss, and the mean hinge loss of a head."""
        hinges = matchings = 0
        for depth in range(self.depths):
            on_real, matching = self.head(depth, real[depth], captions)
            on_fake, _ = self.head(depth, fake[depth].detach(), captions)
            hinges += (1 - on_real).relu().mean() + (1 + on_fake).relu().mean()
            matchings += matching
        return hinges + 0.5 * matchings, hinges.item() / self.depths

    def generator_loss(self, real, fake, captions):
        loss = 0
        for depth in range(self.depths):
            scores, matching = self.head(depth, fake[depth], captions)
            loss += 0.15 * (1 + 3 * self.handicap[0]) * matching - scores.mean()
            if depth > 0:
                loss += 3 * (mean_kernel(fake[depth], fake[depth]) - 2 * mean_kernel(fake[depth], real[depth]))
        return loss


def mean_kernel(first, second):
    """Over pairs at different places in their batches."""
    cosines = functional.cosine_similarity(first.flatten(1)[:, None], second.flatten(1), dim=2)
    return (torch.exp(3 * cosines) / 3)[~torch.eye(len(first), dtype=torch.bool)].mean()


def real_images(photographs, crops, size, factor):
    """From uint8 `[N,H,W,3]`, and `[3,N,1]` tops, mirrorings and lefts."""
    cut = []
    for image, (top, is_mirrored, left) in zip(photographs, crops[..., 0].T, strict=True):
        crop = image[top : top + size[0] * factor, left : left + size[1] * factor].movedim(2, 0) / 127.5 - 1
        cut.append(crop.flip(2) if is_mirrored else crop)
    return functional.avg_pool2d(torch.stack(cut), factor)
