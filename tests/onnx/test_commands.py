"""`pumice plan`, `bench` and `verify` on an ONNX file."""

import json

import numpy as np
import pytest
from support.numbers import random
from support.onnx_files import model

from pumice.cli import main
from pumice.onnx import measure


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "(float[N, T, 256] x) => (float[] y) { h = MatMul(x, w) y = Tanh(h) }"
    (tmp_path / "m.onnx").write_bytes(model(text, w=random((256, 512)) / 16))

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[status]

    return run


def test_plan_predicts_what_bench_counts(run, monkeypatch):
    monkeypatch.setattr(measure, "_RUNS", (1, 1))
    plan, bench = (json.loads(run(f"{name} m.onnx 2x40x256 --json")) for name in ("plan", "bench"))
    assert plan["kind"] == "predicted" and plan["npu_macs"] == 80 * 256 * 512
    assert all(plan[name] == bench[name] for name in ("npu_macs", "tasks", "submits"))
    assert bench["bytes_synced"] and bench["predicted"]["device_us"] == plan["device_us"] > 0
    assert "100.00% on the NPU" in run("plan m.onnx 1x40x256 --cores 1")
    assert "say nothing of a board" in run("bench m.onnx 1x40x256")


def test_verify_finds_the_rounding_of_fp16(run):
    np.savez("inputs.npz", x=random((1, 40, 256)))
    found = json.loads(run("verify m.onnx inputs.npz --json"))["outputs"]["y"]
    assert 1e-5 < found["error"] < 3e-3 and found["correlation"] > 0.99999
    assert "made-up inputs" in run("verify m.onnx 1x4x256")
    assert measure.agreement(np.float32([1, np.nan]), np.float32([1, 2]))["error"] is None


def test_wrong_words_are_named(run):
    np.savez("wide.npz", x=np.zeros((1, 4, 256)))
    for line, cause in [
        ("plan m.onnx", "x ['N', 'T', 256]"),
        ("plan m.onnx 1x4x255", "not [1, 4, 255]"),
        ("plan m.onnx 99999x99999x256", "beyond the limit"),
        ("plan m.onnx cat.jpg", "shapes such as"),
        ("plan m.onnx 1x4x256 --quant w4a8", "--quant doesn't apply"),
        ("bench missing.onnx", "No such file"),
        ("verify m.onnx wide.npz", "takes float32"),
    ]:
        assert cause in run(line, status=1)
