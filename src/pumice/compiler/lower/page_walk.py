"""The steps that take a block of queries over pages, with attention's two products on the NPU.

`itinerary.py` gives their order, and `csrc/kernels/walk.c` has the CPU's part. Tasks hold a page's
address, so each page has steps of its own. They are built once, when the pool gains that page, and
serve every program on the pool.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.backend import HOST
from pumice.compiler.builder import Builder
from pumice.compiler.families import Form
from pumice.compiler.lower.itinerary import BANKS, MOST_LATER, SLOTS, Itinerary, Stops
from pumice.compiler.pages import PAGE, Page, PagePool
from pumice.compiler.tasks.matmul import Matrix, matmul_task
from pumice.compiler.view import View
from pumice.driver.base import Buffer, Role, Span
from pumice.host.call import Call, Traffic
from pumice.host.program import Bodies, Each, Program, Wait
from pumice.host.types import Piece, Precision
from pumice.isa.geometry import Workload

BLOCK_ROWS = 128
"""Queries in a block: enough to keep the MAC array busy and to repay two submits for each page."""


def heads_per_tile(form: Form, group: int, rows: int) -> int:
    """How many of the query heads that share a KV head also share a task."""
    return max(n for n in range(1, group + 1) if group % n == 0 and n * rows <= form.rows)


def product_work(rows: int, depth: int, columns: int) -> Workload:
    sizes = 2 * rows * depth, 2 * depth * columns, 4 * rows * columns
    return Workload(Precision.FLOAT16, rows * depth * columns, *sizes)


class Queries(NamedTuple):
    """What the steps of a walk depend on, beside its pages."""

    rows: int
    heads: int
    causal: bool
    scale: float
    window: int
    cap: float


class _Stack(NamedTuple):
    """One matrix's tiles for the KV heads of one core, head after head."""

    tile: Matrix
    buffer: Buffer
    tiles_per_head: int
    heads: range

    def offset(self, index: int, tile: int = 0) -> int:
        return (index * self.tiles_per_head + tile) * self.tile.nbytes

    @property
    def live(self) -> Span:
        return self.buffer.span(0, self.offset(len(self.heads)))


class _Slot(NamedTuple):
    """The memory that a page's steps use. Each field has a stack for each core."""

    scores: list[_Stack]
    weights: list[_Stack]
    products: list[_Stack]


class PageWalk:
    def __init__(self, pool: PagePool, queries: Queries) -> None:
        self._pool, self._queries = pool, queries
        self._builder = Builder(pool.backend)
        self._group = queries.heads // pool.heads
        self.form = pool.backend.target.forms(Precision.FLOAT16)[0]
        cores = len(pool.backend.target.cores)
        self._heads = [range(hand, pool.heads, cores) for hand in range(min(cores, pool.heads))]
        """The KV heads of each core."""
        self.stops = Stops(len(self._heads))
        self._current = np.zeros(1, np.int64)
        self._staged = self._stacks(pool.padded_dim, Role.INPUT)
        self._slots: list[_Slot] = []
        self._layers: dict[int, Bodies] = {}

        rows, shape = queries.heads * queries.rows, (SLOTS, pool.heads)
        self._pieces = {x: np.zeros((*shape, len(Piece._fields)), np.int64) for x in _Slot._fields}
        self._shared: dict[str, Any] = self._pieces | {"pages": np.zeros(shape, np.int64)}
        sizes = {"q_scales": 4, "states": 8, "factors": 8 * SLOTS}
        self._buffers = {x: pool.allocate(n * rows, HOST, Role.INPUT) for x, n in sizes.items()}
        """Memory is counted only while its buffer lives."""
        self._shared |= {name: buffer.data for name, buffer in self._buffers.items()}
        self._shared["queries"] = np.array(self._described(self._staged), np.int64)
        self._common = list(self._common_bodies())

    def _stacks(self, columns: int, role: Role) -> list[_Stack]:
        pool, form, rows = self._pool, self.form, self._queries.rows
        sharing = heads_per_tile(form, self._group, rows)
        if role is Role.INPUT:
            tile = Matrix(form.precision, sharing * rows, columns, form.input_layout)
        else:
            tile = Matrix(form.output, sharing * rows, columns, form.output_layout)
        tiles, stacks = self._group // sharing, []
        for hand, heads in enumerate(self._heads):
            size, window = len(heads) * tiles * tile.nbytes, pool.backend.window(hand)
            stacks.append(_Stack(tile, pool.allocate(size, window, role), tiles, heads))
        return stacks

    def _described(self, stacks: list[_Stack]) -> list[Piece]:
        """Where each KV head's matrix lies."""
        pieces = {
            head: stack.tile.piece(stack.buffer.address + stack.offset(index))
            for stack in stacks
            for index, head in enumerate(stack.heads)
        }
        return [pieces[head] for head in range(self._pool.heads)]

    def _slot(self, number: int) -> _Slot:
        """A slot gets its memory with the first page that uses it."""
        while (new := len(self._slots)) <= number:
            if new < BANKS:
                bank = self._stacks(PAGE, Role.OUTPUT), self._stacks(PAGE, Role.INPUT)
            else:
                bank = self._slots[new % BANKS][:2]
            slot = _Slot(*bank, self._stacks(self._pool.padded_dim, Role.OUTPUT))
            for name, stacks in slot._asdict().items():
                self._pieces[name][new] = self._described(stacks)
            self._slots.append(slot)
        return self._slots[number]

    @property
    def staged_bytes(self) -> int:
        """Of a block's queries, as the NPU reads them."""
        return sum(stack.live.size for stack in self._staged)

    def begin(
        self,
        builder: Builder,
        q: View,
        out: View,
        itinerary: Itinerary,
        *,
        stages: bool,
        **bias: Any,
    ) -> Call:
        """Adds the step that makes a block the current one. q and `out` are [rows, heads * D]."""
        rows, _, causal, scale, window, cap = self._queries
        call = builder.call(
            "begin_walk",
            current=self._current,
            itinerary=itinerary.cells,
            stages=stages,
            q=q.address,
            q_stride=q.strides[0],
            out=out.address,
            out_stride=out.strides[0],
            rows=rows,
            kv_heads=self._pool.heads,
            group=self._group,
            head_dim=self._pool.head_dim,
            causal=causal,
            window=window,
            scale=scale,
            cap=cap,
            **self._shared,
            **bias,
        )
        call.traffic = Traffic(4 * q.size, self.staged_bytes) if stages else None
        return call

    def visit(self, builder: Builder, layer: int, itinerary: Itinerary) -> None:
        """Adds the steps that take the current block, once it is staged, over a layer's pages."""
        bodies = self._layers[layer] = self._layers.get(layer) or Bodies(*self._common)
        builder.steps.append(Each(itinerary.cells, shared=bodies))
        for hand in range(self.stops.hands):  # these tell the daemon that no job is running
            builder.wait(hand)
        self._extend(layer)

    def extend(self) -> None:
        """Builds the steps of the pages that the pool has gained."""
        for layer in self._layers:
            self._extend(layer)

    def _extend(self, layer: int) -> None:
        bodies = self._layers[layer]
        for number, page in enumerate(self._pool.pages):
            if self.stops.score(number) == len(bodies.programs):
                own, hands = (layer, page, number % SLOTS), range(self.stops.hands)
                score = self._body(self._score, *own)
                bodies.extend([score, *(self._body(self._weigh, hand, *own) for hand in hands)])

    def _body(self, add: Callable[..., object], *arguments: object) -> Program:
        with self._builder.aside() as steps:
            add(*arguments)
        return Program(steps)

    def _common_bodies(self) -> Iterator[Program]:
        """Those that come before the pages' own, in the order of `Stops`."""
        backend, pool = self._pool.backend, self._pool
        yield Program([call for stack in self._staged for call in backend.flush(stack.live)])
        for core in backend.target.cores[: self.stops.hands]:
            yield from (Program([Wait(core, later)]) for later in range(MOST_LATER + 1))
        size = 4 * self._queries.heads * self._queries.rows * pool.head_dim
        for count, is_first in np.ndindex(SLOTS, 2):
            call = Call("merge_pages", current=self._current, count=count + 1)
            call.traffic = Traffic((count + 2 - is_first) * size, size)
            yield Program([call])

    def _score(self, layer: int, page: Page, slot: int) -> None:
        builder, unsynced = self._builder, page.unsynced[layer]
        with builder.aside() as sync:
            heads = range(self._pool.heads)
            for buffer in dict.fromkeys(page.places[layer, head][0] for head in heads):
                builder.flush(buffer.span())
            builder.call("fill_bytes", out=unsynced[1:], size=unsynced.itemsize)
        builder.steps.append(Each(unsynced, Program(sync)))
        for hand, scores in enumerate(self._slot(slot).scores):
            self._multiply(hand, layer, page, 0, self._staged[hand], scores)

    def _weigh(self, hand: int, layer: int, page: Page, slot: int) -> None:
        scores, weights, products = (stacks[hand] for stacks in self._slot(slot))
        call = self._builder.call(
            "softmax_page",
            current=self._current,
            page=page.table[layer],
            slot=slot,
            head=hand,
            step=scores.heads.step,
            count=len(scores.heads),
        )
        call.traffic = Traffic(scores.live.size, weights.live.size)
        self._builder.flush(weights.live)
        self._multiply(hand, layer, page, self._pool.matrix_bytes, weights, products)

    def _multiply(
        self, hand: int, layer: int, page: Page, matrix: int, a: _Stack, c: _Stack
    ) -> None:
        """`matrix` is the offset of the keys or of the values, in each head's part of the page."""
        tasks, reads = [], [a.buffer]
        for index, head in enumerate(a.heads):
            buffer, offset = page.places[layer, head]
            reads.append(buffer)
            tasks += [
                matmul_task(
                    a.tile,
                    c.tile,
                    self._builder.target.driver,
                    features=a.buffer.iova + a.offset(index, tile),
                    weights=buffer.iova + offset + matrix,
                    output=c.buffer.iova + c.offset(index, tile),
                )
                for tile in range(a.tiles_per_head)
            ]
        works = [product_work(a.tile.rows, a.tile.columns, c.tile.columns)] * len(tasks)
        self._builder.post(
            hand, tasks, reads=reads, results=[c.live], works=works, busy_cores=self.stops.hands
        )
