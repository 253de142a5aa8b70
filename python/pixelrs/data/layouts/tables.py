"""Tables in any syntax: which columns hold the file, the captions, the label and the split."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from ..annotations import is_prose, tidy
from ..catalogue import Catalogue, Row
from ..filenames import base, suffix, without_suffix, words
from ..splits import split_named, split_of_file

Record: TypeAlias = tuple[int | None, Sequence[Any]]  # its line, and a cell for each column

# Matched against a header's letters and digits, in lower case. Earlier patterns win.
_FILE = ("filename", "(image|img)(file)?(name|path)", "(file)?path|file", "(image|img)(file)?", "(image|img|photo)id")
_LABEL = ("labels?", "class(name)?", "category", "cls|class(id|index|idx|label)|label(id|name)|categoryname")
_CAPTION = r"(text|caption|prompt|description|sentence)s?\d*"
# These count only where there is nothing plainer.
_OTHER_FILE = ("id|name|key",)
_OTHER_CAPTION = (
    r"comments?\d*|raw|alt(text)?|paragraph|txt|p|.+caption|(caption|text|description)(str|text|en|english)"
)
_SPLIT = ("split", "partition", "istrain(ing)?(image|img)?", "(sub|data)?set|usage|phase|splitname")
_CODES = {"partition": {"0": "train", "1": "val", "2": "test"}, "istrain": {"1": "train", "0": "test"}}


def is_named_table(name: str) -> bool:
    """Whether a file is a table by its name alone, so that failing to read it is an error."""
    if suffix(name) == ".json":
        return "caption" in base(name) or base(name) == "annotations.json"
    if suffix(name) == ".txt":
        return base(name) in ("captions.txt", "metadata.txt")
    named = {"metadata", "captions", "labels"}.intersection(words(name)) or split_named(without_suffix(base(name)))
    return suffix(name) in (".csv", ".tsv", ".jsonl") and bool(named)


def subject(name: str) -> str | None:
    """The column that a file's name promises."""
    patterns = {"caption": "caption|description", "label": "label", "partition": "partition", "split": "split"}
    return next((column for column, pattern in patterns.items() if re.search(pattern, base(name))), None)


class Columns:
    """Lists of positions in the header."""

    def __init__(self, header: Iterable[str], name: str) -> None:
        self.header = list(header)
        self._keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in self.header]
        self.file = self._matching(*_FILE) or (self._matching(*_OTHER_FILE) if is_named_table(name) else [])
        self.label = self._matching(*_LABEL)
        self.split = self._matching(*_SPLIT)
        self.captions = self._matching(_CAPTION)
        self.other_captions = [] if self.captions else self._matching(_OTHER_CAPTION)
        if len(self.others()) == 1 and not self.has_annotations():  # as in a labels.csv with id and breed
            self.label = self.others() if subject(name) == "label" else []
            self.captions = self.others() if subject(name) == "caption" else []

    def has_annotations(self) -> bool:
        return bool(self.label or self.split or self.captions or self.other_captions)

    def others(self) -> list[int]:
        known = {*self.file, *self.label, *self.split, *self.captions}
        return [index for index, key in enumerate(self._keys) if key and index not in known]

    def settle(self, records: Sequence[Record]) -> None:
        """Decides by their content on the columns whose names leave a doubt."""
        for index in self.other_captions:
            values = [cells[index] for _, cells in records if not _is_missing(cells[index])]
            is_text = all(isinstance(value, str | list) for value in values)
            if not self.captions and is_text and 2 * len(values) >= len(records):
                self.captions = [index]
        self.split = [
            index
            for index in self.split
            if self._keys[index] == "split" or all(self._is_split(index, cells[index]) for _, cells in records)
        ][:1]

    def row(self, origin: str, line: int | None, cells: Sequence[Any]) -> Row:
        image = _first(cells, self.file)
        if isinstance(image, bool) or not isinstance(image, str | int) or not str(image).strip():
            raise ValueError("it has no file name")
        return self.row_about(str(image).strip(), origin, line, cells)

    def row_about(self, image: str, origin: str, line: int | None, cells: Sequence[Any]) -> Row:
        captions = [text for index in self.captions for text in _texts(cells[index])]
        split = None
        if self.split and not _is_missing(written := cells[self.split[0]]):
            split = self._split(self.split[0], written)
            if split is None:
                raise ValueError(f"the split {written!r} is not train, test or val: change it, or rename that column")
        return Row(origin, line, image, captions, _label(_first(cells, self.label)), split)

    def _matching(self, *patterns: str) -> list[int]:
        return [index for pattern in patterns for index, key in enumerate(self._keys) if re.fullmatch(pattern, key)]

    def _is_split(self, index: int, value: object) -> bool:
        return _is_missing(value) or self._split(index, value) is not None

    def _split(self, index: int, value: object) -> str | None:
        word = str(value).strip().lower()
        codes = next((codes for key, codes in _CODES.items() if self._keys[index].startswith(key)), {})
        code = {"true": "1", "false": "0"}.get(word, word.removesuffix(".0"))
        return "train" if word == "restval" else split_named(word) or codes.get(code)  # restval: Karpathy's COCO


def rows_of(catalogue: Catalogue, name: str, columns: Columns, records: Sequence[Record]) -> Iterator[Row]:
    columns.settle(records)
    for index in [*columns.captions[:1], *columns.label[:1]] if split_of_file(name) in (None, "train") else ():
        if records and all(_is_missing(cells[index]) for _, cells in records):
            catalogue.problems.leave_out("Empty columns", f"{columns.header[index]} (in {name})")
    others = columns.others()
    if columns.label or columns.captions:
        others = [index for index in others if records and is_prose(str(records[0][1][index]))]
    if others:
        catalogue.other_columns[name] = [columns.header[index] for index in others]
    for number, (line, cells) in enumerate(records, 1):
        try:
            yield columns.row(name, line, cells)
        except ValueError as error:
            place = f"line {line}" if line else f"entry {number}"
            catalogue.problems.add("Unreadable rows", f"{name}, {place}: {error}")


def _is_missing(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _first(cells: Sequence[Any], positions: Sequence[int]) -> Any:
    """JSON records may differ in their keys."""
    return next((cells[index] for index in positions if cells[index] is not None), None)


def _texts(cell: object) -> list[str]:
    if isinstance(cell, list):
        return [text for entry in cell for text in _texts(entry)]
    if isinstance(cell, dict) and (key := next((key for key in ("raw", "caption", "text") if key in cell), None)):
        return _texts(cell[key])
    if _is_missing(cell):
        return []
    if not isinstance(cell, str):
        raise ValueError("captions must be strings")
    return [cell]


def _label(cell: object) -> str | None:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, list | dict):
        raise ValueError("the label must be one name or number")
    return None if _is_missing(cell) else next(iter(tidy([str(cell)])), None)
