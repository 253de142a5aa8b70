"""Telling the user about files: many at once, and never with the control codes that a name may hold."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_LISTED = 100  # of each kind


class Problems:
    """Collects what is wrong with a set, so that one error or one warning names it all."""

    def __init__(self, source: object) -> None:
        self._source = printable(source)
        self._by_kind: defaultdict[str, list[str]] = defaultdict(list)
        self.is_fatal = False

    def add(self, kind: str, item: str) -> None:
        self._by_kind[kind].append(item)
        self.is_fatal = True

    def leave_out(self, kind: str, item: str) -> None:
        """The set can be read without `item`."""
        self._by_kind[kind].append(item)

    def raise_any(self) -> None:
        if not self.is_fatal:
            return
        lines = [f"cannot use {self._source} until these are mended or removed."]
        for kind, items in self._by_kind.items():
            lines += [f"{kind} ({len(items)}):", *(f"  {printable(item)}" for item in items[:_LISTED])]
            if len(items) > _LISTED:
                lines.append(f"  and {len(items) - _LISTED} more")
        raise ValueError("\n".join(lines))

    def warn_of_left_out(self) -> None:
        if self._by_kind:
            kinds = "; ".join(f"{kind}: {some(items)}" for kind, items in self._by_kind.items())
            warnings.warn(f"left out of {self._source}. {kinds}", stacklevel=2)


def printable(value: object) -> str:
    """As text, with control codes and undecodable bytes written as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def some(names: Sequence[str]) -> str:
    return ", ".join(map(printable, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def warn_about(names: Sequence[str], message: str) -> None:
    if names:
        warnings.warn(f"{message}: {some(names)}", stacklevel=2)


@contextmanager
def naming(file: object) -> Iterator[None]:
    """Turns whatever a parser raises for a damaged file into a `ValueError` that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{printable(file)} holds text that is not UTF-8 ({error.reason}): save it as UTF-8") from None
    except Exception as error:
        raise ValueError(printable(f"{file}: {str(error) or type(error).__name__}")) from None
