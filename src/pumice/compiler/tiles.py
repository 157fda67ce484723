"""The layout of packed weights, which the NPU and the CPU kernels both read.

A block of a [K, N] matrix lies as [N / group][K / 32][group][32], where a group is 16 float, 32
int8 or 64 int4 columns. `Tiles` is a whole matrix as one such block. It depends on no driver and no
plan, so it is what files and sockets carry; a device cuts its own K slices and shares from it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntFlag
from typing import Any

import numpy as np

from pumice.compiler.certify import certified_totals, deepest_slice
from pumice.compiler.view import Address, View, shifted
from pumice.graph.formats import SCALED, Format, format_of
from pumice.graph.slices import DEEPEST_SLICE, SLICE_UNIT
from pumice.host.call import Call
from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import ATOM, Array, Floats, Piece, Precision

TILE_DEPTH = 32

EXPERT_COLUMNS = 64
"""An expert has a multiple of so many columns, so that it is whole tiles in every format."""

NO_FAINT = np.zeros((0, 3), np.int32)

_BLOCK_VALUES = 1 << 19  # at a time, which keeps temporary arrays small


class Mark(IntFlag):
    """What scaling notes about a row of A or a column of B, as `csrc/kernels/encode.h` has it."""

    FAINT = 1  # a value is so far below the largest that it loses bits in fp16
    EMPTY = 2  # every value is zero
    NOT_FINITE = 4


def measure_call(b: View, scales: Address, marks: Address | None = None) -> Call:
    """Finds each column's scale for fp16, and the byte of its `Mark`."""
    (depth, columns), (k_stride, n_stride) = b.shape, b.strides
    strides = {"x_type": b.precision, "k_stride": k_stride, "n_stride": n_stride}
    found = {"scales": scales, "marks": marks}
    return Call("measure", x=b.address, **strides, depth=depth, columns=columns, **found)


def tile_call(
    b: View,
    precision: Precision,
    depth: range,
    columns: range,
    out: int,
    scales: Address | None = None,
    peak: Address | None = None,
) -> Call:
    """Packs a block of a matrix, scaled into fp16 if `scales` is given. Zeros pad it.

    The float at `peak` rises to the largest magnitude that is packed.
    """
    return Call(
        "tile",
        x=b.at(depth.start, columns.start),
        x_type=b.precision,
        k_stride=b.strides[0],
        n_stride=b.strides[1],
        depth=len(range(b.shape[0])[depth.start : depth.stop]),
        columns=len(range(b.shape[1])[columns.start : columns.stop]),
        scales=None if scales is None else shifted(scales, 4 * columns.start),
        out_type=precision,
        padded_depth=len(depth),
        padded_columns=len(columns),
        out=out,
        peak=peak,
    )


def suits_pack(b: View) -> bool:
    """Whether what `pack_call` holds of the matrix at a time stays in the second-level cache."""
    return b.shape[0] <= (32768 if b.strides[0] == b.dtype.itemsize else 8192)


def pack_call(
    b: View, columns: range, slices: Sequence[tuple[range, int]], scales: Address, marks: Any
) -> Call:
    """`measure_call` for some columns, and `tile_call` for each of `slices`, in one read of them.

    A slice is its rows and the address of its tiles. `marks` is an address or None.
    """
    return Call(
        "pack",
        x=b.at(0, columns.start),
        x_type=b.precision,
        k_stride=b.strides[0],
        n_stride=b.strides[1],
        depth=b.shape[0],
        columns=len(range(b.shape[1])[columns.start : columns.stop]),
        padded_columns=len(columns),
        scales=shifted(scales, 4 * columns.start),
        marks=marks and shifted(marks, columns.start),
        slices=np.array([(out, depth.start, len(depth)) for depth, out in slices], np.int64),
        slice_count=len(slices),
    )


def tiled(lines: Array, precision: Precision, scales: Address | None = None) -> Array:
    """An [N, K] matrix as the bytes of a block."""
    lines = lines.view(precision.dtype) if precision is Precision.INT4 else lines
    data = np.empty(grid(precision, *lines.shape[::-1]), np.uint8)
    depth, columns = range(data.shape[1] * TILE_DEPTH), range(len(data) * precision.group)
    tile_call(View.of(lines.T), precision, depth, columns, data.ctypes.data, scales).run()
    return data


def untiled(data: Array, precision: Precision) -> Array:
    """The [N, K] codes of a block, with its padding. 4-bit codes come as int8."""
    groups, depth, _ = data.shape
    if precision is Precision.INT4:
        data = np.stack([data << 4, data], axis=-1).view(np.int8) >> 4
    else:
        data = data.view(precision.dtype)
    runs = data.reshape(groups, depth, precision.group, TILE_DEPTH).swapaxes(1, 2)
    return runs.reshape(groups * precision.group, depth * TILE_DEPTH)


def _rounded(b: Array, format: Format) -> tuple[Array, Floats]:
    """`format.quantize(b.T)`. At 8 bits, the kernel that rounds the rows of A does it."""
    if format.precision is Precision.INT4:
        with np.errstate(invalid="ignore", over="ignore"):  # such a column's scale is NaN
            return format.quantize(np.ascontiguousarray(b.T))
    (depth, count), x = b.shape, View.of(b)
    codes = np.empty((count, round_up(depth, format.depth_unit)), np.int8)
    scales = np.empty(count, np.float32)
    pieces = np.array(Piece(codes.ctypes.data, 1, codes.shape[1], ATOM, 0, codes.shape[1]), "i8")
    lines = {"x": b, "x_type": x.precision, "rows": count, "width": depth}
    lines |= {"row_stride": x.strides[1], "column_stride": x.strides[0]}
    how = {"mode": format.mode, "rotation": format.rotation, "out_type": format.precision}
    Call("stage", **lines, **how, measure=1, scales=scales, pieces=pieces, piece_count=1).run()
    return codes, scales


def faint_values(b: Array, scales: Array, marks: Array) -> Array:
    """The values that scaling into fp16 robs of bits, as `Tiles.faint` lists them."""
    found, marked = [NO_FAINT], np.flatnonzero(marks == Mark.FAINT)
    step = max(1, _BLOCK_VALUES // max(1, len(b)))
    for first in range(0, len(marked), step):
        columns = marked[first : first + step]
        values = b.T[columns].astype(np.float32)
        least_normal = scales[columns, None] * np.float32(2**-14)
        which, rows = np.nonzero((np.abs(values) < least_normal) & (values != 0))
        entries = (columns[which], rows, values[which, rows].view(np.int32))
        found.append(np.stack(entries, axis=1, dtype=np.int32))
    return np.concatenate(found)


def grid(precision: Precision, depth: int, columns: int) -> tuple[int, int, int]:
    """A block's groups of columns, its tiles along K, and the bytes of a tile."""
    tile_bytes = precision.nbytes(precision.group * TILE_DEPTH)
    return ceil_div(columns, precision.group), ceil_div(depth, TILE_DEPTH), tile_bytes


@dataclass(frozen=True, eq=False)
class Tiles:
    """A packed [K, N] matrix in ordinary memory. `dtype` and `quant` say what it was packed from.

    Raises `ValueError` or `TypeError` unless the fields agree, so they may come from outside.
    """

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    quant: str | None
    data: Array
    """uint8, of the shape that `layout` gives."""
    scales: Array
    """float32: one for each column, or none where the values are copied as they are."""
    faint: Array = field(default_factory=lambda: NO_FAINT)
    """int32 [count, 3]: the values that lie over 2^28 times below the largest of their column.

    fp16 can't hold them, so each is kept here as its column, its row and its float32 bits, in the
    order of the columns. An ordinary matrix has about one in 10^8.
    """
    slice: int = 0
    """Of 4-bit weights: the depth of the K slices that they are certified for, if that is known.

    A device checks the slices that it cuts once more, so a false claim gives an error.
    """
    experts: int = 1
    """How many matrices of one size stand side by side in it, for `matmul_by_expert`."""

    def __post_init__(self) -> None:
        shapes = self.layout(self.shape, self.format)
        for array, dtype, shape in zip((self.data, self.scales), ("u1", "f4"), shapes, strict=True):
            if array.dtype != dtype or array.shape != shape:
                raise ValueError(
                    f"a packed weight of shape {list(self.shape)} needs "
                    f"{np.dtype(dtype)}{list(shape)}, not {array.dtype}{list(array.shape)}"
                )
        if self.faint.dtype != np.int32 or self.faint.shape[1:] != (3,):
            raise ValueError("the faint values of a packed weight must be int32[count, 3]")
        if len(self.faint):
            columns, rows, _ = self.faint.T
            inside = rows.min() >= 0 and rows.max() < self.shape[0]
            inside = inside and columns[0] >= 0 and columns[-1] < self.shape[1]
            in_order = (columns[1:] >= columns[:-1]).all()
            if not inside or not in_order or self.format != SCALED:
                raise ValueError("the faint values of a packed weight don't fit it")
        if self.slice not in range(0, DEEPEST_SLICE + 1, SLICE_UNIT):
            raise ValueError(f"a packed weight can't have slices of {self.slice}")
        columns, unit = self.shape[1], self.experts * EXPERT_COLUMNS
        if self.experts != 1 and not (0 < unit <= columns and columns % unit == 0):
            raise ValueError(f"{columns} columns can't be {self.experts} experts")

    def certified(self) -> "Tiles":
        """With its `slice` found, if it needs one."""
        if self.slice or self.format.precision is not Precision.INT4:
            return self
        return replace(self, slice=deepest_slice(self.data, self.shape[0]))

    @property
    def format(self) -> Format:
        return format_of(self.dtype, self.quant)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes + self.faint.nbytes

    @staticmethod
    def layout(shape: tuple[int, int], format: Format) -> tuple[tuple[int, int, int], tuple[int]]:
        """The shapes of `data` and `scales`."""
        depth, columns = shape
        if min(shape) < 0:
            raise ValueError(f"a weight can't have the shape {list(shape)}")
        tiles = grid(format.precision, round_up(depth, format.depth_unit), columns)
        return tiles, (columns if format.mode else 0,)

    @staticmethod
    def blank(shape: tuple[int, int], dtype: np.dtype[Any], quant: str | None) -> "Tiles":
        """A matrix of zeros."""
        data, scales = Tiles.layout(shape, format_of(dtype, quant))
        return Tiles(shape, dtype, quant, np.zeros(data, np.uint8), np.ones(scales, np.float32))

    @staticmethod
    def of(parts: Sequence[Array], quant: str | None) -> "Tiles":
        """Packs matrices side by side, without a device."""
        if len(parts) > 1:
            return Tiles.joined([Tiles.of([part], quant) for part in parts])
        b, format = parts[0], format_of(parts[0].dtype, quant)
        if format.is_rounded:
            tiles, group = Tiles.blank((len(b), b.shape[1]), b.dtype, quant), format.precision.group
            step = round_up(ceil_div(_BLOCK_VALUES, max(1, len(b))), group)
            for n in range(0, b.shape[1], step):
                codes, tiles.scales[n : n + step] = _rounded(b[:, n : n + step], format)
                tiles.data[n // group : (n + step) // group] = tiled(codes, format.precision)
            return tiles.certified()
        scales = np.ones(b.shape[1] if format.mode else 0, np.float32)
        marks = np.zeros(len(scales), np.uint8)
        if format.mode:
            measure_call(View.of(b), scales.ctypes.data, marks.ctypes.data).run()
        data = tiled(b.T, format.precision, scales.ctypes.data if format.mode else None)
        faint = faint_values(b, scales, marks)
        return Tiles((len(b), b.shape[1]), b.dtype, quant, data, scales, faint).certified()

    @staticmethod
    def from_codes(
        codes: Array,
        scales: Floats,
        format: Format,
        *,
        depth: int | None = None,
        dtype: Any = np.float32,
        slice: int | None = None,
    ) -> "Tiles":
        """Lays out [N, K] codes as they are. `depth` is K without the padding of a rotation.

        4-bit codes must pass the certificate for `slice`. Without one, they get the best they can.
        """
        shape = (codes.shape[1] if depth is None else depth, len(codes))
        padded = round_up(shape[0], format.depth_unit)
        least = padded if format.rotation else shape[0]
        if codes.dtype != format.code_type or not least <= codes.shape[1] <= padded:
            wanted, given = f"{format.code_type}[N, {padded}]", list(codes.shape)
            raise ValueError(f"{format.name} needs codes of {wanted}, not {codes.dtype}{given}")
        is_int4 = format.precision is Precision.INT4
        if is_int4 and not -8 <= codes.min(initial=0) <= codes.max(initial=0) <= 7:
            raise ValueError(f"{format.name} needs codes from -8 to 7")
        data, scales = tiled(codes, format.precision), np.array(scales, np.float32)
        tiles = Tiles(
            shape, np.dtype(dtype), format.name, data, scales, slice=is_int4 * (slice or 0)
        )
        if tiles.slice:
            certified_totals(data, tiles.slice)
        return tiles.certified()

    def codes(self) -> Array:
        """What `from_codes` takes."""
        return untiled(self.data, self.format.precision)[: self.shape[1]]

    def values(self) -> Floats:
        """The [N, K] values that the codes and scales stand for."""
        return self.format.dequantize(self.codes(), self.scales)[:, : self.shape[0]]

    @staticmethod
    def joined(parts: Sequence["Tiles"]) -> "Tiles":
        """Matrices of one format side by side."""
        first, precision = parts[0], parts[0].format.precision
        if len(parts) == 1:
            return first
        if any((part.format, part.shape[0]) != (first.format, first.shape[0]) for part in parts):
            raise ValueError("matrices that are joined must have one format and one depth")
        if any(part.shape[1] % precision.group for part in parts[:-1]):
            data = tiled(np.concatenate([part.codes() for part in parts]), precision)
        else:
            data = np.concatenate([part.data for part in parts])
        shape = (first.shape[0], sum(part.shape[1] for part in parts))
        scales = np.concatenate([part.scales for part in parts])
        starts = itertools.accumulate((part.shape[1] for part in parts), initial=0)
        faint = [
            part.faint + np.array([n, 0, 0], "i4") for part, n in zip(parts, starts, strict=False)
        ]
        slice = first.slice if all(part.slice == first.slice for part in parts) else 0
        whole = Tiles(shape, first.dtype, first.quant, data, scales, np.concatenate(faint), slice)
        return whole.certified()
