"""Strict mode's CPU cache: a buffer has two copies, and only syncs move lines between them.

A third copy holds what the CPU saw at each line's last sync, so a line that differs from it is
dirty. What the NPU changes is poisoned in the CPU's copy until it is invalidated. That makes a
stale read plainly wrong, and lets any later CPU write show as dirty, even one of the old value.
"""

import mmap
from contextlib import suppress

import numpy as np

from pumice.driver.abi import CACHE_LINE
from pumice.host.sizes import ceil_div
from pumice.host.types import Array

_WORDS = CACHE_LINE // 8
_POISON = np.uint64(0x7FD5_7FD5_7FD5_7FD5)  # NaN as fp16, bf16 and fp32


def lines_of(offset: int, size: int) -> slice:
    """The lines that hold some bytes."""
    return slice(offset // CACHE_LINE, ceil_div(offset + size, CACHE_LINE))


def anonymous_pages(size: int, *, huge: bool) -> mmap.mmap:
    """Zeros that take no memory until written. Huge pages make comparing them nearly free."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge:
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _as_lines(data: Array | mmap.mmap) -> Array:
    return np.frombuffer(data, np.uint64).reshape(-1, _WORDS)


def _any_in_line(flags: Array) -> Array:
    """A line's eight flags are read as one word."""
    return flags.view(np.uint64)[:, 0].astype(bool)


def _numbers(flags: Array, lines: slice) -> Array:
    numbers: Array = np.flatnonzero(flags) + lines.start
    return numbers


class Cache:
    """The copies of one buffer. With `dirty`, the zeros that it starts with aren't written back."""

    def __init__(self, cpu: Array, *, dirty: bool) -> None:
        self._cpu = _as_lines(cpu)
        self.device = _as_lines(anonymous_pages(cpu.size, huge=True))
        self._synced = _as_lines(anonymous_pages(cpu.size, huge=True))
        self._never_cleaned = np.full(len(self._cpu), dirty)
        self._stale = np.zeros(len(self._cpu), bool)

    def dirty(self, lines: slice) -> Array:
        """The numbers of the lines that the CPU wrote and has not written back."""
        return _numbers(self._written(lines) | self._never_cleaned[lines], lines)

    def write_back(self, lines: slice) -> Array:
        """Gives the NPU the dirty lines, and returns their numbers."""
        written = _numbers(self._written(lines), lines)
        overwritten = _numbers(self._never_cleaned[lines] & self._stale[lines], lines)
        for moved in (written, overwritten):
            run = _as_run(moved)
            self._synced[run] = self._cpu[run]
            self.device[run] = self._synced[run]
            self._stale[run] = False
        self._never_cleaned[lines] = False
        return written

    def invalidate(self, lines: slice) -> Array:
        """Gives the CPU what is in memory. Returns the numbers of the dirty lines thus lost."""
        lost = self.dirty(lines)
        for moved in (lost, _numbers(self._stale[lines], lines)):
            run = _as_run(moved)
            self._cpu[run] = self._synced[run] = self.device[run]
        self._stale[lines] = self._never_cleaned[lines] = False
        return lost

    def note_device_write(self, lines: slice) -> Array:
        """Poisons the CPU's view of the NPU's results. Dirty lines land on them: returns those."""
        dirty = self.dirty(lines)
        if dirty.size:
            self._stale[dirty] = True
            self.write_back(lines)
        changed = self.device[lines] != self._synced[lines]
        np.copyto(self._cpu[lines], _POISON, where=changed)
        np.copyto(self._synced[lines], _POISON, where=changed)
        self._stale[lines] |= _any_in_line(changed)
        return dirty

    def store(self, offset: int, data: Array) -> None:
        """Writes bytes to every copy, as if they were synced at once."""
        for copy in (self._cpu, self._synced, self.device):
            copy.reshape(-1).view(np.uint8)[offset : offset + data.size] = data

    def _written(self, lines: slice) -> Array:
        return _any_in_line(self._cpu[lines] != self._synced[lines])


def _as_run(numbers: Array) -> Array | slice:
    """Consecutive line numbers as a slice, which copies much faster."""
    if numbers.size and numbers[-1] - numbers[0] == numbers.size - 1:
        return slice(numbers[0], numbers[-1] + 1)
    return numbers
