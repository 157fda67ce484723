"""Masks: comparisons that make them, and the ops that combine and use them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.lower.host import Cpu
from pumice.graph.node import Tensor, lift, make_node, method
from pumice.graph.op import Access, Op, Type
from pumice.host.types import FLOATS, Array, element_code
from pumice.opset import checks
from pumice.opset.operands import is_number, like_typed

_RELATIONS = {"==": np.equal, "<": np.less, "<=": np.less_equal}  # in the kernel's order


@dataclass(frozen=True, eq=False)
class Compare(Op):
    relation: str
    name = "compare"
    operands = ("a", "b")
    access = Access.ELEMENTS
    keeps_float64 = True
    examples = (
        (lambda a, b: (a < b) | ~(a >= 0.5) & (a != b), "float16[5, 37]", "float32[37]"),
        (lambda a, b: (a == b) | (a <= 1.5) & (b > -300), "int4[9, 37]", "int8[9, 1]"),
    )

    def infer(self, a: Tensor, b: Tensor) -> Type:
        element_code(a.dtype), element_code(b.dtype)
        if self.relation not in _RELATIONS:
            raise ValueError(f"compare: the relation is one of {', '.join(_RELATIONS)}")
        return Type(checks.broadcast(self.name, a, b), bool)

    def reference(self, a: Array, b: Array) -> Any:
        return _RELATIONS[self.relation](a, b)

    def cpu(self, cpu: Cpu) -> None:
        fields = cpu.broadcast("a", "x") | cpu.broadcast("b", "y")
        fields |= {"x_type": cpu.code("a"), "y_type": cpu.code("b"), "out": cpu.out().address}
        cpu.call("compare", relation=list(_RELATIONS).index(self.relation), **fields)


def _side(value: Any, other: Any) -> Tensor:
    """As in NumPy, a Python number takes a float operand's type. Integers compare exactly."""
    if type(value) not in (int, float):
        return lift(value)
    dtype = lift(other).dtype
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            rounded = np.array(value, np.float64).astype(dtype)
        is_faithful = dtype == np.float32 and np.isfinite(rounded) and abs(rounded) >= 2.0**-126
        return lift(float(value) if is_faithful else rounded)  # it may meet a float64
    is_whole = abs(value) < 2**63 and value == int(value)
    return lift(np.int64(value) if is_whole else float(value))


def _compared(relation: str, a: Any, b: Any) -> Tensor:
    return make_node(Compare(relation), _side(a, b), _side(b, a))


@method
def equal(a: Any, b: Any) -> Tensor:
    return _compared("==", a, b)


@method
def less(a: Any, b: Any) -> Tensor:
    return _compared("<", a, b)


@method
def less_equal(a: Any, b: Any) -> Tensor:
    return _compared("<=", a, b)


class Where(Op):
    name = "where"
    operands = ("mask", "a", "b")
    access = Access.ELEMENTS
    keeps_float64 = True
    examples = (
        (lambda a, b: where(a > b, a, -np.inf), "float16[5, 37]", "float16[37]"),
        (lambda mask, a, b: where(mask, a, b), "bool[5, 1]", "int64[3, 1, 7]", "int64[7]"),
    )

    def infer(self, mask: Tensor, a: Tensor, b: Tensor) -> Type:
        dtype = checks.one_type(self.name, a, b)
        return Type(checks.broadcast(self.name, _mask(self.name, mask), a, b), dtype)

    def reference(self, mask: Array, a: Array, b: Array) -> Array:
        return np.where(mask, a, b)

    def cpu(self, cpu: Cpu) -> None:
        out = cpu.out()
        fields = cpu.broadcast("mask", "mask") | cpu.broadcast("a", "x") | cpu.broadcast("b", "y")
        cpu.call("choose", size=out.dtype.itemsize, out=out.address, **fields)


def _mask(op: str, value: Any) -> Tensor:
    if (mask := lift(value)).dtype != bool:
        raise TypeError(f"{op} takes a mask of bools, not {mask.dtype}: compare it, as in x != 0")
    return mask


def where(mask: Any, a: Any, b: Any) -> Any:
    """a where the mask is true and b elsewhere, with broadcasting."""
    if is_number(a) and is_number(b) and not isinstance(a + b, float | np.floating):
        a = np.asarray(a, bool if isinstance(a, bool) and isinstance(b, bool) else np.int32)
    a, b = (np.asarray(x) if isinstance(x, bool) else x for x in (a, b))
    return make_node(Where(), mask, *like_typed("where", a, b, may_vanish=True))


@method
def logical_and(a: Any, b: Any) -> Any:
    return where(_mask("&", a), _mask("&", b), False)


@method
def logical_or(a: Any, b: Any) -> Any:
    return where(_mask("|", a), True, _mask("|", b))


@method
def logical_not(x: Any) -> Any:
    return where(_mask("~", x), False, True)
