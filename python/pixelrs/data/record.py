"""What every source is read into."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Data:
    """Images, and whatever came with them.

    Attributes:
        images: `[N,H,W,C]`, C-contiguous; uint8, or int32 when a value exceeds 255. May be a read-only memory map.
        labels: `[N]`, int64 or str.
        captions: One or more for each image.
        embeddings: `[N,K,D]` float32: K precomputed text embeddings for each image.
        names: Each image's path, if the images are picture files.
    """

    images: Array
    labels: Array | None = None
    captions: list[list[str]] | None = None
    embeddings: Array | None = None
    names: list[str] | None = None

    def __repr__(self) -> str:
        extras = "".join(f", {name}" for name in ("labels", "captions", "embeddings") if vars(self)[name] is not None)
        return f"Data(images {getattr(self.images, 'shape', '')}{extras})"


class Reading(NamedTuple):
    """Data, and what reading it found."""

    data: Data
    depth: int | None = None  # the bits that its 16-bit pictures use, if it has any
    are_pictures: bool = False  # as against arrays, whose values may be tokens
    was_resized: bool = False
