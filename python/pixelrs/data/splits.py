"""Telling train, test and validation files apart by their names."""

import re
from collections.abc import Callable, Sequence

from .problems import warn_about

_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
}
_STAND_IN = {"test": "val", "val": "test"}


def split_named(word: str) -> str | None:
    """The split that a whole name gives, as in `Test`, `val2017` or `training_set`."""
    return _SPELLINGS.get(re.sub(r"(20\d\d|[-_ ]?(images|imgs|data|set))$", "", word.lower()))


def split_of_folder(name: str) -> str | None:
    """From the outermost such folder: `test/train/` holds test pictures of trains."""
    return next(filter(None, map(split_named, name.split("/")[:-1])), None)


def split_of_file(name: str) -> str | None:
    """From its folder, or else from a word of its own name, as in `x_train.npy`."""
    return split_of_folder(name) or next(filter(None, map(split_named, words(name))), None)


def words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.rpartition("/")[2].lower())


def choose(names: Sequence[str], split: str, split_of: Callable[[str], str | None]) -> list[str]:
    """The names in `split`; or all of them, unless there are two splits or more."""
    splits = [split_of(name) for name in names]
    present = set(filter(None, splits))
    if len(present) < 2:
        return list(names)
    wanted = split if split in present else _STAND_IN.get(split)
    if wanted not in present:
        raise ValueError(f"the data has no {split!r} split: pass split= one of {sorted(present)}")
    warn_about([n for n, own in zip(names, splits, strict=True) if own is None], "left out, as they are in no split")
    return [name for name, own in zip(names, splits, strict=True) if own == wanted]
