"""Attention over paged keys and values, with memory linear in the context."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.lower.page_walk import BLOCK_ROWS, PageWalk, Queries, heads_per_tile
from pumice.compiler.pages import PAGE, Entry, Geometry, PagePool, first_page
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.graph.node import Tensor
from pumice.graph.op import Work
from pumice.host.program import Each, Program
from pumice.host.sizes import ceil_div, cut, even_step, round_up
from pumice.host.types import Array, Precision
from pumice.isa.geometry import Workload

NPU_HEAD_DIM = 256
"""The widest head whose product with V is a tile that is reported to run."""


def _cached(node: Tensor) -> Any:
    return node.op.resource


def _layer(node: Tensor) -> int:
    return int(cache.layer) if (cache := node.op.settings["cache"]) else 0


def _block_rows(node: Tensor) -> int:
    """All programs on a cache use one size of block, so that they share its pages' steps."""
    return BLOCK_ROWS if _cached(node) else even_step(node.shape[0], BLOCK_ROWS, 4)


class _Block(NamedTuple):
    """Some rows of q. `skip` is how many more tokens than queries a run appends."""

    rows: range
    skip: int
    causal: bool
    window: int

    def cursor(self, start: int, count: int) -> tuple[int, int, range]:
        """Its position, live rows and pages, in a run that appends `count` tokens from `start`.

        The position counts from the first of those pages.
        """
        live = len(range(count - self.skip)[self.rows.start : self.rows.stop])
        # A block sees the tokens up to its own end, which without a mask is the last token.
        end = start + (self.skip + self.rows.start + live if self.causal else count)
        first = first_page(end - live, self.window)
        return end - live - first * PAGE, live, range(first, ceil_div(end, PAGE) if live else 0)


def _blocks(node: Tensor) -> list[_Block]:
    skip = node.inputs["k"].shape[0] - node.shape[0]
    parts = cut(range(node.shape[0]), _block_rows(node))
    causal, window = node.op.settings["causal"], node.op.settings["window"]
    return [_Block(rows, skip, causal, window) for rows in parts]


def npu_cost(node: Tensor, target: Target, start: int, count: int) -> Work:
    """Of a run that appends `count` tokens from `start`."""
    (_, heads, head_dim), kv_heads = node.shape, node.inputs["k"].shape[1]
    profile, fp16, group = target.profile, Precision.FLOAT16, heads // kv_heads
    sharing = heads_per_tile(target.forms(fp16)[0], group, _block_rows(node))
    rows, dim = sharing * _block_rows(node), round_up(head_dim, 32)
    scores = Workload(fp16, rows * dim * PAGE, 2 * rows * dim, 2 * dim * PAGE, 4 * rows * PAGE)
    values = Workload(fp16, rows * dim * PAGE, 2 * rows * PAGE, 2 * dim * PAGE, 4 * rows * dim)
    cores, tiles = min(len(target.cores), kv_heads), heads // sharing
    pair_us = profile.task(scores, cores) + profile.task(values, cores)
    npu_us = 2 * profile.submit_us + pair_us * ceil_div(kv_heads, cores) * group / sharing
    cpu_us = tiles * (scores.output_bytes + values.output_bytes) / profile.host_rate
    visits = sum(len(block.cursor(start, count)[-1]) for block in _blocks(node))
    return Work(
        visits * npu_us, visits * cpu_us, 2 * visits * tiles, 2 * visits * cores, 2 * visits
    )


class Follower:
    """Brings a program's nodes up to date with their pool and its batch, before each run."""

    def __init__(self, pool: PagePool) -> None:
        self.pool, self._built, self._rows = pool, len(pool.pages), math.inf
        self.walks: set[PageWalk] = set()
        self.cursors: dict[_Block, Array] = {}
        """`PageWalk.cursor`, then a `pm_list` whose count is whether the block has live rows."""
        self.macs: Counter[tuple[bool, int, int]] = Counter()
        """For one query and token, by whether they are on the NPU, by `skip` and by window."""

    @staticmethod
    def of(builder: Builder, pool: PagePool | None, rows: int, geometry: Geometry) -> "Follower":
        """Without a pool, a node's rows are a whole sequence, written over the last call's."""
        if pool is None:
            pool = PagePool(builder.backend, geometry, scratch=True)
            pool.grow(ceil_div(rows, PAGE) if geometry.layers else 0)
            pool.batch = [Entry(0, rows, range(len(pool.pages)))]
        follower = builder.before_run.setdefault(pool, Follower(pool))
        assert isinstance(follower, Follower)
        follower._rows = min(follower._rows, rows)
        return follower

    def __call__(self) -> None:
        pool, batch = self.pool, self.pool.batch
        if not 0 < sum(entry.rows for entry in batch) <= self._rows:
            raise ValueError(
                "attention: call the function inside `with cache.appending(count)`, "
                f"with a count from 1 to its {self._rows} rows"
            )
        if self.walks and any(entry.suits_npu for entry in batch[1:]):
            raise ValueError("attention: on the NPU, only a batch's first entry may be a prompt")
        pool.lay_out()
        if self._built < len(pool.pages):
            for walk in self.walks:
                walk.extend()
            self._built = len(pool.pages)
        start, count, pages, *_ = batch[0]
        self._numbers = np.array(pages if self.walks else (), np.int64)
        for block, cursor in self.cursors.items():
            position, live, seen = block.cursor(start, count if batch[0].suits_npu else 0)
            numbers = self._numbers.ctypes.data + self._numbers.itemsize * seen.start
            cursor[:] = (position, live, numbers, len(seen), 0, 0, live > 0, 0)
        for (on_npu, skip, window), macs in self.macs.items():
            for entry in batch:
                end = entry.start + entry.rows
                work = macs * (entry.rows - skip) * min(end, window or end)
                pool.backend.varying_macs[on_npu and entry.suits_npu] += work


def _as_floats(builder: Builder, x: View, scale: float) -> View:
    """Only the chain of a bounded attention takes int8 operands."""
    if x.dtype != np.int8:
        return x
    codes, out = builder.dense(x), builder.temporary(x.shape, np.float32)
    builder.call("dequantize", x=codes.address, scale=scale, out=out.address, count=out.size)
    return out


def lower(builder: Builder, node: Tensor) -> View:
    if not node.size:
        return builder.result(node)
    on_npu, scales = node.on_npu, {"q": 1, "k": 1, "v": node.op.settings["v_scale"]}
    views = {n: _as_floats(builder, builder.views[x], scales[n]) for n, x in node.inputs.items()}
    (rows, heads, head_dim), (tokens, kv_heads, _) = node.shape, views["k"].shape
    follower = Follower.of(builder, _cached(node), tokens, Geometry(1, kv_heads, head_dim))
    follower.macs[on_npu, tokens - rows, node.op.settings["window"]] += 2 * heads * head_dim

    q = builder.rows(views["q"], heads * head_dim)
    k, v = (builder.rows(views[name], kv_heads * head_dim) for name in "kv")
    cache: dict[str, Any] = {"kv_heads": kv_heads, "head_dim": head_dim, "layer": _layer(node)}
    cache["batch"] = follower.pool.cell
    queries: dict[str, Any] = {"q": q.address, "q_stride": q.strides[0], "skip": tokens - rows}
    queries["scale"] = node.op.settings["scale"]
    builder.call(
        "kv_append",
        **cache,
        **queries,
        k=k.address,
        k_stride=k.strides[0],
        v=v.address,
        v_stride=v.strides[0],
        group=heads // kv_heads,
        one_run=_cached(node) is None,
    )
    out = builder.result(node)
    if on_npu:
        _walk_blocks(builder, node, follower, q, out)
        if not _cached(node):
            return out
    builder.call(
        "attention",
        **cache,
        **queries,
        skips_prompt=on_npu,
        **{name: node.op.settings[name] for name in ("causal", "window", "cap")},
        rows=rows,
        heads=heads,
        out=out.address,
    )
    return out


def _walk_blocks(builder: Builder, node: Tensor, follower: Follower, q: View, out: View) -> None:
    settings = (node.op.settings[name] for name in ("causal", "scale", "window", "cap"))
    queries = Queries(_block_rows(node), node.shape[1], *settings)
    layer, pool = _layer(node), follower.pool
    walk = pool.walks[queries] = pool.walks.get(queries) or PageWalk(pool, queries)
    follower.walks.add(walk)
    for block in _blocks(node):
        cursor = follower.cursors.setdefault(block, np.zeros(8, np.int64))
        part = slice(block.rows.start, block.rows.stop)
        with builder.aside() as steps:
            walk.emit(builder, layer, q.index(part), cursor)
            builder.copy(walk.out.index(slice(len(block.rows))), out.index(part))
        builder.steps.append(Each(cursor[5:], Program(steps)))
    builder.families.add(walk.form.family)
    builder.remarks.append(f"at most, over pages of {PAGE} tokens; the softmax is on the CPU")
    builder.remarks.append("the CPU also corrects the rounding of any outliers in the keys")
