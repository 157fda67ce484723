"""Products and element-wise arithmetic. Results keep their operands' type; integers saturate."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pumice.compiler import graph
from pumice.compiler.graph import FLOATS, INTEGERS, QUANTIZED, Tensor, lift
from pumice.compiler.tasks import gains
from pumice.compiler.tasks.gains import Gain, Gains
from pumice.ops import checks
from pumice.ops.eager import op


@op
def matmul(a: Any, b: Any, *, accumulate_on_chip: bool = False) -> Any:
    """As `numpy.matmul`. `b` may be a packed weight.

    With `accumulate_on_chip`, the NPU adds up the slices of a deep float product itself. That
    spares the CPU a pass, but rounds to fp16 after each slice.
    """
    a, b = lift(a), lift(b)
    if accumulate_on_chip and a.dtype not in FLOATS:
        raise TypeError(f"matmul: accumulate_on_chip is for floats, not {a.dtype}")
    if accumulate_on_chip and b.ndim > 2:
        raise ValueError(f"matmul: accumulate_on_chip takes one matrix as b, not {b.shape}")
    return graph.matmul(a, b, on_chip=accumulate_on_chip)


@op
def add(a: Any, b: Any, *, a_scale: float = 1, b_scale: float = 1, out_scale: float = 1) -> Any:
    """a + b, with broadcasting. For int8 and int16, (a * a_scale + b * b_scale) / out_scale."""
    node = graph.elementwise("add", a, b)
    scales = {"a_scale": a_scale, "b_scale": b_scale, "out_scale": out_scale}
    if node.dtype not in QUANTIZED:
        checks.unscaled("add", node.dtype, 1, **scales)
        return node
    first, second, out = (checks.positive("add", *item) for item in scales.items())
    node.attributes["gains"] = gains.for_sum(
        checks.multiplier("add", "a_scale / out_scale", first / out),
        checks.multiplier("add", "b_scale / out_scale", second / out),
    )
    return node


def _scaled(name: str, product: Tensor, scale: float) -> Tensor:
    if product.dtype in QUANTIZED:
        product.attributes["gains"] = Gains(out=Gain.of(checks.multiplier(name, "scale", scale)))
    else:
        checks.unscaled(name, product.dtype, 1, scale=scale)
    return product


@op
def mul(a: Any, b: Any, *, scale: float = 1) -> Any:
    """a * b, with broadcasting. For int8 and int16, a * b * scale."""
    return _scaled("mul", graph.elementwise("mul", a, b), scale)


@op
def scale(x: Any, vector: Any, *, scale: float = 1) -> Any:
    """As `mul`, by a vector with one value for each channel, which is x's last axis."""
    x, vector = lift(x), lift(vector)
    if not x.ndim or vector.shape != x.shape[-1:]:
        raise ValueError(f"scale: a vector of shape {vector.shape} doesn't fit rows of {x.shape}")
    return _scaled("scale", graph.elementwise("scale", x, vector), scale)


@op
def requantize(x: Any, scale: float, *, dtype: DTypeLike = np.int8, zero_point: int = 0) -> Any:
    """round(x * scale) + zero_point, from int8, int16 or int32 to int8 or int16."""
    x = lift(x)
    if x.dtype not in INTEGERS:
        raise TypeError(f"requantize takes int8, int16 or int32, not {x.dtype}")
    if dtype not in QUANTIZED:
        raise TypeError(f"requantize: dtype must be int8 or int16, not {dtype}")
    if not isinstance(zero_point, int | np.integer):
        raise TypeError(f"requantize: zero_point must be an integer, not {zero_point!r}")
    limits = np.iinfo(np.dtype(dtype).name)
    if not limits.min <= zero_point <= limits.max:
        raise ValueError(f"requantize: zero_point {zero_point} doesn't fit {np.dtype(dtype)}")
    gain = Gain.of(checks.multiplier("requantize", "scale", scale))
    return Tensor("requantize", x.shape, dtype, {"x": x}, gain=gain, zero_point=int(zero_point))


@op
def row_max(x: Any) -> Any:
    """As `x.max(axis=-1)`."""
    x = checks.with_rows("row_max", lift(x))
    graph.require_arithmetic("row_max", x)
    return Tensor("row_max", x.shape[:-1], x.dtype, {"x": x})
