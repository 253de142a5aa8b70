"""Files that hold many images each: NumPy arrays, MNIST's idx, CIFAR's batches and tables of pixels."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from .annotations import as_labels
from .array_files import read_array
from .arrays import conform, refuse_lone_image
from .filenames import as_folder, base, parent, suffix, without_suffix, words
from .flat import from_planes, image_shape, unflattened
from .form import Form
from .pickles import read_pickle
from .pixel_tables import read_pixel_table
from .problems import naming, some, warn_about
from .record import Array, Data
from .splits import choose, split_of_file
from .spool import joined
from .tree import Tree

_IDX = re.compile(r".*idx\d-(ubyte|int)(\.gz)?|.*\.idx(\.gz)?")
_BATCH = re.compile(r"((train_)?data_batch_\d+|test_batch|val_data|train|test)(\.bin)?")  # CIFAR and small ImageNet
_ROLES = {
    "labels": {"y", "label", "labels", "target", "targets"},
    "captions": {"caption", "captions", "text", "texts"},
    "embeddings": {"embedding", "embeddings"},
    "images": {"x", "image", "images", "imgs", "data"},
}
_BY_POSITION = {"arr_0.npy": "images", "arr_1.npy": "labels"}
_BLOCK = 1024  # images copied at a time


def is_benchmark_file(name: str) -> bool:
    return bool(_IDX.fullmatch(base(name)) or _BATCH.fullmatch(base(name)))


def is_packed(name: str) -> bool:
    return is_benchmark_file(name) or suffix(name) in (".npy", ".npz")


def read_pixel_tables(tree: Tree, names: Sequence[str], split: str) -> Data:
    return _concatenated(tree, (read_pixel_table(tree.files[name]) for name in _in_order(choose(names, split))))


def read_packed(tree: Tree, split: str) -> Data:
    """`tree` shows each `.npz` file as a folder. The caller checks the labels, captions and embeddings."""
    names = [name for name in tree.names if is_packed(name) and base(name) != "mean.npy"]
    if batches := [name for name in names if _BATCH.fullmatch(base(name))]:
        chosen = choose(batches, split, lambda name: split_of_file(base(name)) or "train")
        return _concatenated(tree, (_batch(tree, name) for name in _in_order(chosen)))
    names = [name for name in names if not (name.endswith(".gz") and name[:-3] in tree.files)]  # torchvision keeps both
    names = _in_order(choose(names, split))
    files: dict[str | None, list[str]] = {}
    for name in names:
        files.setdefault(_role(name) if len(names) > 1 else "images", []).append(name)
    unnamed = files.pop(None, [])
    if not files and len(set(map(_series, unnamed))) > 1:
        return _concatenated(tree, _one_class_each(tree, unnamed))
    if "images" not in files:
        files["images"] = unnamed
        unnamed = []
    for role, own in files.items():
        if len(set(map(_series, own))) != 1 or len(own) != len(files["images"]):
            raise _cannot_tell(tree, str(role), own or names)
    parts = range(len(files["images"]))
    data = _concatenated(tree, (_part(tree, {role: own[part] for role, own in files.items()}) for part in parts))
    _check_unnamed(tree, unnamed, data)
    return data


def _in_order(names: Sequence[str]) -> list[str]:
    """`batch_2` precedes `batch_10`."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _series(name: str) -> str:
    """The batches of one array differ only in their numbers. Within a `.npz`, numbers are positions."""
    is_member = suffix(parent(name)) == ".npz"
    return re.sub(r"\d+", "", parent(name)) + "/" + (base(name) if is_member else re.sub(r"\d+", "", base(name)))


def _role(name: str) -> str | None:
    """By the array's name. One that has none takes that of its `.npz` file, or else its position."""
    is_first = base(name) == "arr_0.npy"
    own = words(as_folder(parent(name)) if is_first else name)
    by_name = next((role for role, spellings in _ROLES.items() if spellings.intersection(own)), None)
    return by_name or _BY_POSITION.get(base(name))


def _cannot_tell(tree: Tree, role: str, names: Sequence[str]) -> ValueError:
    return ValueError(
        f"cannot tell which array holds the {role} in {tree} "
        f"({some(names) or 'it has none'}): name exactly one '{role}', or pass one file"
    )


def _part(tree: Tree, names: dict[str | None, str]) -> Data:
    arrays = {role: read_array(tree.files[name]) for role, name in names.items()}
    images = unflattened(arrays["images"])
    if images.shape[-1:] == (3,):
        with naming(tree.files[names["images"]].path):
            refuse_lone_image(images.shape)
    captions = arrays["captions"].tolist() if "captions" in arrays else None
    return Data(images, arrays.get("labels"), captions, arrays.get("embeddings"))


def _one_class_each(tree: Tree, names: Sequence[str]) -> Iterator[Data]:
    """QuickDraw has a file of flat images for each class."""
    for name in names:
        rows = read_array(tree.files[name])
        images = unflattened(rows)
        if images.ndim == rows.ndim or suffix(parent(name)) == ".npz":
            raise _cannot_tell(tree, "images", names)
        label = without_suffix(name.rpartition("/")[2]).removeprefix("full_numpy_bitmap_")
        yield Data(images, np.full(len(images), label))


def _check_unnamed(tree: Tree, names: Sequence[str], data: Data) -> None:
    """An integer or a string for each image is likely to be its label or caption."""
    if splits := [name for name in names if {"split", "splits", "partition"}.intersection(words(name))]:
        raise ValueError(f"the split in {some(splits)} is not read: save each split's arrays, as x_train and x_test")
    for name in names if data.labels is None and data.captions is None else ():
        array = np.empty(0)
        with suppress(ValueError):
            array = read_array(tree.files[name])
        if array.shape in ((len(data.images),), (len(data.images), 1)) and array.dtype.kind in "iuU":
            raise ValueError(
                f"{some([name])} in {tree} has an entry for each image: name it 'labels' or 'captions' to use it, "
                "or pass the images alone"
            )
    warn_about(names, "not read, as they are not named images, labels, captions or embeddings")


def _batch(tree: Tree, name: str) -> Data:
    batch = None if suffix(name) == ".bin" else read_pickle(tree, name)
    with naming(f"{tree.location / name} is not a whole CIFAR batch"):
        if batch is None:
            label_bytes = 1 if "batch" in base(name) else 2  # CIFAR-100 has a coarse label, then a fine one
            records = np.frombuffer(tree.read(name), np.uint8).reshape(-1, label_bytes + 3072)
            rows = records[:, label_bytes:]
            labels = records[:, label_bytes - 1]
        else:
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            labels = np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"])
            rows = np.asarray(batch["data"]).reshape(len(labels), -1)
        shape = image_shape(rows.shape[1])
        if shape is None:
            raise ValueError(f"its rows of {rows.shape[1]} values are no square images")
        return Data(from_planes(rows, shape), labels)


def _concatenated(tree: Tree, parts: Iterable[Data]) -> Data:
    """Holds one part in memory at a time. A single part is not copied."""
    parts = iter(parts)
    first = next(parts)
    second = next(parts, None)
    if second is None:
        return first
    waiting = [second, first]
    del first, second
    kinds: list[tuple[tuple[int, ...], np.dtype[np.generic]]] = []
    labels: list[object] = []
    captions: list[list[str]] = []
    embeddings: list[Array] = []

    def blocks() -> Iterator[bytes]:
        while part := (waiting.pop() if waiting else next(parts, None)):
            with naming(tree.location):
                images = conform(part.images, Form())
                kinds.append((images.shape[1:], images.dtype))
                if kinds[-1] != kinds[0]:
                    raise ValueError(f"its files hold images of different shapes or types, {kinds[0]} and {kinds[-1]}")
                labels.extend([] if part.labels is None else as_labels(part.labels, len(images)).tolist())
            captions.extend(part.captions or [])
            embeddings.extend([] if part.embeddings is None else [part.embeddings])
            yield from (images[start : start + _BLOCK].tobytes() for start in range(0, len(images), _BLOCK))

    flat = joined(blocks())
    shape, dtype = kinds[0]
    return Data(
        flat.view(dtype).reshape(-1, *shape),
        np.array(labels, object) if labels else None,
        captions or None,
        np.concatenate(embeddings) if embeddings else None,
    )
