"""Products and element-wise operations."""

from typing import Any

from pumice.compiler import graph
from pumice.compiler.graph import Tensor, lift
from pumice.ops.eager import op


@op
def matmul(a: Any, b: Any) -> Any:
    """As `numpy.matmul`. `b` may be a packed weight."""
    return graph.matmul(a, b)


@op
def add(a: Any, b: Any) -> Any:
    return graph.elementwise("add", lift(a), b)


@op
def mul(a: Any, b: Any) -> Any:
    return graph.elementwise("mul", lift(a), b)


@op
def silu(x: Any) -> Any:
    x = lift(x)
    return Tensor("silu", x.shape, x.dtype, {"x": x})
