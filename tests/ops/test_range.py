"""A chain holds floats in fp16. Each row comes out right, or the call raises."""

import numpy as np
import pytest
from support import chains
from support.chains import on_npu, row_error, wide
from support.numbers import product, random

import pumice
from pumice import ops


def ffn(x, gate, up, down):
    return (ops.silu(x @ gate) * (x @ up)) @ down


def right_or_refused(npu, function, reference, *arguments):
    """Whether it ran."""
    try:
        result = npu.compile(function, place="npu")(*arguments)
    except pumice.PumiceError as error:
        assert "fp16" in str(error) or "outside" in str(error)
        return False
    assert row_error(result, reference(*map(wide, arguments))) < 0.02
    return True


def test_an_overflow_before_a_product_raises(npu):
    x, down = 30 * random((8, 256), np.float16), random((512, 256), np.float16) / 64
    gate, up = (random((256, 512), np.float16, seed) for seed in (1, 2))
    with pytest.raises(pumice.PumiceError, match="overflowed"):
        on_npu(npu, ffn, x, gate, up, down)
    assert np.isfinite(on_npu(npu, ffn, x / 30, gate, up, down)).all()


def test_an_overflow_on_its_way_through_element_wise_work_is_never_finite(npu):
    x = np.float16([[300, 1] * 16] * 2)
    try:
        result = on_npu(npu, lambda x: (x * x) * (x * x) + x, x)
    except pumice.PumiceError as error:
        assert "overflowed" in str(error)
    else:
        assert result[0, :2].tolist() == [np.inf, 2]


WEIGHTS = [random(shape, seed=i) for i, shape in enumerate([(64, 128), (64, 128), (128, 64)])]
FUNCTIONS = {
    "double": (lambda x: x * 2.0, None),
    "square": (lambda x: x * x, None),
    "cube": (lambda x: x * x * x, None),
    "silu": (lambda x: ops.silu(x @ WEIGHTS[0]), lambda x: chains.silu(x @ WEIGHTS[0])),
    "tanh": (lambda x: ops.lut(x, np.tanh, domain=(-8, 8)), np.tanh),
    "ffn": (
        lambda x: ffn(x, *WEIGHTS),
        lambda x: product(chains.silu(x @ WEIGHTS[0]) * (x @ WEIGHTS[1]), WEIGHTS[2]),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_small_row_is_right_or_refused_whatever_its_neighbours(npu, name):
    function, reference = FUNCTIONS[name]
    ran = []
    for factor in np.geomspace(1, 1e-10, 21, dtype=np.float32):
        x = random((3, 64)) * np.float32([[1], [factor], [1]])
        ran.append(right_or_refused(npu, function, reference or function, x))
    assert all(ran[:3]) and not ran[-1]


def test_rows_of_zeros_and_columns_of_single_values_are_ordinary(npu):
    x, mask = random((3, 40)) / 100, np.float32([[1], [0], [1]])
    assert not on_npu(npu, ops.mul, x, mask)[1].any()
    assert not on_npu(npu, lambda x, y: x + y * -1, x, x).any()
    column = np.float32([[1], [1e-9], [2]])
    assert np.allclose(on_npu(npu, lambda x: x * 2.0, column), 2 * column, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "domain"), [(np.exp, (-20, 20)), (np.log, (1e-6, 1000)), (np.sqrt, (0, 1e4))]
)
def test_a_curve_that_a_table_cannot_follow_is_refused(npu, function, domain):
    with pytest.raises(pumice.PlacementError, match="can't follow its curve"):
        on_npu(npu, lambda x: ops.lut(x, function, domain=domain), np.float32([5]))


def test_a_table_is_exactly_zero_where_its_curve_is(npu):
    x = np.float16([-60000, -5, -0.5, 0, 2])
    relu = on_npu(npu, lambda x: ops.lut(x, lambda v: np.maximum(v, 0), domain=(-4, 4)), x)
    assert relu.tolist() == [0, 0, 0, 0, 2]
    assert on_npu(npu, ops.silu, x)[0] == 0 == on_npu(npu, ops.softmax, x)[0]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (ops.silu, chains.silu),
        (ops.gelu, chains.gelu),
        (ops.sigmoid, sigmoid),
        (ops.exp, np.exp),
        (lambda x: ops.sigmoid(x) * 1000, lambda x: sigmoid(x) * 1000),
        (lambda x: ops.exp(x) * x * 1000, lambda x: np.exp(x) * x * 1000),
    ],
)
def test_a_row_in_the_tail_of_a_curve_is_right_or_refused(npu, function, reference):
    ran = []
    for centre in (0, -2.5, -4, -5.6, -9, -13, -30):
        x = random((4, 64), np.float32) / 8
        x[2] += centre
        ran.append(right_or_refused(npu, function, reference, x))
    assert all(ran[:2]) and not ran[-1]


def test_a_product_does_not_hide_the_rounding_of_a_table(npu):
    x, b = random((4, 64), np.float32), random((64, 32), np.float32, 1)
    pair = (lambda x: ops.tanh(x) @ b, lambda x: np.tanh(x) @ b)
    assert right_or_refused(npu, *pair, x)
    x[1] *= 1e-3
    assert not right_or_refused(npu, *pair, x)
    x[1] = 0
    assert not npu.compile(pair[0], place="npu")(x)[1].any()
