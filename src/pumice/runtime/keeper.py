"""Keeps the values of device arrays when their memory goes: at `close`, and in a forked child.

In both cases, zeroed pages of this process's own take the place of the device's memory, at the same
addresses. So pumice copies the values beforehand and writes them back afterwards, and every view of
an array stays right.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from pumice.driver.base import Buffer
from pumice.driver.linux import is_lost
from pumice.host.types import Array
from pumice.runtime.site import Site

_Copies = list[tuple[Array, Array]]
_Memories = weakref.WeakValueDictionary[int, Array]


def _copies(memories: _Memories) -> _Copies:
    return [(data, data.copy()) for ref in memories.valuerefs() if (data := ref()) is not None]


class Keeper:
    """Knows the memory of one device's arrays, for as long as any view of it lives."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._all = _Memories()
        self._lent = _Memories()
        _KEEPERS.add(self)

    def add(self, buffer: Buffer) -> None:
        if self._site.maps_arrays:
            self._all[id(buffer.data)] = buffer.data

    def has_any(self) -> bool:
        return bool(self._all)

    def lend(self, buffer: Buffer) -> None:
        """Takes note that NumPy arrays look at the buffer. A forked child can read only those."""
        if id(buffer.data) in self._all and id(buffer.data) not in self._lent:
            self._lent[id(buffer.data)] = buffer.data
            weakref.finalize(buffer.data, id, self)  # holds this, even if the device is dropped

    @contextmanager
    def keeping_values(self) -> Iterator[None]:
        """Close the site inside this."""
        copies = _copies(self._all)
        try:
            yield
        finally:
            self._restore(copies)

    def _restore(self, copies: _Copies) -> None:
        _KEEPERS.discard(self)
        self._site.unshare()
        while copies:
            data, values = copies.pop()
            if not is_lost(data.ctypes.data):
                data[...] = values


_KEEPERS: weakref.WeakSet[Keeper] = weakref.WeakSet()
_forking: dict[int, list[tuple[Keeper, _Copies]]] = {}
"""The copies that each thread made for the child that it is forking."""


def _before_fork() -> None:
    _forking[threading.get_ident()] = [(keeper, _copies(keeper._lent)) for keeper in list(_KEEPERS)]


def _in_parent() -> None:
    _forking.pop(threading.get_ident(), None)


def _in_child() -> None:
    for keeper, copies in _forking.pop(threading.get_ident(), ()):
        keeper._restore(copies)
    _forking.clear()


# After the hook of `driver.linux`, which gives the child its zeroed pages.
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
