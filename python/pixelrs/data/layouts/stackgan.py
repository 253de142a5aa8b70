"""The files that StackGAN's authors distribute with CUB, Oxford-102 and COCO."""

import re
from dataclasses import dataclass

import numpy as np

from ..annotations import as_embeddings, as_labels
from ..arrays import conform
from ..catalogue import Catalogue, Row
from ..filenames import base
from ..form import Form
from ..pickles import read_pickle
from ..problems import naming, printable, some
from ..record import Array
from ..splits import choose, split_of_folder
from ..tree import Tree


@dataclass(frozen=True)
class Index:
    """One split's pickles, all in the same order."""

    name: str
    keys: list[str]  # the pictures' paths, without extension
    labels: Array | None
    embeddings: Array | None

    @property
    def folder(self) -> str:
        return self.name[: -len("filenames.pickle")]


def read_index(tree: Tree, split: str) -> Index | None:
    found = choose([name for name in tree.names if base(name) == "filenames.pickle"], split, split_of_folder)
    if not found:
        return None
    if len(found) > 1:
        raise ValueError(f"{tree} holds several sets ({some(found)}): pass the folder of one")
    keys = read_pickle(tree, found[0])
    if not isinstance(keys, list | np.ndarray) or len(keys) == 0 or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"{printable(tree.location / found[0])} must hold a list of file names")
    extras: list[Array | None] = []
    for file, check in (("class_info.pickle", as_labels), ("char-cnn-rnn-embeddings.pickle", as_embeddings)):
        wanted = found[0].lower().removesuffix("filenames.pickle") + file
        name = next((name for name in tree.names if name.lower() == wanted), None)
        content = name and read_pickle(tree, name)
        with naming(tree.location / (name or "")):
            extras.append(check(content, len(keys)) if name else None)
    return Index(found[0], [str(key) for key in keys], *extras)


def pickled_images(tree: Tree, index: Index, form: Form) -> str | None:
    """The smallest file like `76images.pickle` that covers the wanted size, or else the largest."""
    pattern = re.compile(re.escape(index.folder) + r"(\d+)images\.pickle")
    by_side = {int(match[1]): name for name in tree.names if (match := pattern.fullmatch(name))}
    enough = [side for side in by_side if form.size and side >= max(form.size)]
    return by_side[min(enough, default=max(by_side))] if by_side else None


def read_pickled_images(tree: Tree, name: str, count: int, form: Form) -> Array:
    content = read_pickle(tree, name)
    with naming(tree.location / name):
        if len(content) != count:
            raise ValueError(f"it holds {len(content)} images for {count} file names")
        return conform(content, form)


def places(catalogue: Catalogue, index: Index) -> list[tuple[str, int]]:
    """The index's pictures that are here, in its order, each with its place in it."""
    found = []
    kept = set(catalogue.pictures)
    for place, key in enumerate(index.keys):
        row = Row(index.name, None, key)
        # CUB's segmentations/ repeats the names under images/.
        candidates = catalogue.lookup.find(f"images/{key}") or catalogue.lookup.find(key)
        if not candidates:
            catalogue.problems.leave_out("Listed images that are missing", str(row))
        if (picture := catalogue.only(candidates, row)) and picture in kept:
            found.append((picture, place))
    return found
