"""Functions of one value, which the NPU looks up in tables.

An int8 or int16 x stands for x * in_scale, and so does the result with out_scale. Floats take
neither scale. `silu` and `gelu` also take a matmul's int32 sums, and give int8.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pumice.compiler.chain import composites, sources
from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.values import FP16_MAX, FP16_NORMAL, Bounds, Input, Product, Value, walk
from pumice.compiler.lower.host import Cpu
from pumice.compiler.tasks import tables
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import GATES, INDICES, STEP, Function, Table, float_table
from pumice.graph.node import Tensor, lift, make_node
from pumice.graph.op import Access, Op, Refusal, Type
from pumice.host.types import FLOATS, QUANTIZED, Array, Precision
from pumice.opset import checks, sampling
from pumice.opset.logic import where
from pumice.opset.operands import saturated

# Those of the kernel `activate`.
_KERNEL_FUNCTIONS = ("silu", "gelu", "exp", "rsqrt", "relu", "sigmoid", "tanh", "gelu_tanh")
_SCALES: dict[str, Any] = {"in_scale": 0.05, "out_scale": 0.04}  # of the examples

_SMALL_BOUND = 4  # up to it, rounding x to fp16 costs exp about as much as its tables do
_FAINT_EXP = 2.0**-12  # exp's tables are 2% off there
_NARROWEST_DOMAIN = 2.0**-7  # the largest fp16 multiplier spreads it over 16 of a table's segments
_FEWEST_INPUTS = 256  # fp16 values in a domain, if fp32 is to be rounded to them
_WORST_MISS = 2.0**-8  # of a table, as a share of its function's value


def _codes(dtype: np.dtype[Any]) -> Array:
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class _Activation(Op):
    """A subclass gives its `curve`, and how a chain computes it for floats."""

    in_scale: float | None
    out_scale: float | None
    access = Access.ELEMENTS
    is_table = True

    def curve(self, x: Array) -> Any:
        raise NotImplementedError

    def npu_floats(self, chain: Expansion) -> Value:
        raise NotImplementedError

    def cpu_floats(self, cpu: Cpu, **fields: Any) -> None:
        function, bound = _KERNEL_FUNCTIONS.index(self.name), self.settings.get("bound", 0)
        cpu.call("activate", function=function, bound=bound, **fields)

    def _steps(self, codes: Array) -> Any:
        """The curve from integers to integers, before they are rounded. An infinity saturates."""
        assert self.in_scale and self.out_scale
        with np.errstate(divide="ignore", over="ignore"):
            return self.curve(codes * float(self.in_scale)) / float(self.out_scale)

    def _table(self, dtype: np.dtype[Any]) -> Table:
        assert self.in_scale and self.out_scale
        if dtype == np.int32:
            return tables.sums_table(self.name, float(self.in_scale), float(self.out_scale))
        return tables.integer_table(self._steps, dtype)

    def infer(self, x: Tensor) -> Type:
        scales = {"in_scale": self.in_scale, "out_scale": self.out_scale}
        if x.dtype in FLOATS:
            checks.unscaled(self.name, x.dtype, None, **scales)
            return Type(x.shape, x.dtype)
        takes_sums = x.dtype == np.int32 and self.name in GATES
        if x.dtype not in QUANTIZED and not takes_sums:
            raise TypeError(
                f"{self.name} takes floats, int8 or int16, not {x.dtype}: requantize or cast it"
            )
        if None in scales.values():
            raise TypeError(f"{self.name}: an {x.dtype} operand needs in_scale and out_scale")
        for item in scales.items():
            checks.positive(self.name, *item)
        if takes_sums:
            self._table(x.dtype)  # which raises if it can't follow the curve
        return Type(x.shape, np.int8 if takes_sums else x.dtype)

    def reference(self, x: Array) -> Any:
        if x.dtype.kind == "f":
            return self.curve(x)
        return saturated(self._steps(x), np.dtype(np.int8) if x.dtype == np.int32 else x.dtype)

    def cpu(self, cpu: Cpu) -> None:
        dtype, out = cpu.view().dtype, cpu.out()
        fields = {"x": cpu.dense(), "out": out.address, "count": out.size}
        if dtype in FLOATS:
            self.cpu_floats(cpu, **fields)
        elif dtype in QUANTIZED:  # the CPU has room for the result of every integer
            results = saturated(self._steps(_codes(dtype)), dtype)
            cpu.call("translate", type=out.precision, results=results, **fields)
        else:
            _look_up_sums(cpu, self._table(dtype))

    def npu(self, chain: Expansion) -> Value:
        if (dtype := chain.node.inputs["x"].dtype) in FLOATS:
            return self.npu_floats(chain)
        return chain.forms.look_up(chain.operand(), self._table(dtype))

    def npu_loses(self, node: Tensor) -> str:
        is_coarse = node.dtype == np.int16
        return "the NPU would interpolate it" if is_coarse else super().npu_loses(node)

    def reads_chain(self, node: Tensor, name: str, is_fresh_product: bool) -> bool:
        """A table could hide an overflow, so it reads floats that the CPU has just checked."""
        return node.dtype not in FLOATS or is_fresh_product


def _look_up_sums(cpu: Cpu, table: Table) -> None:
    """As a product's own task does it: sums to indices, indices to entries, entries to int8."""
    out, int16 = cpu.out(), Precision.INT16
    at, count = cpu.builder.temporary(out.shape, np.int16).address, out.size
    sums = {"x": cpu.dense(), "type": Precision.INT32}
    index = {"multiplier": int(table.multiplier), "shift": table.shift}
    cpu.call("requantize", **sums, **index, out=at, out_type=int16, count=count)
    entries = table.at(_codes(int16.dtype)).astype(np.int16)
    cpu.call("translate", x=at, type=int16, results=entries, out=at, count=count)
    result = {"out": out.address, "out_type": out.precision, "count": count}
    cpu.call("requantize", x=at, type=int16, **table.gain._asdict(), **result)


def _in_one_table(chain: Expansion, curve: Function, low: float, high: float) -> Value:
    """Also tells the chain below which size a row of results can't be trusted."""
    table = float_table(curve, low, high)
    point, miss = tables.worst_miss(table, curve, low, high)
    if miss > _WORST_MISS:
        raise Refusal(f"one table can't follow its curve near {point:g}, so narrow its domain")
    result = chain.forms.look_up(chain.operand(limits=Bounds()), table)
    chain.faintest = table.least_resolved * STEP * result.unit
    chain.is_positive = bool(curve(np.linspace(low, high, len(INDICES))).min() > 0)
    chain.vanishing = min((high - low) / (len(INDICES) - 1), 1)
    return result


class _Gated(_Activation):
    """x times a gate, so an overflow in x reaches the result."""

    tail: ClassVar[float]
    """Below it, the gate is so small that its table may be 2% off."""

    def curve(self, x: Array) -> Any:
        return x * GATES[self.name](x)

    def reads_chain(self, node: Tensor, name: str, is_fresh_product: bool) -> bool:
        return True

    def npu_floats(self, chain: Expansion) -> Value:
        x = chain.operand(limits=sources.bounds(chain.node.inputs["x"])._replace(crest=self.tail))
        # Making the product twice, for the gate and for x, spares the result one rounding.
        repeats = chain.is_last and isinstance(x, Product) and isinstance(x.x, Input)
        return composites.gated(chain.forms, x if repeats else chain.forms.keep(x), self.name)


class Silu(_Gated):
    name = "silu"
    tail = -5.5
    examples = (
        (lambda x: silu(x), "float32[5, 37]"),
        (lambda a, b: silu(a @ b, in_scale=1e-4, out_scale=0.04), "int8[5, 70]", "int8[70, 37]"),
    )


def silu(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """x / (1 + exp(-x))."""
    return make_node(Silu(in_scale, out_scale), x)


class Gelu(_Gated):
    name = "gelu"
    tail = -2.6
    examples = ((lambda x: gelu(x), "float16[5, 37]"), (lambda x: gelu(x, **_SCALES), "int8[37]"))


def gelu(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return make_node(Gelu(in_scale, out_scale), x)


class GeluTanh(_Activation):
    name = "gelu_tanh"
    npu = Op.npu
    examples = ((lambda x: gelu_tanh(x), "float32[5, 37]"),)

    def curve(self, x: Array) -> Any:
        return x * (1 + np.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))) / 2


def gelu_tanh(x: Any) -> Any:
    """The approximation of `gelu` with which Gemma was trained."""
    return make_node(GeluTanh(None, None), x)


class Relu(_Activation):
    name = "relu"
    keeps_float64 = exact_in_fp16 = True
    examples = ((lambda x: relu(x), "float16[5, 37]"), (lambda x: relu(x), "int8[5, 37]"))

    def curve(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def npu_floats(self, chain: Expansion) -> Value:
        x, chain.hides_nan = chain.operand(), True
        return chain.forms.combine(Operation.MAX, x, chain.forms.constant(0, chain.forms.narrow(x)))


def relu(x: Any) -> Any:
    """max(x, 0)."""
    x = lift(x)
    if x.dtype not in FLOATS + QUANTIZED:  # such as a matmul's int32 sums, which no table spans
        return where(x > 0, x, 0)
    return make_node(Relu(*2 * [1 if x.dtype in QUANTIZED else None]), x)


class Sigmoid(_Activation):
    name = "sigmoid"
    keeps_float64 = True
    examples = ((lambda x: sigmoid(x), "float32[5, 37]"),)

    def curve(self, x: Array) -> Any:
        return np.exp(-np.logaddexp(0, -x))

    def npu_floats(self, chain: Expansion) -> Value:
        return _in_one_table(chain, self.curve, -16, 16)


def sigmoid(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """1 / (1 + exp(-x))."""
    return make_node(Sigmoid(in_scale, out_scale), x)


class Tanh(_Activation):
    name = "tanh"
    keeps_float64 = True
    examples = ((lambda x: tanh(x), "float16[5, 37]"), (lambda x: tanh(x, **_SCALES), "int8[37]"))

    def curve(self, x: Array) -> Any:
        return np.tanh(x)

    def npu_floats(self, chain: Expansion) -> Value:
        return _in_one_table(chain, self.curve, -8, 8)


def tanh(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """As `numpy.tanh`."""
    return make_node(Tanh(in_scale, out_scale), x)


@dataclass(frozen=True, eq=False)
class Exp(_Activation):
    bound: float
    name = "exp"
    keeps_float64 = True
    examples = ((lambda x: exp(x), "float16[5, 37]"), (lambda x: exp(x, bound=5), "float32[5, 37]"))

    def infer(self, x: Tensor) -> Type:
        checks.finite(self.name, "bound", self.bound)
        return super().infer(x)

    def curve(self, x: Array) -> Any:
        return np.exp(x - float(self.bound))

    def npu_floats(self, chain: Expansion) -> Value:
        forms, dtype = chain.forms, chain.node.dtype
        chain.faintest = 0 if dtype == np.float16 else _FAINT_EXP
        chain.is_positive = abs(self.bound) < 2 * FP16_MAX  # or else float32 has no such values
        bound = float(np.clip(float(self.bound), -2 * FP16_MAX, 2 * FP16_MAX))
        if dtype != np.float32 or abs(bound) <= _SMALL_BOUND:
            return composites.exp(forms, chain.operand(), bound)
        # The bound comes off before x is rounded, so that x keeps its digits near the bound.
        x, *rest = [chain.inside["x"]] if chain.inside else chain.fp16_parts()
        shift = float(np.float16(np.clip(bound, -FP16_MAX, FP16_MAX)))
        for addend in (forms.constant(-shift, forms.narrow(x)), *rest):
            x = forms.combine(Operation.ADD, x, addend)
        return composites.exp(forms, x, bound - shift)


def exp(
    x: Any, *, bound: float = 0, in_scale: float | None = None, out_scale: float | None = None
) -> Any:
    """exp(x - bound). A bound on x keeps the result within 1."""
    return make_node(Exp(in_scale, out_scale, bound), x)


class Rsqrt(_Activation):
    name = "rsqrt"
    examples = ((lambda x: rsqrt(x * x + 1), "float32[5, 37]"),)

    def curve(self, x: Array) -> Any:
        return (x if self.in_scale is None else np.maximum(x, 0)) ** -0.5

    def reads_chain(self, node: Tensor, name: str, is_fresh_product: bool) -> bool:
        return node.dtype not in FLOATS  # the CPU must see that floats are above zero

    def npu_floats(self, chain: Expansion) -> Value:
        x = chain.operand(limits=Bounds(low=FP16_NORMAL))
        return composites.inverse_root(chain.forms, x, 0.99 * FP16_NORMAL, FP16_MAX)


def rsqrt(x: Any, *, in_scale: float | None = None, out_scale: float | None = None) -> Any:
    """1 / sqrt(x). An integer of zero or less gives the largest integer."""
    return make_node(Rsqrt(in_scale, out_scale), x)


@dataclass(frozen=True, eq=False)
class Lut(_Activation):
    """`samples` are rising points and the function's values there. Straight lines join them."""

    samples: Array
    domain: tuple[float, float] | None
    name = "lut"
    examples: ClassVar[Any] = (
        (lambda x: lut(x, np.sin, domain=(-2, 3)), "float32[5, 37]"),
        (lambda x: lut(x, np.cos, in_scale=1e-4, out_scale=1e-4), "int16[5, 37]"),
    )

    def infer(self, x: Tensor) -> Type:
        samples = self.samples
        is_matrix = isinstance(samples, np.ndarray) and samples.ndim == 2 and len(samples) == 2
        if (
            not is_matrix
            or samples.dtype != np.float64
            or samples.shape[1] < 1 + (x.dtype in FLOATS)
        ):
            raise ValueError("lut: the samples are a row of points and a row of values, in float64")
        points, values = samples
        if not np.isfinite(points).all() or (np.diff(points) <= 0).any() or np.isnan(values).any():
            raise ValueError("lut: the samples' points must rise, and each needs a value")
        if x.dtype in FLOATS:
            _domain(self.domain)
        return super().infer(x)

    def curve(self, x: Array) -> Any:
        return np.interp(x, *self.samples)

    def cpu_floats(self, cpu: Cpu, **fields: Any) -> None:
        (points, values), parts = self.samples, sampling.SEGMENTS
        edges = np.linspace(points[0], points[-1], parts + 1)
        index = np.searchsorted(points, edges, "right").clip(1, len(points) - 1) - 1
        fields |= {"index": index.astype(np.int32), "parts": parts, "point_count": len(points)}
        cpu.call("interpolate", points=points, values=values, **fields)

    def npu_floats(self, chain: Expansion) -> Value:
        low, high = _domain(self.domain)
        if max(-low, high) > FP16_MAX:
            raise Refusal("its domain is beyond fp16's range")
        if high - low < _NARROWEST_DOMAIN:
            raise Refusal(f"its domain is narrower than {_NARROWEST_DOMAIN:.2g}, so scale x first")
        result = _in_one_table(chain, self.curve, low, high)
        in_product = any(isinstance(v, Product) and v.table for v in walk([result]))
        spacing = 2.0 ** (math.frexp(max(-low, high))[1] - np.finfo(np.float16).nmant - 1)
        if (
            chain.node.dtype == np.float32
            and not in_product
            and high - low < _FEWEST_INPUTS * spacing
        ):
            raise Refusal(f"x would be rounded to steps of {spacing:g}, too coarse for its domain")
        return result


def _domain(domain: Any) -> tuple[float, float]:
    if not isinstance(domain, tuple | list) or len(domain) != 2:
        raise TypeError(f"lut: domain must be (low, high), not {domain!r}")
    low, high = (checks.finite("lut", "domain", end) for end in domain)
    if low >= high:
        raise ValueError(f"lut: the domain {domain} is empty")
    return low, high


def _points(dtype: np.dtype[Any], low: float, high: float, in_scale: float | None) -> Array:
    """The values at which the NPU's table, or the CPU's for integers, needs a `lut`'s function."""
    points: list[Array] = [np.zeros(0)]

    def note(inputs: Array) -> Array:
        points.append(inputs)
        return np.zeros_like(inputs)

    if in_scale is not None:
        note(_codes(dtype) * float(in_scale))
        tables.integer_table(lambda codes: note(codes * float(in_scale)), dtype)
    elif max(-low, high) <= FP16_MAX:  # or else the NPU refuses it
        float_table(note, low, high)
    distinct: Array = np.unique(np.clip(np.concatenate(points), low, high))
    return distinct


def lut(
    x: Any,
    function: Function,
    *,
    domain: tuple[float, float] | None = None,
    in_scale: float | None = None,
    out_scale: float | None = None,
) -> Any:
    """function(x), with x clamped to `domain`, which only integers can do without.

    `function` maps a NumPy array to one like it, and is called only before `lut` returns.
    """
    x = lift(x)
    if not callable(function):
        raise TypeError(f"lut takes a function, not {type(function).__name__}")
    is_float = x.dtype in FLOATS
    low, high = _domain(domain) if is_float or domain is not None else (-np.inf, np.inf)
    Lut(in_scale, out_scale, np.eye(2)[::-1], (0, 1)).infer(x)  # before the scales are used

    def sample(inputs: Array, may_fail: Array | bool = False) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(function(np.clip(inputs, low, high)), np.float64)
        if values.shape != inputs.shape:
            raise ValueError("lut: the function must give one value for each element of an array")
        too_large = is_float & (np.abs(values) > np.finfo(np.float32).max)
        failed = np.isnan(values) | too_large
        if (wrong := failed & np.logical_not(may_fail)).any():
            found = f"{values[wrong][0]} at {inputs[wrong][0]:g}"
            raise ValueError(f"lut: the function gives {found}; give a domain that avoids it")
        return np.where(failed, np.nan, values)

    points = _points(x.dtype, low, high, in_scale)
    if is_float:
        samples = sampling.follow(sample, low, high, points)
    else:
        samples = np.stack([points, sample(points)])
    bounds = (low, high) if is_float else None
    return make_node(Lut(in_scale, out_scale, np.ascontiguousarray(samples), bounds), x)
