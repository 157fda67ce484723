"""For each family, small functions that the compiler can only run by using it.

A probe is compiled with place="npu" while just its own family, and those that passed before it,
are allowed. Its control is the same run with the first input's last column changed to zeros
(or to ones where it is zero), which the comparison must reject.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from pumice.compiler.tasks.tables import sigmoid
from pumice.graph.node import Tensor
from pumice.host.types import Array, Precision
from pumice.opset import activations, arithmetic, reductions
from pumice.opset.experts import matmul_by_expert
from pumice.opset.product import matmul
from pumice.runtime.selftest.image_probes import ADDITION_PROBES, IMAGE_PROBES
from pumice.runtime.selftest.probe import Probe, values


def product(a: Array, b: Array) -> Array:
    """float64 is exact for the integer types."""
    result: Array = a.astype(np.float64) @ b.astype(np.float64)
    return result


def _matmul(precision: Precision, rows: int, depth: int, columns: int, **options: Any) -> Probe:
    def inputs(rng: np.random.Generator) -> Sequence[Array]:
        return values(rng, (rows, depth), precision), values(rng, (depth, columns), precision)

    return Probe(matmul, inputs, product, 1e-4 if precision.is_float else 0.0, **options)


def _matmuls(precision: Precision, *without: str) -> tuple[Probe, ...]:
    """One small tile, a decode step, and ragged tiles that fill most of the convolution buffer."""
    shapes = ((4, 64, 192), (1, 1024, 384), (250, 1000, 600))
    return tuple(_matmul(precision, *shape, without=without) for shape in shapes)


@cache
def _certified_weights(depth: int, columns: int) -> Array:
    """The first column's sums can reach int16's least value exactly, and the second's its largest.

    The others are random, and small enough to be certified at a depth of 2048.
    """
    b = np.random.default_rng(1).integers(-3, 4, (depth, columns), np.int8)
    b[:, :2] = 0
    b[:1024, 0] = 4
    b[:1023, 1], b[1023, 1] = -4, -3
    b[1024, 1] = 1
    return b.astype(Precision.INT4.dtype)


def _certified(rows: int, depth: int, columns: int, **options: Any) -> Probe:
    """int8 rows times a constant, which is packed as a resident weight is."""

    def inputs(rng: np.random.Generator) -> Sequence[Array]:
        a = values(rng, (rows, depth), Precision.INT8)
        a[0, :1024], a[0, 1024] = -128, 127  # halves of -8 and of 7, which reach those bounds
        return [a]

    weights = partial(_certified_weights, depth, columns)
    return Probe(lambda a: a @ weights(), inputs, lambda a: product(a, weights()), **options)


_FP16, _INT8, _INT16 = Precision.FLOAT16, Precision.INT8, Precision.INT16
_Inputs = Callable[[np.random.Generator], Sequence[Array]]


def _operands(precision: Precision, *shapes: tuple[int, ...]) -> _Inputs:
    return lambda rng: [values(rng, shape, precision) for shape in shapes]


def _saturated(x: Array, precision: Precision) -> Array:
    limits = np.iinfo(precision.dtype)
    result: Array = np.clip(np.rint(x), limits.min, limits.max)
    return result


def _pair(op: str, precision: Precision, *shapes: tuple[int, ...]) -> Probe:
    """add, mul or scale. Integers get scales that keep most results in range."""
    step = 2.0 ** (1 - precision.bits)
    scales = {"a_scale": 0.5, "b_scale": 0.25} if op == "add" else {"scale": step}
    function = partial(getattr(arithmetic, op), **{} if precision.is_float else scales)

    def reference(a: Array, b: Array) -> Array:
        if precision.is_float:
            result: Array = a + b if op == "add" else a * b
            return result
        return _saturated(a * 0.5 + b * 0.25 if op == "add" else a * step * b, precision)

    return Probe(function, _operands(precision, *shapes), reference)


def _row_max(precision: Precision) -> Probe:
    return Probe(reductions.row_max, _operands(precision, (48, 8)), lambda x: x.max(-1))


def _pairs(precision: Precision) -> tuple[Probe, ...]:
    return _pair("add", precision, (8, 64), (8, 64)), _pair("mul", precision, (99, 333), (99, 333))


def _requantized(x: Tensor, precision: Precision = _INT8) -> Any:
    scale = 2.0 ** (precision.bits - 18)
    return arithmetic.requantize(x, scale, dtype=precision.dtype, zero_point=3)


def _narrowed(x: Array, precision: Precision = _INT8) -> Array:
    return _saturated(np.rint(x * 2.0 ** (precision.bits - 18)) + 3, precision)


def _wave(x: Array) -> Array:
    result: Array = np.sin(np.asarray(x, np.float64) / 8)
    return result


def _float_table(x: Tensor) -> Any:
    return activations.lut(x, _wave, domain=(-64, 64))


def _integer_table(x: Tensor) -> Any:
    scale = 1 / np.iinfo(x.dtype).max
    return activations.silu(x, in_scale=scale, out_scale=scale)


def _gated(x: Array, precision: Precision = _INT8) -> Array:
    return _saturated(x * sigmoid(x / np.iinfo(precision.dtype).max), precision)


def _behind_product(
    precision: Precision,
    stage: Callable[[Any, Any], Any],
    reference: Callable[[Any, Any], Any],
    tolerance: float = 0,
    **options: Any,
) -> tuple[Probe, ...]:
    """An output stage, which gets a product and another operand of its shape."""
    probe = Probe(
        lambda a, b, other: stage(a @ b, other),
        _operands(precision, (50, 64), (64, 300), (50, 300)),
        lambda a, b, other: reference(product(a, b), other),
        tolerance,
        **options,
    )
    return (probe,)


def _halved(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b).astype(np.float16)


def _table_of_sums(x: Tensor, _: Tensor) -> Any:
    return activations.silu(x, in_scale=2.0**-14, out_scale=2.0**-4)


def _silu_of_sums(x: Array, _: Array) -> Array:
    return _saturated(x * 2.0**-10 * sigmoid(x * 2.0**-14), _INT8)


def _by_expert(tokens: int) -> Probe:
    """Every expert is chosen, so the same tasks run several times, each time with other weights."""
    experts, depth, columns = 20, 64, 192
    weights = values(np.random.default_rng(1), (depth, experts * columns), _FP16)
    chosen = np.arange(tokens * experts, dtype=np.int32).reshape(tokens, -1) * 7 % experts

    def reference(a: Array) -> Array:
        each = product(a, weights).reshape(tokens, experts, columns)
        return np.take_along_axis(each, chosen[..., None], axis=1).reshape(-1, columns)

    return Probe(
        lambda a: matmul_by_expert(a, weights.astype(np.float32), chosen, experts),
        _operands(Precision.FLOAT32, (tokens, depth)),
        reference,
        1e-3,
    )


def _biased(y: Any, _: Any) -> Any:
    return y + np.arange(-30, y.shape[1] - 30).astype(y.dtype)


PROBES: dict[str, tuple[Probe, ...]] = {
    "matmul.float16": _matmuls(_FP16),
    "matmul.int8": _matmuls(_INT8),
    "matmul.bfloat16": _matmuls(Precision.BFLOAT16),
    "matmul.int4": _matmuls(Precision.INT4),
    "matmul.int4.deep": (_certified(1, 2048, 192), _certified(64, 2048, 1280)),
    "matmul.int4.panels": (_certified(384, 1536, 384, drivers=("rknpu",)),),
    "matmul.float16.rows": _matmuls(_FP16, "matmul.float16"),
    "matmul.int8.rows": _matmuls(_INT8, "matmul.int8"),
    "fused.float16": _behind_product(_FP16, lambda y, _: y.astype("f2"), lambda y, _: y, 1e-3),
    "fused.operand": (
        *_behind_product(_FP16, lambda y, other: y.astype("f2") + other, np.add, 1e-3),
        *_behind_product(_FP16, lambda y, other: y.astype("f2") * other, np.multiply, 1e-3),
    ),
    "elementwise.float16": (*_pairs(_FP16), _row_max(_FP16)),
    "table.float16": (Probe(_float_table, _operands(_FP16, (40, 100)), _wave, 4e-3),),
    "fused.table": _behind_product(
        _FP16, lambda y, _: _float_table(y), lambda y, _: _wave(y), 2e-3
    ),
    "fused.requantize": (
        *_behind_product(_INT8, lambda y, _: _requantized(y), lambda y, _: _narrowed(y)),
        *_behind_product(
            _INT8, lambda y, _: _requantized(y, _INT16), lambda y, _: _narrowed(y, _INT16)
        ),
    ),
    "elementwise.int8": (*_pairs(_INT8), _row_max(_INT8), *ADDITION_PROBES),
    "scale": tuple(_pair("scale", p, (20, 100), (100,)) for p in (_FP16, _INT16)),
    # More columns than three tasks can hold, so that each core gets several.
    "linked": tuple(_matmul(p, 4, 64, 12480, drivers=("rknpu",)) for p in (_INT8, _FP16)),
    "reuse": (
        Probe(_halved, _operands(_FP16, (4, 64), (64, 2400)), product, 1e-3),
        _matmul(_FP16, 4, 64, 12480, drivers=("rocket",)),
    ),
    "rewritten": (_by_expert(1), _by_expert(12)),
    "table.int8.chained": _behind_product(
        _INT8,
        lambda y, _: _integer_table(_requantized(y)),
        lambda y, _: _gated(_narrowed(y)),
        drivers=("rknpu",),
    ),
    "table.int16.chained": _behind_product(
        _INT8,
        lambda y, _: _integer_table(_requantized(y, _INT16)),
        lambda y, _: _gated(_narrowed(y, _INT16), _INT16),
        1e-4,
        drivers=("rknpu",),
    ),
    "fused.table.int8": _behind_product(_INT8, _table_of_sums, _silu_of_sums, 1 / 127),
    "fused.bias": (
        *_behind_product(_INT8, _biased, _biased),
        *_behind_product(_FP16, _biased, _biased, 1e-4),
    ),
    **IMAGE_PROBES,
    "elementwise.int16": _pairs(_INT16),
    "table.int16": (
        Probe(_integer_table, _operands(_INT16, (40, 100)), lambda x: _gated(x, _INT16), 1e-4),
    ),
    "table.int8": (Probe(_integer_table, _operands(_INT8, (40, 100)), _gated),),
}
"""Smallest first. The canary runs only a family's first."""
