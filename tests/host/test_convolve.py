"""The kernels of images and of imported graphs, held to the NumPy of their ops."""

import numpy as np
import pytest
from support.numbers import error, random

import pumice
from pumice import ops
from pumice.graph.interpret import interpret
from pumice.graph.node import make_node
from pumice.opset.quantized import Dequantize, Quantize
from pumice.opset.scalars import OPERATIONS, pairwise
from pumice.runtime.graphs import Graph

pytestmark = pytest.mark.usefixtures("instruction_set")


def _check(function, *arguments):
    graph = Graph(function, arguments)
    expected = interpret(graph.outputs, dict(zip(graph.leaves, arguments, strict=True)))
    with pumice.open("cpu") as cpu:
        results = cpu.compile(function)(*arguments)
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            assert error(result, np.float64(wanted)) < 2e-6
        else:
            assert np.array_equal(result, wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize(("groups", "channels"), [(1, 3), (1, 32), (2, 131), (37, 1)])
def test_windows(dtype, groups, channels):
    def layers(x, weight):
        y = ops.conv2d(x, weight, None, (2, 1), (3, 1, 0, 2), (2, 1), groups)
        return y, ops.max_pool2d(x, 3, 2, 1), ops.avg_pool2d(x, (2, 3), 1, 1)

    weight = random((groups * (19 if channels > 1 else 1), channels, 2, 3), dtype, 1)
    _check(layers, random((2, groups * channels, 5, 4), dtype), weight)


def test_codes_and_ramps():
    def rounded(x):
        codes = make_node(Quantize(0.013, -7), x)
        return codes, make_node(Dequantize((0.5, 2, 3), 9), codes), ops.clip(x, -0.3, 0.6)

    _check(rounded, random((3, 37)))


def test_integers_at_their_ends():
    ends = np.int64([-(2**63), -7, -1, 1, 2, 2**63 - 1])
    _check(lambda a, b: [pairwise(name, a, b) for name in OPERATIONS], ends[:, None], ends)
