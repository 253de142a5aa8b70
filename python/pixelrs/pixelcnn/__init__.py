"""PixelCNN: the trained model, and the call that trains one."""

from .model import PixelCNN
from .train import train_pixelcnn

__all__ = ["PixelCNN", "train_pixelcnn"]
