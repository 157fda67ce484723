"""Expands one node of the graph into primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.compiler.chain import composites, sources
from pumice.compiler.chain.forms import FP16, Forms, Refusal, columns
from pumice.compiler.chain.values import (
    BLOCK,
    FP16_MAX,
    FP16_NORMAL,
    Bounds,
    Input,
    Product,
    Source,
    Value,
    follows_product,
    walk,
)
from pumice.compiler.graph import FLOATS, Tensor
from pumice.compiler.numerics import Mode
from pumice.compiler.tasks.gains import Gains
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import float_table, worst_miss
from pumice.host.types import Precision

_WIDEST_ROPE = 1024
_NARROWEST_DOMAIN = 2.0**-7  # the largest fp16 multiplier spreads it over 16 of a table's segments
_FEWEST_INPUTS = 256  # fp16 values in a domain, if fp32 is to be rounded to them
_WORST_MISS = 2.0**-8  # of a table, as a share of its function's value
_LARGEST_REST = 16  # half the gap between the largest fp16 values
_SMALL_BOUND = 4  # up to it, rounding x to fp16 costs exp about as much as its tables do


def domain(node: Tensor) -> tuple[int, ...]:
    """The shape whose leading axes are a node's rows."""
    return (node.inputs["x"] if node.op == "row_max" else node).shape or (1,)


def can_chain(product: Tensor) -> bool:
    """Whether a matmul has one B, and operands that need no rotation."""
    quantizes = product.attributes["encodings"][1].mode is Mode.QUANTIZE
    return product.inputs["b"].ndim == 2 and not quantizes


def reads_from_chain(node: Tensor, name: str, is_fresh_product: bool) -> bool:
    """Whether an operand of the node may be a value of its own chain.

    A table or a maximum can hide an overflow before it, so what these read has just passed the
    CPU's checks, or is a product of such.
    """
    x = node.inputs[name]
    if node.op in ("add", "mul", "scale"):
        return x.size == node.size and x.shape[-1:] == node.shape[-1:]
    if name not in ("x", "a"):
        return False
    if x.dtype in FLOATS and node.op in ("exp", "lut"):
        return is_fresh_product
    checked = ("rsqrt", "row_max", "softmax", "rms_norm", "l2_norm")
    return not (x.dtype in FLOATS and node.op in checked)


def _precision(x: Tensor) -> Precision:
    if x.dtype in FLOATS:
        return FP16
    return Precision.INT8 if x.dtype == Precision.INT4.dtype else Precision.of(x.dtype)


class Expansion:
    """`inside` has the operands that are in the chain. `is_last`: only the CPU wants the result."""

    def __init__(self, forms: Forms, node: Tensor, inside: dict[str, Value], is_last: bool) -> None:
        self.forms = forms
        self.node = node
        self.inside = inside
        self.is_last = is_last

    def value(self) -> Value:
        op = "_table" if "table" in self.node.attributes else f"_{self.node.op}"
        method: Callable[[], Value] = getattr(self, op)
        return method()

    def _operand(self, name: str = "x", limits: Bounds | None = None) -> Value:
        if name in self.inside:
            return self.inside[name]
        x = self.node.inputs[name]
        shape = x.shape if self.node.op == "matmul" else domain(self.node)
        source = sources.matrix(x, shape, limits)
        return Input(precision=_precision(x), width=shape[-1], source=source)

    def _vector(self, name: str) -> Source | None:
        """An operand from outside that is the same for every row."""
        x, shape = self.node.inputs[name], domain(self.node)
        repeats = x.size < self.node.size or x.ndim < self.node.ndim or name == "b"
        whole = x.shape == self.node.shape and self.node.op != "scale"
        if name in self.inside or whole or not repeats or math.prod(x.shape[:-1]) > 1:
            return None
        return sources.matrix(x, shape[-1:], Bounds() if self.node.op == "add" else None)

    def _matmul(self) -> Value:
        b = self.node.inputs["b"]
        weights: Any = b.attributes["weight"] if b.op == "weight" else sources.matrix(b, b.shape)
        product = self.forms.product(self._operand("a"), weights, b.shape[1])
        return self.forms.narrow(product) if self.node.attributes["on_chip"] else product

    def _astype(self) -> Value:
        x = self.inside["x"]
        # Slices of K keep fp32 until the CPU has summed them, and so do the cores' shares.
        in_parts = isinstance(x, Product) and (x.is_sliced or follows_product(x.x))
        return x if in_parts or self.node.dtype != np.float16 else self.forms.narrow(x)

    def _add(self) -> Value:
        forms, node = self.forms, self.node
        for name, other in ("ab", "ba"):
            x, bias = self.inside.get(name), self._vector(other)
            if x and bias and x.precision is Precision.INT32:
                return forms.add_bias(x, bias)
            product = forms.foldable(x) if x else None
            if product and bias and not product.bias and forms.target.allows("fused.bias"):
                return forms.add_bias(product, bias)
        if node.dtype == np.int32:
            raise Refusal("the NPU adds to int32 only as the bias of a matmul")
        # A small addend may vanish in fp16, as it would in the sum.
        a, b = (
            self._operand(n, Bounds() if x.size < node.size else None)
            for n, x in node.inputs.items()
        )
        return forms.combine(Operation.ADD, a, b, node.attributes.get("gains", Gains()))

    def _mul(self) -> Value:
        forms, gains = self.forms, self.node.attributes.get("gains", Gains())
        if self.node.dtype == np.int32:
            raise Refusal("the NPU doesn't multiply int32: requantize first")
        a, b = self._operand("a"), self._operand("b")
        for x, vector in ((a, self._vector("b")), (b, self._vector("a"))):
            if vector and forms.has_scale(x) and not forms.foldable(x):
                return forms.scale(x, vector, gains.out)
        return forms.combine(Operation.MUL, a, b, gains)

    _scale = _mul

    def _requantize(self) -> Value:
        settings, out = self.node.attributes, Precision.of(self.node.dtype)
        return self.forms.requantize(self._operand(), settings["gain"], out, settings["zero_point"])

    def _table(self) -> Value:
        return self.forms.look_up(self._operand(), self.node.attributes["table"])

    def _silu(self) -> Value:
        x = self._operand()
        # Making the product twice, for the gate and for x, spares the result one rounding.
        repeats = self.is_last and isinstance(x, Product) and isinstance(x.x, Input)
        return composites.gated(self.forms, x if repeats else self.forms.keep(x), self.node.op)

    _gelu = _silu

    def _exp(self) -> Value:
        forms, tensor = self.forms, self.node.inputs["x"]
        bound = float(np.clip(self.node.attributes["bound"], -2 * FP16_MAX, 2 * FP16_MAX))
        if tensor.dtype != np.float32 or abs(bound) <= _SMALL_BOUND:
            return composites.exp(forms, self._operand(), bound)
        # The bound comes off before x is rounded, so that x keeps its digits near the bound.
        x, *rest = [self.inside["x"]] if self.inside else self._fp16_parts()
        shift = float(np.float16(np.clip(bound, -FP16_MAX, FP16_MAX)))
        for addend in (forms.constant(-shift, forms.narrow(x)), *rest):
            x = forms.combine(Operation.ADD, x, addend)
        return composites.exp(forms, x, bound - shift)

    def _fp16_parts(self) -> list[Value]:
        """A float32 x as fp16, and what that leaves."""
        x, width = self.node.inputs["x"], domain(self.node)[-1]
        return [
            Input(precision=FP16, width=width, source=sources.fp16_part(x, part), largest=largest)
            for part, largest in enumerate((FP16_MAX, _LARGEST_REST))
        ]

    def _rsqrt(self) -> Value:
        x = self._operand(limits=Bounds(low=FP16_NORMAL))
        return composites.inverse_root(self.forms, x, 0.99 * FP16_NORMAL, FP16_MAX)

    def _lut(self) -> Value:
        low, high = self.node.attributes["domain"]
        if max(-low, high) > FP16_MAX:
            raise Refusal("its domain is beyond fp16's range")
        if high - low < _NARROWEST_DOMAIN:
            raise Refusal(f"its domain is narrower than {_NARROWEST_DOMAIN:.2g}, so scale x first")
        curve = self.node.attributes["curve"]
        table = float_table(curve, low, high)
        where, miss = worst_miss(table, curve, low, high)
        if miss > _WORST_MISS:
            raise Refusal(f"one table can't follow its curve near {where:g}, so narrow its domain")
        result = self.forms.look_up(self._operand(limits=Bounds()), table)
        in_product = any(isinstance(v, Product) and v.table for v in walk([result]))
        rounds = self.node.dtype == np.float32 and not in_product
        spacing = 2.0 ** (math.frexp(max(-low, high))[1] - np.finfo(np.float16).nmant - 1)
        if rounds and high - low < _FEWEST_INPUTS * spacing:
            raise Refusal(f"x would be rounded to steps of {spacing:g}, too coarse for its domain")
        return result

    def _row_max(self) -> Value:
        x = self._operand()
        if x.precision not in (FP16, Precision.INT8):
            raise Refusal(f"no task can compare {x.precision.dtype} values within an atom")
        return columns(composites.row_max(self.forms, x), 0, 1)

    def _softmax(self) -> Value:
        x, width = self.node.inputs["x"], self.node.shape[-1]
        if width > composites.WIDEST_SOFTMAX:
            raise Refusal(
                f"its tables lose too much on rows wider than {composites.WIDEST_SOFTMAX}"
            )
        if x.dtype != np.float32:
            return composites.softmax(self.forms, self._operand(limits=Bounds()))
        return composites.softmax(self.forms, *self._fp16_parts())

    def _rms_norm(self) -> Value:
        node, width = self.node, self.node.shape[-1]
        if width > composites.WIDEST_NORM:
            raise Refusal(f"its rows are wider than {composites.WIDEST_NORM}")
        weight, eps = node.inputs.get("weight"), node.attributes["eps"]
        rows = sources.prescaled(
            node.inputs["x"], math.sqrt(eps if weight is None else eps * width)
        )
        largest = 2.0**composites.NORM_EXPONENT
        padded = Input(precision=FP16, width=width + 1, source=rows, largest=largest)
        spread = None if weight is None else sources.matrix(weight, (BLOCK, width))
        return composites.norm(self.forms, padded, spread)

    _l2_norm = _rms_norm

    def _rope(self) -> Value:
        (_, heads, head_dim), inputs = self.node.shape, self.node.inputs
        if head_dim > _WIDEST_ROPE:
            raise Refusal(f"its heads are wider than {_WIDEST_ROPE}")
        half = inputs["cos"].shape[1]
        width = head_dim + 6 * half
        source = sources.rope_factors(inputs["cos"], inputs["sin"], heads, width)
        factors = Input(precision=FP16, width=width, source=source)
        return composites.rope(self.forms, self._operand(), factors, half)
