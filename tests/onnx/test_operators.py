"""Small graphs held to ONNX Runtime, and ONNX's own cases for each operator."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from support.numbers import error, random
from support.onnx_files import model, peer, titles

import pumice
from pumice.onnx import InferenceSession


def _feeds(session, seed=0):
    def values(given):
        shape = [size if isinstance(size, int) else 3 + seed for size in given.shape]
        if given.type == "tensor(float)":
            return random(shape, np.float32, seed)
        return np.random.default_rng(seed).integers(-3, 3, shape)

    return {given.name: values(given) for given in session.get_inputs()}


def _agrees(device, source, limit=1e-5):
    ours, theirs = InferenceSession(source, device), peer(source, rewrites=False)
    for seed in (0, 1):
        feeds = _feeds(ours, seed)
        for found, wanted in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            assert error(found, np.float64(wanted)) <= limit < error(found + 1, np.float64(wanted))
    return titles(ours, feeds)


WEIGHTS = {
    "w": random((6, 4, 3, 3), seed=1),
    "line": random((4, 2, 5), seed=2),
    "c": random((6, 1, 1), seed=3),
    "v": random((6,), seed=4),
    "var": random((6,), seed=5) ** 2,
    "row": random((9,), seed=6),
    **{"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0},
    **{"root": 2**0.5, "eps": 1e-5},
    **{"i0": [0], "i1": [1], "m1": [-1], "far": [-(2**63)], "axes": [2, 3]},
    "pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "size": [1, 4, 5, 14],
    "twice": np.float32([1, 1, 2, 2]),
    "places": [[0, 1], [0, 3]],
    **{"cubed": 0.044715, "slope": (2 / np.pi) ** 0.5},
    "later": np.triu(np.full((9, 9), -np.inf, np.float32), 1),
    "earlier": np.tril(np.full((9, 9), -np.inf, np.float32), -1),
}
IMAGE = "(float[1, 4, H, 9] x) => (float[] y)"


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("s = Sigmoid(x) y = Mul(s, x)", ["silu"]),
        ("a = Add(x, three) b = Clip(a, zero, six) m = Mul(x, b) y = Div(m, six)", ["hard_swish"]),
        ("s = HardSigmoid<alpha = 0.16666667>(x) y = Mul(x, s)", ["hard_swish"]),
        ("s = HardSigmoid(x) y = Mul(x, s)", ["hard_sigmoid", "mul"]),
        ("d = Div(x, root) e = Erf(d) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)", ["gelu"]),
        ("d = Div(x, root) e = Erf(d) p = Add(one, e) m = Mul(half, x) y = Mul(m, p)", ["gelu"]),
        (
            "d = Div(x, two) e = Erf(d) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)",
            ["divide", "erf", "add", "mul", "mul"],
        ),
        (
            "m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) q = Pow(d, two) "
            "s = ReduceMean<axes = [-1]>(q) e = Add(s, eps) r = Sqrt(e) n = Div(d, r) "
            "g = Mul(n, row) y = Add(row, g)",
            ["layer_norm"],
        ),
        (
            "p = Pad(x, pads) k = Conv(p, w) n = BatchNormalization(k, v, v, v, var) "
            "g = Mul(n, c) a = Add(g, one) y = Relu(a)",
            ["conv2d + clip"],
        ),
        ("p = Pad(x, pads, one) y = Conv(p, w)", ["concat", "concat", "conv2d"]),
        ("k = Conv(x, w) g = Mul(k, c) y = Sub(k, g)", ["conv2d", "mul", "subtract"]),
        ("k = Conv<pads = [0, 1, 0, 1]>(x, w) y = Mul(k, row)", ["conv2d", "mul"]),
        ("y = Resize(x, , twice)", ["upsample"]),
        (
            "k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, k) d = Div(s, three) "
            "p = Softmax(d) y = MatMul(p, x)",
            ["attention"],
        ),
        *(
            (
                f"q = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(q, x) d = Div(s, three) "
                f"m = Add(d, {mask}) p = Softmax(m) y = MatMul(p, q)",
                ["attention"],
            )
            for mask in ("later", "earlier", "row")
        ),
        *(
            (
                f"p = Pow(x, three) k = Mul(p, {factor}) a = Add(x, k) s = Mul(slope, a) "
                "t = Tanh(s) g = Add(t, one) h = Mul(half, x) y = Mul(h, g)",
                expected,
            )
            for factor, expected in [
                ("cubed", ["gelu_tanh"]),
                ("half", ["mul", "mul", "mul", "add", "mul", "tanh", "add", "mul", "mul"]),
            ]
        ),
    ],
)
def test_what_exporters_spell_out_is_recognised_and_nothing_else(cpu, nodes, expected):
    source = model(f"{IMAGE} {{ {nodes} }}", **WEIGHTS)
    assert _agrees(cpu, source, 2e-3 if "MatMul" in nodes else 1e-5) == expected


@pytest.mark.parametrize("shape", ["2, 1, 1, 9", "1, 1, 9, 9", "3, 9, 9", "2, 3, 9, 1"])
def test_attention_takes_a_mask_that_comes_at_run_time(cpu, shape):
    source = model(
        f"(float[2, 3, 9, 8] x, float[{shape}] given) => (float[] y) {{ "
        "hidden = Less(given, zero) mask = Where(hidden, lowest, given) "
        "k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, k) d = Div(s, three) "
        "m = Add(mask, d) p = Softmax(m) y = MatMul(p, x) }",
        **WEIGHTS,
        lowest=float(np.finfo(np.float32).min),
    )
    assert _agrees(cpu, source, 2e-3)[-1] == "attention"


@pytest.mark.parametrize(
    "nodes",
    [
        'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w)',
        'k = Conv(x, w) y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 3]>(k, w)',
        "s = ReduceMax<axes = [2], keepdims = 0>(x) y = Conv<group = 2, pads = [1, 2]>(s, line)",
        "y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x)",
        'y = Resize<mode = "linear">(x, , , size)',
        'y = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(x, , twice)',
        'y = Pad<mode = "reflect">(x, pads)',
        "s = Shape(x) r = Slice(s, m1, far, i0, m1) y = Reshape(x, r)",
        "a, b = Split<axis = 1>(x) m = Max(a, b) y = ReduceSum(m, axes)",
        "a = ArgMin<axis = 1>(x) y = GatherElements<axis = 1>(x, a)",
        "g = GatherND(x, places) n = Neg(g) y = ScatterND(x, places, n)",
        "s = LogSoftmax<axis = 1>(x) y = CumSum<reverse = 1>(s, m1)",
        "t = Transpose<perm = [0, 3, 2, 1]>(x) a, g = Split<axis = 3>(t) y = GridSample(x, g)",
        'y = Einsum<equation = "bchw,bdhw->cdb">(x, x)',
        "y = Celu(x)",
    ],
)
def test_an_operator_agrees_with_onnx_runtime(cpu, nodes):
    _agrees(cpu, model(f"{IMAGE} {{ {nodes} }}", **WEIGHTS), 2e-3 if "Einsum" in nodes else 1e-5)


def test_large_patches_become_a_matmul(cpu):
    text = "(float[N, 3, 16, 27] x) => (float[] y) { y = Conv<strides = [8, 9]>(x, w, b) }"
    source = model(text, w=random((5, 3, 8, 9)), b=random((5,)))
    assert _agrees(cpu, source, 1e-3) == ["matmul + bias"]


def test_a_small_transformer_with_a_mask_runs_on_each_device(device):
    text = """(int64[N] ids) => (float[N, 32] y) {
        x = Gather(table, ids) q = MatMul(x, wq) k = Transpose(x) s = MatMul(q, k)
        hidden = Less(ids, i0) mask = Where(hidden, lowest, zero) m = Add(s, mask)
        p = Softmax(m) a = MatMul(p, x) y = Gemm<transB = 1>(a, wq, bias) }"""
    weights = {"table": random((5, 32)) / 4, "wq": random((32, 32)) / 4, "bias": random((32,))}
    _agrees(device, model(text, lowest=-3e38, zero=0.0, i0=0, **weights), 2e-3)


@pytest.mark.parametrize("codes", [np.int8, np.uint8])
def test_both_forms_of_a_quantised_layer_become_one_graph(cpu, codes):
    weights = {"w": random((6, 4, 3, 3), np.int8) // 2, "ws": np.float32(np.arange(1, 7) / 997.3)}
    weights |= {"wz": np.zeros(6, np.int8), "b": np.arange(6, dtype=np.int32) * 99}
    weights |= {"bs": weights["ws"] * np.float32(0.0313), "s": 0.0313, "t": 0.071, "z": codes(99)}
    spelt = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        k = DequantizeLinear<axis = 0>(w, ws, wz) bias = DequantizeLinear<axis = 0>(b, bs)
        c = Conv(d, k, bias) r = QuantizeLinear(c, t, z) y = DequantizeLinear(r, t, z)"""
    joined = """q = QuantizeLinear(x, s, z) r = QLinearConv(q, s, z, w, ws, wz, t, z, b)
        y = DequantizeLinear(r, t, z)"""
    one, other = (
        _agrees(cpu, model(f"{IMAGE} {{ {n} }}", **weights), 0.02) for n in (spelt, joined)
    )
    assert Counter(one) == Counter(other) == {"quantize": 2, "dequantize": 3, "conv2d": 1}


@pytest.mark.parametrize("codes", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("nodes", "is_table"),
    [
        (
            "g = Sigmoid(d) p = QuantizeLinear(g, u, n) "
            "e = DequantizeLinear(p, u, n) a = Mul(d, e)",
            True,
        ),
        ("g = HardSigmoid(d) a = Mul(d, g)", True),
        ("a = LeakyRelu(d)", True),
        ("a = Relu(d)", False),
        ("a = Mul(d, row)", False),
        ("p = QuantizeLinear(x, t, z) e = DequantizeLinear(p, t, z) a = Mul(d, e)", False),
    ],
)
def test_an_activation_between_codes_becomes_a_table(cpu, codes, nodes, is_table):
    text = f"""{IMAGE} {{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {nodes}
        r = QuantizeLinear(a, t, z) y = DequantizeLinear(r, t, z) }}"""
    numbers = {
        "s": 0.0313,
        "t": 0.071,
        "u": 1 / 255,
        "z": codes(99),
        "n": codes(np.iinfo(codes).min),
    }
    found = _agrees(cpu, model(text, row=WEIGHTS["row"], **numbers))
    assert (found == ["quantize", "recode", "dequantize"]) == is_table


def _rounding_apart(found, wanted):
    """Whether they differ by no more than fp16's products, or the result's own type, explain."""
    finite = np.isfinite(wide := wanted.astype(np.float64))
    limit = 2**-7 if wanted.dtype.name == "bfloat16" else 1e-3
    is_float = wanted.dtype.kind in "fV" and (np.isfinite(found.astype(float)) == finite).all()
    return is_float and error(found[finite], wide[finite]) <= limit


@pytest.mark.slow
def test_no_case_of_onnx_itself_is_wrong(cpu):
    from onnx.backend.test.loader import load_model_tests

    def arrays(values):
        is_proto = [isinstance(value, onnx.TensorProto) for value in values]
        return [
            onnx.numpy_helper.to_array(v) if p else np.asarray(v)
            for v, p in zip(values, is_proto, strict=True)
        ]

    def verdict(case):
        try:
            session = InferenceSession(case.model.SerializeToString(), cpu)
            ((inputs, outputs),) = case.data_sets
            names = [given.name for given in session.get_inputs()]
            results = session.run(None, dict(zip(names, arrays(inputs), strict=True)))
        except pumice.ModelError:
            return "refused"
        pairs = list(zip(results, arrays(outputs), strict=True))
        if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
            return "wrong"
        limits = {"rtol": case.rtol, "atol": case.atol, "equal_nan": True}
        apart = [p for p in pairs if not np.allclose(*(x.astype(float) for x in p), **limits)]
        if not all(_rounding_apart(*pair) for pair in apart):
            return "wrong"
        return "within fp16's rounding" if apart else "passed"

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verdicts = {case.name: verdict(case) for case in load_model_tests(kind="node")}
    print(counts := Counter(verdicts.values()))
    assert [name for name, found in verdicts.items() if found == "wrong"] == []
    assert counts["passed"] >= 1500
