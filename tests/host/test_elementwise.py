"""Each element-wise kernel against its NumPy twin."""

import math

import numpy as np
import pytest
from support import chains
from support.chains import saturated, wide
from support.numbers import random

from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

ROWS, WIDTH = 9, 77
X = 5 * random((ROWS, WIDTH))
MATRIX = {"x_stride": 4 * WIDTH, "rows": ROWS, "width": WIDTH}


def run(kernel, shape=X.shape, dtype=np.float32, **fields):
    out = np.empty(shape, dtype)
    Call(kernel, out=out, **fields).run()
    return out


@pytest.mark.parametrize(
    ("number", "twin"), [*enumerate([np.add, np.multiply, np.subtract, np.divide])]
)
def test_combine(number, twin):
    y = random((WIDTH,))
    y[:3] = 0, np.inf, np.nan
    fields = {"x": X, "x_step": 4, "y": y, "operation": number, **MATRIX}
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run("combine", y_step=4, **fields), twin(X, y))
        np.testing.assert_array_equal(run("combine", y_stride=4, **fields), twin(X, y[:ROWS, None]))


@pytest.mark.parametrize(
    ("number", "twin"),
    [(4, lambda x: np.maximum(x, 0)), (5, lambda x: np.exp(-np.logaddexp(0, -x))), (6, np.tanh)],
)
def test_activations_are_accurate_in_the_tails_and_near_zero(number, twin):
    sizes = [*np.geomspace(1e-45, 3e38, 2000), *np.linspace(0, 110, 5000), np.inf, np.nan]
    x = np.float32([sizes, np.negative(sizes)])
    result = run("activate", x.shape, x=x, function=number, count=x.size)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result, twin(wide(x)), rtol=4e-7, atol=2e-45)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
def test_a_negative_gain_subtracts(dtype):
    x = np.array([np.iinfo(dtype).min, -1, 0, 5, np.iinfo(dtype).max], dtype)
    fields = {"x": x, "x_stride": x.itemsize, "y": x, "y_step": 1, "rows": 5, "width": 5}
    fields |= {"type": Precision.of(dtype), "gains": np.int64([(1, 0), (-1, 0), (1, 0)])}
    result = run("combine_integers", (5, 5), dtype, **fields)
    assert (result == saturated(wide(x)[:, None] - wide(x), dtype)).all()


@pytest.mark.parametrize(
    ("number", "twin"), [(0, chains.silu), (1, chains.gelu), (2, lambda x: np.exp(wide(x) - 2))]
)
def test_activate(number, twin):
    result = run("activate", x=X, function=number, bound=2, count=X.size)
    np.testing.assert_allclose(result, twin(X), rtol=2e-6, atol=1e-6)


def test_gelu_follows_its_lower_tail():
    x = np.linspace(-12, 12, X.size, dtype=np.float32).reshape(X.shape)
    wanted = wide(x) * np.vectorize(math.erfc)(wide(x) / -math.sqrt(2)) / 2
    np.testing.assert_allclose(run("activate", x=x, function=1, count=x.size), wanted, rtol=1e-5)


def test_rsqrt_and_interpolate():
    result = run("activate", x=np.abs(X), function=3, count=X.size)
    np.testing.assert_allclose(result, np.abs(X) ** -0.5, rtol=1e-6)
    points, values = np.array([-3, -0.3, -0.2, 0, 0.1, 2, 7]), wide(random((7,)))
    fields = {"points": points, "values": values, "point_count": 7, "count": X.size}
    result = run("interpolate", x=X, index=np.int32([0, 1, 5, 5, 5]), parts=4, **fields)
    np.testing.assert_allclose(result, np.interp(X, points, values), atol=1e-6)


@pytest.mark.parametrize(("number", "twin"), [(0, lambda x: x / (1 + np.exp(-x))), (2, np.exp)])
def test_exponentials_reach_the_ends_of_float32(number, twin):
    x = np.linspace(-110, 88.72, X.size, dtype=np.float32).reshape(X.shape)
    result = run("activate", x=x, function=number, count=x.size)
    np.testing.assert_allclose(result, twin(wide(x)), rtol=2e-6, atol=2e-45)


def test_row_max_and_softmax():
    np.testing.assert_allclose(run("row_softmax", x=X, **MATRIX), chains.softmax(X), atol=1e-6)
    x = X.copy()
    x[2, 40] = np.nan
    np.testing.assert_array_equal(run("row_max", ROWS, x=x, **MATRIX), x.max(-1))


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_integer_kernels(dtype):
    x, y = random(X.shape, dtype, 1), random(X.shape, dtype, 2)
    common = {"dtype": dtype, "x": x, "type": Precision.of(dtype)}
    rows = MATRIX | {"x_stride": x.strides[0]}
    pair = {"x_step": 1, "y": y, "y_stride": y.strides[0], "y_step": 1}
    pair["gains"] = np.array([(3, 1), (5, 2), (3, 2)], np.int64)
    left, right = np.rint(x * 1.5), np.rint(y * 1.25)
    for multiplies, exact in enumerate((left + right, left * right)):
        result = run("combine_integers", multiplies=multiplies, **common, **rows, **pair)
        assert (result == saturated(exact * 0.75, dtype)).all()
    assert (run("row_max_integers", ROWS, **common, **rows) == x.max(-1)).all()

    gain = {"multiplier": 5, "shift": 2, "zero_point": -7, "out_type": common["type"]}
    result = run("requantize", count=x.size, **common, **gain)
    assert (result == saturated(np.rint(x * 1.25) - 7, dtype)).all()
    results = random((1 << np.iinfo(dtype).bits,), dtype)
    result = run("translate", results=results, count=x.size, **common)
    assert (result == results[x.astype(int) - np.iinfo(dtype).min]).all()


def test_dequantize_prescale_and_split():
    codes = random(X.shape, np.int8)
    assert (run("dequantize", x=codes, scale=0.25, count=X.size) == codes / 4).all()
    padded = np.hstack([X, np.full((ROWS, 1), 9)])
    powers = 2.0 ** (5 - np.frexp(np.abs(padded).max(-1, keepdims=True))[1])
    assert (
        run("prescale", padded.shape, x=X, last=9, exponent=5, **MATRIX) == padded * powers
    ).all()
    high, low = np.empty_like(X), np.empty_like(X)
    Call("split", x=X, bits=11, high=high, low=low, count=X.size).run()
    assert (high + low == X).all() and (high.astype(np.float16) == high).all()
    assert (np.abs(low) <= np.abs(X) * 2.0**-11).all()


def test_guards():
    fields = {"x": X, "type": Precision.FLOAT32, "low": X.min(), "high": X.max()}
    fields |= {"rows": ROWS, "width": WIDTH}
    Call("check_range", **fields).run()
    for change in ({"low": X.min() + 1}, {"high": 0}, {"tiny": 1e3}, {"x": X * np.float32("nan")}):
        with pytest.raises(PumiceError):
            Call("check_range", **fields | change).run()
    x, divisors = X.copy(), np.arange(1, ROWS + 1, dtype=np.float32)
    Call("divide_rows", x=x, divisors=divisors, floors=divisors, rows=ROWS, width=WIDTH).run()
    assert (x == X / divisors[:, None]).all()
    with pytest.raises(PumiceError):
        Call("divide_rows", x=x, divisors=divisors, floors=divisors + 1, rows=ROWS).run()


def test_each_row_is_judged_alone():
    x = np.float32([[1, -2], [0, 0], [0.25, -0.5]])
    fields = {"x": x, "type": Precision.FLOAT32, "rows": 3, "width": 2, "low": -2, "high": 2}
    least = np.float32([0.125, 9, 9])
    Call("check_range", **fields, tiny=0.5, least=least).run()
    assert least.tolist() == [0.125, 0, 0.5]
    Call("check_range", **fields, operands=least, vanishing=1).run()
    for change in ({"tiny": 0.6}, {"operands": np.float32([1, 0.5, 1]), "vanishing": 1}):
        with pytest.raises(PumiceError):
            Call("check_range", **fields | change).run()


def test_the_peaks_of_a_cube():
    x = np.random.default_rng(0).normal(size=(132, 24)).astype(np.float16)
    x[3, 20], x[129, 0], x[131] = np.nan, -np.inf, np.nan
    cube = np.ascontiguousarray(x.reshape(132, 3, 8).transpose(1, 0, 2))
    peaks = np.full(131, 2, np.float16)
    Call("cube_peaks", cube=cube, height=132, width=24, rows=130, peaks=peaks).run()
    np.testing.assert_array_equal(peaks, [*np.maximum(np.abs(x[:130]).max(1), 2), 2])


def test_equal_bytes():
    Call("check_equal", x=X, expected=X.copy(), size=X.nbytes).run()
    with pytest.raises(PumiceError):
        Call("check_equal", x=X, expected=-X, size=X.nbytes).run()


@pytest.mark.parametrize("crest", [0, -6, -9, 2])
def test_check_range_refuses_a_row_below_its_crest(crest):
    x = np.full((2, 1500), -8, np.float32)
    x[0, 0], x[1, -1] = 3, -6
    limits = {"low": -99, "high": 99, "crest": crest}
    call = Call("check_range", x=x, type=Precision.FLOAT32, rows=2, width=1500, **limits)
    if crest and (x.max(1) < crest).any():
        with pytest.raises(PumiceError, match="code 3"):
            call.run()
    else:
        call.run()
