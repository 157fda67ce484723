import json

import pytest
from support.cli import assert_refused, run_pumice
from support.raw_tasks import changed
from support.traces import INPUTS, small_trace

from pumice.cli import main
from pumice.isa.trace_writer import save_trace


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUMICE_DEVICE", "emulator")
    save_trace(small_trace(), "good.npz")
    save_trace(small_trace("rocket"), "mainline.npz")
    save_trace(
        small_trace(change=lambda task: changed(task, {0x1040: 0x1B1, 0x1070: INPUTS})), "bad.npz"
    )


@pytest.fixture
def run(capsys):
    def run(line):
        status = main(line.split())
        printed = capsys.readouterr()
        return status, printed.out.splitlines(), printed.err

    return run


def test_replay_succeeds_only_if_every_case_passes(run):
    status, lines, _ = run("replay good.npz mainline.npz --repeat 2")
    assert (status, lines[-1]) == (0, "2 of 2 cases pass")
    assert lines[0].startswith("pass  good: 1024 values in 2 runs")
    status, lines, _ = run("replay .")
    assert (status, lines[-1]) == (1, "2 of 3 cases pass")
    assert lines[0].startswith("FAIL  bad: ") and "FC_DATA_BANK=1" in lines[0]


def test_replay_sets_fields(run):
    assert run("replay good.npz --set CNA.CONV_CON2.FEATURE_GRAINS=0x20")[0] == 0
    assert run("replay good.npz --set CNA.CNA_CONV_CON2.FEATURE_GRAINS=0x20")[0] == 0
    status, (line,), _ = run("replay good.npz --json --set CNA.CBUF_CON0.DATA_BANK=12")
    result = json.loads(line)
    assert (status, result["passed"], result["total"], result["emulated"]) == (1, 0, 1, True)
    assert "bank-split" in result["cases"][0]["failure"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--set CNA.CBUF_CON0.BANKS=1", "CNA.CBUF_CON0.DATA_BANK"),
        ("--set CNA.CBUF_CON0.DATA_BANK=16", "4 bits"),
        ("--set CNA.CBUF_CON0.DATA_BANK", "integer value"),
        ("--repeat 0", "--repeat"),
        ("--device cpu", "emulator"),
    ],
)
def test_replay_refuses_bad_options_before_it_runs(run, option, cause):
    status, lines, errors = run(f"replay good.npz {option}")
    assert status and not lines and cause in errors


def test_an_unreadable_trace_does_not_hide_the_others(run):
    status, lines, errors = run("replay absent.npz good.npz")
    assert (status, lines[-1]) == (1, "1 of 2 cases pass")
    assert "absent.npz: can't be read" in errors


@pytest.mark.parametrize("command", [["replay"], ["disasm"], ["diff", "good.npz"]])
def test_a_truncated_trace_gets_one_line(command, tmp_path):
    (tmp_path / "cut.npz").write_bytes((tmp_path / "good.npz").read_bytes()[:5000])
    assert_refused(run_pumice(*command, "cut.npz", cwd=tmp_path), "cut.npz", "damaged")


def test_disasm_gives_meanings_hazards_and_fields(run):
    assert run("disasm --brief good.npz")[1] == [
        "submit 0 job 0 task 0 at 0x200000: "
        "matmul 8x64x32 of int8 cube in 1+11 banks -> int32 cube",
        "submit 0 job 0 task 1 at 0x200380: matmul 8x64x32 of fp16 cube in 1+11 banks -> fp32 cube",
    ]
    lines = [" ".join(line.split()) for line in run("disasm bad.npz")[1]]
    assert lines[1].startswith("error: task 0: fc-data-bank")
    assert "CNA.CBUF_CON0 FC_DATA_BANK=1 WEIGHT_BANK=11 DATA_BANK=1" in lines
    fields = json.loads(run("disasm --json --zeros good.npz")[1][0])["tasks"][1]["fields"]
    assert fields["CNA.CBUF_CON0.FC_DATA_BANK"] == 0


def test_diff_names_fields_and_leaves_addresses_aside(run):
    assert run("diff good.npz mainline.npz")[0] == 0
    status, lines, _ = run("diff good.npz bad.npz")
    assert (status, lines[:-1]) == (1, ["tasks 0-1: CNA.CBUF_CON0.FC_DATA_BANK: 0 | 1"])
    found = json.loads(run("diff --json --addresses good.npz bad.npz")[1][0])["differences"]
    assert found[1] == {
        "field": "CNA.FEATURE_DATA_ADDR.FEATURE_BASE_ADDR",
        "a": INPUTS + 0x2000,
        "b": INPUTS,
        "tasks": [1],
    }


def test_diff_reports_a_missing_task(run):
    shorter = small_trace()
    shorter.submits[0].jobs[0].tasks.pop()
    save_trace(shorter, "short.npz")
    status, lines, _ = run("diff good.npz short.npz")
    assert status == 1 and lines[0].startswith("task 1: task: matmul 8x64x32 of fp16")
