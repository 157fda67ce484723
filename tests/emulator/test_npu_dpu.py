"""The output stage, against exact arithmetic and figures that were reported from boards."""

import numpy as np
import pytest
from support.bench import Bench
from support.layouts import packed, random_matrix
from support.raw_tasks import (
    BF16,
    FP16,
    FP32,
    INT8,
    INT16,
    INT32,
    changed,
    half_bits,
    laid_out,
    matmul,
    read_back,
    single_bits,
    standalone,
    with_fused_operand,
    with_lookup,
    with_operand,
    with_readers,
    with_table,
    without,
)

from pumice.emulator.npu.core import Refusal
from pumice.host import library
from pumice.host.types import Precision
from pumice.isa.registers import DPU, RDMA

GRID = 32 * (np.arange(1025) - 512)
"""The index at each point of the tables."""


@pytest.fixture(autouse=True, params=sorted({library.INSTRUCTION_SET, "portable"}))
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(library, "INSTRUCTION_SET", request.param)


def rs(x, shift):
    """x / 2**shift, with ties to even, in integers."""
    whole, twice_rest = x >> shift, 2 * (x & (1 << shift) - 1)
    return whole + ((twice_rest > 1 << shift) | (twice_rest == 1 << shift) & (whole & 1 == 1))


def saturated(x, precision):
    limits = np.iinfo(precision.dtype)
    return np.clip(x, limits.min, limits.max)


def operands(precision, shape=(333, 80)):
    return random_matrix(shape, precision, 1), random_matrix(shape, precision, 2)


def wide(*arrays):
    return [x.astype(np.int64) for x in arrays]


def apply(a, words, config=None, b=None, *, build=lambda task: task, warns=()):
    """Runs one standalone task on `a`. An operand with one dimension is per channel."""
    bench, precision = Bench(), Precision.of(a.dtype)
    out = bench.reserve(a.nbytes)
    task = standalone(*a.shape, precision, a=bench.put(laid_out(a)), out=out)
    if b is not None:
        operand = bench.put(b if b.ndim == 1 else laid_out(b))
        task = with_operand(task, config, operand, per_channel=b.ndim == 1)
    bench.run(changed(build(task), words))
    assert [warning.split(": ")[1] for warning in bench.warnings] == list(warns)
    return read_back(bench, out, *a.shape, precision)


def size(precision):
    return precision.bits // 8 << 22


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("precision", "shift"), [(INT8, 21), (INT16, 29)])
def test_integer_multiply(precision, shift, per_channel):
    a, b = operands(precision)
    b = b[0] if per_channel else b
    words = {0x4040: 0x20050, 0x4044: -3, 0x4074: 5, 0x4080: -7, 0x4084: 20001, 0x4088: shift}
    result = apply(a, words, 0x900002C4 | size(precision), b)
    x, y = wide(a, b)
    assert (result == saturated(rs((x - 3) * (y + 5) * 20001, shift) - 7, precision)).all()


@pytest.mark.parametrize("precision", [INT8, INT16])
@pytest.mark.parametrize(
    ("algorithm", "op"), [(0, np.maximum), (1, np.minimum), (2, np.add), (4, np.subtract)]
)
def test_integer_alu_with_unequal_scales(precision, algorithm, op):
    a, b = operands(precision)
    words = {0x4010: precision * 0x24000001 | 1 << 4, 0x4040: 0x20040, 0x4044: 9}
    words |= {0x4048: 16384 << 16 | 1 << 8, 0x4074: -4, 0x4078: 2 << 16 | 21001}
    words |= {0x4080: 2, 0x4084: 17000, 0x4088: 27}
    result = apply(a, words, 0x900002C0 | size(precision) | algorithm << 16, b)
    x, y = wide(a, b)
    inner = op(rs((x + 9) * 16384, 1), rs((y - 4) * 21001, 2))
    assert (result == saturated(rs(inner * 17000, 27) + 2, precision)).all()


def test_a_stale_negative_shift_halves_negative_inputs():
    a = np.array([[-100, 100] * 4], np.int16)
    words = {0x4010: 0x24000011, 0x4040: 0x20040, 0x4048: 1 << 16}
    assert apply(a, words, warns=["unequal-shifts"]).tolist() == [[-50, 100] * 4]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ({0x4088: 1}, [-2, -2, 0, 0, 0, 2, 2, 50]),
        ({0x4088: 1 << 30 | 1}, [-3, -2, -1, 0, 1, 2, 3, 50]),
        ({0x4088: 1, 0x4080: 1}, [-1, -1, 1, 1, 1, 3, 3, 51]),
        ({0x4088: 1 << 31 | 1, 0x4080: 1}, [-2, -1, 0, 0, 1, 2, 3, 50]),
        ({0x4084: 1000}, [-5000, -3000, -1000, 0, 1000, 3000, 5000, 32767]),
        ({0x4040: 0x40040, 0x4044: 1, 0x4048: 2 << 16}, [-12, -8, -4, -2, 0, 4, 8, 198]),
        ({0x4060: 0x40040, 0x4064: 1, 0x4068: 2 << 16}, [-11, -7, -3, -1, 1, 5, 9, 199]),
        ({0x4040: 0x12}, [0, 0, 0, 0, 1, 3, 5, 100]),
        ({0x4060: 0x92, 0x406C: 4}, [0, 0, 0, 0, 1, 3, 4, 4]),
        ({0x4040: 0x62, 0x4048: 3 << 16}, [-15, -9, -3, 0, 1, 3, 5, 100]),
        ({0x4070: 0x582, 0x407C: 2}, [0, 0, 0, 0, 1, 2, 2, 2]),
        ({0x4070: 0x50380}, [5, 3, 1, 0, 1, 3, 5, 100]),
        ({0x4070: 0x60380}, [5, 3, 1, 0, -1, -3, -5, -100]),
        (
            {0x4070: 0x20380, **dict.fromkeys(range(0x4090, 0x40B0, 4), -2)},
            [-7, -5, -3, -2, -1, 1, 3, 98],
        ),
    ],
)
def test_rounding_order_and_rectifiers(words, expected):
    a = np.array([[-5, -3, -1, 0, 1, 3, 5, 100]], np.int16)
    assert apply(a, words).tolist() == [expected]


def test_the_int32_add_is_exact_and_saturates():
    a, b = operands(INT32, (70, 36))
    assert (apply(a, {}, 0x10C203C0, b) == saturated(sum(wide(a, b)), INT32)).all()


FLOAT_OPERATIONS = {
    0x108003C4: np.multiply,
    0x108202C0: np.add,
    0x108402C0: np.subtract,
    0x108002C0: np.maximum,
    0x108102C0: np.minimum,
}


@pytest.mark.parametrize("config", FLOAT_OPERATIONS)
def test_fp16_operations_match_the_cpu_bit_for_bit(config):
    a, b = operands(FP16)
    a[0, :4], b[0, :4] = [60000, 1e-7, 300, -300], [60000, 1e-7, 300, 300]
    with np.errstate(over="ignore"):
        assert apply(a, {}, config, b).tobytes() == FLOAT_OPERATIONS[config](a, b).tobytes()


def test_fp16_divide_and_per_channel_scale():
    a, b = operands(FP16)
    with np.errstate(over="ignore"):
        assert (apply(a, {0x4084: 1, 0x5044: 0x17841}, 0x108303C0, b) == a / b).all()
    assert (apply(a, {}, 0x108003C4, b[0]) == a * b[0]).all()


@pytest.mark.parametrize(("algorithm", "op"), [(7, np.floor), (8, np.ceil)])
def test_floor_and_ceil(algorithm, op):
    a, _ = operands(FP16)
    assert (apply(a, {0x4070: algorithm << 16 | 0x380}) == op(a)).all()


def look_up(a, points, *index, words=(), warns=()):
    def build(task):
        return with_table(with_lookup(task, *index), np.rint(points))

    return apply(a, dict(words), build=build, warns=warns)


def test_any_int8_function_is_exact():
    x = np.arange(-128, 128).reshape(16, 16)
    points = np.random.default_rng(0).integers(-128, 128, 1025)
    assert (look_up(x.astype(np.int8), points, 16384, 0, 8) == points[512 + 2 * x]).all()


def test_int16_interpolates_between_entries():
    x = np.arange(-32768, 32768).reshape(-1, 64)
    points = np.random.default_rng(0).integers(-32768, 32768, 1026)
    entry, part = np.divmod(rs(x, 1) + 16384, 32)
    expected = (points[entry] * (32 - part) + points[entry + 1] * part) // 32
    assert (look_up(x.astype(np.int16), points[:1025], 16384, 0, 15) == expected).all()


def test_slopes_continue_past_the_tables():
    x = np.array([[-30000, -16385, -16384, 0, 16383, 16384, 16392, 30000]], np.int16)
    slopes = {0x4120: 16384, 0x4124: 15, 0x4128: 16384 << 16, 0x412C: 15 << 5}
    inside = np.clip(x.astype(int), -16384, 16384)
    assert (look_up(x, GRID / 2, 1, words=slopes) == inside // 2 + rs(x - inside, 1)).all()
    assert (look_up(x, GRID / 2, 1) == inside // 2).all()


def test_the_lower_slope_stops_at_zero():
    x = np.array([[-16384, -16394, -16404, -16406, -30000, 0, 0, 0]], np.int16)
    result = look_up(x, np.full(1025, 10), 1, words={0x4120: 16384, 0x4124: 15})
    assert result[0, :5].tolist() == [10, 5, 0, 0, 0]


def test_the_vendors_int8_silu_index():
    x = np.arange(-128, 128).reshape(16, 16)
    words = {0x4084: 16384, 0x4088: 21}
    position = look_up(x.astype(np.int8), GRID, 0x411C, 0xFFFF7DC8, 8, words=words)
    assert np.abs(position - 2.035 * (x - 2) / 4).max() < 0.65


def test_the_vendors_int16_silu_index():
    x = np.array([[-32768, 0, 32767, 381] * 2], np.int16)
    index = look_up(x, GRID, 0x7EAE, 0xFF43770A, 17)[0, :4]
    first, centre, last, zero = 512 + rs(index, 5)
    assert (last - first, centre, zero) == (506, 509, 512)


def test_the_vendors_fp16_exp_spans_minus_ten_to_zero():
    x = np.linspace(-10, 0, 4000).astype(np.float16).reshape(-1, 8)
    index = look_up(x, GRID / 8, 0x6A66, 0x467FF000).astype(np.float64) * 8 + 3.5  # rounded down
    assert np.abs(index - (3276 * x.astype(np.float64) + 16380)).max() <= 4.5
    points = np.clip(32768 * np.exp((GRID - 16384) / 3276), 1, 32767)
    assert np.rint(points[-2]) == 32449
    result = look_up(x, points, 0x6A66, 0x467FF000, words={0x4080: 1, 0x4088: 0xF000})
    # The index stops 4 short of the last entry, and fp16 rounds the result.
    assert np.abs(result - np.exp(x.astype(np.float64))).max() < 4.5 / 3276 + 2**-12


@pytest.mark.parametrize(("minus_exp", "spike"), [(15, 4), (13, 16), (11, 64), (10, 128)])
def test_minus_exp_turns_zero_into_the_reported_spikes(minus_exp, spike):
    x = np.array([[0, 1, -1, 2] * 2], np.float16)
    words = {0x4088: minus_exp << 12}
    result = look_up(x, GRID, half_bits(1024), words=words, warns=["minus-exp-underflow"])
    unit = 2.0 ** (10 - minus_exp)
    assert result[0, :4].tolist() == [spike, unit, -unit, 2 * unit]


def test_a_table_outlasts_its_job_under_rknpu_and_for_foreign_programs():
    for foreign, driver in ((True, "rocket"), (False, "rknpu"), (False, "rocket")):
        bench = Bench(foreign=foreign, driver=driver)
        x, scratch, out = np.arange(16, dtype=np.int8)[None], bench.reserve(16), bench.reserve(16)
        load = with_table(standalone(1, 16, INT8, a=scratch, out=scratch), -GRID // 32)
        use = with_lookup(standalone(1, 16, INT8, a=bench.put(x), out=out), 32)
        bench.run(load, use)
        assert (bench.get(out, np.int8, 16) == -x).all()
        if foreign or driver == "rknpu":
            bench.run(changed(use, {0x4020: scratch}))
            assert (bench.get(scratch, np.int8, 16) == -x).all()
            assert ["lut-not-loaded" in line for line in bench.warnings] == [True] * foreign
            bench.core.reset()
        with pytest.raises(Refusal, match="lut-not-loaded"):
            bench.run(use)


def test_a_repeated_lookup_reads_the_table_that_was_loaded_last():
    bench, x = Bench(), np.arange(16, dtype=np.int8)[None]
    scratch, out = bench.reserve(16), bench.reserve(16)
    copy = standalone(1, 16, INT8, a=scratch, out=scratch)
    loads = {sign: bench.run(with_table(copy, sign * GRID // 32))[0] for sign in (1, -1)}
    (use,) = bench.run(with_lookup(standalone(1, 16, INT8, a=bench.put(x), out=out), 32))
    for sign in (1, -1, 1):
        for call in [*loads[sign].calls, *use.calls]:
            call.run()
        assert (bench.get(out, np.int8, 16) == sign * x).all()


# The next three are forms of allbilly/tinygrad, which leaves ERDMA on in all of them.
DRAINED = {0x5034: 0x40000008}


def test_a_comparison_multiplies_by_infinity():
    x = np.array([[-2, -1e-3, 0, 1e-3, 1, 60000, -60000, 0]], np.float16)
    words = {0x4040: 0x40040, 0x4044: 0x33800000, 0x4048: 0x4000 << 16, 0x4070: 0x108002C1}
    words |= {0x4060: 0x40082, 0x4068: 0x7C00 << 16, 0x406C: single_bits(1)}
    assert (apply(x, words | DRAINED, warns=["idle-operand-reader"]) == (x > 0)).all()


def test_minus_exp_turns_nan_into_32800():
    x = np.array([[0, 1, -1, -0.0] * 2], np.float16)
    words = {0x4040: 0x20040, 0x4048: 0x7C00 << 16, 0x4070: 0x108002C1, 0x4088: 1 << 12}
    result = apply(x, words | DRAINED, warns=["idle-operand-reader"])
    assert result[0, :4].tolist() == [32800, 32768, -32768, 32800]


def test_a_table_with_wide_segments_rounds_to_integers():
    x = np.array([[0, 0.4995, 0.5005, 1.6, 5.5, 2999, 16384, 20000]], np.float16)
    words = {0x410C: 0xE0E00, 0x4110: 0, 0x4114: 0x44000000, 0x4118: 0x44000000, 0x411C: 0x44800000}
    points = np.arange(1025) % 2 * 16384
    result = look_up(x, points, half_bits(1), words=words | DRAINED, warns=["idle-operand-reader"])
    assert result.tolist() == [[0, 0, 1, 2, 6, 3000, 16384, 12768]]


def test_short_programs_find_the_registers_that_they_need_after_a_reset():
    a, b = operands(FP16, (4, 8))
    bench = Bench(foreign=True)
    out = bench.reserve(a.nbytes)
    task = standalone(4, 8, a=bench.put(a), out=out)
    divide = changed(with_operand(task, 0x108303C0, bench.put(b)), {0x4084: 1})
    bench.run(without(divide, RDMA.FEATURE_MODE_CFG))
    assert (read_back(bench, out, 4, 8, FP16) == a / b).all()
    bench.core.reset()
    lookup = with_table(with_lookup(task, half_bits(1)), np.full(1025, 7))
    bench.run(without(lookup, DPU.OUT_CVT_SCALE))
    assert (read_back(bench, out, 4, 8, FP16) == 7).all()


def fuse(a, b, out, build):
    """Runs a matmul as `build(bench, task)` changes it."""
    bench, precision = Bench(), Precision.of(a.dtype)
    (m, k), n = a.shape, b.shape[1]
    at = {"a": bench.put(laid_out(a)), "b": bench.put(packed(b, precision))}
    c = bench.reserve(out.nbytes(m * n))
    bench.run(build(bench, matmul(m, k, n, precision, out, **at, c=c)))
    return read_back(bench, c, m, n, out)


@pytest.mark.parametrize(("out", "shift"), [(INT8, 24), (INT16, 17)])
def test_requantisation_with_bias_and_weight_zero_point(out, shift):
    a, b = random_matrix((52, 96), INT8), random_matrix((96, 160), INT8, 1)
    bias = np.random.default_rng(2).integers(-9000, 9000, 160, np.int32)

    def build(bench, task):
        words = {0x4040: 0x20150, 0x501C: 2, 0x5020: bench.put(bias), 0x4054: 0xFFFD}
        words |= {0x4050: task.values[0x4050] - 2, 0x4080: 12, 0x4084: 30000, 0x4088: shift}
        return with_readers(task, words)

    x, w = wide(a, b)
    expected = saturated(rs((x @ (w - 3) + bias) * 30000, shift) + 12, out)
    assert (fuse(a, b, out, build) == expected).all()


def test_a_bf16_product_can_be_rectified_but_not_scaled():
    a, b = random_matrix((8, 64), BF16), random_matrix((64, 32), BF16, 1)
    plain = fuse(a, b, FP32, lambda _, task: task)
    rectified = fuse(a, b, FP32, lambda _, task: changed(task, {0x4040: 0x12}))
    assert plain.min() < 0 and (rectified == np.maximum(plain, 0)).all()
    with pytest.raises(Refusal, match="unmodelled-precision"):
        fuse(a, b, FP32, lambda _, task: changed(task, {0x4040: 0x02}))


def test_an_int16_product_is_exact_in_int32():
    a, b = random_matrix((9, 64), INT16) >> 3, random_matrix((64, 32), INT16, 1) >> 3
    result = fuse(a, b, INT32, lambda _, task: changed(task, {0x104C: 1}))
    assert (result == np.matmul(*wide(a, b))).all()


def test_integer_sums_written_as_fp32_are_rounded():
    a, b = random_matrix((4, 32), INT8), random_matrix((32, 32), INT8, 1)
    result = fuse(a, b, FP32, lambda _, task: changed(task, {0x4084: 3, 0x4088: 2}))
    assert (result == np.rint(np.matmul(*wide(a, b)) * 3 / 4)).all()


@pytest.mark.parametrize("config", FLOAT_OPERATIONS)
def test_both_readers_feed_a_fused_operand(config):
    a, operand = operands(FP16, (44, 160))

    def build(bench, task):
        return with_fused_operand(task, bench.put(laid_out(operand)), config)

    result = fuse(a, np.eye(160, dtype=np.float16), FP16, build)
    assert (result == FLOAT_OPERATIONS[config](a, operand)).all()


def test_a_fused_table_spreads_both_signs_only_with_equal_shifts():
    a = np.linspace(-100, 100, 128).astype(np.float16).reshape(4, 32)

    def positions(shift):
        def build(_, task):
            lookup = with_lookup(task, 0x5639, single_bits(0), shift, negative_shift=0)
            return with_table(lookup, GRID)

        return 512 + fuse(a, np.eye(32, dtype=np.float16), FP32, build) / 32

    spread = 512 + 3.111 * a.astype(np.float64)
    assert np.abs(positions(0) - spread).max() < 0.6
    assert np.abs(positions(17) - np.minimum(spread, 512)).max() < 0.6
