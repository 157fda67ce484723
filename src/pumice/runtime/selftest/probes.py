"""For each family, small functions that the compiler can only run by using it.

A probe is compiled with place="npu" while just its own family, and those that passed before it,
are allowed. Its control is the same run with the first input's last column changed to zeros
(or to ones where it is zero), which the comparison must reject.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler import graph
from pumice.host.types import Array, Precision


class Probe(NamedTuple):
    function: Callable[..., Any]
    inputs: Callable[[np.random.Generator], Sequence[Array]]
    reference: Callable[..., Any]
    """NumPy's answer for the same inputs."""
    tolerance: float = 0.0
    """The largest error, as a share of the reference's largest magnitude."""
    without: tuple[str, ...] = ()
    """Families that the compiler would prefer to this one."""
    drivers: tuple[str, ...] = ("rknpu", "rocket")


def values(rng: np.random.Generator, shape: tuple[int, ...], precision: Precision) -> Array:
    """Integers over their whole range, or normal floats."""
    if precision.is_float:
        return rng.standard_normal(shape, np.float32).astype(precision.dtype)
    half = 1 << (precision.bits - 1)
    return rng.integers(-half, half, shape, np.int32).astype(precision.dtype)


def product(a: Array, b: Array) -> Array:
    """float64 is exact for the integer types."""
    result: Array = a.astype(np.float64) @ b.astype(np.float64)
    return result


def _matmul(precision: Precision, rows: int, depth: int, columns: int, **options: Any) -> Probe:
    def inputs(rng: np.random.Generator) -> Sequence[Array]:
        return values(rng, (rows, depth), precision), values(rng, (depth, columns), precision)

    return Probe(graph.matmul, inputs, product, 1e-4 if precision.is_float else 0.0, **options)


def _matmuls(precision: Precision, *without: str) -> tuple[Probe, ...]:
    """One small tile, a decode step, and ragged tiles that fill most of the convolution buffer."""
    shapes = ((4, 64, 192), (1, 1024, 384), (250, 1000, 600))
    return tuple(_matmul(precision, *shape, without=without) for shape in shapes)


_FP16, _INT8 = Precision.FLOAT16, Precision.INT8

PROBES: dict[str, tuple[Probe, ...]] = {
    "matmul.float16": _matmuls(_FP16),
    "matmul.int8": _matmuls(_INT8),
    "matmul.bfloat16": _matmuls(Precision.BFLOAT16),
    "matmul.int4": _matmuls(Precision.INT4),
    "matmul.float16.rows": _matmuls(_FP16, "matmul.float16"),
    "matmul.int8.rows": _matmuls(_INT8, "matmul.int8"),
    # More columns than three tasks can hold, so that each core gets several.
    "linked": tuple(_matmul(p, 4, 64, 12480, drivers=("rknpu",)) for p in (_INT8, _FP16)),
    "reuse": (_matmul(_FP16, 4, 64, 12480),),
}
"""Smallest first. The canary runs only a family's first."""
