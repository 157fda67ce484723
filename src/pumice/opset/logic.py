"""Masks: comparisons that make them, and the ops that combine and use them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.lower.host import Cpu
from pumice.graph.arrays import as_array
from pumice.graph.leaves import Constant
from pumice.graph.node import Tensor, lift, make_node, method
from pumice.graph.op import Access, Op, Type
from pumice.host.types import FLOATS, Array, element_code
from pumice.opset import checks
from pumice.opset.operands import like_typed, typed_number

_RELATIONS = {"==": np.equal, "<": np.less, "<=": np.less_equal}  # in the kernel's order
_FAR = 2**40  # beyond every integer of 32 bits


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


def _threshold(exact: Array, dtype: np.dtype[Any], relation: str, side: int) -> Array:
    """Stands in for float64 values, and compares with any value of `dtype` as they do.

    `side` is 1 on the right of the relation and -1 on its left. With that, the relation says which
    way to round. For ==, a value that would be rounded becomes one that equals nothing.
    """
    way = side * {"==": 0, "<": 1, "<=": -1}[relation]
    whole = np.ceil(exact) if way > 0 else np.floor(exact)
    fails = np.isnan(exact) if way else whole != exact
    if dtype not in FLOATS and dtype.itemsize < 8:
        return np.array(np.where(fails, -side * _FAR, whole.clip(-_FAR, _FAR)), np.int64)
    if dtype not in FLOATS and (np.abs(exact) < 2**63).all() and not fails.any():
        return np.array(whole, np.int64)
    near = exact.astype(np.float32)
    if not way:
        return np.where(near == exact, near, np.float32(np.nan))
    is_short = near < exact if way > 0 else near > exact
    return np.where(is_short, np.nextafter(near, np.float32(way * np.inf)), near)


def _side(value: Any, other: Any, relation: str, side: int) -> Tensor:
    """As in NumPy, a Python number takes a float operand's type. All else compares exactly."""
    if isinstance(value, Tensor) or hasattr(value, "_as_tensor"):
        return lift(value)
    dtype, given = lift(other).dtype, as_array(value)
    is_weak = type(value) in (int, float) and dtype in FLOATS
    if not is_weak and given.dtype != np.float64:
        return lift(value)
    exact = np.array(given, np.float64, order="C")
    with np.errstate(all="ignore"):
        held = exact.astype(dtype) if is_weak else _threshold(exact, dtype, relation, side)
    may_meet_float64 = held.dtype == np.float32
    return Tensor(Constant(held, exact if may_meet_float64 else None), held.shape, held.dtype)


def _compared(relation: str, a: Any, b: Any) -> Tensor:
    return make_node(Compare(relation), _side(a, b, relation, -1), _side(b, a, relation, 1))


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
    a, b = (np.asarray(x) if isinstance(x, bool) else x for x in (a, b))
    if isinstance(a, int | np.integer) and isinstance(b, int | np.integer):
        a = typed_number("where", a, np.dtype(np.int32))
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
