"""Where the 16-byte atoms of a matrix lie in memory, relative to an address register."""

from typing import NamedTuple

import numpy as np

from pumice.host.sizes import ceil_div
from pumice.host.types import ATOM, Array, Precision
from pumice.isa.fields import Field
from pumice.isa.task import Task

_MOST_ATOMS_LISTED = 1 << 22


def atoms(precision: Precision, channels: int) -> int:
    """The atoms that hold one pixel."""
    return ceil_div(channels * precision.bits, 8 * ATOM)


class Range(NamedTuple):
    """Some bytes of the device's address space."""

    iova: int
    size: int

    @property
    def end(self) -> int:
        return self.iova + self.size

    def overlaps(self, other: "Range") -> bool:
        return self.iova < other.end and other.iova < self.end


class Axis(NamedTuple):
    """`length` items in runs of `period`: `step` bytes apart in a run, `pitch` between runs."""

    length: int
    period: int
    step: int
    pitch: int

    @staticmethod
    def even(length: int, step: int) -> "Axis":
        return Axis(length, max(length, 1), step, 0)

    def offset(self, index: int) -> int:
        return index // self.period * self.pitch + index % self.period * self.step

    def offsets(self) -> Array:
        runs, places = np.divmod(np.arange(self.length, dtype=np.int64), self.period)
        offsets: Array = runs * self.pitch + places * self.step
        return offsets

    def bounds(self) -> tuple[int, int]:
        """The least and greatest offset. Both lie at an end of the first or last two runs."""
        last = max(self.length - 1, 0)
        last_run = last - last % self.period
        ends = (0, min(self.period - 1, last), max(last_run - 1, 0), last_run, last)
        offsets = [self.offset(index) for index in ends]
        return min(offsets), max(offsets)

    def levels(self) -> list[tuple[int, int]]:
        """(stride, count) within a run and across runs."""
        runs = ceil_div(self.length, self.period)
        return [(abs(self.step), min(self.period, self.length)), (abs(self.pitch), runs)]


class Layout:
    """A matrix of `rows`, each split into atoms. A column of atoms is a surface.

    Its first atom lies `start` bytes after the address.
    """

    def __init__(
        self, address: Field, precision: Precision, rows: Axis, surfaces: Axis, start: int = 0
    ) -> None:
        self.address = address
        self.start = start
        self.precision = precision
        self.rows = rows
        self.surfaces = surfaces
        (first_row, last_row), (first_surface, last_surface) = rows.bounds(), surfaces.bounds()
        self.low = start + first_row + first_surface
        self.size = start + last_row + last_surface + ATOM - self.low

    @property
    def nbytes(self) -> int:
        """The bytes moved, gaps aside."""
        return self.rows.length * self.surfaces.length * ATOM

    def span(self, task: Task) -> Range:
        """From the first byte to the last, with any gaps."""
        return Range(task[self.address] + self.low, self.size)

    def offsets(self) -> Array:
        """The offset of each atom, as [row, surface]."""
        offsets: Array = np.add.outer(self.rows.offsets() + self.start, self.surfaces.offsets())
        return offsets

    def overlaps_itself(self) -> bool:
        covered = ATOM
        for stride, count in sorted(self.rows.levels() + self.surfaces.levels()):
            if count > 1 and stride < covered:
                return self._repeats_an_atom()
            covered += stride * (count - 1)
        return False

    def _repeats_an_atom(self) -> bool:
        atoms = self.nbytes // ATOM
        return atoms > _MOST_ATOMS_LISTED or np.unique(self.offsets()).size < atoms

    def meets(self, other: "Layout", task: Task) -> bool:
        """Whether two of a task's matrices share an atom."""
        if not self.span(task).overlaps(other.span(task)):
            return False
        if self.nbytes + other.nbytes > _MOST_ATOMS_LISTED * ATOM:
            return True
        distance = task[other.address] - task[self.address]
        return bool(np.isin(self.offsets(), other.offsets() + distance).any())
