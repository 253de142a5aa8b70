"""Sets of picture files: which belong to the split, and their captions and labels."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from . import pixels, tables
from .annotations import labels_from_text
from .arrays import conform
from .decode import decode_all
from .form import Form
from .lookup import Lookup
from .pickles import read_pickle
from .problems import Problems, some, warn_about
from .record import Array, Data
from .splits import choose, split_named, split_of_file, split_of_folder, words
from .stackgan_layout import Index, pickled_images, read_boxes, read_index
from .tables import Row
from .tree import Tree, base, naming, suffix, without_suffix

_CAPTION_FOLDER = re.compile(r"(?:^|/)(?:text|text_c10|captions)/(?:(class_\d+)/)?(.+)", re.IGNORECASE)
_NOTES = re.compile(r"(readme|licen[cs]e|copyright|notes?|classes|credits|attribution)\b")


def picture_names(tree: Tree) -> list[str]:
    return [name for name in tree.names if suffix(name) in pixels.SUFFIXES]


def read_pictures(tree: Tree, split: str, form: Form, progress: bool, table: str | None = None) -> Data:
    """With `table`, reads just the pictures that it lists."""
    problems = Problems(str(tree.location))
    index = None if table else read_index(tree, split)
    everything = picture_names(tree)
    pickled = pickled_images(tree, index, form) if index and not everything else None
    if index and pickled:
        everything = [f"{key}.jpg" for key in index.keys]
    lookup = Lookup(everything)

    if index:
        names = everything if pickled else _indexed(index, lookup, problems)
        found, listed_only = list[str](), False
    else:
        names = choose(everything, split, split_of_folder)
        found, listed_only = ([table], True) if table else _tables(tree, names, split)
    rows: Iterable[Row] = chain.from_iterable(tables.read_table(tree, name, problems) for name in found)
    captions, labels, splits = _gather(rows, lookup, problems)
    if not captions and not table:
        loose = _caption_files(tree, names, lookup, problems, indexed=index is not None)
        captions, file_labels, _ = _gather(loose, lookup, problems)
        labels = labels or file_labels
    if listed_only:
        names = [
            name for name in (everything if table else names) if name in captions or name in labels or name in splits
        ]
        names = choose(names, split, split_of_folder)
    unmarked = None if "train" in splits.values() else "train"  # some tables mark only what is held out
    names = choose(names, split, lambda name: splits.get(name, unmarked))
    if not names:
        problems.raise_any()
        raise ValueError(f"{some(found)} in {tree.location} lists no pictures")
    has_captions = _all_or_none(names, captions, "Images without a caption", problems)
    has_labels = _all_or_none(names, labels, "Images without a label", problems)

    if pickled:
        problems.raise_any()
        images = _unpickled(tree, pickled, len(names), form)
    else:
        part = (table, split) if len(names) < len(everything) else None
        images = decode_all(tree, names, read_boxes(tree, lookup), form, part, problems, progress)
    if index and index.labels is not None:
        label_array: Array | None = index.labels
    elif has_labels:
        label_array = labels_from_text([labels[name] for name in names])
    else:
        label_array = _class_folders(names, names if index or listed_only else everything)
    return Data(
        images, label_array, [captions[n] for n in names] if has_captions else None, index.embeddings if index else None
    )


def _indexed(index: Index, lookup: Lookup, problems: Problems) -> list[str]:
    # CUB's segmentations/ repeats the names under images/.
    found = (
        _only(lookup.find(f"images/{key}") or lookup.find(key), Row(index.name, None, key, []), problems)
        for key in index.keys
    )
    return [name for name in found if name]


def _unpickled(tree: Tree, name: str, count: int, form: Form) -> Array:
    content = read_pickle(tree, name)
    with naming(tree.location / name):
        if len(content) != count:
            raise ValueError(f"it holds {len(content)} images for {count} file names")
        return conform(content, form)


def _tables(tree: Tree, names: Sequence[str], split: str) -> tuple[list[str], bool]:
    """The tables about `names`, and whether it is the tables that divide the pictures into splits."""
    found = [name for name in tree.names if tables.is_table(name)]
    if not found:
        others = [name for name in tree.names if suffix(name) in (*tables.SUFFIXES, ".xlsx", ".parquet")]
        warn_about(others, "not read (captions and labels belong in metadata.csv or metadata.jsonl)")
    own = set(map(split_of_folder, names))
    if len(own) == 1 and None not in own:
        return [name for name in found if split_of_file(name) in (None, *own)], False
    chosen = choose(found, split, split_of_file)
    return chosen, len(chosen) < len(found)


def _caption_files(
    tree: Tree, names: Sequence[str], lookup: Lookup, problems: Problems, indexed: bool
) -> Iterator[Row]:
    """A caption on each line of a `.txt` beside its picture, or under a folder like `text/`."""
    waiting = set(names)  # a picture takes one file: text/ and text_c10/ are copies where both exist
    folders = {name.rpartition("/")[0] for name in names}
    orphans = []
    for name in (name for name in tree.names if suffix(name) == ".txt" and not tables.is_table(name)):
        stem = without_suffix(name)
        apart = _CAPTION_FOLDER.search(stem)
        images = lookup.beside(stem)
        if apart and not images:
            images = lookup.find(f"images/{apart[2]}") or lookup.find(apart[2], stem[: apart.start()])
            if len(images) > 1 and not _only(images, Row(name, None, apart[2], []), problems):
                continue
        if not images and (apart or name.rpartition("/")[0] in folders) and not _NOTES.match(base(name)):
            orphans.append(name)
        for image in waiting.intersection(images):
            waiting.remove(image)
            try:
                with naming(name):
                    captions = tables.tidy(tree.text(name).splitlines())
                    if not captions:
                        raise ValueError("it is empty")
                yield Row("", None, image, captions, apart[1] if apart else None)
            except ValueError as error:
                problems.add("Unreadable captions", str(error))
    if len(waiting) == len(names):
        warn_about(orphans, "not read as captions, as no image has the same name")
    elif not indexed:  # an index may list a part of the set
        for name in orphans:
            problems.add("Captions without an image", name)


def _gather(
    rows: Iterable[Row], lookup: Lookup, problems: Problems
) -> tuple[dict[str, list[str]], dict[str, str], dict[str, str]]:
    """Captions, labels and splits, by picture."""
    splits: dict[str, str] = {}
    captions: dict[str, list[str]] = {}
    labels: dict[str, str] = {}
    missing = set()
    for row in rows:
        if (row.origin, row.image) in missing:
            continue
        name = _only(lookup.find(row.image, row.origin.rpartition("/")[0]), row, problems)
        if name is None:
            missing.add((row.origin, row.image))
            continue
        if row.captions:
            captions.setdefault(name, []).extend(row.captions)
        for kind, known, value in (("labels", labels, row.label), ("splits", splits, row.split)):
            if value is not None and known.setdefault(name, value) != value:
                problems.add(f"Images with two {kind}", f"{row}: {known[name]!r} and {value!r}")
    return captions, labels, splits


def _only(candidates: list[str], row: Row, problems: Problems) -> str | None:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        problems.add("Names that fit several images", f"{row}: {some(candidates)}")
    else:
        problems.add("Captions or labels without an image", str(row))
    return None


def _all_or_none(names: Sequence[str], values: Iterable[str], kind: str, problems: Problems) -> bool:
    """Whether any of `names` has a value. If so, those without one are a problem."""
    present = set(values)
    lacking = [name for name in names if name not in present]
    if len(lacking) == len(names):
        return False
    for name in lacking:
        problems.add(kind, name)
    return True


def _class_folders(names: Sequence[str], everything: Sequence[str]) -> Array | None:
    """Labels from the first level of folders at which paths differ. All splits count, as one may hold one class."""
    in_split = {split_of_folder(name) for name in names}
    divided = len(in_split) == 1 and None not in in_split
    peers = (name for name in everything if not divided or split_of_folder(name))

    def folders(name: str) -> tuple[str, ...]:
        parts = name.split("/")[:-1]
        if divided:
            parts.remove(next(filter(split_named, parts)))
        return tuple(parts)

    paths = set(map(folders, peers))
    depth = next((d for d in range(max(map(len, paths))) if len({path[d : d + 1] for path in paths}) > 1), None)
    if depth is None:
        return None
    _refuse_splits_as_classes({path[depth] for path in paths if len(path) > depth})
    loose = [name for name in names if len(folders(name)) <= depth]
    if len(loose) < len(names):
        warn_about(loose, "folder names are not used as labels, as these images are in no class folder")
    return None if loose else labels_from_text([folders(name)[depth] for name in names])


def _refuse_splits_as_classes(classes: Iterable[str]) -> None:
    """`seg_train` beside `seg_test` could be either."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name in sorted(classes):
        alike.setdefault(tuple("" if split_named(word) else word for word in words(name)), []).append(name)
    for key, names in alike.items():
        if "" in key and len({split_of_file(name) for name in names}) > 1:
            raise ValueError(
                f"the folders {some(names)} look like splits, not classes: pass one, or name them train and test"
            )
