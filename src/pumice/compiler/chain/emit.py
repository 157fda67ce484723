"""Turns the values of one tile of rows into tasks.

A value is computed when a consumer asks for it, and only in the columns that it asks for. So a core
that takes a slice of a product's depth computes just that slice of everything before it.

Most values lie in cubes, where a range of columns is a range of bytes. Under rknpu, integer
products read and write plain rows as ork-driver's do, so the values around them lie in rows too.
An element-wise task maps each byte to the same place, and so serves either layout.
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
    follows_product,
    is_int16_in_rows,
    stored,
    walk,
)
from pumice.compiler.streaming import most_columns
from pumice.compiler.target import Target
from pumice.compiler.tasks import output
from pumice.compiler.tasks.matmul import Layout, Matrix, convolution
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import Table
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
_ROWS_COLUMNS = 4096  # of a value in plain rows, which one task must write whole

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
    table: Table | None = None


class Staging(NamedTuple):
    """A part of a source that the CPU writes as `matrix`."""

    source: Source
    rows: range
    column: int
    matrix: Matrix
    spot: Spot


class Result(NamedTuple):
    """Where the CPU finds a value, or one of its partial sums, from `column` on.

    `tiling` is the width at which its slice of the depth was cut into tasks.
    """

    matrix: Matrix
    spot: Spot
    column: int
    tiling: int = 0


class Watch(NamedTuple):
    """A cube of a value that the MAC array reads, and that may have overflowed."""

    value: Value
    rows: range
    matrix: Matrix
    spot: Spot


@dataclass(eq=False)
class Load:
    """What one core does in one wave."""

    weights: Weights
    inputs: Area = field(default_factory=Area)
    internal: Area = field(default_factory=Area)
    outputs: Area = field(default_factory=Area)
    stagings: list[Staging] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    watches: dict[Watch, None] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.inputs.size + self.internal.size + self.outputs.size

    def stage(self, source: Source, rows: range, column: int, matrix: Matrix) -> Spot:
        spot = self.inputs.take(matrix.nbytes)
        self.stagings.append(Staging(source, rows, column, matrix, spot))
        return spot


def _multiplied(value: Value) -> list[Value]:
    """The operand that a value's tasks put through the MAC array, if any."""
    if isinstance(value, Combine):
        return [value.a] if value.diagonal else []
    return [value.x] if isinstance(value, Product) else []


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
        watched = [x for value in walk(results) for x in _multiplied(value) if x.may_overflow]
        self._exported = set(map(stored, [*results, *watched]))
        self._done: dict[Value, list[tuple[range, Spot]]] = {}

    def results(self, value: Value, columns: range, depth: range | None) -> list[Result]:
        """Computes columns of a value for the CPU: of a product's sums, only over `depth`."""
        if isinstance(value, Product) and value.is_sums:
            slices = cut(depth or value.inner, value.depth)
            return [found for part in slices for found in self._last_product(value, columns, part)]
        is_tiled = self._layout(value) is Layout.ROWS and follows_product(value)
        return [
            Result(self._matrix(value, len(part)), self._place(value, part), part.start)
            for part in (cut(columns, _ROWS_COLUMNS) if is_tiled else [columns])
        ]

    def _layout(self, value: Value) -> Layout:
        in_rows = value.precision in (Precision.INT8, Precision.INT32)
        in_rows = (in_rows and self._target.driver == "rknpu") or is_int16_in_rows(value)
        return Layout.ROWS if in_rows else Layout.TALL

    def _matrix(self, value: Value, columns: int) -> Matrix:
        return Matrix(value.precision, self._height, columns, self._layout(value))

    def _bytes(self, value: Value, columns: int) -> int:
        return value.precision.nbytes(self._height * columns)

    def _add(
        self, task: Task, spots: dict[Field, Spot], macs: int = 0, table: Table | None = None
    ) -> None:
        self._load.steps.append(Step(task, spots, macs, table))

    def _place(self, value: Value, columns: range) -> Spot:
        if isinstance(value, Slice):
            return self._place(
                value.x, range(columns.start + value.start, columns.stop + value.start)
            )
        done = self._done.setdefault(value, [])
        for known, spot in done:
            is_inside = known.start <= columns.start and columns.stop <= known.stop
            if known == columns or (is_inside and self._layout(value) is not Layout.ROWS):
                return spot.after(self._bytes(value, columns.start - known.start))
        if isinstance(value, Input):
            matrix = self._matrix(value, len(columns))
            spot = self._load.stage(value.source, self._rows, columns.start, matrix)
        else:
            area = self._load.outputs if value in self._exported else self._load.internal
            spot = area.take(self._bytes(value, len(columns)))
            self._compute(value, columns, spot)
        done.append((columns, spot))
        return spot

    def _features(self, value: Value, columns: range) -> Spot:
        """Places a value for the MAC array, which would turn infinity into finite junk."""
        spot = self._place(value, columns)
        if value.may_overflow:
            matrix = self._matrix(value, len(columns))
            self._load.watches[Watch(stored(value), self._rows, matrix, spot)] = None
        return spot

    def _vector(self, source: Source, precision: Precision, columns: range) -> Spot:
        matrix = Matrix(precision, 1, len(columns), Layout.ROWS)
        return self._load.stage(source, range(1), columns.start, matrix)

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
        return output.runs(value.precision, self._bytes(value, len(columns)) // ATOM)

    def _look_up(self, value: Lookup, columns: range, out: Spot) -> None:
        x = self._place(value.x, columns)
        for c, offset in self._runs(value, columns):
            task = output.standalone(c)
            output.set_table(task, value.table, value.precision)
            self._add(task, {SOURCE: x.after(offset), OUTPUT: out.after(offset)}, table=value.table)

    def _combine(self, value: Combine, columns: range, out: Spot) -> None:
        a, b = self._place(value.a, columns), self._place(value.b, columns)
        spots = {SOURCE: a, OPERAND: b, OUTPUT: out}
        for c, offset in self._runs(value, columns):
            task = output.standalone(c)
            output.set_operand(task, c, value.operation, value.gains, value.zero_point)
            self._add(task, {name: spot.after(offset) for name, spot in spots.items()})

    def _combine_in_convolution(self, value: Combine, columns: range, out: Spot) -> None:
        a, b = self._features(value.a, columns), self._place(value.b, columns)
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
            task = convolution(c, c, self._target.driver)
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

    def _tiles(self, value: Product, depth: range, columns: range) -> list[range]:
        widest = self._target.forms(value.x.precision)[0].columns
        if value.precision is Precision.FLOAT16:
            widest = _FP16_STAGE_COLUMNS
        widest = most_columns(self._matrix(value.x, len(depth)), widest) // BLOCK * BLOCK
        return cut(columns, even_step(len(columns), widest, BLOCK))

    def _last_product(self, value: Product, columns: range, depth: range) -> Iterator[Result]:
        tiles = self._tiles(value, depth, columns)
        for part in tiles:
            c = self._matrix(value, len(part))
            out = self._load.outputs.take(c.nbytes)
            self._convolve(value, depth, part, c, out, None)
            yield Result(c, out, part.start, len(tiles[0]))

    def _inner_product(self, value: Product, columns: range, out: Spot) -> None:
        """Each slice of the depth adds the one before it as its operand."""
        operand = self._place(value.operand, columns) if value.operand else None
        whole = self._matrix(value, len(columns))
        for depth in cut(value.inner, value.depth):
            is_last = depth.stop == value.inner.stop
            sums = out if is_last else self._load.internal.take(whole.nbytes)
            for part in self._tiles(value, depth, columns):
                c = whole._replace(columns=len(part), pitch=whole.stride)
                offset = value.precision.nbytes(part.start - columns.start) // ATOM
                offset *= ATOM if whole.layout is Layout.ROWS else whole.stride
                before = operand and operand.after(offset)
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
        a = self._matrix(value.x, len(depth))
        weights = self._load.weights.place(Block(value.weights, a.precision, depth, columns))
        spots = {FEATURES: self._features(value.x, depth), WEIGHTS: weights, OUTPUT: out}
        bias = value.bias if depth.start == 0 else None
        task = convolution(a, c, self._target.driver, with_readers=bool(bias))
        if bias:
            output.set_bias(task)
            wide = Precision.FLOAT32 if a.precision.is_float else Precision.INT32
            spots[BIAS] = self._vector(bias, wide, columns)
        if operand:
            spots |= self._fuse(task, c, value.operation, operand)
        if value.table:
            output.set_table(task, value.table, a.precision)
        elif not a.precision.is_float:
            output.set_gain(task, value.gain, value.zero_point)
        macs = len(self._rows) * _live(depth, value.x.width) * _live(columns, value.width)
        self._add(task, spots, macs, value.table)
