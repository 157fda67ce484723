"""Casts, arithmetic, comparisons and logic."""

import functools
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.node import Tensor, make_node
from pumice.host.types import FLOATS
from pumice.onnx.elements import element_type
from pumice.onnx.fold import constant, folded, is_known, scalar
from pumice.onnx.operators.table import OPERATORS, operator
from pumice.opset import logic, scalars
from pumice.opset.arithmetic import Divide
from pumice.opset.curves import clip as clipped
from pumice.opset.logic import where
from pumice.opset.scalars import apply, pairwise


def cast(x: Tensor, dtype: Any) -> Tensor:
    dtype = np.dtype(dtype)
    if dtype == x.dtype:
        return x
    if dtype.kind == "V" and dtype not in FLOATS:
        raise ModelError(f"pumice casts nothing to {dtype}")
    return make_node(scalars.Truncate(dtype), x) if dtype.kind in "iu" else x.astype(dtype)


def like(x: Tensor, value: Any) -> Tensor:
    """A constant of x's type."""
    return constant(value, x.dtype)


@operator("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, element_type(to, is_constant=is_known(x)))


@operator("CastLike")
def cast_like(x: Tensor, other: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return folded(cast(x, other.dtype)) if is_known(x) else cast(x, other.dtype)


@operator("Add")
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b if a.dtype in FLOATS else pairwise("add", a, b)


@operator("Sub")
def subtract(a: Tensor, b: Tensor) -> Tensor:
    return a - b if a.dtype in FLOATS else pairwise("subtract", a, b)


@operator("Mul")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.dtype in FLOATS else pairwise("multiply", a, b)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return make_node(Divide(), a, b) if a.dtype in FLOATS else pairwise("divide", a, b)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return pairwise("fmod" if fmod else "mod", a, b)


@operator("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if scalar(exponent) in (2, 3) and exponent.ndim <= x.ndim:
        return functools.reduce(multiply, [x] * int(scalar(exponent) or 0))
    common = np.float32 if x.dtype in FLOATS or exponent.dtype in FLOATS else np.int64
    return cast(pairwise("power", cast(x, common), cast(exponent, common)), x.dtype)


@operator("Neg")
def negative(x: Tensor) -> Tensor:
    return multiply(x, like(x, -1))


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return divide(like(x, 1), x)


@operator("Abs")
def absolute(x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return apply("abs", x)
    return x if x.dtype.kind == "u" else maximum(x, negative(x))


@operator("Sign")
def sign(x: Tensor) -> Any:
    return where(x > 0, like(x, 1), x if x.dtype.kind == "u" else where(x < 0, like(x, -1), x))


@operator("Max")
def maximum(*values: Tensor) -> Tensor:
    return functools.reduce(functools.partial(pairwise, "maximum"), values)


@operator("Min")
def minimum(*values: Tensor) -> Tensor:
    return functools.reduce(functools.partial(pairwise, "minimum"), values)


@operator("Sum")
def total(*values: Tensor) -> Tensor:
    return functools.reduce(add, values)


@operator("Mean")
def mean(*values: Tensor) -> Tensor:
    return divide(total(*values), like(values[0], len(values)))


@operator("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Any:
    ends = [like(x, end) if isinstance(end, float) else end for end in (min, max)]
    low, high = (
        far if end is None else scalar(end)
        for end, far in zip(ends, (-np.inf, np.inf), strict=True)
    )
    if x.dtype in FLOATS and low is not None and high is not None and low < high:
        return clipped(x, low, high)
    x = x if min is None else maximum(x, ends[0])
    return x if max is None else minimum(x, ends[1])


@operator("IsNaN")
def is_nan(x: Tensor) -> Any:
    return ~logic.equal(x, x)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    above, below = (logic.equal(x, like(x, end)) for end in (np.inf, -np.inf))
    return (above & constant(bool(detect_positive))) | (below & constant(bool(detect_negative)))


for _name in scalars.FUNCTIONS.keys() - {"abs"}:
    OPERATORS[_name.capitalize()] = functools.partial(apply, _name)

OPERATORS |= {
    "Equal": logic.equal,
    "Less": logic.less,
    "LessOrEqual": logic.less_equal,
    "Greater": lambda a, b: logic.less(b, a),
    "GreaterOrEqual": lambda a, b: logic.less_equal(b, a),
    "And": logic.logical_and,
    "Or": logic.logical_or,
    "Not": logic.logical_not,
    "Xor": lambda a, b: ~logic.equal(a, b),
    "Where": where,
    "BitwiseAnd": functools.partial(pairwise, "and"),
    "BitwiseOr": functools.partial(pairwise, "or"),
    "BitwiseXor": functools.partial(pairwise, "xor"),
    "BitwiseNot": lambda x: pairwise("xor", x, constant(~np.zeros((), x.dtype))),
}
