"""Lets a node read its operands straight from the sums of the rounded product before it.

Usually the CPU collects a product's sums into a float32 tensor, and later reads that tensor to
stage it for the next product, or to append it to a KV cache. After a handover one pass does both, a
few rows at a time. Those rows stay in the CPU's cache, so each sum is read from memory once. The
results have the same bits, unless K takes several waves: their sums are then rounded only once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.compiler.fuse import LATER_PASSES
from pumice.compiler.lower import route
from pumice.compiler.target import CPU, Target
from pumice.compiler.view import View
from pumice.graph.arrays import basic_index
from pumice.graph.node import Tensor, root
from pumice.graph.rewrite import count_uses, ordered, substituted
from pumice.host.sizes import ceil_div
from pumice.opset.attention import Attention, FusedAttention
from pumice.opset.product import FusedMatmul, Matmul
from pumice.opset.views import Index, Reshape

_MOST_WAITING_BYTES = 64 << 20


def handed_over(outputs: Sequence[Tensor], target: Target) -> list[Tensor]:
    nodes = ordered(outputs)
    uses, ops, used = count_uses(nodes, outputs), dict[Tensor, Any](), set[Tensor]()
    for node in nodes:
        first = _source(node, uses, used)
        if first is not None and _can_wait(first, target):
            ops[first] = replace(ops.get(first) or _fused(first), leaves_sums=True)
            ops[node] = replace(_fused(node), takes_sums=True)
        used.update(node.inputs.values())
    return substituted(outputs, {node: replace(node, op=op) for node, op in ops.items()})


def _fused(node: Tensor) -> FusedMatmul | FusedAttention:
    if isinstance(node.op, Attention):
        return FusedAttention(**node.op.settings)
    return node.op if isinstance(node.op, FusedMatmul) else FusedMatmul()


def _is_rounded(node: Tensor) -> bool:
    """A float product needs its operand and its result in memory, to check them."""
    is_product = type(node.op) in (Matmul, FusedMatmul) and node.ndim == 2
    if not (is_product and node.size and node.inputs["a"].size and node.dtype == np.float32):
        return False
    return all(format.is_rounded for format in route.formats_of(node))


def _can_wait(node: Tensor, target: Target) -> bool:
    if not _is_rounded(node):
        return False
    depth = route.schedule(node, target if node.on_npu else CPU).tile.depth
    return 4 * node.size * ceil_div(node.inputs["a"].shape[1], depth) <= _MOST_WAITING_BYTES


def _source(node: Tensor, uses: Counter[Tensor], used: set[Tensor]) -> Tensor | None:
    """The node whose sums this one could take. Earlier nodes read what is `used`."""
    if isinstance(node.op, Attention) and node.op.cache and node.size:
        return _only_read_by([node.inputs[name] for name in "qkv"], uses)
    if not _is_rounded(node):
        return None
    others = dict(node.inputs)
    a, gate = others.pop("a"), others.pop("gate", None)
    if gate is not None:
        return _only_read_by([a, gate], uses)
    # This product writes the whole of A out for later readers, so it must be the first.
    others.pop("addend", None)
    return None if a in used or any(x is a for x in others.values()) else a


def _only_read_by(operands: list[Tensor], uses: Counter[Tensor]) -> Tensor | None:
    """The matrix of which each operand is some columns, if nothing else needs it."""
    whole, views = root(operands[0]), set[Tensor]()
    for x in operands:
        if whole.ndim != 2 or not _is_columns(x, whole):
            return None
        while x is not whole:
            views.add(x)
            x = x.inputs["x"]
    own = count_uses(views, operands)
    return whole if all(uses[x] == count for x, count in own.items()) else None


def _is_columns(x: Tensor, whole: Tensor) -> bool:
    matrix, view = View.dense(0, whole.shape, whole.dtype), _located(x, whole)
    if not view or len(x) != len(whole) or not x.size:
        return False
    rows = view.reshape((len(x), x.size // len(x)))
    return bool(rows and rows.has_dense_rows and (len(x) == 1 or rows.strides == matrix.strides))


def _located(x: Tensor, whole: Tensor) -> View | None:
    """Where x lies in a dense `whole`, if that takes no copy."""
    if x is whole:
        return View.dense(0, x.shape, x.dtype)
    if not isinstance(x.op, Index | Reshape) or not (view := _located(x.inputs["x"], whole)):
        return None
    return view.index(basic_index(x.op.key)) if isinstance(x.op, Index) else view.reshape(x.shape)


LATER_PASSES.append(handed_over)
