"""Lets a rounded product read its A straight from the sums of the product before it.

Usually the CPU collects a product's sums into a float32 tensor, and later reads that tensor to
stage it for the next product. After a handover one pass does both, a few rows at a time. Those rows
stay in the CPU's cache, so each sum is read from memory once. The results have the same bits.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pumice.compiler.fuse import LATER_PASSES
from pumice.compiler.lower import route
from pumice.compiler.target import CPU, Target
from pumice.graph.node import Tensor, root
from pumice.graph.op import Access
from pumice.graph.rewrite import count_uses, ordered, substituted
from pumice.host.sizes import ceil_div
from pumice.opset.product import FusedMatmul, Matmul
from pumice.opset.views import Index

_MOST_WAITING_BYTES = 64 << 20


def handed_over(outputs: Sequence[Tensor], target: Target) -> list[Tensor]:
    nodes = ordered(outputs)
    uses, ops = count_uses(nodes, outputs), dict[Tensor, FusedMatmul]()
    # Any other node between two products might read the first one's result.
    steps = [x for x in nodes if x.op.access is not Access.LEAF and not isinstance(x.op, Index)]
    for first, second in itertools.pairwise(steps):
        if _can_wait(first, target) and _is_rounded(second) and _follows(second, first, uses):
            ops[first] = replace(ops.get(first) or _fused(first), leaves_sums=True)
            ops[second] = replace(_fused(second), takes_sums=True)
    return substituted(outputs, {node: replace(node, op=op) for node, op in ops.items()})


def _fused(node: Tensor) -> FusedMatmul:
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


def _follows(second: Tensor, first: Tensor, uses: Counter[Tensor]) -> bool:
    """Whether A is the first's whole result, or a gate and its values that nobody else needs."""
    others = dict(second.inputs)
    a, gate = others.pop("a"), others.pop("gate", None)
    if any(root(x) is first and x is not first for x in others.values()):
        return False
    if gate is None:
        return a is first and all(x is not first for n, x in others.items() if n != "addend")
    return uses[first] == 2 and all(uses[x] == 1 and _is_columns(x, first) for x in (a, gate))


def _is_columns(x: Tensor, whole: Tensor) -> bool:
    if not isinstance(x.op, Index) or x.inputs["x"] is not whole or len(x) != len(whole):
        return False
    return all(y is ... or (isinstance(y, slice) and y.step in (None, 1)) for y in x.op.key)


LATER_PASSES.append(handed_over)
