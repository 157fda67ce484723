import json

import numpy as np
import pytest
from support import models
from support.cli import COMMAND, run_pumice

import pumice
from pumice.board.bench import check, matmuls
from pumice.board.bench.matmuls import Case
from pumice.cli import main
from pumice.compiler import timing
from pumice.driver import linux
from pumice.emulator.machine import Machine
from pumice.host.types import Precision
from pumice.isa.geometry import workload
from pumice.llm.measure import speed
from pumice.runtime import opening

SLOW_BOARD = {"submit_us": 130, "core_rate": 4000, "bus_rate": 9000, "efficiency": 0.7}


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(matmuls, "SUITE", (Case(Precision.INT8, 8, 256, 512),))
    monkeypatch.setattr(matmuls, "_RUNS", range(1, 1))

    def run(*words, status=0):
        capsys.readouterr()
        assert main(["bench", *map(str, words)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    return run


def stand_in_for_a_board(monkeypatch, driver):
    """An emulated machine in the real one's place, timed by a clock that pumice doesn't know."""
    truth = timing.profile(driver)._replace(**SLOW_BOARD)
    machine = Machine(driver, clock=lambda task, cores: truth.task(workload(task), cores) / 1e6)
    real = matmuls.busy_us

    def modelled(device, run):
        before = machine.counters
        _, host_us, events = real(device, run)
        spans = 1e6 * (np.array(machine.counters.seconds) - before.seconds)
        submits = (machine.counters.submits - before.submits) / max(1, np.count_nonzero(spans))
        return spans.max() + submits * truth.submit_us, host_us, events

    for module in (linux, opening):
        monkeypatch.setattr(module, "LinuxSystem", lambda: machine)
    monkeypatch.setattr(matmuls, "busy_us", modelled)
    return machine


def test_a_board_is_measured_and_its_refit_reaches_the_planner(bench, monkeypatch):
    machine = stand_in_for_a_board(monkeypatch, "rknpu")
    machine.files["/sys/class/devfreq/dmc/governor"] = b"dmc_ondemand\n"
    machine.files["/dev/kmsg"] = b"3,1,1,-;RKNPU: job timeout, long ago\n"
    facts = bench("--json")
    found = facts["calibration"]
    assert found["refit_error"] < 0.03 and found["published_model_error"] > 0.3
    assert found["smallest_job_us"] == pytest.approx(134, rel=0.02)
    assert found["npu_rate_alone"] == pytest.approx(8.4, rel=0.1) and found["cpu_rate_alone"] > 0
    assert facts["kernel_faults"] == 0 and "DDR clock" in [f["topic"] for f in facts["doctor"]]
    with pumice.open() as npu:
        profile = npu._context.backend.target.profile
    assert {name: getattr(profile, name) for name in SLOW_BOARD} == pytest.approx(SLOW_BOARD, 0.1)

    before, after = facts["matmuls"][0], bench(8, 256, 512, "--json")["matmuls"][0]
    assert before["predicted_device_us"] < 0.6 * before["measured_device_us"]
    assert after["predicted_device_us"] == pytest.approx(after["measured_device_us"], rel=0.1)


def test_a_kernel_fault_is_counted_and_keeps_the_refit_out(bench, monkeypatch):
    machine = stand_in_for_a_board(monkeypatch, "rocket")
    machine.files["/dev/kmsg"] = b""

    def log(task):
        if machine.counters.tasks > 50:
            machine.files["/dev/kmsg"] = b"3,9,9,-;rocket: NPU job timed out\n"
        return False

    machine.faults.corrupt = log
    printed = bench(status=1)
    assert "Kernel faults meanwhile: 1" in printed and "not stored" in printed
    with pumice.open() as npu:
        assert npu._context.backend.target.fitted is None


@pytest.mark.filterwarnings("ignore:.*failed or hung")
def test_a_board_without_int8_is_measured_in_fp16(bench, monkeypatch):
    machine = stand_in_for_a_board(monkeypatch, "rocket")
    machine.faults.corrupt = lambda task: workload(task).precision is Precision.INT8
    monkeypatch.setattr(matmuls, "SUITE", (*matmuls.SUITE, Case(Precision.FLOAT16, 4, 64, 64)))
    facts = bench("--json")
    assert [row["dtype"] for row in facts["matmuls"]] == ["float16"]
    assert facts["calibration"]["npu_rate_alone"] > 0 and facts["kernel_faults"] is None
    assert "selftest" in bench(4, 64, 64, status=1)


def test_a_wrong_result_is_an_error_not_a_speed(bench, monkeypatch):
    machine = stand_in_for_a_board(monkeypatch, "rknpu")
    pumice.open().close()
    machine.faults.corrupt = lambda task: workload(task).precision is Precision.INT8
    assert "is wrong" in bench(status=1)


def test_the_checks_reject_small_faults():
    a, b = check.operands(Precision.FLOAT16, 40, 2048, 50)
    right = a.astype(np.float32) @ b.astype(np.float32)
    assert check.verify(a, b, right) < 1e-5
    with pytest.raises(pumice.DeviceError):
        check.verify(a, b, right - np.outer(a[:, 7], b[7]))
    assert speed.verify(right, right + 3) < 1e-5
    with pytest.raises(pumice.DeviceError):
        speed.verify(right[::-1], right)


def test_the_board_path_runs_on_real_system_calls():
    inner = [*COMMAND, "bench", "4", "64", "64", "--device", "rknpu", "--json"]
    result = run_pumice("run", "--", *inner)
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout)
    assert facts["emulated"] and facts["soc"] and facts["matmuls"][0]["measured_device_us"] > 0


def test_the_emulator_says_what_it_is_and_stores_nothing(bench, state_home, tmp_path):
    path = tmp_path / "trace.json"
    printed = bench(256, 512, 3072, "--device", "emulator", "--trace", path)
    assert "Board times are predictions" in printed and "not a board" in printed
    assert not list(state_home.iterdir())

    events = json.loads(path.read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = {(tracks[e["tid"]], e["name"]) for e in events if e["ph"] == "X" and e["dur"] > 0}
    assert {(f"NPU core {core}", "submit") for core in range(3)} <= slices
    assert {("CPU", "stage"), ("CPU", "gather")} <= slices


def test_a_model_is_measured_beside_the_cpu(bench, tmp_path):
    folder, path = models.save_tiny_model(tmp_path), tmp_path / "trace.json"
    words = (folder, "--device", "emulator", "--prompt", 40, "--context", 8)
    facts = bench(*words, "--trace", path, "--json")
    assert facts["error"] < 0.1 and all(facts["prefill"].values()) and all(facts["decode"].values())
    events = json.loads(path.read_text())["traceEvents"]
    assert {e["pid"] for e in events if e["name"] == "submit"} == {1, 2}
    assert "decode after 8" in bench(*words)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--device cpu", "--device"),
        ("--dtype int4", "--dtype"),
        ("4 4", "three whole numbers"),
        ("100000 100000 100000 --device emulator", "limit"),
        ("4 4 4 --trace no/such/folder.json", "--trace"),
    ],
)
def test_bad_input_is_refused(bench, line, cause):
    assert cause in bench(*line.split(), status=1).splitlines()[-1]
