"""Computes the part of a graph that needs float64, which neither the NPU nor a C kernel has.

Rounding an operand to float32 can change a sum, or the differences that `exp` and `softmax` take,
beyond recognition: (1e9 + 1) - 1e9 would be 0. So where all operands of such an op are float64,
NumPy computes it before the program runs. Any other op gets its float64 operands as float32.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pumice.compiler.graph import VIEWS, Tensor
from pumice.host.types import Array


def _softmax(_node: Tensor, x: Array) -> Any:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


_OPS: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b: a + b,
    "mul": lambda _, a, b: a * b,
    "scale": lambda _, a, b: a * b,
    "row_max": lambda _, x: x.max(axis=-1),
    "exp": lambda node, x: np.exp(x - node.attributes["bound"]),
    "softmax": _softmax,
    "reshape": lambda node, x: x.reshape(node.shape),
    "transpose": lambda node, x: x.transpose(*node.attributes["axes"]),
    "index": lambda node, x: x[node.attributes["key"]],
}


def is_wide(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize > 4


class WidePart:
    """The nodes that NumPy computes. `given` are the graph's leaves for float64 arguments."""

    def __init__(self, nodes: list[Tensor], outputs: list[Tensor], given: Iterable[Tensor]) -> None:
        wide = set(given)
        fixed: set[Tensor] = set()  # constants and their views, which a program holds as float32
        for node in nodes:
            inputs = node.inputs.values()
            if "exact" in node.attributes or (node.op in VIEWS and fixed.issuperset(inputs)):
                fixed.add(node)
            if node in fixed or (node.op in _OPS and wide.issuperset(inputs)):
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
        values: dict[Tensor, Array] = {}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                if node.inputs:
                    value = _OPS[node.op](node, *(values[x] for x in node.inputs.values()))
                else:
                    value = arguments[node] if node in arguments else node.attributes["exact"]
                values[node] = np.asarray(value, np.float64)
        return values

    def explain(self) -> str:
        computed = [node for node in self.nodes if node.inputs and node.op not in VIEWS]
        return "".join(f"{n.op} -> float64{list(n.shape)}\n   CPU: by NumPy\n" for n in computed)
