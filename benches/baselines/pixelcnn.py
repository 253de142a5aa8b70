"""What the PixelCNN baselines share: the gate, sampling a pixel, the training step and scoring."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from .step import descent

SIDE = 28
CLASSES = 10
LEVELS = 256

Sampler = Callable[[Tensor], Tensor]  # logits [N, LEVELS] to pixels [N, 1] in [0, 1]
Nats = Callable[[Tensor, Tensor], Tensor]  # int64 images [N, H, W] and labels [N] to each image's nats


def gate(x: Tensor) -> Tensor:
    signal, gate_logits = x.chunk(2, 1)
    return torch.tanh(signal) * torch.sigmoid(gate_logits)


def sample_pixels(logits: Tensor) -> Tensor:
    """By the inverse of the distribution function, which is faster than `torch.multinomial`."""
    cumulative = torch.softmax(logits, 1).cumsum_(1)
    return torch.searchsorted(cumulative, torch.rand(logits.shape[0], 1)).clamp_max_(LEVELS - 1) / (LEVELS - 1)


def tap_matrix(kernel_row: Tensor) -> Tensor:
    """`[outputs, inputs, taps]` as the `[taps * inputs, outputs]` that multiplies a run of channels-last pixels."""
    return kernel_row.transpose(0, 2).reshape(-1, kernel_row.shape[0]).contiguous()


class PixelCnn(nn.Module):
    """Maps `[N, C, H, W]` images and labels to `[N, outputs, H, W]`. Both forms have the same parameters."""

    head: nn.Linear

    def __init__(self, *, tuned: bool, side: int) -> None:
        super().__init__()
        self.tuned = tuned
        self.side = side

    def cached_sample(self, labels: Tensor, sampler: Sampler = sample_pixels) -> Tensor:
        """Grey images `[N, side, side]` in [0, 1], with every activation computed once. For evaluation mode."""
        raise NotImplementedError

    def pointwise(self, layer: nn.Linear, x: Tensor) -> Tensor:
        """A 1x1 convolution. Tuned, it is a matrix product on channels-last features."""
        if self.tuned:
            return functional.linear(x.movedim(1, 3), layer.weight, layer.bias).movedim(3, 1)
        return functional.conv2d(x, layer.weight[:, :, None, None], layer.bias)

    def nats(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self(images.unsqueeze(1) / (LEVELS - 1), labels)
        if self.tuned:
            each = functional.cross_entropy(logits.movedim(1, 3).flatten(0, 2), images.flatten(), reduction="none")
        else:
            each = functional.cross_entropy(logits, images, reduction="none")
        return each.view(images.shape[0], -1).sum(1)


def random_batch(count: int) -> tuple[Tensor, Tensor]:
    return torch.randint(LEVELS, (count, SIDE, SIDE)), torch.arange(count) % CLASSES


def nats_of(network: PixelCnn, *, compiled: bool) -> Nats:
    return torch.compile(network.nats, dynamic=False) if compiled else network.nats


def training_step(network: PixelCnn, batch: int, precision: str, *, compiled: bool = False) -> Callable[[], None]:
    images, labels = random_batch(batch)
    nats = nats_of(network, compiled=compiled)
    return descent(network, lambda: nats(images, labels).mean() / SIDE**2, precision, fused=network.tuned)


def scoring(network: PixelCnn, count: int, batch: int, *, compiled: bool = False) -> Callable[[], Tensor]:
    """Scores `count` images in fp32, `batch` at a time."""
    images, labels = random_batch(count)
    nats = nats_of(network.eval(), compiled=compiled)
    batches = list(zip(torch.split(images, batch), torch.split(labels, batch), strict=True))

    @torch.inference_mode()
    def score() -> Tensor:
        return -torch.cat([nats(*pair) for pair in batches])

    return score
