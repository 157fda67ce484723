"""Keys and values in fixed pages of tokens, each page already in the NPU's weight layout.

A head's page is two packed fp16 weights, keys [D, PAGE] and values [PAGE, D], and a power-of-two
scale for each token's key and value. Unused tokens are zero, so junk never meets a product.
What fp16 can't carry of a page goes into its notes, which `csrc/kernels/pages.h` describes.
"""

import mmap
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pumice.compiler.backend import Backend
from pumice.driver.base import Buffer, Role
from pumice.errors import OutOfMemoryError
from pumice.host.call import Call
from pumice.host.program import Loop, Program, Step
from pumice.host.sizes import ceil_div, round_up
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


class Pages:
    """Programs read the cells here by address, so one program serves every position.

    With `scratch` the pages belong to one cached program, and count toward the bound on scratch.
    """

    def __init__(
        self, backend: Backend, layers: int, heads: int, head_dim: int, *, scratch: bool = False
    ) -> None:
        self.backend = backend
        self._scratch = scratch
        self.layers, self.heads, self.head_dim = layers, heads, head_dim
        self.padded_dim = round_up(head_dim, 32)
        self.matrix_bytes = 2 * PAGE * self.padded_dim
        self.count = 0
        self.cursor = np.zeros(4, np.int64)
        """The first token and the count of this run, its last page + 1, and the next run's page."""
        self.unsynced = np.zeros(layers, np.int64)
        """Each layer's first page with writes that the NPU may not see."""
        self.tables = np.zeros(layers, np.int64)
        """The address of each layer's `pm_page` table."""
        self.walks: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        """The NPU's steps over these pages, by the queries that they serve. Programs hold them."""
        self._flushes: dict[int, Loop] = {}
        self._entries = np.zeros((layers, 0, heads, 4), np.int64)
        self._places: dict[tuple[int, int, int], tuple[Buffer, int]] = {}
        self._beside: list[Array] = []

    @property
    def nbytes(self) -> int:
        return self.count * self.layers * self.heads * (2 * self.matrix_bytes + 8 * PAGE)

    def allocate(self, size: int, window: int, role: Role) -> Buffer:
        if self._scratch:
            return self.backend.scratch(size, window, role, slot=object())
        return self.backend.allocate(size, window, role)

    def hand(self, head: int) -> int:
        """Which of the target's cores serves a head."""
        return head % len(self.backend.target.cores)

    def locate(self, layer: int, page: int, head: int) -> tuple[Buffer, int]:
        """Where a head's keys start. Its values follow them."""
        return self._places[layer, page, head]

    def point_at(self, start: int, count: int) -> None:
        """Makes room for `count` tokens from `start`, and tells programs to append them."""
        stop = start + count
        while self.count < ceil_div(stop, PAGE):
            self._grow()
        self.cursor[:] = (start, count, ceil_div(stop, PAGE), stop // PAGE)

    def flush_steps(self, layer: int) -> list[Step]:
        """Shows the NPU the pages of a layer that were written since it last saw them."""
        first = self.unsynced[layer:]
        loop = self._flushes.setdefault(layer, Loop(first.ctypes.data, self.cursor[2:].ctypes.data))
        self._extend(layer)
        return [loop, Call("copy_bytes", x=self.cursor[3:], out=first, size=first.itemsize)]

    def extend(self) -> None:
        """Lets the steps of `flush_steps` reach the pages that have come since."""
        for layer in self._flushes:
            self._extend(layer)

    def _extend(self, layer: int) -> None:
        loop = self._flushes[layer]
        for page in range(len(loop.bodies), self.count):
            buffers = dict.fromkeys(self.locate(layer, page, head)[0] for head in range(self.heads))
            loop.append(Program([call for b in buffers for call in self.backend.flush(b.span())]))

    def clear(self, start: int, stop: int) -> None:
        """Zeroes the tokens from `start` to the end of the page that holds token `stop` - 1."""
        shape = {"kv_heads": self.heads, "head_dim": self.head_dim}
        calls = [
            Call("kv_clear", pages=self.tables[layer:], page=page, first=first, **shape)
            for page in range(start // PAGE, min(ceil_div(stop, PAGE), self.count))
            for first in (max(0, start - page * PAGE),)
            for layer in range(self.layers)
        ]
        self.will_write(start)
        # It follows failed runs and needs no NPU, so it passes the guard by.
        self.backend.executor.run(Program(calls))

    def will_write(self, start: int) -> None:
        """Takes note that the tokens from `start` on need a sync again."""
        np.minimum(self.unsynced, start // PAGE, out=self.unsynced)

    def _grow(self) -> None:
        by_window: dict[int, list[int]] = {}
        for head in range(self.heads):
            by_window.setdefault(self.backend.window(self.hand(head)), []).append(head)
        scales = np.zeros((self.layers, self.heads, 2, PAGE), np.float32)
        notes = blank_notes((self.layers, self.heads), self.head_dim)
        entries = np.zeros((self.layers, 1, self.heads, 4), np.int64)
        places = {}
        for layer in range(self.layers):
            self.backend.pace(())
            for window, heads in by_window.items():
                size = 2 * self.matrix_bytes
                buffer = self.allocate(len(heads) * size, window, Role.WEIGHT)
                for index, head in enumerate(heads):
                    places[layer, self.count, head] = (buffer, index * size)
                    keys = buffer.address + index * size
                    beside = (x[layer, head].ctypes.data for x in (scales, notes))
                    entries[layer, 0, head] = (keys, keys + self.matrix_bytes, *beside)
        self._places |= places
        self._beside += (scales, notes)
        entries = np.concatenate([self._entries, entries], axis=1)
        tables = [layer.ctypes.data for layer in entries]
        # In one statement, so that Ctrl-C can't leave programs reading freed tables.
        self._entries, self.tables[:], self.count = entries, tables, self.count + 1
