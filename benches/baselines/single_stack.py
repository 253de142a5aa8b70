"""The single-stack PixelCNN: masked 7x7 gated layers with batch norm, and the label as a learned map."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .pixelcnn import CLASSES, LEVELS, SIDE, PixelCnn, Sampler, gate, sample_pixels, tap_matrix

REACH = 3
KERNEL = 2 * REACH + 1


class Layer(nn.Module):
    def __init__(self, inputs: int, channels: int, *, sees_centre: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, 2 * channels, KERNEL, padding=REACH, bias=False)
        self.from_map = nn.Linear(1, 2 * channels)
        self.norm = nn.BatchNorm2d(channels)
        self.mask = torch.ones(KERNEL, KERNEL)
        self.mask[REACH + 1 :] = 0
        self.mask[REACH, REACH + 1 :] = 0
        if not sees_centre:
            self.mask[REACH, REACH] = 0

    def kernel(self) -> Tensor:
        return self.conv.weight * self.mask

    def convolve_cropped(self, x: Tensor) -> Tensor:
        """Without the kernel's rows below the centre, which are all masked."""
        kernel = self.kernel()[:, :, : REACH + 1].contiguous(memory_format=torch.channels_last)
        return functional.conv2d(functional.pad(x, (0, 0, REACH, 0)), kernel, padding=(0, REACH))


class Cache:
    """One layer while sampling. The rows above enter by one convolution a row, and the row so far pixel by pixel."""

    def __init__(self, layer: Layer, label_maps: Tensor) -> None:
        count, side, _ = label_maps.shape
        kernel = layer.kernel()
        norm = layer.norm
        assert norm.running_mean is not None and norm.running_var is not None
        self.from_map = layer.from_map
        self.label_maps = label_maps
        self.upper_kernel = kernel[:, :, :REACH].contiguous(memory_format=torch.channels_last)
        self.row_matrix = tap_matrix(kernel[:, :, REACH, : REACH + 1])
        self.scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        self.offset = norm.bias - self.scale * norm.running_mean
        # The layer's input, channels last: the rows above, and the current row after a margin of zeros.
        self.upper = torch.zeros(count, REACH, side, kernel.shape[1])
        self.row = torch.zeros(count, REACH + side, kernel.shape[1])
        self.slots = self.row[:, REACH:].unbind(1)
        self.windows = [self.row[:, x : x + REACH + 1].flatten(1) for x in range(side)]

    def start_row(self, y: int) -> None:
        self.upper = torch.cat([self.upper[:, 1:], self.row[:, None, REACH:]], 1)
        above = functional.conv2d(self.upper.movedim(3, 1), self.upper_kernel, padding=(0, REACH))
        self.shifts = (above[:, :, 0].mT + self.from_map(self.label_maps[:, y, :, None])).unbind(1)

    def advance(self, x: int, out: Tensor) -> None:
        gated = gate(torch.addmm(self.shifts[x], self.windows[x], self.row_matrix))
        torch.addcmul(self.offset, gated, self.scale, out=out)


class SingleStack(PixelCnn):
    def __init__(self, channels: int, layers: int, *, tuned: bool, side: int = SIDE) -> None:
        super().__init__(tuned=tuned, side=side)
        self.to_map = nn.Linear(CLASSES, side * side)
        self.layers = [Layer(channels if depth else 1, channels, sees_centre=depth > 0) for depth in range(layers)]
        self.registered = nn.ModuleList(self.layers)  # the plain list keeps the type of its items
        self.head = nn.Linear(channels, LEVELS)

    def label_maps(self, labels: Tensor) -> Tensor:
        maps: Tensor = self.to_map(torch.eye(CLASSES, device=labels.device)[labels])
        return maps.view(-1, self.side, self.side)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        maps = self.label_maps(labels).unsqueeze(1)
        for layer in self.layers:
            x = layer.convolve_cropped(x) if self.tuned else functional.conv2d(x, layer.kernel(), padding=REACH)
            x = layer.norm(gate(x + self.pointwise(layer.from_map, maps)))
        return self.pointwise(self.head, x)

    @torch.inference_mode()
    def cached_sample(self, labels: Tensor, sampler: Sampler = sample_pixels) -> Tensor:
        maps = self.label_maps(labels)
        caches = [Cache(layer, maps) for layer in self.layers]
        images = torch.empty(len(labels), self.side, self.side)
        top = torch.empty(len(labels), self.head.in_features)
        outputs = [*(cache.slots for cache in caches[1:]), (top,) * self.side]
        for y in range(self.side):
            for cache in caches:
                cache.start_row(y)
            for x in range(self.side):
                for cache, slots in zip(caches, outputs, strict=True):
                    cache.advance(x, slots[x])
                caches[0].slots[x].copy_(sampler(self.head(top)))
            images[:, y] = caches[0].row[:, REACH:, 0]
        return images
