"""Folders and archives, seen as one sorted list of file names."""

import os
import posixpath
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from .filenames import clean_name
from .problems import printable, warn_about

MAX_FILE_BYTES = 2**30  # for pictures and text; arrays are streamed
RUN_FOLDER_KEY = "pixelrs_run"  # in its config.json
_SYSTEM_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"})
_EXCERPT_BYTES = 2**16


class File(Hashable, Protocol):
    @property
    def path(self) -> str:
        """An archive's member has the archive's path, then its own."""

    def open(self) -> IO[bytes]: ...

    def read(self, count: int = -1) -> bytes:
        """Threads may call this at once."""

    def stamp(self) -> tuple[int, ...]:
        """The size in bytes, then numbers that change when the content does."""


class DiskFile(NamedTuple):
    path: str

    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    def read(self, count: int = -1) -> bytes:
        with self.open() as file:
            return file.read(count)

    def stamp(self) -> tuple[int, ...]:
        try:
            status = os.stat(self.path)
        except OSError:  # a dead link: reading it reports it, along with the other broken files
            return (0,)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Tree:
    """Hidden files, system files and the folders that wrap everything are left out."""

    def __init__(self, location: Path, files: Iterable[tuple[str, File]]) -> None:
        found: dict[str, File] = {}
        for stored, file in files:
            name = posixpath.normpath(clean_name(stored))
            if any(map(_is_hidden, name.split("/"))):
                continue
            if name in found and found[name].path != file.path:
                raise ValueError(printable(f"{location} holds two files named {name}: rename one"))
            found[name] = file
        wrapper = posixpath.commonpath([posixpath.dirname(name) for name in found] or [""])
        found = {name.removeprefix(f"{wrapper}/"): file for name, file in found.items()}
        warn_about([name for name in found if name.startswith("../")], "left out, as they lie outside their archive")
        self.files = {name: found[name] for name in sorted(found) if not name.startswith("../")}
        self.names = list(self.files)
        self.location = location / wrapper

    def __str__(self) -> str:
        return printable(self.location)

    def size(self, name: str) -> int:
        return self.files[name].stamp()[0]

    def read(self, name: str) -> bytes:
        if self.size(name) > MAX_FILE_BYTES:
            raise ValueError(f"the file is over the limit of {MAX_FILE_BYTES:,} bytes")
        return self.files[name].read()

    def text(self, name: str) -> str:
        return self.read(name).decode("utf-8-sig")

    def excerpt(self, name: str) -> str:
        """The start and the end, to tell what a file of any size holds. Only the ASCII in it is dependable."""
        size = self.size(name)
        if size == 0:
            return ""
        with self.files[name].open() as file:
            content = file.read(2 * _EXCERPT_BYTES)
            if size > len(content):
                file.seek(max(len(content), size - _EXCERPT_BYTES))
                content += b"\n" + file.read()
        return content.replace(b"\0", b"").decode("utf-8-sig", "ignore")


def walk(folder: str, prefix: str = "", ancestors: frozenset[str] = frozenset()) -> Iterator[tuple[str, File]]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that leads back up
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():
                    yield prefix + entry.name, DiskFile(entry.path)
            elif not _is_hidden(entry.name) and not _is_run_folder(Path(entry.path)):
                yield from walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})


def _is_hidden(part: str) -> bool:
    return part != ".." and (part.startswith((".", "~$")) or part.lower() in _SYSTEM_NAMES)


def _is_run_folder(folder: Path) -> bool:
    """Its plots and samples are pictures, but no part of the data that it was started in."""
    config = folder / "config.json"
    return config.is_file() and f'"{RUN_FOLDER_KEY}"'.encode() in config.read_bytes()
