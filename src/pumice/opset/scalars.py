"""Ops on single elements that imported graphs need, and only the CPU has.

Their integers wrap round, as in C, NumPy and ONNX, whereas those of `arithmetic.py` saturate.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.lower.host import Cpu
from pumice.graph.node import Tensor, make_node
from pumice.graph.op import Access, Op, Type
from pumice.host.types import FLOATS, Array, element_code
from pumice.opset import checks

FUNCTIONS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "log", "log1p", "expm1")},
    "erf": np.vectorize(math.erf, "d"),
    **{name: getattr(np, name) for name in ("floor", "ceil", "round", "sin", "cos", "tan")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{name: getattr(np, name) for name in ("sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "softplus": lambda x: np.logaddexp(x, 0),
}
"""In the order of the kernel `apply`."""


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a**b
    return np.where(b < 0, (np.abs(a) == 1) * a ** (b & 1), a ** np.maximum(b, 0))


OPERATIONS: dict[str, Any] = {
    "maximum": np.maximum,
    "minimum": np.minimum,
    "power": _power,
    "fmod": np.fmod,
    "mod": np.mod,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda a, b: (a - np.fmod(a, b)) // b,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
"""In the order of the kernel `pairwise`. Floats have the first five, and `divide` truncates."""

_BY_ZERO = "an integer is divided by zero"


def _number(op: str, table: dict[str, Any], name: Any) -> int:
    if not isinstance(name, str) or name not in table:
        raise ValueError(f"{op}: the function is one of {', '.join(table)}")
    return list(table).index(name)


def _numeric(op: str, dtype: np.dtype[Any]) -> None:
    element_code(dtype)
    if dtype not in FLOATS and dtype.kind not in "iu":
        raise TypeError(f"{op} takes floats or integers of 8 bits or more, not {dtype}")


@dataclass(frozen=True, eq=False)
class _Named(Op):
    function: str
    access = Access.ELEMENTS

    def title(self, node: Tensor) -> str:
        return self.function + super().title(node).removeprefix(self.name)


class Apply(_Named):
    name = "apply"
    examples = (
        (
            lambda x: [apply(f, x * x / 50 + (f == "acosh")) for f in FUNCTIONS if f[0] == "a"],
            "float32[5, 37]",
        ),
        (lambda x: [apply(f, x * x) for f in FUNCTIONS if f[0] != "a"], "float32[5, 37]"),
    )

    def infer(self, x: Tensor) -> Type:
        _number(self.name, FUNCTIONS, self.function)
        return Type(x.shape, checks.floats(self.function, x).dtype)

    def reference(self, x: Array) -> Any:
        return FUNCTIONS[self.function](x)

    def cpu(self, cpu: Cpu) -> None:
        out, function = cpu.out(), _number(self.name, FUNCTIONS, self.function)
        cpu.call("apply", x=cpu.dense(), function=function, out=out.address, count=out.size)


def apply(function: str, x: Any) -> Tensor:
    return make_node(Apply(function), x)


class Pairwise(_Named):
    name = "pairwise"
    operands = ("a", "b")
    examples = (
        (
            lambda a, b: [pairwise(f, a * a, b) for f in list(OPERATIONS)[:5]],
            *2 * ["float32[5, 37]"],
        ),
        (lambda a, b: [pairwise(f, a, b) for f in OPERATIONS], "int64[5, 37]", "int64[37]"),
        (lambda a, b: [pairwise(f, a, b) for f in ("add", "xor")], "uint8[5, 37]", "uint8[5, 1]"),
    )

    def infer(self, a: Tensor, b: Tensor) -> Type:
        number = _number(self.name, OPERATIONS, self.function)
        _numeric(self.function, dtype := checks.one_type(self.function, a, b))
        if dtype in FLOATS and number > list(OPERATIONS).index("mod"):
            raise TypeError(f"{self.name}: {self.function} takes integers, not {dtype}")
        return Type(checks.broadcast(self.function, a, b), dtype)

    def reference(self, a: Array, b: Array) -> Any:
        if self.function in ("divide", "fmod", "mod") and b.dtype.kind != "f" and not b.all():
            raise ValueError(_BY_ZERO)
        return OPERATIONS[self.function](a, b)

    def cpu(self, cpu: Cpu) -> None:
        fields = cpu.broadcast("a", "x") | cpu.broadcast("b", "y") | {"out": cpu.out().address}
        operation = _number(self.name, OPERATIONS, self.function)
        call = cpu.call("pairwise", type=cpu.code("a"), operation=operation, **fields)
        call.explain = lambda _: ValueError(_BY_ZERO)


def pairwise(function: str, a: Any, b: Any) -> Tensor:
    return make_node(Pairwise(function), a, b)


@dataclass(frozen=True, eq=False)
class Truncate(Op):
    """A cast to any integer type. It drops a float's fraction, and then the bits that don't fit."""

    dtype: np.dtype[Any]
    name = "truncate"
    access = Access.CAST
    examples = (
        (lambda x: make_node(Truncate(np.dtype("i8")), x * 99), "float16[5, 37]"),
        (lambda x: make_node(Truncate(np.dtype("u1")), x), "int32[5, 37]"),
    )

    def infer(self, x: Tensor) -> Type:
        element_code(x.dtype), element_code(checks.dtype(self.name, self.dtype))
        if self.dtype.kind not in "iu":
            raise TypeError(f"truncate gives integers, not {self.dtype}")
        return Type(x.shape, self.dtype)

    def reference(self, x: Array) -> Array:
        whole = np.where(np.abs(x) < 2.0**63, x, 0) if x.dtype.kind == "f" else x
        return whole.astype(np.int64).astype(self.dtype)

    def cpu(self, cpu: Cpu) -> None:
        out = cpu.out()
        fields = {"out": out.address, "out_type": element_code(out.dtype), "count": out.size}
        if cpu.view().dtype in FLOATS:
            cpu.call("truncate_floats", x=cpu.dense(), **fields)
        else:
            cpu.call("cast_elements", x=cpu.dense(), type=cpu.code(), **fields)


class RunningSum(Op):
    name = "running_sum"
    access = Access.ROWS
    examples = (
        (lambda x: make_node(RunningSum(), x), "float32[5, 37]"),
        (lambda x: make_node(RunningSum(), x), "int64[5, 37]"),
    )

    def infer(self, x: Tensor) -> Type:
        checks.axis(self.name, -1, x)
        _numeric(self.name, x.dtype)
        return Type(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return x.cumsum(-1, np.float64 if x.dtype.kind == "f" else x.dtype)

    def cpu(self, cpu: Cpu) -> None:
        out = cpu.out()
        shape = {"rows": out.size // out.shape[-1], "width": out.shape[-1]}
        cpu.call("running_sum", x=cpu.dense(), type=cpu.code(), out=out.address, **shape)
