"""Activations of floats that are made of straight lines."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.conv.layers import Curve
from pumice.compiler.lower.host import Cpu
from pumice.graph.node import Tensor, make_node
from pumice.graph.op import Access, Op, Type
from pumice.host.types import Array
from pumice.opset import checks


class Ramped(Op):
    access = Access.ELEMENTS
    keeps_float64 = True

    @property
    def ramp(self) -> Curve:
        """A curve that is not `logistic`."""
        raise NotImplementedError

    def curve(self, x: Array) -> Any:
        slope, negative_slope, offset, low, high, gates, _ = self.ramp
        line = np.clip(np.where(x < 0, x * negative_slope, x * slope) + offset, low, high)
        return line * x if gates else line

    reference = curve

    def infer(self, x: Tensor) -> Type:
        for name, value in self.settings.items():
            if value is not None or name not in ("low", "high"):
                checks.finite(self.name, name, value)
        return Type(x.shape, checks.floats(self.name, x).dtype)

    def cpu(self, cpu: Cpu) -> None:
        out, fields = cpu.out(), self.ramp._asdict()
        del fields["logistic"]
        cpu.call("ramp", x=cpu.dense(), **fields, out=out.address, count=out.size)


@dataclass(frozen=True, eq=False)
class Clip(Ramped):
    """A limit of None is no limit."""

    low: float | None
    high: float | None
    name = "clip"
    examples = ((lambda x: (clip(x, 0, 0.6), clip(x, high=-0.1)), "float16[5, 37]"),)

    def infer(self, x: Tensor) -> Type:
        result = super().infer(x)
        if self.ramp.low > self.ramp.high:
            raise ValueError(f"clip: low is {self.low}, which is above high, {self.high}")
        return result

    @property
    def ramp(self) -> Curve:
        return Curve(**{name: end for name, end in self.settings.items() if end is not None})


def clip(x: Any, low: float | None = None, high: float | None = None) -> Any:
    """As `numpy.clip`, of floats, between Python numbers."""
    return make_node(Clip(None if low == -math.inf else low, None if high == math.inf else high), x)


@dataclass(frozen=True, eq=False)
class LeakyRelu(Ramped):
    slope: float
    name = "leaky_relu"
    examples = ((lambda x: make_node(LeakyRelu(0.1), x), "float32[5, 37]"),)

    @property
    def ramp(self) -> Curve:
        return Curve(negative_slope=self.slope)


@dataclass(frozen=True, eq=False)
class HardSigmoid(Ramped):
    slope: float
    offset: float
    name = "hard_sigmoid"
    examples = ((lambda x: make_node(HardSigmoid(0.7, 0.5), x), "float32[5, 37]"),)

    @property
    def ramp(self) -> Curve:
        return Curve(self.slope, self.slope, self.offset, 0, 1)


class HardSwish(Ramped):
    name = "hard_swish"
    examples = ((lambda x: make_node(HardSwish(), x * 4), "float16[5, 37]"),)

    @property
    def ramp(self) -> Curve:
        return Curve(1 / 6, 1 / 6, 0.5, 0, 1, gates=True)
