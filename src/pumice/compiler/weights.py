"""Resident weights: B, packed once, and cut into the K slices and shares that its plan reads."""

from collections.abc import Iterator, Sequence

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.numerics import SCALED, Encoding, Mark, Mode
from pumice.compiler.planner import Packing, resident_packing
from pumice.compiler.tiles import (
    NO_FAINT,
    TILE_DEPTH,
    Tiles,
    faint_values,
    grid,
    measure_call,
    on_groups,
    side_by_side,
    tile_call,
)
from pumice.compiler.view import View
from pumice.driver.base import Buffer, Role
from pumice.errors import DeviceError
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
    """One packing of a [K, N] matrix: a buffer for each share, holding its K slices in turn."""

    def __init__(
        self,
        backend: Backend,
        shape: tuple[int, int],
        encoding: Encoding,
        packing: Packing,
        zone: int,
    ) -> None:
        self.backend = backend
        self.shape = shape
        self.encoding = encoding
        self.packing = packing
        self.scales = np.ones(shape[1] if encoding.mode else 0, np.float32)
        sizes = [encoding.precision.nbytes(len(k) * len(n)) for k, n in packing.shares]
        self.buffers = [
            backend.allocate(size, backend.window(hand, zone), Role.WEIGHT)
            for hand, size in enumerate(sizes)
        ]
        # The rest is what the check after a float product reads.
        self.marks = np.zeros(shape[1] if encoding == SCALED else 0, np.uint8)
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
                return buffer, self.encoding.precision.nbytes(before)
        raise AssertionError(f"no share holds row {depth.start}, column {column}")

    def write(self, source: Source) -> None:
        calls: list[Call] = []
        self.peak[:] = 0
        if isinstance(source, Tiles):
            self.scales[:] = source.scales
            for own, theirs in self._overlaps(source):
                own[...] = theirs
            calls += self._survey(source) if self.encoding.precision.is_float else []
        else:
            for part, start in side_by_side(on_groups(source, self.encoding.precision)):
                calls += self._packing_calls(part, start) if part.size else []
        self.backend.run(calls + self._flushes())
        if isinstance(source, Tiles):
            self._keep_faint(source.faint.copy())
        elif self.encoding == SCALED:
            self._keep_faint(faint_values(source, self.scales, self.marks))

    def _keep_faint(self, faint: Array) -> None:
        # In one statement, so that Ctrl-C can't leave programs reading a freed list.
        self.description[2:], self.faint = (faint.ctypes.data, len(faint)), faint

    def _survey(self, tiles: Tiles) -> list[Call]:
        """Finds what packing would have noted about float tiles that came ready-made."""
        precision = self.encoding.precision
        if self.encoding == SCALED:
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
        copy = Packed(self.backend, self.shape, self.encoding, self.packing, zone)
        copy.scales[:], copy.marks[:], copy.peak[:] = self.scales, self.marks, self.peak
        copy._keep_faint(self.faint)
        for new, old in zip(copy.buffers, self.buffers, strict=True):
            new.data[:] = old.data
        self.backend.run(copy._flushes())
        return copy

    def copy_to(self, tiles: Tiles) -> None:
        tiles.scales[:] = self.scales
        for own, theirs in self._overlaps(tiles):
            theirs[...] = own

    def read(self) -> Array:
        """The matrix again, exactly as it is held. A rotation can't be undone exactly."""
        assert self.encoding.mode is not Mode.QUANTIZE
        precision = self.encoding.precision
        whole = np.zeros(self.shape, precision.dtype)
        for depth, n, data in self._slices():
            if precision is Precision.INT4:
                data = np.stack([data & 15, data >> 4], axis=-1)
            tiles = data.view(precision.dtype).reshape(*data.shape[:2], -1, TILE_DEPTH)
            block = tiles.transpose(1, 3, 0, 2).reshape(len(depth), len(n))
            into = whole[depth.start : depth.stop, n.start : n.stop]
            into[...] = block[: into.shape[0], : into.shape[1]]
        if not self.encoding.mode:
            return whole
        whole = whole.astype(np.float32) * self.scales
        columns, rows, bits = self.faint.T
        whole[rows, columns] = bits.view(np.float32)
        return whole

    def _flushes(self) -> list[Call]:
        return [call for buffer in self.buffers for call in self.backend.flush(buffer.span())]

    def _slices(self) -> Iterator[tuple[range, range, Array]]:
        """The rows and columns of each K slice of each share, and its tiles."""
        precision = self.encoding.precision
        for k, n in self.packing.shares:
            for depth in cut(k, self.packing.slice):
                buffer, offset = self.locate(depth, n.start)
                data = buffer.data[offset : offset + precision.nbytes(len(depth) * len(n))]
                yield depth, n, data.reshape(grid(precision, len(depth), len(n)))

    def _overlaps(self, tiles: Tiles) -> Iterator[tuple[Array, Array]]:
        """The same tiles here and there. A slice may end in more padding, which stays zero."""
        group = self.encoding.precision.group
        for depth, n, data in self._slices():
            rows = slice(depth.start // TILE_DEPTH, depth.stop // TILE_DEPTH)
            theirs = tiles.data[n.start // group : n.stop // group, rows]
            yield data[:, : theirs.shape[1]], theirs

    def _packing_calls(self, part: Array, start: int) -> Iterator[Call]:
        """Packs a matrix whose first column is `start`, the first of a group."""
        b, scales = View.of(part), self.scales.ctypes.data + 4 * start
        stop = start + round_up(part.shape[1], self.encoding.precision.group)
        if self.encoding.mode:
            marks = self.marks.ctypes.data + start if self.marks.size else None
            yield measure_call(b, self.encoding.mode, scales, marks)
        peak = self.peak.ctypes.data if self.encoding.copies_floats else None
        for k, n in self.packing.shares:
            columns = range(max(n.start, start) - start, min(n.stop, stop) - start)
            for depth in cut(k, self.packing.slice) if columns else ():
                buffer, offset = self.locate(depth, start + columns.start)
                yield tile_call(
                    b, self.encoding, scales, depth, columns, buffer.address + offset, peak
                )


class Resident:
    """A weight on a device. A use that can't read its first packing gets another, kept in step."""

    def __init__(
        self, backend: Backend, source: Source, encoding: Encoding, *, spread: bool = True
    ) -> None:
        """Without `spread` it stays in the first zone."""
        self.backend = backend
        self.shape = shape_of(source)
        self.encoding = encoding
        self.version = 0
        """Counts the writes, so that copies can tell when they are stale."""
        if spread:
            backend.zones.settle(self, self._allocate)
        else:
            backend.zones.confined.add(self)
            self._allocate(0)
        self.write(source)

    def _allocate(self, zone: int) -> None:
        packing = resident_packing(self.backend.target, self.shape, self.encoding)
        self._packed = [Packed(self.backend, self.shape, self.encoding, packing, zone)]
        self.zone = zone

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self._packed)

    def write(self, source: Source) -> None:
        """If it raises, the weight can't be used until a write succeeds."""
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
        """Fills tiles of this shape and encoding."""
        self._require_whole()
        self._packed[0].copy_to(tiles)

    def packing(self, encoding: Encoding) -> Packing:
        """The packing that a plain matmul uses."""
        first = self._packed[0]
        if encoding == first.encoding:
            return first.packing
        return resident_packing(self.backend.target, self.shape, encoding)

    def packed(self, encoding: Encoding, packing: Packing) -> Packed:
        self._require_whole()
        for packed in self._packed:
            if (packed.encoding, packed.packing) == (encoding, packing):
                return packed
        packed = Packed(self.backend, self.shape, encoding, packing, self.zone)
        packed.write([self._packed[0].read()])
        self._packed.append(packed)
        return packed
