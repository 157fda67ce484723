"""Carries out one client's requests. Each public method is one, and runs in the client's turn."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from pumice.compiler.backend import HOST, Backend
from pumice.compiler.pages import PAGE, Geometry, PagePool
from pumice.daemon import fields
from pumice.daemon.graphs import Graph
from pumice.daemon.holdings import Block, Held, Holdings, Weight
from pumice.daemon.ledger import Charge, ClientBackend, Ledger
from pumice.daemon.programs import Built
from pumice.daemon.region import Region, whole_pages
from pumice.daemon.store import Store, identity
from pumice.daemon.turns import Turn
from pumice.errors import DeviceError
from pumice.host.types import named_type
from pumice.isa.encoding import encoded_size
from pumice.isa.task import Task
from pumice.opset.experts import MOST_EXPERTS
from pumice.runtime.context import SCRATCH_BYTES
from pumice.runtime.local import stats_of
from pumice.runtime.remote import protocol

Reply = dict[str, Any] | None

REQUESTS = (
    *("ping", "stats", "close", "free", "allocate", "write_weight", "read_weight"),
    *("pool", "grow", "copy", "compile", "explain"),
)

# Estimates of the Python objects behind each, which also bound how many there can be.
_HANDLE_BYTES, _STEP_BYTES = 4096, 1024


def _kept_bytes(kept: object) -> int:
    if isinstance(kept, Task):
        return encoded_size([kept])
    return kept.nbytes if isinstance(kept, np.ndarray) else 0


class Client:
    """`has_left` tells whether the client has hung up, which ends a long request early."""

    def __init__(
        self, common: Backend, store: Store, turn: Turn, limit: int, has_left: Callable[[], bool]
    ) -> None:
        self._store, self._turn, self._has_left = store, turn, has_left
        self.ledger = Ledger(limit, self._evict)
        self._backend = ClientBackend(common, self.ledger)
        self._backend.pace = self._pace
        self.region = Region(min(limit, protocol.SHARED_BYTES))
        self._holdings = Holdings()
        self._programs: OrderedDict[int, Built] = OrderedDict()
        self._account: Charge | None = None  # of the program in hand

    def ping(self) -> Reply:
        return None

    def stats(self) -> Reply:
        stats = stats_of(self._backend)
        held = sum(block.size for block in self._holdings.all(Block))
        held += sum(weight.stored.resident.nbytes for weight in self._holdings.all(Weight))
        held += stats.bytes_allocated
        return asdict(replace(stats, bytes_allocated=held, retries=self._backend.retries))

    def close(self) -> Reply:
        """Frees everything before the client goes on."""
        self.free([*self._holdings.by_number, *self._programs])
        return self.stats()

    def free(self, handles: Any) -> Reply:
        """A number that names nothing is passed over."""
        numbers = {fields.integer(x, "a handle") for x in fields.typed(handles, list, "handles")}
        self._drop(lambda number, built: number in numbers or not numbers.isdisjoint(built.handles))
        for number in numbers & self._holdings.by_number.keys():
            value = self._holdings.by_number.pop(number).value
            if isinstance(value, Weight):
                self._store.release(value.stored)
            elif isinstance(value, Block):
                self.region.give(value.start, value.size)
        return None

    def allocate(self, handle: Any, size: Any) -> Reply:
        number, size = self._holdings.unused(handle), fields.typed(size, int, "a size")
        charge = Charge(self.ledger, whole_pages(size) + _HANDLE_BYTES)
        start, data = self.region.take(fields.integer(size, "a size"))
        self._holdings.by_number[number] = Held(Block(data, 0, HOST, start), charge)
        return {"offset": start}

    def write_weight(
        self,
        handle: Any,
        mailbox: Any,
        shape: Any,
        dtype: Any,
        quant: Any,
        spread: Any,
        faint: Any = 0,
        experts: Any = 1,
    ) -> Reply:
        """Makes a weight, or updates one."""
        number = fields.integer(handle, "a handle")
        old = self._holdings.get(number, Weight) if number in self._holdings.by_number else None
        depth, columns = fields.integers(shape, "a weight's shape", 0, 2**31 - 1)
        memory, dtype = self._holdings.get(mailbox, Block).data, named_type(dtype)
        count = fields.integer(faint, "a count of faint values")
        shared = protocol.tiles_in(memory, (depth, columns), dtype, quant, count)
        shared = replace(shared, experts=fields.integer(experts, "experts", 1, MOST_EXPERTS))
        before, form = old.stored if old else None, attrgetter("shape", "format", "experts")
        if before and form(shared) != form(before.resident):
            raise ValueError("an update must have its weight's shape and type")
        charge = Charge(self.ledger, shared.nbytes + _HANDLE_BYTES)
        with self._turn.aside():
            tiles = replace(
                shared,
                data=shared.data.copy(),
                scales=shared.scales.copy(),
                faint=shared.faint.copy(),
            )
            key = identity(tiles, fields.typed(spread, bool, "spread"))
        stored = self._store.hold(tiles, key, spread, before)
        if before and stored is not before:  # or its programs would read what is now another's
            self._drop(lambda _, built: number in built.handles)
        self._holdings.by_number[number] = Held(Weight(stored, dtype, quant), charge)
        self._recount([number])
        return {"nbytes": stored.resident.nbytes}

    def read_weight(self, handle: Any, mailbox: Any) -> Reply:
        weight, memory = self._holdings.get(handle, Weight), self._holdings.get(mailbox, Block).data
        resident = weight.stored.resident
        resident.copy_to(protocol.tiles_in(memory, resident.shape, weight.dtype, weight.quant))
        return None

    def pool(self, handle: Any, sizes: Any) -> Reply:
        number = self._holdings.unused(handle)
        geometry = Geometry(*fields.integers(sizes, "a cache's size"))
        fields.integers(sizes[:3], "a cache's size", 1, 1 << 20)
        charge = Charge(self.ledger, _HANDLE_BYTES)
        self._holdings.by_number[number] = Held(PagePool(self._backend, geometry), charge)
        return None

    def grow(self, handle: Any, pages: Any) -> Reply:
        pool, wanted = self._holdings.get(handle, PagePool), fields.integer(pages, "a count")
        parts = pool.layers * pool.heads
        beside = parts * (8 * PAGE + _STEP_BYTES)  # a page's scales and tables
        self.ledger.require((wanted - len(pool.pages)) * (parts * 2 * pool.matrix_bytes + beside))
        while len(pool.pages) < wanted:
            self._backend.zones.with_room(partial(pool.grow, len(pool.pages) + 1))
            self._holdings.by_number[handle].charge.add(beside, spent=True)
            self._pause()
        return None

    def copy(self, handle: Any, pages: Any) -> Reply:
        pool = self._holdings.get(handle, PagePool)
        source, target = fields.integers(pages, "a page", 0, len(pool.pages) - 1)
        pool.copy(source, target)
        return None

    def compile(self, handle: Any, mailbox: Any, offset: Any, size: Any) -> Reply:
        number, memory = fields.integer(handle, "a handle"), self._holdings.get(mailbox, Block).data
        start = fields.integer(offset, "an offset")
        protocol.check_graph_size(0, fields.integer(size, "a size"))
        fields.require_inside(start + size, memory.size)
        self._programs.pop(number, None)
        description = protocol.from_json(memory[start : start + size].tobytes())

        def build() -> Built:
            self._account = Charge(self.ledger, _HANDLE_BYTES + size)
            graph = Graph(description, self._holdings, memory, self._pace, self.ledger.limit)
            return Built(self._backend, graph, self._account)

        try:
            self._programs[number] = built = self._backend.zones.with_room(build)
        finally:
            self._account = None
        while len(self._programs) > 1 and self._backend.scratch_bytes > SCRATCH_BYTES:
            self._evict()
        return {"grown": self._recount(built.handles)[:1024]}

    def explain(self, handle: Any, start: Any) -> Reply:
        """The text from `start` on, as far as a message holds it."""
        built = self._programs.get(fields.integer(handle, "a handle"))
        start = fields.integer(start, "an offset")
        return (
            {"text": built.explanation[start : start + protocol.TEXT_CHARACTERS]} if built else None
        )

    def run(self, words: Sequence[int]) -> bool:
        """Says whether the program was still there."""
        if len(words) < 2:
            raise ValueError("a run names a program and a mailbox")
        mailbox = self._holdings.get(words[1], Block)

        def attempt() -> bool:
            if not (built := self._programs.get(words[0])):
                return False
            self._programs.move_to_end(words[0])
            self._account = built.charge
            built.run(mailbox, words[2:], self._pause)
            return True

        try:
            return self._backend.zones.with_room(attempt)
        finally:
            self._account = None

    def forget(self, weight: object) -> None:
        """As `Zones.forget`."""
        self._drop(lambda _, built: weight is None or id(weight) in built.holds)

    def summary(self) -> dict[str, int]:
        weights = len(self._holdings.all(Weight))
        return {"bytes": self.ledger.used, "weights": weights, "programs": len(self._programs)}

    def leave(self, *, spare_arrays: bool) -> None:
        """With `spare_arrays`, a client that outlives the daemon can still read its own."""
        kept = Block if spare_arrays else ()
        held = self._holdings.by_number.items()
        self.free([number for number, each in held if not isinstance(each.value, kept)])
        self._programs.clear()
        self._backend.executor.close()
        self.region.close()

    def _recount(self, handles: Iterable[int]) -> list[tuple[int, int]]:
        """A program may give a weight a second packing. Returns those that grew, with sizes."""
        grown = []
        for number in handles:
            held = self._holdings.by_number[number]
            if isinstance(held.value, Weight):
                size = held.value.stored.resident.nbytes
                if (more := size + _HANDLE_BYTES - held.charge.size) > 0:
                    held.charge.add(more, spent=True)
                    grown.append((number, size))
        return grown

    def _drop(self, chosen: Callable[[int, Built], bool]) -> None:
        for number in [number for number, built in self._programs.items() if chosen(number, built)]:
            del self._programs[number]

    def _evict(self) -> bool:
        """Drops the least recently used program, unless that is the one in hand."""
        oldest = next(iter(self._programs), None)
        if oldest is None or self._programs[oldest].charge is self._account:
            return False
        del self._programs[oldest]
        return True

    def _pace(self, kept: Iterable[object]) -> None:
        if self._account:
            self._account.add(_STEP_BYTES + sum(map(_kept_bytes, kept)))
        self._pause()

    def _pause(self) -> None:
        if self._turn.pause() and self._has_left():
            raise DeviceError("the client has left")
