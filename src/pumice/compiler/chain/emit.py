"""Turns the values of one tile of rows into tasks.

A value is computed when a consumer asks for it, and only in the columns that it asks for. So a core
that takes a slice of a product's depth computes just that slice of everything before it.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pumice.compiler.chain.bank import Block
from pumice.compiler.chain.values import (
    BLOCK,
    Combine,
    Input,
    Lookup,
    Product,
    Scale,
    Slice,
    Source,
    Value,
)
from pumice.compiler.target import Target
from pumice.compiler.tasks import output
from pumice.compiler.tasks.matmul import Layout, Matrix
from pumice.compiler.tasks.output import Operation
from pumice.driver.abi import CACHE_LINE
from pumice.driver.base import Buffer
from pumice.host.sizes import ceil_div, cut, deal, even_step, round_up
from pumice.host.types import ATOM, Precision
from pumice.isa.fields import Field
from pumice.isa.registers import CNA, DPU, RDMA
from pumice.isa.task import Task

MOST_ROWS = 256
_FP16_STAGE_COLUMNS = 256  # the widest that an fp16 output stage is reported to run
_SCALE_COLUMNS = 2048

FEATURES, WEIGHTS = CNA.FEATURE_DATA_ADDR.feature_base_addr, CNA.DCOMP_ADDR0.decompress_addr0
OUTPUT, SOURCE = DPU.DST_BASE_ADDR.dst_base_addr, RDMA.SRC_BASE_ADDR.src_base_addr
OPERAND, BIAS = RDMA.EW_BASE_ADDR.ew_base_addr, RDMA.BS_BASE_ADDR.bs_base_addr


@dataclass(eq=False)
class Area:
    """Memory that is handed out first, and gets its buffer once its size is known."""

    size: int = 0
    buffer: Buffer = field(init=False)

    def take(self, size: int) -> "Spot":
        spot = Spot(self, self.size)
        self.size += round_up(size, CACHE_LINE)
        return spot


class Spot(NamedTuple):
    area: Area
    offset: int

    def after(self, size: int) -> "Spot":
        return Spot(self.area, self.offset + size)

    @property
    def address(self) -> int:
        return self.area.buffer.address + self.offset


class Weights:
    """The blocks that the tasks of one window read."""

    def __init__(self) -> None:
        self.area = Area()
        self.blocks: list[tuple[Block, int]] = []
        self._spots: dict[Hashable, Spot] = {}

    def place(self, block: Block) -> Spot:
        if (key := block.key) not in self._spots:
            self._spots[key] = self.area.take(block.nbytes)
            self.blocks.append((block, self._spots[key].offset))
        return self._spots[key]


class Step(NamedTuple):
    task: Task
    spots: dict[Field, Spot]
    macs: int = 0


class Staging(NamedTuple):
    """A part of a source that the CPU writes as `matrix`."""

    source: Source
    rows: range
    column: int
    matrix: Matrix
    spot: Spot


class Result(NamedTuple):
    """Where the CPU finds a value, or one of its partial sums, from `column` on."""

    matrix: Matrix
    spot: Spot
    column: int


@dataclass(eq=False)
class Load:
    """What one core does in one wave."""

    weights: Weights
    inputs: Area = field(default_factory=Area)
    internal: Area = field(default_factory=Area)
    outputs: Area = field(default_factory=Area)
    stagings: list[Staging] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.inputs.size + self.internal.size + self.outputs.size


def _stored(value: Value) -> Value:
    return _stored(value.x) if isinstance(value, Slice) else value


def _live(part: range, size: int) -> int:
    return len(range(size)[part.start : part.stop])


class Emitter:
    """Cubes have `height` rows, of which the first are the chain's `rows`."""

    def __init__(
        self, target: Target, load: Load, rows: range, height: int, results: list[Value]
    ) -> None:
        self._target = target
        self._load = load
        self._rows = rows
        self._height = height
        self._exported = set(map(_stored, results))
        self._done: dict[Value, list[tuple[range, Spot]]] = {}

    def results(self, value: Value, columns: range, depth: range | None) -> list[Result]:
        """Computes columns of a value for the CPU: of a product's sums, only over `depth`."""
        if isinstance(value, Product) and value.precision not in (
            Precision.FLOAT16,
            Precision.INT8,
        ):
            slices = cut(depth or value.x.columns, value.depth)
            return [found for part in slices for found in self._last_product(value, columns, part)]
        matrix = self._cube(value.precision, len(columns))
        return [Result(matrix, self._place(value, columns), columns.start)]

    def _cube(self, precision: Precision, columns: int) -> Matrix:
        return Matrix(precision, self._height, columns, Layout.TALL)

    def _bytes(self, value: Value, columns: int) -> int:
        return value.precision.nbytes(self._height * columns)

    def _add(self, task: Task, spots: dict[Field, Spot], macs: int = 0) -> None:
        # Integer and fp32 tables have run only after a task of their own that loads them.
        inline = task[DPU.DATA_FORMAT.out_precision] == Precision.FLOAT16
        linked = self._target.driver == "rknpu" and self._target.allows("linked")
        if task.table_writes and linked and not inline:
            atom = self._load.internal.take(ATOM)
            self._load.steps.append(Step(output.split_load(task), {SOURCE: atom, OUTPUT: atom}))
        self._load.steps.append(Step(task, spots, macs))

    def _place(self, value: Value, columns: range) -> Spot:
        if isinstance(value, Slice):
            return self._place(
                value.x, range(columns.start + value.start, columns.stop + value.start)
            )
        done = self._done.setdefault(value, [])
        for known, spot in done:
            if known.start <= columns.start and columns.stop <= known.stop:
                return spot.after(self._bytes(value, columns.start - known.start))
        if isinstance(value, Input):
            matrix = self._cube(value.precision, len(columns))
            spot = self._stage(value.source, self._rows, columns.start, matrix)
        else:
            area = self._load.outputs if value in self._exported else self._load.internal
            spot = area.take(self._bytes(value, len(columns)))
            self._compute(value, columns, spot)
        done.append((columns, spot))
        return spot

    def _stage(self, source: Source, rows: range, column: int, matrix: Matrix) -> Spot:
        spot = self._load.inputs.take(matrix.nbytes)
        self._load.stagings.append(Staging(source, rows, column, matrix, spot))
        return spot

    def _vector(self, source: Source, precision: Precision, columns: range) -> Spot:
        matrix = Matrix(precision, 1, len(columns), Layout.ROWS)
        return self._stage(source, range(1), columns.start, matrix)

    def _compute(self, value: Value, columns: range, out: Spot) -> None:
        if isinstance(value, Product):
            self._inner_product(value, columns, out)
        elif isinstance(value, Scale):
            self._scale(value, columns, out)
        elif isinstance(value, Lookup):
            self._look_up(value, columns, out)
        elif isinstance(value, Combine) and value.diagonal:
            self._combine_in_convolution(value, columns, out)
        else:
            assert isinstance(value, Combine)
            self._combine(value, columns, out)

    def _runs(self, value: Value, columns: range) -> Iterator[tuple[Matrix, int]]:
        """A task that treats all elements alike may see a cube's bytes as a line of atoms."""
        atoms = self._bytes(value, len(columns)) // ATOM
        channels = ATOM // value.precision.nbytes(1)
        for run in cut(range(atoms), even_step(atoms, output.MOST_PIXELS)):
            yield Matrix(value.precision, len(run), channels, Layout.WIDE), ATOM * run.start

    def _look_up(self, value: Lookup, columns: range, out: Spot) -> None:
        x = self._place(value.x, columns)
        for c, offset in self._runs(value, columns):
            task = output.standalone(c)
            output.set_table(task, value.table, value.precision)
            self._add(task, {SOURCE: x.after(offset), OUTPUT: out.after(offset)})

    def _combine(self, value: Combine, columns: range, out: Spot) -> None:
        a, b = self._place(value.a, columns), self._place(value.b, columns)
        spots = {SOURCE: a, OPERAND: b, OUTPUT: out}
        for c, offset in self._runs(value, columns):
            task = output.standalone(c)
            output.set_operand(task, c, value.operation, value.gains)
            self._add(task, {name: spot.after(offset) for name, spot in spots.items()})

    def _combine_in_convolution(self, value: Combine, columns: range, out: Spot) -> None:
        a, b = self._place(value.a, columns), self._place(value.b, columns)
        elements = self._height * len(columns)
        is_large = elements > BLOCK * MOST_ROWS and elements % (8 * BLOCK) == 0
        width = 2 * BLOCK if is_large else BLOCK
        diagonal = np.eye(width, dtype=np.float16) * np.float16(value.diagonal)
        weights = self._load.weights.place(
            Block(diagonal, value.precision, range(width), range(width))
        )
        height = elements // width
        for run in deal(height, ceil_div(height, MOST_ROWS), 4):
            c = Matrix(value.precision, len(run), width, Layout.TALL)
            offset = run.start * c.row_bytes
            task = output.convolution(c, c, self._target.driver, with_readers=True)
            spots = {FEATURES: a.after(offset), WEIGHTS: weights, OUTPUT: out.after(offset)}
            self._add(task, spots | self._fuse(task, c, value.operation, b.after(offset)))

    @staticmethod
    def _fuse(task: Task, c: Matrix, operation: Operation, operand: Spot) -> dict[Field, Spot]:
        output.set_fused_operand(task, c, operation)
        return {SOURCE: operand, OPERAND: operand.after(c.stride)}

    def _scale(self, value: Scale, columns: range, out: Spot) -> None:
        x = self._place(value.x, columns)
        for part in cut(columns, _SCALE_COLUMNS):
            c = Matrix(value.precision, self._height, len(part), Layout.WIDE)
            task = output.standalone(c)
            output.set_channel_operand(task, c, value.gain, value.zero_point)
            offset = self._bytes(value, part.start - columns.start)
            vector = self._vector(value.vector, value.precision, part)
            self._add(task, {SOURCE: x.after(offset), OPERAND: vector, OUTPUT: out.after(offset)})

    def _tiles(self, value: Product, columns: range) -> list[range]:
        widest = self._target.forms(value.x.precision)[0].columns
        if value.x.precision.is_float and not value.is_sums:
            widest = _FP16_STAGE_COLUMNS
        return cut(columns, even_step(len(columns), widest, BLOCK))

    def _last_product(self, value: Product, columns: range, depth: range) -> Iterator[Result]:
        """int16, and fp32 from a table, are only known to be written in rows."""
        layout = Layout.TALL if value.is_sums else Layout.ROWS
        for part in self._tiles(value, columns):
            c = Matrix(value.precision, self._height, len(part), layout)
            out = self._load.outputs.take(c.nbytes)
            self._convolve(value, depth, part, c, out, None)
            yield Result(c, out, part.start)

    def _inner_product(self, value: Product, columns: range, out: Spot) -> None:
        """Each slice of the depth adds the one before it as its operand."""
        operand = self._place(value.operand, columns) if value.operand else None
        size = self._bytes(value, len(columns))
        for depth in cut(value.x.columns, value.depth):
            is_last = depth.stop == value.x.columns.stop
            sums = out if is_last else self._load.internal.take(size)
            for part in self._tiles(value, columns):
                offset = self._bytes(value, part.start - columns.start)
                c, before = (
                    self._cube(value.precision, len(part)),
                    operand and operand.after(offset),
                )
                self._convolve(value, depth, part, c, sums.after(offset), before)
            operand = sums

    def _convolve(
        self,
        value: Product,
        depth: range,
        columns: range,
        c: Matrix,
        out: Spot,
        operand: Spot | None,
    ) -> None:
        a = self._cube(value.x.precision, len(depth))
        weights = self._load.weights.place(Block(value.weights, a.precision, depth, columns))
        spots = {FEATURES: self._place(value.x, depth), WEIGHTS: weights, OUTPUT: out}
        bias = value.bias if depth.start == 0 else None
        with_readers = bool(bias) or c.precision is Precision.FLOAT16
        task = output.convolution(a, c, self._target.driver, with_readers=with_readers)
        if bias:
            output.set_bias(task)
            wide = Precision.FLOAT32 if a.precision.is_float else Precision.INT32
            spots[BIAS] = self._vector(bias, wide, columns)
        if operand:
            spots |= self._fuse(task, c, value.operation, operand)
        if value.table:
            output.set_table(task, value.table, a.precision)
        if not a.precision.is_float:
            output.set_gain(task, value.gain, value.zero_point)
        macs = len(self._rows) * _live(depth, value.x.width) * _live(columns, value.width)
        self._add(task, spots, macs)
