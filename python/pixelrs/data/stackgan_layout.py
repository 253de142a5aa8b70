"""The files that StackGAN's authors distribute with CUB, Oxford-102 and COCO."""

import re
from dataclasses import dataclass

import numpy as np

from .annotations import as_embeddings, as_labels
from .form import Form
from .lookup import Lookup
from .pickles import read_pickle
from .pixels import Box
from .record import Array
from .splits import choose, split_of_folder
from .tree import Tree, base, naming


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
        raise ValueError(f"{tree.location} holds several sets ({', '.join(found)}): pass the folder of one")
    keys = read_pickle(tree, found[0])
    if not isinstance(keys, list | np.ndarray) or len(keys) == 0 or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"{tree.location / found[0]} must hold a list of file names")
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


def read_boxes(tree: Tree, pictures: Lookup) -> dict[str, Box]:
    """CUB's `bounding_boxes.txt`, joined by id with the `images.txt` beside it."""
    boxes: dict[str, Box] = {}
    for name in (name for name in tree.names if base(name) == "bounding_boxes.txt"):
        folder = name[: -len("bounding_boxes.txt")]
        with naming(tree.location / name):
            if folder + "images.txt" not in tree.names:
                raise ValueError("it needs images.txt beside it")
            by_id = {row[0]: row[1:] for row in map(str.split, tree.text(name).splitlines()) if row}
            for line in filter(str.strip, tree.text(folder + "images.txt").splitlines()):
                identifier, path = line.strip().split(maxsplit=1)
                if len(by_id.get(identifier, ())) != 4:
                    raise ValueError(f"{path} needs a row 'id left top width height' with id {identifier}")
                left, top, width, height = map(float, by_id[identifier])
                boxes.update(dict.fromkeys(pictures.find(path, folder + "images"), (left, top, width, height)))
    return boxes
