"""Computes the part of a graph that needs float64, which neither the NPU nor a C kernel has.

Rounding an operand to float32 can change a sum, or the differences that `exp` and `softmax` take,
beyond recognition: (1e9 + 1) - 1e9 would be 0. So where all operands of such an op are float64,
NumPy computes it before the program runs. Masks, indices and the other side of a comparison may
have any type, if they are arguments or constants. Any other op takes float64 operands as float32.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pumice.graph.interpret import interpret
from pumice.graph.leaves import Constant
from pumice.graph.node import Tensor
from pumice.graph.op import Access
from pumice.host.types import FLOATS, Array


def exact_value(node: Tensor) -> Array | None:
    """That of a float64 constant."""
    return node.op.exact if isinstance(node.op, Constant) else None


def is_wide(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize > 4


class WidePart:
    """The nodes that NumPy computes. `given` has the leaf of each array that is an argument, and
    says whether it is float64."""

    def __init__(
        self, nodes: list[Tensor], outputs: list[Tensor], given: Mapping[Tensor, bool]
    ) -> None:
        wide = {leaf for leaf in given if given[leaf]}
        known = set(given)  # what has its value before the program runs, without being computed
        fixed: set[Tensor] = set()  # constants and their views, which a program holds as float32
        for node in nodes:
            inputs = node.inputs.values()
            is_view = node.op.access is Access.VIEW
            if exact_value(node) is not None or (is_view and fixed.issuperset(inputs)):
                fixed.add(node)
            if isinstance(node.op, Constant) or (is_view and known.issuperset(inputs)):
                known.add(node)
            others = [x for x in inputs if x not in wide]
            may_join = any(x in wide and x not in fixed for x in inputs) and all(
                x in known and (x.dtype not in FLOATS or node.dtype == bool) for x in others
            )
            if node in fixed or (node.op.keeps_float64 and (may_join or not others)):
                wide.add(node)
        needed = (wide - fixed) | wide.intersection(outputs)
        for node in reversed(nodes):
            if node in needed:
                needed.update(node.inputs.values())
        self.nodes = dict.fromkeys(node for node in nodes if node in needed)
        read = {x for node in nodes if node not in wide for x in node.inputs.values()}
        self.fed = [
            node for node in self.nodes if node in read and node in wide and node not in fixed
        ]
        """Those that the program reads, as further arguments."""

    def compute(self, arguments: Mapping[Tensor, Any]) -> dict[Tensor, Array]:
        leaves = [node for node in self.nodes if not node.inputs]
        known = {x: arguments.get(x, exact_value(x)) for x in leaves}
        given = {
            x: np.asarray(value, np.float64) if is_wide(value) else np.array(value)
            for x, value in known.items()
            if value is not None
        }
        return dict(zip(self.nodes, interpret(list(self.nodes), given), strict=True))

    def explain(self) -> str:
        titles = [node.op.title(node) for node in self.nodes if node.is_computed]
        return "".join(f"{x.replace('float32', 'float64')}\n   CPU: by NumPy\n" for x in titles)
