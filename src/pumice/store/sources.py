"""Reads the files that a model is made from, and tells whether one changed meanwhile.

Bytes are copied into memory. A mapping would give another model's values, or SIGBUS, once someone
copied over the file.
"""

import hashlib
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array

_SECOND = 10**9
_PIECE = 8 << 20


class Stamp(NamedTuple):
    """A program can put a file's modification time back, but not its change time."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int


class Sources:
    """Call `note` before a file's first use, and `require_unchanged` after the last read."""

    def __init__(self) -> None:
        self.stamps: dict[Path, Stamp | None] = {}
        """Each file as it was when it was noted. None stands for one that was absent."""
        self.keeps_checksums = True
        """Without them reads are quicker, but a file that is only touched counts as changed."""
        self._checksums: set[tuple[Path, int, int, int]] = set()

    def note(self, path: Path) -> Stamp | None:
        if path not in self.stamps:
            self.stamps[path] = stamp = _stamp(path)
            if stamp:
                _settle(stamp)
        return self.stamps[path]

    def size(self, path: Path) -> int:
        if (stamp := self.note(path)) is None:
            raise changed(path)
        return stamp.size

    def read(self, path: Path, start: int, size: int) -> Array:
        content = _read(path, start, size)
        if self.keeps_checksums:
            self._checksums.add((path, start, size, zlib.crc32(content.data)))
        return content

    def digests(self, paths: Iterable[Path]) -> dict[str, str]:
        """The SHA-256 of each file by its name, which is what the Hub lists too."""
        digests = {}
        for path in paths:
            digest, size = hashlib.sha256(), self.size(path)
            for start in range(0, size, _PIECE):
                digest.update(self.read(path, start, min(_PIECE, size - start)).data)
            digests[path.name] = digest.hexdigest()
        return digests

    def touched(self) -> list[Path]:
        """The files that may have changed since they were noted."""
        return [path for path, before in self.stamps.items() if _stamp(path) != before]

    def require_unchanged(self) -> None:
        """Checks that all that was read is in the files now, so that it is no mixture of two."""
        touched = set(self.touched())
        for path in touched:
            before, now = self.stamps[path], _stamp(path)
            if not (self.keeps_checksums and before and now and before.size == now.size):
                raise changed(path)
        for path, start, size, checksum in sorted(self._checksums):
            if path in touched and zlib.crc32(_read(path, start, size).data) != checksum:
                raise changed(path)


def changed(path: Path | str) -> ModelError:
    return ModelError(f"{path} changed while it was read. Try again once it is whole.")


@contextmanager
def reading_found_files() -> Iterator[None]:
    """A program that saves a model may delete an old file first."""
    try:
        yield
    except FileNotFoundError as error:
        raise changed(error.filename) from None


def _read(path: Path, start: int, size: int) -> Array:
    content = np.empty(size, np.uint8)
    try:
        with reading_found_files(), path.open("rb") as file:
            file.seek(start)
            count = file.readinto(content.data)
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}.") from error
    if count < size:
        raise changed(path)
    return content


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _settle(stamp: Stamp) -> None:
    """Waits until a further edit would change the stamp, since files' clocks tick coarsely."""
    tick = _SECOND // 50 if stamp.changed_ns % _SECOND else 2 * _SECOND
    if 0 <= (age := time.time_ns() - stamp.changed_ns) < tick:
        time.sleep((tick - age) / _SECOND)
