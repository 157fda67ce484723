"""`Device.matmul` against fp64, in strict mode under both drivers and on the CPU."""

import itertools

import numpy as np
import pytest
from support.numbers import BFLOAT16, INT4, error, product, random

import pumice

TOLERANCES = {INT4: 0, np.int8: 0, np.float16: 1e-5, BFLOAT16: 1e-5, np.float32: 1e-3}


def check(device, a, b, *, packed=False):
    result = device.matmul(a, device.pack(b) if packed else b)
    tolerance = max(TOLERANCES.get(x.dtype.type, 1e-3) for x in (a, b))
    assert result.dtype == (np.float32 if tolerance else np.int32)
    assert error(result, product(a, b)) <= tolerance


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 131, 67), (3, 2309, 97), (401, 37, 19)])
def test_every_type_at_prime_sizes(device, shape, packed, dtype):
    m, k, n = shape
    check(device, random((m, k), dtype), random((k, n), dtype, 1), packed=packed)


def test_the_check_sees_one_wrong_column():
    a, b = random((4, 64), np.float16), random((64, 32), np.float16)
    assert error(product(a, np.roll(b, 1, axis=1)), product(a, b)) > 0.1


def test_all_macs_are_counted_where_they_ran(device):
    device.matmul(random((33, 700), np.int8), random((700, 300), np.int8))
    stats, macs = device.stats, 33 * 700 * 300
    assert (stats.npu_macs, stats.cpu_macs) == ((0, macs) if device.name == "cpu" else (macs, 0))
    assert (stats.submits > 0) == (stats.bytes_synced > 0) == (device.name != "cpu")


@pytest.mark.parametrize("shape", [(0, 5, 3), (4, 0, 3), (4, 5, 0), (0, 0, 0)])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("packed", [False, True])
def test_empty_sizes(device, shape, dtype, packed):
    m, k, n = shape
    check(device, random((m, k), dtype), random((k, n), dtype), packed=packed)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((40,), (40,)),
        ((40,), (40, 9)),
        ((5, 40), (40,)),
        ((2, 3, 5, 40), (40, 9)),
        ((5, 40), (4, 40, 9)),
        ((40,), (2, 40, 9)),
        ((2, 1, 5, 40), (3, 40, 9)),
        ((0, 5, 40), (0, 40, 9)),
    ],
)
@pytest.mark.parametrize("dtype", [INT4, np.int8, np.float16, np.float32])
def test_vectors_and_batches_follow_numpy(device, a, b, dtype):
    check(device, random(a, dtype), random(b, dtype, 1))


@pytest.mark.parametrize("dtype", [INT4, np.int8, np.float16, np.float64])
def test_views(device, dtype):
    a, b = random((70, 70), dtype), random((70, 70), dtype, 1)
    check(device, a.T, b.T)
    check(device, a[::-2, 3:60], b[5:62, ::3])
    check(device, a[:9, ::-1], b[::-1], packed=True)
    check(device, np.broadcast_to(a[0], (6, 70)), np.broadcast_to(b[:, :1], (70, 5)))
    check(device, random((4, 6, 70), dtype).transpose(1, 0, 2), b)


def test_foreign_byte_order_and_lists(npu):
    a, b = random((3, 8)), random((8, 2))
    assert error(npu.matmul(a.astype(">f4"), b.tolist()), product(a, b)) < 1e-3


@pytest.mark.parametrize("pair", [*itertools.permutations([np.float16, BFLOAT16, np.float32], 2)])
@pytest.mark.parametrize("packed", [False, True])
def test_mixed_floats(device, pair, packed):
    check(device, random((5, 70), pair[0]), random((70, 33), pair[1]), packed=packed)


@pytest.mark.parametrize("pair", [(INT4, np.int8), (np.int8, INT4)])
@pytest.mark.parametrize("packed", [False, True])
def test_mixed_integers(device, pair, packed):
    check(device, random((5, 700), pair[0]), random((700, 70), pair[1]), packed=packed)


def test_a_vocabulary_of_columns(device):
    check(device, random((2, 32), np.int8), random((32, 248320), np.int8))


def test_a_vocabulary_of_depth(device):
    check(device, random((2, 248320), np.float16), random((248320, 16), np.float16))


def test_the_deepest_int8_sum_is_exact_and_one_more_is_refused(device):
    a, b = np.full((1, 131072), -128, np.int8), np.full((131072, 2), -128, np.int8)
    assert device.matmul(a[:, 1:], b[1:]).tolist() == [[131071 * 16384] * 2]
    with pytest.raises(ValueError, match="131071"):
        device.matmul(a, b)


def test_int4_does_not_saturate(device):
    a, b = np.full((5, 4096), -8, INT4), np.full((4096, 64), -8, INT4)
    assert (device.matmul(a, b) == 4096 * 64).all()


def test_first_and_later_calls_agree_with_numpy(npu):
    for seed in range(3):
        check(npu, random((1, 32), np.float16, seed), random((32, 16), np.float16, seed))


@pytest.mark.parametrize(("dtype", "m", "k"), [(np.int8, 4, 128), (INT4, 1, 64)])
def test_small_integer_shapes(npu, dtype, m, k):
    check(npu, random((m, k), dtype), random((k, 128), dtype))


@pytest.mark.parametrize(("k", "total"), [(128, 12.796875), (256, 25.59375), (4096, 409.5)])
def test_sums_of_a_tenth_do_not_drift(npu, k, total):
    result = npu.matmul(np.full((2, k), 0.1, np.float16), np.ones((k, 16), np.float16))
    assert (result == total).all()


def test_float_data_is_never_read_as_int8(npu):
    a, b = random((2, 32)), random((32, 25600))
    assert error(npu.matmul(a, npu.pack(b, quant="w8a8")), product(a, b)) < 0.02
    with pytest.raises(TypeError, match="astype"):
        npu.matmul(a, npu.pack(random((32, 25600), np.int8)))


@pytest.mark.parametrize("name", ["emulator", "emulator:rocket"])
def test_all_seven_core_subsets_give_the_same_bits(name):
    a, b = random((512, 64), np.float16), random((64, 16), np.float16)
    results = []
    for count in (1, 2, 3):
        for cores in itertools.combinations(range(3), count):
            with pumice.open(name, cores=cores, strict=True) as npu:
                results.append(npu.matmul(a, b))
    assert error(results[0], product(a, b)) < 1e-5
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(("left", "right"), [(1e6, 1e6), (1e-12, 1e-12), (1e37, 1e-37)])
def test_floats_beyond_fp16s_range(device, left, right):
    check(device, random((5, 90)) * np.float32(left), random((90, 20)) * np.float32(right))


def test_each_row_and_column_keeps_its_own_precision(device):
    scales = np.float32(10) ** np.arange(-8, 8, dtype=np.float32)
    a, b = random((16, 90)), random((90, 16), seed=1)
    result = device.matmul(a * scales[:, None], b * scales) / np.outer(scales, scales)
    assert error(result, product(a, b)) < 1e-3


def test_a_nan_reaches_only_its_own_row(device):
    a, b = random((4, 40)), random((40, 8))
    a[2, 7] = np.nan
    assert np.isnan(device.matmul(a, b)).all(axis=1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.uint8, bool, np.complex64])
def test_other_types_name_the_cast(npu, dtype):
    with pytest.raises(TypeError, match="astype"):
        npu.matmul(np.ones((2, 2), dtype), np.ones((2, 2), dtype))


def test_integer_with_float_names_the_cast(npu):
    with pytest.raises(TypeError, match="astype"):
        npu.matmul(np.ones((2, 2), np.int8), np.ones((2, 2), np.float16))


@pytest.mark.parametrize(("a", "b"), [((2, 3), (4, 5)), ((), (3,)), ((2, 2, 3), (3, 3, 2))])
def test_wrong_shapes(npu, a, b):
    with pytest.raises(ValueError, match="matmul"):
        npu.matmul(np.ones(a, np.float32), np.ones(b, np.float32))


def test_float64_beyond_float32_is_refused(npu):
    with pytest.raises(ValueError, match="range of float32"):
        npu.matmul(np.full((1, 1), 1e300), np.full((1, 1), 1e-300))
