"""The session as programs use ONNX Runtime's, and what it says of files that it can't run."""

import os

import numpy as np
import onnx
import pytest
from support.numbers import error, random
from support.onnx_files import model, peer

from pumice import ModelError
from pumice.onnx import InferenceSession

MATRIX = random((64, 96))
LAYER = model(
    """(float[N, 64] x) => (float[N, 96] y, int64[N, 1] top) {
        y = MatMul(x, w) top = ArgMax<axis = 1>(y) }""",
    w=MATRIX,
)


def test_it_describes_a_model_as_onnx_runtime_does(cpu, tmp_path):
    proto = onnx.load_from_string(LAYER)
    onnx.helper.set_model_props(proto, {"character": "a\n猫"})
    onnx.save(proto, path := tmp_path / "a model.onnx")
    ours = InferenceSession(str(path), cpu, sess_options=object(), providers=["any"])

    def described(session):
        values = [(x.name, x.shape, x.type) for x in session.get_inputs() + session.get_outputs()]
        meta = session.get_modelmeta()
        return values, meta.custom_metadata_map, meta.graph_name, meta.producer_name

    assert described(ours) == described(peer(path)) and ours.device is cpu
    x = random((5, 64))
    top, y = ours.run(["top", "y"], {"x": np.asfortranarray(x)}, None)
    assert error(y, x @ np.float64(MATRIX)) < 1e-3 and (top[:, 0] == y.argmax(1)).all()
    assert (ours.run(None, {"x": x.tolist()})[0] == y).all()
    assert ours.run([], {"x": x[:0]})[0].shape == (0, 96)


def test_wrong_feeds_are_named(cpu):
    session, x = InferenceSession(LAYER, cpu), random((5, 64))
    for names, feeds, kind, words in [
        (None, {"z": x}, ValueError, r"inputs \['x'\], not \['z'\]"),
        (None, x, ValueError, "a dict"),
        (["z"], {"x": x}, ValueError, "'z' is not one"),
        ("y", {"x": x}, TypeError, "a list"),
        (None, {"x": np.float64(x)}, TypeError, "takes float32, not float64"),
        (None, {"x": x[:, 1:]}, ValueError, r"\['N', 64\], not \[5, 63\]"),
    ]:
        with pytest.raises(kind, match=words):
            session.run(names, feeds)
    with pytest.raises(ValueError, match="precision"):
        InferenceSession(LAYER, cpu, "int8")
    with pytest.raises(TypeError, match="sess_options=options"):
        InferenceSession(LAYER, None, ["CPUExecutionProvider"])


def test_all_shapes_share_one_packing_and_each_is_compiled_once(npu):
    session = InferenceSession(LAYER, npu)
    for rows in (40, 41, 40):
        session.run(None, {"x": random((rows, 64))})
    assert npu.stats.npu_macs == 121 * MATRIX.size
    assert len(npu._context._programs) == 2 and npu._context._handles == 3


def test_small_inputs_may_steer_shapes_and_branches(cpu):
    text = """(float[12] x, int64[2] shape, bool flips) => (float[] y) {
        r = Reshape(x, shape)
        y = If(flips) <then_branch = a () => (float[] t) { t = Transpose(r) },
                       else_branch = b () => (float[] e) { e = Neg(r) }> }"""
    session, x = InferenceSession(model(text), cpu), random((12,))
    for shape, flips in [((3, 4), True), ((2, 6), True), ((2, 6), False), ((3, 4), True)]:
        (y,) = session.run(None, {"x": x, "shape": np.array(shape), "flips": np.array(flips)})
        assert np.array_equal(y, x.reshape(shape).T if flips else -x.reshape(shape))


@pytest.mark.filterwarnings("ignore:a value left the range of fp16")
def test_values_beyond_fp16_give_right_results(device):
    text = "(float[1, 32, 24, 24] x) => (float[] y) { a = Conv(x, w) b = Relu(a) y = Conv(b, w) }"
    source = model(text, w=random((32, 32, 3, 3)))
    session = InferenceSession(source, device)
    for size in (1, 3e3, 1e9, 1e-9):
        feeds = {"x": random((1, 32, 24, 24)) * np.float32(size)}
        (y,) = session.run(None, feeds)
        assert error(y, np.float64(peer(source).run(None, feeds)[0])) < 3e-3


@pytest.mark.parametrize(
    ("text", "opset", "words"),
    [
        ("y = Det(x)", 17, r"lacks the operator\(s\) Det"),
        ("y = com.microsoft.Fancy(x)", 17, "com.microsoft.Fancy"),
        ("y = Relu<colour = 1>(x)", 17, "Relu node 'y'.*colour"),
        ("y, where = MaxPool<kernel_shape = [1]>(x)", 17, "only 1 result"),
        ("y = Relu(x)", 6, "opset is 6"),
        ("y = Relu(x)", 999, "upgrade"),
        ("y = Relu(z)", 17, "nothing in it gives 'z'"),
        ("z = Relu(y) y = Relu(z)", 17, "damaged"),
        ("y = Concat<axis = 0>(x, huge)", 17, "Concat node"),
        ("y = ConstantOfShape(huge)", 17, "beyond the limit"),
        ("s = Cast<to = 7>(x) f = Flatten(s) y = Reshape(x, f)", 17, "depend on the data"),
    ],
)
def test_what_it_cannot_run_is_named_at_load_time(cpu, text, opset, words):
    source = model(f"(float[1, 30, 30] x) => (float[] y) {{ {text} }}", opset, huge=[2**20] * 2)
    with pytest.raises(ModelError, match=words):
        InferenceSession(source, cpu)


def test_a_file_that_is_no_model_gets_one_clear_error(cpu, tmp_path):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(LAYER[:-999])
    (tmp_path / "page").write_text("<!DOCTYPE html>")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(3 << 30)
    os.mkfifo(tmp_path / "pipe")
    cases = {"pointer": "git lfs pull", "huge": "2 GiB", "pipe": "not a file", "gone": "No such"}
    for name, words in (dict.fromkeys(["empty", "cut", "page"], "damaged") | cases).items():
        with pytest.raises(ModelError, match=f"can't load .*{name}: .*{words}"):
            InferenceSession(tmp_path / name, cpu)


def test_a_changed_byte_never_gives_another_kind_of_error(cpu):
    text = """(float[1, 2, 6, 6] x) => (float[] y) {
        c = Conv<pads = [1, 1, 1, 1], group = 2>(x, w) p = MaxPool<kernel_shape = [2, 2]>(c)
        r = Resize(p, , s) a, b = Split<axis = 1>(r) f = Flatten(a) y = Softmax<axis = 1>(f) }"""
    whole = model(text, w=random((2, 1, 1, 1)), s=np.float32([1, 1, 2, 2]))
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(300):
        data = bytearray(whole)
        data[rng.integers(len(data))] = rng.integers(128)
        try:
            loaded += bool(InferenceSession(bytes(data), cpu))
        except ModelError as problem:
            assert "\n" not in str(problem)
    assert 0 < loaded < 300


def test_external_data_is_read_only_from_beside_the_model(cpu, tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, x = folder / "m.onnx", random((2, 64))
    onnx.save(onnx.load_from_string(LAYER), path, save_as_external_data=True, location="m.data")
    assert error(InferenceSession(path, cpu).run(["y"], {"x": x})[0], x @ np.float64(MATRIX)) < 1e-3
    with pytest.raises(ModelError, match="give its path"):
        InferenceSession(path.read_bytes(), cpu)

    (outside := tmp_path / "outside").write_bytes((folder / "m.data").read_bytes())
    (folder / "link").symlink_to(outside)
    (folder / "short").write_bytes(b"1234")
    proto = onnx.load(path, load_external_data=False)
    for location in ("../outside", str(outside), "link", "short", "missing"):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(ModelError, match="can't load"):
            InferenceSession(path, cpu)
