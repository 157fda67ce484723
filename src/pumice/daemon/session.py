"""The daemon's end of one connection, which has a thread to itself and so can block nobody."""

import logging
import select
import socket
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pumice.daemon.client import REQUESTS, Client
from pumice.daemon.turns import Turn
from pumice.errors import DeviceError, OutOfMemoryError
from pumice.runtime.remote import protocol
from pumice.runtime.remote.address import Peer
from pumice.runtime.remote.protocol import HEADER, MESSAGE_BYTES, Kind

_log = logging.getLogger("pumice")

_GREETING_SECONDS = 5
_MOST_WARNINGS = 8
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

_here = threading.local()


def pass_on(message: Warning | str, *_: object, **__: object) -> None:
    """Stands in for `warnings.showwarning`: a warning goes to the client that caused it."""
    if hasattr(_here, "warnings"):
        _here.warnings[str(message)[:256]] = None
    else:
        _log.warning("pumice: %s", message)


def _as_expected(error: Exception) -> Exception:
    if protocol.is_expected(error):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemoryError("the daemon is out of memory: free some, or stop other clients")
    if isinstance(error, RecursionError):
        return ValueError("a request is nested too deeply")
    _log.error("pumice: a request failed unexpectedly", exc_info=error)
    return DeviceError(f"the daemon failed on this request, and has logged why: {error!r}")


class Session:
    def __init__(self, connected: socket.socket, turn: Turn) -> None:
        self._socket, self.turn = connected, turn
        self.peer = Peer.of(connected)
        self.client: Client | None = None
        self.requests = 0

    def send(self, kind: Kind, number: int, body: bytes) -> None:
        """Raises `OSError` if the client has left so many replies unread that this would wait."""
        self._socket.send(HEADER.pack(kind, number) + body, _AT_ONCE)

    def welcome(self, body: bytes, descriptor: int) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [descriptor])
        self._socket.sendmsg([HEADER.pack(Kind.DONE, 0), body], [rights], _AT_ONCE)

    def fail(self, number: int, error: Exception) -> None:
        self.send(Kind.FAILED, number, protocol.failure(_as_expected(error)))

    def _receive(self) -> bytes:
        """With no room for them here, the kernel closes any descriptors that came along."""
        return self._socket.recv(MESSAGE_BYTES + 1)

    def purpose(self) -> object:
        """Reads the greeting."""
        self._socket.settimeout(_GREETING_SECONDS)
        hello = protocol.from_json(self._receive()[HEADER.size :])
        self._socket.settimeout(None)
        if hello.get("protocol") != protocol.VERSION:
            raise DeviceError(
                f"the daemon speaks protocol {protocol.VERSION}, and this client "
                f"{str(hello.get('protocol'))[:20]}: give both the same pumice, and restart it"
            )
        return hello.get("do")

    def serve(self, client: Client, after_failure: Callable[[], None]) -> None:
        """Answers until the client hangs up."""
        _here.warnings = {}
        while message := self._receive():
            kind, number = HEADER.unpack_from(message.ljust(HEADER.size, b"\0"))
            self.requests += 1
            with self.turn:
                try:
                    outcome, body = self._answer(client, kind, message)
                except Exception as error:
                    outcome, body = Kind.FAILED, protocol.failure(_as_expected(error))
                    after_failure()
            self.send(outcome, number, body)

    def _answer(self, client: Client, kind: int, message: bytes) -> tuple[Kind, bytes]:
        if len(message) > MESSAGE_BYTES:
            raise ValueError(f"the daemon takes messages of up to {MESSAGE_BYTES:,} bytes")
        body = message[HEADER.size :]
        if kind == Kind.RUN:
            return Kind.DONE if client.run(array("q", body)) else Kind.GONE, b""
        if kind != Kind.REQUEST:
            raise ValueError(f"no request is of kind {kind}")
        given = protocol.from_json(body)
        if (name := given.pop("do", None)) not in REQUESTS:
            raise ValueError(f"no request is called {str(name)[:40]!r}")
        _here.warnings.clear()
        reply: dict[str, Any] = getattr(client, name)(**given) or {}
        if _here.warnings:
            reply["warnings"] = list(_here.warnings)[:_MOST_WARNINGS]
        return Kind.DONE, protocol.to_json(reply)

    def has_left(self) -> bool:
        watcher = select.poll()
        try:
            watcher.register(self._socket, select.POLLHUP)
        except ValueError:  # its own thread has just closed it
            return True
        return bool(watcher.poll(0))

    def shut(self, how: int) -> None:
        """After SHUT_RD, `serve` answers what has arrived. After SHUT_RDWR, the client has left."""
        with suppress(OSError):
            self._socket.shutdown(how)

    def close(self) -> None:
        self._socket.close()
