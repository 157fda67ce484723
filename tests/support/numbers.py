"""Random operands, and errors against an fp64 reference."""

import ml_dtypes
import numpy as np

INT4, BFLOAT16 = ml_dtypes.int4, ml_dtypes.bfloat16


def random(shape, dtype=np.float32, seed=0):
    """Integers over their whole range, or normal floats."""
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype) in (np.dtype(INT4), np.int8, np.int16):
        limits = ml_dtypes.iinfo(dtype)
        return rng.integers(int(limits.min), int(limits.max) + 1, shape, np.int16).astype(dtype)
    return rng.standard_normal(shape, np.float32).astype(dtype)


def product(a, b):
    """fp64 holds every integer sum here exactly."""
    return np.asarray(a).astype(np.float64) @ np.asarray(b).astype(np.float64)


def error(result, reference):
    """The largest difference, over the largest reference value. NaN counts as infinite."""
    result = np.asarray(result).astype(np.float64)
    assert result.shape == np.shape(reference)
    worst = np.abs(result - reference).max(initial=0) / (np.abs(reference).max(initial=0) or 1)
    return np.inf if np.isnan(worst) else worst
