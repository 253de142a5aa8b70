"""The networks as `torch.nn.Module`s. Their forward and backward passes are the same Rust graphs and native kernels
that `train_*` runs, on the module's own parameters."""

from .pixelcnn import PixelCNN
from .stackgan import ConditioningAugmentation, Generator, TextEncoder

__all__ = ["ConditioningAugmentation", "Generator", "PixelCNN", "TextEncoder"]
