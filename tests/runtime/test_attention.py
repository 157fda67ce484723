"""Paged attention against fp64, on the NPU and on the CPU."""

import numpy as np
import pytest
from support.numbers import error, random

import pumice
from pumice import ops


def reference(q, k, v, causal=True, window=None, soft_cap=None):
    group = q.shape[1] // k.shape[1]
    q, k, v = (x.astype(np.float64).transpose(1, 0, 2) for x in (q, k, v))
    scores = q @ k.repeat(group, 0).transpose(0, 2, 1) / q.shape[2] ** 0.5
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    if window:
        places = np.arange(scores.shape[2])
        scores[:, places[-scores.shape[1] :, None] - places >= window] = -np.inf
    if causal:
        rows, tokens = scores.shape[1:]
        scores[:, ~np.tri(rows, tokens, tokens - rows, bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v.repeat(group, 0)).transpose(1, 0, 2)


def operands(rows, tokens, heads, kv_heads, dim):
    shape = (tokens, kv_heads, dim)
    return random((rows, heads, dim)), random(shape, seed=1), random(shape, seed=2)


@pytest.mark.parametrize("place", ["npu", "cpu"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 8),
        (130, 130, 6, 1, 32),
        (37, 37, 9, 3, 64),
        (301, 530, 4, 2, 40),
        (1, 600, 8, 4, 128),
    ],
)
def test_against_fp64(npu, sizes, causal, place):
    f = npu.compile(lambda q, k, v: ops.attention(q, k, v, causal=causal), place=place)
    q, k, v = operands(*sizes)
    f(v[: len(q), :1].repeat(q.shape[1], 1), v, k)  # leaves other values in the pages
    assert error(f(q, k, v), reference(q, k, v, causal)) < 2e-3
    assert (npu.stats.npu_macs > 0, npu.stats.cpu_macs > 0) == (place == "npu", place == "cpu")


@pytest.mark.parametrize("place", ["npu", "cpu"])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (1, {"window": 130}),
        (3, {"window": 1}),
        (140, {"window": 5}),
        (301, {"window": 257, "soft_cap": 1.5}),
        (9, {"soft_cap": 1.5}),
    ],
)
def test_windows_and_soft_caps(npu, rows, options, place):
    f = npu.compile(lambda q, k, v: ops.attention(q, k, v, **options), place=place)
    q, k, v = operands(rows, 642, 2, 1, 40)
    expected = reference(q, k, v, **options)
    assert error(reference(q, k, v), expected) > 0.1
    if passed := options.get("window") and len(k) - rows + 1 - options["window"]:
        k[:passed], v[: passed // 256 * 256] = np.nan, np.nan
    assert error(f(q, k, v), expected) < 2e-3


@pytest.mark.parametrize(
    "options",
    [{"window": 0}, {"window": 4, "causal": False}, {"soft_cap": 0}, {"window": 4, "bound": 9}],
)
def test_a_wrong_window_or_cap_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pumice.open("cpu").compile(lambda x: ops.attention(x, x, x, **options))(random((2, 1, 8)))


def test_more_queries_than_tokens_without_a_mask(npu):
    f, (q, k, v) = lambda *x: ops.attention(*x, causal=False), operands(300, 5, 2, 2, 32)
    assert error(npu.compile(f, place="npu")(q, k, v), reference(q, k, v, False)) < 2e-3


def test_the_check_sees_a_missing_mask():
    q, k, v = operands(37, 37, 2, 2, 32)
    assert error(reference(q, k, v, causal=False), reference(q, k, v)) > 0.1


@pytest.mark.parametrize("place", ["npu", "cpu"])
def test_huge_scores_and_values_stay_finite_and_right(npu, place):
    q, k, v = (np.round(x * 8) for x in operands(20, 300, 2, 1, 32))
    q, k, v = q * np.float32(2**20), k * np.float32(2**20), v * np.float32(2**60)
    assert error(npu.compile(ops.attention, place=place)(q, k, v), reference(q, k, v)) < 2e-3


def through(cache, f, q, k, v, start, count, rows):
    padded = [np.full((rows, *x.shape[1:]), np.nan, np.float32) for x in (q, k, v)]
    for into, x in zip(padded, (q, k, v), strict=True):
        into[:count] = x[start : start + count]
    with cache.appending(count):
        return f(*padded)[:count]


def cached(device):
    cache = device.kv_cache(2, 2, 32)
    return cache, device.compile(lambda q, k, v: ops.attention(q, k, v, cache=cache[1]))


def test_prefill_and_decode_take_turns_on_one_cache(device):
    (cache, f), (q, k, v) = cached(device), operands(560, 560, 4, 2, 32)
    results = []
    for count in (200, 54, 1, 1, 1, 1, 250, 1, 51):
        results.append(through(cache, f, q, k, v, cache.length, count, 256 if count > 1 else 1))
    assert error(np.concatenate(results), reference(q, k, v)) < 2e-3


def test_rollback_leaves_no_trace(device):
    (cache, f), (q, k, v) = cached(device), operands(300, 300, 4, 2, 32)
    through(cache, f, q, k, v, 0, 250, 256)
    through(cache, f, q, k * np.nan, v * np.inf, 250, 50, 64)
    cache.truncate(240)
    with pytest.raises(KeyError), cache.appending(64):
        f(q[:64], k[:64] * np.nan, v[:64] * np.nan)
        raise KeyError
    assert cache.length == 240
    result = through(cache, f, q, k, v, 240, 20, 64)
    assert error(result, reference(q, k, v)[240:260]) < 2e-3


def test_an_append_syncs_only_the_open_page():
    with pumice.open("emulator", strict=True) as npu:
        (cache, f), (q, k, v) = cached(npu), operands(1100, 1100, 4, 2, 32)
        for start in range(0, 1024, 256):
            through(cache, f, q, k, v, start, 256, 256)
        through(cache, f, q, k, v, 1024, 8, 8)
        npu._context.backend.executor.timeline = events = []
        through(cache, f, q, k, v, 1032, 8, 8)
    page_bytes = 2 * 2 * 2 * 256 * 32
    assert [event.call.counts.bytes_synced for event in events].count(page_bytes) == 1


def test_a_new_row_count_reuses_the_steps_of_every_page(npu):
    (cache, f), (q, k, v) = cached(npu), operands(800, 800, 4, 2, 32)
    for start in range(0, 768, 256):
        through(cache, f, q, k, v, start, 256, 256)
    through(cache, f, q, k, v, 768, 8, 256)
    before = npu.stats.bytes_allocated
    assert error(through(cache, f, q, k, v, 776, 8, 8), reference(q, k, v)[776:784]) < 2e-3
    assert npu.stats.bytes_allocated == before


def test_wrong_uses(npu):
    (cache, f), (q, k, v) = cached(npu), operands(4, 4, 4, 2, 32)
    with pytest.raises(ValueError, match="appending"):
        f(q, k, v)
    with pytest.raises(ValueError, match="4 rows"), cache.appending(5):
        f(q, k, v)
    with pytest.raises(ValueError, match="attention: this cache"):
        f(q, q, q)
    with pytest.raises(ValueError, match="multiple"):
        npu.compile(ops.attention)(q[:, :3], k, v)
    with pytest.raises(ValueError, match="can't keep"):
        cache.truncate(1)


def test_a_second_append_to_a_layer_is_refused(device):
    (cache, f), (q, k, v) = cached(device), operands(4, 4, 4, 2, 32)
    twice = device.compile(lambda q, k, v: f(q, k, v) + f(q, v, k))
    for wrong in (lambda: [f(q, k, v), f(q, v, k)], lambda: twice(q, k, v)):
        with pytest.raises(ValueError, match="layer 1"), cache.appending(4):
            wrong()
        assert cache.length == 0
    with cache.appending(4):  # two sets of queries may share their keys and values
        result = device.compile(lambda q, k, v: f(q, k, v) + f(q * 2, k, v))(q, k, v)
    assert error(result, reference(q, k, v) + reference(q * 2, k, v)) < 2e-3


def test_tokens_that_were_never_written_are_never_read(device):
    (cache, f), (q, k, v) = cached(device), operands(8, 8, 4, 2, 32)
    with cache.appending(3):
        pass
    assert cache.length == 0
    through(cache, f, q, k, v, 0, 4, 4)
    with pytest.raises(ValueError, match="layer 0 of the cache lacks token 0"), cache.appending(4):
        ops.attention(q[4:], k[4:], v[4:], cache=cache[0])
    assert error(through(cache, f, q, k, v, 4, 4, 4), reference(q, k, v)[4:]) < 2e-3
    cache.truncate(0)
    with cache.appending(8):
        results = [ops.attention(q, k, v, cache=cache[layer]) for layer in (0, 1)]
    assert all(error(result, reference(q, k, v)) < 2e-3 for result in results)


def test_a_cache_stays_put_inside_appending(device):
    (cache, f), (q, k, v) = cached(device), operands(8, 8, 4, 2, 32)
    through(cache, f, q, k, v, 0, 4, 4)
    with cache.appending(4):
        for wrong in (lambda: cache.truncate(1), cache.appending(1).__enter__):
            with pytest.raises(ValueError, match="inside its own"):
                wrong()
        assert error(f(q[4:], k[4:], v[4:]), reference(q, k, v)[4:]) < 2e-3


@pytest.mark.parametrize("place", ["npu", "cpu"])
@pytest.mark.parametrize(
    ("q_bias", "k_bias", "channels"),
    [(30, 300, [31]), (300, 4, [0, 63]), (10, 100, slice(None))],
)
def test_large_biases_cost_no_accuracy(npu, place, q_bias, k_bias, channels):
    q, k, v = operands(40, 270, 2, 1, 64)
    q[..., channels] += q_bias
    k[..., channels] += k_bias
    expected = reference(q, k, v)
    assert error(npu.compile(ops.attention, place=place)(q, k, v), expected) < 5e-3
    assert error(reference(q.astype(np.float16), k.astype(np.float16), v), expected) > 1e-2


@pytest.mark.parametrize("place", ["npu", "cpu"])
def test_mixed_magnitudes_within_a_head(npu, place):
    q, k, v = operands(20, 20, 2, 2, 32)
    units = np.float32(10) ** np.linspace(-12, 12, 32, dtype=np.float32)
    result = npu.compile(ops.attention, place=place)(q * units, k / units, v)
    assert error(result, reference(q, k, v)) < 5e-3


@pytest.mark.parametrize("place", ["npu", "cpu"])
def test_nan_reaches_just_the_results_that_it_feeds(npu, place):
    f, (q, k, v) = npu.compile(ops.attention, place=place), operands(24, 24, 2, 2, 32)
    expected, bad = reference(q, k, v), [x.copy() for x in (q, k, v)]
    bad[0][3, 0, 1], bad[1][20, 0, 2], bad[2][8, 1, 5] = np.inf, np.nan, np.nan
    bad[2][23, 0] = 1e30
    expected[3, 0] = expected[20:, 0] = expected[8:, 1, 5] = np.nan
    np.testing.assert_allclose(f(*bad), expected, atol=5e-3)
    assert error(f(q, k, v), reference(q, k, v)) < 2e-3


@pytest.mark.parametrize("rows", [1, 8])
def test_truncating_a_cache_forgets_nan_and_outliers(npu, rows):
    cache, (q, k, v) = npu.kv_cache(1, 1, 32), operands(16, 16, 2, 1, 32)
    f = npu.compile(lambda q, k, v: ops.attention(q, k, v, cache=cache[0]))
    q[..., 4] += 30
    k[..., 4] += 300
    other_k, other_v = k.copy(), v.copy()
    other_k[8:] *= 1.37
    other_v[8, 0, 0] = np.nan
    through(cache, f, q, k, v, 0, 8, 8)
    assert np.isnan(through(cache, f, q, other_k, other_v, 8, rows, rows)[:, :, 0]).all()
    cache.truncate(8)
    result = through(cache, f, q, k, v, 8, rows, rows)
    assert error(result, reference(q, k, v)[8 : 8 + rows]) < 5e-3


@pytest.mark.parametrize(("q_bias", "k_bias"), [(8, 8), (5, 50)])
def test_biases_in_every_dimension(device, q_bias, k_bias):
    q, k, v = operands(40, 300, 2, 1, 128)
    q, k = q + q_bias * random((2, 128), seed=3), k + k_bias * random((128,), seed=4)
    expected = reference(q, k, v)
    assert error(device.compile(ops.attention)(q, k, v), expected) < 1e-2
    assert k_bias < 50 or error(reference(q, k.astype(np.float16), v), expected) > 2e-2
