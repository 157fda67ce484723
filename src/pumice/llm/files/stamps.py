"""Tells whether a file has changed, without reading it."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_SECOND = 10**9


class Stamp(NamedTuple):
    """A program can put a file's modification time back, but not its change time."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def settle(stamps: Iterable[Stamp]) -> None:
    """Waits until a further edit would change the stamp, since files' clocks tick coarsely."""
    for each in stamps:
        tick = _SECOND // 50 if each.changed_ns % _SECOND else 2 * _SECOND
        if 0 <= (age := time.time_ns() - each.changed_ns) < tick:
            time.sleep((tick - age) / _SECOND)
