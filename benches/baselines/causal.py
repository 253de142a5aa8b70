"""Convolutions that look only up or left. Their kernels are cropped, where the papers mask them."""

from torch import Tensor, nn
from torch.nn import functional


class CausalConv(nn.Conv2d):
    margins: tuple[int, int, int, int]  # left, right, top, bottom

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.pad(x, self.margins))

    def without_margins(self, x: Tensor) -> Tensor:
        return super().forward(x)


class VerticalConv(CausalConv):
    """Centred across. Its last row is `offset` above the pixel's own."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int], *, dilation: int = 1, offset: int = 0):
        rows, columns = kernel
        super().__init__(inputs, outputs, kernel, dilation=dilation, padding=(0, columns // 2 * dilation))
        self.margins = (0, 0, (rows - 1) * dilation + offset, -offset)


class HorizontalConv(CausalConv):
    """Within the pixel's row. It ends `offset` to the left of the pixel."""

    def __init__(self, inputs: int, outputs: int, columns: int, *, dilation: int = 1, offset: int = 0, bias: bool):
        super().__init__(inputs, outputs, (1, columns), dilation=dilation, bias=bias)
        self.margins = ((columns - 1) * dilation + offset, -offset, 0, 0)
