"""The primitives of a chain. Each is a matrix with the chain's rows, and one kind of task.

A value lies in a cube, padded to whole blocks of columns. Its padding holds finite junk, which the
zeros that pad every weight keep out of sums.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pumice.compiler.graph import Tensor
from pumice.compiler.tasks.gains import ONE, PLAIN, Gain, Gains
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import Table
from pumice.compiler.view import View
from pumice.compiler.weights import Resident
from pumice.host.sizes import round_up
from pumice.host.types import Array, Precision

BLOCK = 32

FP16_MAX, FP16_NORMAL = 65504.0, 2.0**-14

CURE = 'scale the data, or compile with place="auto"'
"""For values that fp16 can't hold."""


class Bounds(NamedTuple):
    """What the CPU demands of a float array. Unless it is all zero, some value reaches `tiny`."""

    low: float = -FP16_MAX
    high: float = FP16_MAX
    tiny: float = 0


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


@dataclass(frozen=True, eq=False, kw_only=True)
class Input(Value):
    source: Source


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Value):
    """Columns of x from a multiple of the block, perhaps in another unit. It takes no task."""

    x: Value
    start: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Value):
    """x @ weights, and then its output stage: a bias, a table or an operand, and a gain.

    A 32-bit product can only leave the chain. The CPU sums its slices of `depth`; those of an fp16
    product are summed on chip.
    """

    x: Value
    weights: Resident | Array | Source
    depth: int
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
        return self.precision.bits == 32 and not self.table

    @property
    def families(self) -> list[str]:
        is_fp16, is_float = self.precision is Precision.FLOAT16, self.precision.is_float
        needs = {
            f"matmul.{self.x.precision.name.lower()}": True,
            "fused.float16": is_fp16,
            "fused.requantize": not is_float and not self.is_sums,
            "fused.operand": self.operand or (is_fp16 and self.is_sliced),
            "fused.table" if is_fp16 else "fused.table.float32": self.table,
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
    diagonal: float = 0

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


def walk(values: Iterable[Value]) -> list[Value]:
    """These values and all that they need."""
    found: dict[Value, None] = {}
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = None
            pending += value.operands
    return list(found)


def follows_product(value: Value) -> bool:
    return any(isinstance(earlier, Product) for earlier in walk([value]))
