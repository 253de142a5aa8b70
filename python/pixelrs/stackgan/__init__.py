"""StackGAN: the trained model, the call that trains one, its scores, and the official releases."""

from .model import StackGAN
from .official import load_official
from .train import train_stackgan

__all__ = ["StackGAN", "load_official", "train_stackgan"]
