from functools import partial

import numpy as np
import pytest
from support.chains import disable, enable, on_npu, saturated, wide
from support.numbers import BFLOAT16, error, product, random

import pumice
from pumice import ops
from pumice.compiler.tasks.matmul import Layout, Matrix, convolution
from pumice.host.types import Precision
from pumice.isa.registers import DPU

SHAPES = [(), (1,), (5, 37), (2, 3, 64), (300, 200)]


def everywhere(device, function, *arguments, submits=1):
    """The NPU's result, which the other placements must equal."""
    result = on_npu(device, function, *arguments, submits=submits)
    for place in ("auto", "cpu"):
        other = device.compile(function, place=place)(*arguments)
        assert other.dtype == result.dtype
        np.testing.assert_array_equal(other, result)
    return result


@pytest.mark.parametrize("shape", SHAPES)
def test_fp16_add_and_mul_are_correctly_rounded(npu, shape):
    a, b = (np.asarray(30 * random(shape, np.float16, seed)) for seed in (1, 2))
    total, times = everywhere(npu, ops.add, a, b), everywhere(npu, ops.mul, a, b)
    np.testing.assert_array_equal(total, (wide(a) + wide(b)).astype(np.float16))
    np.testing.assert_array_equal(times, (wide(a) * wide(b)).astype(np.float16))


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("shape", SHAPES[2:])
def test_integer_add_and_mul_are_exact(full, dtype, shape):
    a, b = random(shape, dtype, 1), random(shape, dtype, 2)
    small = b >> np.iinfo(dtype).bits - 3
    assert (everywhere(full, ops.add, a, b) == saturated(wide(a) + b, dtype)).all()
    assert (everywhere(full, ops.mul, a, small) == saturated(wide(a) * small, dtype)).all()
    step = 2.0 ** (1 - np.iinfo(dtype).bits)
    scaled = everywhere(full, lambda a, b: ops.mul(a, b, scale=step), a, b)
    assert (scaled == saturated(wide(a) * b * step, dtype)).all()


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize(
    "scales", [(0.02, 0.031, 0.043), (1, 1e-5, 0.7), (0.9, 37.1, 41), (9, 8, 1)]
)
def test_add_with_unequal_scales(full, within, dtype, scales):
    a, b = random((100, 200), dtype, 1), random((100, 200), dtype, 2)
    named = dict(zip(("a_scale", "b_scale", "out_scale"), scales, strict=True))
    result = everywhere(full, lambda a, b: ops.add(a, b, **named), a, b)
    exact = (wide(a) * scales[0] + wide(b) * scales[1]) / scales[2]
    within(np.abs(result - np.clip(exact, np.iinfo(dtype).min, np.iinfo(dtype).max)).max(), 1)


@pytest.mark.parametrize("rows", [8191, 8192, 8193, 34560])
def test_rows_past_a_size_field(full, rows):
    for dtype in (np.float16, np.int8):
        a, b = random((rows, 16), dtype, 1), random((rows, 16), dtype, 2)
        everywhere(full, ops.add, a, b)
    everywhere(full, ops.scale, a, b[0] >> 6)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float16])
@pytest.mark.parametrize("shape", [(1, 16), (7, 50), (2, 35, 2100)])
def test_per_channel_scale(full, dtype, shape):
    x, vector = random(shape, dtype), random(shape[-1:], dtype)
    if dtype is np.float16:
        expected = (wide(x) * wide(vector)).astype(dtype)
    else:
        vector %= 5
        expected = saturated(wide(x) * vector, dtype)
    submits = 2 if dtype is np.int16 and shape[-1] > 2048 else 1  # int16's tasks are never linked
    np.testing.assert_array_equal(everywhere(full, ops.scale, x, vector, submits=submits), expected)


@pytest.mark.parametrize("other", [(), (40,), (6, 1), (3, 1, 40), (2, 1, 1, 1)])
def test_broadcasts_and_views(npu, other):
    a, b = random((3, 40, 12), np.float16).transpose(0, 2, 1)[:, ::-2], random(other, np.float16)
    np.testing.assert_array_equal(everywhere(npu, ops.add, a, b), a + b)
    np.testing.assert_array_equal(everywhere(npu, ops.mul, b, a), b * a)
    np.testing.assert_array_equal(everywhere(npu, lambda a: 3 * a + 0.5, a), 3 * a + 0.5)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
@pytest.mark.parametrize("width", [1, 16, 100, 96, 4096])
def test_row_max_is_exact(full, dtype, width):
    x = random((3, 7, width), dtype)
    x[0] = -np.abs(x[0] // 2) - 1  # below the zeros that pad a row
    submits = 2 if dtype is np.int8 and width == 4096 else 1  # of over 512 tasks
    np.testing.assert_array_equal(everywhere(full, ops.row_max, x, submits=submits), x.max(-1))


@pytest.mark.parametrize(("dtype", "scale"), [(np.int8, 1 / 900.7), (np.int16, 0.317)])
@pytest.mark.parametrize("shape", [(1, 512, 64), (37, 100, 70), (300, 1024, 200)])
def test_requantize_is_part_of_its_matmul(full, within, dtype, scale, shape):
    a, b = random(shape[:2], np.int8), random(shape[1:], np.int8)
    weight = full.pack(b)

    def function(a):
        return ops.requantize(a @ weight, scale, dtype=dtype, zero_point=-3)

    result = everywhere(full, function, a)
    within(np.abs(result - saturated(product(a, b) * scale - 3, dtype)).max(), 1)
    assert "elementwise" not in full.compile(function, place="npu").explain(a)


@pytest.mark.parametrize("types", [(np.int8, np.int8), (np.int8, np.int16), (np.int16, np.int16)])
def test_requantize_on_its_own(full, within, types):
    x = random((9, 75), types[0])
    result = everywhere(full, lambda x: ops.requantize(x, 0.77, dtype=types[1], zero_point=5), x)
    within(np.abs(result - saturated(wide(x) * 0.77 + 5, types[1])).max(), 1)


def test_an_int32_bias_joins_the_matmul(full):
    a, b = random((20, 96), np.int8), random((96, 50), np.int8)
    bias = 300 * random((50,), np.int16).astype(np.int32)
    assert (everywhere(full, lambda a: a @ b + bias, a) == product(a, b) + bias).all()
    everywhere(full, lambda a: ops.requantize(a @ b + bias, 1e-5), a)


def test_the_defaults_of_each_driver(npu):
    i8, i16, f16 = (random((4, 64), dtype) for dtype in (np.int8, np.int16, np.float16))
    table = {"in_scale": 0.1, "out_scale": 0.1}

    def behind_product(a, dtype):
        return ops.silu(ops.requantize(a @ i8.T, 0.01, dtype=dtype), **table)

    under_rknpu = [
        lambda: on_npu(npu, ops.add, i8, i8),
        lambda: on_npu(npu, ops.mul, i8, i8),
        lambda: on_npu(npu, ops.scale, i16, i16[0]),
        lambda: on_npu(npu, partial(behind_product, dtype=np.int8), i8, submits=2),
        lambda: on_npu(npu, partial(behind_product, dtype=np.int16), i8, submits=2),
    ]
    opt_in = [
        lambda: on_npu(npu, ops.add, i16, i16),
        lambda: on_npu(npu, ops.mul, i16, i16),
        lambda: on_npu(npu, lambda x: ops.exp(x, **table), i16),
        lambda: on_npu(npu, lambda x: ops.silu(x, **table), i8),
    ]
    on_npu(npu, ops.scale, f16, f16[0])
    for call in under_rknpu if npu.name == "emulator" else ():
        call()
    for call in opt_in + (under_rknpu if npu.name != "emulator" else []):
        with pytest.raises(pumice.PlacementError, match=r"opt-in.*pumice selftest"):
            call()
    assert "CPU: elementwise.int16 is opt-in" in npu.compile(ops.add).explain(i16, i16)


def test_a_failed_family_falls_back_to_another(npu):
    x = random((4, 64), np.float16)
    disable(npu, "elementwise.float16")
    np.testing.assert_array_equal(on_npu(npu, ops.add, x, x), x + x)
    disable(npu, "fused.operand")
    with pytest.raises(pumice.PlacementError, match="failed this board's self-test"):
        on_npu(npu, ops.add, x, x)


def test_small_ops_lose_to_the_cpu(npu):
    for dtype in (np.int8, np.float16):
        x = random((4, 64), dtype)
        assert "CPU: predicted" in enable(npu).compile(ops.add).explain(x, x)
    assert "never does unasked" in npu.compile(ops.silu).explain(x)
    assert npu.stats.submits == 0


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_wider_floats_go_through_fp16(npu, dtype):
    a, b = random((5, 70), dtype, 1), random((5, 70), dtype, 2)
    result = on_npu(npu, lambda a, b: a * b + a, a, b)
    assert result.dtype == dtype
    assert error(result, wide(a) * wide(b) + wide(a)) < (2e-3 if dtype is np.float32 else 8e-3)


@pytest.mark.parametrize(
    ("factor", "problem"),
    [(1e6, "outside"), (np.nan, "NaN"), (1e3, "overflowed"), (1e-9, "fp16 would lose")],
)
def test_what_fp16_cannot_hold_raises(npu, factor, problem):
    x, square = random((5, 70)), npu.compile(lambda x: x * x, place="npu")
    with pytest.raises(pumice.PumiceError, match=problem):
        square(x * np.float32(factor))
    assert error(square(x), wide(x) ** 2) < 2e-3


def test_an_fp16_result_overflows_as_in_numpy(npu):
    x = np.array([60000, 1, -60000], np.float16)
    assert on_npu(npu, ops.add, x, x).tolist() == [np.inf, 2, -np.inf]


@pytest.mark.parametrize(("precision", "word"), [(Precision.INT8, 0x124), (Precision.INT16, 0x36E)])
def test_a_narrowed_product_has_the_writer_that_ork_driver_reports(precision, word):
    a, c = Matrix(Precision.INT8, 8, 64, Layout.TALL), Matrix(precision, 8, 64, Layout.ROWS)
    task = convolution(a, c, "rknpu")
    assert task.values[DPU.BS_OW_CFG.offset] == word
