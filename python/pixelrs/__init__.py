"""Fast PixelCNN and StackGAN: one call to train, one to sample."""

from . import nn
from ._extension import native as _native_module
from .autoencoder import Autoencoder, train_autoencoder
from .data import Data, read_data
from .heat_maps import heat_map
from .images import Images
from .loading import load, sample_stackgan
from .pixelcnn import PixelCNN, train_pixelcnn
from .stackgan import StackGAN, load_official, train_stackgan
from .text import TextEncoder, train_text_encoder

__version__ = _native_module.VERSION

__all__ = [
    "Autoencoder",
    "Data",
    "Images",
    "PixelCNN",
    "StackGAN",
    "TextEncoder",
    "heat_map",
    "load",
    "load_official",
    "nn",
    "read_data",
    "sample_stackgan",
    "train_autoencoder",
    "train_pixelcnn",
    "train_stackgan",
    "train_text_encoder",
]
