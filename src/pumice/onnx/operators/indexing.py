"""Operators that read or write elements by index. All of them come down to `take`."""

import math
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.host.types import Array
from pumice.onnx.fold import check_size, constant, is_known, known, number
from pumice.onnx.operators.arithmetic import add, cast, like, multiply, total
from pumice.onnx.operators.shapes import moved
from pumice.onnx.operators.table import operator
from pumice.opset import checks, logic
from pumice.opset.curves import clip
from pumice.opset.moves import concat, take
from pumice.opset.scalars import apply


def _numbered(shape: tuple[int, ...]) -> Array:
    check_size(math.prod(shape), 8)
    return np.arange(math.prod(shape)).reshape(shape)


def _offsets(indices: Tensor, x: Tensor, axis: int) -> Any:
    """How far along the flattened x indices into an axis lie. `take` checks their range."""
    return take(constant(np.arange(x.shape[axis]) * math.prod(x.shape[axis + 1 :])), indices)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    if is_known(indices) and not indices.ndim:
        return x[(slice(None),) * checks.axis("Gather", axis, x) + (number(indices),)]
    return take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    axis = checks.axis("GatherElements", axis, x)
    key = tuple(slice(1 if i == axis else n) for i, n in enumerate(indices.shape))
    return take(x.reshape(-1), add(_offsets(indices, x, axis), constant(_numbered(x.shape)[key])))


@operator("GatherND")
def gather_parts(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Any:
    depth = batch_dims + indices.shape[-1]
    rows = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    grid = constant(_numbered(x.shape[:depth]))
    batches = _numbered(x.shape[:batch_dims]) * math.prod(x.shape[batch_dims:depth])
    starts = constant(batches.reshape(batches.shape + (1,) * (indices.ndim - 1 - batch_dims)))
    steps = [_offsets(indices[..., i - batch_dims], grid, i) for i in range(batch_dims, depth)]
    return take(rows, total(starts, *steps))


def _scattered(x: Tensor, key: tuple[Array, ...], updates: Tensor, reduction: str) -> Any:
    if reduction != "none":
        raise ModelError(f'pumice scatters without a reduction, not with "{reduction}"')
    sources = _numbered(x.shape)
    sources[key] = x.size + _numbered(updates.shape)
    return take(concat([x.reshape(-1), updates.reshape(-1)]), constant(sources))


@operator("ScatterND")
def scatter_parts(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Any:
    return _scattered(x, tuple(np.moveaxis(known(indices), -1, 0)), updates, reduction)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Any:
    key = list(np.indices(indices.shape, sparse=True))
    key[axis] = known(indices)
    return _scattered(x, tuple(key), updates, reduction)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    places = _numbered((count := int(number(depth)),))
    given = cast(indices, np.int64)[..., None]
    hot = logic.equal(given, constant(places)) | logic.equal(given, constant(places - count))
    return moved(logic.where(hot, values[1], values[0]), -1, axis)


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if x.ndim != 4 or mode not in ("linear", "bilinear") or padding_mode == "reflection":
        raise ModelError("pumice samples images bilinearly, with zeros or the border around them")
    batch, channels, height, width = x.shape
    taps = []
    for axis, size in ((1, height), (0, width)):
        unit = cast(grid[..., axis], np.float32) + 1
        place = unit * ((size - 1) / 2) if align_corners else unit * (size / 2) - 0.5
        place = clip(place, 0, size - 1) if padding_mode == "border" else place
        near = apply("floor", place)
        pairs = [(near, 1 - (place - near)), (near + 1, place - near)]
        inside = [(clip(at, 0, size - 1), at, weight) for at, weight in pairs]
        taps.append([(cast(a, np.int64), w * logic.equal(a, b)) for a, b, w in inside])
    pixels = x.transpose(0, 2, 3, 1).reshape(-1, channels)
    starts = constant(np.arange(batch).reshape(-1, 1, 1) * height * width)
    terms = [
        take(pixels, total(starts, multiply(row, like(row, width)), column))
        * cast(down * across, x.dtype)[..., None]
        for row, down in taps[0]
        for column, across in taps[1]
    ]
    return total(*terms).transpose(0, 3, 1, 2)
