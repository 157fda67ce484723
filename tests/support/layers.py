"""Random layers, and their float64 references, which share no code with pumice's."""

import numpy as np

from pumice import ops
from pumice.graph.node import make_node
from pumice.opset.quantized import Dequantize, Quantize


def convolved(x, w, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    x = np.pad(np.asarray(x, np.float64), [(0, 0), (0, 0), padding[0::2], padding[1::2]])
    extent = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilation, strict=True)]
    seen = np.lib.stride_tricks.sliding_window_view(x, extent, (2, 3))
    seen = seen[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    seen = seen.reshape(len(x), groups, -1, *seen.shape[2:])
    kernels = np.asarray(w, np.float64).reshape(groups, -1, *w.shape[1:])
    sums = np.einsum("bgcyxij,gncij->bgnyx", seen, kernels, optimize=True)
    return sums.reshape(len(x), -1, *sums.shape[3:])


def random_convolution(rng):
    """The shapes of an image and a weight, and conv2d's other arguments."""

    def two(*choices):
        return tuple(rng.choice(choices, 2).tolist())

    kind = rng.choice(["direct", "direct", "depthwise", "grouped", "rgb", "large"])
    groups, inputs, outputs = {
        "direct": (1, *rng.integers(1, 100, 2)),
        "depthwise": (rng.integers(2, 140), 1, 1),
        "grouped": (rng.integers(2, 12), *rng.choice([1, 2, 3, 8, 32], 2)),
        "rgb": (1, 3, rng.integers(1, 40)),
        "large": (1, rng.integers(200, 700), 20),
    }[kind]
    taps, dilation = two(1, 1, 2, 3, 3, 3, 5, 7, 9), two(1, 1, 1, 1, 2, 3)
    if kind == "large":
        taps, dilation = two(1, 3, 3), (1, 1)
    padding = two(0, 0, 1, 1, 2, 3) + two(0, 0, 1, 1, 2, 3)
    least = [max(1, (taps[i] - 1) * dilation[i] + 1 - sum(padding[i::2])) for i in (0, 1)]
    size = [n + rng.choice([0, rng.integers(8), rng.integers(30)]) for n in least]
    image = rng.choice([1, 1, 2]), groups * inputs, *size
    options = {"stride": two(1, 1, 1, 2, 2, 3), "padding": padding, "dilation": dilation}
    weight = groups * outputs, inputs, *taps
    return tuple(map(int, image)), tuple(map(int, weight)), options | {"groups": int(groups)}


def real(codes, scales, zero_point=0):
    return make_node(Dequantize(tuple(np.ravel(scales).tolist()), zero_point), codes)


def coded(x, scale, zero_point=0):
    return make_node(Quantize(float(scale), zero_point), x)


def rounded(x, scale, zero_point=0):
    return np.clip(np.rint(x / scale) + zero_point, -128, 127)


CURVES = {
    "none": (lambda x: x, lambda x: x),
    "relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "clip": (lambda x: ops.clip(x, 0, 1.5), lambda x: np.clip(x, 0, 1.5)),
    "silu": (ops.silu, lambda x: x / (1 + np.exp(-x))),
}
"""Each activation as an op, and in NumPy."""
