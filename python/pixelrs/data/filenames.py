"""The parts of a file's name within a set, which uses `/` on every system."""

import os
import re
import unicodedata

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVE_SUFFIXES = (".zip", *TAR_SUFFIXES)

_ARCHIVE_END = re.compile(f"({'|'.join(map(re.escape, (*ARCHIVE_SUFFIXES, '.npz')))})$", re.IGNORECASE)
_WORD = re.compile(r"t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+")


def clean_name(name: str) -> str:
    """With composed Unicode, as macOS decomposes it."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def base(name: str) -> str:
    return name.rpartition("/")[2].lower()


def parent(name: str) -> str:
    return name.rpartition("/")[0]


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def without_suffix(name: str) -> str:
    return os.path.splitext(name)[0]


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def as_folder(part: str) -> str:
    """An archive stands for the folder of its name."""
    return _ARCHIVE_END.sub("", part)


def words(name: str) -> list[str]:
    """Of the last part, in lower case. Digits, punctuation and capitals divide them, as in `myTrain_01`."""
    return [word.lower() for word in _WORD.findall(name.rpartition("/")[2])]
