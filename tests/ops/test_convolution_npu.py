"""Convolutions on the strict emulator, by the default routes and by the self-tested ones."""

from functools import partial

import numpy as np
import pytest
from support.chains import enable
from support.layers import CURVES, coded, convolved, random_convolution, real, rounded
from support.numbers import error
from support.submits import recorded

import pumice
from pumice import ops
from pumice.errors import RangeError
from pumice.graph.interpret import interpret
from pumice.graph.node import make_node
from pumice.isa.geometry import view
from pumice.opset.quantized import Recode
from pumice.runtime.graphs import Graph

BOARDS = [(name, tested) for name in ("emulator", "emulator:rocket") for tested in (False, True)]
SEEDS = [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 400))]


def opened(name, tested=False, **options):
    device = pumice.open(name, strict=True, **options)
    return enable(device) if tested else device


@pytest.fixture(params=BOARDS, ids=lambda board: board[0] + "-tested" * board[1])
def board(request):
    with opened(*request.param) as device:
        yield device


def run(device, function, *arguments, place="npu"):
    """Also shows that the NPU did every MAC."""
    before = device.stats
    result = device.compile(function, place=place, precision="float16")(*arguments)
    assert device.stats.tasks > before.tasks and device.stats.cpu_macs == before.cpu_macs
    return result


def codes(rng, shape):
    return rng.integers(-128, 128, shape, np.int8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_float_layer(seed):
    rng = np.random.default_rng(seed)
    image, weight, options = random_convolution(rng)
    x, b = rng.standard_normal(image, np.float32), rng.standard_normal(weight[0], np.float32)
    w = rng.standard_normal(weight, np.float32) / np.float32(np.prod(weight[1:]) ** 0.5)
    # Auto may find that a layer in groups, or with a weight to pack, is faster on the CPU.
    is_given = seed % 5 == 4
    is_forced = is_given or options["groups"] > 1
    (first, exact_first), (last, exact_last) = (CURVES[n] for n in rng.choice(list(CURVES), 2))
    sums = convolved(x, w, **options) + b[:, None, None]
    other, adds = rng.standard_normal(sums.shape, np.float32), rng.random() < 0.5 and not is_forced
    mix = rng.standard_normal((5, weight[0], 1, 1), np.float32)
    middle = exact_last(exact_first(sums) + other) if adds else exact_first(sums)

    def layers(x, other, given):
        y = first(ops.conv2d(x, given if is_given else w, b, **options))
        y = last(y + other) if adds else y
        return y, ops.conv2d(y, mix)

    with opened(*BOARDS[seed % 4], cores=1 + seed % 3) as device:
        y, z = run(device, layers, x, other, w, place="npu" if is_forced else "auto")
    assert np.abs(y - middle).max() <= 2e-3 * max(np.abs(sums).max(), np.abs(middle).max())
    assert error(z, convolved(y, mix)) < 2e-3 < error(np.roll(z, 1), convolved(y, mix))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_int8_sums_are_exact(seed):
    rng = np.random.default_rng(1000 + seed)
    image, weight, options = random_convolution(rng)
    x, w, b = (
        codes(rng, image),
        codes(rng, weight),
        rng.integers(-(2**30), 2**30, weight[0], np.int32),
    )

    def layer(x, *given):
        return ops.conv2d(x, *given if seed % 3 else (w, b), **options)

    with opened(*BOARDS[seed % 4]) as device:
        assert np.array_equal(
            run(device, layer, x, w, b), convolved(x, w, **options) + b[:, None, None]
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_quantised_layer_is_exact(seed):
    """Scales of few bits are ones that the NPU's multipliers hold, so not even a tie may differ."""
    rng = np.random.default_rng(2000 + seed)
    image, weight, options = random_convolution(rng)
    x, w = codes(rng, image), codes(rng, weight)
    zx, zm, zr, zy = rng.integers(-128, 60, 4).tolist()
    zw = int(rng.integers(-9, 9)) if rng.random() < 0.2 and np.prod(weight[1:]) < 500 else 0
    unit = 2.0 ** -round(12 + np.log2(np.prod(weight[1:])) / 2)
    scales = 2 * unit * rng.choice([1, 2, 3, 4], weight[0] if rng.random() < 0.7 else 1)
    bias = (rng.integers(-2000, 2000, weight[0]) * scales / 4).astype(np.float32)
    (first, exact_first), (last, exact_last) = (CURVES[n] for n in rng.choice(list(CURVES)[:3], 2))
    sums = convolved(
        (x - float(zx)) / 4, (w.T - float(zw)).T * scales[:, None, None, None], **options
    )
    expected = rounded(exact_first(sums + bias[:, None, None]), 2**-5, zm)
    # Auto may find that a layer in groups is faster on the CPU.
    other, adds = codes(rng, sums.shape), rng.random() < 0.7 and options["groups"] == 1
    if zw:  # the CPU can't finish such a layer, so it must need no clamp
        first, expected = CURVES["none"][0], rounded(sums + bias[:, None, None], 2**-5, zm)
    if adds:
        expected = rounded(
            exact_last((expected - zm) / 32 + (other - float(zr)) * 3 / 128), 2**-4, zy
        )

    def layer(x, other):
        y = first(ops.conv2d(real(x, 1 / 4, zx), real(w, scales, zw), bias, **options))
        y = coded(y, 2**-5, zm)
        return coded(last(real(y, 2**-5, zm) + real(other, 3 / 128, zr)), 2**-4, zy) if adds else y

    with opened(*BOARDS[seed % 4], cores=1 + seed % 3) as device:
        got = device.compile(layer, place="auto" if adds else "npu")(x, other)
        assert device.stats.npu_macs and not device.stats.cpu_macs
    assert np.array_equal(got, expected)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def kernels(*shape, seed=1):
    return normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def interpreted(function, *arguments):
    graph = Graph(function, arguments)
    return interpret(graph.outputs, dict(zip(graph.leaves, arguments, strict=True)))


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((1, 32, 90, 70), (32, 32, 3, 3), {"padding": (1, 1, 1, 1)}),  # row bands
        ((1, 32, 90, 100), (32, 32, 1, 1), {}),  # more pixels than one size field holds
        ((1, 64, 90, 70), (64, 1, 3, 3), {"padding": (1, 1, 1, 1), "stride": (2, 2), "groups": 64}),
        ((1, 1300, 4, 5), (40, 1300, 3, 3), {"padding": (1, 1, 1, 1)}),  # slices of the depth
        ((1, 8, 1, 5000), (8, 8, 1, 3), {"padding": (0, 1, 0, 1)}),  # one long line
        ((1, 4, 3, 2100), (4, 4, 3, 3), {}),  # too wide for a task
        ((1, 3, 48, 32), (40, 3, 16, 16), {"stride": (16, 16)}),  # patches
    ],
)
def test_layers_too_large_for_one_task(board, image, weight, options):
    rng = np.random.default_rng(0)
    x, w = codes(rng, image), codes(rng, weight)
    expected = convolved(x, w, **options)
    scale = 2.0 ** round(np.log2(expected.std() / 40))
    got = run(board, lambda x: coded(ops.conv2d(real(x, 1), real(w, 1), **options), scale), x)
    assert np.array_equal(got, rounded(expected, scale))
    halves = w.astype(np.float32) / 128
    got = run(board, lambda x: ops.conv2d(x, halves, **options), x.astype(np.float32) / 128)
    assert error(got, expected / 2**14) < 1e-3


def bottleneck(x, quantised=False):
    """A stem, a max pooling, a split, a residual, a concat, a resizing and an average."""

    def held(y, scale=1 / 32, zero_point=-3):
        return real(coded(y, scale, zero_point), scale, zero_point) if quantised else y

    def layer(x, *shape, seed, **options):
        w, scales = kernels(*shape, seed=seed), np.linspace(0.9, 1.1, shape[0]) / 100
        w = real(np.clip(w * 100, -127, 127).astype(np.int8), scales) if quantised else w
        y = ops.conv2d(x, w, normal(shape[0]) / 4, padding=shape[2] // 2, **options)
        return held(ops.relu(y), 1 / 40, -128)

    y = layer(held(x), 64, 3, 3, 3, seed=1, stride=2)
    y = layer(held(ops.max_pool2d(y, 3, 2, 1), 1 / 40, -128), 128, 64, 1, 1, seed=2)
    a, b = (held(half, 1 / 40, -128) for half in (y[:, :64], y[:, 64:]))
    c = held(b + layer(layer(b, 64, 1, 3, 3, seed=3, groups=64), 64, 64, 1, 1, seed=4))
    y = layer(held(ops.concat([a, b, c], 1), 1 / 40, -128), 40, 192, 3, 3, seed=5)
    return held(ops.resize(y, (12, 18)), 1 / 40, -128), held(ops.avg_pool2d(y, 6))


@pytest.mark.parametrize("quantised", [False, True])
def test_a_network_keeps_its_cubes(board, quantised):
    x = normal(2, 3, 24, 24)
    compiled = board.compile(lambda x: bottleneck(x, quantised), precision="float16")
    for got, expected in zip(
        compiled(x), interpreted(lambda x: bottleneck(x, quantised), x), strict=True
    ):
        assert error(got, expected) < (0.02 if quantised else 2e-3) < error(got[::-1], expected)
    assert compiled.explain(x).count("one network") == 1 and not board.stats.cpu_macs


def random_network(x, seed):
    """Layers, slices, concats, sums and poolings of any earlier images. Odd seeds are in int8."""
    rng, quantised = np.random.default_rng(seed), seed % 2

    def held(y, like=None):
        scale, zero_point = like or (2.0 ** -rng.integers(4, 6), int(rng.choice([-128, -20, 0])))
        y = real(coded(y, scale, zero_point), scale, zero_point) if quantised else y
        return y, (scale, zero_point)

    def layer(x, outputs, taps, groups=1):
        w = codes(rng, (outputs, x.shape[1] // groups, taps, taps))
        scales = rng.choice([2, 3, 4], outputs) * 2.0 ** -round(8 + np.log2(w[0].size) / 2)
        w = real(w, scales) if quantised else (w.T * scales).T.astype(np.float32)
        y = ops.conv2d(x, w, padding=taps // 2, groups=groups)
        return held(CURVES[rng.choice(list(CURVES)[: 4 - quantised])][0](y))

    images = [layer(held(x)[0], 96, 3)]
    for kind in rng.integers(7, size=10):
        picks = [images[-1], *(images[i] for i in rng.integers(len(images), size=2))]
        (a, like), (b, _), _ = (picks[i] for i in rng.permutation(3))
        channels, first = a.shape[1], 32 * int(rng.integers(-(-a.shape[1] // 32)))
        if kind == 0 and channels < 400:
            new = held(ops.concat([y for y, _ in picks[: rng.integers(2, 4)]], 1), picks[0][1])
        elif kind == 1:
            new = held(a[:, first : first + int(rng.choice([20, 32, 64, 96]))], like)
        elif kind == 2:
            new = held(layer(a, b.shape[1], 1)[0] + b)
        elif kind == 3:
            new = held(ops.max_pool2d(a, 3, 1, 1), like)
        elif kind == 4:
            new = layer(a, channels, 3, channels)
        else:
            new = layer(a, int(rng.choice([20, 32, 64, 160])), int(rng.choice([1, 3])))
        images.append(new)
    return tuple(y for y, _ in images[-1::-3])


@pytest.mark.parametrize("seed", SEEDS[:8] + SEEDS[12:200])
def test_a_random_network(seed):
    x, network = normal(1 + seed % 3 // 2, 5, 5, 3 + seed % 5), partial(random_network, seed=seed)
    with opened(*BOARDS[seed // 2 % 4]) as device:
        results = device.compile(network, precision="float16")(x)
        assert not device.stats.cpu_macs
    for got, expected in zip(results, interpreted(network, x), strict=True):
        assert error(got, expected) <= (0 if seed % 2 else 4e-3)


@pytest.mark.parametrize("name", ["emulator", "emulator:rocket"])
def test_aligned_splits_and_concats_take_no_task_and_no_pass(name):
    rng = np.random.default_rng(0)
    w = [codes(rng, shape) for shape in [(64, 32, 3, 3), (32, 32, 1, 1), (32, 96, 1, 1)]]

    def layer(x, number):
        return coded(
            ops.conv2d(real(x, 1), real(w[number], np.arange(len(w[number])) % 2 + 1)), 2048
        )

    def network(x):
        y = layer(x, 0)
        return layer(ops.concat([y[:, :32], y[:, 32:], layer(y[:, 32:], 1)], 1), 2)

    x = codes(rng, (1, 32, 8, 8))
    with opened(name, cores=1) as device:
        compiled = device.compile(network)
        assert np.array_equal(compiled(x), interpreted(network, x)[0])
        assert "CPU)" not in compiled.explain(x) and "3 task(s) in 1 submit(s)" in compiled.explain(
            x
        )


@pytest.mark.parametrize("name", ["emulator", "emulator:rocket"])
def test_a_depthwise_layers_spare_channels_stay_out_of_a_concat(name):
    """It reads and writes 64 channels at a time, of which the last 32 are spare here."""
    rng = np.random.default_rng(0)
    first, each = codes(rng, (160, 32, 1, 1)), codes(rng, (160, 1, 3, 3))

    def ghost(x):
        y = coded(ops.conv2d(real(x, 1), real(first, 1)), 1024)
        z = coded(ops.conv2d(real(y, 1), real(each, 1), padding=1, groups=160), 512)
        return ops.concat([y, z], 1), ops.concat([z, y], 1)

    x = codes(rng, (1, 32, 8, 8))
    with opened(name) as device:
        for got, expected in zip(device.compile(ghost)(x), interpreted(ghost, x), strict=True):
            assert np.array_equal(got, expected)


@pytest.mark.parametrize("seed", range(8))
def test_a_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    groups, (stride, dilation, taps) = (
        1 + seed % 3,
        rng.integers(1, [[5], [3], [5]], (3, 2)).tolist(),
    )
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options |= {"padding": rng.integers(0, 3, 4).tolist(), "output_padding": seed % 2 * 3}
    x, w = codes(rng, (2, 5 * groups, 6, 7)), codes(rng, (5 * groups, 3, *taps))
    b = rng.integers(-99, 99, 3 * groups, np.int32)

    def layer(x, *given):
        return ops.conv_transpose2d(x, *given if seed % 2 else (w, b), **options)

    with opened(*BOARDS[seed % 4]) as device:
        assert np.array_equal(run(device, layer, x, w, b), interpreted(layer, x, w, b)[0])


@pytest.mark.parametrize("seed", SEEDS[:8] + SEEDS[12:200])
def test_a_thin_layer_is_exact_in_halves(seed):
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.choice([8, 16, 24, 32, 40, 96], 2).tolist()
    groups, outputs = (inputs, inputs) if seed % 2 else (1, int(rng.choice([8, 16, 48])))
    taps, stride = rng.choice([1, 2, 3, 3, 5]), int(rng.integers(1, 3))
    before = int(rng.integers(taps - stride + 1)) if taps > stride else 0
    pads = 2 * [before] + 2 * [max(taps - stride - before, 0)]
    options = {"stride": (stride, stride), "padding": pads, "groups": groups}
    x, w = (
        codes(rng, (1 + seed % 3 // 2, inputs, 96, 80)),
        codes(rng, (outputs, inputs // groups, taps, taps)),
    )
    scales, zw = rng.choice([1, 2, 3], outputs) * 2.0**-10, seed % 5 // 4 * 3
    bias = (rng.integers(-999, 999, outputs) * scales).astype(np.float32)
    sums = convolved(x + 9.0, (w - float(zw)) * scales[:, None, None, None], **options)

    def layer(x):
        return coded(ops.conv2d(real(x, 1, -9), real(w, scales, zw), bias, **options), 2, 5)

    with opened(*BOARDS[seed // 2 % 4], cores=1 + seed % 3) as device:
        assert np.array_equal(run(device, layer, x), rounded(sums + bias[:, None, None], 2, 5))
        assert device.stats.npu_macs == sums.size * w[0].size


def test_halves_fill_a_thin_depthwise_layers_tasks():
    x, w = codes(rng := np.random.default_rng(0), (1, 32, 64, 64)), codes(rng, (32, 1, 3, 3))

    def layer(x):
        return coded(ops.conv2d(real(x, 1), real(w, 1), padding=1, groups=32), 512)

    with opened("emulator", cores=1) as device:
        (submit,) = recorded(device, layer, x)[1]
    halves, seam = (view(task).conv for task in submit.tasks)
    assert (halves.depth, halves.height, seam.rows) == (64, 32, 2 * 64)


def silu_of_codes(y):
    table = rounded(CURVES["silu"][1]((np.arange(-128, 128) - 5) / 16), 1 / 20, -120)
    return make_node(Recode(tuple(table.astype(int).tolist())), y)


@pytest.mark.parametrize("name", ["emulator", "emulator:rocket"])
def test_a_self_tested_detectors_neck_is_one_submit(name):
    """Without the self-test, the CPU looks the codes up and repeats the pixels."""
    x, w = codes(rng := np.random.default_rng(0), (2, 64, 5, 7)), codes(rng, (64, 64, 3, 3))

    def layer(x):
        return silu_of_codes(coded(ops.conv2d(real(x, 1), real(w, 2**-16), padding=1), 1 / 16, 5))

    def neck(x):
        return layer(ops.resize(layer(x), (15, 14)))

    for tested in (False, True):
        with opened(name, tested, cores=1) as device:
            compiled = device.compile(neck)
            assert np.array_equal(compiled(x), interpreted(neck, x)[0])
            text = compiled.explain(x)
        assert ("in 1 submit(s)" in text, text.count("(on the CPU)")) == (tested, 3 * (not tested))


@pytest.mark.parametrize("cores", [1, 3])
def test_rknpu_adds_a_residual_behind_a_product_by_default(cores):
    x, w = codes(rng := np.random.default_rng(0), (1, 96, 70, 61)), codes(rng, (96, 96, 3, 3))

    def block(x):
        y = coded(ops.conv2d(real(x, 1), real(w, 2**-16), padding=1), 1 / 16, 5)
        return coded(ops.relu(real(y, 1 / 16, 5) + real(x, 3 / 128, -9)), 1 / 32, -128)

    with opened("emulator", cores=cores) as device:
        result, submits = recorded(device, block, x)
    assert np.array_equal(result, interpreted(block, x)[0])
    kinds = ["".join("c" if view(task).conv else "a" for task in each.tasks) for each in submits]
    assert all(job[0] == "c" and "aa" not in job for job in kinds)
    assert sum("a" in job for job in kinds) == cores


def test_a_face_networks_norms_and_slopes_stay_in_it(board):
    x, (gains, bias, slopes) = normal(2, 40, 6, 7), normal(3, 40, 1, 1, seed=2)

    def block(x, slopes=slopes):
        x = ops.conv2d(x, kernels(40, 40, 1, 1))
        y = ops.conv2d(x * gains + bias, kernels(40, 40, 3, 3), padding=1)
        return ops.conv2d(ops.where(y < 0, y * slopes, y), kernels(40, 40, 1, 1, seed=3)) + x

    compiled = board.compile(block, precision="float16")
    wanted, other = (interpreted(partial(block, slopes=s), x)[0] for s in (slopes, slopes[::-1]))
    assert error(compiled(x), wanted) < 2e-3 < error(compiled(x), other)
    assert "\n2. " not in compiled.explain(x)


def test_dead_channels_keep_their_bias(board):
    rng = np.random.default_rng(0)
    x, w = codes(rng, (1, 32, 6, 6)), codes(rng, (32, 32, 3, 3))
    scales, bias = 1e-3 * 10 ** -np.linspace(0, 8, 32), np.linspace(-90, 90, 32, dtype=np.float32)
    got = run(board, lambda x: coded(ops.conv2d(real(x, 1, 7), real(w, scales), bias), 1.1, 5), x)
    sums = convolved(x - 7.0, w * scales[:, None, None, None]) + bias[:, None, None]
    differences = np.abs(got - rounded(sums, 1.1, 5))
    assert differences.max() <= 1 and differences.mean() < 0.02


@pytest.mark.parametrize(
    ("size", "gain"), [(1e5, 1), (np.nan, 1), (1e-9, 1), (300, 300), (1e-3, 1e-2)]
)
def test_leaving_fp16s_range_is_an_error(board, size, gain):
    first, second = kernels(32, 32, 3, 3) * np.float32(gain), kernels(8, 32, 1, 1)
    compiled = board.compile(
        lambda x: ops.conv2d(ops.relu(ops.conv2d(x, first)), second), place="npu"
    )
    x = normal(2, 32, 6, 6)
    x[1] *= np.float32(size)
    with pytest.raises(RangeError, match="fp16"):
        compiled(x)


def test_auto_rounds_to_fp16_only_if_it_may(board):
    x, w = normal(1, 32, 8, 8), kernels(32, 32, 3, 3)
    assert "never does unasked" in board.compile(lambda x: ops.conv2d(x, w)).explain(x)
    huge = board.compile(lambda x: ops.conv2d(x, w * 1e6), precision="float16")
    assert "outside fp16's range" in huge.explain(x)
    assert error(huge(x), convolved(x, w * 1e6)) < 1e-5


def test_rocket_never_pools_on_the_pooling_unit():
    with opened("emulator:rocket", tested=True) as device:
        compiled = device.compile(lambda x: ops.max_pool2d(x, 2), place="npu")
        with pytest.raises(pumice.PlacementError, match="never sees the pooling unit"):
            compiled(normal(1, 8, 4, 4))
