"""Between floats and the int8 codes that stand for them: a value is (code - zero_point) * scale.

A quantised network is a float network with `Quantize` and `Dequantize` around each layer. The
compiler may run such a layer in int8. Otherwise it runs on the floats that its codes stand for.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.lower.host import Cpu
from pumice.graph.node import Tensor, make_node
from pumice.graph.op import Access, Op, Type
from pumice.host.types import Array
from pumice.opset import checks
from pumice.opset.operands import saturated


def _check(op: str, scales: Any, zero_point: Any) -> None:
    for scale in scales:
        checks.positive(op, "a scale", scale)
    if not -128 <= checks.integer(op, "zero_point", zero_point) <= 127:
        raise ValueError(f"{op}: zero_point {zero_point} doesn't fit int8")


@dataclass(frozen=True, eq=False)
class Quantize(Op):
    """NaN gives the lowest code."""

    scale: float
    zero_point: int
    name = "quantize"
    access = Access.ELEMENTS
    examples = ((lambda x: make_node(Quantize(0.013, -7), x), "float32[5, 37]"),)

    def infer(self, x: Tensor) -> Type:
        _check(self.name, [self.scale], self.zero_point)
        return Type(checks.floats(self.name, x).shape, np.int8)

    def reference(self, x: Array) -> Array:
        steps = np.rint(x / np.float32(self.scale)) + self.zero_point
        return saturated(np.fmax(steps, -128), np.dtype(np.int8))

    def cpu(self, cpu: Cpu) -> None:
        out = cpu.out()
        cpu.call("quantize_affine", x=cpu.dense(), **self.settings, out=out.address, count=out.size)


@dataclass(frozen=True, eq=False)
class Dequantize(Op):
    """It has one scale, or one for each index of the first axis, as a weight may."""

    scales: tuple[float, ...]
    zero_point: int
    name = "dequantize"
    access = Access.ELEMENTS
    examples = (
        (lambda x: make_node(Dequantize((0.013,), -7), x), "int8[5, 37]"),
        (lambda x: make_node(Dequantize((0.1, 2, 3), 0), x), "int8[3, 5, 2, 2]"),
    )

    def infer(self, x: Tensor) -> Type:
        if x.dtype != np.int8:
            raise TypeError(f"dequantize takes int8, not {x.dtype}")
        if not isinstance(self.scales, tuple) or len(self.scales) not in (1, *x.shape[:1]):
            raise ValueError(f"dequantize: the scales don't fit the shape {x.shape}")
        _check(self.name, self.scales, self.zero_point)
        return Type(x.shape, np.float32)

    def reference(self, x: Array) -> Any:
        scales = np.array(self.scales, np.float32).reshape([-1, *[1] * x.ndim][: x.ndim])
        return (x.astype(np.float32) - np.float32(self.zero_point)) * scales

    def cpu(self, cpu: Cpu) -> None:
        out, scales = cpu.out(), np.array(self.scales, np.float32)
        fields = {"scales": scales, "width": out.size // len(scales), "zero_point": self.zero_point}
        cpu.call("dequantize_affine", x=cpu.dense(), **fields, out=out.address, count=out.size)


@dataclass(frozen=True, eq=False)
class Recode(Op):
    """Any function from int8 codes to int8 codes. `table` has its results, from -128 up."""

    table: tuple[int, ...]
    name = "recode"
    access = Access.ELEMENTS
    examples = (
        (
            lambda x: make_node(Recode(tuple(n * n % 256 - 128 for n in range(256))), x),
            "int8[5, 37]",
        ),
    )

    @property
    def codes(self) -> Array:
        return np.array(self.table, np.int8)

    def infer(self, x: Tensor) -> Type:
        if x.dtype != np.int8:
            raise TypeError(f"recode takes int8, not {x.dtype}")
        if max(checks.integers(self.name, "table", self.table, 256, -128)) > 127:
            raise ValueError("recode: its table doesn't fit int8")
        return Type(x.shape, np.int8)

    def reference(self, x: Array) -> Any:
        return self.codes[x.astype(np.intp) + 128]

    def cpu(self, cpu: Cpu) -> None:
        out = cpu.out()
        fields = {"type": out.precision, "results": self.codes, "count": out.size}
        cpu.call("translate", x=cpu.dense(), out=out.address, **fields)
