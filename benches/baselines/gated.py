"""The Gated PixelCNN (van den Oord et al. 2016): a vertical and a horizontal stack of 3x3 reach, with a class bias."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .pixelcnn import CLASSES, LEVELS, SIDE, Draw, PixelCnn, draw_pixels, gate, tap_matrix

STEM = 3  # how far the first layer reaches


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.vertical = nn.Conv2d(channels, 2 * channels, (2, 3), padding=(0, 1))
        self.horizontal = nn.Conv2d(channels, 2 * channels, (1, 2), bias=False)
        self.link = nn.Conv2d(2 * channels, 2 * channels, 1, bias=False)
        self.out = nn.Conv2d(channels, channels, 1)
        self.class_biases = nn.Embedding(CLASSES, 4 * channels)

    def biases(self, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Of the vertical and of the horizontal gate, each `[N, 2 * channels, 1, 1]`."""
        vertical, horizontal = self.class_biases(labels).to(dtype).view(labels.shape[0], 2, -1, 1, 1).unbind(1)
        return vertical, horizontal


class Cache:
    """One block while sampling. The vertical stack runs once a row, and the horizontal one pixel by pixel."""

    def __init__(self, block: Block, labels: Tensor) -> None:
        self.block, self.biases = block, block.biases(labels, torch.float32)
        self.row_matrix = tap_matrix(block.horizontal.weight[:, :, 0])
        self.out_matrix, self.out_bias = tap_matrix(block.out.weight[:, :, 0]), block.out.get_parameter("bias")
        # Channels last: two rows of the vertical input, and the horizontal input after one pixel of zeros.
        self.upper = torch.zeros(len(labels), 2, SIDE, block.out.in_channels)
        row = torch.zeros(len(labels), 1 + SIDE, block.out.in_channels)
        self.slots, self.windows = row[:, 1:].unbind(1), [row[:, x : x + 2].flatten(1) for x in range(SIDE)]

    def start_row(self, vertical: Tensor) -> Tensor:
        """Takes and returns one row of the vertical stack, `[N, channels, 1, SIDE]`."""
        self.upper[:, 0] = self.upper[:, 1]
        self.upper[:, 1:] = vertical.movedim(1, 3)
        rows = self.block.vertical(self.upper.movedim(3, 1))
        self.shifts: tuple[Tensor, ...] = (self.block.link(rows) + self.biases[1])[:, :, 0].unbind(2)
        return gate(rows + self.biases[0])

    def advance(self, x: int, out: Tensor) -> None:
        opened = gate(torch.addmm(self.shifts[x], self.windows[x], self.row_matrix))
        torch.add(self.slots[x], torch.addmm(self.out_bias, opened, self.out_matrix), out=out)


class Gated(PixelCnn):
    """The last three sizes let a forward pass cost what a colour model's does. It has no masks between colours."""

    def __init__(
        self, tuned: bool, channels: int, layers: int, inputs: int = 1, hidden: int = 0, outputs: int = LEVELS
    ) -> None:
        super().__init__(tuned)
        self.above = nn.Conv2d(inputs, channels, (STEM, 2 * STEM + 1), padding=(0, STEM))
        self.left = nn.Conv2d(inputs, channels, (1, STEM))
        self.blocks = [Block(channels) for _ in range(layers)]
        self.registered = nn.ModuleList(self.blocks)  # the plain list keeps the type of its items
        self.hidden = nn.Linear(channels, hidden) if hidden else None
        self.head = nn.Linear(hidden or channels, outputs)
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        vertical = self.above(functional.pad(x[:, :, :-1], (0, 0, STEM, 0))).contiguous(memory_format=self.layout)
        horizontal = self.left(functional.pad(x[..., :-1], (STEM, 0))).contiguous(memory_format=self.layout)
        for block in self.blocks:
            vertical_bias, horizontal_bias = block.biases(labels, vertical.dtype)
            rows = block.vertical(functional.pad(vertical, (0, 0, 1, 0)))
            if block is not self.blocks[-1]:
                vertical = gate(rows + vertical_bias)
            summed = block.horizontal(functional.pad(horizontal, (1, 0))) + block.link(rows)
            horizontal = horizontal + block.out(gate(summed + horizontal_bias))
        top = torch.relu(horizontal)
        return self.pointwise(self.head, self.pointwise(self.hidden, top).relu() if self.hidden else top)

    @torch.inference_mode()
    def cached_sample(self, labels: Tensor, draw: Draw = draw_pixels) -> Tensor:
        caches = [Cache(block, labels) for block in self.blocks]
        left_matrix, left_bias = tap_matrix(self.left.weight[:, :, 0]), self.left.get_parameter("bias")
        canvas = torch.zeros(len(labels), STEM + SIDE, STEM + SIDE)  # with margins above and on the left
        top = torch.empty(len(labels), self.left.out_channels)
        outputs = [*(cache.slots for cache in caches[1:]), (top,) * SIDE]
        for y in range(SIDE):
            vertical, row = self.above(canvas[:, None, y : y + STEM, STEM:]), canvas[:, y + STEM]
            for cache in caches:
                vertical = cache.start_row(vertical)
            for x in range(SIDE):
                torch.addmm(left_bias, row[:, x : x + STEM], left_matrix, out=caches[0].slots[x])
                for cache, slots in zip(caches, outputs, strict=True):
                    cache.advance(x, slots[x])
                row[:, x + STEM, None] = draw(self.head(top.relu_()))
        return canvas[:, STEM:, STEM:]
