"""Recasts a stage as layers that see its cubes in another shape.

Thin layers: a task works on 32 channels at once, or on 64 if it is depthwise. A cube of C channels
has the same bytes as one of 2C channels and half the height, in which each surface of 16 channels
has become two: its upper half and its lower half. So a layer of 16 channels fills a task, if both
halves go through the same weights. A window that crosses from one half to the other meets padding
there, so a small second layer computes those rows again.

Repeating pixels: an identity layer copies an image into every other pixel, or every other line.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pumice.compiler.conv.layers import POINT, Codes, Image, Kernels, Layer
from pumice.compiler.conv.route import INT8, identity
from pumice.compiler.conv.tiling import BLOCK
from pumice.graph.node import Tensor
from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import ATOM, Array, Shape

_SEAM_ROWS = 2  # the fewest, so that a depthwise task has enough lines


class Recast(NamedTuple):
    """Its input and its result start so many pixels into the stage's cubes.

    With `halves`, surfaces lie half as far apart. After each line, it skips `gap` pixels.
    """

    layer: Layer
    first: int = 0
    first_out: int = 0
    halves: bool = False
    gap: int = 0


def _shaped(layer: Layer, x: Shape, result: Shape, kernels: Kernels) -> Layer:
    """Planning needs only the shapes and the types of a layer's tensors."""
    tensors = [(layer.x.tensor, x), (layer.result, result)]
    source, out = (Tensor(old.op, shape, old.dtype) for old, shape in tensors)
    return replace(layer, members=(out,), x=layer.x._replace(tensor=source), kernels=kernels)


def _doubled(channels: int) -> tuple[Array, Array]:
    """For each channel of the halved cube: the channel that it was, and its half."""
    surfaces, halves, lanes = np.indices((ceil_div(channels, ATOM), 2, ATOM)).reshape(3, -1)
    return ATOM * surfaces + lanes, halves


def _for_halves(kernels: Kernels, channels: int) -> Kernels:
    assert isinstance(kernels.values, np.ndarray)
    count, fill = len(kernels.values), kernels.zero_point
    (outputs, halves), (inputs, input_halves) = _doubled(count), _doubled(channels)
    spare = [(0, -count % ATOM), (0, -channels % ATOM * (kernels.groups == 1)), (0, 0), (0, 0)]
    values = np.pad(kernels.values, spare, constant_values=fill)[outputs]
    if kernels.groups == 1:
        values = values[:, inputs]
        values[halves[:, None] != input_halves] = fill
    real = outputs.clip(max=count - 1)
    return kernels._replace(
        values=values,
        groups=1 if kernels.groups == 1 else len(values),
        scales=tuple(np.broadcast_to(kernels.scales, count)[real].tolist()),
        bias=None if kernels.bias is None else kernels.bias[real],
    )


def _seam(layer: Layer) -> Iterator[Recast]:
    """The rows of the result whose windows read both halves of x, if any do."""
    assert layer.kernels
    window, x, result = layer.kernels.window, layer.x.tensor.shape, layer.result.shape
    (stride, _), (top, left, _, right), extent = window.stride, window.pads, window.extent(0)
    middle = result[2] // 2
    first, end = middle + min(0, ceil_div(top + 1 - extent, stride)), middle + ceil_div(top, stride)
    if first < end:
        rows = max(end - first, _SEAM_ROWS)
        kernels = layer.kernels._replace(window=window._replace(pads=(0, left, 0, right)))
        shapes = (*x[:2], (rows - 1) * stride + extent, x[3]), (*result[:2], rows, result[3])
        yield Recast(
            _shaped(layer, *shapes, kernels), (first * stride - top) * x[3], first * result[3]
        )


def in_halves(layer: Layer) -> list[Recast]:
    """Nothing, unless it is an int8 layer with spare channels whose cubes can be halved."""
    kernels, x, result = layer.kernels, layer.x.tensor.shape, layer.result.shape
    assert kernels
    is_depthwise = kernels.groups == x[1] == result[1] > 1
    unit = 2 * BLOCK if is_depthwise else BLOCK
    gains = any(2 * round_up(n, ATOM) + unit <= 2 * round_up(n, unit) for n in (x[1], result[1]))
    if layer.x.precision is not INT8 or layer.residual or not gains:
        return []
    window, (height, taller) = kernels.window, (x[2] // 2, result[2] // 2)
    # Each half must fill whole cache lines, and be tall enough to hold the seam's windows.
    divides = all(h % 2 == 0 and h * w % 8 == 0 for _, _, h, w in (x, result))
    tiles = window.output((height, x[3]))[0] == taller and taller * window.stride[0] == height
    is_tall = height >= window.extent(0) + window.pads[0] + _SEAM_ROWS * window.stride[0]
    if not (divides and tiles and is_tall and (is_depthwise or kernels.groups == 1)):
        return []
    shapes = ((n, 2 * round_up(c, ATOM), h // 2, w) for n, c, h, w in (x, result))
    halved = _shaped(layer, next(shapes), next(shapes), _for_halves(kernels, x[1]))
    return [Recast(halved, halves=True), *_seam(layer)]


def copies(x: Tensor, line: int, times: int) -> list[Recast]:
    """Layers that write x so many times, each run of `line` pixels after its last copy."""
    image, shape = Image(x), (*x.shape[:2], x.shape[2] * x.shape[3] // line, line)
    if image.precision is INT8:
        layer = Layer((x,), Image(x, Codes()), codes=Codes())
        kernels = identity(x.shape[1])
    else:
        layer = Layer((x,), image)
        kernels = Kernels(np.ones((x.shape[1], 1, 1, 1), np.float16), POINT, x.shape[1])
    layer = _shaped(layer, shape, shape, kernels)
    return [Recast(layer, 0, copy * line, gap=(times - 1) * line) for copy in range(times)]
