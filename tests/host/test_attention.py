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


def by_pages(cache, q, count, skip, causal, scale, window=0, cap=0, together=8):
    """Runs the steps between the NPU's products, which NumPy stands in for."""
    out, (rows, heads, head_dim) = np.full(q.shape, np.nan, np.float32), q.shape
    (tokens, kv_heads, _), live = cache.k.shape, count - skip
    numbers, group = np.arange((tokens - 1) // PAGE + 1), heads // kv_heads
    cells = np.array([0, 0, 0, tokens - live, live, numbers.ctypes.data, numbers.ctypes.data])

    def matrices(shape, columns, precision):
        made = [
            Atoms(LAYOUTS[sum(at) % 3], group * rows, columns, precision)
            for at in np.ndindex(shape)
        ]
        return np.array(made).reshape(shape)

    slots = len(numbers), kv_heads
    named = {
        "queries": matrices(slots[1:], cache.depth, Precision.FLOAT16),
        "scores": matrices(slots, PAGE, Precision.FLOAT32),
        "weights": matrices(slots, PAGE, Precision.FLOAT16),
        "products": matrices(slots, cache.depth, Precision.FLOAT32),
    }
    fields = {name: table(*each.ravel()) for name, each in named.items()}
    for name, size in {"q_scales": 1, "states": 2, "factors": 2 * len(numbers)}.items():
        fields[name] = np.full(size * heads * rows, np.nan, np.float32)
    fields |= {"q": q, "q_stride": q.strides[0], "out": out, "out_stride": out.strides[0]}
    fields |= {"rows": rows, "kv_heads": kv_heads, "group": group, "head_dim": head_dim}
    fields |= {"causal": causal, "window": window, "scale": scale, "cap": cap}
    fields |= {"current": np.zeros(1, np.int64), "pages": np.zeros(slots, np.int64)}
    (begin := Call("begin_walk", itinerary=cells, stages=True, **fields)).run()

    def multiply(a, b, c):
        with np.errstate(all="ignore"):  # rows that aren't live hold junk
            c.memory[c.index] = layouts.device_bytes(a.read() @ b.astype(np.float32))

    for page, head in np.ndindex(slots):
        queries, (keys, values) = named["queries"][head], cache.page(page, head)
        scores, weights, products = (x[page, head] for x in list(named.values())[1:])
        multiply(queries, keys.T, scores)
        cells[2], own = page, {"page": cache.table[page], "slot": page, "head": head}
        Call("softmax_page", current=fields["current"], count=1, **own).run()
        multiply(weights, values, products)
    for cells[2] in numbers[::together]:
        left = len(numbers) - int(cells[2])
        Call("merge_pages", current=fields["current"], count=min(together, left)).run()
    assert np.isnan(out[live:]).all() and fields["current"] == begin.address
    out[live:] = 0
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


def test_merges_of_any_size_give_the_same_bits():
    arguments = Cache(700, 1, 32), floats((20, 2, 32)), 20, 0, True, 0.2
    one, two, three = (by_pages(*arguments, together=count) for count in (1, 2, 3))
    assert np.array_equal(one, two) and np.array_equal(one, three)


@pytest.mark.parametrize("norms", [True, False])
@pytest.mark.parametrize(("head_dim", "half"), [(64, 32), (37, 11)])
def test_an_append_can_normalise_and_rotate_first(norms, head_dim, half):
    rows, q = 280, floats((280, 6, head_dim), 4)
    cos, sin, weights = floats((rows, half), 5), floats((rows, half), 6), floats((2, head_dim), 7)

    def prepared(x, weight):
        x, shape = x.copy(), {"rows": rows, "heads": x.shape[1], "head_dim": head_dim}
        if norms:
            sizes = {"rows": x.size // head_dim, "width": head_dim, "x_stride": 4 * head_dim}
            Call("rms_norm", x=x, weight=weight, eps=0.1, out=x, **sizes).run()
        angles = {"cos": cos, "sin": sin, "rotary": 2 * half}
        Call("rope", x=x, x_stride=x.strides[0], out=x, **shape, **angles).run()
        return x

    apart, fused = Cache(rows, 2, head_dim), Cache(rows, 2, head_dim)
    apart.k = prepared(apart.k, weights[1])
    apart.append()
    assert not np.array_equal(apart.page(1, 1)[0][:24], fused.page(1, 1)[0][:24])
    fields = {"q": q, "k": fused.k, "v": fused.v}
    fields |= {f"{name}_stride": x.strides[0] for name, x in fields.items()}
    fields |= {"q_norm": weights[0], "k_norm": weights[1], "eps": 0.1} if norms else {}
    fields |= {"cos": cos, "sin": sin, "rotary": 2 * half, "q_out": np.zeros_like(q)}
    Call("kv_append", head_dim=head_dim, group=3, **fields, **fused.fields(0, rows)).run()
    assert np.array_equal(fields["q_out"], prepared(q, weights[0]))
    for name in ("keys", "values", "scales"):
        np.testing.assert_array_equal(getattr(fused, name), getattr(apart, name))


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


@pytest.mark.parametrize("kernel", ["kv_append", "attention", "begin_walk"])
def test_an_oversized_head_is_refused(kernel):
    with pytest.raises(PumiceError, match="Invalid argument"):
        Call(kernel, head_dim=513).run()
