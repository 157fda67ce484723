"""Resident weights: B, packed once, and cut into the K slices and shares that its plan reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.certify import certified_totals
from pumice.compiler.planner import Packing, resident_packing
from pumice.compiler.tiles import (
    NO_FAINT,
    TILE_DEPTH,
    Mark,
    Tiles,
    faint_values,
    grid,
    measure_call,
    pack_call,
    suits_pack,
    tile_call,
    untiled,
)
from pumice.compiler.view import View
from pumice.driver.base import Buffer, Role
from pumice.errors import DeviceError
from pumice.graph.formats import SCALED, Format
from pumice.host.call import Call
from pumice.host.sizes import cut, round_up
from pumice.host.types import Array, Precision

Source = Sequence[Array] | Tiles
"""Matrices that stand side by side, or one that is packed already."""


def shape_of(source: Source) -> tuple[int, int]:
    if isinstance(source, Tiles):
        return source.shape
    return source[0].shape[0], sum(part.shape[1] for part in source)


class Packed:
    """One packing of a [K, N] matrix: a buffer for each share, holding its K slices in turn.

    If the matrix is several `experts` side by side, `packing` is that of one. A buffer then has
    its share of each in turn, so a task can go from one to another by its address alone.
    """

    def __init__(
        self,
        backend: Backend,
        shape: tuple[int, int],
        format: Format,
        packing: Packing,
        zone: int,
        experts: int = 1,
    ) -> None:
        self.backend = backend
        self.experts = experts
        self.shape = shape
        self.format = format
        self.packing = packing
        self.scales = np.ones(shape[1] if format.mode else 0, np.float32)
        sizes = [format.precision.nbytes(len(k) * len(n)) for k, n in packing.shares]
        self.buffers = [
            backend.allocate(size * experts, backend.window(hand, zone), Role.WEIGHT)
            for hand, size in enumerate(sizes)
        ]
        self.strides = dict(zip(self.buffers, sizes, strict=True))
        """The bytes from one expert to the next."""
        self._totals: dict[int, Array] = {}
        """By a slice's first row: each column's sum of int4 weights, on an NPU."""
        target = backend.target
        if (
            format.precision is Precision.INT4
            and target.driver != "cpu"
            and target.forms(format.precision)
        ):
            columns = round_up(shape[1], format.precision.group)
            firsts = {k.start for k, _, _ in self._slices()}
            self._totals = {first: np.zeros(columns, "i2") for first in firsts}
        # The rest is what the check after a float product reads.
        self.marks = np.zeros(shape[1] if format == SCALED else 0, np.uint8)
        self.peak = np.zeros(1, np.float32)
        """The largest magnitude that was copied in, or infinity if any value was not finite."""
        self.faint = NO_FAINT
        slices = [(d.ctypes.data, k.start, len(k), n.start, len(n)) for k, n, d in self._slices()]
        self._slice_table = np.array(slices, np.int64)
        self.description = np.array([self._slice_table.ctypes.data, len(slices), 0, 0], np.int64)
        """A `packed_matrix` of `csrc/kernels/check.c`."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers) + self.scales.nbytes + self.faint.nbytes

    def locate(self, depth: range, column: int) -> tuple[Buffer, int]:
        """The buffer and offset where a K slice's columns start, from `column` on."""
        for buffer, (k, n) in zip(self.buffers, self.packing.shares, strict=True):
            if depth.start in k and column in n:
                before = (depth.start - k.start) * len(n) + (column - n.start) * len(depth)
                return buffer, self.format.precision.nbytes(before)
        raise AssertionError(f"no share holds row {depth.start}, column {column}")

    def totals(self, depth: range, column: int) -> int:
        """The address of the sums of a K slice's weights, from `column` on."""
        return int(self._totals[depth.start].ctypes.data) + 2 * column

    def _certify(self) -> None:
        for depth, n, data in self._slices() if self._totals else ():
            self._totals[depth.start][n.start : n.stop] = certified_totals(data, len(depth))

    def write(self, source: Source) -> None:
        self.peak[:] = 0
        if not isinstance(source, Tiles) and (self.format.is_rounded or len(source) > 1):
            source = Tiles.of(source, self.format.name if self.format.mode else None)
        if isinstance(source, Tiles):
            self.scales[:] = source.scales
            for own, theirs in self._overlaps(source):
                own[...] = theirs
            calls = self._survey(source) if self.format.precision.is_float else []
            self.backend.run(calls + self._flushes())
            self._keep_faint(source.faint.copy())
        else:  # straight into the buffers, since training does this at every step
            self.backend.run([*self._packing_calls(View.of(source[0])), *self._flushes()])
            self._keep_faint(faint_values(source[0], self.scales, self.marks))
        self._certify()

    def _keep_faint(self, faint: Array) -> None:
        # In one statement, so that Ctrl-C can't leave programs reading a freed list.
        self.description[2:], self.faint = (faint.ctypes.data, len(faint)), faint

    def _survey(self, tiles: Tiles) -> list[Call]:
        """Finds what packing would have noted about float tiles that came ready-made."""
        precision = self.format.precision
        if self.format == SCALED:
            self.marks[:] = 0
            self.marks[tiles.faint[:, 0]] = Mark.FAINT
            columns = np.flatnonzero(self.scales == 1)  # the scale that a column of zeros gets
            runs = tiles.data.reshape(*tiles.data.shape[:2], precision.group, 2 * TILE_DEPTH)
            used = runs[columns // precision.group, :, columns % precision.group].any(axis=(1, 2))
            self.marks[columns[~used]] = Mark.EMPTY
        return [
            Call(
                "find_peak",
                x=data,
                type=precision,
                rows=len(data),
                stride=data.strides[0],
                width=data.strides[0] // 2,
                peak=self.peak,
            )
            for _, _, data in self._slices()
        ]

    def moved(self, zone: int) -> "Packed":
        """A copy in another zone."""
        copy = Packed(self.backend, self.shape, self.format, self.packing, zone, self.experts)
        copy.scales[:], copy.marks[:], copy.peak[:] = self.scales, self.marks, self.peak
        copy._keep_faint(self.faint)
        for new, old in zip(copy.buffers, self.buffers, strict=True):
            new.data[:] = old.data
        copy._certify()
        self.backend.run(copy._flushes())
        return copy

    def copy_to(self, tiles: Tiles) -> None:
        tiles.scales[:] = self.scales
        for own, theirs in self._overlaps(tiles):
            theirs[...] = own

    def read(self) -> Array:
        """The matrix again, exactly as it is held. A rotation can't be undone exactly."""
        assert not self.format.is_rounded
        precision = self.format.precision
        whole = np.zeros(self.shape, precision.dtype)
        for depth, n, data in self._slices():
            block = untiled(data, precision).T
            into = whole[depth.start : depth.stop, n.start : n.stop]
            into[...] = block[: into.shape[0], : into.shape[1]]
        if not self.format.mode:
            return whole
        whole = whole.astype(np.float32) * self.scales
        columns, rows, bits = self.faint.T
        whole[rows, columns] = bits.view(np.float32)
        return whole

    def _flushes(self) -> list[Call]:
        return [call for buffer in self.buffers for call in self.backend.flush(buffer.span())]

    def _slices(self) -> Iterator[tuple[range, range, Array]]:
        """The rows and columns of each K slice of each share, and its tiles."""
        precision, columns = self.format.precision, self.shape[1] // self.experts
        for k, n in self.packing.shares:
            for depth in cut(k, self.packing.slice):
                buffer, offset = self.locate(depth, n.start)
                size = precision.nbytes(len(depth) * len(n))
                for expert in range(self.experts):
                    data = buffer.data[offset + expert * self.strides[buffer] :][:size]
                    own = range(expert * columns + n.start, expert * columns + n.stop)
                    yield depth, own, data.reshape(grid(precision, len(depth), len(n)))

    def _overlaps(self, tiles: Tiles) -> Iterator[tuple[Array, Array]]:
        """The same tiles here and there. A slice may end in more padding, which stays zero."""
        group = self.format.precision.group
        for depth, n, data in self._slices():
            rows = slice(depth.start // TILE_DEPTH, depth.stop // TILE_DEPTH)
            theirs = tiles.data[n.start // group : n.stop // group, rows]
            yield data[:, : theirs.shape[1]], theirs

    def _packing_calls(self, b: View) -> Iterator[Call]:
        scales = self.scales.ctypes.data if self.format.mode else None
        if scales and suits_pack(b):
            by_columns = defaultdict(list)
            for depth, n, data in self._slices():
                by_columns[n].append((depth, data.ctypes.data))
            for n, slices in by_columns.items():
                yield pack_call(b, n, slices, scales, self.marks.ctypes.data)
            return
        if scales:
            yield measure_call(b, scales, self.marks.ctypes.data)
        peak = self.peak.ctypes.data if self.format.copies_floats else None
        for depth, n, data in self._slices():
            yield tile_call(b, self.format.precision, depth, n, data.ctypes.data, scales, peak)


class Resident:
    """A weight on a device. A use that can't read its first packing gets another, kept in step."""

    def __init__(
        self,
        backend: Backend,
        source: Source,
        format: Format,
        *,
        spread: bool = True,
        experts: int = 1,
    ) -> None:
        """Without `spread` it stays in the first zone. Tiles know their own `experts`."""
        self.backend = backend
        self.shape = shape_of(source)
        self.experts = source.experts if isinstance(source, Tiles) else experts
        self._one = self.shape[0], self.shape[1] // self.experts
        self.format = format
        self.version = 0
        """Counts the writes, so that copies can tell when they are stale."""
        source = self._prepared(source)
        self.slice = source.slice if isinstance(source, Tiles) else 0
        """As `Tiles.slice`."""
        if spread:
            backend.zones.settle(self, self._allocate)
        else:
            backend.zones.confined.add(self)
            self._allocate(0)
        self.write(source)

    def _allocate(self, zone: int) -> None:
        packing = resident_packing(self.backend.target, self._one, self.format, self.slice)
        self._packed = [Packed(self.backend, self.shape, self.format, packing, zone, self.experts)]
        self.zone = zone

    def _prepared(self, source: Source) -> Source:
        """The packing of 4-bit weights depends on their values, so those are tiled first."""
        if self.format.precision is not Precision.INT4:
            return source
        if isinstance(source, Tiles):
            return source.certified()
        return Tiles.of(source, self.format.name if self.format.mode else None)

    def _reslice(self, slice: int) -> None:
        """New values may need other slices, and then the programs that use it are built again."""
        packing = resident_packing(self.backend.target, self._one, self.format, slice)
        if packing != self._packed[0].packing:
            fresh = Packed(self.backend, self.shape, self.format, packing, self.zone, self.experts)
            self.backend.zones.forget(self)
            self._torn, self._packed = True, [fresh]
        self.slice = slice

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self._packed)

    def write(self, source: Source) -> None:
        """If it raises, the weight can't be used until a write succeeds."""
        source = self._prepared(source)
        if isinstance(source, Tiles) and source.slice != self.slice:
            self._reslice(source.slice)
        first, *others = self._packed
        try:
            self._torn, self.version = True, self.version + 1
            first.write(source)
            for packed in others:
                packed.write([first.read()])
        except BaseException:
            self.backend.zones.forget(self)
            raise
        self._torn = False

    def _require_whole(self) -> None:
        if self._torn:
            raise DeviceError("a weight's last update was cut short: update it again")

    def move(self, zone: int) -> None:
        self._packed, self.zone = [self._packed[0].moved(zone)], zone

    @property
    def faint(self) -> Array:
        """As `Tiles.faint`, which `copy_to` can't fill in."""
        return self._packed[0].faint

    def read(self) -> Array:
        self._require_whole()
        return self._packed[0].read()

    def copy_to(self, tiles: Tiles) -> None:
        """Fills tiles of this shape and format."""
        self._require_whole()
        self._packed[0].copy_to(tiles)

    def packing(self, format: Format) -> Packing:
        """The packing that a plain matmul uses."""
        first = self._packed[0]
        if format == first.format:
            return first.packing
        return resident_packing(self.backend.target, self._one, format)

    def packed(self, format: Format, packing: Packing) -> Packed:
        self._require_whole()
        for packed in self._packed:
            if (packed.format, packed.packing) == (format, packing):
                return packed
        packed = Packed(self.backend, self.shape, format, packing, self.zone, self.experts)
        packed.write([self._packed[0].read()])
        self._packed.append(packed)
        return packed
