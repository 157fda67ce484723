"""Resident weights."""

import numpy as np
import pytest
from support.numbers import BFLOAT16, error, product, random

import pumice


@pytest.mark.parametrize(("quant", "tolerance"), [("w8a8", 0.02), ("f16", 1e-3), (None, 1e-3)])
@pytest.mark.parametrize("rows", [1, 200])
def test_one_packing_serves_decode_and_prefill(device, quant, tolerance, rows):
    a, b = random((rows, 2500)), random((2500, 200))
    w = device.pack(b, quant=quant)
    size = w.nbytes
    assert error(device.matmul(a, w), product(a, b)) < tolerance
    assert w.nbytes == size


def test_rotation_spreads_an_outlier():
    a, b = random((8, 512)), random((512, 64))
    a[:, 5], b[5] = 300, b[5] / 300
    step = np.abs(a).max(axis=1, keepdims=True) / 127
    unrotated = error(product(np.round(a / step) * step, b), product(a, b))
    with pumice.open("emulator") as npu:
        assert error(npu.matmul(a, npu.pack(b, quant="w8a8")), product(a, b)) < unrotated / 2


def test_w8a8_gives_the_same_bits_on_every_device():
    a, b = random((37, 5000)), random((5000, 300))
    results = []
    for name in ("emulator", "emulator:rocket", "cpu"):
        with pumice.open(name) as device:
            results.append(device.matmul(a, device.pack(b, quant="w8a8")))
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_update_repacks_in_place(device, dtype):
    a, b, later = (random((64, 64), dtype, seed) for seed in range(3))
    w = device.pack(b)
    device.matmul(a, w)
    allocated = device.stats.bytes_allocated
    w.update(later)
    assert error(device.matmul(a, w), product(a, later)) < 1e-3
    assert device.stats.bytes_allocated == allocated


def test_update_reaches_a_second_packing(npu):
    a, b, later = random((4, 64)), random((64, 32), BFLOAT16), random((64, 32), BFLOAT16, 1)
    w = npu.pack(b)
    npu.matmul(a, w)
    w.update(later)
    assert error(npu.matmul(a, w), product(a, later)) < 1e-3


def test_a_refused_update_loses_nothing(npu):
    a, b = random((4, 64), np.int8), random((64, 32), np.int8)
    w = npu.pack(b)
    with pytest.raises(ValueError, match="shape"):
        w.update(b[1:])
    with pytest.raises(TypeError, match="astype"):
        w.update(b.astype(np.float32))
    assert np.array_equal(npu.matmul(a, w), product(a, b))


@pytest.mark.parametrize("widths", [(64, 32, 40), (5, 7, 300), (320, 32, 32)])
def test_parts_stand_side_by_side(device, widths):
    a, parts = random((3, 96)), [random((96, n), BFLOAT16, n) for n in widths]
    w = device.pack(parts, quant="f16")
    assert error(device.matmul(a, w), product(a, np.hstack(parts))) < 1e-3


def test_a_resident_weight_takes_little_more_than_its_bytes(device):
    before = device.stats.bytes_allocated
    w = device.pack(random((1536, 576), np.int8))
    assert w.nbytes <= device.stats.bytes_allocated - before <= 1.05 * 1536 * 576


def test_dropping_a_weight_frees_it_and_its_programs(device):
    a = random((4, 1024), np.int8)
    device.matmul(a, a.T)
    before = device.stats.bytes_allocated
    w = device.pack(random((1024, 4096), np.int8))
    device.matmul(a, w)
    del w
    assert device.stats.bytes_allocated < before + 100_000


def test_wrong_uses(npu):
    b = random((32, 32))
    with pytest.raises(ValueError, match="quant"):
        npu.pack(b, quant="w4a4")
    with pytest.raises(TypeError, match="floats"):
        npu.pack(b.astype(np.int8), quant="w8a8")
    with pytest.raises(ValueError, match=r"\[K, N\]"):
        npu.pack(b[0])
    with pytest.raises(TypeError, match="right operand"):
        npu.matmul(npu.pack(b), b)
    with pumice.open("emulator") as other, pytest.raises(ValueError, match="another device"):
        npu.matmul(b, other.pack(b))
