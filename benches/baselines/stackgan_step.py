"""The discriminators and the training step of StackGAN++, as its authors released them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from .stackgan import Generator, block, with_tiled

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


def _adam(network: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), 2e-4, betas=(0.5, 0.999))


def training_step(
    generator: Generator, embeddings: Tensor, condition: int, compiled: bool = False
) -> Callable[[], None]:
    """One update of each discriminator, of the generator and of its average. The images are ready at every size."""
    sizes = [64 << stage for stage in range(len(generator.heads))]
    critics = [Discriminator(size, condition) for size in sizes]
    for network in (generator, *critics) if compiled else ():
        network.compile()
    critic_optimisers, generator_optimiser = [_adam(critic) for critic in critics], _adam(generator)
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

    return step
