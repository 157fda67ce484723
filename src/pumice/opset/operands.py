"""Gives the operands of an element-wise op one type, where that changes no value."""

import math
from typing import Any

import numpy as np

from pumice.graph.node import Tensor, lift
from pumice.host.types import FLOATS, Array


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def typed_number(op: str, value: Any, dtype: np.dtype[Any], may_vanish: bool = False) -> Tensor:
    is_whole = isinstance(value, int | np.integer) and dtype not in FLOATS
    try:
        with np.errstate(all="ignore"):
            number = np.array(value, np.int64 if is_whole else np.float64).astype(dtype)
    except OverflowError:
        raise ValueError(f"{op}: {dtype} can't hold an integer of that size") from None
    if dtype in FLOATS:
        lost = np.isinf(number) != math.isinf(value) or (value and not number and not may_vanish)
    else:
        lost = number != value
    if lost:
        raise ValueError(f"{op}: {dtype} can't hold {value}")
    return lift(float(value) if dtype == np.float32 else number)  # it may meet a float64


def like_typed(op: str, a: Any, b: Any, *, may_vanish: bool = False) -> list[Tensor]:
    """A number or a mask takes the other operand's type, if that can hold it.

    With `may_vanish`, a number may round to zero: such a term changes no sum, but such a factor
    would wipe out a product.
    """
    values = [x if is_number(x) else lift(x) for x in (a, b)]
    tensors = [x for x in values if isinstance(x, Tensor)]
    types = [x.dtype for x in tensors if x.dtype != bool]
    if not types and len(tensors) == 2:
        return tensors
    if not types and tensors and any(isinstance(x, bool) for x in values):
        return list(map(lift, values))  # True is a mask too, and NumPy's sum of masks is their `|`
    counts = tensors and all(isinstance(x, Tensor | int | np.integer) for x in values)
    dtype = np.dtype(types[0] if types else np.int32 if counts else np.float32)
    return [
        typed_number(op, x, dtype, may_vanish)
        if is_number(x)
        else (x.astype(dtype) if x.dtype == bool else x)
        for x in values
    ]


def saturated(values: Any, dtype: np.dtype[Any]) -> Array:
    """The nearest integers that the type holds."""
    limits = np.iinfo(dtype)
    result: Array = np.clip(np.rint(values), limits.min, limits.max).astype(dtype)
    return result


def pair(value: Any) -> Any:
    """A setting for both axes of an image, which may be given as one number."""
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    return tuple(int(each) if isinstance(each, np.integer) else each for each in both)


def sides(padding: Any) -> Any:
    """Top, left, bottom and right, which may be given as one number or as two."""
    return pair(padding) * 2 if len(pair(padding)) == 2 else pair(padding)
