"""The probes of convolution and pooling. Their references are the ops' own, in NumPy.

Each int8 scale has few bits, so that the NPU's multipliers hold it and results must be exact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pumice.graph.interpret import interpret
from pumice.graph.node import lift, make_node
from pumice.host.types import Array, Precision
from pumice.opset.activations import relu
from pumice.opset.convolution import conv2d
from pumice.opset.curves import LeakyRelu, clip
from pumice.opset.pooling import max_pool2d
from pumice.opset.quantized import Dequantize, Quantize, Recode
from pumice.opset.resizing import resize
from pumice.runtime.selftest.probe import Probe, values

_FP16, _INT8 = Precision.FLOAT16, Precision.INT8
_Shape = tuple[int, ...]

# Each has an image, the kernels' count and taps, and conv2d's other arguments.
_DIRECT: tuple[tuple[_Shape, _Shape, dict[str, Any]], ...] = (
    ((1, 32, 8, 8), (32, 3, 3), {"padding": 1}),
    ((1, 64, 71, 80), (40, 3, 3), {"padding": (1, 1, 0, 0), "stride": 2}),  # in row bands
    ((2, 40, 3, 9), (70, 1, 5), {"padding": (0, 4), "dilation": 2}),
    ((1, 512, 7, 7), (128, 3, 3), {"padding": 1}),  # more weights than the buffer holds
)
_DEPTHWISE: tuple[tuple[_Shape, _Shape, dict[str, Any]], ...] = (
    ((1, 64, 8, 8), (64, 3, 3), {"padding": 1, "groups": 64}),
    ((1, 96, 75, 90), (96, 5, 5), {"padding": 2, "stride": 2, "groups": 96}),
    ((1, 32, 96, 96), (32, 3, 3), {"padding": 1, "groups": 32}),  # in int8, as two halves
)
_Layer = Callable[..., Any]


def _probe(function: _Layer, precision: Precision, shape: _Shape, **options: Any) -> Probe:
    def reference(x: Array) -> Array:
        return interpret([function(lift(x))], {})[0]

    tolerance = 3e-3 if precision.is_float else 0
    return Probe(
        function, lambda rng: [values(rng, shape, precision)], reference, tolerance, **options
    )


def _weights(precision: Precision, x: Any, kernels: _Shape, groups: int = 1, **_: Any) -> Array:
    shape = kernels[0], x.shape[1] // groups, *kernels[1:]
    weights = values(np.random.default_rng(1), shape, precision)
    return weights / np.float16(weights[0].size ** 0.5) if precision.is_float else weights


def _sums(precision: Precision, kernels: _Shape, options: dict[str, Any], x: Any) -> Any:
    return conv2d(x, _weights(precision, x, kernels, **options), **options)


def _twice(kernels: _Shape, options: dict[str, Any], x: Any) -> Any:
    """The first layer writes fp16, and the second fp32."""
    return _sums(_FP16, (16, 1, 1), {}, _sums(_FP16, kernels, options, x))


def _real(codes: Any, scales: Any = 1 / 32, zero_point: int = -9) -> Any:
    return make_node(Dequantize(tuple(np.ravel(scales).tolist()), zero_point), codes)


def _coded(x: Any, zero_point: int = 5) -> Any:
    return make_node(Quantize(1 / 16, zero_point), x)


def _scaled(
    kinds: int, kernels: _Shape, options: dict[str, Any], x: Any, zero_point: int = 0
) -> Any:
    """A quantised layer's real values. Its channels have so many kinds of scale."""
    weights = _weights(_INT8, x, kernels, **options)
    unit = 2.0 ** -round(8 + np.log2(weights[0].size) / 2)
    scales = unit * (2 + np.arange(len(weights)) % kinds)
    bias = (scales * np.arange(-20, len(weights) - 20)).astype(np.float32)
    return conv2d(_real(x), _real(weights, scales, zero_point), bias, **options)


def _requantised(kinds: int, kernels: _Shape, options: dict[str, Any], x: Any) -> Any:
    return _coded(_scaled(kinds, kernels, options, x, zero_point=3 * (kernels[0] == 32)))


def _layers(function: _Layer, precision: Precision, cases: Any) -> tuple[Probe, ...]:
    return tuple(_probe(partial(function, *case), precision, shape) for shape, *case in cases)


_SAME = {"padding": 1}
# The second has row bands, and the third surfaces that aren't whole cache lines.
_RESIDUALS = (1, 64, 8, 8), (1, 96, 70, 60), (2, 96, 7, 7)


def _int8_added(x: Any) -> Any:
    return _coded(_scaled(1, (x.shape[1], 3, 3), _SAME, x) + _real(x, 3 / 128, 4))


def _int8_fused(x: Any) -> Any:
    y = _coded(clip(_scaled(3, (x.shape[1], 3, 3), _SAME, x), -1, 2), -20)
    y = _coded(clip(_real(y, 1 / 16, -20) + _real(x, 3 / 128, 4), 0, 3))
    return _coded(relu(_scaled(3, (32, 1, 1), {}, y)))


def _int8_apart(x: Any) -> Any:
    y = _coded(_scaled(3, (x.shape[1], 1, 1), {}, x), -20)
    return _coded(_real(y, 1 / 16, -20) + _real(x, 3 / 128, 4))


def _looked_up(x: Any) -> Any:
    """Each layer has a table of its own, which must not reach the task before it."""
    channels, rng = x.shape[1], np.random.default_rng(2)
    for groups in (1, channels, 1):
        table = tuple((rng.permutation(256) - 128).tolist())
        y = _scaled(3, (channels, 3, 3), {"padding": 1, "groups": groups}, x)
        x = make_node(Recode(table), _coded(y, -20))
    return x


def _enlarged(precision: Precision, x: Any) -> Any:
    """A depthwise layer goes first, since the NPU writes its result in either type."""
    shape, options = (x.shape[1], 3, 3), {"padding": 1, "groups": x.shape[1]}
    y = (
        _sums(_FP16, shape, options, x)
        if precision.is_float
        else _requantised(1, shape, options, x)
    )
    return resize(y, (2 * x.shape[2], 3 * x.shape[3]))


def _fp16_fused(x: Any) -> Any:
    channels = x.shape[1]
    bias = np.linspace(-1, 1, channels, dtype=np.float16)
    layer = partial(conv2d, weight=_weights(_FP16, x, (channels, 3, 3)), bias=bias, padding=1)
    y = clip(make_node(LeakyRelu(0.25), layer(x)) + x, 0, 2)
    y = relu(layer(relu(layer(y))) + y)
    each = _weights(_FP16, x, (channels, 3, 3), channels)
    return _sums(_FP16, (16, 1, 1), {}, clip(conv2d(y, each, bias, groups=channels), 0, 1))


def _pools(precision: Precision) -> tuple[Probe, ...]:
    cases = ((1, 32, 8, 8), (2, 2, 0)), ((2, 70, 45, 57), (3, 2, 1)), ((1, 64, 20, 20), (5, 1, 2))

    def pooled(window: tuple[int, int, int], x: Any) -> Any:
        return max_pool2d(x, *window)

    return tuple(
        _probe(partial(pooled, window), precision, shape, drivers=("rknpu",))._replace(tolerance=0)
        for shape, window in cases
    )


IMAGE_PROBES: dict[str, tuple[Probe, ...]] = {
    "conv.float16": _layers(_twice, _FP16, _DIRECT),
    "conv.float16.depthwise": _layers(partial(_sums, _FP16), _FP16, _DEPTHWISE),
    "conv.int8.sums": _layers(partial(_sums, _INT8), _INT8, _DIRECT),
    "conv.int8": _layers(partial(_requantised, 1), _INT8, (_DIRECT[0], *_DEPTHWISE, *_DIRECT[1:])),
    "conv.int8.channels": _layers(
        partial(_requantised, 3), _INT8, (_DIRECT[0], *_DEPTHWISE, *_DIRECT[1:])
    ),
    "conv.int8.add": tuple(_probe(_int8_added, _INT8, shape) for shape in _RESIDUALS),
    "pool.float16": _pools(_FP16),
    "pool.int8": _pools(_INT8),
    "conv.float16.fused": tuple(_probe(_fp16_fused, _FP16, shape) for shape in _RESIDUALS),
    "conv.int8.fused": tuple(_probe(_int8_fused, _INT8, shape) for shape in _RESIDUALS),
    "conv.int8.table": tuple(_probe(_looked_up, _INT8, shape) for shape in _RESIDUALS),
    "conv.repeat": tuple(
        _probe(partial(_enlarged, precision), precision, shape)
        for precision, shape in (
            (_INT8, (1, 64, 8, 8)),
            (_FP16, (2, 96, 7, 7)),
            (_INT8, (1, 256, 40, 40)),
        )
    ),
}

# A network's residuals take these tasks of `elementwise.int8` if no convolution can add them.
ADDITION_PROBES = tuple(
    _probe(
        _int8_apart, _INT8, shape, without=("conv.int8.add", "conv.int8.fused"), drivers=("rknpu",)
    )
    for shape in _RESIDUALS
)
