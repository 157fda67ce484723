import numpy as np
import pytest
from support import chains
from support.chains import on_npu, wide
from support.numbers import product, random

import pumice
from pumice import ops

EVERY_FP16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = EVERY_FP16[np.isfinite(EVERY_FP16)]

CURVES = {
    "silu": (ops.silu, chains.silu, 8, 8),
    "gelu": (ops.gelu, chains.gelu, 8, 8),
    "exp": (ops.exp, np.exp, 2, 7.5),
    "bounded exp": (lambda x, **s: ops.exp(x, bound=6, **s), lambda v: np.exp(v - 6), 6, 1),
    "rsqrt": (ops.rsqrt, lambda v: np.maximum(v, 1e-30) ** -0.5, 16, 3),
    "tanh": (lambda x, **scales: ops.lut(x, np.tanh, **scales), np.tanh, 4, 1),
}


def integer_errors(device, name, dtype):
    op, reference, in_reach, out_reach = CURVES[name]
    limits = np.iinfo(dtype)
    x = np.arange(limits.min, limits.max + 1).astype(dtype)
    scales = {"in_scale": in_reach / -limits.min, "out_scale": out_reach / limits.max}
    result = on_npu(device, lambda x: op(x, **scales), x, submits=2)
    on_cpu = device.compile(lambda x: op(x, **scales), place="cpu")(x)
    exact = reference(x * scales["in_scale"]) / scales["out_scale"]
    exact = np.clip(exact, limits.min, limits.max)
    assert np.abs(on_cpu - exact).max() <= 0.5001
    assert dtype == np.int16 or (on_cpu == result).all()
    return np.abs(result - exact)


@pytest.mark.parametrize("name", CURVES)
def test_int8_tables(full, within, name):
    within(integer_errors(full, name, np.int8).max(), 2)


@pytest.mark.parametrize("name", CURVES)
def test_int16_tables(full, within, name):
    errors = integer_errors(full, name, np.int16)
    if name == "rsqrt":  # straight segments can't follow it near zero
        errors = errors[32768 + 2048 :]
    # The index drops x's lowest bit, which costs as many steps as the curve is steep.
    within(errors.max(), 4 if name in ("silu", "gelu", "rsqrt") else 8)


def check_activation(within, x, result, reference):
    errors = np.abs(wide(result) - reference(x))
    within(errors[np.abs(x) <= 8].max(), 0.004)
    within((errors / np.maximum(x, 1))[x > 8].max(), 2e-3)
    within(np.abs(result[x < -8]).max(), 0.004)


@pytest.mark.parametrize(
    ("op", "reference", "limit"),
    [
        (ops.relu, lambda v: np.maximum(v, 0), 0),
        (ops.sigmoid, lambda v: (1 + np.tanh(v / 2)) / 2, 5e-4),
        (ops.tanh, np.tanh, 5e-4),
    ],
)
def test_fp16_relu_sigmoid_and_tanh_on_every_value(npu, within, op, reference, limit):
    x = np.random.default_rng(0).permutation(FINITE).reshape(-1, 64)
    within(np.abs(npu.compile(op, place="npu")(x) - reference(wide(x))).max(), limit)


@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_fp16_activations_on_every_value(npu, within, name):
    op, reference = CURVES[name][:2]
    check_activation(within, FINITE, on_npu(npu, op, FINITE), reference)


@pytest.mark.parametrize("name", ["silu", "gelu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_fp16_activations_behind_a_matmul(npu, within, name, dtype):
    op, reference = CURVES[name][:2]
    x, weight = FINITE.reshape(64, -1).T, npu.pack(np.eye(64, dtype=np.float16))

    def function(x):
        return op(x @ weight).astype(dtype)

    check_activation(within, x, on_npu(npu, function, x), reference)


def test_silu_of_sums_that_fp16_must_round(npu, within):
    a, b = random((200, 64), np.float16), random((64, 250), np.float16) / 2
    sums = product(a, b)
    errors = np.abs(on_npu(npu, lambda a: ops.silu(a @ b), a) - chains.silu(sums))
    within(errors[np.abs(sums) <= 8].max(), 0.004)
    within((errors / sums)[sums > 8].max(), 2e-3)


def test_an_activation_of_sums_beyond_fp16_raises(full):
    x, weight = np.full((1, 32), 1000, np.float16), np.full((32, 32), 1000, np.float16)
    with pytest.raises(pumice.PumiceError, match="overflowed"):
        on_npu(full, lambda x: ops.silu(x @ weight), x)


@pytest.mark.parametrize("bound", [0, 7.3, -20])
def test_fp16_exp(npu, within, bound):
    x = FINITE[wide(FINITE) - bound < 11.08]
    result, exact = on_npu(npu, lambda x: ops.exp(x, bound=bound), x), np.exp(wide(x) - bound)
    within((np.abs(result - exact) / np.maximum(exact, 2**-8)).max(), 2e-3)
    assert np.isinf(on_npu(npu, ops.exp, np.float16([12, 60000]))).all()


@pytest.mark.parametrize("bound", [30.3, -1000.1])
def test_exp_takes_the_bound_off_before_it_rounds(npu, within, bound):
    x = (bound - np.linspace(0, 20, 150)).astype(np.float32).reshape(50, 3).T
    exact = np.exp(wide(x) - bound)
    within(np.abs(on_npu(npu, lambda x: ops.exp(x, bound=bound), x) - exact).max(), 2e-3)
    a = np.stack([x.astype(np.float16), x - x.astype(np.float16)], -1).astype(np.float16)
    ones = np.ones((2, 1), np.float16)
    result = on_npu(npu, lambda a: ops.exp(a @ ones, bound=bound), a)
    within(np.abs(result[..., 0] - exact).max(), 2e-3)
    assert on_npu(npu, lambda x: ops.exp(x, bound=1e300), np.array(5, np.float32)) == 0


def test_fp16_rsqrt(npu, within):
    x = FINITE[FINITE >= 2**-14]
    within(np.abs(on_npu(npu, ops.rsqrt, x) * np.sqrt(wide(x)) - 1).max(), 3e-3)
    with pytest.raises(pumice.PumiceError, match=r"rsqrt.*outside"):
        on_npu(npu, ops.rsqrt, np.float16([1, 0]))


@pytest.mark.parametrize(
    ("function", "domain"),
    [(np.tanh, (-5, 5)), (np.log, (0.5, 30)), (np.square, (-200, 100)), (np.sin, (0, 0.01))],
)
def test_a_users_function(npu, within, function, domain):
    exact = function(np.clip(wide(FINITE), *domain))

    def table(x):
        return ops.lut(x, function, domain=domain)

    for result in (on_npu(npu, table, FINITE), npu.compile(table, place="cpu")(FINITE)):
        within(np.abs(result - exact).max() / np.abs(exact).max(), 1.5e-3)


@pytest.mark.parametrize(
    ("domain", "reason"), [((0, 1e-3), "narrower than"), ((1000, 1010), "steps of 0.5")]
)
def test_a_domain_that_a_table_cannot_resolve_is_refused(npu, domain, reason):
    x = np.linspace(*domain, dtype=np.float32)
    with pytest.raises(pumice.PlacementError, match=reason):
        on_npu(npu, lambda x: ops.lut(x, np.sin, domain=domain), x)


def test_a_nan_is_not_lost_in_a_table(npu):
    with pytest.raises(pumice.PumiceError, match="NaN"):
        on_npu(npu, ops.exp, np.float16([1, np.nan]))


def test_an_eager_table_follows_its_function_as_it_is_now(device):
    x, gain = device.asarray(np.float32([1])), [1]

    def curve(v):
        return v * gain[0]

    for gain[0] in (1, 10):
        assert ops.lut(x, curve, domain=(0, 4)) == pytest.approx(gain[0], rel=1e-3)


def test_tables_made_in_a_loop_each_keep_their_own_function(device):
    def function(x):
        results = []
        for gain in (1, 10):
            results.append(ops.lut(x, lambda v: v * gain, domain=(0, 4)))  # noqa: B023
        return results

    assert np.allclose(device.compile(function)(np.float32([1])), [[1], [10]], rtol=1e-3)
