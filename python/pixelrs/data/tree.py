"""A folder or an archive, seen as one sorted list of file names."""

import os
import posixpath
import shutil
import tarfile
import threading
import unicodedata
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from .cache import Entry

MAX_FILE_BYTES = 2**30  # for pictures and text; arrays are streamed
RUN_FOLDER_KEY = "pixelrs_run"  # in its config.json
ZIP_SUFFIXES = (".zip", ".npz")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SYSTEM_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"})


@contextmanager
def naming(file: object) -> Iterator[None]:
    """Turns whatever a parser raises for a damaged file into a `ValueError` that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} holds text that is not UTF-8 ({error.reason}): save it as UTF-8") from None
    except Exception as error:
        raise ValueError(f"{file}: {str(error) or type(error).__name__}") from None


class Tree(ABC):
    """Names use `/` and composed Unicode (macOS decomposes it). System files and wrapper folders are left out."""

    def __init__(self, location: Path, stored_names: Iterable[str]) -> None:
        self._stored: dict[str, str] = {}
        for stored in stored_names:
            name = clean_name(stored)
            if not any(map(_is_hidden, name.split("/"))) and self._stored.setdefault(name, stored) != stored:
                raise ValueError(f"{location} holds two files named {name}: rename one")
        wrapper = posixpath.commonpath([posixpath.dirname(name) for name in self._stored] or [""])
        self._stored = {name.removeprefix(f"{wrapper}/"): stored for name, stored in self._stored.items()}
        self.location = location / wrapper
        self.names = sorted(self._stored)

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def stamp(self, name: str) -> tuple[int, ...]:
        """The size in bytes, then numbers that change when the content does."""

    def on_disk(self, name: str) -> Path | None:
        return None

    def read(self, name: str) -> bytes:
        if self.stamp(name)[0] > MAX_FILE_BYTES:
            raise ValueError(f"the file is over the limit of {MAX_FILE_BYTES:,} bytes")
        with self.open(name) as file:
            return file.read()

    def text(self, name: str) -> str:
        return self.read(name).decode("utf-8-sig")


class Folder(Tree):
    def __init__(self, location: Path, only: Iterable[str] | None = None) -> None:
        super().__init__(location, _walk(str(location), "", frozenset()) if only is None else only)
        self._root = location

    def on_disk(self, name: str) -> Path:
        return self._root / self._stored[name]

    def open(self, name: str) -> IO[bytes]:
        return self.on_disk(name).open("rb")

    def stamp(self, name: str) -> tuple[int, ...]:
        return _stamp(os.path.join(self._root, self._stored[name]))


class Zip(Tree):
    def __init__(self, location: Path, archive: zipfile.ZipFile) -> None:
        super().__init__(location, (member.filename for member in archive.infolist() if not member.is_dir()))
        self._archive = archive
        self._lock = threading.Lock()  # ZipFile counts its open members without one

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(self._stored[name])

    def stamp(self, name: str) -> tuple[int, ...]:
        member = self._archive.getinfo(self._stored[name])
        return member.file_size, member.CRC

    def read(self, name: str) -> bytes:
        with self._lock:
            return super().read(name)


@contextmanager
def open_archive(path: Path, content: Path | IO[bytes] | None = None) -> Iterator[Tree]:
    """`content` stands in for `path` when the archive lies inside another."""
    if path.name.lower().endswith(TAR_SUFFIXES):
        content = _tar_as_zip(path)
    try:
        archive = zipfile.ZipFile(content or path, metadata_encoding="utf-8")  # macOS omits the UTF-8 flag
    except UnicodeDecodeError:
        raise ValueError(f"the names in {path} are not UTF-8: unpack it and pass the folder") from None
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"{path} is damaged or incomplete ({error}): fetch or pack it again") from None
    with archive:
        yield Zip(path, archive)


def clean_name(name: str) -> str:
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def base(name: str) -> str:
    return name.rpartition("/")[2].lower()


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def without_suffix(name: str) -> str:
    return os.path.splitext(name)[0]


def _is_hidden(part: str) -> bool:
    return part.startswith((".", "~$")) or part.lower() in _SYSTEM_NAMES


def _is_run_folder(folder: Path) -> bool:
    """Its plots and samples are pictures, but no part of the data that it was started in."""
    return (folder / "config.json").is_file() and f'"{RUN_FOLDER_KEY}"'.encode() in (
        folder / "config.json"
    ).read_bytes()


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that leads back up
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():
                    yield prefix + entry.name
            elif not _is_hidden(entry.name) and not _is_run_folder(Path(entry.path)):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})


def _tar_as_zip(path: Path) -> Path:
    """A compressed tar can only be read in order, so it is repacked once."""

    def repack(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w") as target, naming(path), tarfile.open(path) as source:
            for member in source:
                if not member.isdir() and (content := source.extractfile(member)):
                    with target.open(member.name, "w", force_zip64=True) as copy:
                        shutil.copyfileobj(content, copy)

    return Entry([path.resolve()], _stamp(path), ".zip").fill(repack)


def _stamp(path: str | Path) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:  # a dead link: reading it reports it, along with the other broken files
        return (0,)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
