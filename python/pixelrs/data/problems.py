"""Telling the user about many files at once."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

_LISTED = 100  # of each kind


class Problems:
    """Collects what is wrong with a set, so that one error names it all."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._by_kind: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, item: str) -> None:
        self._by_kind[kind].append(item)

    def raise_any(self) -> None:
        lines = []
        for kind, items in self._by_kind.items():
            lines += [f"{kind} ({len(items)}):", *(f"  {item}" for item in items[:_LISTED])]
            if len(items) > _LISTED:
                lines.append(f"  and {len(items) - _LISTED} more")
        if lines:
            raise ValueError("\n".join([f"cannot use {self._source} until these are mended or removed.", *lines]))


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def warn_about(names: Sequence[str], message: str) -> None:
    if names:
        warnings.warn(f"{message}: {some(names)}", stacklevel=2)
