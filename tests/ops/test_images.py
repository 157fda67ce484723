"""Convolution, pooling and resizing on the CPU, held to PyTorch in float64 on random layers."""

from functools import partial

import numpy as np
import pytest
from support.numbers import error, random

import pumice
from pumice import ops
from pumice.graph.interpret import interpret
from pumice.runtime.graphs import Graph

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("one_torch_thread")


@pytest.fixture(scope="module")
def cpu():
    with pumice.open("cpu") as device:
        yield device


def _check(cpu, function, arguments, expected):
    graph = Graph(function, arguments)
    (reference,) = interpret(graph.outputs, dict(zip(graph.leaves, arguments, strict=True)))
    for result in (reference, cpu.compile(function)(*arguments)):
        assert result.shape == expected.shape
        assert error(result, expected) <= (2e-6 if result.dtype.kind == "f" else 0)


def _doubles(*arrays):
    return [torch.from_numpy(np.float64(array)) for array in arrays]


def _pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_a_convolution_equals_pytorch(cpu, name, seed):
    rng = np.random.default_rng(seed)
    groups = int(rng.choice([1, 1, 3, 37]))
    taken, given = rng.choice([1, 3, 8, 32, 70] if groups < 37 else [1, 1, 1, 2], 2).tolist()
    kernel, dtype = _pair(rng, 1, 4), np.int8 if seed % 4 == 3 else np.float32
    how = {"stride": _pair(rng, 1, 4), "padding": _pair(rng, 0, 3), "dilation": _pair(rng, 1, 3)}
    shape = (groups * given, taken, *kernel)
    if name == "conv_transpose2d":
        shape = (groups * taken, given, *kernel)
        how["output_padding"] = tuple(rng.integers(0, how["stride"]).tolist())
    x = random((1 + seed % 2, groups * taken, *_pair(rng, 10, 13)), dtype, 1)
    weight = random(shape, dtype, 2)
    bias = (random((groups * given,), np.float32, 3) * 9).astype("i4" if seed % 4 == 3 else "f4")
    expected = getattr(F, name)(*_doubles(x, weight, bias), groups=groups, **how).numpy()

    def layer(x, weight=weight):  # a constant, unless it is an argument
        return getattr(ops, name)(x, weight, bias, groups=groups, **how)

    _check(cpu, layer, [x, weight][: 1 + (seed % 3 == 0)], expected)
    assert error(np.roll(expected, 1), expected) > 0.01


@pytest.mark.parametrize("seed", range(30))
def test_pooling_and_resizing_equal_pytorch(cpu, seed):
    rng = np.random.default_rng(seed)
    x, kernel = random((2, int(rng.choice([1, 5, 40])), *_pair(rng, 7, 12))), _pair(rng, 1, 4)
    how = {"stride": _pair(rng, 1, 4), "ceil_mode": seed % 2 == 0}
    how["padding"] = tuple(int(rng.integers(0, k // 2 + 1)) for k in kernel)
    for name, more in [
        ("max_pool2d", {"dilation": _pair(rng, 1, 2)}),
        ("avg_pool2d", {"count_include_pad": seed % 3 == 0}),
    ]:
        expected = getattr(F, name)(*_doubles(x), kernel, **how, **more).numpy()
        _check(cpu, partial(getattr(ops, name), kernel_size=kernel, **how, **more), [x], expected)

    size = _pair(rng, 1, 30) if seed % 5 else (x.shape[2] * 2, x.shape[3] * (1 + seed % 3))
    mode = [("nearest",), ("bilinear", False), ("bilinear", True)][seed % 3]
    expected = F.interpolate(*_doubles(x), size, None, *mode).numpy()
    _check(cpu, lambda x: ops.resize(x, size, *mode), [x], expected)


def test_a_block_fuses_and_its_image_is_never_transposed_between_layers(cpu):
    x, weight, gains = random((1, 24, 9, 9)), random((24, 24, 3, 3), seed=1), random((24, 1, 1))

    def block(x, lib=ops, weight=weight, gains=gains):
        first = lib.relu(lib.conv2d(x, weight, padding=1))
        gated = lib.silu(lib.conv2d(first, weight, padding=1) * gains)
        return lib.relu(first + lib.conv2d(gated, weight, padding=1))

    wide, *constants = _doubles(x, weight, gains)
    _check(cpu, block, [x], block(wide, F, *constants).numpy())
    compiled = cpu.compile(block)
    assert "conv2d + add + clip" in compiled.explain(x)
    steps = compiled._traced([x]).program.executable.program.steps
    assert [step.kernel.name for step in steps].count("convert") == 2


def test_programs_for_several_shapes_share_a_packed_weight(cpu):
    weight = random((64, 64, 3, 3))
    layer = cpu.compile(lambda x: ops.conv2d(x, weight))
    layer(random((1, 64, 3, 3)))
    before = cpu.stats.bytes_allocated
    layer(random((1, 64, 3, 4)))
    assert cpu.stats.bytes_allocated - before < weight.nbytes / 2


def test_wrong_layers_are_named():
    x, weight = random((1, 4, 5, 5)), random((6, 4, 3, 3))
    for call, kind, words in [
        (lambda: ops.conv2d(x[0], weight), ValueError, "batch, channels"),
        (lambda: ops.conv2d(x, weight, groups=2), ValueError, "takes 8 channels"),
        (lambda: ops.conv2d(x, weight, weight[0, 0, 0]), ValueError, "bias"),
        (lambda: ops.conv2d(x, weight, dilation=3), ValueError, "larger than the image"),
        (lambda: ops.conv2d(x, weight, stride=0), ValueError, "stride"),
        (lambda: ops.conv2d(x, weight.astype(np.int8)), TypeError, "floats, or int8"),
        (lambda: ops.max_pool2d(x, 2.5), TypeError, "kernel"),
        (lambda: ops.resize(x, 9, "cubic"), ValueError, "mode"),
    ]:
        with pytest.raises(kind, match=words):
            call()
