"""Builds primitives in the forms that a target allows.

Work on a product's result folds into that product's task, unless something else needs the result.
"""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain.values import (
    BLOCK,
    FP16_NORMAL,
    ROWS_DEPTH_UNIT,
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
from pumice.compiler.tasks.gains import PLAIN, Gain, Gains
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import STEP, Table
from pumice.compiler.view import View
from pumice.compiler.weights import Resident
from pumice.graph.op import Refusal
from pumice.host.sizes import even_step
from pumice.host.types import Array, Precision

FP16 = Precision.FLOAT16
V = TypeVar("V", bound=Value)


def held(builder: Builder, array: Array) -> View:
    """A constant that lives as long as the program."""
    builder.kept.append(array)
    return View.of(array)


def fixed(array: Array) -> Source:
    return Source((), lambda builder: held(builder, array))


def columns(x: Value, start: int, width: int) -> Value:
    return Slice(precision=x.precision, width=width, unit=x.unit, x=x, start=start)


def in_unit(x: Value, unit: float) -> Value:
    """The same stored numbers, standing for another value."""
    return x if unit == x.unit else Slice(precision=x.precision, width=x.width, unit=unit, x=x)


def _is_int8_stage(value: Value) -> bool:
    return value.precision is Precision.INT8 and not isinstance(value, Product)


class Forms:
    def __init__(self, target: Target, rows: int) -> None:
        self.target = target
        self.rows = rows
        self.shared: set[Value] = set()
        """Values with several users, which folding would compute again for each."""
        self._narrowed: dict[Value, Value] = {}
        self._has_product = False

    def checked(self, value: V) -> V:
        # Under rknpu, an int8 task that isn't linked behind a product is reported to hang.
        needs_link = self.target.driver == "rknpu" and _is_int8_stage(value)
        for family in value.families + ["linked", "matmul.int8.rows"] * needs_link:
            if objection := self.target.objection(family):
                raise Refusal(objection)
        return value

    def constant(self, row: Any, like: Value) -> Value:
        array = np.broadcast_to(np.array(row, like.precision.dtype), (self.rows, like.width))
        largest = float(np.abs(np.asarray(row, np.float64)).max())
        source = fixed(array)
        return Input(precision=like.precision, width=like.width, source=source, largest=largest)

    def foldable(self, x: Value) -> Product | None:
        """x, if it is one task's sums, with room in its output stage."""
        if not isinstance(x, Product) or x in self.shared:
            return None
        return None if x.is_sliced or x.table or x.operand or not x.precision.is_float else x

    def narrow(self, x: Value) -> Value:
        """The value in a type that another task can read."""
        if x.precision is not Precision.FLOAT32:
            return x
        if x not in self._narrowed:
            self._narrowed[x] = self.checked(replace(x, precision=FP16))
        if x in self.shared:
            self.shared.add(self._narrowed[x])
        return self._narrowed[x]

    def keep(self, x: Value) -> Value:
        """Readies a value for several users."""
        self.shared.add(x)
        return self.settle(x)

    def settle(self, x: Value) -> Value:
        """The value, readable and stored as itself."""
        x = self.narrow(x)
        while x.unit != 1:
            x = self._rescale(x)
        return x

    def _rescale(self, x: Value) -> Value:
        """Applies as much of the unit as a normal fp16 can hold."""
        factor = math.copysign(min(max(abs(x.unit), FP16_NORMAL), 1 / FP16_NORMAL), x.unit)
        scaled = self.combine(Operation.MUL, in_unit(x, 1), self.constant(factor, x))
        return in_unit(scaled, x.unit / factor)

    def product(self, x: Value, weights: Resident | Array | Source, width: int = 0) -> Product:
        """`width` is needed for weights from a source."""
        x = self.settle(x)
        if not (forms := self.target.forms(x.precision)):
            raise Refusal(self.target.objection(f"matmul.{x.precision.name.lower()}"))
        if isinstance(weights, np.ndarray):
            weights = weights.astype(x.precision.dtype)
        width = width if isinstance(weights, Source) else weights.shape[1]
        in_rows = x.precision is Precision.INT8 and self.target.driver == "rknpu"
        depth = even_step(x.width, forms[0].depth, ROWS_DEPTH_UNIT if in_rows else BLOCK)
        like: dict[str, Any] = {"precision": forms[0].output, "width": width, "in_rows": in_rows}
        sums = self.checked(Product(**like, x=x, weights=weights, depth=depth))
        self._has_product = True
        return sums

    def add_bias(self, sums: Value, bias: Source) -> Value:
        if not isinstance(sums, Product) or sums.bias or sums.is_sliced:
            raise Refusal("the NPU adds to int32 only as the bias of a matmul of one K slice")
        return self.checked(replace(sums, bias=bias))

    def requantize(self, x: Value, gain: Gain, out: Precision, zero_point: int = 0) -> Value:
        if x.precision is out is Precision.INT8:
            ones, gains = self.constant(1, x), Gains(out=gain)
            return self.combine(Operation.MUL, x, ones, gains, zero_point)
        if x.precision is out:
            return self.scale(x, fixed(np.ones((1, x.width), out.dtype)), gain, zero_point)
        if x.precision is Precision.INT8:
            x = self.product(x, np.eye(x.width, dtype=np.int8))
        return self.checked(replace(_sums(x), precision=out, gain=gain, zero_point=zero_point))

    def has_scale(self, x: Value) -> bool:
        """Whether a task can multiply x by a vector. No int8 one is known to work when linked."""
        return x.precision is not Precision.INT8 and self.target.allows("scale")

    def scale(self, x: Value, vector: Source, gain: Gain, zero_point: int = 0) -> Value:
        x = self.settle(x)
        like: dict[str, Any] = {"precision": x.precision, "width": x.width}
        return self.checked(Scale(**like, x=x, vector=vector, gain=gain, zero_point=zero_point))

    def times(self, a: Value, b: Value) -> Value:
        return self.combine(Operation.MUL, a, b)

    def combine(
        self, operation: Operation, a: Value, b: Value, gains: Gains = PLAIN, zero_point: int = 0
    ) -> Value:
        like: dict[str, Any] = {"width": a.width, "operation": operation}
        if not a.precision.is_float:
            like |= {"precision": a.precision, "gains": gains, "zero_point": zero_point}
            return self.checked(Combine(**like, a=a, b=b))
        if not self.foldable(a) and (self.foldable(b) or b.unit != 1):
            a, b = b, a
        b, fuses = self.settle(b), self.target.allows("fused.operand")
        if fuses and (product := self.foldable(a)):
            return self.checked(replace(product, precision=FP16, operation=operation, operand=b))
        a = self.narrow(a)
        if not fuses or not FP16_NORMAL <= abs(a.unit) <= 1 / FP16_NORMAL:
            a = self.settle(a)
        if a.unit == 1 and a.may_overflow:  # only `a` may have to pass through the MAC array
            a, b = b, a
        stands_alone = a.unit == 1 and self.target.allows("elementwise.float16")
        diagonal = 0 if stands_alone else a.unit
        return self.checked(Combine(**like, precision=FP16, a=a, b=b, diagonal=diagonal))

    def look_up(self, x: Value, table: Table) -> Value:
        """An fp16 table's entries must be above zero, so any other table takes further tasks.

        If the table reaches zero, its entries are raised by one and that is taken off again. If it
        has both signs, the result is its raised positive part less its raised negative part.
        """
        if not x.precision.is_float:
            return self._look_up_integers(x, table)
        lowest = table.entries.min()
        if lowest < 0 and not self.foldable(x):
            x = self.keep(x)
        found = self._look_up_floats(x, table.raised(int(lowest < 1)))
        if lowest == 0:
            found = self.combine(Operation.ADD, found, self.constant(-STEP, found))
        elif lowest < 0:
            below = self._look_up_floats(x, table.negated().raised(1))
            found = self.combine(Operation.ADD, in_unit(below, -1), found)
        return in_unit(found, table.unit / STEP)

    def _look_up_floats(self, x: Value, table: Table) -> Value:
        product = self.foldable(x)
        if product and not product.bias and self.target.allows("fused.table"):
            return self.checked(replace(product, precision=FP16, table=table))
        return self._look_up_alone(self.settle(x), table, "table.float16")

    def _look_up_integers(self, x: Value, table: Table) -> Value:
        if x.precision is Precision.INT32:
            if (sums := _sums(x)).bias:
                raise Refusal("no task has both a bias and a table: requantize first")
            return self.checked(replace(sums, precision=Precision.INT8, table=table))
        family = f"table.{x.precision.name.lower()}"
        chained = f"{family}.chained"
        can_chain = self._has_product and self.target.links and self.target.allows(chained)
        return self._look_up_alone(x, table, chained if can_chain else family)

    def _look_up_alone(self, x: Value, table: Table, family: str) -> Value:
        like: dict[str, Any] = {"precision": x.precision, "width": x.width}
        return self.checked(Lookup(**like, x=x, table=table, family=family))


def _sums(x: Value) -> Product:
    """x, if one task makes its integer sums and can narrow them."""
    if not isinstance(x, Product) or not x.is_sums:
        raise Refusal(f"only a matmul's own task can narrow {x.precision.dtype}")
    if x.is_sliced:
        raise Refusal(f"a K of {x.x.width} takes several tasks, whose sums meet on the CPU")
    return x
