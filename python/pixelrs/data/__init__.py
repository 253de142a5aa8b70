"""Reading images, labels and captions from arrays, datasets, folders, archives and built-in sets."""

from .annotations import as_captions, as_labels
from .arrays import as_images
from .read import Source, read_data
from .record import Data

__all__ = ["Data", "Source", "as_captions", "as_images", "as_labels", "read_data"]
