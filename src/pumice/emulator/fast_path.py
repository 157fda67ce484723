"""The Python half of csrc/runtime/fast_path.c: it receives ioctls and leaves memos of them."""

import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_int64, c_size_t, c_uint64, c_ulong, c_void_p
from typing import Protocol

from pumice.driver.port import Entry
from pumice.host.call import Call
from pumice.host.library import library

CAPACITY = 1 << 15
"""The tasks that a machine's memos may hold. A sync counts as one."""

library.pm_fast_new.restype = library.pm_fast_main_message.restype = c_void_p
library.pm_fast_free.argtypes = (c_void_p,)
library.pm_fast_key.argtypes = (c_void_p, c_ulong, c_void_p, c_void_p, c_size_t)
library.pm_fast_key.restype = c_size_t
library.pm_fast_update.argtypes = (c_void_p, c_void_p, ctypes.c_int)
library.pm_fast_set_handlers.argtypes = (c_void_p, c_void_p, c_ulong)


def _words(names: str) -> list[tuple[str, type[c_int64]]]:
    return [(name, c_int64) for name in names.split()]


class _Table(ctypes.Structure):
    _fields_ = (
        *_words("bypass domain submits tasks macs bytes_synced"),
        ("nanoseconds", c_int64 * 3),
    )


class _File(ctypes.Structure):
    _fields_ = (("table", c_void_p), ("number", c_int64))


class _Message(ctypes.Structure):
    _fields_ = (("file", c_int64), ("request", c_uint64), ("argument", c_uint64), *_words("result"))


class _Memo(ctypes.Structure):
    _fields_ = _words(
        "next key key_size used domain result buffer_size watches steps watch_count step_count"
        " core tasks macs nanoseconds elapsed status status_address"
    )


def _address(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), c_void_p).value or 0


class Memo:
    """How to serve a request again. `numbers` are the C struct's fields.

    It holds while each of `watches`, an address and what was there, is unchanged, and until one
    of `owners`, the buffers that it touches, is freed.
    """

    def __init__(
        self,
        owners: Iterable[object],
        watches: Sequence[tuple[int, bytes]] = (),
        calls: Sequence[Call] = (),
        **numbers: int,
    ) -> None:
        self.key = b""
        self.owners = list(owners)
        watched = [word for live, seen in watches for word in (live, _address(seen), len(seen))]
        steps = [word for call in calls for word in (call.kernel.address, call.address)]
        arrays = [(c_int64 * len(words))(*words) for words in (watched, steps)]
        self._kept = (watches, calls, arrays)
        self.struct = _Memo(watch_count=len(watches), step_count=len(calls), **numbers)
        self.struct.watches, self.struct.steps = map(ctypes.addressof, arrays)
        self.weight = numbers.get("tasks", 1)


class Server(Protocol):
    """An open file, as the C entry sees it."""

    def serve(self, request: int, argument: int) -> int:
        """Returns the ioctl's result."""

    def fail(self, error: BaseException) -> None:
        """Takes an exception that `serve` raised, or that came before it could start."""


_servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _dispatch(address: int) -> None:
    message = _Message.from_address(address)
    message.result = _servers[message.file].serve(message.request, message.argument)


def _hand_over(address: int, error: BaseException) -> None:
    if server := _servers.get(_Message.from_address(address).file):
        server.fail(error)


def _handle(address: int) -> None:
    try:
        _dispatch(address)
    except BaseException as error:
        _hand_over(address, error)


def _handle_on_main_thread() -> Iterator[None]:
    """`_handle` as a generator, for the thread that takes signals.

    A signal that arrives during C code is raised as Python is entered. For a function that is
    ahead of its `try`, where ctypes would swallow it, while a generator resumes inside.
    """
    while True:
        try:
            while True:
                yield
                _dispatch(library.pm_fast_main_message())
        except GeneratorExit:
            raise
        except BaseException as error:
            _hand_over(library.pm_fast_main_message(), error)


_main_handler = _handle_on_main_thread()
next(_main_handler)
_HANDLERS = (
    ctypes.CFUNCTYPE(None, c_void_p)(_handle),
    ctypes.CFUNCTYPE(None)(_main_handler.__next__),
)
library.pm_fast_set_handlers(*_HANDLERS, threading.main_thread().ident)


class FastPath:
    """One machine's memos. `table` counts what they served, and its `bypass` turns them off."""

    def __init__(self) -> None:
        self._address = library.pm_fast_new()
        if not self._address:
            raise MemoryError
        self.table = _Table.from_address(self._address)
        weakref.finalize(self, library.pm_fast_free, self._address).atexit = False
        self._memos: dict[bytes, Memo] = {}
        self._keys_by_owner: dict[object, set[bytes]] = {}
        self.weight = 0

    def connect(self, server: Server) -> Entry:
        """The C entry of a new open file. It keeps the file alive."""
        file = _File(self._address, next(_numbers))
        _servers[file.number] = server
        entry = Entry(ctypes.cast(library.pm_fast_ioctl, c_void_p), ctypes.addressof(file))
        vars(entry).update(kept=(file, server, self))
        return entry

    def remember(self, context: int, request: int, argument: int, memo: Memo) -> None:
        """Files a memo for a request on the file whose entry has `context`."""
        room = ctypes.create_string_buffer(0)
        size = library.pm_fast_key(context, request, argument, room, 0)
        if not size or memo.weight > CAPACITY:
            return
        room = ctypes.create_string_buffer(size)
        library.pm_fast_key(context, request, argument, room, size)
        key = room.raw
        self._drop(key)
        self._make_room(memo.weight)
        memo.key, memo.struct.domain = key, self.table.domain
        memo.struct.key, memo.struct.key_size = _address(key), size
        self._memos[key] = memo
        self.weight += memo.weight
        for owner in memo.owners:
            self._keys_by_owner.setdefault(owner, set()).add(key)
        library.pm_fast_update(self._address, ctypes.byref(memo.struct), True)

    def forget(self, owner: object) -> None:
        """Drops the memos that depend on `owner`, once none of them is running."""
        for key in self._keys_by_owner.pop(owner, ()):
            self._drop(key)

    def _drop(self, key: bytes) -> None:
        if memo := self._memos.get(key):
            library.pm_fast_update(self._address, ctypes.byref(memo.struct), False)
            del self._memos[key]
            self.weight -= memo.weight
            for owner in memo.owners:
                self._keys_by_owner.get(owner, set()).discard(key)

    def _make_room(self, weight: int) -> None:
        """Drops the oldest memos. One that was used since its last turn goes to the back."""
        while self.weight + weight > CAPACITY:
            key, memo = next(iter(self._memos.items()))
            if memo.struct.used:
                memo.struct.used = 0
                self._memos[key] = self._memos.pop(key)
            else:
                self._drop(key)
