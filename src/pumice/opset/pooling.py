"""The largest or the mean of each window of an image, with shapes as in PyTorch."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.lower import windows
from pumice.compiler.view import View
from pumice.graph.node import Tensor, lift, make_node
from pumice.graph.op import Op, Type
from pumice.graph.window import Pads, Pair, Window
from pumice.host.types import FLOATS, Array
from pumice.opset import checks
from pumice.opset.operands import pair, sides


@dataclass(frozen=True, eq=False)
class _Pool(Op):
    kernel: Pair
    stride: Pair
    pads: Pads
    dilation: Pair

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, self.pads, self.dilation)

    def infer(self, x: Tensor) -> Type:
        if x.dtype not in (*FLOATS, np.int8):
            raise TypeError(f"{self.name} takes floats or int8, not {x.dtype}: cast with .astype()")
        return Type((*x.shape[:2], *checks.slid(self.name, self.window, x)), x.dtype)

    def counts(self, node: Tensor) -> dict[str, int]:
        return {"taps": node.size * math.prod(self.kernel)}


class MaxPool2d(_Pool):
    """Padding takes no part."""

    name = "max_pool2d"
    examples = (
        (lambda x: max_pool2d(x, 3, 2, 1), "float16[2, 37, 9, 8]"),
        (lambda x: max_pool2d(x, (2, 3), 2, dilation=(2, 1), ceil_mode=True), "int8[1, 5, 8, 8]"),
    )

    def reference(self, x: Array) -> Any:
        lowest = -np.inf if x.dtype.kind == "f" else -128
        return functools.reduce(np.maximum, (read for _, read in self.window.taps(x, lowest)))

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        return windows.pool(builder, node, self.window)


@dataclass(frozen=True, eq=False)
class AvgPool2d(_Pool):
    """`counted` is the part of the padding whose zeros count in a mean. int8 ties go to even."""

    counted: Pads
    name = "avg_pool2d"
    examples = (
        (lambda x: avg_pool2d(x, 3, 2, 1, ceil_mode=True), "float16[2, 37, 9, 8]"),
        (lambda x: avg_pool2d(x, 3, 1, 1, count_include_pad=False), "float32[1, 5, 4, 6]"),
        (lambda x: avg_pool2d(x, 7), "int8[1, 40, 7, 7]"),
    )

    def infer(self, x: Tensor) -> Type:
        checks.integers(self.name, "counted", self.counted, 4, 0)
        return super().infer(x)

    def divisors(self, size: tuple[int, ...]) -> Any:
        """For each pixel of the result, given the image's height and width."""
        counts = []
        for axis, length in enumerate(self.window.output(size)):
            starts = np.arange(length) * self.stride[axis] - self.pads[axis]
            ends = np.array([[-self.counted[axis]], [size[axis] + self.counted[axis + 2]]])
            first, last = (-((starts - ends) // self.dilation[axis])).clip(0, self.kernel[axis])
            counts.append(last - first)
        return np.outer(*counts).astype(np.float32)

    def reference(self, x: Array) -> Any:
        sums = sum(read for _, read in self.window.taps(x.astype(np.float64), 0))
        means = sums / self.divisors(x.shape[2:])
        return means if x.dtype.kind == "f" else np.rint(means)

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        return windows.pool(builder, node, self.window, self.divisors(node.inputs["x"].shape[2:]))


def ceiled(name: str, window: Window, x: Tensor) -> Window:
    """Pads the far sides for one more window, if that covers pixels which the others leave."""
    checks.image(name, x)
    pads = list(checks.window(name, window).pads)
    for axis, size in enumerate(x.shape[2:]):
        span = size + sum(pads[axis::2]) - window.extent(axis)
        more = -span % window.stride[axis]
        if span + more < size + pads[axis]:  # or else it would start in the padding
            pads[axis + 2] += more
    return window._replace(pads=sides(pads))


def _window(kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    stride = kernel if stride is None else stride
    return Window(pair(kernel), pair(stride), sides(padding), pair(dilation))


def max_pool2d(
    x: Any,
    kernel_size: int | Pair,
    stride: int | Pair | None = None,
    padding: int | Pair | Pads = 0,
    dilation: int | Pair = 1,
    ceil_mode: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`. `padding` may also be (top, left, bottom, right)."""
    x, window = lift(x), _window(kernel_size, stride, padding, dilation)
    return make_node(MaxPool2d(*ceiled(MaxPool2d.name, window, x) if ceil_mode else window), x)


def avg_pool2d(
    x: Any,
    kernel_size: int | Pair,
    stride: int | Pair | None = None,
    padding: int | Pair | Pads = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """As `torch.nn.functional.avg_pool2d`. `padding` may also be (top, left, bottom, right)."""
    x, window = lift(x), _window(kernel_size, stride, padding)
    counted = window.pads if count_include_pad else (0, 0, 0, 0)
    window = ceiled(AvgPool2d.name, window, x) if ceil_mode else window
    return make_node(AvgPool2d(*window, counted), x)
