"""Operators that make constants, or that rearrange a tensor's elements by its shape alone."""

import itertools
import math
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.onnx.elements import element_type
from pumice.onnx.fold import check_size, constant, integers, known, number
from pumice.onnx.operators.arithmetic import like
from pumice.onnx.operators.table import Setting, operator
from pumice.opset import checks
from pumice.opset.logic import where
from pumice.opset.moves import concat, take
from pumice.opset.views import broadcast


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[(slice(None),) * checks.axis("a slice", axis, x) + (part,)]


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """As `numpy.moveaxis`."""
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(checks.axis("a transpose", source, x)))
    return transpose(x, perm=axes)


@operator("Constant")
def literal(
    *,
    value: Tensor | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return constant(value_floats if value_float is None else value_float, np.float32)
    return constant(value_ints if value_int is None else value_int, np.int64)


@operator("ConstantOfShape")
def filled(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    element = constant(0, np.float32) if value is None else value.reshape(())
    return broadcast(element, tuple(integers(shape)))


@operator("Range")
def counted(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = map(number, (start, limit, delta))
    check_size(count := max(0, math.ceil((end - first) / step)), 8)
    return like(start, first + np.arange(count) * step)


@operator("EyeLike")
def identity_matrix(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return constant(np.eye(rows, columns, k), element_type(dtype) if dtype else x.dtype)


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout")
def dropout(x: Tensor, ratio: Any = None, training: Any = False, *, seed: int = 0) -> list[Tensor]:
    if training is not None and number(training):
        raise ModelError("pumice runs no dropout in training mode")
    return [x, broadcast(constant(True), x.shape)]


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return constant(x.size, np.int64)


@operator("Reshape")
def reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(integers(shape))])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    chosen = None if axes is None else tuple(integers(axes))
    return x.reshape(np.broadcast_to(0, x.shape).squeeze(chosen).shape)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), integers(axes)).shape)


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x if perm == list(range(x.ndim)) else x.transpose(perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return broadcast(x, np.broadcast_shapes(x.shape, tuple(integers(shape))))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(integers(repeats), x.shape, strict=True))
    spread = broadcast(x.reshape([n for size in x.shape for n in (1, size)]), sum(pairs, ()))
    return spread.reshape([times * size for times, size in pairs])


@operator("Concat")
def join(*parts: Tensor, axis: int) -> Any:
    return concat(parts, axis) if len(parts) > 1 else parts[0]


@operator("Split")
def cut(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, node: Setting
) -> list[Tensor]:
    length, count = x.shape[axis], num_outputs or node.outputs
    sizes = [-(-length // count)] * count if split is None else integers(split)
    if split is not None and sum(sizes) != length:
        raise ValueError(f"parts of {sizes} don't add up to the length {length}")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, axis, slice(*pair)) for pair in ends]


@operator("Slice")
def part(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, key = integers(starts), [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else integers(axes)
    steps = [1] * len(starts) if steps is None else integers(steps)
    for axis, start, end, step in zip(axes, starts, integers(ends), steps, strict=True):
        # Going backwards from before the first element, Python gives nothing, but ONNX gives it.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@operator("Pad")
def pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    value = value.reshape(()) if isinstance(value, Tensor) else like(x, value or 0)
    axes, pads = range(x.ndim) if axes is None else integers(axes), integers(pads)
    for axis, *ends in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if min(ends) < -x.shape[axis]:
            raise ModelError(f"pumice can't cut {-min(ends)} elements off {x.shape[axis]}")
        if min(ends) < 0:
            x = along(x, axis, slice(-min(ends[0], 0), min(ends[1], 0) or None))
        before, after = max(ends[0], 0), max(ends[1], 0)
        check_size(before + after, 8)
        if mode != "constant" and before + after:
            x = take(x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)  # type: ignore[call-overload]
        elif before + after:
            head, tail = x.shape[: axis % x.ndim], x.shape[axis % x.ndim + 1 :]
            sides = [broadcast(value, (*head, count, *tail)) for count in (before, after)]
            x = concat([sides[0], x, sides[1]], axis % x.ndim)
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(batch, n, n, channels // n**2, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels // n**2, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels // n**2, height * n, width * n)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, channels * n**2, height // n, width // n)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Any:
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    first = 0 if k is None else known(k)
    return where(constant(diagonals >= first if upper else diagonals <= first), x, like(x, 0))
