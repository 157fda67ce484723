"""On the CPU, a table follows its curve over the whole domain, or is refused."""

import numpy as np
import pytest

import pumice
from pumice import ops

CURVES = {
    "log": (np.log, 1e-6, 1000),
    "sqrt": (np.sqrt, 0, 1e4),
    "reciprocal": (np.reciprocal, 1e-30, 1e30),
    "exp": (np.exp, -80, 80),
    "decay": (lambda x: np.exp(-x), 0, 1e4),
    "tanh": (np.tanh, -1e6, 1e6),
    "steps": (np.floor, -100, 100),
    "a pole past the end": (lambda x: 1 / (100.001 - x), 0, 100),
    "its own rounding": (lambda x: np.tanh(x).astype(np.float16), -9, 9),
}


@pytest.fixture(scope="module")
def cpu():
    with pumice.open("cpu") as device:
        yield device


def inputs(low, high):
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(-80, 80, 5000)) * rng.choice([-1, 1], 5000)
    x = np.concatenate([rng.uniform(low, high, 2000), sizes, high - np.abs(sizes)]).astype("f")
    return x[(low <= x.astype(np.float64)) & (x.astype(np.float64) <= high)]


@pytest.mark.parametrize("name", CURVES)
def test_a_lut_follows_its_curve(cpu, name):
    function, low, high = CURVES[name]
    x = inputs(low, high)
    result = cpu.compile(lambda x: ops.lut(x, function, domain=(low, high)))(x)
    rtol, atol = (2e-3, 2e-7) if name == "its own rounding" else (3e-4, 1e-44)
    np.testing.assert_allclose(result, function(x.astype(np.float64)), rtol, atol)


def test_even_spacing_would_not_follow_these_curves():
    x, points = inputs(0, 1e4), np.linspace(0, 1e4, 2**14 + 1)
    assert not np.allclose(np.interp(x, points, np.sqrt(points)), np.sqrt(x), 0.5, 1e-2)


def test_a_formula_that_fails_only_right_beside_zero_is_taken(cpu):
    rate = cpu.compile(lambda x: ops.lut(x, lambda v: v / (np.exp(v) - 1), domain=(-1, 1e5)))
    np.testing.assert_allclose(rate(np.float32([0, 1e-30, 1])), [1, 1, 1 / (np.e - 1)], 1e-3)


def test_a_curve_that_no_table_can_follow_is_refused(cpu):
    with pytest.raises(ValueError, match="narrower domain"):
        cpu.compile(lambda x: ops.lut(x, np.sin, domain=(-1e6, 1e6)))(np.float32([1]))


def test_the_daemon_follows_the_curve_too(device):
    x = np.float32([0.001, 0.01, 0.1, 999])
    result = device.compile(lambda x: ops.lut(x, np.log, domain=(1e-6, 1000)))(x)
    np.testing.assert_allclose(result, np.log(x), 3e-4)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (ops.silu, lambda v: v / (1 + np.exp(-v))),
        (ops.exp, np.exp),
        (lambda x, **scales: ops.lut(x, np.sin, **scales), np.sin),
    ],
)
def test_int16_results_are_correctly_rounded(cpu, op, function):
    x, scales = np.arange(-(2**15), 2**15).astype(np.int16), (2**-11, 2**-13)
    result = cpu.compile(lambda x: op(x, in_scale=scales[0], out_scale=scales[1]))(x)
    exact = (function(x * scales[0]) / scales[1]).clip(-(2**15), 2**15 - 1)
    assert np.abs(result - exact).max() <= 0.5001


def test_subnormal_rows_are_normalised(cpu):
    result = cpu.compile(lambda x: ops.l2_norm(x, 0.0))(np.float32([[3e-40, 4e-40], [3, 4]]))
    np.testing.assert_allclose(result, [[0.6, 0.8]] * 2, 1e-4)
