"""The discriminators and the training step of StackGAN++, as its authors released them."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from .stackgan import Generator, block, with_tiled
from .step import channels_last

WIDTH = 64
TOP = 8 * WIDTH
KL_WEIGHT = 2.0
EMA_RATE = 0.001


class Discriminator(nn.Module):
    def __init__(self, size: int, condition: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True))
        width = WIDTH
        side = size // 2
        while side > 4:
            self.trunk.append(block(width, 2 * width, "leaky", kernel=4, stride=2))
            width *= 2
            side //= 2
        while width > TOP:
            self.trunk.append(block(width, width // 2, "leaky"))
            width //= 2
        self.paired = nn.Sequential(block(condition + TOP, TOP, "leaky"), nn.Conv2d(TOP, 1, 4))
        self.alone = nn.Conv2d(TOP, 1, 4)

    def forward(self, images: Tensor, condition: Tensor, *, matches: bool, is_real: bool) -> Tensor:
        """The sum of both heads' cross-entropies."""
        features = self.trunk(images)
        logits = torch.cat([self.paired(with_tiled(condition, features)), self.alone(features)], 1).flatten(1)
        targets = torch.cat([torch.full_like(logits[:, :1], value) for value in (matches, is_real)], 1)
        return 2 * functional.binary_cross_entropy_with_logits(logits, targets)


def _adam(network: nn.Module, *, fused: bool) -> torch.optim.Adam:
    weights = list(network.parameters())
    return torch.optim.Adam(weights, 2e-4, betas=(0.5, 0.999), fused=fused, capturable=fused and weights[0].is_cuda)


def training_step(
    generator: Generator, embeddings: Tensor, condition: int, *, tuned_in: str | None = None, compiled: bool = False
) -> Callable[[], None]:
    """One update of each discriminator, of the generator and of its EMA. The images are ready at every size.

    With a precision to be `tuned_in`, it is channels-last with a fused optimiser, and may be `compiled`.
    """
    sizes = [64 << stage for stage in range(len(generator.heads))]
    discriminators = [Discriminator(size, condition) for size in sizes]
    is_tuned = tuned_in is not None
    if is_tuned:
        for network in (generator, *discriminators):
            channels_last(network).compile(disable=not compiled)
    optimisers = [_adam(discriminator, fused=is_tuned) for discriminator in discriminators]
    generator_optimiser = _adam(generator, fused=is_tuned)
    emas = [weight.detach().clone() for weight in generator.parameters()]
    photographs = [torch.rand(2, len(embeddings), 3, size, size) * 2 - 1 for size in sizes]

    def step() -> None:
        fakes, mean, log_variance = generator(embeddings)
        stages = zip(discriminators, optimisers, photographs, fakes, strict=True)
        for discriminator, optimiser, (real, wrong), fake in stages:
            optimiser.zero_grad()
            loss = discriminator(real, mean.detach(), matches=True, is_real=True)
            loss += discriminator(wrong, mean.detach(), matches=False, is_real=True)
            loss += discriminator(fake.detach(), mean.detach(), matches=False, is_real=False)
            loss.backward()
            optimiser.step()

        generator_optimiser.zero_grad()
        loss = KL_WEIGHT * (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
        for discriminator, fake in zip(discriminators, fakes, strict=True):
            loss += discriminator(fake, mean, matches=True, is_real=True)
        loss.backward()
        generator_optimiser.step()
        for ema, weight in zip(emas, generator.parameters(), strict=True):
            ema.lerp_(weight.detach(), EMA_RATE)

    # Each discriminator's weights change between its two uses, so their casts cannot be kept.
    autocast = torch.autocast(embeddings.device.type, torch.bfloat16, enabled=tuned_in == "bf16", cache_enabled=False)
    return cast(Callable[[], None], autocast(step))
