"""Telling train, test and validation files apart by their names, with the Hugging Face Hub's keywords."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from .filenames import as_folder, base, parent, without_suffix, words
from .problems import warn_about

STAND_IN = {"test": "val", "val": "test"}
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "t10k"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
}
_ENDING = re.compile(r"[-_ ]?(\d+|images|imgs|data|set|classes|list)$")
_NEVER_A_CLASS = re.compile(r"test|val(?!id$)", re.IGNORECASE)  # valid/ may lie beside invalid/
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_CUSTOM = "custom"  # a split of another name, which is never read


@functools.lru_cache(4096)
def split_named(word: str) -> str | None:
    """The split that a whole name gives, as in `Test`, `val2017` or `training_set`."""
    return _KEYWORDS.get(_ENDING.sub("", as_folder(word).lower()))


def split_within(name: str) -> str | None:
    """The split that a word of the name's last part gives, as in `x_train.npy`. `train_test_split` gives none."""
    found = [split for word in words(name) if (split := split_named(word))]
    return found[0] if found and not {"train", "test"} <= set(found) else None


def split_of_folder(name: str) -> str | None:
    """From the outermost such folder: `test/train/` holds test pictures of trains."""
    return next(filter(None, map(split_named, name.split("/")[:-1])), None)


def split_of_file(name: str) -> str | None:
    """For a file that covers many images: from its folder, its own name, or the name of its archive."""
    archives = (part for part in name.split("/")[:-1] if as_folder(part) != part)
    return split_of_folder(name) or next(filter(None, map(split_within, [name, *archives])), None)


def other_words(part: str) -> str:
    """What a name says beside its split: `cats` for `cats_train2`."""
    return "_".join(word for word in words(as_folder(part)) if not split_named(word))


def splits_by_folder(pictures: Sequence[str]) -> dict[str, str]:
    """Each picture's split, where folders or archives divide the pictures. Some may be in none."""
    folders = {parent(name) for name in pictures}
    shared = len(posixpath.commonpath(list(folders) or [""]))  # what holds every picture divides none
    named = {folder: part for folder in folders if (part := _outermost(folder[shared:], split_named))}
    worded = {folder: part for folder in folders if (part := _outermost(folder[shared:], split_within))}
    splits = {folder: split_named(part) for folder, part in named.items()}
    is_most = 2 * sum(parent(name) in worded for name in pictures) > len(pictures)
    if worded != named and _are_splits(set(worded.values()), is_most):
        splits = {folder: split_within(part) for folder, part in worded.items()}
    elif named and all(_NEVER_A_CLASS.match(part) for part in named.values()):
        splits = {folder: splits.get(folder, "train") for folder in folders}
    if any(_SHARD.search(part) for part in worded.values()):
        shards = (folder for folder in folders if _SHARD.search(folder))
        splits |= {folder: split_within(worded.get(folder, "")) or _CUSTOM for folder in shards}
    if len(set(splits.values())) < 2:
        return {}
    return {name: split for name in pictures if (split := splits.get(parent(name)))}


def splits_by_file_name(pictures: Sequence[str]) -> dict[str, str]:
    """As in `train_0.png` and `test_0.png`. Most must say so: an album may hold a `train.jpg` and a `test.jpg`."""
    hint = re.compile("train|test|val|dev")  # far quicker than dividing each name into words
    likely = (name for name in pictures if hint.search(base(name)))
    splits = {name: split for name in likely if (split := split_within(without_suffix(name)))}
    return splits if len(set(splits.values())) > 1 and 2 * len(splits) > len(pictures) else {}


def _outermost(folder: str, split_of: Callable[[str], str | None]) -> str | None:
    return next(filter(split_of, folder.split("/")), None)


def _are_splits(folders: Collection[str], hold_most: bool) -> bool:
    """`seg_train` and `seg_test` are. `steam_train` and `blood_test` are classes."""
    splits_by_rest = defaultdict(set)
    for folder in folders:
        splits_by_rest[other_words(folder)].add(split_within(folder))
    if any(len(splits) > 1 for splits in splits_by_rest.values()):
        return True
    are_nouns = all(re.fullmatch(r"[a-z]+[-_ ](train|test)", folder.lower()) for folder in folders)
    return hold_most and not are_nouns and len(set(map(split_within, folders))) > 1


def present_split(split: str, present: Collection[str]) -> str:
    """`split`, or the one that stands in for it."""
    wanted = split if split in present else STAND_IN.get(split, split)
    if wanted not in present:
        raise ValueError(f"the data has no {split!r} split: pass split= one of {sorted(set(present) - {_CUSTOM})}")
    return wanted


def choose(names: Sequence[str], split: str, split_of: Callable[[str], str | None] = split_of_file) -> list[str]:
    """The files in `split`; or all of them, unless there are two splits or more."""
    splits: Mapping[str, str | None] = {name: split_of(name) for name in names}
    present = set(filter(None, splits.values()))
    if len(present) < 2:
        return list(names)
    wanted = present_split(split, present)
    warn_about([name for name in names if splits[name] is None], "left out, as they are in no split")
    return [name for name in names if splits[name] == wanted]
