"""Finding the picture that a table or a caption file refers to."""

import posixpath
from collections.abc import Sequence
from functools import cached_property

from .filenames import clean_name, without_suffix


class Lookup:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = set(names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def find(self, written: str, folder: str = "") -> list[str]:
        """The names that `written` can mean, in a file that lies in `folder`. More than one is ambiguous.

        An exact path wins. Otherwise letter case, the extension and leading folders may be left out.
        """
        written = clean_name(written)
        path = posixpath.normpath(posixpath.join(folder, written))
        if path in self._names:
            return [path]
        return self.beside(path) or self._by_ending.get(written.casefold(), [])

    def beside(self, stem: str) -> list[str]:
        """The names with this whole path, in any letter case, with or without their extension."""
        stem = stem.casefold()
        whole = [name for name in self._by_stem.get(without_suffix(stem), []) if name.casefold() == stem]
        return whole or self._by_stem.get(stem, [])

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in sorted(self._names):
            index.setdefault(without_suffix(name).casefold(), []).append(name)
        return index

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in sorted(self._names):
            for spelling in (name, without_suffix(name)):
                parts = spelling.casefold().split("/")
                for start in range(len(parts)):
                    index.setdefault("/".join(parts[start:]), []).append(name)
        return index
