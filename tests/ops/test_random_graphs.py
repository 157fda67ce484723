"""Random graphs give the same answer wherever they run."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chains import enable, wide
from support.daemons import ALL_FAMILIES
from support.marks import slow
from support.numbers import random

import pumice
from pumice import ops


def matrix(x, y):
    return random((x.shape[-1], y.shape[-1]), x.dtype, 3)


def fitted(y, x):
    """y, if it has x's shape."""
    return y if y.shape == x.shape else x


VIEWS = [
    lambda x, y: x[:, min(32, x.shape[1] - 1) :],
    lambda x, y: x[:, x.shape[1] // 3 :],
    lambda x, y: x[::-1],
    lambda x, y: x.T,
]
INTEGER_STEPS = [
    lambda x, y: x + fitted(y, x),
    lambda x, y: ops.add(x, fitted(y, x)[:1], a_scale=0.3, b_scale=0.8),
    lambda x, y: ops.mul(x, fitted(y, x), scale=0.013),
    lambda x, y: ops.scale(x, matrix(y, x)[0], scale=0.01),
    lambda x, y: ops.requantize(x @ matrix(x, y), 0.001, zero_point=2),
    lambda x, y: ops.requantize(x @ fitted(y, x).T, 0.001),
    lambda x, y: ops.requantize(x, 0.6),
    lambda x, y: ops.gelu(x, in_scale=0.02, out_scale=0.02),
    lambda x, y: x + ops.row_max(fitted(y, x)).reshape(-1, 1),
    *VIEWS,
]
# Each step keeps values near 1, and hardly amplifies an error.
FLOAT_STEPS = [
    lambda x, y: (x + fitted(y, x)) * 0.5,
    lambda x, y: x * ops.lut(fitted(y, x), np.tanh, domain=(-6, 6)),
    lambda x, y: ops.scale(x, np.cos(matrix(y, x)[0])),
    lambda x, y: (x @ (matrix(x, y) / x.shape[1] ** 0.5)).astype(x.dtype),
    lambda x, y: (x @ (matrix(x, y) / x.shape[1] ** 0.5) + 0.25).astype(x.dtype),
    lambda x, y: ops.silu(x),
    lambda x, y: ops.gelu(x),
    lambda x, y: ops.exp(x * 0.25, bound=1),
    lambda x, y: ops.rsqrt(x * x + 1),
    lambda x, y: ops.softmax(x),
    lambda x, y: ops.rms_norm(x, np.cos(matrix(y, x)[0]), 1),
    lambda x, y: ops.l2_norm(x, 1),
    lambda x, y: x + ops.row_max(fitted(y, x)).reshape(-1, 1) * -0.5,
    *VIEWS,
]


CASES = [*product(["emulator", "emulator:rocket"], [np.int8, np.float16, np.float32])]
CASES += [slow("daemon", np.int8), ("daemon", np.float16)]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(data=st.data(), rows=st.integers(1, 40), width=st.sampled_from([2, 32, 45, 96]))
def test_npu_auto_and_cpu_agree(strict_daemon, name, dtype, data, rows, width):
    choices = st.sampled_from(INTEGER_STEPS if dtype is np.int8 else FLOAT_STEPS)
    back = st.integers(1, 3)
    steps = data.draw(st.lists(st.tuples(choices, back, back), min_size=2, max_size=8))
    inputs = [random((rows, size), dtype, i) for i, size in enumerate((70, width, width))]

    def function(*arguments):
        values = list(arguments)
        for step, first, second in steps:
            values.append(step(values[-first], values[-second]))
        return values[-1], values[-2], values[3 + len(steps) // 3]

    if name == "daemon":
        npu = strict_daemon("emulator", ALL_FAMILIES).open()
    else:
        npu = enable(pumice.open(name, strict=True))
    with npu:
        expected = npu.compile(function, place="cpu")(*inputs)
        assert npu.stats.tasks == 0
        for place in ("npu", "auto"):
            results = npu.compile(function, place=place)(*inputs)
            for result, wanted in zip(results, expected, strict=True):
                assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
                limit = 0 if dtype is np.int8 else 4e-3 * max(1, np.abs(wanted).max())
                assert np.abs(wide(result) - wanted).max() <= limit
