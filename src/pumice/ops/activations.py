"""Functions of one value, which the NPU looks up in tables.

An int8 or int16 x stands for x * in_scale, and so does the result with out_scale. Floats take
neither scale.
"""

from typing import Any

import numpy as np

from pumice.compiler.graph import FLOATS, QUANTIZED, Tensor, lift
from pumice.compiler.tasks.tables import GATES, Function, integer_table
from pumice.host.types import Array
from pumice.ops import checks
from pumice.ops.eager import op


def _node(
    name: str,
    x: Any,
    function: Function,
    in_scale: float | None,
    out_scale: float | None,
    **attributes: Any,
) -> Tensor:
    x = lift(x)
    if x.dtype in FLOATS:
        checks.unscaled(name, x.dtype, None, in_scale=in_scale, out_scale=out_scale)
        return Tensor(name, x.shape, x.dtype, {"x": x}, **attributes)
    if x.dtype not in QUANTIZED:
        raise TypeError(f"{name} takes floats, int8 or int16, not {x.dtype}: requantize or cast it")
    if in_scale is None or out_scale is None:
        raise TypeError(f"{name}: an {x.dtype} operand needs in_scale and out_scale")
    step = checks.positive(name, "in_scale", in_scale)
    unit = checks.positive(name, "out_scale", out_scale)
    with np.errstate(divide="ignore", over="ignore"):  # an infinity saturates
        table = integer_table(lambda codes: function(codes * step) / unit, x.dtype)
    return Tensor(name, x.shape, x.dtype, {"x": x}, table=table, **attributes)


@op
def silu(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """x / (1 + exp(-x))."""
    return _node("silu", x, lambda v: v * GATES["silu"](v), in_scale, out_scale)


@op
def gelu(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return _node("gelu", x, lambda v: v * GATES["gelu"](v), in_scale, out_scale)


@op
def exp(
    x: Any, *, bound: float = 0, in_scale: float | None = None, out_scale: float | None = None
) -> Any:
    """exp(x - bound). A bound on x keeps the result within 1."""
    bound = checks.finite("exp", "bound", bound)
    return _node("exp", x, lambda v: np.exp(v - bound), in_scale, out_scale, bound=bound)


@op
def rsqrt(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """1 / sqrt(x). An integer of zero or less gives the largest integer."""
    return _node("rsqrt", x, lambda v: np.maximum(v, 0) ** -0.5, in_scale, out_scale)


def _domain(domain: Any) -> tuple[float, float]:
    if not isinstance(domain, tuple | list) or len(domain) != 2:
        raise TypeError(f"lut: domain must be (low, high), not {domain!r}")
    low, high = (checks.finite("lut", "domain", end) for end in domain)
    if low >= high:
        raise ValueError(f"lut: the domain {domain} is empty")
    return low, high


@op
def lut(
    x: Any,
    function: Function,
    *,
    domain: tuple[float, float] | None = None,
    in_scale: float | None = None,
    out_scale: float | None = None,
) -> Any:
    """function(x), with x clamped to `domain`, which only integers can do without.

    `function` maps a NumPy array to one like it, and is called only while compiling.
    """
    x = lift(x)
    if not callable(function):
        raise TypeError(f"lut takes a function, not {type(function).__name__}")
    is_float = x.dtype in FLOATS
    low, high = _domain(domain) if is_float or domain is not None else (-np.inf, np.inf)

    def sample(inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(function(np.clip(inputs, low, high)), np.float64)
        if values.shape != inputs.shape:
            raise ValueError("lut: the function must give one value for each element of an array")
        too_large = is_float & (np.abs(values) > np.finfo(np.float32).max)
        if (wrong := np.isnan(values) | too_large).any():
            where = f"{values[wrong][0]} at {inputs[wrong][0]:g}"
            raise ValueError(f"lut: the function gives {where}; give a domain that avoids it")
        return values

    return _node("lut", x, sample, in_scale, out_scale, curve=sample, domain=(low, high))
