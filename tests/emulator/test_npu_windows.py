"""Convolution and pooling on one core, from register words that no compiler of ours has made."""

import numpy as np
import pytest
from support.bench import Bench
from support.raw_tasks import FP16, FP32, INT8, INT32, changed, with_readers
from support.raw_windows import (
    convolution,
    cube,
    depthwise_weights,
    direct_weights,
    image_at,
    pooling,
    windows,
)

from pumice.isa.disassembly import meaning


def small(rng, shape, precision, most=4):
    """Whole numbers, so that fp16 sums are exact too."""
    most = 128 if precision is INT8 else most
    return rng.integers(-most, most, shape).astype(precision.dtype)


def run(task, features, weights, shape, dtype, bench=None):
    bench = bench or Bench(size=1 << 21)
    out = bench.reserve(4 * int(np.prod(shape)))
    bench.run(changed(task, {0x1070: bench.put(features), 0x1110: bench.put(weights), 0x4020: out}))
    return image_at(bench, out, shape, dtype)


def random_window(rng):
    def two(low, high):
        return tuple(rng.integers(low, high, 2).tolist())

    steps = {"stride": two(1, 4), "dilation": two(1, 3), "pad": two(0, 3)}
    return two(1, 12), two(1, 5), two(1, 7), steps


@pytest.mark.parametrize("seed", range(16))
def test_direct_convolution(seed):
    rng = np.random.default_rng(seed)
    precision, out = (FP16, FP32) if seed % 2 else (INT8, INT32)
    size, taps, outputs, steps = random_window(rng)
    channels, kernels = rng.choice([16, 32, 48, 96]).item(), rng.choice([32, 64]).item()
    x, w = (
        small(rng, (channels, *size), precision),
        small(rng, (kernels, channels, *taps), precision),
    )
    task = convolution(channels, size, kernels, taps, outputs, precision, out, **steps)
    task = changed(task, {0x1184: 0x4200 if precision is FP16 else 0x03030303})
    expected = np.einsum("cyixj,ncij->nyx", windows(x, taps, outputs, **steps, value=3), w)
    assert np.array_equal(
        run(task, cube(x), direct_weights(w), expected.shape, out.dtype), expected
    )


def test_a_convolution_of_many_rows_with_a_weight_zero_point():
    rng = np.random.default_rng(0)
    x, w = small(rng, (32, 40, 30), INT8), small(rng, (32, 32, 3, 3), INT8)
    task = convolution(32, (40, 30), 32, (3, 3), (40, 30), INT8, INT8, pad=(1, 1))
    task = changed(task, {0x4050: 0x124, 0x4054: 0x10000 - 7, 0x4088: 11})
    sums = np.einsum("cyixj,ncij->nyx", windows(x, (3, 3), (40, 30), pad=(1, 1)), w - 7.0)
    expected = np.clip(np.rint(sums / 2048), -128, 127)
    assert np.array_equal(run(task, cube(x), direct_weights(w), sums.shape, np.int8), expected)


@pytest.mark.parametrize("seed", range(8))
def test_depthwise_fp16(seed):
    rng = np.random.default_rng(seed)
    size, taps, outputs, steps = random_window(rng)
    channels = rng.choice([8, 32, 48, 96]).item()
    x, w = small(rng, (channels, *size), FP16), small(rng, (channels, *taps), FP16)
    task = convolution(channels, size, channels, taps, outputs, depthwise=True, **steps)
    expected = np.einsum("cyixj,cij->cyx", windows(x, taps, outputs, **steps), w)
    got = run(changed(task, {0x4054: 0x80}), cube(x), depthwise_weights(w), expected.shape, "f2")
    assert np.array_equal(got, expected)


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("zero_points", ["register", "records"])
def test_a_scale_bias_and_zero_point_for_each_channel(depthwise, zero_points):
    rng, bench, size, taps = np.random.default_rng(1), Bench(), (6, 5), (3, 3)
    x = small(rng, (128, *size), INT8)
    w = small(rng, (128, *taps) if depthwise else (128, 128, *taps), INT8)
    bias, scales = rng.integers(-9999, 9999, 128), rng.integers(1, 32767, 128)
    offsets = rng.integers(-20, 20, 128)
    parts = (bias.astype("i4"), offsets.astype("i2"), scales.astype("i2"))
    records = np.hstack([part.reshape(16, 8).view(np.uint8) for part in parts])
    task = convolution(128, size, 128, taps, size, INT8, INT8, depthwise=depthwise, pad=(1, 1))
    writer, shift = task.values[0x4050] & ~2 | (zero_points == "records"), 8 if depthwise else 11
    words = {0x4040: 0x20140, 0x4048: 14 << 8 | 1, 0x4010: 14 << 4, 0x4050: writer, 0x4054: 5}
    words |= {0x501C: 0xE, 0x5020: bench.put(records), 0x5044: 0x7810 | 6 * depthwise}
    task = with_readers(task, words | {0x4080: -3, 0x4088: shift, 0x1184: 0xF7F7F7F7})
    seen = windows(x, taps, size, pad=(1, 1), value=-9)
    offset = offsets if zero_points == "records" else np.full(128, 5)
    wide = (w.T + offset).T
    sums = np.einsum("cyixj,cij->cyx" if depthwise else "cyixj,ncij->nyx", seen, wide)
    scaled = np.rint((sums.T + bias) * scales / 2**14).T
    expected = np.clip(np.rint(scaled / 2**shift) - 3, -128, 127)
    packed = depthwise_weights(w) if depthwise else direct_weights(w)
    assert np.array_equal(run(task, cube(x), packed, sums.shape, np.int8, bench), expected)
    assert np.unique(expected).size > 100


def test_odd_depthwise_channels_below_32_take_the_second_pad_byte():
    x, w = np.zeros((64, 4, 4), np.int8), np.zeros((64, 3, 3), np.int8)
    w[:, 0, 0] = 1
    task = convolution(64, (4, 4), 64, (3, 3), (4, 4), INT8, depthwise=True, pad=(1, 1))
    got = run(changed(task, {0x1184: 0x0725}), cube(x), depthwise_weights(w), x.shape, np.int8)
    assert got[:, 0, 0].tolist() == [37, 7] * 16 + [37] * 32


@pytest.mark.parametrize(("stride", "taps", "pad"), [(2, 3, 0), (2, 4, 1), (4, 3, 0), (2, 2, 0)])
def test_the_transposed_mode_scatters_each_pixel(stride, taps, pad):
    rng = np.random.default_rng(2)
    x, w = small(rng, (32, 5, 4), FP16), small(rng, (32, 16, taps, taps), FP16)
    whole = np.zeros((16, 4 * stride + taps, 3 * stride + taps))
    for row, column in np.ndindex(5, 4):
        spot = np.s_[
            :, row * stride : row * stride + taps, column * stride : column * stride + taps
        ]
        whole[spot] += np.einsum("c,cnij->nij", x[:, row, column].astype(float), w)
    expected = whole[:, pad : whole.shape[1] - pad, pad : whole.shape[2] - pad]
    pads = (taps - 1 - pad,) * 2
    task = convolution(32, (5, 4), 16, (taps, taps), expected.shape[1:], pad=pads)
    task = changed(task, {0x100C: 0x10120, 0x1014: (stride - 1) * 0x900 | 9})
    flipped = direct_weights(w.transpose(1, 0, 2, 3)[..., ::-1, ::-1])
    assert np.array_equal(run(task, cube(x), flipped, expected.shape, np.float32), expected)


@pytest.mark.parametrize(("precision", "channels"), [(FP16, 3), (FP16, 4), (INT8, 1)])
def test_a_packed_image(precision, channels):
    rng, depth = np.random.default_rng(3), 16 // precision.nbytes(1)
    x, w = small(rng, (channels, 6, 16), precision), small(rng, (32, depth, 3, 3), precision)
    task = convolution(depth, (6, 16), 32, (3, 3), (4, 14), precision)
    words = {0x100C: 0x60000000 | 7 + channels << 12 | precision * 0x90, 0x1044: 96}
    words |= {0x1024: channels - 1 << 16 | depth, 0x107C: 16, 0x1080: 80, 0x1180: 0xFFF}
    pixels = x.transpose(1, 2, 0)
    if precision is INT8:  # Mesa's form, whose converter takes 128 from unsigned bytes
        words |= {0x104C: 14 * 0x410410, 0x1050: 0x4000FF80, 0x1180: 0xFFFF}
        pixels = (pixels.astype(int) + 128).astype(np.uint8)
    expected = np.einsum("cyixj,ncij->nyx", windows(x, (3, 3), (4, 14)), w[:, :channels])
    dtype = np.float32 if precision is FP16 else np.int32
    got = run(changed(task, words), pixels, direct_weights(w), expected.shape, dtype)
    assert np.array_equal(got, expected)


def test_the_vendor_counts_real_channels_modulo_64():
    rng = np.random.default_rng(4)
    x, w = small(rng, (128, 4, 4), FP16), small(rng, (16, 128, 3, 3), FP16)
    task = changed(convolution(128, (4, 4), 16, (3, 3), (2, 2)), {0x1024: 63 << 16 | 128})
    expected = np.einsum("cyixj,ncij->nyx", windows(x, (3, 3), (2, 2)), w)
    assert np.array_equal(run(task, cube(x), direct_weights(w), expected.shape, "f4"), expected)


def pooled(x, precision, taps, stride, pad, method):
    bench = Bench(size=1 << 21)
    task = pooling(len(x), x.shape[1:], taps, stride, pad, method, precision)
    (done,) = bench.run(changed(task, {0x701C: bench.put(cube(x))}))
    assert (done.interrupts, bench.warnings) == (0x400, [])
    outputs = task.values[0x601C] + 1, task.values[0x6018] + 1
    value = [0, -np.inf, np.inf][method]
    seen = windows(x, taps, outputs, stride, pad=pad, value=value)
    return image_at(bench, 0x100000, (len(x), *outputs), x.dtype), seen


@pytest.mark.parametrize("precision", [FP16, INT8])
@pytest.mark.parametrize(("method", "reduce"), [(1, np.max), (2, np.min)])
def test_max_and_min_pooling(precision, method, reduce):
    x = small(np.random.default_rng(5), (48, 9, 11), precision, 2000)
    got, seen = pooled(x, precision, (3, 4), (2, 3), (1, 2), method)
    assert np.array_equal(got, reduce(seen, axis=(2, 4)))


def test_an_fp16_average_counts_its_pads():
    x = small(np.random.default_rng(6), (16, 9, 11), FP16, 100)
    got, seen = pooled(x, FP16, (3, 2), (2, 1), (1, 1), 0)
    np.testing.assert_allclose(got, seen.mean(axis=(2, 4)), rtol=1e-3)


def test_an_int8_averages_ties_go_to_even_only_with_exact_reciprocals():
    x = small(np.random.default_rng(7), (16, 12, 12), INT8)
    got, seen = pooled(x, INT8, (2, 2), (2, 2), (0, 0), 0)
    assert np.array_equal(got, np.rint(seen.mean(axis=(2, 4))))
    got, seen = pooled(x, INT8, (2, 3), (1, 1), (0, 0), 0)
    means = seen.mean(axis=(2, 4))
    assert np.array_equal(got, np.rint(means * (1 - 1e-9)))
    assert not np.array_equal(got, np.rint(means))


def test_each_kind_has_a_line_of_meaning():
    task = convolution(64, (8, 9), 64, (3, 3), (4, 5), depthwise=True, stride=(2, 2), pad=(1, 1))
    assert meaning(task) == (
        "depthwise convolution 3x3 stride 2,2 pad 1,1 from 64x8x9 to 64x4x5 of fp16 cube "
        "in 1+11 banks -> fp16 cube"
    )
    task = pooling(24, (10, 12), (3, 3), (1, 1), (0, 0), 1)
    assert meaning(task) == "max pooling 3x3 from 24x10x12 to 24x8x10 of fp16 cube"
