"""Keys and values in pages of 256 tokens, each page already in the NPU's weight layout.

A `PagePool` owns numbered pages, and numbered slots for the state of recurrent layers. A program
refers to the pool alone. Before a run, a `Batch` says which pages and slots each sequence has.

A head's page is two packed fp16 weights, keys [D, PAGE] and values [PAGE, D], and a power-of-two
scale for each token's key and value. A page is never cleared: its values are always finite, and
tokens that a query can't see get a weight of exactly zero.
What fp16 can't carry of a page goes into its notes, which `csrc/kernels/pages.h` describes.
"""

import mmap
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from pumice.compiler.backend import HOST, Backend
from pumice.driver.base import Buffer, Role
from pumice.errors import OutOfMemoryError
from pumice.host.call import Call
from pumice.host.sizes import round_up
from pumice.host.types import Array

PAGE = 256

_NOTES_HEAD_BYTES = 6 << 10  # enough for the fields of `page_notes` before its outliers


def blank_notes(shape: tuple[int, ...], head_dim: int) -> Array:
    """The notes of some pages. They take memory only where a kernel writes them."""
    size = _NOTES_HEAD_BYTES + 4 * PAGE * head_dim
    try:
        memory = mmap.mmap(-1, size * int(np.prod(shape)), mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemoryError(f"no memory for a page of a KV cache: {error}") from None
    with suppress(OSError):  # a kernel without huge pages refuses the advice
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(*shape, size)


def first_page(position: int, window: int) -> int:
    """The first that the query at `position` sees. A window of 0 has no end."""
    return max(position + 1 - window, 0) // PAGE if window else 0


class Entry(NamedTuple):
    """A run appends `rows` tokens to a sequence that has `start`, and `pages` that hold them all.

    Only a prompt's attention may run on the NPU, where a run has one prompt at most, as its first
    entry. Other rows go to the CPU one by one, so their results don't depend on the batch.
    """

    start: int
    rows: int
    pages: Sequence[int]
    is_prompt: bool = True
    before: int = 0
    """The slot with its recurrent state. One that was never written holds zeros."""
    after: int = 1
    """The slot that gets the new state. A failed run leaves the old one as it was."""
    is_short: bool = False
    """Such a prompt's attention stays on the CPU, so a run may have many."""

    @property
    def suits_npu(self) -> bool:
        return self.is_prompt and not self.is_short


Batch = Sequence[Entry]
"""The sequences of one run. Their rows follow one another, and any further rows are padding."""


def within(batch: Batch, rows: range) -> Batch:
    """What falls into some rows of a run, if those before them have been computed."""
    parts, row = [], 0
    for entry in batch:
        skipped, end = max(rows.start - row, 0), min(rows.stop - row, entry.rows)
        row += entry.rows
        if skipped < end:
            before = entry.after if skipped else entry.before
            own = entry._replace(start=entry.start + skipped, rows=end - skipped, before=before)
            parts.append(own)
    return parts


class Geometry(NamedTuple):
    layers: int
    heads: int
    head_dim: int
    state_size: int = 0
    """The floats in a slot."""

    @property
    def page_bytes(self) -> int:
        return self.layers * self.heads * PAGE * (4 * round_up(self.head_dim, 32) + 8)


class PagePool:
    """With `scratch` it belongs to one cached program, and counts toward the bound on scratch."""

    def __init__(self, backend: Backend, geometry: Geometry, *, scratch: bool = False) -> None:
        self.backend, self.geometry, self._scratch = backend, geometry, scratch
        self.layers, self.heads, self.head_dim, _ = geometry
        self.padded_dim = round_up(self.head_dim, 32)
        self.matrix_bytes = 2 * PAGE * self.padded_dim
        self.pages: list[Page] = []
        self._slots: dict[int, Buffer] = {}
        self.batch: Batch = ()
        """That of the next run."""
        self.walks: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        """The NPU's steps over the pages, by the queries that they serve. Programs hold them."""

    def allocate(self, size: int, window: int, role: Role) -> Buffer:
        if self._scratch:
            return self.backend.scratch(size, window, role, slot=object())
        return self.backend.allocate(size, window, role)

    def hand(self, head: int) -> int:
        """Which of the target's cores serves a head."""
        return head % len(self.backend.target.cores)

    def grow(self, count: int) -> None:
        """Adds pages of zeros until it has `count`."""
        while len(self.pages) < count:
            self.pages.append(Page(self))

    def copy(self, source: int, target: int) -> None:
        """Gives one page the tokens of another."""
        tables = {"pages": self.pages[source].table, "out": self.pages[target].table}
        Call("kv_copy", count=self.layers * self.heads, head_dim=self.head_dim, **tables).run()

    def lay_out(self, batch: Batch) -> list["array[int]"]:
        """The batch as an array of `pm_sequence`, and then the tables that it points at."""
        words, tables, row = array("q"), [], 0
        for start, rows, pages, is_prompt, *slots, is_short in batch:
            tables.append(array("q", [self.pages[page].address for page in pages]))
            table = tables[-1].buffer_info()[0]
            words.extend((start, rows, row, is_prompt + is_short, table, *map(self._slot, slots)))
            row += rows
        words.extend((0, 0, row, 0, 0, 0, 0))
        return [words, *tables]

    def _slot(self, number: int) -> int:
        """A slot gets its memory when a run first names it."""
        if not self.geometry.state_size:
            return 0
        if number not in self._slots:
            size = round_up(4 * self.geometry.state_size, mmap.PAGESIZE)
            self._slots[number] = self.allocate(size, HOST, Role.INPUT)
        return self._slots[number].address


class Page:
    """The memory of 256 tokens, in every layer and head of a pool."""

    def __init__(self, pool: PagePool) -> None:
        shape = (pool.layers, pool.heads)
        by_window: dict[int, list[int]] = {}
        for head in range(pool.heads):
            by_window.setdefault(pool.backend.window(pool.hand(head)), []).append(head)
        self._beside = np.zeros((*shape, 2, PAGE), np.float32), blank_notes(shape, pool.head_dim)
        self.unsynced = np.zeros((pool.layers, 3), np.int64)
        """A `pm_list` for each layer, whose count is 1 while the NPU may not see a write."""
        self.table = np.zeros((*shape, 5), np.int64)
        """A `pm_page` for each layer and head."""
        self.address: int = self.table.ctypes.data
        self.places: dict[tuple[int, int], tuple[Buffer, int]] = {}
        """Where the keys of a layer and head start. Its values follow them."""
        for layer in range(pool.layers):
            pool.backend.pace(())
            for window, heads in by_window.items():
                size = 2 * pool.matrix_bytes
                buffer = pool.allocate(len(heads) * size, window, Role.WEIGHT)
                for index, head in enumerate(heads):
                    self.places[layer, head] = (buffer, index * size)
                    keys = buffer.address + index * size
                    beside = (*(x[layer, head] for x in self._beside), self.unsynced[layer, 1:])
                    addresses = (x.ctypes.data for x in beside)
                    self.table[layer, head] = (keys, keys + pool.matrix_bytes, *addresses)
