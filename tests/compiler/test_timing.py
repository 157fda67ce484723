from collections import Counter

import numpy as np
import pytest
from support.scripts import script

import pumice
from pumice.compiler import fitting, pricing, timing
from pumice.compiler.planner import Problem
from pumice.compiler.schedule import Steps
from pumice.compiler.target import Target
from pumice.compiler.tasks.matmul import matmul_task
from pumice.host.types import Precision
from pumice.isa.geometry import Workload, workload

FIT = script("benchmarks/fit_timing.py")
SCHEDULES = script("benchmarks/schedules.py")
STEADY = [row for row in FIT.published() if row.steady]


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_the_profiles_are_the_fit(driver):
    fitted = FIT.profile(FIT.fit(STEADY), driver, 800)
    assert timing.profile(driver, 800) == pytest.approx(fitted, rel=0.01)


def test_the_model_predicts_configurations_left_out_of_its_fit():
    fits = FIT.left_out(STEADY, [row.configuration for row in STEADY])
    for predict in (FIT.modelled, FIT.planned):
        median, ninetieth, _ = FIT.errors(list(map(predict, fits, STEADY)))
        assert median <= 0.10 and ninetieth <= 0.25
    wrong = [values | {"core_rate": 2 * values["core_rate"]} for values in fits]
    assert FIT.errors(list(map(FIT.modelled, wrong, STEADY)))[1] > 0.25


def test_a_refit_finds_a_boards_parameters_despite_an_outlier():
    board = timing.profile("rknpu")._replace(submit_us=130, core_rate=7000)
    works = [Workload(Precision.INT8, size, 0, size, 0) for size in (1 << n for n in range(14, 24))]
    blank = [fitting.Sample(Counter([work]), 1, 1, 0) for work in works]
    samples = [sample._replace(us=sample.predicted(board)) for sample in blank]
    samples[5] = samples[5]._replace(us=3 * samples[5].us)
    names = ("submit_us", "core_rate", "input_rate")
    assert fitting.refit(timing.profile("rknpu"), names, samples) == pytest.approx(board, rel=0.03)


def test_wide_row_major_output_costs_what_was_measured():
    assert FIT.errors(FIT.pitch_ratios(timing.profile("rocket", 816)))[2] < 0.1


@pytest.mark.parametrize("rows_layout", [False, True])
def test_the_emulators_clock_sees_in_a_task_what_the_planner_priced(rows_layout):
    target = Target("rknpu", (0,))
    form = pricing.form_of(target, Precision.INT8, rows_layout=rows_layout)
    schedule = pricing.given(target, form, Problem(64, 512, 4096), (64, 512, 4096))
    assert schedule.tile == Steps(1, 64, 512, 4096)
    task = matmul_task(*schedule.matrices(64, 512, 4096), "rknpu", features=0, weights=0, output=0)
    assert workload(task) == schedule.work(64, 512, 4096)
    assert bool(target.profile.stepping(workload(task))) == rows_layout


W4A8 = [case for case in SCHEDULES.CASES if case.precision is Precision.INT4]


@pytest.mark.parametrize("case", W4A8, ids=lambda case: "x".join(map(str, case.shape)))
def test_w4a8_calls_meet_their_limits_under_the_fixed_model(case):
    m, k, n = case.shape
    rows = np.zeros((m, k), np.int8)
    with pumice.open("emulator") as npu:
        jobs = SCHEDULES.record(npu, rows, npu.pack(np.zeros((k, n), Precision.INT4.dtype)))
    assert 2 * m * k * n <= sum(workload(task).macs for job in jobs for task in job.tasks)
    on_one_core = [job._replace(core=0) for job in jobs]
    assert SCHEDULES.price(jobs, rows)[1] <= case.call_ms < SCHEDULES.price(on_one_core, rows)[1]


@pytest.mark.parametrize(
    "case",
    [case for case in SCHEDULES.CASES if case not in W4A8],
    ids=lambda case: "x".join(map(str, case.shape)),
)
def test_real_tasks_meet_their_limits_under_a_fixed_model_and_our_own(case):
    m, k, n = case.shape
    zero = np.zeros((), case.precision.dtype)
    a, b = np.broadcast_to(zero, (m, k)), np.broadcast_to(zero, (k, n))
    with pumice.open("emulator") as npu:
        jobs = SCHEDULES.record(npu, a, npu.pack(b))
        assert npu._context.backend.scratch_bytes <= 256e6
        packed_per_call = SCHEDULES.record(npu, a, b)
    tasks = [task for job in jobs for task in job.tasks]
    assert m * k * n <= sum(workload(task).macs for task in tasks) <= 1.02 * m * k * n

    device_ms, call_ms = SCHEDULES.price(jobs, a)
    assert device_ms <= case.device_ms and call_ms <= case.call_ms
    assert SCHEDULES.price(packed_per_call, a)[0] <= case.device_ms
    assert SCHEDULES.price([job._replace(core=0) for job in jobs], a)[0] > case.device_ms

    target = Target("rknpu", mhz=1000)
    own = pricing.searched(target, pricing.form_of(target, case.precision), Problem(m, k, n)).cost
    assert own.device_us <= 1000 * case.device_ms and own.call_us <= 1000 * case.call_ms
    assert (own.tasks, own.submits) == (len(tasks), sum(job.submits for job in jobs))
