"""`read_data`: sends each kind of source to its reader."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from . import pixels, tables
from .annotations import as_captions, as_embeddings, as_labels
from .arrays import conform
from .datasets import read_dataset
from .downloads import DOWNLOADS, fetch
from .form import Form
from .packed import is_benchmark_file, is_packed, read_packed
from .pictures import picture_names, read_pictures
from .problems import some, warn_about
from .record import Data
from .shapes import make_shapes
from .splits import split_named
from .tree import TAR_SUFFIXES, ZIP_SUFFIXES, Folder, Tree, base, clean_name, naming, open_archive, suffix

Source: TypeAlias = Union[Data, str, os.PathLike[str], ArrayLike, Image.Image, Iterable[Any], "Dataset[Any]"]

_BUILT_IN = (*DOWNLOADS, "shapes")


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
            path of a folder, archive or file, or "mnist", "fashion-mnist", "cifar10" or "shapes".
        size: A side or `(height, width)`. Images are scaled to cover it, then cropped at the centre.
        channels: 1 or 3. By default arrays keep theirs, and files give 1 if all are grey and otherwise 3.
        split: "train", "test" or "val". A source without splits ignores it.
        progress: Whether slow reads and downloads show a progress bar.

    >>> read_data("shapes", size=16, split="test").images.shape
    (400, 16, 16, 3)
    """
    form = Form.parse(size, channels)
    wanted = split_named(str(split))
    if wanted is None:
        raise ValueError(f"split must be 'train', 'test' or 'val', not {split!r}")
    if isinstance(source, str) and (name := _built_in(source)):
        if name == "shapes":
            return _checked(make_shapes(wanted, form.size), form)
        source = fetch(name, progress)
    if isinstance(source, str | os.PathLike):
        return _read_path(source, wanted, form, progress)
    if isinstance(source, Data):
        return _checked(source, form)
    if isinstance(source, DataLoader):
        raise TypeError("data is a DataLoader, and training makes its own batches: pass loader.dataset")
    shape: tuple[int, ...] = getattr(source, "shape", ())
    if len(shape) == 3 and shape[2] == 3 and shape[1] >= 8:
        warnings.warn(f"reading shape {tuple(shape)} as grey images 3 wide; one RGB image is image[None]", stacklevel=2)
    if isinstance(source, Image.Image) or hasattr(source, "__array__") or _is_image_list(source):
        return Data(conform(source, form))
    if isinstance(source, bytes | Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise TypeError(
            f"data must be an array, a tensor, a Dataset, a path or one of {_BUILT_IN}, not {type(source).__name__}"
        )
    return read_dataset(source, form, progress)


def _built_in(text: str) -> str | None:
    spelled = re.sub(r"[-_ ]", "", text.lower())
    name = next((name for name in _BUILT_IN if name.replace("-", "") == spelled), None)
    if name and os.path.exists(text):
        if name != text:
            return None
        warnings.warn(f"reading the built-in set {name!r}; for the path of that name, pass './{name}'", stacklevel=3)
    return name


def _is_image_list(source: object) -> bool:
    """As against a list of (image, target) pairs or of records."""
    if not isinstance(source, list | tuple) or not source:
        return isinstance(source, list | tuple)
    first = source[0]
    is_listed_pair = isinstance(first, list) and len(first) == 2 and np.ndim(first[0]) > 1 > np.ndim(first[1])
    return not (is_listed_pair or isinstance(first, tuple | Mapping))


def _checked(data: Data, form: Form) -> Data:
    images = conform(data.images, form)
    return Data(
        images,
        None if data.labels is None else as_labels(data.labels, len(images)),
        None if data.captions is None else as_captions(data.captions, len(images)),
        None if data.embeddings is None else as_embeddings(data.embeddings, len(images)),
    )


def _read_path(source: str | os.PathLike[str], split: str, form: Form, progress: bool) -> Data:
    path = Path(source).expanduser()
    if source == "" or not path.exists():
        raise FileNotFoundError(f"{str(source)!r} is not a file, a folder or a built-in set ({', '.join(_BUILT_IN)})")
    if path.is_dir():
        return _read_tree(Folder(path), split, form, progress)
    if path.name.lower().endswith(ZIP_SUFFIXES + TAR_SUFFIXES):
        with open_archive(path) as tree:
            return _read_tree(tree, split, form, progress)
    if suffix(path.name) in tables.SUFFIXES or tables.is_table(path.name):
        path = path.absolute()
        root = path.parent.parent if path.parent.name == "annotations" else path.parent  # COCO's pictures are outside
        tree = Folder(root)
        return read_pictures(tree, split, form, progress, clean_name(str(path.relative_to(tree.location))))
    # One file, with its labels or captions if they lie beside it.
    if suffix(path.name) in pixels.SUFFIXES:
        partner = f"{path.stem}.txt"
    else:
        partner = re.sub(r"images([-.])idx3", r"labels\1idx1", path.name)
    files = [name for name in {path.name, partner} if (path.parent / name).exists()]
    return _read_tree(Folder(path.parent, files), split, form, progress)


def _read_tree(tree: Tree, split: str, form: Form, progress: bool) -> Data:
    pictures = picture_names(tree)
    packed = [name for name in tree.names if is_packed(name)]
    indexed = any(base(name) == "filenames.pickle" for name in tree.names)
    if indexed or (pictures and not any(map(is_benchmark_file, packed))):
        warn_about(packed, "not read, as the set has picture files")
        return read_pictures(tree, split, form, progress)
    if not packed:
        raise ValueError(
            f"found no pictures, .npy, .npz, idx or CIFAR files in {tree.location} "
            f"(saw {some(tree.names) or 'no files'}). Pass an archive by its own path"
        )
    warn_about(pictures, "not read, as the set has idx or CIFAR files")
    data = read_packed(tree, split)
    with naming(tree.location):
        return _checked(data, form)
