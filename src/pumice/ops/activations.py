"""Functions of one value, which the NPU looks up in tables.

An int8 or int16 x stands for x * in_scale, and so does the result with out_scale. Floats take
neither scale. `silu` and `gelu` also take a matmul's int32 sums, and give int8.
"""

from typing import Any

import numpy as np

from pumice.compiler import lookup
from pumice.compiler.graph import FLOATS, QUANTIZED, Tensor, lift
from pumice.compiler.tasks.tables import GATES, Function, float_table, integer_table, sums_table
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
    takes_sums = x.dtype == np.int32 and name in GATES
    if x.dtype not in QUANTIZED and not takes_sums:
        raise TypeError(f"{name} takes floats, int8 or int16, not {x.dtype}: requantize or cast it")
    if in_scale is None or out_scale is None:
        raise TypeError(f"{name}: an {x.dtype} operand needs in_scale and out_scale")
    step = checks.positive(name, "in_scale", in_scale)
    unit = checks.positive(name, "out_scale", out_scale)
    if takes_sums:
        return Tensor(name, x.shape, np.int8, {"x": x}, table=sums_table(name, step, unit))
    with np.errstate(divide="ignore", over="ignore"):  # an infinity saturates
        table = integer_table(lambda codes: function(codes * step) / unit, x.dtype)
        limits = np.iinfo(x.dtype)
        exact = np.rint(function(_codes(x.dtype) * step) / unit).clip(limits.min, limits.max)
    attributes["results"] = exact.astype(x.dtype)  # the CPU has room for one for every integer
    return Tensor(name, x.shape, x.dtype, {"x": x}, table=table, **attributes)


def _codes(dtype: np.dtype[Any]) -> Array:
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=np.float64)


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


def _points(dtype: np.dtype[Any], low: float, high: float, in_scale: float | None) -> Array:
    """The values at which the NPU's table, or the CPU's for integers, needs a `lut`'s function."""
    points: list[Array] = [np.zeros(0)]

    def note(inputs: Array) -> Array:
        points.append(inputs)
        return np.zeros_like(inputs)

    if dtype in FLOATS:
        if max(-low, high) <= float(np.finfo(np.float16).max):  # or else the NPU refuses it
            float_table(note, low, high)
    else:
        assert in_scale is not None
        note(_codes(dtype) * float(in_scale))
        integer_table(lambda codes: note(codes * float(in_scale)), dtype)
    distinct: Array = np.unique(np.clip(np.concatenate(points), low, high))
    return distinct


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

    `function` maps a NumPy array to one like it, and is called only before `lut` returns.
    """
    x = lift(x)
    if not callable(function):
        raise TypeError(f"lut takes a function, not {type(function).__name__}")
    is_float = x.dtype in FLOATS
    low, high = _domain(domain) if is_float or domain is not None else (-np.inf, np.inf)

    def sample(inputs: Array, may_fail: Array | bool = False) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(function(np.clip(inputs, low, high)), np.float64)
        if values.shape != inputs.shape:
            raise ValueError("lut: the function must give one value for each element of an array")
        too_large = is_float & (np.abs(values) > np.finfo(np.float32).max)
        failed = np.isnan(values) | too_large
        if (wrong := failed & np.logical_not(may_fail)).any():
            where = f"{values[wrong][0]} at {inputs[wrong][0]:g}"
            raise ValueError(f"lut: the function gives {where}; give a domain that avoids it")
        return np.where(failed, np.nan, values)

    node = _node("lut", x, sample, in_scale, out_scale, domain=(low, high))
    # The compiler reads these samples, since what the function closes over may change later.
    points = _points(x.dtype, low, high, in_scale)
    if is_float:
        samples = lookup.follow(sample, low, high, points)
    else:
        samples = np.stack([points, sample(points)])
    node.attributes["samples"] = samples
    node.attributes["curve"] = lambda inputs: np.interp(inputs, *samples)
    return node
