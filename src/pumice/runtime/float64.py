"""Computes the part of a graph that needs float64, which neither the NPU nor a C kernel has.

Rounding an operand to float32 can change a sum, or the differences that `exp` and `softmax` take,
beyond recognition: (1e9 + 1) - 1e9 would be 0. So where all operands of such an op are float64,
NumPy computes it before the program runs. Any other op gets its float64 operands as float32.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pumice.graph.interpret import interpret
from pumice.graph.leaves import Constant
from pumice.graph.node import Tensor
from pumice.graph.op import Access
from pumice.host.types import Array


def exact_value(node: Tensor) -> Array | None:
    """That of a float64 constant."""
    return node.op.exact if isinstance(node.op, Constant) else None


def is_wide(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize > 4


class WidePart:
    """The nodes that NumPy computes. `given` are the graph's leaves for float64 arguments."""

    def __init__(self, nodes: list[Tensor], outputs: list[Tensor], given: Iterable[Tensor]) -> None:
        wide = set(given)
        fixed: set[Tensor] = set()  # constants and their views, which a program holds as float32
        for node in nodes:
            inputs = node.inputs.values()
            is_view = node.op.access is Access.VIEW
            if exact_value(node) is not None or (is_view and fixed.issuperset(inputs)):
                fixed.add(node)
            if node in fixed or (node.op.keeps_float64 and wide.issuperset(inputs)):
                wide.add(node)
        needed = (wide - fixed) | wide.intersection(outputs)
        for node in reversed(nodes):
            if node in needed:
                needed.update(node.inputs.values())
        self.nodes = dict.fromkeys(node for node in nodes if node in needed)
        read = {x for node in nodes if node not in wide for x in node.inputs.values()}
        self.fed = [node for node in self.nodes if node in read and node not in fixed]
        """Those that the program reads, as further arguments."""

    def compute(self, arguments: Mapping[Tensor, Any]) -> dict[Tensor, Array]:
        leaves = [node for node in self.nodes if not node.inputs]
        given = {x: np.asarray(arguments.get(x, exact_value(x)), np.float64) for x in leaves}
        return dict(zip(self.nodes, interpret(list(self.nodes), given), strict=True))

    def explain(self) -> str:
        titles = [node.op.title(node) for node in self.nodes if node.is_computed]
        return "".join(f"{x.replace('float32', 'float64')}\n   CPU: by NumPy\n" for x in titles)
