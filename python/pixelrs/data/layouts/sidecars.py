"""A file for each picture: captions in `.txt` or `.caption`, a label in `.cls`, and either in `.json`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from ..catalogue import Catalogue, Row
from ..filenames import suffix, without_suffix
from ..problems import naming
from .tables import Columns

TEXT_SUFFIXES = (".txt", ".caption")
SUFFIXES = (*TEXT_SUFFIXES, ".cls", ".json")
_CAPTION_FOLDER = re.compile(
    r"(?:^|/)(?:[^/]+[-_ ])?(?:te?xts?|text_c10|captions?|prompts|descriptions)/(?:(class_\d+)/)?(.+)", re.IGNORECASE
)


def is_sidecar(catalogue: Catalogue, name: str) -> bool:
    return suffix(name) in SUFFIXES and bool(catalogue.lookup.beside(without_suffix(name)))


def is_in_caption_folder(name: str) -> bool:
    return bool(_CAPTION_FOLDER.search(name))


def read(catalogue: Catalogue) -> None:
    """Text comes before JSON. A picture takes one file, as `text/` and `text_c10/` are copies where both exist."""
    for name, picture, label in _pairs(catalogue, TEXT_SUFFIXES):
        if picture not in catalogue.captions and (lines := _lines(catalogue, name)):
            catalogue.captions[picture] = lines
            if label:
                catalogue.labels.setdefault(picture, label)
    for name, picture, _ in _pairs(catalogue, (".cls",)):
        if picture not in catalogue.labels and (lines := _lines(catalogue, name)):
            catalogue.labels[picture] = lines[0].strip()
    rows = [_json_row(catalogue, name, picture) for name, picture, _ in _pairs(catalogue, (".json",))]
    # Photo libraries write a description for every picture, and most are blank.
    has_captions = 2 * sum(bool(row.captions) for row in rows) > len(rows)
    for row in rows:
        if row.captions and has_captions:
            catalogue.captions.setdefault(row.image, list(row.captions))
        if row.label is not None:
            catalogue.other_labels.setdefault(row.image, row.label)
        if row.split is not None:
            catalogue.splits.setdefault(row.image, row.split)


def _pairs(catalogue: Catalogue, suffixes: tuple[str, ...]) -> Iterator[tuple[str, str, str | None]]:
    """Each file, its picture, and the class that Oxford-102 names in the file's folder."""
    lookup = catalogue.lookup
    for name in [name for name in catalogue.unread if suffix(name) in suffixes]:
        stem = without_suffix(name)
        apart = _CAPTION_FOLDER.search(stem)
        pictures = lookup.beside(stem)
        if apart and not pictures:
            pictures = lookup.find(f"images/{apart[2]}") or lookup.find(apart[2], stem[: apart.start()])
            if len(pictures) > 1:
                catalogue.take(name)
                pictures = list(filter(None, [catalogue.only(pictures, Row(name, None, apart[2]))]))
            catalogue.is_published |= bool(pictures)
        for picture in pictures:
            catalogue.take(name)
            yield name, picture, apart[1] if apart else None


def _lines(catalogue: Catalogue, name: str) -> list[str]:
    try:
        with naming(name):
            lines = [line for line in catalogue.tree.text(name).splitlines() if line.strip()]
            if not lines:
                raise ValueError("it is empty")
        return lines
    except ValueError as error:
        catalogue.problems.add("Unreadable captions or labels", str(error))
        return []


def _json_row(catalogue: Catalogue, name: str, picture: str) -> Row:
    """Other programs keep their own JSON beside pictures, so only a file with a known key can be at fault."""
    record = None
    with suppress(ValueError):
        record = json.loads(catalogue.tree.text(name))
    if isinstance(record, dict):
        columns = Columns(record, "")
        cells = list(record.values())
        columns.settle([(None, cells)])
        with suppress(ValueError):
            return columns.row_about(picture, name, None, cells)
    catalogue.unread[name] = None
    return Row(name, None, picture)
