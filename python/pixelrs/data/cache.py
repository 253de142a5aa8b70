"""Files derived from a source, kept on disk until the source changes."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_VERSION = 2  # raise it when the same files would decode to other pixels


def cache_folder() -> Path:
    if chosen := os.environ.get("PIXELRS_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("pixelrs")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Makes a folder of the cache, and explains a failure to write there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OSError(f"cannot write the cache in {folder} ({error}): set PIXELRS_CACHE to another folder") from None


class Entry:
    """`identity` says what was asked for and `state` what it was made from. Each identity keeps its latest state."""

    def __init__(self, identity: Iterable[object], state: Iterable[object], suffix: str) -> None:
        self._prefix = _digest([_VERSION, *identity])
        self.path = cache_folder() / "decoded" / f"{self._prefix}-{_digest(state)}{suffix}"

    def fill(self, write: Callable[[BinaryIO], None]) -> Path:
        """Calls `write` unless the entry exists. Other processes wait for it, and never see a part of it."""
        from filelock import FileLock

        folder = self.path.parent
        partial = folder / f"{self._prefix}.partial"
        with writing(folder), FileLock(folder / f"{self._prefix}.lock"):
            if not self.path.exists():
                for stale in folder.glob(f"{self._prefix}-*"):
                    stale.unlink()
                try:
                    with partial.open("wb") as file:
                        write(file)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(self.path)
                finally:
                    partial.unlink(missing_ok=True)
        return self.path


def _digest(items: Iterable[object]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for item in items:
        digest.update(ascii(item).encode())
    return digest.hexdigest()
