"""A probe: a small function that the compiler can only run by using one family."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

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
