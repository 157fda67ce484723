"""How NumPy's arrays and indices are taken in, by tensors and device arrays alike."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.host.types import Array

COMPARING_FUNCTIONS = (np.array_equal, np.array_equiv)
"""These swallow the error of an operand that can't become an array, and answer False."""


def without_dispatch(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a NumPy function as if no argument had an `__array_function__`."""
    return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)


def stand_in(shape: tuple[int, ...]) -> Any:
    """An array of this shape that takes no memory, on which NumPy checks a view."""
    return np.broadcast_to(np.int8(0), shape)


def is_basic(part: Any) -> bool:
    """Whether this part of an index gives a view."""
    is_view = part is None or part is ... or isinstance(part, int | np.integer | slice)
    return is_view and not isinstance(part, bool)


def basic_index(key: Any) -> tuple[Any, ...]:
    """An index that gives a view, even of a single element."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if not is_basic(part):
            raise TypeError(f"index with integers and slices, not with {type(part).__name__}")
    return parts if ... in parts else (*parts, ...)


def as_array(value: Any) -> Array:
    """`numpy.asarray`, which would drop a mask and so use the values that it hides."""
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError("a masked array has no values under its mask: pass x.filled(0) or the like")
    return np.asarray(value)


def _narrowed(array: Array) -> Array:
    troubles: list[str] = []
    with np.errstate(over="call", under="call", call=lambda kind, _: troubles.append(kind)):
        narrow = array.astype(np.float32)
    if "overflow" in troubles:
        raise ValueError("a value is beyond the range of float32: scale it down")
    if troubles and np.abs(narrow).max() < np.finfo(np.float32).smallest_normal:
        raise ValueError("all values are below the range of float32: scale them up")
    return narrow


def native(value: Any) -> Array:
    """An array that the kernels can read. float64 narrows to float32, the widest that they take."""
    array = as_array(value)
    if array.dtype.kind == "f" and array.itemsize > 4:
        return _narrowed(array)
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="))
