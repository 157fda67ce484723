"""Seeded operands of any size, and a sampled float64 check of their product."""

import numpy as np

from pumice.errors import DeviceError
from pumice.host.types import Array, Precision
from pumice.runtime.selftest.probe import values
from pumice.runtime.selftest.probes import product
from pumice.runtime.selftest.run import error_of

_SAMPLES = 24
_PERIOD = 1_000_003  # a prime, so that no two rows or tiles of an operand are alike
_FLOAT_TOLERANCE = 1e-4


def operands(precision: Precision, rows: int, depth: int, columns: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)

    def matrix(height: int, width: int) -> Array:
        return np.resize(values(rng, (min(height * width, _PERIOD),), precision), (height, width))

    return matrix(rows, depth), matrix(depth, columns)


def _sample(size: int) -> Array:
    """Both ends, and some of what lies between."""
    return np.unique([0, size - 1, *np.random.default_rng(size).integers(size, size=_SAMPLES)])


def verify(a: Array, b: Array, result: Array) -> float:
    """The error of sampled elements of `result`. Raises if it is wrong, or a wrong one passes."""
    rows, columns = _sample(a.shape[0]), _sample(b.shape[1])
    a, b, result = a[rows], b[:, columns], result[np.ix_(rows, columns)]
    tolerance = _FLOAT_TOLERANCE if Precision.of(a.dtype).is_float else 0
    reference = product(a, b)
    if (error := error_of(result, reference)) > tolerance:
        raise DeviceError(f"a matmul is wrong by {error:.2g} of its scale: run `pumice selftest`")
    last_term = product(a[:, -1:], b[-1:])
    if last_term.any() and error_of(result, reference - last_term) <= tolerance:
        raise DeviceError("the check passed a sum that lacks a term: choose another shape")
    return error
