import numpy as np
import pytest
from support import layouts
from support.layouts import LAYOUTS, SCALE, Atoms, random_matrix, table
from support.numbers import error

from pumice.compiler.pages import blank_notes
from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

PAGE = 256


def floats(shape, seed=0):
    return random_matrix(shape, Precision.FLOAT32, seed)


def as_halves(x):
    """The fp16 rows and the scales that stand for x."""
    scales = layouts.scales_of(x, SCALE).astype(np.float32)
    return (x / scales[:, None]).astype(np.float16), scales


class Cache:
    """Random keys and values in pages whose unused parts hold junk."""

    def __init__(self, tokens, kv_heads, head_dim):
        self.depth = -(-head_dim // 32) * 32
        shape = (-(-tokens // PAGE), kv_heads)
        self.keys, self.values = np.full((2, *shape, self.depth * PAGE), np.nan, np.float16)
        self.values[:] = 65504
        self.scales = np.full((*shape, 2, PAGE), np.nan, np.float32)
        self.notes = blank_notes(shape, head_dim)
        self.unsynced = np.zeros((*shape, 1), np.int64)
        parts = (self.keys, self.values, self.scales, self.notes, self.unsynced)
        self.table = np.array([[x[at].ctypes.data for x in parts] for at in np.ndindex(shape)])
        self.table = self.table.reshape(*shape, -1)
        self.pages = np.array([page.ctypes.data for page in self.table])
        self.k, self.v = (floats((tokens, kv_heads + 1, head_dim), seed)[:, 1:] for seed in (1, 2))
        self.v *= np.exp(floats((tokens, 1, 1), 3))
        self.append()

    def fields(self, start, count, is_prompt=True):
        """Those of a batch of one sequence."""
        self.batch = np.zeros((2, 7), np.int64)
        self.batch[0, :5], self.batch[1, 2] = (
            (start, count, 0, is_prompt, self.pages.ctypes.data),
            count,
        )
        return {"batch": np.array([self.batch.ctypes.data]), "kv_heads": self.table.shape[1]}

    def append(self, scale=0.0):
        """Writes every token. Without a `scale` for the scores, no key has outliers."""
        tokens, _, head_dim = self.k.shape
        for start, end in (0, tokens // 3), (tokens // 3, tokens):
            rows = {"k": self.k[start:], "v": self.v[start:], **self.fields(start, end - start)}
            strides = {"k_stride": self.k.strides[0], "v_stride": self.v.strides[0]}
            queries = {"q": rows["k"], "q_stride": self.k.strides[0], "group": 1, "scale": scale}
            Call("kv_append", head_dim=head_dim, **rows, **strides, **queries).run()

    def page(self, page, head):
        """Its keys and its values, each [token, dim]."""
        keys = layouts.unpacked(self.keys[page, head], self.depth, Precision.FLOAT16)
        return keys.T, layouts.unpacked(self.values[page, head], PAGE, Precision.FLOAT16)

    def attention(self, q, count, skip, causal, scale, whole_keys=False, window=0, cap=0):
        """The twin, in float64 on the values that the cache rounds to."""
        out, tokens = np.zeros(q.shape), len(self.k)
        positions = np.arange(tokens - count + skip, tokens)[:, None]
        for head in range(q.shape[1]):
            kv_head = head // (q.shape[1] // self.k.shape[1])
            pairs = (as_halves(x[:, kv_head]) for x in (self.k, self.v))
            k, v = (halves * scales[:, None].astype(np.float64) for halves, scales in pairs)
            k = self.k[:, kv_head].astype(np.float64) if whole_keys else k
            scores = q[: count - skip, head] @ k.T * scale
            scores = cap * np.tanh(scores / cap) if cap else scores
            scores[np.arange(tokens) <= positions - (window or tokens)] = -np.inf
            scores[(np.arange(tokens) > positions) & causal] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[: count - skip, head] = weights @ v / weights.sum(axis=1, keepdims=True)
        return out


def on_cpu(cache, q, count, skip, causal, scale, is_prompt=True, **options):
    out, (rows, heads, head_dim) = np.full(q.shape, np.nan, np.float32), q.shape
    fields = cache.fields(len(cache.k) - count, count, is_prompt) | {"skip": skip, "causal": causal}
    fields |= {"rows": rows, "heads": heads, "head_dim": head_dim, "scale": scale}
    Call("attention", q=q, q_stride=q.strides[0], out=out, **fields, **options).run()
    return out


def by_pages(cache, q, count, skip, causal, scale, window=0, cap=0):
    """Runs the steps between the NPU's products, which NumPy stands in for."""
    out, (rows, heads, head_dim) = np.full(q.shape, np.nan, np.float32), q.shape
    tokens, group = len(cache.k), heads // cache.k.shape[1]
    last, padded_rows = (tokens - 1) // PAGE, group * rows + 3
    state = np.full((padded_rows, 4), np.nan, np.float32)
    both = {"cursor": np.array([tokens - count, count]), "skip": skip, "state": state}
    both |= {"rows": rows, "group": group, "causal": causal, "head_dim": head_dim, "window": window}
    for head, page in np.ndindex(heads // group, last + 1):
        own = slice(head * group, (head + 1) * group)
        queries = q[:, own].transpose(1, 0, 2).reshape(-1, head_dim)
        queries, q_scales = as_halves(layouts.padded(queries, (padded_rows, cache.depth)))
        keys, values = (x.astype(np.float32) for x in cache.page(page, head))
        scores = Atoms.of(LAYOUTS[page % 3], queries @ keys.T)
        weights = Atoms(LAYOUTS[head % 3], padded_rows, PAGE, Precision.FLOAT16)
        fields = {
            "q": np.array([q.ctypes.data, q.strides[0]]),
            "padded_rows": padded_rows,
            "scale": scale,
        }
        fields |= {"q_scales": q_scales, "scores": table(scores), "weights": table(weights)}
        both |= {"page": cache.table[page, head], "number": np.array([page])}
        Call("softmax_page", head=head, cap=cap, **fields, **both).run()
        assert not weights.read()[group * rows :].any()
        products = Atoms.of("cube", weights.read() @ values)
        fields = {"products": table(products), "out": out[:, own], "out_stride": out.strides[0]}
        Call("attend_page", **fields, **both).run()
    return out


@pytest.mark.parametrize(("run", "tolerance"), [(on_cpu, 3e-6), (by_pages, 2e-3)])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("tokens", "count", "skip", "rows", "heads", "kv_heads", "head_dim"),
    [
        (2, 2, 0, 2, 1, 1, 2),
        (523, 1, 0, 1, 9, 3, 64),
        (256, 40, 39, 1, 2, 2, 22),
        (257, 1, 0, 4, 7, 1, 32),
        (130, 4, 0, 4, 2, 2, 80),
        (259, 5, 0, 8, 6, 2, 40),
        (300, 51, 2, 64, 2, 2, 37),
        (200, 200, 0, 200, 6, 2, 32),
        (140, 30, 0, 30, 1, 1, 512),
    ],
)
def test_attention(run, tolerance, causal, tokens, count, skip, rows, heads, kv_heads, head_dim):
    cache, q = Cache(tokens, kv_heads, head_dim), floats((rows, heads + 1, head_dim))[:, 1:]
    q[count - skip :] = np.nan
    scale = 2 / head_dim**0.5
    result = run(cache, q, count, skip, causal, scale)
    assert error(result, cache.attention(q, count, skip, causal, scale)) < tolerance
    assert error(result, cache.attention(q, count, skip, causal, 1.2 * scale)) > tolerance


@pytest.mark.parametrize(("run", "tolerance"), [(on_cpu, 3e-6), (by_pages, 2e-3)])
@pytest.mark.parametrize(("rows", "window", "cap"), [(1, 131, 0), (4, 3, 0.5), (60, 30, 2)])
def test_a_window_and_a_soft_cap(run, tolerance, rows, window, cap):
    cache, arguments = Cache(300, 1, 37), (floats((rows, 2, 37)), rows, 0, True, 0.2)
    result = run(cache, *arguments, window=window, cap=cap)
    assert error(result, cache.attention(*arguments, window=window, cap=cap)) < tolerance
    assert error(result, cache.attention(*arguments, window=window + 1, cap=cap)) > 2e-3


@pytest.mark.parametrize("run", [on_cpu, by_pages])
@pytest.mark.parametrize("rows", [1, 20])
def test_huge_scores_pick_one_token_and_nan_shows(run, rows):
    cache, q = Cache(300, 1, 32), floats((rows, 2, 32)).astype(np.float16).astype(np.float32)
    assert error(run(cache, q, rows, 0, True, 1e20), cache.attention(q, rows, 0, True, 1e20)) < 1e-6
    q[0, 0, 0] = np.nan
    result = run(cache, q, rows, 0, True, 1)
    assert np.isnan(result[0, 0]).all() and np.isnan(result).sum() == 32


@pytest.mark.parametrize("run", [on_cpu, by_pages])
@pytest.mark.parametrize("rows", [1, 20])
def test_the_rounding_of_outliers_is_taken_out_of_the_scores(run, rows):
    cache, q = Cache(300, 2, 37), floats((rows, 4, 37))
    cache.k[:, :, [3, 36]] += 300
    q[:, :, [3, 36]] += 30
    expected = cache.attention(q, rows, 0, True, 0.125, whole_keys=True)
    cache.append(scale=0.125)
    assert error(run(cache, q, rows, 0, True, 0.125), expected) < 3e-3
    cache.append()
    assert error(run(cache, q, rows, 0, True, 0.125), expected) > 3e-2


@pytest.mark.parametrize("run", [on_cpu, by_pages])
def test_a_bad_key_or_value_reaches_only_the_rows_that_see_it(run):
    cache, q = Cache(300, 1, 37), floats((60, 2, 37))
    expected = cache.attention(q, 60, 0, True, 0.2)
    cache.v[250, 0, 36], cache.v[270, 0, 2], cache.k[290, 0, 5] = np.inf, np.nan, -np.inf
    expected[10:, :, 36] = expected[30:, :, 2] = expected[50:] = np.nan
    cache.append()
    np.testing.assert_allclose(run(cache, q, 60, 0, True, 0.2), expected, atol=5e-3)


@pytest.mark.parametrize("rows", [1, 70])
def test_threads_do_not_change_attention(rows, on_any_threads):
    cache, q = Cache(700, 2, 32), floats((rows, 4, 32))
    on_any_threads(lambda: on_cpu(cache, q, rows, 0, True, 0.2))


def test_tokens_are_stored_as_halves_with_a_scale_each():
    cache = Cache(2 * PAGE, 2, 40)
    for page, head, which in np.ndindex(2, 2, 2):
        halves, scales = as_halves((cache.k, cache.v)[which][page * PAGE :, head][:PAGE])
        assert np.array_equal(cache.page(page, head)[which], layouts.padded(halves, (PAGE, 64)))
        assert np.array_equal(cache.scales[page, head, which], scales)
    assert cache.unsynced[:, 0].all()


def test_drafted_rows_get_the_bits_of_decoded_ones():
    cache, q = Cache(260, 2, 32), floats((9, 6, 32))
    drafted = on_cpu(cache, q, 9, 0, True, 0.2, is_prompt=False)
    assert not np.array_equal(drafted, on_cpu(cache, q, 9, 0, True, 0.2))
    for row in reversed(range(9)):
        assert np.array_equal(on_cpu(cache, q[row : row + 1], 1, 0, True, 0.2)[0], drafted[row])
        cache.k = cache.k[:-1]


@pytest.mark.parametrize("kernel", ["kv_append", "attention", "attend_page"])
def test_an_oversized_head_is_refused(kernel):
    with pytest.raises(PumiceError, match="Invalid argument"):
        Call(kernel, head_dim=513).run()
