"""Checks of an op's operands and settings, which raise while a function is being traced."""

import math
import numbers
from typing import Any

import numpy as np

from pumice.compiler.graph import FLOATS, Tensor, lift
from pumice.compiler.tasks import gains


def floats(op: str, x: Any) -> Tensor:
    tensor = lift(x)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{op} takes floats, not {tensor.dtype}: use .astype(numpy.float32)")
    return tensor


def with_rows(op: str, x: Tensor) -> Tensor:
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"{op} works along the last axis, but the shape is {x.shape}")
    return x


def finite(op: str, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be a Python number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise ValueError(f"{op}: {name} must be finite, not {number}")
    return number


def positive(op: str, name: str, value: Any) -> float:
    if (number := finite(op, name, value)) <= 0:
        raise ValueError(f"{op}: {name} must be above zero, not {value}")
    return number


def multiplier(op: str, name: str, value: Any) -> float:
    """A scale that the NPU's integer multipliers can apply."""
    if not gains.SMALLEST <= (number := positive(op, name, value)) <= gains.LARGEST:
        raise ValueError(f"{op}: {name} must be from 2**-32 to 2**14, not {value}")
    return number


def unscaled(op: str, dtype: np.dtype[Any], default: float | None, **scales: Any) -> None:
    """Refuses scales that were given for a type that has no use for them."""
    for name, value in scales.items():
        if value != default:
            raise TypeError(f"{op}: {name} doesn't apply to {dtype} operands; leave it out")
