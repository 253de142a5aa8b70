"""Checking the labels, captions and embeddings that go with images."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any
from unicodedata import normalize

import numpy as np

from .arrays import to_numpy
from .problems import printable, warn_about
from .record import Array

MISSING_CELLS = frozenset({"", "nan", "NaN", "null", "NULL", "#N/A", "<NA>"})  # as programs write an empty one
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(?:[.,]0{1,2})?")  # spreadsheets save 3 as 3.0 or 3,00
_SCIENTIFIC = re.compile(r"-?[0-9]([.,][0-9]+)?[eE]\+0[0-9]")  # or as 3.00E+00
_SPACE = re.compile(r"(?:[\s\0]|\ufffd\ufffd)+")  # CUB has pairs of U+FFFD in place of some spaces
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # how Python keeps the bytes of a name that is not UTF-8
# Three words, or a run of letters in a script that has no spaces.
_PROSE = re.compile(r"\b[^\W\d_]+(?:,? [^\W\d_]+\b){2}|[\u0e00-\u0eff\u3040-\u9fff]{5}")


def tidy(captions: Iterable[str]) -> list[str]:
    """Drops blank entries and surplus spaces."""
    tidied = (_SPACE.sub(" ", normalize("NFC", text)).strip() for text in captions)
    return [text for text in tidied if text]


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(text))


def as_captions(captions: object, count: int) -> list[list[str]]:
    """One string or one list of strings for each of `count` images, as a list for each."""
    checked = []
    for index, entry in enumerate(_one_each(captions, count, "captions")):
        texts = list(entry) if isinstance(entry, list | tuple | np.ndarray) else [entry]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"captions[{index}] must be a string or a list of strings, not {entry!r:.80}")
        if not texts or not all(text.strip() for text in texts):
            raise ValueError(f"captions[{index}] is or holds an empty caption: every image needs some text")
        _check_unicode(texts, "caption")
        checked.append([str(text) for text in texts])
    return checked


def as_labels(labels: object, count: int) -> Array:
    """One integer or one name for each of `count` images, as an int64 or str array `[N]`."""
    if hasattr(labels, "__array__"):
        array = to_numpy(labels)
        labels = (array[:, 0] if array.shape[1:] == (1,) else array).tolist()
    values = [to_numpy(v).tolist() if hasattr(v, "__array__") else v for v in _one_each(labels, count, "labels")]
    kind = str if values and isinstance(values[0], str) else Integral
    for index, value in enumerate(values):
        if not isinstance(value, kind):
            raise ValueError(
                f"labels must be all integers or all names, but labels[{index}] is {value!r:.80}: "
                "convert floats with astype(int), and one-hot rows with argmax(1)"
            )
    if kind is str:
        _check_unicode(set(values), "label")
    try:
        return np.array(values, dtype=str if kind is str else np.int64)
    except OverflowError:
        raise ValueError("labels must fit in 64 bits: renumber them, or pass them as names") from None


def labels_from_text(names: Sequence[str]) -> Array:
    """Labels from a table or from folder names: integers if every one is written as an integer."""
    distinct = sorted(set(names))
    _check_unicode(distinct, "label")
    numbers = {name: int(match[1]) for name in distinct if (match := _WHOLE_NUMBER.fullmatch(normalize("NFKC", name)))}
    powers = {name: float(name.replace(",", ".")) for name in distinct if _SCIENTIFIC.fullmatch(name)}
    numbers |= {name: int(value) for name, value in powers.items() if value.is_integer()}
    if len(numbers) == len(distinct):
        return np.array([numbers[name] for name in names], np.int64)
    if len(numbers) >= len(distinct) / 2:
        warn_about([name for name in distinct if name not in numbers], "labels are read as names, because of")
    spellings = Counter(name.casefold() for name in distinct)
    warn_about([name for name in distinct if spellings[name.casefold()] > 1], "separate classes differ only in case")
    return np.array(names, str)


def as_embeddings(embeddings: object, count: int) -> Array:
    given = to_numpy(embeddings)
    array = np.ascontiguousarray(given, dtype=np.float32)
    if array.ndim not in (2, 3) or len(array) != count or array.size == 0:
        raise ValueError(f"embeddings must have shape [{count},K,D] for {count} images, not {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError("embeddings hold NaN or infinite values: compute them again")
    if given.dtype.itemsize == 8 and 0 < np.ptp(given, axis=0).max() < 1e-4 * np.abs(array).max():
        raise ValueError("the embeddings differ too little for their size to be kept in float32: subtract their mean")
    return array if array.ndim == 3 else array[:, None]


def as_names(names: object, count: int) -> list[str]:
    return [str(name) for name in _one_each(names, count, "names")]


def _check_unicode(texts: Iterable[str], what: str) -> None:
    for text in filter(_SURROGATE.search, texts):
        raise ValueError(f"the {what} '{printable(text)}' is not valid UTF-8: correct it, or rename its folder")


def _one_each(values: object, count: int, what: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list with one entry for each image, not {type(values).__name__}")
    entries = list(values)
    if len(entries) != count:
        raise ValueError(f"there are {len(entries)} {what} for {count} images: give one entry for each image")
    return entries
