"""Buffer objects, and the 4 GiB address windows in which the NPU finds them."""

import bisect
import mmap
import os
from dataclasses import dataclass

import numpy as np

from pumice.driver.abi import PAGE
from pumice.emulator.cache import Cache, anonymous_pages
from pumice.host import memfd
from pumice.host.gaps import Gaps
from pumice.host.types import Array


class Pages:
    """Zeroed memory. If it is `shared`, another process can map `descriptor`."""

    def __init__(self, size: int, *, shared: bool, huge: bool) -> None:
        if shared:
            self.descriptor, self.map = memfd.mapped("pumice-buffer", size)
        else:
            self.descriptor, self.map = -1, anonymous_pages(size, huge=huge)
        self.bytes: Array = np.frombuffer(self.map, np.uint8)

    def release(self) -> None:
        """Returns the memory now. Views of it stay valid."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.map.madvise(mmap.MADV_DONTNEED)


@dataclass(eq=False)
class BufferObject:
    """One allocation. It lives while it has a handle or a mapping."""

    window: "Window"
    iova: int
    pages: Pages
    cache: Cache | None
    number: int
    """Never reused on a machine. The mmap offset and rknpu's `obj_addr` derive from it."""
    flags: int = 0
    core_mask: int = 0
    references: int = 1

    def __post_init__(self) -> None:
        self.size = self.pages.bytes.size
        self.device = (
            self.cache.device.reshape(-1).view(np.uint8) if self.cache else self.pages.bytes
        )
        self.device_address: int = self.device.ctypes.data

    def __str__(self) -> str:
        return f"the buffer of {self.size} bytes at {self.iova:#x}"


class Window:
    """The addresses from `low` to `high`, handed out from one end."""

    def __init__(self, low: int, high: int, *, downward: bool) -> None:
        self._downward = downward
        self._gaps = Gaps(low, high)
        self._starts: list[int] = []
        self._buffers: dict[int, BufferObject] = {}

    def search(self, size: int, alignment: int = PAGE) -> int | None:
        """The first address with room, if there is one."""
        for low, high in reversed(self._gaps.free) if self._downward else self._gaps.free:
            start = high - size if self._downward else low + alignment - 1
            start -= start % alignment
            if low <= start and start + size <= high:
                return start
        return None

    def is_free(self, iova: int, size: int) -> bool:
        return any(low <= iova and iova + size <= high for low, high in self._gaps.free)

    def insert(self, buffer: BufferObject) -> None:
        self._gaps.take(buffer.iova, buffer.size)
        self._buffers[buffer.iova] = buffer
        bisect.insort(self._starts, buffer.iova)

    def remove(self, buffer: BufferObject) -> None:
        if self._buffers.get(buffer.iova) is buffer:
            self._starts.remove(buffer.iova)
            del self._buffers[buffer.iova]
            self._gaps.give(buffer.iova, buffer.size)

    def find(self, iova: int) -> BufferObject | None:
        """The buffer that holds an address."""
        index = bisect.bisect_right(self._starts, iova)
        buffer = self._buffers[self._starts[index - 1]] if index else None
        return buffer if buffer and iova < buffer.iova + buffer.size else None
