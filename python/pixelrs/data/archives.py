"""The members of zip, npz and tar archives. Nothing is ever unpacked under a member's own name."""

import functools
import gzip
import lzma
import shutil
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple, Self

from .cache import Entry
from .filenames import TAR_SUFFIXES
from .problems import printable
from .tree import DiskFile, File, Tree

_MOST_OPEN = 16  # a set may have more shards than a process may have open files


class Archives:
    """Opens archives as they are needed. They close with this object."""

    def __init__(self) -> None:
        self.opened = functools.lru_cache(_MOST_OPEN)(_open_zip)
        self.lock = threading.Lock()  # ZipFile counts its open members without one

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.opened.cache_clear()

    def members(self, file: File) -> Iterator[tuple[str, File]]:
        content = _tar_as_zip(file) if file.path.lower().endswith(TAR_SUFFIXES) else file
        try:
            listed = self.opened(content).infolist()
        except UnicodeDecodeError:
            raise _not_utf8(file) from None
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise _damaged(file, error) from None
        for info in listed:
            if not info.is_dir():
                yield info.filename, _Member(f"{file.path}/{info.filename}", info, content, self)

    def expanded(self, tree: Tree, names: Collection[str]) -> Tree:
        """`tree` with a folder in place of each of these archives."""
        files = [(name, tree.files[name]) for name in tree.files.keys() - names]
        for name in names:
            inner = Tree(tree.location / name, self.members(tree.files[name]))
            wrapper = [part for part in inner.location.relative_to(tree.location).parts if part != ".."]
            files += [("/".join([*wrapper, member]), file) for member, file in inner.files.items()]
        return Tree(tree.location, files)


class _Member(NamedTuple):
    path: str
    info: zipfile.ZipInfo
    archive: File
    archives: Archives

    def open(self) -> IO[bytes]:
        return self.archives.opened(self.archive).open(self.info)

    def read(self, count: int = -1) -> bytes:
        with self.archives.lock, self.open() as file:
            return file.read(count)

    def stamp(self) -> tuple[int, ...]:
        return self.info.file_size, self.info.CRC


def _open_zip(file: File) -> zipfile.ZipFile:
    content = file.path if isinstance(file, DiskFile) else file.open()
    return zipfile.ZipFile(content, metadata_encoding="utf-8")  # macOS omits the UTF-8 flag


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` takes a broken or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from None


def _tar_as_zip(tar: File) -> File:
    """A compressed tar can only be read in order, so it is repacked once."""

    def repack(file: BinaryIO) -> None:
        try:
            with zipfile.ZipFile(file, "w") as target:
                _copy_members(content, target)
        except UnicodeEncodeError:
            raise _not_utf8(tar) from None
        except (tarfile.TarError, EOFError, KeyError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
            raise _damaged(tar, error) from None
        except OSError as error:
            if error.errno is None:  # from bz2
                raise _damaged(tar, error) from None
            raise

    with tar.open() as content:
        return DiskFile(str(Entry([Path(tar.path).resolve()], tar.stamp(), ".zip").fill(repack)))


def _copy_members(tar: IO[bytes], target: zipfile.ZipFile) -> None:
    with tarfile.open(fileobj=tar, tarinfo=_CheckedHeader) as source:
        for member in source:
            if not member.isdir() and (content := source.extractfile(member)):
                with target.open(member.name, "w", force_zip64=True) as copy:
                    shutil.copyfileobj(content, copy)
        # Only padding may follow. Reading it also makes the decompressor compare its checksum.
        stream = source.fileobj
        assert stream is not None
        stream.seek(max(source.offset, stream.tell()))
        while padding := stream.read(2**20):
            if padding.strip(b"\0"):
                raise tarfile.ReadError("data follows its end")


def _damaged(file: File, error: Exception) -> ValueError:
    cause = str(error).partition(":\n")[0]  # tarfile goes on to list each compression that it tried
    return ValueError(printable(f"{file.path} is damaged or incomplete ({cause}): fetch or pack it again"))


def _not_utf8(file: File) -> ValueError:
    return ValueError(f"the names in {printable(file.path)} are not UTF-8: unpack it and pass the folder")
