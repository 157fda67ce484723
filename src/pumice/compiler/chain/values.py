"""The primitives of a chain. Each is a matrix with the chain's rows, and one kind of task.

A value is padded to whole blocks of columns. Its padding holds junk, which the zeros that pad every
weight keep out of sums.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pumice.compiler.tasks.gains import ONE, PLAIN, Gain, Gains
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import STEP, Table
from pumice.compiler.view import View
from pumice.compiler.weights import Resident
from pumice.graph.node import Tensor
from pumice.host.sizes import round_up
from pumice.host.types import Array, Precision

BLOCK = 32

ROWS_DEPTH_UNIT = 512
"""ork-driver's chained int8 products have only worked at multiples of this depth."""

FP16_MAX, FP16_NORMAL = 65504.0, 2.0**-14

CURE = 'scale the data, or compile with place="auto"'
"""For values that fp16 can't hold."""


class Bounds(NamedTuple):
    """What the CPU demands of a float array. A row is all zero, or has a value of `tiny`.

    If `crest` isn't zero, each row also has a value at or above it.
    """

    low: float = -FP16_MAX
    high: float = FP16_MAX
    tiny: float = 0
    crest: float = 0


FINITE = Bounds()


@dataclass(frozen=True, eq=False)
class Source:
    """Data that the CPU supplies: `make(builder, *views of the tensors)` gives a matrix."""

    tensors: tuple[Tensor, ...]
    make: Callable[..., View]
    bounds: Bounds = FINITE


@dataclass(frozen=True, eq=False, kw_only=True)
class Value:
    """A stored 1 stands for `unit`: a power of two, unless only the CPU reads the value."""

    precision: Precision
    width: int
    unit: float = 1

    @property
    def columns(self) -> range:
        return range(round_up(self.width, BLOCK))

    @property
    def operands(self) -> list["Value"]:
        return [field for field in vars(self).values() if isinstance(field, Value)]

    @cached_property
    def generation(self) -> int:
        """How many values lie on the longest path to it."""
        return 1 + max((operand.generation for operand in self.operands), default=0)

    @property
    def sources(self) -> list[Source]:
        return [field for field in vars(self).values() if isinstance(field, Source)]

    @property
    def families(self) -> list[str]:
        return []

    @property
    def peak(self) -> float:
        """No stored float is larger than this. Beyond FP16_MAX, the value may hold infinity."""
        return math.inf

    @property
    def may_overflow(self) -> bool:
        return self.precision is Precision.FLOAT16 and not self.peak <= FP16_MAX


@dataclass(frozen=True, eq=False, kw_only=True)
class Input(Value):
    source: Source
    largest: float = FP16_MAX

    @property
    def peak(self) -> float:
        return self.largest


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Value):
    """Columns of x from a multiple of the block, perhaps in another unit. It takes no task."""

    x: Value
    start: int = 0

    @cached_property
    def peak(self) -> float:
        return self.x.peak


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Value):
    """x @ weights, and then its output stage: a bias, a table or an operand, and a gain.

    A 32-bit product can only leave the chain. The CPU sums its slices of `depth`; those of an fp16
    product are summed on chip. With `in_rows`, its tasks read and write plain rows, not cubes.
    """

    x: Value
    weights: Resident | Array | Source
    depth: int
    in_rows: bool = False
    bias: Source | None = None
    table: Table | None = None
    operation: Operation = Operation.ADD
    operand: Value | None = None
    gain: Gain = ONE
    zero_point: int = 0

    @property
    def is_sliced(self) -> bool:
        return self.x.width > self.depth

    @property
    def is_sums(self) -> bool:
        return self.precision.bits == 32

    @property
    def is_matmul(self) -> bool:
        """Whether its weights are the user's, and not a matrix with which an op moves values."""
        return not isinstance(self.weights, np.ndarray)

    @property
    def depth_unit(self) -> int:
        return ROWS_DEPTH_UNIT if self.in_rows else BLOCK

    @property
    def inner(self) -> range:
        """The columns of x that its tasks read, with their padding."""
        return range(round_up(self.x.width, self.depth_unit))

    @cached_property
    def peak(self) -> float:
        if self.table:
            return _table_peak(self.table)
        if self.bias or not isinstance(self.weights, np.ndarray):
            return math.inf
        # The CPU refuses a run in which x has overflowed.
        sums = min(self.x.peak, FP16_MAX) * float(np.abs(self.weights).sum(0, np.float64).max())
        return _joined_peak(self.operation, sums, self.operand.peak) if self.operand else sums

    @property
    def families(self) -> list[str]:
        is_fp16, is_float = self.precision is Precision.FLOAT16, self.precision.is_float
        needs = {
            f"matmul.{self.x.precision.name.lower()}" + ".rows" * self.in_rows: True,
            "fused.float16": is_fp16,
            "fused.requantize": not is_float and not self.is_sums,
            "fused.operand": self.operand or (is_fp16 and self.is_sliced),
            "fused.table" if is_fp16 else "fused.table.int8": self.table,
            "table.int8.chained": self.table and self.in_rows,  # which checks the table
            "fused.bias": self.bias,
        }
        return [family for family, needed in needs.items() if needed]


@dataclass(frozen=True, eq=False, kw_only=True)
class Combine(Value):
    """a joined to b. With `diagonal`, a goes through a convolution that multiplies it by that."""

    operation: Operation
    a: Value
    b: Value
    gains: Gains = PLAIN
    zero_point: int = 0
    diagonal: float = 0

    @cached_property
    def peak(self) -> float:
        return _joined_peak(self.operation, self.a.peak * abs(self.diagonal or 1), self.b.peak)

    @property
    def families(self) -> list[str]:
        if self.diagonal:
            return ["fused.float16", "fused.operand"]
        return [f"elementwise.{self.precision.name.lower()}"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(Value):
    """x times a value for each column."""

    x: Value
    vector: Source
    gain: Gain = ONE
    zero_point: int = 0

    @property
    def families(self) -> list[str]:
        return ["scale"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Value):
    x: Value
    table: Table
    family: str

    @property
    def families(self) -> list[str]:
        return [self.family]

    @property
    def peak(self) -> float:
        return _table_peak(self.table)


def _table_peak(table: Table) -> float:
    return STEP * float(int(table.entries.max()) + 1)


def _joined_peak(operation: Operation, a: float, b: float) -> float:
    """An operand that may be infinite makes the result so, however small the other is."""
    if not max(a, b) <= FP16_MAX:
        return math.inf
    return {Operation.ADD: a + b, Operation.MUL: a * b}.get(operation, max(a, b))


def walk(values: Iterable[Value]) -> list[Value]:
    """These values and all that they need."""
    found: dict[Value, None] = {}
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = None
            pending += value.operands
    return list(found)


def stored(value: Value) -> Value:
    """The value in whose memory this one lies."""
    return stored(value.x) if isinstance(value, Slice) else value


def follows_product(value: Value) -> bool:
    return any(isinstance(earlier, Product) for earlier in walk([value]))


def is_int16_in_rows(value: Value) -> bool:
    """A product is only known to write int16 in plain rows, and a table keeps that layout."""
    return value.precision is Precision.INT16 and follows_product(value)
