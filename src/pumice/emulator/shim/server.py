"""Serves a backend's nodes as Unix sockets in a private folder. A connection is an open file."""

import errno
import fcntl
import os
import re
import socket
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from pumice.driver.port import LockStep, Port
from pumice.driver.recorder import Recorder
from pumice.emulator.shim.backends import Backend
from pumice.emulator.shim.caller import MESSAGE, Caller, Kind
from pumice.host.library import installed_file

_ROOT = "pumice-root"  # ROOT of shim.h
_CALLS_AT_ONCE = 64
_FLOCK = {
    fcntl.LOCK_SH: LockStep.SHARE,
    fcntl.LOCK_EX: LockStep.OWN,
    fcntl.LOCK_UN: LockStep.RELEASE,
}
# A socket's path holds 107 bytes, and the shim's variables are split at colons and spaces.
_USABLE_FOLDER = re.compile(r"[\w./-]{1,48}", re.ASCII)


class Server:
    """Serves from its creation until `close`. `warn` hears of calls that it could not serve."""

    def __init__(
        self, backend: Backend, recorder: Recorder | None, warn: Callable[[str], None]
    ) -> None:
        self._backend = backend
        self._recorder = recorder
        self._warn = warn
        self._library = installed_file("libpumice_shim.so")
        parent = tempfile.gettempdir()
        self._folder = tempfile.TemporaryDirectory(
            prefix="pumice-", dir=parent if _USABLE_FOLDER.fullmatch(parent) else "/tmp"
        )
        self._root = Path(self._folder.name, _ROOT)
        self._calls = ThreadPoolExecutor(_CALLS_AT_ONCE)
        self._listeners: dict[socket.socket, threading.Thread] = {}
        self._connections: dict[socket.socket, threading.Thread] = {}
        (self._root.parent / self._library.name).symlink_to(self._library)
        for path, contents in backend.files.items():
            self._place(path).write_bytes(contents)
        for path in backend.nodes:
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            listener.bind(str(self._place(path)))
            listener.listen()
            _start(self._listeners, self._accept, listener, path)

    def environment(self, outer: Mapping[str, str]) -> dict[str, str]:
        """`outer`, and what leads a program here. A server further out keeps its other paths."""
        trees = [f"{self._root}{tree}" for tree in self._backend.trees]
        preloads = [outer.get("LD_PRELOAD")]
        if self._library.name not in outer.get("LD_PRELOAD", ""):
            preloads.append(str(self._root.parent / self._library.name))
        return {
            **outer,
            "PUMICE_SHIM": " ".join(filter(None, [*trees, outer.get("PUMICE_SHIM")])),
            "LD_PRELOAD": ":".join(filter(None, preloads)),
        }

    def close(self) -> None:
        """Finishes the calls under way and closes every file. Later calls give ENODEV."""
        for threads in (self._listeners, self._connections):
            for end, thread in list(threads.items()):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
                thread.join()
        self._calls.shutdown()
        self._folder.cleanup()

    def _place(self, path: str) -> Path:
        place = Path(f"{self._root}{path}")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def _accept(self, listener: socket.socket, path: str) -> None:
        with listener, suppress(OSError):
            while True:
                _start(self._connections, self._serve_file, listener.accept()[0], path)

    def _serve_file(self, connection: socket.socket, path: str) -> None:
        with connection, suppress(ConnectionError):
            with _next_call(connection)[0] as channel:
                try:
                    port = self._backend.open(path)
                except OSError as error:
                    Caller(channel).finish(-(error.errno or errno.EIO))
                    return
                driver = self._backend.nodes[path]
                if self._recorder and driver == self._backend.driver:
                    self._recorder.attach(port)
                with suppress(ConnectionError):
                    Caller(channel).finish(0)
            self._serve_calls(connection, port, driver)

    def _serve_calls(self, connection: socket.socket, port: Port, driver: str) -> None:
        """Runs until the last descriptor of the file is closed, in whichever process."""
        running: list[Future[None]] = []
        try:
            while True:
                call = self._calls.submit(self._serve_call, port, driver, *_next_call(connection))
                running = [each for each in (*running, call) if not each.done()]
        finally:
            wait(running)
            if self._recorder:
                self._recorder.detach(port)
            port.close()

    def _serve_call(
        self, port: Port, driver: str, channel: socket.socket, kind: int, first: int, second: int
    ) -> None:
        caller = Caller(channel)
        with channel, suppress(ConnectionError):
            if kind == Kind.MMAP:
                self._mmap(caller, port, first, second)
            elif kind == Kind.FLOCK and first in _FLOCK:
                caller.finish(0 if port.lock(_FLOCK[first]) else -errno.EWOULDBLOCK)
            elif kind == Kind.FLOCK:
                caller.finish(-errno.EINVAL)
            elif self._backend.passes(first):
                result = caller.ioctl(port, driver, first, second)
                if result < 0 and (error := port.diagnosis()):
                    self._warn(f"request {first:#x} failed inside pumice: {error!r}")
                caller.finish(result)
            else:
                self._warn(f"request {first:#x} can't be forwarded to the board")
                caller.finish(-errno.EINVAL)

    def _mmap(self, caller: Caller, port: Port, offset: int, size: int) -> None:
        try:
            mapping = self._backend.share(port, offset, size)
        except OSError as error:
            caller.finish(-(error.errno or errno.EINVAL))
        else:
            caller.finish(not mapping.survives_fork, mapping.offset, [mapping.descriptor])


def _start(
    threads: dict[socket.socket, threading.Thread],
    serve: Callable[[socket.socket, str], None],
    end: socket.socket,
    path: str,
) -> None:
    """Serves a socket on a thread, which is listed in `threads` while it runs."""

    def run() -> None:
        try:
            serve(end, path)
        finally:
            del threads[end]

    thread = threads[end] = threading.Thread(target=run, daemon=True)
    thread.start()


def _next_call(connection: socket.socket) -> tuple[socket.socket, int, int, int]:
    """A call's own channel and its message. Whatever a program writes to the node is ignored."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, MESSAGE.size, 1)
        if not message:
            raise ConnectionResetError
        if descriptors and len(message) == MESSAGE.size:
            kind, first, second = MESSAGE.unpack(message)
            return socket.socket(fileno=descriptors[0]), kind, first, second
        for descriptor in descriptors:
            os.close(descriptor)
