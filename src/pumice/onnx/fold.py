"""What is known while a model is traced: its weights, its shapes, and what follows from them.

A known value is a tensor like any other, whose op is a `Constant`. When an operator's result
depends on constants alone, the interpreter computes it at once, and it becomes a constant too.
"""

from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.arrays import native
from pumice.graph.interpret import interpret
from pumice.graph.leaves import Constant
from pumice.graph.node import Tensor
from pumice.host.types import Array

LARGEST_TENSOR = 1 << 32
"""In bytes."""


class NeedsValue(Exception):
    """An operator needs the values of this tensor to build its nodes, but they come at run time."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def check_size(count: int, itemsize: int) -> None:
    if count * itemsize > LARGEST_TENSOR:
        raise ModelError(f"a tensor of {count:,} values is beyond the limit of 4 GiB")


def constant(value: Any, dtype: Any = None) -> Tensor:
    """Unlike `lift`, it doesn't copy the array, so nothing may change that."""
    array = np.asarray(native(np.asarray(value, dtype)), order="C")
    return Tensor(Constant(array), array.shape, array.dtype)


def is_known(x: Tensor) -> bool:
    return isinstance(x.op, Constant)


def folded(x: Tensor) -> Tensor:
    """The constant for a tensor that is computed from constants alone."""
    return x if is_known(x) else constant(interpret([x], {})[0])


def known(value: Any) -> Array:
    """The values of an input or of an attribute. Later opsets made inputs of many attributes."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if not isinstance(value.op, Constant):
        raise NeedsValue(value)
    return value.op.value


def integers(value: Any) -> list[int]:
    return [int(each) for each in known(value).ravel()]


def number(value: Any) -> Any:
    return known(value).item()


def scalar(x: Tensor | None) -> float | None:
    """The value of a tensor that is one known number."""
    return float(number(x)) if x is not None and is_known(x) and x.size == 1 else None
