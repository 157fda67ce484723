"""Checks of an op's operands and settings, which raise while a function is being traced."""

import math
import numbers
from typing import Any

import numpy as np

from pumice.compiler.tasks import gains
from pumice.graph.node import Tensor, lift
from pumice.graph.window import Pair, Window
from pumice.host.types import FLOATS, INTEGERS, Shape


def floats(op: str, x: Any) -> Tensor:
    tensor = lift(x)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{op} takes floats, not {tensor.dtype}: use .astype(numpy.float32)")
    return tensor


def arithmetic(op: str, x: Tensor) -> None:
    if x.dtype not in FLOATS + INTEGERS:
        raise TypeError(
            f"{op} takes floats, int8, int16 or int32, not {x.dtype}: cast with .astype()"
        )


def one_type(op: str, a: Tensor, b: Tensor) -> np.dtype[Any]:
    if a.dtype != b.dtype:
        raise TypeError(f"{op}: {a.dtype} and {b.dtype} differ; cast one to the other")
    return a.dtype


def broadcast(op: str, *operands: Tensor) -> Shape:
    shapes = [x.shape for x in operands]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{op}: shapes {' and '.join(map(str, shapes))} don't broadcast") from None


def dtype(op: str, value: Any) -> np.dtype[Any]:
    if not isinstance(value, np.dtype):
        raise TypeError(f"{op}: dtype must be an element type, not {type(value).__name__}")
    return value


def integer(op: str, name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an integer, not {value!r}")
    return int(value)


def axis(op: str, value: Any, x: Tensor) -> int:
    """An axis of x, counted from the first."""
    if not -x.ndim <= integer(op, "axis", value) < x.ndim:
        raise ValueError(f"{op}: the shape {x.shape} has no axis {value}")
    return int(value) % x.ndim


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


def integers(op: str, name: str, value: Any, count: int, least: int) -> tuple[Any, ...]:
    """A setting that is a tuple of so many integers."""
    if not isinstance(value, tuple) or len(value) != count:
        raise TypeError(f"{op}: {name} must be {count} integers, not {value!r}")
    if not all(least <= integer(op, name, each) < 2**24 for each in value):
        raise ValueError(f"{op}: {name} must be from {least} to 2**24, not {value}")
    return value


def image(op: str, x: Tensor) -> None:
    if x.ndim != 4 or not all(x.shape[2:]):
        raise ValueError(f"{op} takes [batch, channels, height, width], not the shape {x.shape}")


def window(op: str, value: Window, least_pad: int = 0) -> Window:
    for name in ("kernel", "stride", "dilation"):
        integers(op, name, getattr(value, name), 2, 1)
    integers(op, "padding", value.pads, 4, least_pad)
    return value


def slid(op: str, value: Window, x: Tensor) -> Pair:
    """The height and width that a window makes of an image."""
    image(op, x)
    if min(size := window(op, value).output(x.shape[2:])) < 1:
        raise ValueError(
            f"{op}: a window of {value.extent(0)} x {value.extent(1)} is larger than the image "
            f"{x.shape} with its padding"
        )
    return size
