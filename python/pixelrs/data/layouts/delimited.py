"""Tables with a header, whose cells are divided by commas, semicolons, tabs or bars."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ..annotations import MISSING_CELLS
from ..catalogue import Catalogue, Row
from ..pixels import SUFFIX_PATTERN
from .tables import Columns, Record, rows_of

_DELIMITERS = ",;\t|"
_OFTEN_UNQUOTED = "\t|"
_HEADER_WITHIN = 50  # lines
_LONGEST_HEADER = 2**16  # characters
_HEADER_HINT = re.compile(r"file|path|im(a?g|age)|id|name|key", re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: Columns


def is_recognised(name: str, text: str) -> bool:
    header = _find_header(name, text)
    return header is not None and header.columns.has_annotations()


def rows(catalogue: Catalogue, name: str, text: str) -> Iterator[Row]:
    header = _find_header(name, text)
    if header is None:
        raise ValueError("found no header with a file_name column and a text or label column, such as 'file_name,text'")
    try:
        lines = list(_split(text, header, is_quoted=True))
    except ValueError:
        if header.delimiter not in _OFTEN_UNQUOTED:
            raise
        lines = list(_split(text, header, is_quoted=False))
    names = header.columns.header
    width = max(index for index, cell in enumerate(names) if cell.strip()) + 1
    annotated = [*header.columns.captions, *header.columns.other_captions]
    records: list[Record] = []
    for line, cells in lines:
        if any(cell.strip() for cell in cells[width:]):
            advice = f"more cells than the header has; put text that holds {header.delimiter!r} in quotes"
            catalogue.problems.add("Unreadable rows", f"{name}, line {line}: {advice}")
        elif any(cell.strip() for cell in cells) and cells != names:
            if len(cells) <= min(annotated, default=0):
                catalogue.problems.leave_out("Rows that end before their caption", f"{name}, line {line}")
            records.append((line, [*map(_value, cells), *[""] * (len(names) - len(cells))]))
    return rows_of(catalogue, name, header.columns, records)


def _find_header(name: str, text: str) -> _Header | None:
    """Lines above it are a title, which may itself be a word such as "Images"."""
    found = []
    for number, line in enumerate(islice(io.StringIO(text[:_LONGEST_HEADER], newline=""), _HEADER_WITHIN), 1):
        for delimiter in _DELIMITERS if _HEADER_HINT.search(line) else "":
            columns = Columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []), name)
            if columns.file and columns.has_annotations():
                return _Header(number, delimiter, columns)
            if columns.file:
                found.append(_Header(number, delimiter, columns))
    return max(found, key=lambda header: len(header.columns.others()), default=None)


def _split(text: str, header: _Header, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line on which it begins."""
    lines = islice(io.StringIO(text, newline=""), header.line, None)
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    # Two stray quotes make one cell of all the rows between them.
    delimiter = re.escape(header.delimiter)
    swallowed_row = re.compile(rf"{SUFFIX_PATTERN}\s*{delimiter}|{delimiter}[^\n]*{SUFFIX_PATTERN}\s*\n", re.IGNORECASE)
    line = header.line + 1
    try:
        for cells in reader:
            following = header.line + reader.line_num + 1
            if following > line + 1 and any(swallowed_row.search(cell) for cell in cells):
                raise csv.Error("a quote is closed only in a later row")
            yield line, cells
            line = following
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; close each quote, and double those inside a cell") from None


def _value(cell: str) -> object:
    """A list of strings may be written as JSON, or as pandas writes it."""
    text = cell.strip()
    if text in MISSING_CELLS:
        return ""
    if text.startswith("[") and re.match(r"""\[\s*(["']|\]$)""", text):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(parsed := parse(text), list):
                    return parsed
    return cell
