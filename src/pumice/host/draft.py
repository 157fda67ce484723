"""Replaces a file in one step, so that a kill or a power cut leaves the old one or the new.

A draft lies beside its target, and its writer holds a lock on it. The kernel lets go of a dead
process's locks, so a draft without one is a leftover, which the next writer there deletes.
"""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NAME = re.compile(r"\.pumice-[0-9a-f]{16}\.draft")


class Draft:
    """Write to `descriptor`, `commit`, and in any case `close`. All raise `OSError`."""

    def __init__(self, target: Path, *, replace: bool) -> None:
        self._target = Path(os.path.realpath(target))  # a link keeps leading to the file
        self._replace = replace
        if target.exists() and not target.is_file():
            code = errno.EISDIR if target.is_dir() else errno.EINVAL
            raise OSError(code, "it is not a regular file", str(target))
        sweep(self._target.parent)
        while True:
            self.path = self._target.with_name(f".pumice-{os.urandom(8).hex()}.draft")
            self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            with suppress(OSError):  # where there are no locks, nothing is swept either
                fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            if self.path.exists():
                break
            os.close(self.descriptor)  # another writer swept it before it was locked

    def commit(self) -> None:
        with suppress(OSError):
            os.fchmod(self.descriptor, stat.S_IMODE(self._target.stat().st_mode))
        os.fsync(self.descriptor)
        if self._replace or not self._link():
            os.replace(self.path, self._target)
        sync_folder(self._target.parent)

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
        descriptor, self.descriptor = self.descriptor, -1
        with suppress(OSError):
            os.close(descriptor)

    def _link(self) -> bool:
        """Takes the target's name only if it is free. FAT has no links."""
        try:
            os.link(self.path, self._target)
        except OSError:
            if self._target.exists():
                raise OSError(errno.EEXIST, "it exists already") from None
            return False
        return True


@contextmanager
def replacing(target: Path, check: Callable[[Path], object] | None = None) -> Iterator[BinaryIO]:
    """Gives a file that then replaces `target`, unless `check` of it raises."""
    with closing(Draft(target, replace=True)) as draft:
        with open(draft.descriptor, "wb", closefd=False) as file:
            yield file
        if check:
            check(draft.path)
        draft.commit()


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every folder can be opened and synced
        sync(folder)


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
