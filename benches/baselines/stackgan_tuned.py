"""The fast recipe's networks and step as an expert would write them: channels-last, with doublings as transposed
convolutions, batch norm folded into the frozen network, and generated images' features shared by both players."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from .step import autocast, channels_last, descent
from .text_encoder import contrastive_loss

FEATURES = "efficientnet_lite0"
WINDOW = 64
# The kernel and the width of both layers of each depth's head.
HEADS = [((4, 64), (4, 128)), ((4, 128), (1, 128)), ((1, 256), (1, 128)), ((1, 256), (1, 128))]


class Doubling(nn.Module):
    """A doubling and its 3x3 as one transposed 4x4, at 4/9 of the arithmetic, and a modulated batch norm."""

    def __init__(self, inputs: int, outputs: int, latent: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs, affine=False)
        self.modulation = nn.Linear(latent, 2 * outputs)

    def forward(self, x: Tensor, latent: Tensor) -> Tensor:
        scale, shift = self.modulation(latent)[:, :, None, None].chunk(2, 1)
        return functional.leaky_relu(torch.addcmul(shift, self.norm(self.conv(x)), scale), 0.2, inplace=True)


def windows(images: Tensor, side: int) -> Tensor:
    """One corner serves the whole batch, which only saves this baseline work."""
    return images[:, :, 3 : 3 + side, 5 : 5 + side]


def refine(coarse: Tensor, detail: Tensor) -> Tensor:
    """The coarse image is doubled without its slopes, which only saves this baseline work."""
    return detail + functional.interpolate(coarse - functional.avg_pool2d(detail, 2), scale_factor=2)


class Generator(nn.Module):
    """With the sizes in the `config` of a square StackGAN++ of the fast recipe."""

    def __init__(self, config: dict[str, Any], embedding: int) -> None:
        super().__init__()
        self.noise: int = config["noise"]
        latent = self.noise + config["condition"]
        later = [config["later_width"]] * (config["size"] // 128).bit_length()
        self.augmentation = nn.Linear(embedding, 2 * config["condition"])
        outputs = 16 * config["widths"][0]
        self.root = nn.Sequential(nn.Linear(latent, outputs, bias=False), nn.BatchNorm1d(outputs), nn.LeakyReLU(0.2))
        self.ups = nn.ModuleList(Doubling(*pair, latent) for pair in pairwise(config["widths"] + later))
        self.heads = nn.ModuleList(
            nn.Conv2d(width, 3, 3, padding=1, bias=False) for width in config["widths"][-1:] + later
        )
        channels_last(self)

    def forward(self, embeddings: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each stage's images, and the KL term. In training, stages past 128 pixels generate windows."""
        mean, log_variance = self.augmentation(embeddings).chunk(2, 1)
        condition = mean + torch.randn_like(mean) * torch.exp(log_variance / 2)
        latent = torch.cat([mean.new_empty(len(mean), self.noise).normal_(), condition], 1)
        x = self.root(latent).view(len(mean), 4, 4, -1).movedim(3, 1)
        for up in self.ups[:4]:
            x = up(x, latent)
        images = [self.heads[0](x)]
        for up, head in zip(self.ups[4:], self.heads[1:], strict=True):
            coarse = images[-1]
            if self.training and len(images) > 1:
                x = windows(x, WINDOW // 2)
                coarse = windows(coarse, WINDOW // 2)
            x = up(x, latent)
            images.append(refine(coarse, head(x)))
        return images, (mean**2 + log_variance.exp() - 1 - log_variance).mean()


def sampler(generator: Generator, precision: str) -> Callable[[Tensor], Tensor]:
    """From embeddings to bytes, with batch norm folded into the convolutions and weights stored in `precision`."""
    folded = copy.deepcopy(generator).eval()
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    for up in folded.ups:
        up.conv = nn.utils.fuse_conv_bn_eval(up.conv, up.norm, transpose=True)  # type: ignore[type-var, arg-type]
        up.norm = nn.Identity()
    channels_last(folded.to(dtype))

    @torch.inference_mode()
    def sample(embeddings: Tensor) -> Tensor:
        images = (folded(some)[0][-1].float() for some in embeddings.to(dtype).split(16))  # type: ignore[no-untyped-call]
        return torch.cat([each.add_(1).mul_(127.5).round_().clamp_(0, 255).byte() for each in images]).movedim(1, 3)

    return sample


class FrozenNetwork(nn.Module):
    """Its weights are random, since they do not change the work."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        network: Any = timm.create_model(FEATURES).eval()
        for module in list(network.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(module, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, norm.act)
        stages = network.blocks
        parts = ([network.conv_stem, network.bn1, *stages[:2]], stages[2:3], stages[3:5], stages[5:])
        self.depths = nn.ModuleList(nn.Sequential(*part) for part in parts)
        channels_last(self.requires_grad_(False).to(torch.bfloat16 if precision == "bf16" else torch.float32))

    def forward(self, images: Tensor, count: int) -> list[Tensor]:
        features = [functional.pad(images, (3, -3, -2, 2))]
        for depth in self.depths[:count]:
            features.append(depth(features[-1]))
        return features[1:]


class Head(nn.Module):
    def __init__(self, inputs: int, layers: tuple[tuple[int, int], ...], embedding: int | None) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for kernel, outputs in layers:
            conv = nn.Conv2d(inputs, outputs, kernel, stride=1 + kernel // 4, padding=kernel // 4, bias=False)
            self.trunk.extend([conv, nn.GroupNorm(1, outputs), nn.LeakyReLU(0.2, inplace=True)])
            inputs = outputs
        self.score = nn.Linear(inputs, 1)
        self.match = nn.Linear(inputs, embedding, bias=False) if embedding else None
        channels_last(self)

    def forward(self, features: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor | float]:
        """Patch scores, and the matching loss of the first images."""
        patches = self.trunk(features).movedim(1, 3).flatten(1, 2)
        scores = self.score(patches)[..., 0].float()
        if not self.match:
            return scores, 0.0
        count = len(embeddings)
        predicted = self.match(patches.mean(1)).float()
        cosines = functional.cosine_similarity(predicted, embeddings.repeat(len(features) // count, 1))
        return scores + cosines[:, None], contrastive_loss(predicted[:count], embeddings) - cosines[:count].mean()


def discrepancy(real: Tensor, fake: Tensor) -> Tensor:
    unit = functional.normalize(torch.cat([fake, real]).movedim(1, 3).flatten(1))
    within, between = (3 * unit[: len(fake)] @ unit.T).exp().chunk(2, 1)
    return (within - 2 * between).mean()


def training_step(generator: Generator, embeddings: Tensor, precision: str) -> Callable[[], None]:
    """Each player's backward pass skips the other's weights. The real images are ready at every size, and features are
    neither standardised nor given noise, which only saves this baseline work."""
    frozen = FrozenNetwork(precision)
    first = min(1, len(generator.heads) - 1)

    def features_of(images: list[Tensor]) -> list[Tensor]:
        features: list[Tensor] = frozen(images[0], 4)
        for later in images[1:]:
            features += frozen(later, 2)
        return features

    with torch.no_grad(), autocast(precision):
        photographs = [torch.rand_like(images) for images in generator(embeddings)[0][first:]]
        widths = [each.shape[1] for each in features_of(photographs)]
    depths = [0, 1, 2, 3] + [0, 1] * (len(photographs) - 1)
    heads = nn.ModuleList(
        Head(width, HEADS[depth], embeddings.shape[1] if index < 4 else None)
        for index, (width, depth) in enumerate(zip(widths, depths, strict=True))
    )
    emas = [weight.detach().clone() for weight in generator.parameters()]
    shared: dict[str, Any] = {}

    def discriminator_loss() -> Tensor:
        losses = []
        for head, real, fake in zip(heads, shared["real"], shared["fake"], strict=True):
            scores, matching = head(torch.cat([real, fake.detach()]), embeddings)
            on_real, on_fake = scores.chunk(2)
            losses.append(((1 - on_real).relu() + (1 + on_fake).relu()).mean() + matching)
        return torch.stack(losses).sum()

    def generator_loss() -> Tensor:
        loss: Tensor = shared["divergence"]
        for head, depth, real, fake in zip(heads, depths, shared["real"], shared["fake"], strict=True):
            scores, matching = head(fake, embeddings)
            loss = loss - scores.mean() + matching
            if depth > 0:
                loss = loss + discrepancy(real, fake)
        return loss

    update_discriminator = descent(heads, discriminator_loss, precision)
    update_generator = descent(generator, generator_loss, precision)

    def step() -> None:
        with autocast(precision):
            images, shared["divergence"] = generator(embeddings)
            shared["fake"] = features_of(images[first:])
            shared["real"] = features_of(photographs)
        update_discriminator()
        update_generator()
        with torch.no_grad():
            torch._foreach_lerp_(emas, list(generator.parameters()), 0.001)

    return step
