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
KL_WEIGHT, AVERAGE_RATE = 2.0, 0.001


class Discriminator(nn.Module):
    def __init__(self, size: int, condition: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True))
        width, side = WIDTH, size // 2
        while side > 4:
            self.trunk.append(block(width, 2 * width, "leaky", kernel=4, stride=2))
            width, side = 2 * width, side // 2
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


def _adam(network: nn.Module, fused: bool) -> torch.optim.Adam:
    weights = list(network.parameters())
    return torch.optim.Adam(weights, 2e-4, betas=(0.5, 0.999), fused=fused, capturable=fused and weights[0].is_cuda)


def training_step(
    generator: Generator, embeddings: Tensor, condition: int, tuned_in: str | None = None, compiled: bool = False
) -> Callable[[], None]:
    """One update of each discriminator, of the generator and of its average. The images are ready at every size.

    With a precision to be `tuned_in`, it is channels-last with a fused optimiser, and may be `compiled`.
    """
    sizes = [64 << stage for stage in range(len(generator.heads))]
    critics = [Discriminator(size, condition) for size in sizes]
    for network in (generator, *critics) if tuned_in else ():
        channels_last(network).compile(disable=not compiled)
    *critic_optimisers, generator_optimiser = (_adam(network, bool(tuned_in)) for network in (*critics, generator))
    averages = [weight.detach().clone() for weight in generator.parameters()]
    photographs = [torch.rand(2, len(embeddings), 3, size, size) * 2 - 1 for size in sizes]

    def step() -> None:
        fakes, mean, log_variance = generator(embeddings)
        for critic, optimiser, (real, wrong), fake in zip(critics, critic_optimisers, photographs, fakes, strict=True):
            optimiser.zero_grad()
            loss = critic(real, mean.detach(), matches=True, is_real=True)
            loss += critic(wrong, mean.detach(), matches=False, is_real=True)
            loss += critic(fake.detach(), mean.detach(), matches=False, is_real=False)
            loss.backward()
            optimiser.step()

        generator_optimiser.zero_grad()
        loss = KL_WEIGHT * (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
        for critic, fake in zip(critics, fakes, strict=True):
            loss += critic(fake, mean, matches=True, is_real=True)
        loss.backward()
        generator_optimiser.step()
        for average, weight in zip(averages, generator.parameters(), strict=True):
            average.lerp_(weight.detach(), AVERAGE_RATE)

    # Each discriminator's weights change between its two uses, so their casts cannot be kept.
    narrow = torch.autocast(embeddings.device.type, torch.bfloat16, tuned_in == "bf16", cache_enabled=False)
    return cast(Callable[[], None], narrow(step))
