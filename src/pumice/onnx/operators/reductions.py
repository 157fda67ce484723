"""Operators that reduce or rank the values along some axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.graph.node import Tensor, make_node
from pumice.host.types import FLOATS
from pumice.onnx.fold import constant, integers, number
from pumice.onnx.operators import arithmetic
from pumice.onnx.operators.arithmetic import cast, like, multiply
from pumice.onnx.operators.shapes import moved, transpose
from pumice.onnx.operators.table import OPERATORS, operator
from pumice.opset import checks, logic, reductions
from pumice.opset.activations import exp
from pumice.opset.moves import concat
from pumice.opset.pooling import avg_pool2d
from pumice.opset.scalars import RunningSum, apply
from pumice.opset.views import broadcast


def _in_pairs(combine: Callable[..., Tensor], rows: Tensor, nothing: Any) -> Tensor:
    """Reduces rows by combining their halves. `nothing` is the result for an empty row."""
    if not rows.shape[-1]:
        return broadcast(like(rows, nothing), rows.shape[:-1])
    while (half := rows.shape[-1] // 2) > 0:
        combined = combine(rows[..., :half], rows[..., half : 2 * half])
        rows = concat([combined, rows[..., -1:]], -1) if rows.shape[-1] % 2 else combined
    return rows[..., 0]


def _ends(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    return (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _sum(rows: Tensor) -> Tensor:
    return cast(rows.sum(-1), rows.dtype)


def _mean(rows: Tensor) -> Tensor:
    if rows.dtype in FLOATS:
        return rows.mean(-1)
    return cast(
        arithmetic.divide(cast(rows, np.int64).sum(-1), constant(rows.shape[-1])), rows.dtype
    )


def _largest(rows: Tensor) -> Any:
    if rows.dtype == bool:
        return _in_pairs(logic.logical_or, rows, False)
    if rows.dtype in FLOATS and rows.shape[-1]:
        return rows.max(-1)
    return _in_pairs(arithmetic.maximum, rows, _ends(rows.dtype)[0])


def _least(rows: Tensor) -> Any:
    if rows.dtype == bool or rows.dtype in FLOATS:
        return ~_largest(~rows) if rows.dtype == bool else -_largest(-rows)
    return _in_pairs(arithmetic.minimum, rows, _ends(rows.dtype)[1])


def _log_sum_exp(rows: Tensor) -> Any:
    top = _largest(wide := cast(rows, np.float32))
    top = logic.where(arithmetic.is_infinite(top), like(top, 0), top)
    return cast(apply("log", exp(wide - top[..., None]).sum(-1)) + top, rows.dtype)


def _length(rows: Tensor) -> Tensor:
    wide = cast(rows, np.float32)
    return cast(apply("sqrt", (wide * wide).sum(-1)), rows.dtype)


def _reduction(of_rows: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        given = [] if axes is None else integers(axes)
        chosen = sorted({checks.axis("a reduction", axis, x) for axis in given})
        chosen = chosen if chosen or noop_with_empty_axes else list(range(x.ndim))
        others = [axis for axis in range(x.ndim) if axis not in chosen]
        kept = [x.shape[axis] for axis in others]
        if of_rows is _mean and x.dtype in FLOATS and x.size and (x.ndim, chosen) == (4, [2, 3]):
            result = avg_pool2d(x, (x.shape[2], x.shape[3]))
        else:
            length = math.prod(x.shape[axis] for axis in chosen)
            result = of_rows(transpose(x, perm=others + chosen).reshape(*kept, length))
        ones = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
        reduced: Tensor = result.reshape(ones if keepdims else kept)
        return reduced

    return reduce


reduce_mean = _reduction(_mean)
reduce_max = _reduction(_largest)

OPERATORS |= {
    "ReduceSum": _reduction(_sum),
    "ReduceMean": reduce_mean,
    "ReduceMax": reduce_max,
    "ReduceMin": _reduction(_least),
    "ReduceProd": _reduction(lambda rows: _in_pairs(multiply, rows, 1)),
    "ReduceL1": _reduction(lambda rows: _sum(arithmetic.absolute(rows))),
    "ReduceL2": _reduction(_length),
    "ReduceSumSquare": _reduction(lambda rows: _sum(multiply(rows, rows))),
    "ReduceLogSum": _reduction(
        lambda rows: cast(apply("log", _sum(cast(rows, np.float32))), rows.dtype)
    ),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
}


def _flipped(x: Tensor) -> Any:
    """Reverses the order of the values."""
    return -x if x.dtype in FLOATS else OPERATORS["BitwiseNot"](x)


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    rows = moved(x, axis, -1)
    rows, length = rows[..., ::-1] if select_last_index else rows, rows.shape[-1]
    if rows.dtype in FLOATS:
        index = cast(reductions.top_k(rows, 1)[1][..., 0], np.int64)
    else:
        is_top = logic.equal(rows, _largest(rows)[..., None])
        index = _least(logic.where(is_top, constant(np.arange(length)), constant(length)))
    index = arithmetic.subtract(constant(length - 1), index) if select_last_index else index
    return moved(index[..., None], -1, axis) if keepdims else index


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return arg_max(_flipped(x), axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@operator("TopK")
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    rows = moved(x if largest else _flipped(x), axis, -1)
    values, indices = reductions.top_k(rows, number(k))
    results = values if largest else _flipped(values), cast(indices, np.int64)
    return [moved(result, -1, axis) for result in results]


@operator("CumSum")
def running_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    way = slice(None, None, -1 if reverse else 1)
    rows = moved(x, number(axis), -1)[..., way]
    if exclusive and rows.size:
        rows = concat([broadcast(like(x, 0), (*rows.shape[:-1], 1)), rows[..., :-1]], -1)
    return moved(make_node(RunningSum(), rows)[..., way], -1, number(axis))
