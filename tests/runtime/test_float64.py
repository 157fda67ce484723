"""Operands and numbers that float32 or float16 would ruin."""

import numpy as np
import pytest

import pumice
from pumice import ops

LARGE = np.float64([[1e9, 1e9 + 1]])


def test_eager_ops_keep_float64():
    assert ops.add(ops.add(LARGE, 1), -LARGE).tolist() == [[1, 1]]
    assert ops.add(1e9 + 1, -(10**9)) == 1
    assert ops.mul(LARGE, 1e-3).dtype == np.float64
    assert ops.row_max(LARGE) == 1e9 + 1
    assert np.allclose(ops.exp(LARGE, bound=1e9), [1, np.e])
    assert np.allclose(ops.softmax(LARGE), np.array([1, np.e]) / (1 + np.e))


def test_float64_is_rounded_only_where_another_op_takes_it(device):
    weight = np.float64([[1, 2], [3, 4]])

    def function(x, y):
        centred = x + -LARGE[0, :1] + np.float32(1)
        return centred @ weight.T + y, centred.T, (x + 1).astype(np.float32), y * LARGE

    product, centred, rounded, mixed = device.compile(function)(LARGE, np.float32([10, 20]))
    assert product.dtype == np.float32 and product.tolist() == [[15, 31]]
    assert centred.dtype == np.float64 and centred.tolist() == [[1], [2]]
    assert rounded.dtype == np.float32 and rounded.tolist() == [[1e9, 1e9]]
    assert mixed.dtype == np.float32 and np.allclose(mixed, [1e10, 2e10])


def test_out_explain_and_submit(device):
    f = device.compile(lambda x: x + -1e9)
    for out in (np.empty((1, 2)), np.empty((1, 2), np.float32), device.empty((1, 2))):
        assert f(LARGE, out=out) is out and np.array_equal(out, [[0, 1]])
    assert f.submit(LARGE).result().tolist() == [[0, 1]]
    assert "CPU: by NumPy" in f.explain(LARGE)
    assert not np.shares_memory(device.compile(lambda x: x.T)(LARGE), LARGE)


def test_a_forced_placement_stays_on_the_npu():
    with pumice.open("emulator") as npu:
        assert npu.compile(lambda x: x + 1, place="npu")(np.ones(4)).tolist() == [2] * 4
        assert npu.stats.submits


def test_a_factor_too_small_for_float16_keeps_its_digits(device):
    x = np.float16([60000])
    result = device.compile(lambda x: 1e-8 * x + 1e-12)(x)
    assert result.dtype == np.float16 and result == np.float16(6e-4)


@pytest.mark.parametrize("number", [1e-50, 10**400])
def test_a_number_that_float32_cannot_hold_is_refused(number):
    with pytest.raises(ValueError, match="can't hold"):
        ops.mul(np.float32([1e30]), number)
