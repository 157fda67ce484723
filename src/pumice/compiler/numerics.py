"""How operands of each type become the NPU's."""

from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

import numpy as np

from pumice.host.types import Precision

QUANTS = ("w8a8", "f16")
"""What floats can be packed as."""

ROTATION = 64
"""The block of the Hadamard rotation along K."""

_LARGEST = {Precision.INT8: 128, Precision.INT4: 8}
_FLOATS = (Precision.FLOAT16, Precision.BFLOAT16, Precision.FLOAT32)
_OPERANDS = {precision.dtype: precision for precision in (*_LARGEST, *_FLOATS)}


class Mode(IntEnum):
    """What the CPU does to an operand on its way into the NPU's layout."""

    COPY = 0
    SCALE = 1  # by a power of two for each row of A or column of B, to fill fp16's range
    QUANTIZE = 2  # rotate, which spreads outliers over their block, then round to int8


class Mark(IntFlag):
    """What scaling notes about a row of A or a column of B, as `csrc/kernels/encode.h` has it."""

    FAINT = 1  # a value is so far below the largest that it loses bits in fp16
    EMPTY = 2  # every value is zero
    NOT_FINITE = 4


class Encoding(NamedTuple):
    """An operand as the NPU holds it."""

    precision: Precision
    mode: Mode

    @property
    def depth_unit(self) -> int:
        return ROTATION if self.mode is Mode.QUANTIZE else 32

    @property
    def copies_floats(self) -> bool:
        return self.mode is Mode.COPY and self.precision.is_float


SCALED = Encoding(Precision.FLOAT16, Mode.SCALE)
_ROTATED = Encoding(Precision.INT8, Mode.QUANTIZE)


def operand_type(dtype: np.dtype[Any]) -> Precision:
    if dtype not in _OPERANDS:
        raise TypeError(
            f"matmul takes int8, int4, float16, bfloat16, float32 or float64, not {dtype}: "
            "cast with .astype(numpy.float32), or .astype(numpy.int8) if the values fit"
        )
    return _OPERANDS[dtype]


def weight_encoding(dtype: np.dtype[Any], quant: str | None) -> Encoding:
    """How a B of this type is packed."""
    given = operand_type(dtype)
    if quant is None:
        return SCALED if given is Precision.FLOAT32 else Encoding(given, Mode.COPY)
    if quant not in QUANTS:
        raise ValueError(f"quant must be 'w8a8', 'f16' or None, not {quant!r}")
    if not given.is_float:
        raise TypeError(f"quant={quant!r} takes floats: drop it, or use .astype(numpy.float32)")
    return _ROTATED if quant == "w8a8" else SCALED


def encodings(a: np.dtype[Any], b: Encoding, depth: int) -> tuple[Encoding, Encoding]:
    """The encodings of A and B in their product. B's changes only if A doesn't fit its type."""
    given = operand_type(a)
    if given.is_float != (b.precision.is_float or b.mode is Mode.QUANTIZE):
        raise TypeError(
            "matmul can't mix integer and float operands: "
            "cast the integer one with .astype(numpy.float32)"
        )
    if b.mode is Mode.QUANTIZE:
        return b, b
    if given.is_float:
        if given is b.precision:
            return Encoding(given, Mode.COPY), b
        return SCALED, b if b.precision is Precision.FLOAT16 else SCALED

    limit = (2**31 - 1) // (_LARGEST[given] * _LARGEST[b.precision])
    if depth > limit:
        raise ValueError(
            f"matmul: a sum of K = {depth} products could overflow int32; "
            f"the limit for these types is {limit}, so split K or cast to float16"
        )
    common = Encoding(given if given is b.precision else Precision.INT8, Mode.COPY)
    return common, common
