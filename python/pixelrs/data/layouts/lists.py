"""Text with no header, in which each line begins with a picture's name.

`a.jpg#0<TAB>a caption` is a caption in a file of any name. Otherwise the file's name says what follows the picture.
"""

import io
import re
from collections.abc import Iterator

from ..annotations import MISSING_CELLS, is_prose
from ..catalogue import Catalogue, Row
from ..filenames import base, parent, suffix, without_suffix
from ..pixels import SUFFIX_PATTERN
from ..splits import split_within
from .tables import Columns, Record, rows_of, subject

_NUMBERED = re.compile(rf'"?([^\t]+?{SUFFIX_PATTERN}[.\d]*|[^\s#]+)#\d+"?(?:[\t ,;|]+|$)', re.IGNORECASE)
_NAME = re.compile(rf"([^\t]+?{SUFFIX_PATTERN}|[^\t]+(?=\t)|\S+)(?:\s+|$)", re.IGNORECASE)
_SAMPLED = 2**16  # characters


def is_split_list(name: str) -> bool:
    return suffix(name) == ".txt" and (subject(name) in ("split", "partition") or _split_of(name) is not None)


def is_recognised(catalogue: Catalogue, name: str, text: str) -> bool:
    lines = [line for _, line in _lines(text[:_SAMPLED])]
    if _is_numbered(lines):
        return True
    if not (subject(name) or _split_of(name)):
        return False
    written = [_parts(line)[0] for line in lines]
    if any(re.search(rf"{SUFFIX_PATTERN}[,;|]", each, re.IGNORECASE) for each in written):  # a table with no header
        return False
    if _split_of(name) and _by_folder(catalogue, written):
        return True
    # A first word such as "A" may be a picture's name by chance.
    named = [each for each in written if re.search(f"{SUFFIX_PATTERN}$", each, re.I) or catalogue.lookup.find(each)]
    return 2 * len(set(named)) > len(set(written)) or len(set(named)) >= min(len(catalogue.pictures), 10)


def rows(catalogue: Catalogue, name: str, text: str) -> Iterator[Row]:
    lines = list(_lines(text))
    if _is_numbered([line for _, line in lines]):
        catalogue.is_published = True
        return _numbered_rows(catalogue, name, lines)
    parts = [(number, _parts(line)) for number, line in lines]
    if _split_of(name) and (folders := _by_folder(catalogue, [written for _, (written, _) in parts])):
        parts = [(number, (picture, "")) for number, (written, _) in parts for picture in folders.get(written, [])]
    column = subject(name) or _column_of([rest for _, (_, rest) in parts])
    if column == "split" and _split_of(name):  # train_split.txt is a list of the training pictures
        column = _column_of([rest for _, (_, rest) in parts])
    records: list[Record] = [(number, (written, _cell(column, number, rest))) for number, (written, rest) in parts]
    return rows_of(catalogue, name, Columns(["file", column], name), records)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    numbered = enumerate(io.StringIO(text, newline=None), 1)
    return ((number, line.strip()) for number, line in numbered if line.strip() and not line.startswith("# "))


def _split_of(name: str) -> str | None:
    return None if subject(name) == "partition" else split_within(name)


def _is_numbered(lines: list[str]) -> bool:
    return 2 * sum(bool(_NUMBERED.match(line)) for line in lines) > len(lines)


def _numbered_rows(catalogue: Catalogue, name: str, lines: list[tuple[int, str]]) -> Iterator[Row]:
    for number, line in lines:
        if (match := _NUMBERED.match(line)) and line[match.end() :]:
            yield Row(name, number, match[1], [_caption(number, line[match.end() :])])
        else:
            catalogue.problems.leave_out("Lines without a name and a caption", f"{name}, line {number}")


def _parts(line: str) -> tuple[str, str]:
    """The picture's name, and the rest."""
    match = _NAME.match(line)
    assert match is not None  # the line is stripped, and not empty
    return match[1], line[match.end() :]


def _column_of(rests: list[str]) -> str:
    """What follows the names in a list of one split. Several numbers may be a box, so they are no label."""
    if 2 * sum(map(is_prose, rests)) > len(rests):
        return "caption"
    return "label" if all(re.fullmatch(r"\S+|\D.*", rest) for rest in rests) else ""


def _cell(column: str, line: int, rest: str) -> str:
    if column == "caption":
        return _caption(line, rest)
    label = rest.partition("\t")[0]
    return "" if label in MISSING_CELLS else label


def _caption(line: int, rest: str) -> str:
    """A spreadsheet puts some cells in quotes. Other quotes are text."""
    if quoted := re.fullmatch(r'"\s*+((?:[^"]|"")++)"', rest):
        return quoted[1].replace('""', '"')
    if "\t" in rest:
        raise ValueError(f"line {line} has more cells than a name and a caption: add a header that names them")
    return rest


def _by_folder(catalogue: Catalogue, written: list[str]) -> dict[str, list[str]]:
    """The pictures of each class, where a list names the folders of pictures or of their caption files."""
    wanted = set(written)
    if any(catalogue.lookup.find(each) for each in wanted):
        return {}
    pictures: dict[str, list[str]] = {}
    for name in catalogue.tree.names:
        folder = parent(name).rpartition("/")[2]
        if folder in wanted:
            found = [name] if name in catalogue.lookup else catalogue.lookup.find(without_suffix(base(name)))
            pictures.setdefault(folder, []).extend(found)
    return pictures
