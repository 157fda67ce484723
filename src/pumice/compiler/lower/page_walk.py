"""Attention's two products on the NPU, for one block of queries, page after page.

For each page the NPU makes QK^T, the CPU masks it and updates an online softmax in fp32, and the
NPU multiplies the weights by V. Tasks hold a page's address, so each page has steps of its own.
They are built once, when the pool gains that page, and serve every program on the pool.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.backend import HOST
from pumice.compiler.builder import Builder, table
from pumice.compiler.families import Form
from pumice.compiler.lower.operands import stage
from pumice.compiler.pages import PAGE, Page, PagePool
from pumice.compiler.tasks.matmul import Matrix, matmul_task
from pumice.compiler.view import View
from pumice.driver.base import Buffer, Role, Span
from pumice.graph.formats import SCALED
from pumice.host.program import Each, Program
from pumice.host.types import Array, Piece, Precision

BLOCK_ROWS = 128
"""Queries in a block: enough to keep the MAC array busy and to repay two submits for each page."""

_STATE_FLOATS = 4  # that the softmax kernels keep for a row


def heads_per_tile(form: Form, group: int, rows: int) -> int:
    """How many of the query heads that share a KV head also share a task."""
    return max(n for n in range(1, group + 1) if group % n == 0 and n * rows <= form.rows)


class Queries(NamedTuple):
    """What the steps of a walk depend on, beside its pages."""

    rows: int
    heads: int
    causal: bool
    scale: float
    window: int
    cap: float


class _Stack(NamedTuple):
    """One operand's tiles for the KV heads of one core, head after head."""

    tile: Matrix
    buffer: Buffer
    tiles_per_head: int

    def offset(self, slot: int, tile: int = 0) -> int:
        return (slot * self.tiles_per_head + tile) * self.tile.nbytes

    def piece(self, slot: int, row: int = 0) -> Piece:
        piece = self.tile.piece(self.buffer.address + self.offset(slot))
        return piece._replace(base=piece.row_address(row))


class _Hand(NamedTuple):
    """A core's KV heads, and its memory for the four matrices of the two products."""

    number: int
    heads: list[int]
    queries: _Stack
    scores: _Stack
    weights: _Stack
    products: _Stack

    def live(self, stack: _Stack) -> Span:
        return stack.buffer.span(0, stack.offset(len(self.heads)))


class PageWalk:
    """`cursor` is the block's position and live rows, then a `pm_list` of the pages it sees."""

    def __init__(self, pool: PagePool, queries: Queries) -> None:
        self._pool, self._queries = pool, queries
        self._builder = Builder(pool.backend)
        self._group = queries.heads // pool.heads
        self.form = pool.backend.target.forms(Precision.FLOAT16)[0]
        self.cursor = np.zeros(5, np.int64)
        self._q = np.zeros(2, np.int64)
        """The address and the stride of the block's queries."""
        self.out = self._floats(queries.rows, queries.heads, pool.head_dim)
        self._scales = self._floats(queries.heads, queries.rows)
        self._state = self._floats(queries.heads, queries.rows, _STATE_FLOATS)
        numbers = dict.fromkeys(map(pool.hand, range(pool.heads)))
        self._hands = [self._hand(number) for number in numbers]
        self._layers: dict[int, Each] = {}

    def _floats(self, *shape: int) -> View:
        buffer = self._pool.allocate(4 * int(np.prod(shape)), HOST, Role.INPUT)
        return View.dense(buffer.address, shape, np.float32, buffer)

    def _hand(self, number: int) -> _Hand:
        pool, form, rows = self._pool, self.form, self._queries.rows
        heads = [head for head in range(pool.heads) if pool.hand(head) == number]
        sharing = heads_per_tile(form, self._group, rows)

        def stack(columns: int, role: Role) -> _Stack:
            if role is Role.INPUT:
                tile = Matrix(form.precision, sharing * rows, columns, form.input_layout)
            else:
                tile = Matrix(form.output, sharing * rows, columns, form.output_layout)
            tiles = self._group // sharing
            size, window = len(heads) * tiles * tile.nbytes, pool.backend.window(number)
            return _Stack(tile, pool.allocate(size, window, role), tiles)

        queries, scores = stack(pool.padded_dim, Role.INPUT), stack(PAGE, Role.OUTPUT)
        weights, products = stack(PAGE, Role.INPUT), stack(pool.padded_dim, Role.OUTPUT)
        return _Hand(number, heads, queries, scores, weights, products)

    def emit(self, builder: Builder, layer: int, q: View, cursor: Array) -> None:
        """Adds the steps that take q [rows, heads * D] over a layer's pages, into `out`."""
        width = self._pool.head_dim
        builder.call("copy_bytes", x=cursor, out=self.cursor, size=self.cursor.nbytes)
        builder.call("point_at_rows", x=q.address, stride=q.strides[0], out=self._q)
        for hand in self._hands:
            for slot, kv_head in enumerate(hand.heads):
                for member in range(self._group):
                    head = kv_head * self._group + member
                    x = q._replace(address=q.at(0, head * width), shape=(q.shape[0], width))
                    pieces = [hand.queries.piece(slot, member * self._queries.rows)]
                    scales = self._scales.at(head)
                    stage(builder, x, SCALED, pieces, self._queries.rows, scales=scales, measure=1)
            builder.flush(hand.live(hand.queries))
        builder.steps.append(self._layers.setdefault(layer, Each(self.cursor[2:])))
        self._extend(layer)

    def extend(self) -> None:
        """Builds the steps of the pages that the pool has gained."""
        for layer in self._layers:
            self._extend(layer)

    def _extend(self, layer: int) -> None:
        each = self._layers[layer]
        for page in self._pool.pages[len(each.bodies) :]:
            each.append(self._body(layer, page))

    def _body(self, layer: int, page: Page) -> Program:
        builder, unsynced = self._builder, page.unsynced[layer]
        with builder.aside() as steps:
            with builder.aside() as sync:
                heads = range(self._pool.heads)
                for buffer in dict.fromkeys(page.places[layer, head][0] for head in heads):
                    builder.flush(buffer.span())
                builder.call("fill_bytes", out=unsynced[1:], size=unsynced.itemsize)
            steps.append(Each(unsynced, Program(sync)))
            for hand in self._hands:
                self._multiply(hand, layer, page, hand.queries, hand.scores)
            for hand in self._hands:
                self._softmax(hand, layer, page)
                self._multiply(hand, layer, page, hand.weights, hand.products)
            for hand in self._hands:
                self._accumulate(hand, layer, page)
        return Program(steps)

    def _multiply(self, hand: _Hand, layer: int, page: Page, a: _Stack, c: _Stack) -> None:
        matrix = 0 if a is hand.queries else self._pool.matrix_bytes
        tasks, reads = [], [a.buffer]
        for slot, head in enumerate(hand.heads):
            buffer, offset = page.places[layer, head]
            reads.append(buffer)
            tasks += [
                matmul_task(
                    a.tile,
                    c.tile,
                    self._builder.target.driver,
                    features=a.buffer.iova + a.offset(slot, tile),
                    weights=buffer.iova + offset + matrix,
                    output=c.buffer.iova + c.offset(slot, tile),
                )
                for tile in range(a.tiles_per_head)
            ]
        self._builder.post(hand.number, tasks, reads=reads, results=[hand.live(c)])

    def _results(
        self, hand: _Hand, layer: int, page: Page
    ) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Waits for a core. Then gives each of its slots and KV heads, with the common fields."""
        self._builder.wait(hand.number)
        fields: dict[str, Any] = {"cursor": self.cursor, "number": self.cursor[4:]}
        fields |= {"head_dim": self._pool.head_dim, "group": self._group}
        fields |= {"rows": self._queries.rows, "causal": self._queries.causal}
        fields["window"] = self._queries.window
        for slot, head in enumerate(hand.heads):
            own = {"page": page.table[layer, head], "state": self._state.at(head * self._group)}
            yield slot, head, own | fields

    def _softmax(self, hand: _Hand, layer: int, page: Page) -> None:
        for slot, head, fields in self._results(hand, layer, page):
            self._builder.call(
                "softmax_page",
                head=head,
                padded_rows=self._group * self._queries.rows,
                scale=self._queries.scale,
                cap=self._queries.cap,
                q=self._q,
                q_scales=self._scales.at(head * self._group),
                scores=table([hand.scores.piece(slot)]),
                weights=table([hand.weights.piece(slot)]),
                **fields,
            )
        self._builder.flush(hand.live(hand.weights))

    def _accumulate(self, hand: _Hand, layer: int, page: Page) -> None:
        for slot, head, fields in self._results(hand, layer, page):
            self._builder.call(
                "attend_page",
                products=table([hand.products.piece(slot)]),
                out=self.out.at(0, head * self._group),
                out_stride=self.out.strides[0],
                **fields,
            )
