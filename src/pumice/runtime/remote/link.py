"""What a client holds in the daemon: numbered handles, and memory that both of them map.

The client picks each number before it asks, so Ctrl-C can't make it lose track of one.
"""

import itertools
import mmap
import os
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.backend import HOST
from pumice.driver.base import Buffer
from pumice.driver.linux import map_zeros
from pumice.driver.port import borrow
from pumice.host.sizes import round_up
from pumice.runtime.remote.connection import Connection

_SMALLEST_MAILBOX = 64 << 10
_KEPT_MAILBOX = 32 << 20
_FREED_AT_ONCE = 2048


class Handle:
    """Once it is dropped, the next request first frees what it names."""

    def __init__(self, number: int, dropped: deque[int]) -> None:
        self.number = number
        weakref.finalize(self, dropped.append, number)


@dataclass(eq=False)
class Shared(Buffer):
    """Views of `data` keep it allocated."""

    number: int


class Link:
    def __init__(self) -> None:
        self.connection = connection = Connection("device")
        (descriptor,) = connection.descriptors
        try:
            self._region = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        finally:
            os.close(descriptor)
        self._numbers = itertools.count(1)
        self._dropped: deque[int] = deque()
        self._mailbox: Shared | None = None

    def handle(self) -> Handle:
        return Handle(next(self._numbers), self._dropped)

    def free_dropped(self) -> None:
        while count := min(len(self._dropped), _FREED_AT_ONCE):
            self.connection.request("free", handles=[self._dropped[i] for i in range(count)])
            for _ in range(count):
                self._dropped.popleft()

    def request(self, do: str, **fields: Any) -> dict[str, Any]:
        self.free_dropped()
        return self.connection.request(do, **fields)

    def allocate(self, size: int) -> Shared:
        handle = self.handle()
        offset = self.request("allocate", handle=handle.number, size=size)["offset"]
        owners = handle, self._region, self.connection  # the daemon frees it when that closes
        data = borrow(self._region.ctypes.data + offset, size, owners)
        return Shared(data, 0, HOST, handle.number)

    def mailbox(self, size: int) -> Shared:
        """Memory for one request's arrays. A small one is kept for the next."""
        if self._mailbox and size <= self._mailbox.size:
            return self._mailbox
        if size > _KEPT_MAILBOX:
            return self.allocate(size)
        self._mailbox = None
        self._mailbox = self.allocate(round_up(max(size, 1), _SMALLEST_MAILBOX))
        return self._mailbox

    @property
    def mailbox_bytes(self) -> int:
        return self._mailbox.size if self._mailbox else 0

    def close(self) -> None:
        self.connection.close()
        self._mailbox = None

    def unshare(self) -> None:
        """Puts zeros of this process's own in the place of the shared memory."""
        if self._region.size:
            map_zeros(self._region.ctypes.data, self._region.size)
        self._region = np.zeros(0, np.uint8)
