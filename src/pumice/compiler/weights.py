"""Resident weights: B, packed once into the layout that the NPU and the CPU kernels both read."""

import itertools
from collections.abc import Sequence

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.numerics import Encoding, Mode
from pumice.compiler.planner import Packing, Problem, choose_packing
from pumice.compiler.target import CPU
from pumice.compiler.view import Address, View, shifted
from pumice.driver.base import Buffer, Role
from pumice.host.call import Call
from pumice.host.sizes import cut
from pumice.host.types import Array, Precision


def measure_call(b: View, mode: Mode, scales: Address) -> Call:
    """Finds the scale of each column of a matrix."""
    (depth, columns), (k_stride, n_stride) = b.shape, b.strides
    strides = {"x_type": b.precision, "k_stride": k_stride, "n_stride": n_stride}
    return Call(
        "measure", x=b.address, **strides, depth=depth, columns=columns, mode=mode, scales=scales
    )


def tile_call(
    b: View, encoding: Encoding, scales: Address, depth: range, columns: range, out: int
) -> Call:
    """Packs a block of a matrix. What lies past its edges is zero."""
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
    )


class Packed:
    """One packing of a [K, N] matrix: a buffer for each share, holding its K slices in turn."""

    def __init__(
        self, backend: Backend, shape: tuple[int, int], encoding: Encoding, packing: Packing
    ) -> None:
        self.backend = backend
        self.shape = shape
        self.encoding = encoding
        self.packing = packing
        self.scales = np.ones(shape[1] if encoding.mode else 0, np.float32)
        sizes = [encoding.precision.nbytes(len(k) * len(n)) for k, n in packing.shares]
        self.buffers = [
            backend.allocate(size, backend.window(hand), Role.WEIGHT)
            for hand, size in enumerate(sizes)
        ]

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers) + self.scales.nbytes

    def locate(self, depth: range, column: int) -> tuple[Buffer, int]:
        """The buffer and offset where a K slice's columns start, from `column` on."""
        for buffer, (k, n) in zip(self.buffers, self.packing.shares, strict=True):
            if depth.start in k and column in n:
                before = (depth.start - k.start) * len(n) + (column - n.start) * len(depth)
                return buffer, self.encoding.precision.nbytes(before)
        raise AssertionError(f"no share holds row {depth.start}, column {column}")

    def write(self, parts: Sequence[Array]) -> None:
        """Packs matrices side by side. All but the last end on a whole group of columns."""
        starts = list(itertools.accumulate((part.shape[1] for part in parts), initial=0))
        stops = [*starts[1:-1], max((n.stop for _, n in self.packing.shares), default=0)]
        calls = []
        for part, start, stop in zip(parts, starts, stops, strict=False):
            b, scales = View.of(part), self.scales.ctypes.data + 4 * start
            if self.encoding.mode and part.size:
                calls.append(measure_call(b, self.encoding.mode, scales))
            for k, n in self.packing.shares:
                columns = range(max(n.start, start) - start, min(n.stop, stop) - start)
                for depth in cut(k, self.packing.slice) if columns else ():
                    buffer, offset = self.locate(depth, start + columns.start)
                    out = buffer.address + offset
                    calls.append(tile_call(b, self.encoding, scales, depth, columns, out))
        flushes = [call for buffer in self.buffers for call in self.backend.flush(buffer.span())]
        self.backend.run(calls + flushes)

    def read(self) -> Array:
        """The matrix again, exactly as it is held. A rotation can't be undone exactly."""
        assert self.encoding.mode is not Mode.QUANTIZE
        precision = self.encoding.precision
        whole = np.zeros(self.shape, precision.dtype)
        for k, n in self.packing.shares:
            for depth in cut(k, self.packing.slice):
                buffer, offset = self.locate(depth, n.start)
                data = buffer.data[offset : offset + precision.nbytes(len(depth) * len(n))]
                if precision is Precision.INT4:
                    data = np.stack([data & 15, data >> 4], axis=1)
                tiles = data.view(precision.dtype).reshape(
                    -1, len(depth) // 32, precision.group, 32
                )
                block = tiles.transpose(1, 3, 0, 2).reshape(len(depth), len(n))
                into = whole[depth.start : depth.stop, n.start : n.stop]
                into[...] = block[: into.shape[0], : into.shape[1]]
        return whole.astype(np.float32) * self.scales if self.encoding.mode else whole


class Resident:
    """A weight on a device. A use that can't read its first packing gets another, kept in step."""

    def __init__(self, backend: Backend, parts: Sequence[Array], encoding: Encoding) -> None:
        self.backend = backend
        self.shape = (parts[0].shape[0], sum(part.shape[1] for part in parts))
        self.encoding = encoding
        self.version = 0
        """Counts the writes, so that copies can tell when they are stale."""
        self._packed = [Packed(backend, self.shape, encoding, self._packing(encoding))]
        self.write(parts)

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self._packed)

    def write(self, parts: Sequence[Array]) -> None:
        if any(part.shape[1] % self.encoding.precision.group for part in parts[:-1]):
            same = len({part.dtype for part in parts}) == 1
            parts = [np.hstack([part if same else part.astype(np.float32) for part in parts])]
        first, *others = self._packed
        first.write(parts)
        for packed in others:
            packed.write([first.read()])
        self.version += 1

    def read(self) -> Array:
        return self._packed[0].read()

    def packing(self, encoding: Encoding) -> Packing:
        """The packing that a plain matmul uses."""
        first = self._packed[0]
        return first.packing if encoding == first.encoding else self._packing(encoding)

    def packed(self, encoding: Encoding, packing: Packing) -> Packed:
        for packed in self._packed:
            if (packed.encoding, packed.packing) == (encoding, packing):
                return packed
        packed = Packed(self.backend, self.shape, encoding, packing)
        packed.write([self._packed[0].read()])
        self._packed.append(packed)
        return packed

    def _packing(self, encoding: Encoding) -> Packing:
        if not all(self.shape):
            return Packing(32, "N", ())
        target = self.backend.target
        if not target.forms(encoding.precision):
            target = CPU
        problem = Problem(1, *self.shape, depth_unit=encoding.depth_unit)
        return choose_packing(target, target.forms(encoding.precision)[0], problem)
