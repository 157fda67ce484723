"""Convolution and pooling. A signal with one axis becomes an image that is one pixel wide."""

from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.node import Tensor, make_node
from pumice.graph.window import CHANNELS_FIRST, Window
from pumice.host.types import FLOATS
from pumice.onnx.fold import is_known
from pumice.onnx.idioms import unpadded
from pumice.onnx.operators.products import product
from pumice.onnx.operators.reductions import reduce_max, reduce_mean
from pumice.onnx.operators.table import Setting, operator
from pumice.opset.convolution import Conv2d, ConvTranspose2d
from pumice.opset.operands import pair, sides
from pumice.opset.pooling import AvgPool2d, MaxPool2d, ceiled

Numbers = list[int] | None

_LONGEST_STRIDE = 7  # that a task of the NPU can have


def _image(x: Tensor) -> Tensor:
    if x.ndim not in (3, 4):
        raise ModelError(f"pumice slides windows along one or two axes, not over {x.shape}")
    return x.reshape((*x.shape, 1)[:4])


def _like(result: Tensor, x: Tensor) -> Tensor:
    return result.reshape(result.shape[: x.ndim])


def _both(values: Any, missing: int) -> Any:
    return pair([*(values or ()), missing, missing][:2])


def _halved(totals: list[int], auto_pad: str) -> Any:
    """The odd pixel goes at the end only for SAME_UPPER."""
    before = [n // 2 if auto_pad == "SAME_UPPER" else n - n // 2 for n in totals]
    return sides([*before, *(n - first for n, first in zip(totals, before, strict=True))])


def _window(kernel: Any, strides: Numbers, pads: Numbers, dilations: Numbers) -> Window:
    half = len(pads or ()) // 2
    ends = (*_both(pads and pads[:half], 0), *_both(pads and pads[half:], 0))
    return Window(_both(kernel, 1), _both(strides, 1), ends, _both(dilations, 1))


def _auto_padded(window: Window, image: Tensor, auto_pad: str) -> Window:
    if not auto_pad.startswith("SAME"):
        return window._replace(pads=(0, 0, 0, 0)) if auto_pad == "VALID" else window
    pairs = enumerate(zip(image.shape[2:], window.stride, strict=True))
    totals = [max(0, window.extent(axis) - 1 - (size - 1) % step) for axis, (size, step) in pairs]
    return window._replace(pads=_halved(totals, auto_pad))


def _patches(image: Tensor, weight: Tensor, bias: Tensor | None, node: Setting) -> Tensor:
    """Windows that tile the image, as a vision transformer's do, are the rows of a matmul."""
    (batch, channels, height, width), (count, _, tall, wide) = image.shape, weight.shape
    grid = image.reshape(batch, channels, height // tall, tall, width // wide, wide)
    rows = grid.transpose(0, 2, 4, 1, 3, 5).reshape(-1, channels * tall * wide)
    sums: Tensor = product(rows, weight.reshape(count, -1).T, node, bias)
    return sums.reshape(batch, height // tall, width // wide, count).transpose(CHANNELS_FIRST)


@operator("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
    node: Setting,
) -> Tensor:
    window = _window(weight.shape[2:], strides, pads, dilations)
    window = _auto_padded(window, _image(x), auto_pad)
    tiles = window == Window(window.kernel, window.kernel) and min(window.kernel) > _LONGEST_STRIDE
    is_plain = group == 1 and x.size and x.dtype in FLOATS and is_known(weight)
    if tiles and is_plain and not np.mod(x.shape[2:], window.kernel).any():
        return _patches(x, weight, bias, node)
    image, more = unpadded(_image(x))
    op = Conv2d(window.stride, sides(np.add(window.pads, more).tolist()), window.dilation, group)
    return _like(make_node(op, image, _image(weight), *([] if bias is None else [bias])), x)


@operator("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    image, window = _image(x), _window(weight.shape[2:], strides, pads, dilations)
    size, stride, extra = np.array(image.shape[2:]), window.stride, _both(output_padding, 0)
    whole = (size - 1) * stride + (window.extent(0), window.extent(1)) + extra
    cut = np.array(window.pads)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = _both(output_shape[2 - x.ndim :], 1) if output_shape else size * stride
        cut = np.array(_halved(np.maximum(whole - wanted, 0).tolist(), auto_pad))
        cut[2:] += np.minimum(whole - wanted, 0) if output_shape else 0
    op = ConvTranspose2d(stride, sides((cut - (0, 0, *extra)).tolist()), window.dilation, group)
    return _like(make_node(op, image, _image(weight), *([] if bias is None else [bias])), x)


def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    storage_order: int = 0,
    strides: Numbers = None,
) -> Tensor:
    """`quantized.py` lists it, since it also takes codes."""
    image = _image(x)
    window = _auto_padded(_window(kernel_shape, strides, pads, dilations), image, auto_pad)
    window = ceiled("MaxPool", window, image) if ceil_mode and auto_pad == "NOTSET" else window
    return _like(make_node(MaxPool2d(*window), image), x)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    image = _image(x)
    window = _auto_padded(_window(kernel_shape, strides, pads, dilations), image, auto_pad)
    counted = window.pads if count_include_pad else (0, 0, 0, 0)
    window = ceiled("AveragePool", window, image) if ceil_mode and auto_pad == "NOTSET" else window
    return _like(make_node(AvgPool2d(*window, counted), image), x)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return reduce_mean(x, range(2, x.ndim))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_max(x, range(2, x.ndim))
