"""The memory that the daemon shares with one client: one sparse file, which both map once."""

import fcntl
import mmap
import os

import numpy as np

from pumice.errors import OutOfMemoryError
from pumice.host import memfd
from pumice.host.gaps import Gaps
from pumice.host.sizes import round_up
from pumice.host.types import Array

# Linux's, which not every build of Python names.
_ADD_SEALS, _SEAL, _SHRINK, _GROW = 1033, 1, 2, 4
_REMOVE = 9


def whole_pages(size: int) -> int:
    return round_up(max(size, 1), mmap.PAGESIZE)


class Region:
    """The daemon makes the file and seals its size, so no client can make it fault."""

    def __init__(self, size: int) -> None:
        self.size = whole_pages(size)
        self.descriptor, self._map = memfd.mapped("pumice-client", self.size)
        fcntl.fcntl(self.descriptor, _ADD_SEALS, _SEAL | _SHRINK | _GROW)
        self._gaps = Gaps(0, self.size)

    def take(self, size: int) -> tuple[int, Array]:
        """The offset of so many free bytes, and the bytes."""
        needed = whole_pages(size)
        start = self._gaps.take_first(needed)
        if start is None:
            raise OutOfMemoryError(
                f"no room for {size:,} more bytes in the {self.size:,} that a client shares with "
                "the daemon: free some device arrays, or make smaller calls"
            )
        try:
            os.posix_fallocate(self.descriptor, start, needed)
        except OSError:
            self._gaps.give(start, needed)
            raise OutOfMemoryError(f"no memory for a shared buffer of {size:,} bytes") from None
        return start, np.frombuffer(self._map, np.uint8, size, start)

    def give(self, start: int, size: int) -> None:
        """The pages go back to the system, whoever still maps them."""
        self._gaps.give(start, whole_pages(size))
        self._map.madvise(_REMOVE, start, whole_pages(size))

    def close(self) -> None:
        os.close(self.descriptor)
        del self._map  # it is unmapped with its last view
