"""Accepts clients for one open device, and tells `pumice status` about them."""

import gc
import os
import select
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pumice.daemon.client import Client
from pumice.daemon.session import Session, pass_on
from pumice.daemon.store import Store
from pumice.daemon.turns import Turn, Turns
from pumice.errors import DeviceError
from pumice.host import heap
from pumice.runtime.device import Device, backend_of
from pumice.runtime.remote import protocol
from pumice.runtime.remote.protocol import Kind
from pumice.version import VERSION

_VISITORS = 32
"""Connections beside the clients: those that ask for the status, or have yet to say."""


def _program_name(pid: int) -> str | None:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return None


class Server:
    def __init__(
        self, device: Device, *, strict: bool, client_memory: int, max_clients: int
    ) -> None:
        self._backend = backend_of(device)
        self._client_memory, self._max_clients = client_memory, max_clients
        self._about = {
            "name": device.name,
            "description": device.describe(),
            "emulated": device.emulated,
            "strict": strict and device.emulated,
            "cores": device.cores,
        }
        self._limits = {"client_memory": client_memory, "max_clients": max_clients}
        self._store, self._turns = Store(self._backend), Turns()
        self._sessions: dict[Session, threading.Thread] = {}
        self._admission = threading.Lock()
        self._started = time.monotonic()
        self._stopping = False
        self._signalled, self._wakeup = socket.socketpair()
        self._backend.zones.forget = self._forget

    def serve(self, listener: socket.socket, ready: Callable[[], None]) -> None:
        """Takes over the process until a signal, then answers the requests in hand.

        Raises `DeviceError` if the device has stopped for good, so that a restart can reopen it.
        """
        warnings.showwarning = pass_on
        warnings.filterwarnings("always", category=RuntimeWarning, module="pumice")
        sys.setswitchinterval(0.001)  # a short call needs the GIL while another client compiles
        gc.freeze()  # so that collecting after each client is quick
        signalled, wakeup = self._signalled, self._wakeup
        with signalled, wakeup:
            wakeup.setblocking(False)
            listener.setblocking(False)
            signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, self._on_signal)
            try:
                ready()
                while signalled not in select.select([listener, signalled], [], [])[0]:
                    self._accept(listener)
            finally:
                signal.set_wakeup_fd(-1)
                self._stopping = True
                listener.close()
                self._drain()
        if self._wedged:
            raise DeviceError(self._wedged)

    @property
    def _wedged(self) -> str:
        return self._backend.driver.stopped if self._backend.driver else ""

    def _stop_if_wedged(self) -> None:
        if self._wedged:
            with suppress(OSError):
                self._wakeup.send(b"!")

    def _on_signal(self, *_: object) -> None:
        """The first only wakes `serve`. Another ends each call in hand where it next gives way."""
        if self._stopping:
            for session in self._sessions.copy():
                session.shut(socket.SHUT_RDWR)

    def _drain(self) -> None:
        sessions = self._sessions.copy()
        for session in sessions:
            session.shut(socket.SHUT_RD)
        for thread in sessions.values():
            thread.join()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connected, _ = listener.accept()
        except OSError:  # out of descriptors, which a client that leaves will cure
            time.sleep(0.05)
            return
        session = Session(connected, Turn(self._turns))
        if len(self._sessions) < self._max_clients + _VISITORS:
            self._sessions[session] = threading.Thread(target=self._attend, args=(session,))
            try:
                return self._sessions[session].start()
            except RuntimeError:
                del self._sessions[session]
        session.close()

    def _attend(self, session: Session) -> None:
        try:
            with suppress(OSError):  # the client has gone, or reads nothing
                if client := self._greet(session):
                    session.serve(client, self._stop_if_wedged)
        finally:
            client = None
            try:
                self._dismiss(session)
            finally:
                session.close()
                del self._sessions[session]

    def _dismiss(self, session: Session) -> None:
        if not session.client:
            return
        with session.turn:
            try:
                session.client.leave(spare_arrays=self._stopping)
            finally:
                session.client = None
            gc.collect()
        heap.trim()  # glibc would keep what a large client's thread has freed

    def _greet(self, session: Session) -> Client | None:
        try:
            purpose = session.purpose()
            if purpose == "status":
                session.send(Kind.DONE, 0, protocol.to_json(self._status()))
                return None
            if purpose != "device":
                raise ValueError("a greeting asks for the device or the status")
            client = self._admit(session)
        except (TimeoutError, ConnectionError):
            return None
        except Exception as error:
            session.fail(0, error)
            return None
        session.welcome(protocol.to_json(self._about | self._limits), client.region.descriptor)
        return client

    def _admit(self, session: Session) -> Client:
        with self._admission:  # not in a turn, which a long node could delay past the greeting
            if sum(not other.has_left() for other, _ in self._clients()) >= self._max_clients:
                raise DeviceError(
                    f"the daemon has its {self._max_clients} clients already: "
                    "close one, or raise `pumice daemon --max-clients`"
                )
            shared = self._backend, self._store, session.turn
            session.client = Client(*shared, self._client_memory, session.has_left)
            return session.client

    def _clients(self) -> list[tuple[Session, Client]]:
        return [
            (session, client) for session in self._sessions.copy() if (client := session.client)
        ]

    def _forget(self, weight: object) -> None:
        """Comes before a weight moves. A paused run or compile would go on at its old address."""
        assert self._turns.holder
        self._turns.holder.outwait()
        for _, client in self._clients():
            client.forget(weight)

    def _status(self) -> dict[str, Any]:
        """It takes no turn, so it answers while a job hangs."""
        clients = [
            {"pid": session.peer.pid, "uid": session.peer.uid}
            | {"program": _program_name(session.peer.pid), **client.summary()}
            | {"requests": session.requests, "seconds": round(session.turn.seconds, 6)}
            for session, client in self._clients()
        ]
        return {
            "version": VERSION,
            "protocol": protocol.VERSION,
            "pid": os.getpid(),
            "uptime_seconds": round(time.monotonic() - self._started, 3),
            "device": self._about | {"bytes_allocated": self._backend.bytes_allocated},
            "limits": self._limits,
            "weights": self._store.summary(),
            "clients": clients,
        }
