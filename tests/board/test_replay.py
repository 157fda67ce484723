import json

import numpy as np
import pytest
from support.raw_tasks import changed, edited, without
from support.shared import SHARED, needs_shared
from support.traces import OUTPUTS, small_trace

from pumice.board.replay.run import replay
from pumice.emulator.machine import Machine
from pumice.isa.program import parse_edit
from pumice.isa.registers import CNA, DPU
from pumice.isa.trace_reader import load_trace

INDEX = SHARED / "traces/index.json"
CASES = json.loads(INDEX.read_text())["cases"] if INDEX.exists() else []


def board(driver):
    """Stands in for a board: it has caches, chooses its own addresses and explains nothing."""
    return Machine(driver, strict=True, foreign=True, faithful=True)


@needs_shared
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_other_drivers_programs(case):
    trace = load_trace(SHARED / "traces" / case["file"])
    outcome = replay(trace)
    assert (outcome.failure, outcome.checked) == (None, case["n_checked"])
    relocated = replay(trace, board(trace.abi.replace("rocket", "rocket-patched")), unsafe=True)
    assert (relocated.failure, relocated.largest_error) == (None, outcome.largest_error)


@needs_shared
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("int8_requant-c96-8x8-o64-zp", "DPU.BS_OW_OP.OW_OP=0"),
        ("k_accum-32x352x48", "DPU.EW_CFG.EW_ALU_ALGO=4"),
        ("lut-silu-1024", "DPU.OUT_CVT_SHIFT.MINUS_EXP=11"),
        ("fp16_fp32-mtx-1x1024x1024", "CNA.DMA_CON2.SURF_STRIDE=-2"),
    ],
)
def test_a_changed_field_fails_the_case(name, setting):
    outcome = replay(load_trace(SHARED / f"traces/{name}.npz"), edits=[parse_edit(setting)])
    assert outcome.failure


@pytest.mark.parametrize(
    ("driver", "chained"), [("rknpu", True), ("rocket", False), ("rocket-patched", True)]
)
def test_a_board_gets_relocated_programs_and_is_left_clean(driver, chained):
    machine = board(driver)
    outcome = replay(small_trace(driver.partition("-")[0], chained=chained), machine, repeat=3)
    assert (outcome.failure, outcome.runs, outcome.checked) == (None, 3, 3 * 512)
    counters = machine.counters
    assert (counters.tasks, counters.bytes_allocated, counters.bytes_leaked) == (6, 0, 0)
    assert list(machine.log) == outcome.warnings == []


def no_weight_bank(task):
    return edited(task, CNA.CBUF_CON0, data_bank=12, weight_bank=0)


def test_a_hazard_reaches_a_board_only_when_unsafe():
    machine, trace = board("rknpu"), small_trace(change=no_weight_bank)
    failure = replay(trace, machine).failure
    assert "no-weight-bank" in failure and "--unsafe" in failure
    assert machine.counters.submits == 0
    assert "timed out" in replay(trace, machine, unsafe=True).failure
    assert machine.counters.submits == 1


@pytest.mark.parametrize("iova", [0, OUTPUTS + 0x440])
def test_a_stray_address_never_reaches_a_board(iova):
    machine, trace = board("rknpu"), small_trace(change=lambda task: changed(task, {0x4020: iova}))
    assert "unmapped-memory" in replay(trace, machine, unsafe=True).failure
    assert machine.counters.submits == 0
    assert "unmapped-memory" in replay(trace).failure


def test_a_board_with_another_driver_is_named():
    assert "a program for rknpu" in replay(small_trace(), board("rocket")).failure
    assert "patched rocket" in replay(small_trace("rocket", chained=True), board("rocket")).failure


def test_a_missing_link_is_refused():
    trace = small_trace(chained=False)
    trace.submits[0].jobs[0].chained = True
    assert "missing-link" in replay(trace).failure


@pytest.mark.parametrize(
    "damage", [{"core_mask": 6}, {"subcore_task": [(0, 3)] * 3}, {"task_number": 0}, {"flags": 4}]
)
def test_an_ioctl_that_contradicts_its_jobs_is_refused(damage):
    trace = small_trace()
    vars(trace.submits[0]).update(damage)
    assert "would not start its jobs" in replay(trace).failure


@pytest.mark.parametrize("value", [1.0, np.nan, np.inf])
def test_one_wrong_value_fails_every_run(value):
    trace = small_trace()
    trace.checks[1].expected[5] += value
    trace.checks[1].rtol = 1e-6
    outcome = replay(trace, repeat=2)
    assert (outcome.wrong, outcome.failed_runs) == (2, 2)
    assert f"{trace.checks[1].iova[5]:#x}" in outcome.failure


def test_a_trace_without_checks_does_not_pass():
    trace = small_trace()
    trace.checks.clear()
    assert "no results" in replay(trace).failure


def test_a_field_that_no_task_writes_cannot_be_set():
    trace = small_trace(change=lambda task: without(task, DPU.BS_OW_OP))
    assert "incomplete-task" in replay(trace).warnings[0]
    assert "no task writes" in replay(trace, edits=[parse_edit("dpu.bs_ow_op.ow_op=1")]).failure


@pytest.mark.parametrize(("chained", "flags"), [(False, 1), (True, 3)])
def test_rocket_flags_that_the_replay_would_drop_are_refused(chained, flags):
    trace = small_trace("rocket", chained=chained)
    trace.submits[0].jobs[0].flags = flags
    assert f"has flags {flags:#x}" in replay(trace).failure
