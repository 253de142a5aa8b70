"""One reader for each way in which sets store captions, labels and splits."""

from collections.abc import Iterator

from ..catalogue import Catalogue, Row
from ..filenames import suffix
from ..problems import naming
from ..splits import split_of_file
from . import cub, delimited, json_files, lists, sidecars
from .tables import is_named_table

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".txt", ".token")


def annotate(catalogue: Catalogue) -> None:
    """Runs every reader, the most explicit first: a set may combine layouts, and none hides another."""
    named = [name for name in catalogue.unread if is_named_table(name) and not sidecars.is_sidecar(catalogue, name)]
    catalogue.add(*(_rows(catalogue, name) for name in named))
    json_files.read_stylegan(catalogue)
    sidecars.read(catalogue)
    cub.read(catalogue)
    # Shorter names first: Flickr8k.token.txt comes before its copy Flickr8k.lemma.token.txt.
    for name in sorted(catalogue.unread_files(), key=len):
        if _is_recognised(catalogue, name):
            catalogue.add(_rows(catalogue, name), is_named=False)


def annotate_from(catalogue: Catalogue, table: str) -> None:
    """Keeps just the pictures that `table` lists. Other files may still divide them into splits."""
    catalogue.add(_rows(catalogue, table))
    listed = set(catalogue.listed)
    cub.read(catalogue)
    if not split_of_file(table):
        for name in filter(lists.is_split_list, catalogue.unread_files()):
            if _is_recognised(catalogue, name):
                catalogue.add(_rows(catalogue, name), is_named=False)
    catalogue.pictures = [name for name in catalogue.pictures if name in listed]
    catalogue.without_image = [row for row in catalogue.without_image if row.origin == table]


def _is_recognised(catalogue: Catalogue, name: str) -> bool:
    """Whether a file of any name holds captions, labels or a split in a form that is read."""
    if suffix(name) not in SUFFIXES:
        return False
    with naming(catalogue.tree.location / name):
        excerpt = catalogue.tree.excerpt(name)
        if suffix(name) in (".json", ".jsonl"):
            return json_files.is_recognised(catalogue, name, excerpt)
        return delimited.is_recognised(name, excerpt) or lists.is_recognised(catalogue, name, excerpt)


def _rows(catalogue: Catalogue, name: str) -> Iterator[Row]:
    catalogue.take(name)
    with naming(catalogue.tree.location / name):
        text = catalogue.tree.text(name)
        if suffix(name) in (".json", ".jsonl"):
            rows = json_files.rows(catalogue, name, text)
        elif not delimited.is_recognised(name, text) and lists.is_recognised(catalogue, name, text):
            rows = lists.rows(catalogue, name, text)
        else:
            rows = delimited.rows(catalogue, name, text)
        is_empty = True
        for row in rows:
            is_empty = False
            yield row
    if is_empty and is_named_table(name):
        catalogue.problems.add("Tables without rows", name)
