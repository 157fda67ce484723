"""Sums that pass straight from one rounded product to the next."""

import numpy as np
import pytest
from support.marks import slow

import pumice
from pumice import ops
from pumice.compiler import fuse

REMARK = "-> sums"


def layers(npu, rng, size, inner, quant):
    def weight(*shape):
        return npu.pack(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, quant=quant)

    out, gate_up, down = weight(size, size), weight(size, 2 * inner), weight(inner, size)
    norm, bias, scales = (rng.random(n, np.float32) + 0.5 for n in (size, 2 * inner, inner))

    def function(x):
        for _ in range(2):
            x = x + x @ out
            both = ops.rms_norm(x, norm) @ gate_up + bias
            x = x + (ops.silu(both[:, :inner]) * both[:, inner:] * scales) @ down
        return x

    return function


def apart(npu, function, x, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fuse, "LATER_PASSES", [])
        compiled = npu.compile(function)
        assert REMARK not in compiled.explain(x)
        return compiled(x)


@pytest.mark.parametrize("quant", ["w8a8", "w4a8"])
@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 12))])
@pytest.mark.parametrize("name", ["cpu", "emulator", "emulator:rocket"])
def test_a_handover_changes_no_bit(name, seed, quant, monkeypatch):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(1, (9, 200)[seed % 2]))
    size, inner = int(rng.integers(40, 200)), int(rng.integers(40, 700))
    x = rng.standard_normal((rows, size), np.float32)
    with pumice.open(name, strict=True) as npu:
        function = layers(npu, rng, size, inner, quant)
        compiled = npu.compile(function)
        assert compiled.explain(x).count(REMARK) == 5
        for each in (x, x[::-1].copy()):
            np.testing.assert_array_equal(compiled(each), apart(npu, function, each, monkeypatch))


@pytest.mark.parametrize("name", ["emulator", slow("emulator:rocket")])
def test_sums_of_several_waves_and_slices(name, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 128), np.float32)
    with pumice.open(name, cores=[0]) as npu:
        function = layers(npu, rng, 128, 6500, "w4a8")
        expected = apart(npu, function, x, monkeypatch)
        np.testing.assert_array_equal(npu.compile(function)(x), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, w: ((ops.silu(y[:, :64]) * y[:, 64:]) @ w, y),
        lambda y, w: ((ops.silu(y[:, ::2]) * y[:, 1::2]) @ w,),
        lambda y, w: ((ops.silu(y[:, :64]) * y[::-1, 64:]) @ w,),
        lambda y, w: (y[:, :64].T.reshape(-1), y[:, :64] @ w),
    ],
)
def test_no_handover_where_something_else_reads_the_result(function):
    rng = np.random.default_rng(0)
    x, first, second = (rng.standard_normal((64, n), np.float32) for n in (64, 128, 64))
    with pumice.open("cpu") as npu:
        first, second = (npu.pack(w, quant="w8a8") for w in (first, second))
        assert REMARK not in npu.compile(lambda x: function(x @ first, second)).explain(x)


def heads(npu, rng, cache, is_normed, is_rotated):
    """A layer's attention, with six heads of 24 that share two KV heads."""
    qkv = npu.pack(rng.standard_normal((64, 240), np.float32) / 8, quant="w8a8")
    bias, q_norm, k_norm = (rng.random(n, np.float32) + 0.5 for n in (240, 24, 24))

    def function(x, cos, sin):
        y = (x @ qkv + bias).reshape(len(x), 10, 24)
        q, k, v = y[:, :6], y[:, 6:8], y[:, 8:]
        q, k = (ops.rms_norm(q, q_norm), ops.rms_norm(k, k_norm)) if is_normed else (q, k)
        q, k = (ops.rope(q, cos, sin), ops.rope(k, cos, sin)) if is_rotated else (q, k)
        return ops.attention(q, k, v, cache=cache[0])

    return function


@pytest.mark.parametrize("rows", [1, 37, 150])
@pytest.mark.parametrize(("is_normed", "is_rotated"), [(1, 1), (0, 1), (0, 0)])
@pytest.mark.parametrize("name", ["cpu", "emulator", slow("emulator:rocket")])
def test_attention_takes_sums_in_one_pass(name, is_normed, is_rotated, rows, monkeypatch):
    rng = np.random.default_rng(rows)
    inputs = [rng.standard_normal((2, rows, n), np.float32) for n in (64, 8, 8)]
    with pumice.open(name) as npu:
        cache = npu.kv_cache(1, 2, 24)
        function = heads(npu, rng, cache, is_normed, is_rotated)

        def run():
            compiled, results = npu.compile(function), []
            cache.truncate(0)
            for each in zip(*inputs, strict=True):
                with cache.appending(max(rows - 1, 1)):
                    results.append(compiled(*each))
            return results, compiled.explain(*each)

        fused, text = run()
        assert REMARK in text and "of 2 node(s)" in text
        monkeypatch.setattr(fuse, "LATER_PASSES", [])
        monkeypatch.setattr(fuse, "FUSIONS", [])
        separate, text = run()
        assert f"of {3 + 2 * is_normed + 2 * is_rotated} node(s)" in text
        np.testing.assert_array_equal(fused, separate)
