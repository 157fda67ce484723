"""Element-wise arithmetic, with broadcasting. Results keep their type, and integers saturate."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.forms import in_unit
from pumice.compiler.chain.values import FP16_NORMAL, Bounds, Value
from pumice.compiler.lower.host import Cpu
from pumice.compiler.tasks import gains
from pumice.compiler.tasks.gains import PLAIN, Gain, Gains
from pumice.compiler.tasks.output import Operation
from pumice.graph.node import Tensor, lift, make_node, method
from pumice.graph.op import Access, Op, Refusal, Type
from pumice.host.types import FLOATS, INTEGERS, QUANTIZED, Array, Precision
from pumice.opset import checks
from pumice.opset.operands import like_typed, saturated

_ADD, _MULTIPLY, _SUBTRACT, _DIVIDE = range(4)  # as the kernel `combine` numbers them


class _Binary(Op):
    operands = ("a", "b")
    access = Access.ELEMENTS
    keeps_float64 = exact_in_fp16 = True
    operation: ClassVar[int]

    def gains(self, dtype: np.dtype[Any]) -> Gains:
        """What integers are multiplied by. Raises if a scale doesn't suit the type."""
        return PLAIN

    def exact(self, a: Array, b: Array) -> Any:
        raise NotImplementedError

    def infer(self, a: Tensor, b: Tensor) -> Type:
        checks.arithmetic(self.name, a)
        self.gains(checks.one_type(self.name, a, b))
        return Type(checks.broadcast(self.name, a, b), a.dtype)

    def reference(self, a: Array, b: Array) -> Any:
        if a.dtype not in INTEGERS:
            return self.exact(a, b)
        return saturated(self.exact(a.astype(np.float64), b.astype(np.float64)), a.dtype)

    def cpu(self, cpu: Cpu) -> None:
        out = cpu.out()
        fields = cpu.broadcast("a", "x") | cpu.broadcast("b", "y") | {"out": out.address}
        if out.dtype in FLOATS:
            cpu.call("combine", operation=self.operation, **fields)
        else:
            fields["gains"] = np.array(self.gains(out.dtype), np.int64)
            multiplies = self.operation == _MULTIPLY
            cpu.call("combine_integers", type=out.precision, multiplies=multiplies, **fields)

    def reads_chain(self, node: Tensor, name: str, is_fresh_product: bool) -> bool:
        x = node.inputs[name]
        return x.size == node.size and x.shape[-1:] == node.shape[-1:]


def _terms(chain: Expansion) -> list[Value]:
    """A small term may vanish in fp16, as it would in the sum."""
    inputs = chain.node.inputs.items()
    return [chain.operand(n, Bounds() if x.size < chain.node.size else None) for n, x in inputs]


@dataclass(frozen=True, eq=False)
class Add(_Binary):
    a_scale: float = 1
    b_scale: float = 1
    out_scale: float = 1
    name = "add"
    operation = _ADD
    examples = (
        (lambda a, b: a + b + 1, "float32[3, 5, 37]", "float32[5, 1]"),
        (lambda a, b: add(a, b, a_scale=0.3, out_scale=2), "int8[5, 37]", "int8[5, 37]"),
    )

    def gains(self, dtype: np.dtype[Any]) -> Gains:
        if dtype not in QUANTIZED:
            checks.unscaled("add", dtype, 1, **self.settings)
            return PLAIN
        first, second, out = (checks.positive("add", *item) for item in self.settings.items())
        return gains.for_sum(
            checks.multiplier("add", "a_scale / out_scale", first / out),
            checks.multiplier("add", "b_scale / out_scale", second / out),
        )

    def exact(self, a: Array, b: Array) -> Any:
        return (a * float(self.a_scale) + b * float(self.b_scale)) / float(self.out_scale)

    def npu(self, chain: Expansion) -> Value:
        forms = chain.forms
        for name, other in ("ab", "ba"):
            x, bias = chain.inside.get(name), chain.vector(other, Bounds())
            if x and bias and x.precision is Precision.INT32:
                return forms.add_bias(x, bias)
            product = forms.foldable(x) if x else None
            if product and bias and not product.bias and forms.target.allows("fused.bias"):
                return forms.add_bias(product, bias)
        if chain.node.dtype == np.int32:
            raise Refusal("the NPU adds to int32 only as the bias of a matmul")
        a, b = _terms(chain)
        return forms.combine(Operation.ADD, a, b, self.gains(chain.node.dtype))


@method
def add(a: Any, b: Any, *, a_scale: float = 1, b_scale: float = 1, out_scale: float = 1) -> Any:
    """a + b, with broadcasting. For int8 and int16, (a * a_scale + b * b_scale) / out_scale."""
    return make_node(Add(a_scale, b_scale, out_scale), *like_typed("add", a, b, may_vanish=True))


class Subtract(_Binary):
    name = "subtract"
    operation = _SUBTRACT
    examples = (
        (lambda a, b: 1 - (a - b), "float16[5, 37]", "float16[37]"),
        (lambda a, b: a - b, "int8[5, 37]", "int8[5, 37]"),
    )

    def gains(self, dtype: np.dtype[Any]) -> Gains:
        return Gains(b=Gain(-1, 0))

    def exact(self, a: Array, b: Array) -> Any:
        return a - b

    def npu(self, chain: Expansion) -> Value:
        if chain.node.dtype not in FLOATS:
            raise Refusal("no task is known to subtract integers")
        a, b = _terms(chain)
        b = chain.forms.narrow(b)
        return chain.forms.combine(Operation.ADD, in_unit(b, -b.unit), a)


@method
def subtract(a: Any, b: Any) -> Any:
    return make_node(Subtract(), *like_typed("subtract", a, b, may_vanish=True))


@dataclass(frozen=True, eq=False)
class Mul(_Binary):
    scale: float = 1
    name = "mul"
    operation = _MULTIPLY
    examples: ClassVar[Any] = (
        (lambda a, b: -a * (b > 0), "bfloat16[5, 37]", "float32[37]"),
        (lambda a, b: mul(a, b, scale=2**-15), "int16[5, 37]", "int16[5, 37]"),
    )

    def gains(self, dtype: np.dtype[Any]) -> Gains:
        if dtype not in QUANTIZED:
            checks.unscaled(self.name, dtype, 1, scale=self.scale)
            return PLAIN
        return Gains(out=Gain.of(checks.multiplier(self.name, "scale", self.scale)))

    def exact(self, a: Array, b: Array) -> Any:
        return a * b * float(self.scale)

    def npu(self, chain: Expansion) -> Value:
        if chain.node.dtype == np.int32:
            raise Refusal("the NPU doesn't multiply int32: requantize first")
        forms, gains, chain.multiplies = chain.forms, self.gains(chain.node.dtype), True
        a, b = chain.operand("a"), chain.operand("b")
        for x, vector in ((a, self._vector(chain, "b")), (b, self._vector(chain, "a"))):
            if vector and forms.has_scale(x) and not forms.foldable(x):
                return forms.scale(x, vector, gains.out)
        return forms.combine(Operation.MUL, a, b, gains)

    def _vector(self, chain: Expansion, name: str) -> Any:
        return chain.vector(name)


def _is_tiny_factor(number: Any, x: Any) -> bool:
    """Whether x is float16, and the number so small that float16 would drop its digits."""
    if not isinstance(number, float | np.floating) or isinstance(x, int | float):
        return False
    is_tiny = 0 < abs(float(number)) < FP16_NORMAL and lift(x).dtype == np.float16
    return is_tiny and float(np.float16(number)) != float(number)


@method
def mul(a: Any, b: Any, *, scale: float = 1) -> Any:
    """a * b, with broadcasting. For int8 and int16, a * b * scale."""
    for x, number in ((a, b), (b, a)):
        if _is_tiny_factor(number, x):
            return mul(lift(x).astype(np.float32), number, scale=scale).astype(np.float16)
    return make_node(Mul(scale), *like_typed("mul", a, b))


@method
def negative(x: Any) -> Any:
    return mul(x, -1)


class Scale(Mul):
    name = "scale"
    examples = (
        (lambda x, vector: scale(x, vector), "float16[5, 37]", "float16[37]"),
        (lambda x, vector: scale(x, vector, scale=2**-15), "int16[37]", "int16[37]"),
    )

    def infer(self, a: Tensor, b: Tensor) -> Type:
        if not a.ndim or b.shape != a.shape[-1:]:
            raise ValueError(f"scale: a vector of shape {b.shape} doesn't fit rows of {a.shape}")
        return super().infer(a, b)

    def _vector(self, chain: Expansion, name: str) -> Any:
        return chain.vector(name, always=name == "b")


def scale(x: Any, vector: Any, *, scale: float = 1) -> Any:
    """As `mul`, by a vector with one value for each channel, which is x's last axis."""
    return make_node(Scale(scale), *like_typed("scale", lift(x), lift(vector)))


class Divide(_Binary):
    name = "divide"
    operation = _DIVIDE
    examples = (
        (lambda a, b: a / b, "float32[5, 37]", "float32[37]"),
        (lambda a: 7 / (a / 3), "int8[5, 37]"),
    )

    def infer(self, a: Tensor, b: Tensor) -> Type:
        return super().infer(checks.floats(self.name, a), b)

    def exact(self, a: Array, b: Array) -> Any:
        return a / b


@method
def divide(a: Any, b: Any) -> Any:
    """Integers give float32. Dividing by a power of two is a multiply, which the NPU has."""
    a, b = (
        x.astype(np.float32) if isinstance(x, Tensor) and x.dtype not in FLOATS else x
        for x in (x if np.isscalar(x) else lift(x) for x in (a, b))
    )
    if isinstance(b, int | float) and 2**-14 <= abs(b) <= 2**14 and abs(math.frexp(b)[0]) == 0.5:
        return mul(a, 1 / b)
    return make_node(Divide(), *like_typed("divide", a, b))


@dataclass(frozen=True, eq=False)
class Requantize(Op):
    scale: float
    dtype: np.dtype[Any]
    zero_point: int
    name = "requantize"
    access = Access.ELEMENTS
    examples = (
        (lambda a, b: requantize(a @ b, 2e-3, zero_point=3), "int8[5, 70]", "int8[70, 37]"),
        (lambda x: requantize(x, 77.7, dtype=np.int16), "int8[5, 37]"),
    )

    @property
    def gain(self) -> Gain:
        return Gain.of(checks.multiplier(self.name, "scale", self.scale))

    def infer(self, x: Tensor) -> Type:
        if x.dtype not in INTEGERS:
            raise TypeError(f"requantize takes int8, int16 or int32, not {x.dtype}")
        if checks.dtype(self.name, self.dtype) not in QUANTIZED:
            raise TypeError(f"requantize: dtype must be int8 or int16, not {self.dtype}")
        limits = np.iinfo(self.dtype.name)
        if not limits.min <= checks.integer(self.name, "zero_point", self.zero_point) <= limits.max:
            raise ValueError(f"requantize: zero_point {self.zero_point} doesn't fit {self.dtype}")
        checks.multiplier(self.name, "scale", self.scale)
        return Type(x.shape, self.dtype)

    def reference(self, x: Array) -> Array:
        return saturated(np.rint(x * np.float64(self.scale)) + self.zero_point, self.dtype)

    def cpu(self, cpu: Cpu) -> None:
        out = cpu.out()
        fields = {"out": out.address, "out_type": out.precision, "count": out.size}
        fields |= {"zero_point": self.zero_point, **self.gain._asdict()}
        cpu.call("requantize", x=cpu.dense(), type=cpu.code(), **fields)

    def npu(self, chain: Expansion) -> Value:
        out = Precision.of(self.dtype)
        return chain.forms.requantize(chain.operand(), self.gain, out, self.zero_point)


def requantize(x: Any, scale: float, *, dtype: DTypeLike = np.int8, zero_point: int = 0) -> Any:
    """round(x * scale) + zero_point, from int8, int16 or int32 to int8 or int16."""
    return make_node(Requantize(scale, np.dtype(dtype), zero_point), x)
