import gc

import numpy as np
import pytest
from support import chains
from support.chains import enable, is_rknpu, on_npu, saturated, wide
from support.numbers import error, product, random

import pumice
from pumice import ops
from pumice.compiler.chain import share


def ffn_weights(size, hidden, dtype=np.float16):
    shapes = ((size, hidden), (size, hidden), (hidden, size))
    return [(random(s, seed=i) / np.sqrt(s[0])).astype(dtype) for i, s in enumerate(shapes)]


def ffn(x, gate, up, down):
    return (ops.silu(x @ gate) * (x @ up)) @ down


def ffn_reference(x, gate, up, down):
    return product(chains.silu(product(x, gate)) * product(x, up), down)


@pytest.mark.parametrize(
    ("rows", "size", "hidden"),
    [(1, 1024, 3584), (5, 576, 1536), (300, 256, 700), (3, 40, 50), (2, 2304, 200)],
)
def test_fp16_ffn(npu, within, rows, size, hidden):
    x, weights = 2 * random((rows, size), np.float16), ffn_weights(size, hidden)
    result = on_npu(npu, ffn, x, *map(npu.pack, weights))
    within(error(result, ffn_reference(x, *weights)), 1e-2)
    assert error(result, ffn_reference(x, weights[1], weights[0], weights[2])) > 1e-2
    assert npu.stats.npu_macs == 3 * rows * size * hidden
    assert npu.stats.submits == (1 if hidden == 50 else 3)


@pytest.mark.parametrize("cores", [1, (0, 2)])
@pytest.mark.parametrize("name", ["emulator", "emulator:rocket"])
def test_a_decoder_block_in_float32(name, cores):
    """A norm, halves of one product, unpacked weights and a residual."""
    x, (gate, up, down) = random((2, 7, 128)), ffn_weights(128, 320, np.float32)
    weight = 1 + random((128,)) / 4
    with pumice.open(name, cores, strict=True) as npu:
        both = npu.pack([gate, up])

        def block(x, down):
            gate_up = ops.rms_norm(x, weight) @ both
            return x + (ops.silu(gate_up[..., :320]) * gate_up[..., 320:]) @ down

        result = on_npu(npu, block, x, down)
    assert error(result, x + ffn_reference(chains.rms_norm(x, weight, 1e-6), gate, up, down)) < 3e-3


def test_auto_keeps_the_ffn_in_fp32(npu):
    x, weights = random((4, 256)), ffn_weights(256, 512)
    arguments = (x * 3000, *map(npu.pack, weights))
    assert "chain" not in npu.compile(ffn).explain(*arguments)
    assert error(npu.compile(ffn)(*arguments), ffn_reference(x * 3000, *weights)) < 2e-3
    with pytest.raises(pumice.PumiceError, match="overflowed"):
        npu.compile(ffn, place="npu")(*arguments)


def test_a_chain_follows_its_weights_and_frees_them(npu):
    x, weights = random((4, 128), np.float16), ffn_weights(128, 256)
    packed, compiled = list(map(npu.pack, weights)), npu.compile(ffn, place="npu")
    compiled(x, *packed)
    packed[1].update(-weights[1])
    assert error(compiled(x, *packed), -ffn_reference(x, *weights)) < 1e-2
    del packed
    gc.collect()
    assert npu.stats.bytes_allocated == 0


@pytest.mark.parametrize(
    ("factor", "problem"), [(1e-9, "fp16 would lose"), (1e7, "beyond 65504"), (np.nan, "NaN")]
)
def test_a_packed_weight_that_fp16_cannot_hold_raises(npu, factor, problem):
    x, b = random((3, 45)), random((45, 37)) / 8
    weight = npu.pack(b)
    compiled = npu.compile(lambda x: ops.lut(x @ weight, np.tanh, domain=(-5, 5)), place="npu")
    weight.update(b * np.float32(factor))
    for _ in range(2):
        with pytest.raises(pumice.PumiceError, match=problem):
            compiled(x)
    weight.update(b)
    assert error(compiled(x), np.tanh(product(x, b))) < 3e-3


def test_an_ffn_whose_hidden_values_fade_raises(npu):
    x, weights = random((3, 45), np.float16), ffn_weights(45, 70)
    with pytest.raises(pumice.PumiceError, match=r"result of .* fp16 would lose"):
        on_npu(npu, ffn, x / 2000, *weights)
    assert error(on_npu(npu, ffn, x / 100, *weights), ffn_reference(x / 100, *weights)) < 1e-2


def test_waves_bound_the_scratch(npu, monkeypatch):
    monkeypatch.setattr(share, "WAVE_BYTES", 200_000)
    x, weights = random((400, 128), np.float16), ffn_weights(128, 256)
    result = npu.compile(ffn, place="npu")(x, *map(npu.pack, weights))
    assert error(result, ffn_reference(x, *weights)) < 1e-2
    assert npu.stats.submits > 3


@pytest.mark.parametrize("rows", [1, 5, 128])
def test_int8_ffn_equals_a_staged_reference(npu, rows):
    if npu.name != "emulator":
        enable(npu)
    x = random((rows, 1024), np.int8)
    gate, up = random((1024, 3584), np.int8, 1), random((1024, 3584), np.int8, 2)
    down = random((3584, 1024), np.int8)

    def function(x, gate, up, down):
        gated = ops.silu(ops.requantize(x @ gate, 3 / 2**14), in_scale=0.05, out_scale=0.04)
        return ops.mul(gated, ops.requantize(x @ up, 2**-12), scale=1 / 64) @ down

    codes = saturated(product(x, gate) * 3 / 2**14, np.int8)
    gated = saturated(chains.silu(codes * 0.05) / 0.04, np.int8)
    hidden = saturated(gated * saturated(product(x, up) / 2**12, np.int8) / 64, np.int8)
    weights = list(map(npu.pack, (gate, up, down)))
    assert (on_npu(npu, function, x, *weights, submits=2) == product(hidden, down)).all()
    assert npu.stats.submits == (6 if is_rknpu(npu) else 3)  # with each core's load of the table
    assert npu.stats.npu_macs == 3 * rows * 1024 * 3584
    for place in ("auto", "cpu"):
        assert (npu.compile(function, place=place)(x, *weights) == product(hidden, down)).all()


def test_precisions_share_a_chain(full):
    a, b, x = random((8, 64), np.int8), random((64, 96), np.int8), random((8, 40), np.float16)
    codes, squares = on_npu(full, lambda a, x: (ops.requantize(a @ b, 2**-10), x * x), a, x)
    assert (codes == saturated(product(a, b) / 2**10, np.int8)).all()
    assert (squares == x * x).all()


FUSED = {
    "fp16 output": (lambda y, other: y.astype(np.float16), lambda y, other: y),
    "bias": (lambda y, other: y + other[0], None),
    "operand": (lambda y, other: y * other, None),
    "per-channel scale": (lambda y, other: ops.scale(y, other[0]), lambda y, other: y * other[0]),
    "table": (lambda y, _: ops.lut(y, np.cosh, domain=(-5, 5)), lambda y, _: np.cosh(y)),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("opt_in", [False, True])
def test_an_output_stage_takes_no_task_of_its_own(npu, name, opt_in):
    stage, reference = FUSED[name]
    a, b, other = random((6, 96), np.float16), random((96, 70), np.float16) / 8, random((6, 70))
    result = on_npu(enable(npu) if opt_in else npu, lambda a: stage(a @ b, other), a)
    assert error(result, (reference or stage)(product(a, b), other)) < 1e-3
    assert npu.stats.tasks == 1


def test_k_accumulates_on_chip_only_when_asked(npu):
    a, b = random((3, 7000), np.float16), random((7000, 100), np.float16)
    weight, exact = npu.pack(b), product(a, b)
    on_chip = on_npu(npu, lambda a: ops.matmul(a, weight, accumulate_on_chip=True), a)
    assert 1e-4 < error(on_chip, exact) < 2e-3
    rounded = on_npu(npu, lambda a: (a @ weight).astype(np.float16), a)
    assert (rounded == exact.astype(np.float16)).mean() > 0.98


def test_a_chain_ends_where_the_cpu_must_rearrange(npu):
    x = random((6, 50), np.float16)

    def function(x):
        square = x * x
        return square, square + ops.row_max(square).reshape(6, 1), square.T[3:] * 2

    compiled = npu.compile(function, place="npu")
    for result, expected in zip(compiled(x), npu.compile(function, place="cpu")(x), strict=True):
        np.testing.assert_array_equal(result, expected)
    assert "CPU:" not in compiled.explain(x)


ATTENTION = [(1, 300, 6, 2, 64), (70, 70, 3, 3, 40), (20, 2500, 1, 1, 128)]


def operands(queries, tokens, heads, kv_heads, head_dim):
    shapes = [(queries, heads, head_dim)] + 2 * [(tokens, kv_heads, head_dim)]
    return [random(shape, np.float16, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", ATTENTION)
def test_fp16_attention(npu, within, sizes, causal):
    q, k, v = operands(*sizes)
    bound = chains.scores(q, k, causal).max() + 1
    result = on_npu(npu, lambda *qkv: ops.attention(*qkv, bound=bound, causal=causal), q, k, v)
    within(error(result, chains.attention(q, k, v, causal)), 1e-2)
    assert error(result, chains.attention(q, k[::-1], v, causal)) > 1e-2
    assert npu.stats.npu_macs >= 2 * q.size * len(k)


@pytest.mark.parametrize("factor", [1, 50])
def test_attention_without_a_bound(npu, within, factor):
    q, k, v = operands(13, 300, 4, 2, 40)
    result = npu.compile(ops.attention, place="npu")(q * factor, k, v)
    within(error(result, chains.attention(q * factor, k, v, causal=True)), 1e-3)
    assert npu.stats.npu_macs and not npu.stats.cpu_macs


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", ATTENTION)
def test_int8_attention(npu, within, sizes, causal):
    if npu.name != "emulator":
        enable(npu)
    scales = {"q_scale": 0.03, "k_scale": 0.035, "v_scale": 0.04}
    pairs = zip(operands(*sizes), scales.values(), strict=True)
    codes = [saturated(wide(x) / scale, np.int8).astype(np.int8) for x, scale in pairs]
    q, k, v = (x * scale for x, scale in zip(codes, scales.values(), strict=True))
    bound, exact = chains.scores(q, k, causal).max(), chains.attention(q, k, v, causal)

    def function(*qkv):
        return ops.attention(*qkv, bound=bound, causal=causal, **scales)

    within(error(on_npu(npu, function, *codes, submits=None), exact), 2.5e-2)
    assert error(npu.compile(function, place="cpu")(*codes), exact) < 2e-3


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize(("bound", "problem"), [(40, "underflows"), (-3, "above the bound")])
def test_a_wrong_bound_raises(full, dtype, bound, problem):
    qkv = [x.astype(dtype) for x in operands(4, 50, 2, 2, 32)]
    with pytest.raises(pumice.PumiceError, match=problem):
        on_npu(full, lambda *qkv: ops.attention(*qkv, bound=bound), *qkv)


@pytest.mark.parametrize("place", ["npu", "auto"])
def test_hundreds_of_steps_in_a_row(npu, place):
    def count(x, one):
        for _ in range(400):
            x = x + one
        for _ in range(1000):
            x = x[:]
        return x + one

    x = np.arange(-64, 64, dtype=np.float16).reshape(4, 32)
    assert np.array_equal(npu.compile(count, place=place)(x, np.ones_like(x)), x + 401)


def test_hundreds_of_products_in_a_row(npu):
    turn = np.roll(np.eye(32, dtype=np.float16), 1, axis=1)

    def rotate(x, weight):
        for _ in range(400):
            x = (x @ weight).astype(np.float16)
        return x

    x = np.arange(128, dtype=np.float16).reshape(4, 32)
    result = npu.compile(rotate, place="npu")(x, npu.pack(turn))
    assert np.array_equal(result, np.roll(x, 400, axis=1))
    assert (npu.stats.submits, npu.stats.npu_macs) == (4, 400 * 4 * 32 * 32)
