"""Float products of operands that fp16 alone can't carry: wide ranges, NaN and infinity."""

import numpy as np
import pytest
from support.numbers import BFLOAT16, random

import pumice
from pumice import ops
from pumice.compiler.lower import matmul as lowering

BOUND, FLOOR = 1.5e-3, 1e-40
"""As docs/api.md states them."""


def excess(result, a, b, extra=0):
    """The worst error as a multiple of what the bound allows."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    allowed = BOUND * (np.abs(a) @ np.abs(b) + np.abs(extra)) + FLOOR
    return (np.abs(result - (a @ b + extra)) / allowed).max()


def wide_operands(seed, m=5, k=70, n=21):
    """Operands with extreme exponents, whose terms still fit float32."""
    rng = np.random.default_rng(seed)
    reach = rng.choice([20, 50, 140])

    def exponents(*shape):
        """None, a few outliers, or all over the range."""
        return rng.integers(-reach, reach, shape) * (rng.random(shape) < rng.choice([0, 0.1, 1]))

    along = exponents(k)
    a = exponents(m, 1) + exponents(m, k) + along
    b = exponents(1, n) + exponents(k, n) + rng.choice([-1, -1, 0]) * along[:, None]
    a = np.clip(a, -149, 124)
    b = np.clip(np.minimum(b, 110 - a.max(0)[:, None]), -149, 124)
    dense = rng.choice([0.05, 0.5, 1], 2)
    return [
        np.ldexp(rng.uniform(-2, 2, x.shape) * (rng.random(x.shape) < share), x).astype(np.float32)
        for x, share in zip((a, b), dense, strict=True)
    ]


def test_the_bound_holds_over_all_of_float32(device):
    weight = device.pack(wide_operands(0)[1])
    for seed in range(40 if device.name == "cpu" else 10):
        a, b = wide_operands(seed)
        weight.update(b)
        assert excess(device.matmul(a, b), a, b) <= 1, seed
        assert excess(device.matmul(a, weight), a, b) <= 1, seed
    assert device.name == "cpu" or device.stats.cpu_macs == 0


def test_without_the_check_the_bound_fails(monkeypatch):
    monkeypatch.setattr(lowering._Lowering, "_check", lambda self: None)
    with pumice.open("cpu") as cpu:
        cases = [wide_operands(seed) for seed in range(10)]
        assert sum(excess(cpu.matmul(a, b), a, b) > 10 for a, b in cases) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 3, 1), (3, 5000, 7), (300, 40, 300), (17, 2100, 130)])
def test_the_bound_holds_in_any_shape_and_order(device, shape):
    for seed in range(8):
        a, b = wide_operands(seed, *shape)
        a, b = np.asarray(a, order="CF"[seed % 2]), np.asarray(b, order="CF"[seed // 2 % 2])
        assert excess(device.matmul(a, device.pack(b) if seed // 4 else b), a, b) <= 1, seed


@pytest.mark.parametrize(
    "types", [(np.float32, BFLOAT16), (BFLOAT16, np.float32), (np.float32, np.float16)]
)
def test_the_bound_holds_for_mixed_types(types):
    a, b = np.array([[1.7e12, 0.5, 0.25]]), np.array([[0, 1], [1, 1], [1, 1]])
    a, b = a.astype(types[0]), b.astype(types[1])
    with pumice.open("emulator", strict=True) as npu:
        for left, right in ((a, b), (b.T, a.T)):
            assert excess(npu.matmul(left, right), left, right) <= 1
            assert excess(npu.matmul(left, npu.pack(right)), left, right) <= 1


def test_only_the_matrices_of_a_batch_that_need_passes_get_them(npu):
    a, b = random((3, 5, 70), np.float32), random((3, 70, 21), np.float32)
    npu.matmul(a, b)
    plain = npu.stats.npu_macs
    a[1, :, 0], b[1, 0] = 1.7e12, 1e-12
    npu.matmul(a, b)
    before = npu.stats.npu_macs
    assert excess(npu.matmul(a, b), a, b) <= 1
    assert npu.stats.npu_macs - before == plain + 4 * plain // 3


def test_passes_keep_what_is_fused_around_a_product(device):
    x, gate, bias = random((4, 64), np.float32), random((4, 64), np.float32, 1), np.ones(64, "f")
    scales, b = np.float32([1e15] + [1] * 63), random((64, 64), np.float32, 2)
    b[0] *= 1e-15
    weight = device.pack(b)

    def layers(x, gate, big):
        return ops.rms_norm(x, scales, 0.0) @ weight + bias + x, (ops.silu(gate) * big) @ weight

    normed, gated = device.compile(layers)(x, gate, x * scales)
    assert excess(normed, x / np.sqrt((x * x).mean(1, keepdims=True)) * scales, b, bias + x) <= 1
    assert excess(gated, gate / (1 + np.exp(-gate)) * x * scales, b) <= 1


def test_faint_values_that_matter_nowhere_cost_no_pass(npu):
    """A sharp softmax has them in every row, and padding gives columns of zeros."""
    odds, values = np.exp(20 * random((64, 256), np.float32)), random((256, 64), np.float32, 1)
    values[:, 40:], values[7, :40], odds[:, 7] = 0, 1e-20, 1
    assert (odds.min(1) < 2**-30 * odds.max(1)).all()
    for b in (values, npu.pack(values)):
        before = npu.stats.npu_macs
        assert excess(npu.matmul(odds, b), odds, values) <= 1
        assert npu.stats.npu_macs - before == 64 * 256 * 64


def test_a_saved_weight_keeps_its_faint_values(device, tmp_path):
    a, b = np.float32([[1.7e12, 0.5, 0.25]]), np.float32([[1e-12], [1], [1]])
    pumice.save_weights(tmp_path / "w.pumice", {"w": device.pack(b)})
    weight = pumice.load_weights(tmp_path / "w.pumice", device)["w"]
    assert device.matmul(a, weight).item() == pytest.approx(2.45, rel=BOUND)


def assert_as_ieee(result, a, b):
    with np.errstate(invalid="ignore"):
        expected = (a.astype(np.float64)[..., None] * b.astype(np.float64)[..., None, :, :]).sum(-2)
    assert 0 < np.isfinite(expected).mean() < 1
    np.testing.assert_allclose(result, expected, atol=0.03)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_nan_and_infinity_reach_just_the_results_that_they_feed(npu, dtype):
    good_a, good_b = random((2, 6, 70), dtype), random((2, 70, 40), dtype, 1)
    a, b = good_a.copy(), good_b.copy()
    a[1, 2, 69], a[1, 3, 0], a[1, 4] = np.nan, -np.inf, np.nan
    b[1, 5, 39], b[1, 64, 7], b[1, 0, 1] = np.inf, np.nan, 0
    weight = npu.pack(good_b[1])
    for left, right in ((a, good_b), (good_a, b), (a, b)):
        assert_as_ieee(npu.matmul(left, right), left, right)
        weight.update(right[1])
        assert_as_ieee(npu.matmul(left[1], weight), left[1], right[1])
    weight.update(good_b[1])
    assert np.isfinite(npu.matmul(good_a[1], weight)).all()


def test_nan_passes_through_arrays_that_tasks_use_in_place():
    a, b = random((8, 64), np.float16), random((64, 32), np.float16, 1)
    a[3, 63] = np.nan
    with pumice.open("emulator", strict=True) as npu:
        there, out = npu.asarray(a), npu.empty((8, 32))
        assert "A is read in place" in npu.compile(ops.matmul, "npu").explain(there, b)
        assert_as_ieee(npu.matmul(there, b, out=out).numpy(), a, b)


def test_nan_survives_the_passes(device):
    a, b = random((3, 70), np.float32), random((70, 20), np.float32, 1)
    a[:, 0], b[0], a[1, 5], b[9, 9] = 1e12, 1e-12, np.nan, np.inf
    assert_as_ieee(device.matmul(a, b), a, b)


def test_without_the_check_the_strict_emulator_hides_nan(monkeypatch):
    monkeypatch.setattr(lowering._Lowering, "_check", lambda self: None)
    with pumice.open("emulator", strict=True) as npu:
        assert np.isfinite(npu.matmul(np.float32([[np.nan, 1]]), np.float32([[1], [1]]))).all()
