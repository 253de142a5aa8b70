"""What the files of a set say about its pictures. Each layout's reader adds to one catalogue."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .filenames import base, parent
from .lookup import Lookup
from .pixels import Box
from .problems import Problems, some
from .splits import split_of_file, splits_by_folder
from .tree import Tree

NO_IMAGE = "Captions or labels without an image"
_NOTES = re.compile(r"(readme|licen[cs]e|copyright|notes?|classes|credits|attributions?|sample_?submission)\b")


class Row(NamedTuple):
    """One statement about one picture."""

    origin: str  # the file that makes it
    line: int | None
    image: str  # as written there
    captions: Sequence[str] = ()
    label: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        return f"{self.image} (in {self.origin}{f', line {self.line}' if self.line else ''})"


class Catalogue:
    """Every mapping is by picture. Where two sources speak of one picture, the first to be added counts."""

    def __init__(self, tree: Tree, pictures: Sequence[str]) -> None:
        self.tree = tree
        self.pictures = list(pictures)
        self.lookup = Lookup(pictures)
        self.problems = Problems(tree.location)
        self.folder_splits = splits_by_folder(pictures)
        self.captions: dict[str, list[str]] = {}
        self.labels: dict[str, str] = {}
        self.other_labels: dict[str, str] = {}  # from files that are not named for their labels
        self.splits: dict[str, str] = {}  # as rows state them
        self.file_splits: dict[str, set[str]] = {}  # from the names of the files that list a picture
        self.boxes: dict[str, Box] = {}
        self.listed: set[str] = set()
        self.without_image: list[Row] = []
        self.unmatched: list[Row] = []  # the first row of each file that speaks of no picture here
        self.other_columns: dict[str, list[str]] = {}  # by table: those that may hold captions or labels
        self.has_class_folders = True
        self.reports_orphans = True  # of captions without a picture
        self.is_published = False  # its captions are a download of their own, and may cover a part of the pictures
        self.unread = dict.fromkeys(name for name in tree.names if name not in self.lookup)

    def unread_files(self) -> list[str]:
        """Those that no reader has taken, apart from notes for people."""
        return [name for name in self.unread if not _NOTES.match(base(name))]

    def take(self, *names: str) -> None:
        for name in names:
            self.unread.pop(name, None)

    def add(self, *files: Iterable[Row], is_named: bool = True) -> None:
        """Adds one source, which may span files. `is_named` if their names say that they hold annotations."""
        captions: dict[str, list[str]] = {}
        labels: dict[str, str] = {}
        splits: dict[str, str] = {}
        for rows in files:
            for picture, row in self._matched(rows):
                if row.captions:
                    captions.setdefault(picture, []).extend(row.captions)
                for kind, known, value in (("labels", labels, row.label), ("splits", splits, row.split)):
                    if value is not None and known.setdefault(picture, value) != value:
                        self.problems.add(f"Images with two {kind}", f"{row}: {known[picture]!r} and {value!r}")
        for picture, texts in captions.items():
            self.captions.setdefault(picture, texts)
        for picture, label in labels.items():
            (self.labels if is_named else self.other_labels).setdefault(picture, label)
        for picture, split in splits.items():
            self.splits.setdefault(picture, split)

    def only(self, candidates: Sequence[str], row: Row) -> str | None:
        """The one picture that a row can mean. Of several, it means the one in its file's split."""
        if len(candidates) > 1 and (split := split_of_file(row.origin)):
            candidates = [name for name in candidates if self.folder_splits.get(name) == split] or candidates
        if len(candidates) > 1:
            self.problems.add("Names that fit several images", f"{row}: {some(candidates)}")
        return candidates[0] if len(candidates) == 1 else None

    def _matched(self, rows: Iterable[Row]) -> list[tuple[str, Row]]:
        """One file's rows with their pictures."""
        matched = []
        missing = []
        pictures: dict[str, str | None] = {}
        for row in rows:
            if row.image not in pictures:
                candidates = self.lookup.find(row.image, parent(row.origin))
                pictures[row.image] = self.only(candidates, row)
                if not candidates:
                    missing.append(row)
            if picture := pictures[row.image]:
                matched.append((picture, row))
        if not matched:
            self.unmatched += missing[:1]
            return []
        self.without_image += missing
        found = set(filter(None, pictures.values()))
        self.listed |= found
        if split := split_of_file(matched[0][1].origin):
            for picture in found:
                self.file_splits.setdefault(picture, set()).add(split)
        return matched
