"""Replaces a file in one step, so that a kill or a power cut leaves the old one or the new.

A draft lies beside its target, and its writer holds a lock on it. The kernel lets go of a dead
process's locks, so a draft without one is a leftover, which the next writer there deletes.
"""

import errno
import fcntl
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

_NAME = re.compile(r"\.pumice-[0-9a-f]{16}\.draft")


class Draft:
    """Write to `descriptor`, `commit`, and in any case `close`. All raise `OSError`."""

    def __init__(self, target: Path, *, replace: bool) -> None:
        self._target = Path(os.path.realpath(target))  # a link keeps leading to the file
        self._replace = replace
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "it is not a regular file")
        sweep(self._target.parent)
        while True:
            self._path = self._target.with_name(f".pumice-{os.urandom(8).hex()}.draft")
            self.descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            with suppress(OSError):  # where there are no locks, nothing is swept either
                fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            if self._path.exists():
                break
            os.close(self.descriptor)  # another writer swept it before it was locked

    def commit(self) -> None:
        with suppress(OSError):
            os.fchmod(self.descriptor, stat.S_IMODE(self._target.stat().st_mode))
        os.fsync(self.descriptor)
        if self._replace or not self._link():
            os.replace(self._path, self._target)
        with suppress(OSError):  # not every folder can be opened and synced
            folder = os.open(self._target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)
        descriptor, self.descriptor = self.descriptor, -1
        with suppress(OSError):
            os.close(descriptor)

    def _link(self) -> bool:
        """Takes the target's name only if it is free. FAT has no links."""
        try:
            os.link(self._path, self._target)
        except OSError:
            if self._target.exists():
                raise OSError(errno.EEXIST, "it exists already") from None
            return False
        return True


def sweep(folder: Path) -> None:
    """Deletes the drafts of writers that are dead."""
    names = []
    with suppress(OSError):
        names = os.listdir(folder)
    for name in filter(_NAME.fullmatch, names):
        with suppress(OSError):
            descriptor = os.open(folder / name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(folder / name)
            finally:
                os.close(descriptor)
