"""Buffer objects, and the 4 GiB address windows in which the NPU finds them."""

import bisect
import mmap
import os
from dataclasses import dataclass

import numpy as np

from pumice.driver.abi import PAGE
from pumice.emulator.cache import Cache, anonymous_pages
from pumice.host import memfd
from pumice.host.types import Array


def whole_pages(size: int) -> int:
    return size + -size % PAGE


class Pages:
    """Zeroed memory. If it is `shared`, another process can map `descriptor`."""

    def __init__(self, size: int, *, shared: bool, huge: bool) -> None:
        self.descriptor = -1
        if shared:
            self.descriptor = memfd.create("pumice-buffer")
            try:
                os.ftruncate(self.descriptor, size)
                self.map = mmap.mmap(self.descriptor, size)
            except OSError:
                os.close(self.descriptor)
                raise
        else:
            self.map = anonymous_pages(size, huge=huge)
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
        self._gaps = [(low, high)]
        self._starts: list[int] = []
        self._buffers: dict[int, BufferObject] = {}

    def search(self, size: int, alignment: int = PAGE) -> int | None:
        """The first address with room, if there is one."""
        for low, high in reversed(self._gaps) if self._downward else self._gaps:
            start = high - size if self._downward else low + alignment - 1
            start -= start % alignment
            if low <= start and start + size <= high:
                return start
        return None

    def is_free(self, iova: int, size: int) -> bool:
        return any(low <= iova and iova + size <= high for low, high in self._gaps)

    def insert(self, buffer: BufferObject) -> None:
        start, end = buffer.iova, buffer.iova + buffer.size
        index = bisect.bisect_right(self._gaps, start, key=lambda gap: gap[0]) - 1
        low, high = self._gaps[index]
        self._gaps[index : index + 1] = [(a, b) for a, b in ((low, start), (end, high)) if a < b]
        self._buffers[start] = buffer
        bisect.insort(self._starts, start)

    def remove(self, buffer: BufferObject) -> None:
        low, high = buffer.iova, buffer.iova + buffer.size
        if self._buffers.get(low) is not buffer:
            return
        self._starts.remove(low)
        del self._buffers[low]
        first = last = bisect.bisect_left(self._gaps, (low, high))
        if first and self._gaps[first - 1][1] == low:
            first -= 1
            low = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == high:
            high = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(low, high)]

    def find(self, iova: int) -> BufferObject | None:
        """The buffer that holds an address."""
        index = bisect.bisect_right(self._starts, iova)
        buffer = self._buffers[self._starts[index - 1]] if index else None
        return buffer if buffer and iova < buffer.iova + buffer.size else None
