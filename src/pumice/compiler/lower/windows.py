"""Convolution and pooling on the CPU.

The kernels want each pixel's channels side by side. So a result is left that way, as a transposed
view, and the next layer reads it without a copy.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pumice.compiler.backend import HOST
from pumice.compiler.builder import Builder
from pumice.compiler.tiles import grid, tile_call
from pumice.compiler.view import Address, View
from pumice.driver.base import Buffer, Role
from pumice.graph.node import Tensor, constant_value, is_constant
from pumice.graph.window import CHANNELS_FIRST, CHANNELS_LAST, Window
from pumice.host.call import Call
from pumice.host.sizes import round_up
from pumice.host.types import FLOATS, Precision

_EVERYTHING = (slice(None),) * 2


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype in FLOATS else dtype


def pixels(builder: Builder, x: Tensor) -> View:
    """An image as [batch, height, width, channels], with dense channels. Floats are fp32."""
    view = builder.views[x].transpose(CHANNELS_LAST)
    is_ready = view.has_dense_rows and view.dtype == _wide(x.dtype)
    return view if is_ready else builder.dense(view, _wide(x.dtype))


def blank(builder: Builder, node: Tensor, dtype: Any = None) -> View:
    """Memory for a node's result, as `pixels` would give it."""
    shape = tuple(node.shape[axis] for axis in CHANNELS_LAST)
    return builder.temporary(shape, dtype or _wide(node.dtype))


def as_result(builder: Builder, node: Tensor, out: View) -> list[View]:
    return [builder.dense(out, node.dtype).transpose(CHANNELS_FIRST)]


def window_fields(window: Window, x: View, out: View) -> dict[str, Any]:
    """The `WINDOW_FIELDS` of `csrc/kernels/convolve.c`."""
    groups = {
        "x x_image x_row x_pixel height width": (x.address, *x.strides[:3], *x.shape[1:3]),
        "out out_image out_row out_pixel": (out.address, *out.strides[:3]),
        "images out_height out_width": out.shape[:3],
        "kernel_y kernel_x stride_y stride_x": (*window.kernel, *window.stride),
        "dilation_y dilation_x top left": (*window.dilation, *window.pads[:2]),
    }
    return {
        name: value
        for names, values in groups.items()
        for name, value in zip(names.split(), values, strict=True)
    }


def _is_depthwise(kernels: View) -> bool:
    return kernels.shape[1] == kernels.shape[4] == 1 and kernels.dtype in FLOATS


def _packed_size(kernels: View) -> int:
    groups, columns, *window = kernels.shape
    if _is_depthwise(kernels):
        return 4 * kernels.size
    precision = Precision.of(_wide(kernels.dtype))
    return groups * math.prod(grid(precision, math.prod(window), columns))


def _pack(builder: Builder, kernels: View, out: Address) -> None:
    groups, columns, *window = kernels.shape
    if not kernels.size:
        return
    if _is_depthwise(kernels):
        taps = kernels.transpose(1, 2, 3, 4, 0)
        return builder.copy(taps, View.dense(out, taps.shape, np.float32))
    precision = Precision.of(_wide(kernels.dtype))
    matrices = builder.reshaped(kernels, (groups, columns, math.prod(window)))
    padded = range(round_up(math.prod(window), 32)), range(round_up(columns, precision.group))
    assert isinstance(out, int)
    for group in range(groups):
        at = out + group * _packed_size(kernels) // groups
        builder.steps.append(tile_call(matrices.index(group).transpose(), precision, *padded, at))


class _Weight:
    """A convolution's weight. `view` has its first axis split into the groups."""

    def __init__(self, builder: Builder, node: Tensor, groups: int) -> None:
        x, self._builder = node.inputs["weight"], builder
        self._constant = constant_value(x) if is_constant(x) else None
        whole = builder.views[x] if self._constant is None else View.of(self._constant)
        self.view = builder.reshaped(whole, (groups, len(x) // groups, *x.shape[1:]))

    def packed(self, kernels: View) -> Address:
        """Lays out a part of `view`, [groups, outputs, rows, columns, inputs], for a C kernel.

        A constant is packed now, and anything else at each run.
        """
        backend, size = self._builder.backend, _packed_size(kernels)
        if self._constant is None:
            address = self._builder.scratch(size).address
            _pack(self._builder, kernels, address)
            return address

        def pack_now() -> Buffer:
            own, buffer = Builder(backend, "packing"), backend.allocate(size, HOST, Role.WEIGHT)
            _pack(own, kernels, buffer.address)
            for step in own.steps:
                assert isinstance(step, Call)
                step.run()
            return buffer

        self._builder.kept.append(derived := backend.once(self._constant, kernels[:3], pack_now))
        return int(derived.value.address)


def _convolve(
    builder: Builder,
    node: Tensor,
    weight: _Weight,
    window: Window,
    views: tuple[View, View, View],
    limits: tuple[float, float] = (-math.inf, math.inf),
) -> None:
    """`views` are the image, the kernels as `_Weight.packed` takes them, and the result."""
    x, kernels, out = views
    fields = window_fields(window, x, out) | {"low": limits[0], "high": limits[1]}
    if "bias" in node.inputs:
        bias = builder.views[node.inputs["bias"]]
        fields["bias"] = builder.dense(bias, _wide(bias.dtype)).address
    if "addend" in node.inputs:
        fields["addend"] = builder.dense(pixels(builder, node.inputs["addend"])).address
    fields["weights"] = weight.packed(kernels)
    groups, columns, *_, channels = kernels.shape
    macs = math.prod(out.shape[:3]) * kernels.size
    if _is_depthwise(kernels):
        builder.call("convolve_depthwise", channels=groups, cpu_macs=macs, **fields)
    else:
        shape = {"groups": groups, "channels": channels, "columns": columns}
        builder.call("convolve", type=x.precision, cpu_macs=macs, **shape, **fields)


def convolve(
    builder: Builder, node: Tensor, window: Window, groups: int, limits: tuple[float, float]
) -> list[View]:
    out = blank(builder, node)
    if node.size:
        x, weight = pixels(builder, node.inputs["x"]), _Weight(builder, node, groups)
        views = x, weight.view.transpose(0, 1, 3, 4, 2), out
        _convolve(builder, node, weight, window, views, limits)
    return as_result(builder, node, out)


def _phases(window: Window, axis: int, size: int) -> Iterator[tuple[slice, slice, int, int]]:
    """Outputs that lie a stride apart use the same taps, so they are an ordinary convolution.

    Gives each such set of outputs along an axis, its taps, and that convolution's pad and dilation.
    """
    stride, dilation, pad = window.stride[axis], window.dilation[axis], window.pads[axis]
    common = math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        taps = [k for k in range(window.kernel[axis]) if (first + pad - k * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        used = slice(last, None, -stride // common) if taps else slice(0)
        before = (last * dilation - first - pad) // stride
        yield slice(first, None, stride), used, before, dilation // common


def convolve_transposed(builder: Builder, node: Tensor, window: Window, groups: int) -> list[View]:
    out = blank(builder, node)
    if node.size:
        x, weight = pixels(builder, node.inputs["x"]), _Weight(builder, node, groups)
        kernels = weight.view.transpose(0, 2, 3, 4, 1)
        for rows, taps_y, top, dilation_y in _phases(window, 0, node.shape[2]):
            for columns, taps_x, left, dilation_x in _phases(window, 1, node.shape[3]):
                used = kernels.index((*_EVERYTHING, taps_y, taps_x))
                kernel = used.shape[2], used.shape[3]
                phase = Window(kernel, (1, 1), (top, left, 0, 0), (dilation_y, dilation_x))
                part = out.index((slice(None), rows, columns))
                _convolve(builder, node, weight, phase, (x, used, part))
    return as_result(builder, node, out)


def pool(builder: Builder, node: Tensor, window: Window, divisors: Any = None) -> list[View]:
    """Averages if it is given a divisor for each pixel of the result. int8 goes through fp32."""
    x, out = pixels(builder, node.inputs["x"]), blank(builder, node, np.float32)
    if x.dtype == np.int8:
        codes, x = builder.dense(x), builder.temporary(x.shape, np.float32)
        builder.call("dequantize", x=codes.address, scale=1, out=x.address, count=x.size)
    builder.call("pool", **window_fields(window, x, out), channels=x.shape[3], divisors=divisors)
    if node.dtype == np.int8:
        floats, out = out, blank(builder, node)
        builder.call("quantize_affine", x=floats.address, scale=1, out=out.address, count=out.size)
    return as_result(builder, node, out)
