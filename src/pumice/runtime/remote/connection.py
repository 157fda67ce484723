"""A client's end of the socket: one request at a time, and its reply."""

import os
import socket
import warnings
import weakref
from pathlib import Path
from typing import Any

from pumice.errors import DeviceError, NoDeviceError
from pumice.runtime.remote import address, protocol
from pumice.runtime.remote.protocol import HEADER, MESSAGE_BYTES, Kind

_GREETING_SECONDS = 30

_OPEN: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """The daemon frees a client's memory when the last copy of its socket closes."""
    for inherited in list(_OPEN):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


def _attempt(path: Path, is_named: bool) -> socket.socket:
    attempt = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        attempt.settimeout(_GREETING_SECONDS)
        attempt.connect(address.checked(path))
        if not is_named:
            address.require_trust(path, address.Peer.of(attempt))
    except BaseException:
        attempt.close()
        raise
    return attempt


def _connect(path: str | os.PathLike[str] | None) -> tuple[socket.socket, Path]:
    named = address.named(path)
    candidates = [named] if named else [address.own(), address.SYSTEM]
    failure: DeviceError = NoDeviceError(
        f"no daemon listens at {' or '.join(map(str, candidates))}: "
        "start one with `pumice daemon`, or set PUMICE_SOCKET"
    )
    for candidate in candidates:
        try:
            return _attempt(candidate, bool(named)), candidate
        except (FileNotFoundError, ConnectionRefusedError):
            pass
        except PermissionError:
            cure = "join the group that its `pumice daemon --group` names"
            failure = DeviceError(f"you may not use {candidate}: {cure}")
        except OSError as error:
            failure = DeviceError(f"can't reach a daemon at {candidate}: {error}")
    raise failure


class Connection:
    """`purpose` is "device" or "status". The daemon's answer to that is `greeting`."""

    def __init__(self, purpose: str, path: str | os.PathLike[str] | None = None) -> None:
        self._socket, self.path = _connect(path)
        _OPEN.add(self._socket)
        self.close = weakref.finalize(self, self._socket.close)
        self.close.atexit = False  # other exit handlers may still use the device
        self._number = 0
        self.unanswered = False
        self.descriptors: list[int] = []
        """Those that came with the greeting, for the caller to close."""
        try:
            self.greeting = self._greet(purpose)
        except BaseException:
            self.close()
            raise
        self._socket.settimeout(None)

    def _greet(self, purpose: str) -> dict[str, Any]:
        hello = protocol.to_json({"protocol": protocol.VERSION, "do": purpose})
        try:
            self._socket.send(HEADER.pack(Kind.REQUEST, 0) + hello, socket.MSG_NOSIGNAL)
            reply, self.descriptors, _, _ = socket.recv_fds(self._socket, MESSAGE_BYTES, 1)
        except TimeoutError:
            raise DeviceError(
                f"the daemon at {self.path} gave no answer in {_GREETING_SECONDS} s: restart it"
            ) from None
        except OSError:
            reply = b""
        if len(reply) < HEADER.size:
            raise DeviceError(f"the daemon at {self.path} hung up: it is stopping, or overloaded")
        if reply[0] == Kind.FAILED:
            raise protocol.error_in(reply[HEADER.size :])
        return protocol.from_json(reply[HEADER.size :])

    def request(self, do: str, **fields: Any) -> dict[str, Any]:
        _, body = self.exchange(Kind.REQUEST, protocol.to_json({"do": do, **fields}))
        reply = protocol.from_json(body)
        for text in reply.pop("warnings", ()):
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return reply

    def exchange(self, kind: Kind, body: bytes) -> tuple[int, bytes]:
        """Raises the daemon's error. Replies to requests that Ctrl-C abandoned are skipped."""
        self._number = number = (self._number + 1) & 0xFFFFFFFF
        self.unanswered = True
        try:
            self._socket.send(HEADER.pack(kind, number) + body, socket.MSG_NOSIGNAL)
            while reply := self._socket.recv(MESSAGE_BYTES):
                outcome, answered = HEADER.unpack_from(reply)
                if answered == number:
                    break
        except OSError as error:
            if error.errno is None:  # a signal handler's, such as a TimeoutError
                raise
            reply = b""
        if not reply:
            raise DeviceError(
                f"the daemon at {self.path} has gone, and all that was on the device with it: "
                "start `pumice daemon` and open the device again"
            )
        self.unanswered = False
        if outcome == Kind.FAILED:
            raise protocol.error_in(reply[HEADER.size :])
        return outcome, reply[HEADER.size :]

    def settle(self) -> None:
        """Until it has answered, the daemon may still read and write shared memory."""
        if self.unanswered:
            self.request("ping")
