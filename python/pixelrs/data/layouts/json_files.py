"""JSON: a record on each line, a list of records, an object keyed by picture, COCO's captions and StyleGAN's labels."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ..annotations import is_prose
from ..catalogue import Catalogue, Row
from ..filenames import base, parent, suffix
from ..pixels import SUFFIXES
from ..problems import naming
from ..splits import split_named
from .tables import Columns, is_named_table, rows_of, subject

_KEY = re.compile(r'"([^"\\\n]{1,300})"\s*:')
_SMALL = 2**25  # bytes; larger files are parsed only if their keys show captions, labels or splits


def is_recognised(catalogue: Catalogue, name: str, excerpt: str) -> bool:
    keys = list(dict.fromkeys(_KEY.findall(excerpt)))
    has_annotations = Columns(keys, name).has_annotations()
    if suffix(name) == ".jsonl":
        return has_annotations and bool(Columns(keys, name).file)
    if catalogue.tree.size(name) > _SMALL and not (has_annotations or _are_pictures(catalogue, name, keys)):
        return False
    try:
        records = _records(catalogue, name, json.loads(catalogue.tree.text(name)))
    except ValueError:  # if it matters, it is refused along with the other unread files
        return False
    columns = Columns(_keys(records), name)
    return bool(columns.file) and columns.has_annotations()


def rows(catalogue: Catalogue, name: str, text: str) -> Iterator[Row]:
    numbered: list[tuple[int | None, dict[str, Any]]]
    if suffix(name) == ".jsonl":
        numbered = list(_lines(catalogue, name, text))
    else:
        document = json.loads(text)
        numbered = [(None, record) for record in _records(catalogue, name, document)]
        catalogue.is_published |= isinstance(document, dict) and "images" in document
    keys = _keys([record for _, record in numbered])
    records = [(line, [record.get(key) for key in keys]) for line, record in numbered]
    return rows_of(catalogue, name, Columns(keys, name), records)


def read_stylegan(catalogue: Catalogue) -> None:
    """`dataset.json` has `[path, label]` pairs, or none. Either way the folders beside it are shards."""
    for name in [name for name in catalogue.unread if base(name) == "dataset.json"]:
        with naming(catalogue.tree.location / name):
            document = json.loads(catalogue.tree.text(name))
            if not isinstance(document, dict) or "labels" not in document:
                continue
            pairs = document["labels"] or []
            if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                catalogue.take(name)
                catalogue.has_class_folders = False
                records = [(None, pair) for pair in pairs]
                catalogue.add(rows_of(catalogue, name, Columns(["file", "label"], name), records))


def _keys(records: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record))


def _lines(catalogue: Catalogue, name: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                record = json.loads(line)
                if not isinstance(record, dict):
                    raise ValueError('it must be an object with "file_name", and "text" or "label"')
                yield number, record
        except ValueError as error:
            catalogue.problems.add("Unreadable rows", f"{name}, line {number}: {error}")


def _records(catalogue: Catalogue, name: str, document: Any) -> list[dict[str, Any]]:
    if _is_record_list(document):
        return list(document)
    if isinstance(document, dict) and document:
        if _is_record_list(document.get("images")) and _is_record_list(document.get("annotations")):
            return _coco(document)
        if all(split_named(key) and isinstance(value, list) for key, value in document.items()):
            entries = ((key, entry) for key, value in document.items() for entry in value)
            return [(entry if isinstance(entry, dict) else {"file": entry}) | {"split": key} for key, entry in entries]
        if _are_pictures(catalogue, name, list(islice(document, 1000))):
            return _by_picture(name, document)
        for value in document.values():
            if _is_record_list(value) and Columns(value[0], name).file:
                return list(value)
    raise ValueError('it must hold COCO captions, a list of {"file_name": ..., "text": ...}, or text by file name')


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)


def _are_pictures(catalogue: Catalogue, name: str, keys: Sequence[str]) -> bool:
    return any(suffix(key) in SUFFIXES or catalogue.lookup.find(key, parent(name)) for key in keys)


def _by_picture(name: str, document: dict[str, Any]) -> list[dict[str, Any]]:
    """The file's name says what plain values are. Failing that, sentences are captions."""
    column = subject(name)
    if column is None:
        is_text = is_named_table(name) or 2 * sum(is_prose(str(value)) for value in document.values()) > len(document)
        column = "caption" if is_text else "value"
    return [
        (value if isinstance(value, dict) else {column: value}) | {"file_name": key} for key, value in document.items()
    ]


def _coco(document: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        files = {str(image["id"]): image["file_name"] for image in document["images"]}
        captions: dict[str, list[object]] = {}
        for note in document["annotations"]:
            captions.setdefault(str(note["image_id"]), []).append(note["caption"])
    except KeyError:
        raise ValueError(
            "not COCO captions, which have images (id, file_name) and annotations (image_id, caption)"
        ) from None
    return [{"file_name": files.get(key, f"image_id {key}"), "caption": texts} for key, texts in captions.items()]
