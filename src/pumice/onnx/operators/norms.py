"""Normalisations and softmax."""

import math
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.onnx.fold import constant, folded, is_known
from pumice.onnx.idioms import affine
from pumice.onnx.operators.arithmetic import absolute, cast, power
from pumice.onnx.operators.reductions import arg_max
from pumice.onnx.operators.shapes import flatten, moved
from pumice.onnx.operators.table import Setting, operator
from pumice.opset import logic, norms
from pumice.opset.activations import exp
from pumice.opset.pooling import avg_pool2d
from pumice.opset.scalars import apply


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    *vectors: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Setting,
) -> Tensor:
    if training_mode or not spatial or node.outputs > 1:
        raise ModelError("pumice normalises batches by each channel's stored statistics only")
    scale, bias, mean, variance = (_by_channel(cast(each, np.float32), x) for each in vectors)
    gain = scale / apply("sqrt", variance + epsilon)
    terms = [gain, bias - mean * gain]
    gain, offset = map(folded, terms) if all(map(is_known, vectors)) else terms
    if (layer := affine(x, gain, offset, node.is_shared)) is not None:
        return layer
    return cast(cast(x, np.float32) * gain + offset, x.dtype)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    outer, inner = x.shape[:axis], x.shape[axis:]
    rows = x.reshape(*outer, math.prod(inner))
    if all(vector is None or vector.shape == inner for vector in (scale, bias)):
        vectors = scale.reshape(-1), None if bias is None else bias.reshape(-1)
        result = norms.layer_norm(rows, *vectors, epsilon).reshape(x.shape)
    else:
        result = norms.layer_norm(rows, None, None, epsilon).reshape(x.shape) * scale
        result = result if bias is None else result + bias
    mean = (wide := cast(rows, np.float32)).mean(-1, keepdims=True)
    inverse = 1 / apply("sqrt", ((wide - mean) * (wide - mean)).mean(-1, keepdims=True) + epsilon)
    return [result, *(each.reshape(*outer, *[1] * len(inner)) for each in (mean, inverse))]


def _in_groups(x: Tensor, groups: int, epsilon: float) -> Any:
    return norms.layer_norm(x.reshape(len(x), groups, -1), None, None, epsilon).reshape(x.shape)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Any:
    return _in_groups(x, x.shape[1], epsilon) * _by_channel(scale, x) + _by_channel(bias, x)


@operator("LpNormalization")
def unit_vectors(x: Tensor, *, axis: int = -1, p: int = 2) -> Any:
    wide = cast(x, np.float32)
    sums = (wide * wide if p == 2 else absolute(wide)).sum(axis, keepdims=True)
    units = wide / (apply("sqrt", sums) if p == 2 else sums)
    return logic.where(sums == 0, x, cast(units, x.dtype))


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = cast(x, np.float32)
    squares = (wide * wide).reshape(len(x), 1, x.shape[1], -1)
    means = avg_pool2d(squares, (size, 1), 1, ((size - 1) // 2, 0, size // 2, 0))
    return cast(wide * power(means.reshape(x.shape) * alpha + bias, constant(-beta)), x.dtype)


def _by_rows(function: Any, x: Tensor, axis: int | None, opset: int) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    axis = axis if axis is not None else 1 if opset < 13 else -1
    if opset < 13 and axis % x.ndim != x.ndim - 1:
        result: Tensor = function(flatten(x, axis=axis)).reshape(x.shape)
        return result
    return moved(function(moved(x, axis, -1)), -1, axis)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, node: Setting) -> Tensor:
    return _by_rows(norms.softmax, x, axis, node.opset)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, node: Setting) -> Tensor:
    def of_rows(rows: Tensor) -> Any:
        shifted = (wide := cast(rows, np.float32)) - wide.max(-1, keepdims=True)
        # The largest gives 1, which would swamp the others if it were added to them.
        others = logic.where(shifted == 0, 0.0, exp(shifted)).sum(-1, keepdims=True)
        ties = cast(shifted == 0, np.float32).sum(-1, keepdims=True) - 1
        return cast(shifted - apply("log1p", others + ties), x.dtype)

    return _by_rows(of_rows, x, axis, node.opset)


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, node: Setting) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        places = constant(np.arange(rows.shape[-1]))
        return cast(logic.equal(arg_max(rows, axis=-1), places), x.dtype)

    return _by_rows(of_rows, x, axis, node.opset)
