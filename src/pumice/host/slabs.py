"""Zeroed memory in huge pages, for what the CPU streams.

A weight is often smaller than a huge page, so neighbours share them. Each gives its pages back when
its last view goes. Addresses are not used again, and go when all of a slab's arrays have.
"""

import mmap
import weakref
from contextlib import suppress

import numpy as np

from pumice.host.sizes import round_up
from pumice.host.types import Array

_SLAB_BYTES = 64 << 20


def _advise(slab: mmap.mmap, start: int, size: int, *advice: int) -> None:
    for each in advice:
        with suppress(OSError):  # a kernel without huge pages refuses advice about them
            slab.madvise(each, start, size)


class Slabs:
    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0

    def zeros(self, size: int) -> Array:
        """Bytes that start on a page. Raises `OSError` if there is no room."""
        whole = round_up(size, mmap.PAGESIZE)
        if self._slab is None or self._used + whole > len(self._slab):
            slab = mmap.mmap(-1, max(whole, _SLAB_BYTES), mmap.MAP_PRIVATE)
            _advise(slab, 0, len(slab), mmap.MADV_HUGEPAGE)
            self._slab, self._used = slab, 0
        start, self._used = self._used, self._used + whole
        array = np.frombuffer(self._slab, np.uint8, size, start)
        ending = mmap.MADV_NOHUGEPAGE, mmap.MADV_DONTNEED
        weakref.finalize(array, _advise, self._slab, start, whole, *ending).atexit = False
        return array
