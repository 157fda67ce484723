"""Resizing. Repeating each pixel is an op of its own, and the rest is made of other ops."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.lower import windows
from pumice.compiler.view import View
from pumice.graph.node import Tensor, lift, make_node
from pumice.graph.op import Op, Type
from pumice.graph.window import CHANNELS_LAST, Pair
from pumice.host.types import Array, element_code
from pumice.opset import checks
from pumice.opset.moves import take
from pumice.opset.operands import pair


@dataclass(frozen=True, eq=False)
class Upsample(Op):
    """Repeats each pixel of an image, so many times down and across."""

    factors: Pair
    name = "upsample"
    examples = (
        (lambda x: resize(x, (8, 15)), "float16[2, 37, 4, 5]"),
        (lambda x: resize(x, (6, 6)), "int8[1, 32, 3, 3]"),
        (lambda x: resize(x, (7, 3), "bilinear"), "float32[1, 3, 4, 5]"),
    )

    def infer(self, x: Tensor) -> Type:
        checks.image(self.name, x)
        element_code(x.dtype)
        down, across = checks.integers(self.name, "factors", self.factors, 2, 1)
        return Type((*x.shape[:2], x.shape[2] * down, x.shape[3] * across), x.dtype)

    def reference(self, x: Array) -> Array:
        return x.repeat(self.factors[0], 2).repeat(self.factors[1], 3)

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        x = builder.dense(builder.views[node.inputs["x"]].transpose(CHANNELS_LAST))
        for axis in (2, 1):  # pixels along each row, and then whole rows
            shape = list(x.shape)
            shape[axis] *= self.factors[axis - 1]
            out = builder.temporary(tuple(shape), x.dtype)
            indices = np.arange(shape[axis]) // self.factors[axis - 1]
            builder.call(
                "take",
                x=x.address,
                outer=math.prod(shape[:axis]),
                length=x.shape[axis],
                size=out.strides[axis],
                indices=indices,
                index_type=element_code(indices.dtype),
                count=len(indices),
                out=out.address,
            )
            x = out
        return windows.as_result(builder, node, x)


def resampled(x: Tensor, taps: dict[int, tuple[Array, Array]]) -> Tensor:
    """Along each axis that `taps` has, a result's element is a weighted sum of some of x's.

    For an axis, the indices and the weights are both [the result's length, terms of each sum].
    """
    factors = [1] * x.ndim
    for axis, (indices, weights) in taps.items():
        used = weights.any(0)
        indices, weights = indices[:, used], weights[:, used]
        only_picks = weights.shape[1] == 1 and (weights == 1).all()
        factor = len(indices) // x.shape[axis]
        repeats = only_picks and np.array_equal(
            indices[:, 0], np.arange(x.shape[axis]).repeat(factor)
        )
        if repeats and (factor == 1 or (x.ndim == 4 and axis >= 2)):
            factors[axis] = factor
        elif only_picks:
            x = take(x, indices[:, 0], axis)
        else:
            wide = checks.floats("resize", x).astype(np.float32)
            shape = (-1, *[1] * (x.ndim - axis - 1))
            first, *others = (
                take(wide, index, axis) * weight.astype(np.float32).reshape(shape)
                for index, weight in zip(indices.T, weights.T, strict=True)
            )
            x = sum(others, first).astype(x.dtype)
    return make_node(Upsample(pair(factors[2:])), x) if max(factors, default=1) > 1 else x


def resize(x: Any, size: int | Pair, mode: str = "nearest", align_corners: bool = False) -> Any:
    """As `torch.nn.functional.interpolate`, to a height and width. `mode` may be "bilinear"."""
    checks.image("resize", x := lift(x))
    if mode not in ("nearest", "bilinear") or (align_corners and mode == "nearest"):
        raise ValueError('resize: mode is "nearest" or "bilinear", and only that aligns corners')
    taps = {}
    for axis, new in enumerate(checks.integers("resize", "size", pair(size), 2, 1), 2):
        old, at = x.shape[axis], np.arange(new)[:, None]
        if mode == "nearest":
            taps[axis] = at * old // new, np.ones((new, 1))
            continue
        place = at * (old - 1) / max(new - 1, 1) if align_corners else (at + 0.5) * old / new - 0.5
        around = np.floor(place).astype(np.int64) + np.arange(2)
        taps[axis] = around.clip(0, old - 1), 1 - np.abs(place - around)
    return resampled(x, taps)[...]
