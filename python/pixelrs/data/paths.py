"""Sources on disk: opens one path or several as a tree, and sends it to the reader for what it holds."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from . import layouts, pixels, unread
from .archives import Archives
from .checks import checked
from .filenames import base, clean_name, is_archive, suffix
from .form import Form
from .layouts import delimited, sidecars
from .packed import is_benchmark_file, is_packed, read_packed, read_pixel_tables
from .pictures import picture_names, read_listed_pictures, read_pictures
from .pixel_tables import is_pixel_table
from .problems import naming, warn_about
from .record import Reading
from .splits import split_of_file
from .tree import DiskFile, File, Tree, walk

_MOST_PREVIEWS = 10  # pictures beside the arrays that are the set
_BESIDE_THE_PICTURES = re.compile(r"annotations?|captions?|meta|splits?|.*_text", re.IGNORECASE)


def read_path(path: Path, split: str, form: Form, progress: bool) -> Reading:
    with Archives() as archives:
        if path.is_dir():
            tree = Tree(path, walk(str(path)))
        elif is_archive(path.name) or suffix(path.name) == ".npz":
            tree = Tree(path, archives.members(DiskFile(str(path))))
        elif suffix(path.name) in layouts.SUFFIXES and not _holds_pixels(DiskFile(str(path))):
            return _read_table(path.absolute(), split, form, progress)
        else:
            tree = Tree(path.parent, _with_partners(path, path.name))
        return _read_tree(tree, archives, split, form, progress)


def read_paths(paths: Sequence[Path], split: str, form: Form, progress: bool) -> Reading:
    """As one set: like the folder that they share, were it to hold nothing else. Pictures keep their order."""
    absolute = [Path(os.path.abspath(path)) for path in paths]
    root = Path(os.path.commonpath([path.parent for path in absolute]))
    files: list[tuple[str, File]] = []
    for path in absolute:
        name = str(path.relative_to(root))
        files += walk(str(path), f"{name}/") if path.is_dir() else _with_partners(path, name)
    tree = Tree(root, files)
    names = {file.path: name for name, file in tree.files.items()}
    pictures = [str(path) for path in absolute if suffix(path.name) in pixels.SUFFIXES]
    warn_about([path for path in pictures if path not in names], "left out, as they are hidden files")
    order = [names[path] for path in pictures if path in names]
    with Archives() as archives:
        if order and set(order) == set(picture_names(tree)) and not any(map(is_archive, tree.names)):
            return read_pictures(tree, split, form, progress, order)
        return _read_tree(tree, archives, split, form, progress)


def _holds_pixels(file: File) -> bool:
    """A table about pictures may have many columns of numbers too."""
    if not is_pixel_table(file):
        return False
    start = file.read(2**16).decode("ascii", "ignore").lower()
    return not (re.search(pixels.SUFFIX_PATTERN, start) or delimited.is_recognised("", start))


def _with_partners(path: Path, name: str) -> Iterator[tuple[str, File]]:
    """One file, with its labels or captions if they lie beside it."""
    yield name, DiskFile(str(path))
    if suffix(path.name) in pixels.SUFFIXES:
        partners = [path.stem + ending for ending in sidecars.SUFFIXES]
    else:
        partners = [re.sub(r"images([-.])idx3", r"labels\1idx1", path.name)]
    for partner in partners:
        if (path.parent / partner).is_file():
            yield name.removesuffix(path.name) + partner, DiskFile(str(path.parent / partner))


def _read_table(path: Path, split: str, form: Form, progress: bool) -> Reading:
    root = path.parent
    tree = Tree(root, walk(str(root)))
    if root.name == "annotations" or (_BESIDE_THE_PICTURES.fullmatch(root.name) and not picture_names(tree)):
        tree = Tree(root.parent, walk(str(root.parent)))
    return read_listed_pictures(tree, clean_name(str(path.relative_to(tree.location))), split, form, progress)


def _read_tree(tree: Tree, archives: Archives, split: str, form: Form, progress: bool) -> Reading:
    shards = [name for name in tree.names if is_archive(name)]
    if len(shards) > len(picture_names(tree)) and not any(map(is_packed, tree.names)):
        tree = archives.expanded(tree, shards)
    pictures = picture_names(tree)
    if any(base(name) == "filenames.pickle" for name in tree.names):
        return read_pictures(tree, split, form, progress)
    if not pictures or any(map(is_benchmark_file, tree.names)):
        warn_about(pictures, "not read, as the set has idx or CIFAR files")
        return _read_arrays(tree, archives, split, form)
    if len(pictures) <= _MOST_PREVIEWS:
        with suppress(ValueError):  # there are no arrays of images
            reading = _read_arrays(tree, archives, split, form)
            if len(reading.data.images) > len(pictures):
                warn_about(pictures, "not read, as the set's arrays hold more images")
                return reading
    return read_pictures(tree, split, form, progress)


def _read_arrays(tree: Tree, archives: Archives, split: str, form: Form) -> Reading:
    tree = archives.expanded(tree, [name for name in tree.names if suffix(name) == ".npz"])
    if names := [name for name in tree.names if is_packed(name)]:
        data = read_packed(tree, split)
    elif names := [name for name, file in tree.files.items() if _holds_pixels(file)]:
        data = read_pixel_tables(tree, names, split)
    else:
        raise unread.nothing_to_read(tree)
    lacking = [kind for kind, values in {"captions": data.captions, "labels": data.labels}.items() if values is None]
    if not any(map(split_of_file, names)):
        lacking.append("splits")
    unread.check_beside_arrays(tree, sorted(tree.files.keys() - names), lacking)
    with naming(tree.location):
        reading = checked(data, form)
    return reading._replace(are_pictures=any(suffix(name) != ".npy" for name in names))
