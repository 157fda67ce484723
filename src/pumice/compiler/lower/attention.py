"""Attention over paged keys and values, with memory linear in the context.

On the NPU it goes page by page: QK^T there, the mask and an online softmax on the CPU in fp32, then
the product with V there again. The steps for a page are built when the cache first reaches it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.builder import Builder, table
from pumice.compiler.graph import Tensor
from pumice.compiler.lower.operands import stage
from pumice.compiler.numerics import SCALED
from pumice.compiler.pages import PAGE, Pages
from pumice.compiler.sizes import even_step, round_up
from pumice.compiler.tasks.matmul import Matrix, matmul_task
from pumice.compiler.view import View, shifted
from pumice.driver.base import Buffer, Role
from pumice.host.program import Loop, Program
from pumice.host.types import Piece, Precision

NPU_HEAD_DIM = 256
"""The widest head whose product with V is a tile that is reported to run."""

TILE_ROWS = 256
_ZERO = np.zeros(1, np.int64)


def lower(builder: Builder, node: Tensor, on_npu: bool) -> View:
    if not node.size:
        return builder.result(node)
    views = {name: builder.views[tensor] for name, tensor in node.inputs.items()}
    tokens, kv_heads, head_dim = views["k"].shape
    pages: Pages | None = node.attributes["pages"]
    layer = node.attributes["layer"]
    if pages is None:  # the keys and values of this call alone, written over the last call's
        pages = Pages(builder.backend, 1, kv_heads, head_dim)
        pages.point_at(0, tokens)
        builder.call("fill_bytes", out=pages.unsynced, size=8)
    follower = builder.before_run.setdefault(pages, _Follower(pages))
    assert isinstance(follower, _Follower)
    follower.rows = min(follower.rows, tokens)

    q = builder.rows(views["q"], node.shape[1] * head_dim)
    k, v = (builder.rows(views[name], kv_heads * head_dim) for name in "kv")
    cache: dict[str, Any] = {"pages": pages.tables[layer:], "cursor": pages.cursor}
    cache["kv_heads"] = kv_heads
    builder.call(
        "kv_append",
        **cache,
        k=k.address,
        k_stride=k.strides[0],
        v=v.address,
        v_stride=v.strides[0],
        head_dim=head_dim,
    )
    mask = {"skip": tokens - node.shape[0], "causal": node.attributes["causal"]}
    fields = {**cache, **mask, "scale": node.attributes["scale"]}
    if on_npu:
        follower.on_npu.append(_OnNpu(builder, node, pages, fields))
        return follower.on_npu[-1].run(q)

    follower.cpu_macs_per_token += 2 * node.size
    out = builder.result(node)
    rows, heads, _ = node.shape
    builder.call(
        "attention",
        **fields,
        q=q.address,
        q_stride=q.strides[0],
        rows=rows,
        heads=heads,
        head_dim=head_dim,
        out=out.address,
    )
    return out


class _Stack(NamedTuple):
    """One operand's tiles for the KV heads of one core, head after head."""

    tile: Matrix
    buffer: Buffer
    tiles_per_head: int

    def offset(self, slot: int, tile: int = 0) -> int:
        return (slot * self.tiles_per_head + tile) * self.tile.nbytes

    def piece(self, slot: int, tile: int = 0) -> Piece:
        return self.tile.piece(self.buffer.address + self.offset(slot, tile))


class _Hand(NamedTuple):
    """A core's KV heads, and its scratch for the four matrices of the two products."""

    number: int
    heads: list[int]
    queries: _Stack
    scores: _Stack
    weights: _Stack
    products: _Stack


class _OnNpu:
    def __init__(self, builder: Builder, node: Tensor, pages: Pages, fields: dict[str, Any]):
        self.builder, self.pages, self.fields = builder, pages, fields
        self.layer: int = node.attributes["layer"]
        self.live_rows, heads, self.head_dim = node.shape
        self.group = heads // pages.heads
        self.form = builder.target.forms(Precision.FLOAT16)[0]
        self.tile_rows = even_step(self.live_rows, TILE_ROWS, 4)
        self.rows = round_up(self.live_rows, self.tile_rows)
        self.tiles_per_head = self.group * self.rows // self.tile_rows

        if self.rows == self.live_rows:
            self.out = builder.result(node)
        else:
            self.out = builder.temporary((self.rows, heads, self.head_dim), np.float32)
        self.scales = builder.temporary((heads, self.rows), np.float32)
        self.state = builder.temporary((heads, self.rows, 4), np.float32)
        numbers = dict.fromkeys(map(pages.hand, range(pages.heads)))
        self.hands = [self._hand(number) for number in numbers]

        stop = pages.cursor[2:].ctypes.data
        self.flushes = Loop(pages.unsynced[self.layer :].ctypes.data, stop)
        self.visits = Loop(_ZERO.ctypes.data, stop)

    def _hand(self, number: int) -> _Hand:
        heads = [head for head in range(self.pages.heads) if self.pages.hand(head) == number]
        window = self.builder.backend.window(number)
        form, dim = self.form, self.pages.padded_dim

        def stack(columns: int, role: Role) -> _Stack:
            if role is Role.INPUT:
                tile = Matrix(form.precision, self.tile_rows, columns, form.input_layout)
            else:
                tile = Matrix(form.output, self.tile_rows, columns, form.output_layout)
            size = len(heads) * self.tiles_per_head * tile.nbytes
            return _Stack(tile, self.builder.scratch(size, window, role), self.tiles_per_head)

        queries, scores = stack(dim, Role.INPUT), stack(PAGE, Role.OUTPUT)
        weights, products = stack(PAGE, Role.INPUT), stack(dim, Role.OUTPUT)
        return _Hand(number, heads, queries, scores, weights, products)

    def run(self, q: View) -> View:
        builder, pages = self.builder, self.pages
        for hand in self.hands:
            self._stage_queries(hand, q)
        builder.steps.append(self.flushes)
        builder.call("copy_bytes", x=pages.cursor[3:], out=pages.unsynced[self.layer :], size=8)
        builder.steps.append(self.visits)

        self.extend()
        builder.families.add(self.form.family)
        builder.remarks.append(f"for each page of {PAGE} tokens; the softmax is on the CPU")
        return self.out.index((slice(self.live_rows),))

    def _stage_queries(self, hand: _Hand, q: View) -> None:
        for slot, kv_head in enumerate(hand.heads):
            for member in range(self.group):
                head = kv_head * self.group + member
                x = q._replace(address=q.at(0, head * self.head_dim))
                x = x._replace(shape=(self.live_rows, self.head_dim))
                piece = hand.queries.piece(slot, member * self.rows // self.tile_rows)
                scales = self.scales.at(head)
                stage(self.builder, x, SCALED, [piece], self.rows, scales=scales, measure=1)
        self.builder.flush(hand.queries.buffer.span(0, hand.queries.offset(len(hand.heads))))

    def extend(self) -> None:
        """Builds the steps of the pages that the cache has gained."""
        for page in range(len(self.visits.bodies), self.pages.count):
            with self.builder.aside() as visit:
                for hand in self.hands:
                    self._multiply(hand, page, hand.queries, hand.scores, 0)
                for hand in self.hands:
                    self._softmax(hand, page)
                    self._multiply(hand, page, hand.weights, hand.products, self.pages.matrix_bytes)
                for hand in self.hands:
                    self._accumulate(hand, page)
            with self.builder.aside() as flush:
                places = (self.pages.locate(self.layer, page, h) for h in range(self.pages.heads))
                for buffer in dict.fromkeys(buffer for buffer, _ in places):
                    self.builder.flush(buffer.span())
            self.flushes.append(Program(flush))
            self.visits.append(Program(visit))

    def _multiply(self, hand: _Hand, page: int, a: _Stack, c: _Stack, matrix: int) -> None:
        tasks, reads = [], [a.buffer]
        for slot, head in enumerate(hand.heads):
            buffer, offset = self.pages.locate(self.layer, page, head)
            reads.append(buffer)
            tasks += [
                matmul_task(
                    a.tile,
                    c.tile,
                    self.builder.target.driver,
                    features=a.buffer.iova + a.offset(slot, tile),
                    weights=buffer.iova + offset + matrix,
                    output=c.buffer.iova + c.offset(slot, tile),
                )
                for tile in range(self.tiles_per_head)
            ]
        results = [c.buffer.span(0, c.offset(len(hand.heads)))]
        macs = len(hand.heads) * self.group * self.live_rows * self.head_dim * PAGE
        self.builder.post(hand.number, tasks, reads=reads, results=results, macs=macs)

    def _softmax(self, hand: _Hand, page: int) -> None:
        self.builder.wait(hand.number)
        for slot, head in enumerate(hand.heads):
            self.builder.call(
                "softmax_page",
                **self.fields,
                page=page,
                head=head,
                rows=self.rows,
                group=self.group,
                padded_rows=self.group * self.rows,
                q_scales=self.scales.at(head * self.group),
                scores=table([hand.scores.piece(slot)]),
                weights=table([hand.weights.piece(slot)]),
                state=self.state.at(head * self.group),
            )
        self.builder.flush(hand.weights.buffer.span(0, hand.weights.offset(len(hand.heads))))

    def _accumulate(self, hand: _Hand, page: int) -> None:
        self.builder.wait(hand.number)
        for slot, head in enumerate(hand.heads):
            self.builder.call(
                "attend_page",
                cursor=self.pages.cursor,
                skip=self.fields["skip"],
                page=page,
                rows=self.rows,
                group=self.group,
                head_dim=self.head_dim,
                products=table([hand.products.piece(slot)]),
                state=self.state.at(head * self.group),
                out=shifted(self.out.address, head * self.group * self.out.strides[1]),
                out_stride=self.out.strides[0],
            )


class _Follower:
    """Brings a program's attention nodes up to date with their cache, before each run."""

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._built = pages.count
        self.on_npu: list[_OnNpu] = []
        self.cpu_macs_per_token = 0
        self.rows = math.inf

    def __call__(self) -> None:
        pages = self._pages
        start, count = pages.cursor[:2].tolist()
        if not 0 < count <= self.rows:
            raise ValueError(
                "attention: call the function inside `with cache.appending(count)`, "
                f"with a count from 1 to its {self.rows} rows"
            )
        if self._built < pages.count:
            for node in self.on_npu:
                node.extend()
            self._built = pages.count
        pages.backend.varying_cpu_macs += self.cpu_macs_per_token * (start + count)
