"""Rewrites nodes in terms of the ops that `stages.py` can gather into a network."""

from dataclasses import replace

import numpy as np

from pumice.compiler.conv.network import EXPANSIONS
from pumice.compiler.place import ONLY_MOVES
from pumice.compiler.target import Target
from pumice.graph.node import Tensor, lift, make_node
from pumice.host.types import FLOATS, Array
from pumice.opset.convolution import ConvTranspose2d, conv2d
from pumice.opset.moves import concat, take
from pumice.opset.stages import codes_of, image_of, values_of


def _gathered(x: Tensor, places: Array) -> Tensor:
    """x's elements at some places of its flattened form. The place after the last holds zero."""
    if isinstance(values := values_of(x), np.ndarray):
        return lift(np.append(values, values.dtype.type(0))[places])
    flat = replace(concat([x.reshape(-1), np.zeros(1, x.dtype)]), placement=ONLY_MOVES)
    picked: Tensor = replace(take(flat, places.ravel()), placement=ONLY_MOVES)
    return picked.reshape(places.shape)


def _shuffled(node: Tensor, target: Target) -> Tensor | None:
    """A transposed convolution as a direct one, with kernels for each phase of the stride.

    Output s * q + r - pad takes tap k of input q - j, where k * dilation = s * j + r. The CPU then
    interleaves the phases.
    """
    if not isinstance(op := node.op, ConvTranspose2d) or (
        node.dtype in FLOATS and not target.may_round
    ):
        return None
    x, weight = node.inputs["x"], node.inputs["weight"]
    if not x.size:
        return None
    (down, across), window = op.stride, op.window(weight)
    taps, pads, kept = [], [], []
    for axis, stride in enumerate(op.stride):
        count = (window.extent(axis) - 1) // stride + 1
        reach = stride * np.arange(count)[::-1] + np.arange(stride)[:, None]
        is_tap = (reach % op.dilation[axis] == 0) & (reach < window.extent(axis))
        taps.append(np.where(is_tap, reach // op.dilation[axis], window.kernel[axis]))
        start, end = op.pads[axis], op.pads[axis] + node.shape[2 + axis]
        first = min(start // stride, count - 1)
        pads.append((count - 1 - first, max(-(-end // stride) - x.shape[2 + axis], 0)))
        kept.append(slice(start - first * stride, end - first * stride))
    numbers = np.arange(weight.size).reshape(op.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    numbers = np.pad(numbers, [(0, 0)] * 3 + [(0, 1)] * 2, constant_values=weight.size)
    places = numbers[:, :, :, taps[0]][..., taps[1]].transpose(0, 1, 3, 5, 2, 4, 6)
    kernels = _gathered(weight, places.reshape(-1, *places.shape[4:]))
    bias = node.inputs.get("bias")
    bias = None if bias is None else _gathered(bias, np.arange(len(bias)).repeat(down * across))
    padding = pads[0][0], pads[1][0], pads[0][1], pads[1][1]
    phases = conv2d(x, kernels, bias, padding=padding, groups=op.groups)
    height, width = phases.shape[2:]
    phases = phases.reshape(len(x), -1, down, across, height, width).transpose(0, 1, 4, 2, 5, 3)
    result: Tensor = phases.reshape(len(x), -1, height * down, width * across)[
        :, :, kept[0], kept[1]
    ]
    return result


def _unshaped(x: Tensor) -> Tensor:
    while x.op.keeps_order:
        x = x.inputs["x"]
    return x


def _reshaped_codes(node: Tensor, target: Target) -> Tensor | None:
    """Reshapes the codes instead of their values, and skips roundings that give the same codes."""
    values = _unshaped(node)
    if values is node or not (image := image_of(values)).codes:
        return None
    while codes_of(image.tensor) == image.codes:
        if (earlier := image_of(_unshaped(image.tensor.inputs["x"]))).codes != image.codes:
            break
        image = earlier
    codes = image.tensor if image.tensor.shape == node.shape else image.tensor.reshape(node.shape)
    return make_node(values.op, codes)


EXPANSIONS += [_shuffled, _reshaped_codes]
