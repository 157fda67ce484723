"""The layout of packed weights, which the NPU and the CPU kernels both read.

A block of a [K, N] matrix lies as [N / group][K / 32][group][32], where a group is 16 float, 32
int8 or 64 int4 columns. `Tiles` is a whole matrix as one such block. It depends on no driver and no
plan, so it is what files and sockets carry; a device cuts its own K slices and shares from it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pumice.compiler import numerics
from pumice.compiler.numerics import Encoding, Mark, Mode
from pumice.compiler.view import Address, View, shifted
from pumice.host.call import Call
from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import Array, Precision

TILE_DEPTH = 32

NO_FAINT = np.zeros((0, 3), np.int32)

_SEARCHED_VALUES = 1 << 20  # at a time, which bounds NumPy's temporaries


def measure_call(b: View, mode: Mode, scales: Address, marks: Address | None = None) -> Call:
    """Finds the scale of each column of a matrix, and the byte of its `Mark`."""
    (depth, columns), (k_stride, n_stride) = b.shape, b.strides
    strides = {"x_type": b.precision, "k_stride": k_stride, "n_stride": n_stride}
    found = {"scales": scales, "marks": marks}
    return Call("measure", x=b.address, **strides, depth=depth, columns=columns, mode=mode, **found)


def tile_call(
    b: View,
    encoding: Encoding,
    scales: Address,
    depth: range,
    columns: range,
    out: int,
    peak: Address | None = None,
) -> Call:
    """Packs a block of a matrix. What lies past its edges is zero.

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
        mode=encoding.mode,
        scales=shifted(scales, 4 * columns.start) if encoding.mode else None,
        out_type=encoding.precision,
        padded_depth=len(depth),
        padded_columns=len(columns),
        out=out,
        peak=peak,
    )


def faint_values(parts: Sequence[Array], scales: Array, marks: Array) -> Array:
    """The values that scaling into fp16 robs of bits, as `Tiles.faint` lists them."""
    found = [NO_FAINT]
    for part, start in side_by_side(parts):
        marked = np.flatnonzero(marks[start : start + part.shape[1]] == Mark.FAINT)
        step = max(1, _SEARCHED_VALUES // max(1, len(part)))
        for first in range(0, len(marked), step):
            columns = marked[first : first + step]
            values = part.T[columns].astype(np.float32)
            least_normal = scales[start + columns, None] * np.float32(2**-14)
            which, rows = np.nonzero((np.abs(values) < least_normal) & (values != 0))
            entries = (start + columns[which], rows, values[which, rows].view(np.int32))
            found.append(np.stack(entries, axis=1, dtype=np.int32))
    return np.concatenate(found)


def on_groups(parts: Sequence[Array], precision: Precision) -> Sequence[Array]:
    """Matrices that stand side by side, joined unless all but the last end on a whole group."""
    if not any(part.shape[1] % precision.group for part in parts[:-1]):
        return parts
    same = len({part.dtype for part in parts}) == 1
    return [np.hstack([part if same else part.astype(np.float32) for part in parts])]


def side_by_side(parts: Sequence[Array]) -> Iterator[tuple[Array, int]]:
    """Each matrix with its first column."""
    starts = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    return zip(parts, starts, strict=False)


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

    def __post_init__(self) -> None:
        shapes = self.layout(self.shape, self.encoding)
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
            if not inside or not in_order or self.encoding != numerics.SCALED:
                raise ValueError("the faint values of a packed weight don't fit it")

    @property
    def encoding(self) -> Encoding:
        return numerics.weight_encoding(self.dtype, self.quant)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes + self.faint.nbytes

    @staticmethod
    def layout(
        shape: tuple[int, int], encoding: Encoding
    ) -> tuple[tuple[int, int, int], tuple[int]]:
        """The shapes of `data` and `scales`."""
        depth, columns = shape
        if min(shape) < 0:
            raise ValueError(f"a weight can't have the shape {list(shape)}")
        tiles = grid(encoding.precision, round_up(depth, encoding.depth_unit), columns)
        return tiles, (columns if encoding.mode else 0,)

    @staticmethod
    def blank(shape: tuple[int, int], dtype: np.dtype[Any], quant: str | None) -> "Tiles":
        """A matrix of zeros."""
        data, scales = Tiles.layout(shape, numerics.weight_encoding(dtype, quant))
        return Tiles(shape, dtype, quant, np.zeros(data, np.uint8), np.ones(scales, np.float32))

    @staticmethod
    def of(parts: Sequence[Array], quant: str | None) -> "Tiles":
        """Packs matrices side by side, without a device."""
        shape = (parts[0].shape[0], sum(part.shape[1] for part in parts))
        tiles = Tiles.blank(shape, parts[0].dtype, quant)
        encoding = tiles.encoding
        group, depth = encoding.precision.group, range(tiles.data.shape[1] * TILE_DEPTH)
        marks = np.zeros(shape[1], np.uint8)
        for part, start in side_by_side(on_groups(parts, encoding.precision)):
            if not part.size:
                continue
            b, scales = View.of(part), tiles.scales.ctypes.data + 4 * start
            if encoding.mode:
                measure_call(b, encoding.mode, scales, marks.ctypes.data + start).run()
            columns, out = range(round_up(part.shape[1], group)), tiles.data[start // group :]
            tile_call(b, encoding, scales, depth, columns, out.ctypes.data).run()
        return replace(tiles, faint=faint_values(parts, tiles.scales, marks))
