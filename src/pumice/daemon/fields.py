"""Checks of the values in a client's message, none of which is trusted."""

import math
from typing import Any, TypeVar

from pumice.host.types import named_type
from pumice.runtime.remote.description import Place

_T = TypeVar("_T")

LARGEST = 1 << 48
"""Of a size or an offset, so that no kernel's arithmetic on one overflows."""

_MOST_AXES = 32


def typed(value: object, kind: type[_T], name: str) -> _T:
    if type(value) is not kind:
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def integer(value: object, name: str, low: int = 0, high: int = LARGEST) -> int:
    if not low <= (number := typed(value, int, name)) <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}")
    return number


def integers(values: object, name: str, low: int = 0, high: int = LARGEST) -> tuple[int, ...]:
    if len(items := typed(values, list, name)) > _MOST_AXES:
        raise ValueError(f"{name} has more than {_MOST_AXES} values")
    return tuple(integer(item, name, low, high) for item in items)


def place(offset: Any, shape: Any, strides: Any, dtype: Any) -> tuple[Place, int]:
    """An aligned array with no byte before the start of its memory, and where its bytes end."""
    found = Place(
        integer(offset, "an offset"),
        integers(shape, "a shape"),
        integers(strides, "a stride", -LARGEST),
        named_type(dtype),
    )
    if len(found.shape) != len(found.strides):
        raise ValueError("an array needs one stride for each axis")
    if any(number % found.dtype.itemsize for number in (found.offset, *found.strides)):
        raise ValueError(f"an array of {found.dtype} isn't aligned")
    if not math.prod(found.shape):
        return found._replace(offset=0), 0
    reaches = [(n - 1) * stride for n, stride in zip(found.shape, found.strides, strict=True)]
    if found.offset + sum(reach for reach in reaches if reach < 0) < 0:
        raise ValueError("an array starts before its memory")
    return found, found.offset + sum(r for r in reaches if r > 0) + found.dtype.itemsize


def require_inside(end: int, size: int) -> None:
    if end > size:
        raise ValueError(f"an array ends at byte {end:,} of memory that has {size:,}")
