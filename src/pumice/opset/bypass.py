"""The product of a few of a matmul's inputs, which are too large to be rounded with the others.

It is no matmul, because it must stay on the CPU and add in one order however many rows there are.
So an answer doesn't depend on the sequences that are decoded beside it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.lower.host import Cpu
from pumice.graph.node import Tensor, lift, make_node
from pumice.graph.op import Op, Type
from pumice.host.types import Array
from pumice.opset import checks


@dataclass(frozen=True, eq=False)
class Bypass(Op):
    name = "bypass"
    operands = ("x", "weights")
    examples = ((lambda x, weights: bypass(x, weights), "float32[5, 3]", "float32[3, 37]"),)

    def infer(self, x: Tensor, weights: Tensor) -> Type:
        for operand in (x, weights):
            checks.floats(self.name, operand)
        if weights.ndim != 2 or checks.with_rows(self.name, x).shape[-1] != weights.shape[0]:
            raise ValueError(f"{self.name}: weights of {weights.shape} don't fit rows of {x.shape}")
        return Type((*x.shape[:-1], weights.shape[1]), np.dtype(np.float32))

    def reference(self, x: Array, weights: Array) -> Any:
        return x @ weights

    def cpu(self, cpu: Cpu) -> None:
        fields = {"weights": cpu.dense("weights"), "columns": cpu.node.shape[-1]}
        cpu.call("bypass", **cpu.rows(), **fields, out=cpu.out().address)


def bypass(x: Any, weights: Any) -> Tensor:
    """`x @ weights` in float32, for rows of a few elements."""
    return make_node(Bypass(), lift(x), lift(weights))
