"""Files that hold many images each: NumPy arrays, MNIST's idx and CIFAR's batches."""

import gzip
import math
import re
from collections.abc import Sequence
from typing import IO

import numpy as np

from .pickles import read_pickle
from .problems import some, warn_about
from .record import Array, Data
from .splits import choose, split_of_file, words
from .spool import joined
from .tree import Tree, base, naming, open_archive, suffix

MAX_IDX_BYTES = 2**34
_IDX = re.compile(r".*idx\d-(ubyte|int)(\.gz)?|.*\.idx(\.gz)?")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_ROLES = {
    "labels": {"y", "label", "labels", "target", "targets"},
    "captions": {"caption", "captions", "text", "texts"},
    "embeddings": {"embedding", "embeddings"},
    "images": {"x", "image", "images", "imgs", "data"},
}


def is_benchmark_file(name: str) -> bool:
    return bool(_IDX.fullmatch(base(name)) or _CIFAR.fullmatch(base(name)))


def is_packed(name: str) -> bool:
    return is_benchmark_file(name) or suffix(name) in (".npy", ".npz")


def read_packed(tree: Tree, split: str) -> Data:
    """The arrays as stored: the caller checks them."""
    names = [name for name in tree.names if is_packed(name)]
    if batches := [name for name in names if _CIFAR.fullmatch(base(name))]:
        chosen = choose(batches, split, lambda name: "test" if base(name).startswith("test") else "train")
        images, labels = zip(*(_cifar_batch(tree, name) for name in chosen), strict=True)
        return Data(np.concatenate(images), np.concatenate(labels))
    unpacked = set(names)
    names = [name for name in names if not (name.endswith(".gz") and name[:-3] in unpacked)]  # torchvision keeps both
    files = _by_role(tree, choose(names, split, split_of_file))
    if suffix(files["images"]) == ".npz":
        warn_about([name for role, name in files.items() if role != "images"], "not read, beside a .npz file")
        with tree.open(files["images"]) as file, open_archive(tree.location / files["images"], file) as inner:
            return read_packed(inner, split)
    arrays = {role: _array(tree, name) for role, name in files.items()}
    captions = arrays["captions"].tolist() if "captions" in arrays else None
    return Data(arrays["images"], arrays.get("labels"), captions, arrays.get("embeddings"))


def _by_role(tree: Tree, names: Sequence[str]) -> dict[str, str]:
    found: dict[str | None, list[str]] = {}
    for name in names:
        own = {"arr_0.npy": ["images"], "arr_1.npy": ["labels"]}.get(base(name)) or words(name)
        role = next((role for role, spellings in _ROLES.items() if spellings.intersection(own)), None)
        found.setdefault(role if len(names) > 1 else "images", []).append(name)
    unnamed = found.pop(None, [])
    if "images" in found:
        warn_about(unnamed, "not read, as they are not named images, labels, captions or embeddings")
    found.setdefault("images", unnamed)
    for role, files in found.items():
        if len(files) != 1:
            raise ValueError(
                f"cannot tell which array holds the {role} in {tree.location} "
                f"({some(files or names) or 'it has none'}): name exactly one '{role}', or pass one file"
            )
    return {role: files[0] for role, files in found.items() if role}


def _array(tree: Tree, name: str) -> Array:
    with naming(tree.location / name), tree.open(name) as file:
        if suffix(name) != ".npy":
            return _idx(gzip.GzipFile(fileobj=file) if suffix(name) == ".gz" else file)
        if path := tree.on_disk(name):
            return np.lib.format.open_memmap(path, mode="r")  # refuses object arrays
        return _npy(file)


def _npy(file: IO[bytes]) -> Array:
    """From inside an archive, where it cannot be mapped as it lies."""
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("Object arrays could run code when loaded: save numbers or strings")
    flat = joined(iter(lambda: file.read(2**22), b""))
    if len(flat) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"its length does not fit its shape {shape}; save it again")
    return flat.view(dtype).reshape(shape, order="F" if is_fortran else "C")


def _idx(file: IO[bytes] | gzip.GzipFile) -> Array:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError("not an idx file; if it is compressed, end its name in .gz")
    shape = tuple(int.from_bytes(file.read(4)) for _ in range(magic[3]))
    dtype = np.dtype(_IDX_TYPES[magic[2]])
    expected = math.prod(shape) * dtype.itemsize
    if expected > MAX_IDX_BYTES:
        raise ValueError(f"its shape {shape} is over the limit of {MAX_IDX_BYTES:,} bytes")
    content = file.read(expected + 1)
    if len(content) != expected:
        raise ValueError(f"its length does not fit its shape {shape}; fetch it again")
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _cifar_batch(tree: Tree, name: str) -> tuple[Array, Array]:
    batch = None if suffix(name) == ".bin" else read_pickle(tree, name)
    with naming(f"{tree.location / name} is not a whole CIFAR batch"):
        if batch is None:
            label_bytes = 1 if "batch" in base(name) else 2  # CIFAR-100 has a coarse label, then a fine one
            records = np.frombuffer(tree.read(name), np.uint8).reshape(-1, label_bytes + 3072)
            planes, labels = records[:, label_bytes:], records[:, label_bytes - 1]
        else:
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            planes, labels = batch["data"], batch["fine_labels" if "fine_labels" in batch else "labels"]
        return np.asarray(planes).reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), np.asarray(labels)
