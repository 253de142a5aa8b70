"""Labels from the names of folders, where those are neither splits nor shards."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..filenames import as_folder, base, is_archive, parent, without_suffix
from ..splits import other_words, split_named, split_within

_NUMBERED = re.compile(r"(?:(shard|chunk|part|batch)s?[-_ ]?)?(\d+)", re.IGNORECASE)
_WORDNET_ID = re.compile(r"n\d{8}\.tar")  # ImageNet has an archive for each class


def class_folders(pictures: Sequence[str], splits: Mapping[str, str], has_captions: bool) -> dict[str, str]:
    """Each picture's folder at the first level where paths differ. `splits` are those that folders give."""
    first: dict[str, str] = {}  # a picture of each folder
    for picture in pictures:
        first.setdefault(parent(picture), picture)
    paths = _without_splits({folder: splits.get(picture) for folder, picture in first.items()})
    for depth in range(max(map(len, paths.values()))):
        level = {folder: path[depth] for folder, path in paths.items() if len(path) > depth}
        if len(level) == len(paths) and len(set(level.values())) == 1:
            continue
        repeats_split = splits and all(split_within(part) == splits.get(first[own]) for own, part in level.items())
        if not repeats_split and not _are_shards(level, first, has_captions):
            return {picture: level[parent(picture)] for picture in pictures if parent(picture) in level}
    return {}


def _without_splits(splits: Mapping[str, str | None]) -> dict[str, list[str]]:
    """Each folder's path. What several splits say alike is kept: `cats_train` and `cats_test` give `cats`."""
    wrapper = len(posixpath.commonpath(list(splits)))
    paths = {folder: [part for part in folder[wrapper:].split("/") if part] for folder in splits}
    places = {}
    splits_by_rest = defaultdict(set)
    for folder, split in splits.items():
        named = [index for index, part in enumerate(paths[folder]) if split and split_within(part) == split]
        if named:
            places[folder] = next((index for index in named if split_named(paths[folder][index])), named[0])
            splits_by_rest[other_words(paths[folder][places[folder]])].add(split)
    shared = {rest for rest, own in splits_by_rest.items() if rest and len(own) > 1}
    for folder, index in places.items():
        rest = other_words(paths[folder][index])
        paths[folder][index : index + 1] = [rest] if rest in shared and len(shared) > 1 else []
    return {folder: [as_folder(part) for part in path if not _is_shard_archive(part)] for folder, path in paths.items()}


def _is_shard_archive(part: str) -> bool:
    return is_archive(part) and bool(re.search(r"\d", as_folder(part))) and not _WORDNET_ID.fullmatch(part)


def _are_shards(level: Mapping[str, str], first: Mapping[str, str], has_captions: bool) -> bool:
    """`0/` to `9/` are classes. So is `00001/`, unless there are captions or its files carry its number on."""
    matches = {folder: match for folder, part in level.items() if (match := _NUMBERED.fullmatch(part))}
    if len(matches) < len(level):
        return False
    if all((match[1] or "").lower() in ("shard", "chunk") for match in matches.values()):
        return True
    is_padded = any(match[1] or re.match(r"0\d", match[2]) for match in matches.values())
    numbers_on = all(
        len(match[2]) > 3 and re.fullmatch(rf"\D*{match[2]}\d*", without_suffix(base(first[folder])))
        for folder, match in matches.items()
    )
    return is_padded and (has_captions or numbers_on)
