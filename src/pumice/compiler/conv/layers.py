"""What the planner is given: a network's nodes, gathered into stages that each make one image.

`opset/stages.py` finds the stages in a graph.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pumice.graph.node import Tensor
from pumice.graph.window import Window
from pumice.host.types import Array, Precision

POINT = Window((1, 1))


class Codes(NamedTuple):
    """An int8 code stands for (code - zero_point) * scale."""

    scale: float = 1
    zero_point: int = 0


class Image(NamedTuple):
    """A tensor of floats, or of int8 with the `codes` that say what it stands for."""

    tensor: Tensor
    codes: Codes | None = None

    @property
    def precision(self) -> Precision:
        """Of its cube."""
        return Precision.INT8 if self.tensor.dtype == np.int8 else Precision.FLOAT16


class Curve(NamedTuple):
    """A line, or with `logistic` its sigmoid, kept within limits, and with `gates` times x."""

    slope: float = 1
    negative_slope: float = 1
    """Takes the place of `slope` where x is negative."""
    offset: float = 0
    low: float = -math.inf
    high: float = math.inf
    gates: bool = False
    logistic: bool = False

    @property
    def only_clamps(self) -> bool:
        return self == Curve(low=self.low, high=self.high)


LINE = Curve()


class Kernels(NamedTuple):
    """A convolution's weights, [outputs, inputs of a group, rows, columns], and how they move.

    A `Tensor` is known only when the program runs. int8 has a scale, or one for each output.
    """

    values: Array | Tensor
    window: Window
    groups: int = 1
    scales: tuple[float, ...] = (1,)
    zero_point: int = 0
    bias: Array | Tensor | None = None
    macs: int = 0  # for each value of the result, where they count as the network's own


@dataclass(frozen=True, eq=False)
class Stage:
    """`members` are the nodes that it computes. Only the last, its result, has other readers."""

    members: tuple[Tensor, ...]

    @property
    def result(self) -> Tensor:
        return self.members[-1]

    @property
    def reads(self) -> list[Tensor]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Layer(Stage):
    """In order: the kernels, the curve, rounding to `middle`, the residual, the limits, `codes`.

    A `table` then gives a new code for each code, from the lowest up. In place of kernels, floats
    may have `affine`: a gain and a bias for each channel. In place of the curve, a layer may have
    `slopes`, each of which multiplies a channel's negative values.
    """

    x: Image
    kernels: Kernels | None = None
    curve: Curve = LINE
    middle: Codes | None = None
    residual: Image | None = None
    multiplies: bool = False  # by the residual, rather than adding it
    limits: Curve = LINE
    codes: Codes | None = None
    table: Array | None = None
    affine: tuple[Array, Array] | None = None
    slopes: Array | None = None

    @property
    def reads(self) -> list[Tensor]:
        images = [image.tensor for image in (self.x, self.residual) if image]
        given = (self.kernels.values, self.kernels.bias) if self.kernels else ()
        return images + [each for each in given if isinstance(each, Tensor)]


@dataclass(frozen=True, eq=False)
class _Picking(Stage):
    """Each value of its result is one of x's, so it needs no scales."""

    x: Image

    @property
    def reads(self) -> list[Tensor]:
        return [self.x.tensor]


@dataclass(frozen=True, eq=False)
class MaxPool(_Picking):
    window: Window


class Repeat(_Picking):
    """Repeats each pixel, down and across, to fill the result."""


@dataclass(frozen=True, eq=False)
class Part(_Picking):
    """The channels of x from `first` on."""

    first: int


@dataclass(frozen=True, eq=False)
class Join(Stage):
    """The channels of several images, one after another."""

    parts: tuple[Image, ...]
    codes: Codes | None

    @property
    def reads(self) -> list[Tensor]:
        return [part.tensor for part in self.parts]
