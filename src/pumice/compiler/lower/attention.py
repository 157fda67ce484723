"""Attention over paged keys and values, with memory linear in the context."""

from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.lower.follower import Block, Chunk, Follower
from pumice.compiler.lower.itinerary import SLOTS, Itinerary
from pumice.compiler.lower.page_walk import (
    BLOCK_ROWS,
    PageWalk,
    Queries,
    heads_per_tile,
    product_work,
)
from pumice.compiler.pages import PAGE, Geometry
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.graph.node import Tensor, root
from pumice.graph.op import Work
from pumice.host.call import Traffic
from pumice.host.sizes import ceil_div, cut, even_step, round_up
from pumice.host.types import Precision

NPU_HEAD_DIM = 256
"""The widest head whose product with V is a tile that is reported to run."""


def _block_rows(node: Tensor) -> int:
    """All programs on a cache use one size of block, so that they share its pages' steps."""
    return BLOCK_ROWS if node.op.resource else even_step(node.shape[0], BLOCK_ROWS, 4)


def _blocks(node: Tensor) -> list[Block]:
    skip = node.inputs["k"].shape[0] - node.shape[0]
    parts = cut(range(node.shape[0]), _block_rows(node))
    causal, window = node.op.settings["causal"], node.op.settings["window"]
    return [Block(rows, skip, causal, window) for rows in parts]


def _stages_at_once(node: Tensor) -> bool:
    """Whether the pass that appends to the cache also writes the queries for the NPU."""
    return node.on_npu and bool(node.op.resource) and len(node) <= BLOCK_ROWS


def npu_cost(node: Tensor, target: Target, start: int, count: int) -> Work:
    """Of a run that appends `count` tokens from `start`, without that append."""
    (_, heads, head_dim), kv_heads = node.shape, node.inputs["k"].shape[1]
    profile, group = target.profile, heads // kv_heads
    sharing = heads_per_tile(target.forms(Precision.FLOAT16)[0], group, _block_rows(node))
    rows, dim = sharing * _block_rows(node), round_up(head_dim, 32)
    scores, values = product_work(rows, dim, PAGE), product_work(rows, PAGE, dim)
    cores, tiles = min(len(target.cores), kv_heads), heads // sharing
    most = ceil_div(kv_heads, cores) * group // sharing
    npu_us = sum(profile.job([work] * most, cores)[0] for work in (scores, values))
    pages = [len(block.cursor(start, count)[-1]) for block in _blocks(node)]
    # Each merge but the first reads the sum so far. It leaves one slot's product for the next.
    visits, rereads = sum(pages), sum(max(n - 2, 0) // (SLOTS - 1) for n in pages)
    read = tiles * (visits * scores.output_bytes + (visits + rereads) * values.output_bytes)
    read += 0 if _stages_at_once(node) else 4 * node.size
    jobs = 2 * visits
    return Work(visits * npu_us, read / profile.host_rate, jobs * tiles, jobs * cores, jobs)


def _as_floats(builder: Builder, x: View, scale: float) -> View:
    """Only the chain of a bounded attention takes int8 operands."""
    if x.dtype != np.int8:
        return x
    codes, out = builder.dense(x), builder.temporary(x.shape, np.float32)
    builder.call("dequantize", x=codes.address, scale=scale, out=out.address, count=out.size)
    return out


def lower(builder: Builder, node: Tensor) -> View:
    return _Lowering(builder, node).run() if node.size else builder.result(node)


class _Lowering:
    def __init__(self, builder: Builder, node: Tensor) -> None:
        self.builder, self.node, self.settings = builder, node, node.op.settings
        (rows, self.heads, head_dim), (tokens, kv_heads, _) = node.shape, node.inputs["k"].shape
        cache, geometry = self.settings["cache"], Geometry(1, kv_heads, head_dim)
        self.chunk: Chunk = Follower.chunk(builder, cache, tokens, geometry)
        key = node.on_npu, tokens - rows, self.settings["window"]
        self.chunk.macs[key] += 2 * self.heads * head_dim
        self.layer = int(cache.layer) if cache else 0
        self.fields: dict[str, Any] = {"batch": self.chunk.cell, "layer": self.layer}
        """Those that the kernels `kv_append` and `attention` share."""
        self.fields |= {"kv_heads": kv_heads, "head_dim": head_dim, "skip": tokens - rows}
        self.fields["scale"] = self.settings["scale"]
        self.operands = {name: self._rows(name) for name in "qkv"}
        self.bias: View | None = None
        if "bias" in node.inputs:
            bias = builder.dense(builder.views[node.inputs["bias"]], np.float32)
            self.bias = bias.broadcast((rows, self.heads, tokens))
        self.is_fused = "fused" in self.settings
        self.q = self.operands["q"]
        """The finished queries."""
        if self.is_fused:
            self.q = builder.temporary(self.q.shape, np.float32)

    def _rows(self, name: str) -> View:
        x, scale = self.node.inputs[name], self.settings["v_scale"] if name == "v" else 1
        floats = _as_floats(self.builder, self.builder.views[x], scale)
        return self.builder.rows(floats, x.shape[1] * x.shape[2])

    def _bias_from(self, row: int) -> dict[str, Any]:
        if not self.bias:
            return {}
        down, across, _ = self.bias.strides
        return {"bias": self.bias.at(row), "bias_row_stride": down, "bias_head_stride": across}

    def run(self) -> View:
        builder, node = self.builder, self.node
        out = builder.result(node)
        if node.on_npu:
            self._walk(builder.reshaped(out, self.q.shape))
        else:
            self._append()
        if node.op.resource or not node.on_npu:
            builder.call(
                "attention",
                **self.fields,
                **{name: self.settings[name] for name in ("causal", "window", "cap")},
                **self._bias_from(0),
                q=self.q.address,
                q_stride=self.q.strides[0],
                skips_prompt=node.on_npu,
                rows=len(node),
                heads=self.heads,
                out=out.address,
            )
        return out

    def _append(self, walk: int | None = None, staged_bytes: int = 0) -> None:
        builder, inputs, fields = self.builder, self.node.inputs, dict(self.fields)
        for name, x in self.operands.items():
            fields |= {name: x.address, f"{name}_stride": x.strides[0]}
        read = 4 * sum(x.size for x in self.operands.values())
        written = staged_bytes + 2 * 2 * self.operands["k"].size
        if self.settings.get("takes_sums"):
            sums = builder.waiting[root(inputs["q"])]
            fields |= {"sums": sums.table, "result": sums.result.address}
            read = sums.nbytes
        if self.is_fused:
            for name in self.settings["fused"]:
                fields[name] = builder.dense(builder.views[inputs[name]], np.float32).address
                read += 4 * inputs[name].size
            fields |= {"q_out": self.q.address, "eps": self.settings["eps"]}
            fields["rotary"] = 2 * inputs["cos"].shape[1] if "cos" in inputs else 0
            written += 4 * self.q.size
        call = builder.call(
            "kv_append",
            **fields,
            group=self.heads // fields["kv_heads"],
            one_run=not self.node.op.resource,
            walk=walk,
        )
        call.traffic = Traffic(read, written)

    def _walk(self, out: View) -> None:
        builder, pool, at_once = self.builder, self.chunk.pool, _stages_at_once(self.node)
        settings = (self.settings[name] for name in ("causal", "scale", "window", "cap"))
        queries = Queries(_block_rows(self.node), self.heads, *settings)
        walk = pool.walks[queries] = pool.walks.get(queries) or PageWalk(pool, queries)
        self.chunk.walks.add(walk)
        if not at_once:
            self._append()
        for block in _blocks(self.node):
            itinerary = self.chunk.itineraries.setdefault(block, Itinerary(walk.stops))
            q, own = (x.index(slice(block.rows.start, block.rows.stop)) for x in (self.q, out))
            bias = self._bias_from(block.rows.start)
            begun = walk.begin(builder, q, own, itinerary, stages=not at_once, **bias)
            if at_once:
                self._append(begun.address, walk.staged_bytes)
            walk.visit(builder, self.layer, itinerary)
        builder.families.add(walk.form.family)
        builder.remarks.append(f"at most, over pages of {PAGE} tokens; the softmax is on the CPU")
        builder.remarks.append("the CPU also corrects the rounding of any outliers in the keys")
