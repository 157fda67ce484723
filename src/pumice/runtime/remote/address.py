"""Where the daemon's socket is, and whom a client trusts behind it."""

import os
import socket
import stat
import struct
from pathlib import Path
from typing import NamedTuple

from pumice.errors import DeviceError

SYSTEM = Path("/run/pumice/daemon.sock")
"""That of the systemd unit."""

_LONGEST = 107


class Peer(NamedTuple):
    """The process at a socket's other end, as the kernel tells it."""

    pid: int
    uid: int
    gid: int

    @staticmethod
    def of(connected: socket.socket) -> "Peer":
        layout = struct.Struct("iII")
        return Peer(
            *layout.unpack(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
        )


def named(path: str | os.PathLike[str] | None = None) -> Path | None:
    """The socket that the user chose, if any."""
    chosen = path or os.environ.get("PUMICE_SOCKET")
    return Path(chosen) if chosen else None


def own() -> Path:
    """That of a daemon which this user starts. No other user can write to its folder."""
    if os.path.isabs(folder := os.environ.get("XDG_RUNTIME_DIR", "")):
        return Path(folder, "pumice.sock")
    return Path(os.path.expanduser("~/.local/state/pumice/daemon.sock"))


def checked(path: Path) -> str:
    if len(os.fsencode(path)) > _LONGEST:
        raise DeviceError(f"a socket's path has at most {_LONGEST} bytes: shorten {path}")
    return str(path)


def require_trust(path: Path, peer: Peer) -> None:
    """A socket that the user didn't name must be their own, root's, or the system service's."""
    if peer.uid in (0, os.geteuid()):
        return
    if path == SYSTEM:  # only root can make its folder, and gives that to the service's user
        folder = path.parent.stat()
        if folder.st_uid == peer.uid and not folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return
    raise DeviceError(
        f"{path} is served by user {peer.uid}, who would see your data: "
        f"remove it, or set PUMICE_SOCKET={path} if you trust them"
    )
