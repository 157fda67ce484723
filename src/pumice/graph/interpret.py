"""Runs a graph in NumPy, through each op's `reference`. It shares no arithmetic with a device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor
from pumice.graph.op import Access
from pumice.graph.rewrite import count_uses, ordered
from pumice.host.types import FLOATS, Array


def _operand(x: Tensor, value: Any) -> Any:
    """A weight is read at its use and left as stored, since a matmul widens it block by block."""
    if isinstance(x.op, PackedWeight):
        return x.op.reference() if value is None else value
    widens = x.dtype in FLOATS and not x.results
    return value.astype(np.float32, copy=False) if widens and value.itemsize < 4 else value


def _evaluate(node: Tensor, operands: list[Any]) -> Any:
    if isinstance(node.op, PackedWeight):
        return None
    is_wide = any(getattr(x, "dtype", None) == np.float64 for x in operands)

    def typed(value: Any, dtype: np.dtype[Any]) -> Array:
        stays_wide = is_wide and node.op.keeps_float64 and dtype == np.float32
        is_computed = operands and node.op.access is not Access.PART
        return np.asarray(value, dtype if is_computed and not stays_wide else None)

    with np.errstate(all="ignore"):
        result = node.op.reference(*operands)
        if node.results:
            return tuple(map(typed, result, (dtype for _, dtype in node.results)))
        return typed(result, node.dtype)


def interpret(outputs: Sequence[Tensor], given: Mapping[Tensor, Array]) -> list[Array]:
    """The outputs' values. `given` has those of the arguments, and may have any other node's.

    A value is dropped after its last use, and only one weight at a time is in memory.
    """
    nodes = [node for node in ordered(outputs, given) if node not in given]
    values, uses = dict(given), count_uses(nodes, outputs)
    for node in nodes:
        values[node] = _evaluate(node, [_operand(x, values[x]) for x in node.inputs.values()])
        for x in node.inputs.values():
            uses[x] -= 1
            if not uses[x]:
                del values[x]
    return [values[output] for output in outputs]
