"""The fast recipe's GANs as an expert would write them: channels-last, with doublings as transposed convolutions."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from .stackgan import ACTIVATIONS, Generator, Residual, block, doubling, with_tiled
from .step import autocast, channels_last, descent
from .text_encoder import contrastive_loss

CRITIC_WIDTHS = (16, 16, 32, 64, 96, 192)


class Redrawing(nn.Module):
    """Stage-I, frozen, and then Stage-II."""

    def __init__(self, config: dict[str, Any], embedding: int) -> None:
        super().__init__()
        width, condition, activation = config["later_width"], config["condition"], config["activation"]
        widths = [4 * width >> doublings for doublings in range((config["size"] // 16).bit_length())]
        self.first = Generator(config | {"size": 64}, embedding).requires_grad_(False)
        self.augmentation = nn.Linear(embedding, 2 * condition)
        self.encoder = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1, bias=False),
            ACTIVATIONS[activation][0](),
            *(block(inputs, 2 * inputs, activation, kernel=4, stride=2) for inputs in (width, 2 * width)),
        )
        self.decoder = nn.Sequential(
            block(condition + widths[0], widths[0], activation),
            *(nn.Sequential(Residual(widths[0], activation), nn.ReLU()) for _ in range(config["residuals"])),
            *(doubling(inputs, outputs, activation) for inputs, outputs in pairwise(widths)),
            nn.Conv2d(widths[-1], 3, 3, padding=1, bias=False),
        )

    def forward(self, embeddings: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        mean, log_variance = self.augmentation(embeddings).chunk(2, 1)
        condition = mean + torch.randn_like(mean) * torch.exp(log_variance / 2)
        features = self.encoder(self.first.eval()(embeddings)[0][0])
        return [self.decoder(with_tiled(condition, features)).tanh()], mean, log_variance


def generator_for(config: dict[str, Any], embedding: int) -> nn.Module:
    """Each doubling and its 3x3 become one transposed 4x4, at 4/9 of the arithmetic."""
    generator = (Redrawing if config["arch"] == "v1" and config["size"] > 64 else Generator)(config, embedding)
    for module in list(generator.modules()):
        if isinstance(module, nn.Sequential) and isinstance(module[0], nn.Upsample):
            conv = module.get_submodule("1.0")
            assert isinstance(conv, nn.Conv2d)
            transposed = nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, 2, 1, bias=False)
            module.set_submodule("1.0", transposed.requires_grad_(conv.weight.requires_grad))
            module[0] = nn.Identity()
    return channels_last(generator)


def sampling(generator: nn.Module, embeddings: Tensor, precision: str) -> Callable[[], object]:
    """With batch norm folded into the convolutions, and weights stored in `precision`."""
    folded, dtype = copy.deepcopy(generator).eval(), torch.bfloat16 if precision == "bf16" else torch.float32
    for module in list(folded.modules()):
        if isinstance(module, nn.Sequential) and len(module) > 1 and isinstance(module[1], nn.BatchNorm2d):
            is_transposed = isinstance(module[0], nn.ConvTranspose2d)
            module[0] = nn.utils.fuse_conv_bn_eval(module[0], module[1], is_transposed)  # type: ignore[type-var]
            module[1] = nn.Identity()
    channels_last(folded.to(dtype))

    @torch.inference_mode()
    def sample() -> Tensor:
        images = (folded(some)[0][-1].float() for some in embeddings.to(dtype).split(16))  # type: ignore[no-untyped-call]
        return torch.cat([each.add_(1).mul_(127.5).round_().byte() for each in images]).movedim(1, 3)

    return sample


class Critic(nn.Module):
    def __init__(self, size: int, embedding: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for inputs, outputs in pairwise([3, *CRITIC_WIDTHS[3 - size.bit_length() :]]):
            conv = channels_last(nn.Conv2d(inputs, outputs, 4, 2, 1))
            self.trunk.extend([spectral_norm(conv), nn.LeakyReLU(0.2, inplace=True)])
        self.score, self.match = (spectral_norm(nn.Linear(16 * CRITIC_WIDTHS[-1], n)) for n in (1, embedding))

    def forward(self, images: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(images).movedim(1, 3).flatten(1)
        predicted = self.match(features)
        return self.score(features)[:, 0] + functional.cosine_similarity(predicted, embeddings), predicted


def training_step(generator: nn.Module, embeddings: Tensor, precision: str) -> Callable[[], None]:
    """The generator runs once, and each player's backward pass skips the other's weights."""
    with torch.no_grad():
        reals = [torch.rand_like(images) for images in generator(embeddings)[0]]
    critics, count = nn.ModuleList(Critic(real.shape[-1], embeddings.shape[1]) for real in reals), len(embeddings)
    learning = nn.ParameterList(weight for weight in generator.parameters() if weight.requires_grad)
    averages = [weight.detach().clone() for weight in learning]
    drawn: list[Any] = []

    def critic_loss() -> Tensor:
        losses = []
        for critic, real, fake in zip(critics, reals, drawn[0], strict=True):
            scores, predicted = critic(torch.cat([real, fake.detach()]), embeddings.repeat(2, 1))
            hinge = ((1 - scores[:count]).relu() + (1 + scores[count:]).relu()).mean()
            losses.append(hinge + contrastive_loss(predicted[:count], embeddings))
        return torch.stack(losses).sum()

    def generator_loss() -> Tensor:
        fakes, mean, log_variance = drawn
        loss: Tensor = (mean**2 + log_variance.exp() - 1 - log_variance).mean()
        for critic, fake in zip(critics, fakes, strict=True):
            scores, predicted = critic(fake, embeddings)
            loss = loss - scores.mean() + contrastive_loss(predicted, embeddings)
        return loss

    updates = descent(critics, critic_loss, precision), descent(learning, generator_loss, precision)

    def step() -> None:
        with autocast(precision):
            drawn[:] = generator(embeddings)
        for update in updates:
            update()
        with torch.no_grad():
            torch._foreach_lerp_(averages, list(learning), 0.001)

    return step
