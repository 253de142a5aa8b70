"""The Gated PixelCNN (van den Oord et al. 2016): a vertical and a horizontal stack of 3x3 reach, with a class bias."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .causal import HorizontalConv, VerticalConv
from .pixelcnn import CLASSES, LEVELS, SIDE, PixelCnn, Sampler, gate, sample_pixels, tap_matrix

STEM = 3  # how far the first layer reaches


class Block(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.vertical = VerticalConv(channels, 2 * channels, (2, 3), dilation=dilation)
        self.horizontal = HorizontalConv(channels, 2 * channels, 2, dilation=dilation, bias=False)
        self.link = nn.Conv2d(2 * channels, 2 * channels, 1, bias=False)
        self.out = nn.Conv2d(channels, channels, 1)


class GatedTrunk(nn.Module):
    """The two stacks, with a block for each dilation. A condition enters as `[N, bias_size]` biases of the gates."""

    def __init__(self, inputs: int, channels: int, dilations: Sequence[int], *, tuned: bool) -> None:
        super().__init__()
        self.above = VerticalConv(inputs, channels, (STEM, 2 * STEM + 1), offset=1)
        self.left = HorizontalConv(inputs, channels, STEM, offset=1, bias=True)
        self.blocks = [Block(channels, dilation) for dilation in dilations]
        self.registered = nn.ModuleList(self.blocks)  # the plain list keeps the type of its items
        self.width = channels
        self.bias_size = 4 * channels * len(dilations)
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.to(memory_format=self.layout)  # type: ignore[call-overload]

    def with_biases(self, biases: Tensor) -> list[tuple[Block, Tensor, Tensor]]:
        """Each block, with the `[N, 2 * channels, 1, 1]` biases of its vertical and of its horizontal gate."""
        each = biases[:, :, None, None].chunk(2 * len(self.blocks), 1)
        return list(zip(self.blocks, each[::2], each[1::2], strict=True))

    def forward(self, x: Tensor, biases: Tensor) -> Tensor:
        vertical = self.above(x).contiguous(memory_format=self.layout)
        horizontal = self.left(x).contiguous(memory_format=self.layout)
        for block, vertical_bias, horizontal_bias in self.with_biases(biases.to(vertical.dtype)):
            rows = block.vertical(vertical)
            if block is not self.blocks[-1]:
                vertical = gate(rows + vertical_bias)
            horizontal = horizontal + block.out(gate(block.horizontal(horizontal) + block.link(rows) + horizontal_bias))
        return torch.relu(horizontal)


class Cache:
    """An undilated block while sampling. The vertical stack runs once a row, and the horizontal one pixel by pixel."""

    def __init__(self, block: Block, vertical_bias: Tensor, horizontal_bias: Tensor, side: int) -> None:
        self.block = block
        self.vertical_bias = vertical_bias
        self.horizontal_bias = horizontal_bias
        self.row_matrix = tap_matrix(block.horizontal.weight[:, :, 0])
        self.out_matrix = tap_matrix(block.out.weight[:, :, 0])
        self.out_bias = block.out.get_parameter("bias")
        # Channels last: two rows of the vertical input, and the horizontal input after one pixel of zeros.
        self.upper = torch.zeros(len(vertical_bias), 2, side, block.out.in_channels)
        row = torch.zeros(len(vertical_bias), 1 + side, block.out.in_channels)
        self.slots = row[:, 1:].unbind(1)
        self.windows = [row[:, x : x + 2].flatten(1) for x in range(side)]

    def start_row(self, vertical: Tensor) -> Tensor:
        """Takes and returns one row of the vertical stack, `[N, channels, 1, side]`."""
        self.upper[:, 0] = self.upper[:, 1]
        self.upper[:, 1:] = vertical.movedim(1, 3)
        rows = self.block.vertical.without_margins(self.upper.movedim(3, 1))
        self.shifts: tuple[Tensor, ...] = (self.block.link(rows) + self.horizontal_bias)[:, :, 0].unbind(2)
        return gate(rows + self.vertical_bias)

    def advance(self, x: int, out: Tensor) -> None:
        gated = gate(torch.addmm(self.shifts[x], self.windows[x], self.row_matrix))
        torch.add(self.slots[x], torch.addmm(self.out_bias, gated, self.out_matrix), out=out)


class Gated(PixelCnn):
    """The last three sizes let a forward pass cost what a colour model's does. It has no masks between colours."""

    def __init__(
        self,
        channels: int,
        layers: int,
        *,
        tuned: bool,
        side: int = SIDE,
        inputs: int = 1,
        hidden: int = 0,
        outputs: int = LEVELS,
    ) -> None:
        super().__init__(tuned=tuned, side=side)
        self.trunk = GatedTrunk(inputs, channels, [1] * layers, tuned=tuned)
        self.class_biases = nn.Embedding(CLASSES, self.trunk.bias_size)
        self.hidden = nn.Linear(channels, hidden) if hidden else None
        self.head = nn.Linear(hidden or channels, outputs)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        top = self.trunk(x, self.class_biases(labels))
        if self.hidden:
            top = self.pointwise(self.hidden, top).relu()
        return self.pointwise(self.head, top)

    @torch.inference_mode()
    def cached_sample(self, labels: Tensor, sampler: Sampler = sample_pixels) -> Tensor:
        trunk = self.trunk
        caches = [Cache(*biased, self.side) for biased in trunk.with_biases(self.class_biases(labels))]
        left_matrix = tap_matrix(trunk.left.weight[:, :, 0])
        left_bias = trunk.left.get_parameter("bias")
        canvas = torch.zeros(len(labels), STEM + self.side, STEM + self.side)  # with margins above and on the left
        top = torch.empty(len(labels), trunk.width)
        outputs = [*(cache.slots for cache in caches[1:]), (top,) * self.side]
        for y in range(self.side):
            vertical = trunk.above.without_margins(canvas[:, None, y : y + STEM, STEM:])
            for cache in caches:
                vertical = cache.start_row(vertical)
            row = canvas[:, y + STEM]
            for x in range(self.side):
                torch.addmm(left_bias, row[:, x : x + STEM], left_matrix, out=caches[0].slots[x])
                for cache, slots in zip(caches, outputs, strict=True):
                    cache.advance(x, slots[x])
                row[:, x + STEM, None] = sampler(self.head(top.relu_()))
        return canvas[:, STEM:, STEM:]
