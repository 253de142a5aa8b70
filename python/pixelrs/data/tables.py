"""Files that give captions and labels: CSV, JSON Lines, COCO JSON and plain text."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from .problems import Problems
from .splits import split_named, words
from .tree import Tree, base, naming, suffix, without_suffix

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
_SPACE = re.compile(r"(?:[\s\0]|\ufffd\ufffd)+")  # CUB has pairs of U+FFFD in place of some spaces
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines
# Matched against the header's letters and digits, in lower case. The first file or label pattern to match wins.
_FILE_COLUMNS = ("filename", "(image|img)(file)?(name|path)", "(file)?path|file", "image|img")
_LABEL_COLUMNS = ("labels?", "class(name)?", "category")
_CAPTION_COLUMN = r"(text|caption|prompt|description|sentence)s?\d*"


class Row(NamedTuple):
    origin: str  # the file that says so
    line: int | None
    image: str  # as written there
    captions: list[str]
    label: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        return f"{self.image} (in {self.origin}{f', line {self.line}' if self.line else ''})"


def read_table(tree: Tree, name: str, problems: Problems) -> Iterator[Row]:
    with naming(tree.location / name):
        parse = {".json": _coco, ".jsonl": _json_lines}.get(suffix(name), _delimited)
        empty = True
        for row in parse(name, tree.text(name), problems):
            empty = False
            yield row
        if empty:
            problems.add("Tables without rows", name)


def tidy(captions: Iterable[str]) -> list[str]:
    """Drops blank entries and surplus spaces."""
    tidied = (_SPACE.sub(" ", unicodedata.normalize("NFC", text)).strip() for text in captions)
    return [text for text in tidied if text]


class _Columns:
    def __init__(self, header: Iterable[str]) -> None:
        keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]

        def matching(*patterns: str) -> list[int]:
            return [index for pattern in patterns for index, key in enumerate(keys) if re.fullmatch(pattern, key)]

        self.file = matching(*_FILE_COLUMNS)[:1]
        self.label = matching(*_LABEL_COLUMNS)[:1]
        self.split = matching("split")[:1]
        self.captions = matching(_CAPTION_COLUMN)
        self.usable = bool(self.file and (self.label or self.captions or self.split))

    def row(self, origin: str, line: int, cells: list[Any]) -> Row:
        image, label, part = (cells[column[0]] if column else None for column in (self.file, self.label, self.split))
        entries = [cells[column] for column in self.captions if cells[column] is not None]
        captions = [text for entry in entries for text in (entry if isinstance(entry, list) else [entry])]
        if not isinstance(image, str) or not image.strip():
            raise ValueError("it has no file name")
        if not all(isinstance(text, str) for text in captions) or isinstance(label, list | dict):
            raise ValueError("captions must be strings, and the label one name or number")
        labels = tidy([] if label is None else [str(label)])
        written = "" if part is None else str(part).strip()
        if written and not split_named(written):
            raise ValueError(f"the split {written!r} is not train, test or val: change it, or rename that column")
        return Row(origin, line, image.strip(), tidy(captions), labels[0] if labels else None, split_named(written))


def _delimited(name: str, text: str, problems: Problems) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    start, delimiter, header = _find_header(lines)
    columns = _Columns(header)
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1  # where the next row begins
    try:
        for cells in reader:
            try:
                if any(cell.strip() for cell in cells[width:]):
                    raise ValueError(f"more cells than the header has; put text that holds {delimiter!r} in quotes")
                if any(cell.strip() for cell in cells) and cells != header:
                    yield columns.row(name, line, cells + [""] * (width - len(cells)))
            except ValueError as error:
                problems.add("Unreadable rows", f"{name}, line {line}: {error}")
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; close each quote, and double those inside a cell") from None


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and cells. Lines above it are a title."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if _Columns(cells).usable:
                return number, delimiter, cells
    raise ValueError("found no header with a file_name column and a text or label column, such as 'file_name,text'")


def _json_lines(name: str, text: str, problems: Problems) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict) or not (columns := _Columns(record)).usable:
                raise ValueError('it must be an object with "file_name", and "text" or "label"')
            yield columns.row(name, number, list(record.values()))
        except ValueError as error:
            problems.add("Unreadable rows", f"{name}, line {number}: {error}")


def _coco(name: str, text: str, _: Problems) -> Iterator[Row]:
    document = json.loads(text)
    try:
        files = {image["id"]: image["file_name"] for image in document["images"]}
        for note in document["annotations"]:
            image = files.get(note["image_id"], f"image_id {note['image_id']}")
            yield Row(name, None, str(image), tidy([note["caption"]]))
    except (KeyError, TypeError):
        raise ValueError(
            "not COCO captions, which have images (id, file_name) and annotations (image_id, caption)"
        ) from None


def is_table(name: str) -> bool:
    """Whether a file found in a set is, by its name, a table of captions or labels."""
    if suffix(name) == ".json":
        return "caption" in base(name) or base(name) == "annotations.json"
    if suffix(name) == ".txt":
        return base(name) in ("captions.txt", "metadata.txt")
    named = {"metadata", "captions", "labels"}.intersection(words(name)) or split_named(without_suffix(base(name)))
    return suffix(name) in SUFFIXES and bool(named)
