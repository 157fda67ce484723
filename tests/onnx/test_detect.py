"""`pumice detect`, on a model that reports red as class 0 and green as class 1."""

import json
import signal
import socket
import subprocess

import numpy as np
import onnx
import pytest
import zmq
from PIL import Image
from support.cli import COMMAND, environment
from support.onnx_files import model

from pumice import ModelError
from pumice.cli import main
from pumice.onnx import InferenceSession
from pumice.onnx.detect.boxes import LAYOUTS, Found, layout_of, suppressed
from pumice.onnx.detect.detector import Detector
from pumice.onnx.detect.frigate import Server, listening

SIZE = HEIGHT, WIDTH = 64, 96
CELLS = np.array([(x, y, n) for n in (8, 16, 32) for y, x in np.ndindex(HEIGHT // n, WIDTH // n)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A cell of the coarsest grid scores its mean colour, and has itself as its box."""
    text = """(float[1, 3, 64, 96] x) => (float[1, 6, 126] y) {
        means = AveragePool<kernel_shape = [32, 32], strides = [32, 32]>(x)
        colours = Conv(means, w) clipped = Relu(colours) flat = Reshape(clipped, shape)
        scores = Pad(flat, pads) y = Concat<axis = 1>(boxes, scores) }"""
    boxes = np.hstack([(CELLS[:, :2] + 0.5) * CELLS[:, 2:], CELLS[:, [2, 2]]]).T[None]
    w = np.float32([[1, 0, -1], [0, 1, -1]])[..., None, None]
    source = model(text, w=w, shape=[1, 2, 6], pads=[0, 0, 120, 0, 0, 0], boxes=np.float32(boxes))
    proto = onnx.load_from_string(source)
    onnx.helper.set_model_props(proto, {"names": "{0: 'red thing', 1: 'grün'}"})
    onnx.save(proto, path := tmp_path_factory.mktemp("detect") / "colours.onnx")
    return path


def _frame():
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[:32, 64:, 0], pixels[32:, :32, 1] = 204, 255
    return pixels


ROWS = [[1, 1, 0.5, 0, 1, 1 / 3], [0, 0.8, 0, 2 / 3, 0.5, 1], *[[0] * 6] * 18]


def _request(array):
    header = {"shape": list(array.shape), "dtype": array.dtype.name, "model_type": "yologeneric"}
    return [json.dumps(header).encode(), array.tobytes()]


def test_an_image_gets_its_boxes_in_its_own_pixels(path, tmp_path, capsys):
    wide = np.repeat(np.repeat(_frame(), 4, 0), 4, 1)[:, 32:-32]  # so grey goes on both sides
    turned, image, drawn = Image.Exif(), tmp_path / "photo.png", tmp_path / "boxes.png"
    turned[0x0112] = 6  # as a phone stores a photo
    Image.fromarray(np.rot90(wide)).save(image, exif=turned)
    assert main(["detect", str(path), str(image), "-o", str(drawn), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["objects"]
    assert [(x["name"], x["box"]) for x in found] == [
        ("grün", [0, 128, 96, 256]),
        ("red thing", [224, 0, 320, 128]),
    ]
    changed = (np.asarray(Image.open(drawn)) != wide).any(-1)
    assert changed[200, 96] and changed[128, 260] and not changed[140:, 100:].any()

    (tmp_path / "text.png").write_text("no picture")
    for words, cause in [
        ([image, "-o", image], "would replace"),
        ([image, "-o", tmp_path / "boxes.txt"], ".png or .jpg"),
        ([tmp_path / "text.png"], "can't read the image"),
        ([image, "--size", "320"], "only 96 x 64"),
        ([image, "--layout", "yolox"], "layout yolox"),
        ([image, "--threshold", "nan"], "from 0 to 1"),
        (["--endpoint", "5555"], "tcp://ADDRESS:PORT"),
    ]:
        assert main(["detect", str(path), *map(str, words)]) == 1
        assert cause in capsys.readouterr().err


def _outputs(layout):
    """One box of class 2, from (20, 8) to (44, 20) and with the score 0.72, in cell (3, 1)."""
    centre, size, classes, at = [32, 14], [24, 12], [0, 0.1, 0.9], 15
    rows = {
        "yolov8": [*centre, *size, 0, 0.1, 0.72],
        "yolov5": [*centre, *size, 0.8, *classes],
        "yolox": [1, 0.75, *np.log(np.divide(size, 8)), 0.8, *classes],
        "yolov10": [20, 8, 44, 20, 0.72, 2],
        "yolonas": [20, 8, 44, 20, 0, 0.1, 0.72],
        "yolov7-heads": [0.75, 0.625, *np.sqrt(np.divide(size, [19, 36])) / 2, 0.8, *classes],
    }
    if layout == "yolov7-heads":
        heads = [np.zeros((1, 24, HEIGHT // n, WIDTH // n)) for n in (8, 16, 32)]
        heads[0][0, 8:16, 1, 3] = rows[layout]
        return heads
    count = {"yolov5": 3 * len(CELLS), "yolov10": 300}.get(layout, len(CELLS))
    matrix = np.zeros((1, count, len(rows[layout])))
    matrix[0, at] = rows[layout]
    if layout == "yolonas":
        return [matrix[..., :4], matrix[..., 4:]]
    return [matrix.transpose(0, 2, 1) if layout == "yolov8" else matrix]


def test_scores_that_int8_has_rounded_away_are_an_error():
    rows = np.hstack([CELLS[:, :2] * CELLS[:, 2:], CELLS[:, [2, 2]], np.full((len(CELLS), 3), 0.1)])
    assert layout_of([rows.T[None]], SIZE, None) == "yolov8"
    with pytest.raises(ModelError, match="rounds its scores"):
        layout_of([np.rint(rows.T[None] / 0.37) * 0.37], SIZE, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_told_apart_and_read(layout):
    outputs = _outputs(layout)
    assert layout_of(outputs, SIZE, layout if layout == "yolov7-heads" else None) == layout
    boxes, scores, classes = LAYOUTS[layout](outputs, SIZE, 0.4)
    assert np.allclose(np.column_stack([boxes, scores, classes]), [[20, 8, 44, 20, 0.72, 2]])


def test_outputs_that_could_be_read_in_two_ways_need_a_layout():
    turned = [_outputs("yolov8")[0].transpose(0, 2, 1)]
    for outputs in (turned, _outputs("yolov7-heads"), [np.zeros((1, 1000))]):
        with pytest.raises(ModelError, match="--layout"):
            layout_of(outputs, SIZE, None)
    with pytest.raises(ModelError, match="not in pixels"):
        layout_of([turned[0] / 64], SIZE, "yolov8")
    assert LAYOUTS[layout_of(turned, SIZE, "yolov8")](turned, SIZE, 0.4).classes == [2]


def test_only_a_better_box_of_the_same_class_suppresses():
    boxes = [[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10], [0, 0, 10, 10], [0, 0, np.inf, 5]]
    found = Found(np.float32(boxes), np.float32([0.9, 0.8, 0.7, 0.95, 1]), np.int8([0, 0, 0, 1, 0]))
    assert suppressed(found, 0.4, 20).scores.tolist() == pytest.approx([0.95, 0.9, 0.7])
    assert len(suppressed(found, 0.6, 20).scores) == 4 and len(suppressed(found, 1, 2).scores) == 2


def test_the_server_answers_frigate_and_survives_wrong_requests(path, cpu):
    how = {"layout": None, "side": None, "threshold": 0.4, "overlap": 0.4}
    log, pixels = [], _frame()[None]
    server = Server(Detector(InferenceSession(path, cpu), **how), path, log.append)

    def handshake(kind, name, *rest):
        return json.loads(
            server.answer([json.dumps({kind: True, "model_name": name}).encode(), *rest])
        )

    assert handshake("model_request", path.name) == {"model_available": True, "model_loaded": True}
    assert not any(handshake("model_request", "../other.onnx").values())
    assert handshake("model_data", "copy", path.read_bytes()) == {
        "model_saved": True,
        "model_loaded": True,
    }
    assert not any(handshake("model_data", path.name, b"another model").values())
    assert list(path.parent.iterdir()) == [path]

    header, data = _request(pixels)
    wrong = [[b""], [b"[]"], [b"\xff"], [b"[" * 4000], [header], [header, data[1:]]]
    wrong += [_request(x) for x in (pixels[:, 1:], np.float32(pixels), np.int16(pixels))]
    for frames in wrong * 2:
        assert b"error" in server.answer(frames)
    assert len(log) == len(set(log)) and any("width: 96, height: 64" in line for line in log)
    for picture in (pixels, np.float32(pixels.transpose(0, 3, 1, 2)) / 255):
        rows = np.frombuffer(server.answer(_request(picture)), np.float32).reshape(20, 6)
        assert np.allclose(rows, ROWS, atol=1e-5)


def test_an_endpoint_never_replaces_a_file_or_a_live_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind("taken"), other.listen()
        for name, cause in [("notes", "no socket"), ("taken", "another program")]:
            with pytest.raises(ValueError, match=cause), listening(f"ipc://{name}", 999):
                pass
    with listening("ipc://taken", 999):  # which is now a leftover
        assert (tmp_path / "notes").read_text() == "mine"


def test_the_command_serves_until_it_is_interrupted(path):
    words = [*COMMAND, "detect", path, "--endpoint", "tcp://127.0.0.1:*", "--json"]
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment(), **options) as process:
        try:
            with zmq.Context() as context, context.socket(zmq.REQ) as client:
                client.rcvtimeo, client.linger = 60_000, 0
                client.connect(json.loads(process.stdout.readline())["endpoint"])
                client.send_multipart(_request(_frame()[None]))
                assert np.allclose(
                    np.frombuffer(client.recv(), "f4").reshape(20, 6), ROWS, atol=2e-3
                )
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 128 + signal.SIGINT
        finally:
            process.kill()
