"""The element types and matrix layouts that the C kernels and the NPU share."""

from enum import IntEnum
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Floats = npt.NDArray[np.float32]
Shape = tuple[int, ...]

ATOM = 16
"""The bytes that the NPU moves at a time for one row."""


class Precision(IntEnum):
    """An element type, numbered as the NPU's precision fields number it."""

    INT8 = 0
    INT16 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    INT32 = 4
    FLOAT32 = 5
    INT4 = 6
    TF32 = 7

    @property
    def bits(self) -> int:
        """Bits in device memory. NumPy spends a whole byte on an int4."""
        return (8, 16, 16, 16, 32, 32, 4, 32)[self]

    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[self]

    @property
    def is_float(self) -> bool:
        return self in (Precision.FLOAT16, Precision.BFLOAT16, Precision.FLOAT32, Precision.TF32)

    @property
    def group(self) -> int:
        """The columns in one group of packed weights."""
        return (32, 16, 16, 16, 16, 16, 64, 16)[self]

    def nbytes(self, count: int) -> int:
        return count * self.bits // 8

    @staticmethod
    def of(dtype: npt.DTypeLike) -> "Precision":
        precision = _PRECISIONS.get(np.dtype(dtype))
        if precision is None:
            raise TypeError(f"no kernel takes {np.dtype(dtype)}: cast with .astype(numpy.float32)")
        return precision


_TYPES = ("i1", "i2", "f2", ml_dtypes.bfloat16, "i4", "f4", ml_dtypes.int4, "f4")
_DTYPES: list[np.dtype[Any]] = [np.dtype(name) for name in _TYPES]
_PRECISIONS = {precision.dtype: precision for precision in reversed(Precision)}  # not TF32
_HOST_TYPES = ("bool", "uint8", "uint16", "uint32", "int64")  # pumice.h numbers them after TF32
_CODES: dict[np.dtype[Any], int] = {
    **_PRECISIONS,
    **{np.dtype(name): code for code, name in enumerate(_HOST_TYPES, len(Precision))},
}
_NAMED = {dtype.name: dtype for dtype in sorted(_CODES, key=str)}

ELEMENTS = tuple(_NAMED.values())
"""Every type that has an `element_code`."""
FLOATS = (Precision.FLOAT16.dtype, Precision.BFLOAT16.dtype, Precision.FLOAT32.dtype)
QUANTIZED = (Precision.INT8.dtype, Precision.INT16.dtype)
INTEGERS = (*QUANTIZED, Precision.INT32.dtype)


def element_code(dtype: npt.DTypeLike) -> int:
    """The number by which the C kernels know a type. A `Precision` keeps its own."""
    code = _CODES.get(np.dtype(dtype))
    if code is None:
        raise TypeError(f"no kernel takes {np.dtype(dtype)}: cast it to one of {', '.join(_NAMED)}")
    return code


def type_name(dtype: np.dtype[Any]) -> str:
    """What `named_type` reads back."""
    element_code(dtype)
    return dtype.name


def named_type(name: object) -> np.dtype[Any]:
    if not isinstance(name, str) or name not in _NAMED:
        raise TypeError(f"an element type is one of {', '.join(_NAMED)}")
    return _NAMED[name]


class Piece(NamedTuple):
    """`pm_piece` of pumice.h: where some columns of a matrix lie. Tables of them are int64."""

    base: int
    period: int
    line: int
    surface: int
    first: int
    columns: int

    def row_address(self, row: int) -> int:
        return self.base + row // self.period * self.line + row % self.period * ATOM
