"""The formats in which the NPU takes the operands of a product, and the table of them.

A format works on lines. A line is a row of A or a column of B, so it runs along K. It is held as
codes, which the NPU multiplies, and a scale, which the CPU applies to the sums. Arrays here have
one line in each row, so a weight is [N, K], as checkpoints store it.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from pumice.graph.slices import wanted_slice
from pumice.host.call import Call
from pumice.host.types import Array, Floats, Precision

_TINY = np.finfo(np.float32).tiny


class Mode(IntEnum):
    """How a line's values become codes. `csrc/kernels/encode.h` has the same numbers."""

    COPY = 0  # they are the codes, and there is no scale
    SCALE = 1  # by a power of two, to fill fp16's range
    QUANTIZE = 2  # by rounding to integers


@dataclass(frozen=True)
class Format:
    name: str
    precision: Precision
    mode: Mode = Mode.COPY
    rotation: int = 0
    """The block of a Hadamard rotation along K, which spreads outliers before rounding, or 0."""
    inputs: "Format | None" = None
    """The format of `activations`, if it is another."""

    @staticmethod
    def plain(precision: Precision) -> "Format":
        return Format(precision.dtype.name, precision)

    @property
    def activations(self) -> "Format":
        """The format of the rows of floats that a weight in this format multiplies."""
        return self.inputs or self

    @property
    def depth_unit(self) -> int:
        """Zeros pad a line to a multiple of this."""
        return self.rotation or 32

    @property
    def is_rounded(self) -> bool:
        return self.mode is Mode.QUANTIZE

    @property
    def copies_floats(self) -> bool:
        return self.mode is Mode.COPY and self.precision.is_float

    @property
    def code_type(self) -> np.dtype[Any]:
        """4-bit codes are held as int8, which NumPy can compute with."""
        return self.precision.dtype if self.precision.is_float else np.dtype(np.int8)

    def rotate(self, lines: Array) -> Floats:
        """Pads lines and rotates them. The rotation is orthonormal, and its own inverse."""
        padding = [(0, 0)] * (lines.ndim - 1) + [(0, -lines.shape[-1] % self.depth_unit)]
        padded: Floats = np.pad(lines.astype(np.float32, copy=False), padding)
        if not self.rotation:
            return padded
        signs = np.ones((1, 1), np.float32)
        while len(signs) < self.rotation:
            signs = np.block([[signs, signs], [signs, -signs]])
        rotated: Floats = padded.reshape(-1, self.rotation) @ (signs / self.rotation**0.5)
        return rotated.reshape(padded.shape)

    def scales(self, rotated: Floats) -> Floats:
        """Rounding gives NaN for a line that is not finite.

        At 4 bits, eight steps are tried, of which the narrower clip the largest values. The one of
        least squared error is then widened until the line's codes pass the certificate.
        """
        if self.precision is Precision.INT4:
            (rows, width), x = rotated.shape, np.ascontiguousarray(rotated, np.float32)
            scales, slice = np.empty(rows, np.float32), wanted_slice(width)
            Call("int4_scales", x=x, rows=rows, width=width, slice=slice, scales=scales).run()
            return scales
        largest = np.abs(rotated).max(axis=1, initial=0)
        if self.is_rounded:
            found = np.where(np.isfinite(largest), np.maximum(largest / 127, _TINY), np.nan)
        else:
            found = np.ldexp(np.float32(1), np.maximum(np.frexp(largest)[1] - 15, -149))
        return np.where(largest == 0, 1, found).astype(np.float32)

    def round(self, rotated: Floats, scales: Floats) -> Array:
        """The nearest codes."""
        steps = rotated / scales[:, None]
        if self.is_rounded:
            steps[np.isnan(scales)] = 0
            low, high = (-8, 7) if self.precision is Precision.INT4 else (-127, 127)
            np.rint(steps, out=steps).clip(low, high, out=steps)
        return steps.astype(self.code_type)

    def quantize(self, lines: Array) -> tuple[Array, Floats]:
        """The codes and scales of lines. At 8 and 16 bits, C kernels do the same, faster."""
        scales = self.scales(rotated := self.rotate(lines))
        return self.round(rotated, scales), scales

    def dequantize(self, codes: Array, scales: Floats) -> Floats:
        """The lines that codes stand for, with their padding."""
        return self.rotate(codes) * scales[:, None]


SCALED = Format("f16", Precision.FLOAT16, Mode.SCALE)
_W8A8 = Format("w8a8", Precision.INT8, Mode.QUANTIZE, 64)
_UNROTATED = Format("w8a8-unrotated", Precision.INT8, Mode.QUANTIZE)
_ALL = (
    _W8A8,
    Format("w4a8", Precision.INT4, Mode.QUANTIZE, 64, _W8A8),
    SCALED,
    _UNROTATED,
    Format("w4a8-unrotated", Precision.INT4, Mode.QUANTIZE, 0, _UNROTATED),
)

FORMATS = {each.name: each for each in _ALL}
"""What floats can be packed as. Those without a rotation are for imported codes."""

_PLAIN = (Precision.INT8, Precision.INT4, Precision.FLOAT16, Precision.BFLOAT16)
OPERANDS = {each.dtype: Format.plain(each) for each in _PLAIN} | {np.dtype(np.float32): SCALED}
"""The types that a matmul takes, each with the format that it gets unless another is named."""


def format_of(dtype: np.dtype[Any], quant: str | None = None) -> Format:
    if dtype not in OPERANDS:
        raise TypeError(
            f"matmul takes int8, int4, float16, bfloat16, float32 or float64, not {dtype}: "
            "cast with .astype(numpy.float32), or .astype(numpy.int8) if the values fit"
        )
    if quant is None:
        return OPERANDS[dtype]
    if not isinstance(quant, str) or quant not in FORMATS:
        raise ValueError(f"quant must be {', '.join(map(repr, FORMATS))} or None, not {quant!r}")
    if not OPERANDS[dtype].precision.is_float:
        raise TypeError(f"quant={quant!r} takes floats: drop it, or use .astype(numpy.float32)")
    return FORMATS[quant]


def product_formats(
    dtype: np.dtype[Any], b: Format, depth: int, *, resident: bool = False
) -> tuple[Format, Format]:
    """The formats of A, which has that type, and of B. B's changes only if A doesn't fit it."""
    a = format_of(dtype)
    if a.precision.is_float != (b.precision.is_float or b.is_rounded):
        raise TypeError(
            "matmul can't mix integer and float operands: "
            "cast the integer one with .astype(numpy.float32)"
        )
    if b.is_rounded:
        return b.activations, b
    if a.precision.is_float:
        if a.precision is b.precision:
            return a, b
        return SCALED, b if b.precision is Precision.FLOAT16 else SCALED

    limit = (2**31 - 1) >> (a.precision.bits - 1 + b.precision.bits - 1)
    if depth > limit:
        raise ValueError(
            f"matmul: a sum of K = {depth} products could overflow int32; "
            f"the limit for these types is {limit}, so split K or cast to float16"
        )
    if resident and b.precision is Precision.INT4:  # an int8 row goes as two int4 rows
        return a, b
    common = a if a == b else Format.plain(Precision.INT8)
    return common, common
