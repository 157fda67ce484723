"""`pumice report`."""

import json
import re
import sys
from pathlib import Path

import pytest
from support.cli import assert_refused, run_pumice

from pumice import cli
from pumice.board.private import without_private
from pumice.cli import report


def test_private_words_go_and_facts_stay(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "attic.lan")
    monkeypatch.setattr("getpass.getuser", lambda: "ada")
    private = ["attic", "Ada", "/home/ada/x", "~/x", "192.168.1.7", "fe80::1", "aa:bb:cc:00:11:22"]
    private += ["a@b.org", "https://proxy.lan/x", "0xffff8000123", "2001:db8:0:1:2:3:4:5"]
    for word in private:
        assert re.fullmatch(r"at \([A-Z]+\)", without_private({"text": f"at ({word})"})["text"])
    kept = {"text": "rknpu 0.9.8, 11.2 GB/s at 12:30:01, adapter 1/3", "steps": [{"cores": [0]}]}
    assert without_private(kept | {"serial": "1f", "cure": "ask ada"}) == kept


def test_a_failure_costs_no_other_result(tmp_path, monkeypatch):
    checks = {"doctor": ["doctor"], "wrong": ["verify", str(tmp_path / "gone")]}
    checks["selftest"] = ["selftest", "--family", "matmul.int8"]
    monkeypatch.setattr(report, "_CHECKS", checks)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "--no-model", "--device", "emulator"]) == 1
    text = Path("pumice-report.json").read_text()
    found = json.loads(text)
    assert [found[title]["status"] for title in checks] == ["passed", "failed", "passed"]
    assert found["emulated"] and "no folder" in found["wrong"]["failure"]
    assert found["selftest"]["result"]["families"]["matmul.int8"] == "passed"
    assert not re.search(r'[ "]/\w|serial', text)


@pytest.mark.parametrize(("kl", "status"), [(0.002, 0), (0.3, 1), (float("nan"), 1)])
def test_a_model_that_runs_but_is_wrong_fails(kl, status, tmp_path, monkeypatch):
    def result_of(words):
        return {"status": "passed", "result": {"mean_kl": kl} if words[0] == "verify" else {}}

    monkeypatch.setattr(report, "_result_of", result_of)
    assert cli.main(["report", "--device", "emulator", "-o", str(tmp_path / "report")]) == status


def test_another_file_is_not_replaced(tmp_path, run):
    (tmp_path / "notes").write_text("mine")
    assert_refused(run("report", "-o", tmp_path / "notes"), "is no report")
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.slow
def test_the_whole_report(tmp_path):
    result = run_pumice("report", "--device", "emulator", cwd=tmp_path, timeout=1800)
    assert result.returncode == 0 and "not of a board" in result.stdout, result.stderr
    text = (tmp_path / "pumice-report.json").read_text()
    assert json.loads(text)["model_speed"]["result"]["decode"]["measured_tokens_per_second"] > 0
    assert not re.search(r'[ "]/\w|serial', text)
