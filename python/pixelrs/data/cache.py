"""Files derived from a source, kept on disk until the source changes."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

_VERSION = 1  # raise it when the same files would decode to other pixels


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("PIXELRS_CACHE") or platformdirs.user_cache_dir("pixelrs")).expanduser()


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
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{self._prefix}.lock"):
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
        except OSError as error:
            raise OSError(
                f"cannot write the cache in {folder} ({error}): set PIXELRS_CACHE to another folder"
            ) from None
        return self.path


def _digest(items: Iterable[object]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for item in items:
        digest.update(ascii(item).encode())
    return digest.hexdigest()
