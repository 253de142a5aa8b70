"""`read_data`: sends each kind of source to its reader."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from .arrays import read_each, refuse_lone_image, to_numpy
from .checks import checked
from .datasets import read_dataset
from .downloads import DOWNLOADS, fetch
from .flat import unflattened
from .form import Form
from .paths import read_path, read_paths
from .record import Data, Reading
from .shapes import SHAPES_SIZE, make_shapes
from .splits import split_named

Source: TypeAlias = Union[Data, str, os.PathLike[str], ArrayLike, Image.Image, Iterable[Any], "Dataset[Any]"]

_BUILT_IN = (*DOWNLOADS, "shapes")
_FLAT_DIGIT = 28 * 28  # in memory, rows of any other length may be those of one grey image


def read_data(
    source: Source,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    split: str = "train",
    progress: bool = True,
) -> Data:
    """Reads images, with any labels and captions that come with them.

    Args:
        source: An integer array or tensor `[N,H,W]` or `[N,H,W,C]`, PIL images, a torch `Dataset`, a `Data`, the
            path of a folder, archive or file, a list of paths, or "mnist", "fashion-mnist", "cifar10" or
            "shapes".
        size: A side or `(height, width)`. Images are scaled to cover it, then cropped at the centre.
        channels: 1 or 3. By default arrays keep theirs, and files give 1 if all are grey and otherwise 3.
        split: "train", "test" or "val". A source without splits ignores it.
        progress: Whether slow reads and downloads show a progress bar.

    >>> read_data("shapes", size=16, split="test").images.shape
    (400, 16, 16, 3)
    """
    return read_source(source, Form.parse(size, channels), split, progress).data


def read_source(source: Source, form: Form, split: str = "train", progress: bool = True) -> Reading:
    wanted = split_named(str(split))
    if wanted is None:
        raise ValueError(f"split must be 'train', 'test' or 'val', not {split!r}")
    if isinstance(source, str) and (name := _built_in(source)):
        if name == "shapes":
            reading = checked(make_shapes(wanted, form.size), form)
            return reading._replace(are_pictures=True, was_resized=form.size not in (None, SHAPES_SIZE))
        source = fetch(name, progress)
    if isinstance(source, str | os.PathLike):
        return read_path(_existing(source), wanted, form, progress)
    if isinstance(source, Iterator):
        first = list(islice(source, 1))
        source = chain(first, source)
        if _are_paths(first):
            source = set(source)
    if paths := _paths_in(source):
        return read_paths([_existing(path) for path in paths], wanted, form, progress)
    return _read_memory(source, form, progress)


def kind_of(source: Any) -> Literal["files", "array", "arrays", "items"]:
    """ "arrays" are a list of them, and "items" are PIL images, or what a Dataset or another iterable yields."""
    if isinstance(source, str | os.PathLike) or _paths_in(source):
        return "files"
    if isinstance(source, Data) or (hasattr(source, "__array__") and not isinstance(source, Image.Image)):
        return "array"
    return "arrays" if _is_image_list(source) and source and not isinstance(source[0], Image.Image) else "items"


def _read_memory(source: Any, form: Form, progress: bool) -> Reading:
    if isinstance(source, Data):
        return checked(source, form, allows_many_channels=True)
    if isinstance(source, DataLoader):
        raise TypeError("data is a DataLoader, and training makes its own batches: pass loader.dataset")
    shape = tuple(getattr(source, "shape", ()))
    refuse_lone_image(shape)
    if shape[1:] == (_FLAT_DIGIT,) and hasattr(source, "__array__"):
        source = unflattened(to_numpy(source))
    if isinstance(source, Image.Image):
        source = [source]
    if _is_image_list(source):
        return read_each(source, form)
    if hasattr(source, "__array__"):
        return checked(Data(to_numpy(source)), form)
    if isinstance(source, bytes | Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise TypeError(
            f"data must be an array, a tensor, a Dataset, a path or one of {_BUILT_IN}, not {type(source).__name__}"
        )
    return read_dataset(source, form, progress)


def _existing(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if source == "" or not path.exists():
        raise FileNotFoundError(f"{str(source)!r} is not a file, a folder or a built-in set ({', '.join(_BUILT_IN)})")
    return path


def _are_paths(values: Iterable[object]) -> bool:
    return bool(values) and all(isinstance(value, str | os.PathLike) for value in values)


def _paths_in(source: Any) -> list[Any]:
    """A set, or an iterator such as `glob`, has no order of its own, so it is sorted."""
    if hasattr(source, "__array__") and getattr(source, "ndim", None) == 1:
        source = source.tolist()
    if not isinstance(source, list | tuple | Set) or not _are_paths(source):
        return []
    return sorted(source, key=os.fspath) if isinstance(source, Set) else list(source)


def _built_in(text: str) -> str | None:
    spelled = re.sub(r"[-_ ]", "", text.lower())
    name = next((name for name in _BUILT_IN if name.replace("-", "") == spelled), None)
    if name and os.path.exists(text):
        if name != text:
            return None
        warnings.warn(f"reading the built-in set {name!r}; for the path of that name, pass './{name}'", stacklevel=4)
    return name


def _is_image_list(source: object) -> bool:
    """As against a list of (image, target) pairs or of records."""
    if not isinstance(source, list | tuple) or not source:
        return isinstance(source, list | tuple)
    first = source[0]
    is_listed_pair = isinstance(first, list) and len(first) == 2 and np.ndim(first[0]) > 1 > np.ndim(first[1])
    return not (is_listed_pair or isinstance(first, tuple | Mapping))
