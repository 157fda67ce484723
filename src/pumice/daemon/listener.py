"""The daemon's socket file: private from its first moment, and never another's replaced."""

import fcntl
import grp
import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pumice.errors import DeviceError
from pumice.runtime.remote import address


def _group_number(group: str) -> int:
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        if group.isascii() and group.isdigit() and int(group) < 2**32 - 1:
            return int(group)
        raise ValueError(f"no group is called {group!r}: make it with `groupadd`") from None


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Keeps two daemons that start together from each taking the other's socket for stale.

    Anybody can lock a public folder, so it waits only as long as a daemon would hold the lock.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for _ in range(100):
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def _remove_if_stale(path: Path) -> None:
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise DeviceError(f"{path} exists and is no socket: remove it, or choose another --socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return path.unlink()
        except OSError:
            pass
    raise DeviceError(f"{path} is in use: see `pumice status`, or choose another --socket")


def _give_to(path: Path, group: int) -> None:
    try:
        os.chown(path, -1, group, follow_symlinks=False)
    except PermissionError:
        raise DeviceError("--group must name a group that the daemon's user is in") from None
    path.chmod(0o660)


@contextmanager
def listening(path: Path, group: str | None) -> Iterator[socket.socket]:
    """Only this user, and the members of `group`, can connect."""
    name, number = address.checked(path), None if group is None else _group_number(group)
    path.parent.mkdir(0o700 if group is None else 0o755, parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        os.fchmod(listener.fileno(), 0o600)  # Linux gives the file this mode as it makes it
        with _alone_in(path.parent):
            _remove_if_stale(path)
            listener.bind(name)
            made = path.lstat()
            listener.listen(socket.SOMAXCONN)
        try:
            if number is not None:
                _give_to(path, number)
            yield listener
        finally:
            with suppress(OSError):
                now = path.lstat()  # another daemon may have taken the path during the drain
                if os.path.samestat(now, made) and now.st_mtime_ns == made.st_mtime_ns:
                    path.unlink()
