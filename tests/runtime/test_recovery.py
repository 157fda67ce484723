"""One more try after a fault, a stop when the NPU stays down, and what both leave behind."""

from contextlib import suppress

import numpy as np
import pytest
from support import chains
from support.faults import JOB_FAULTS, arm, assert_all_freed, disarm, events, held
from support.marks import slow
from support.numbers import BFLOAT16, product, random

import pumice
from pumice import ops
from pumice.board.replay.run import replay
from pumice.compiler.target import Target
from pumice.driver import rknpu
from pumice.driver.base import Role
from pumice.driver.discovery import open_driver
from pumice.emulator.machine import Machine
from pumice.isa.geometry import workload
from pumice.isa.trace_reader import load_trace
from pumice.runtime.opening import device_on

A, B = random((8, 512), np.int8), random((512, 960), np.int8)
DRIVERS = ["rknpu", "rocket"]


def opened(machine, cores=None):
    return device_on(open_driver(machine, None, cores), machine)


def is_right(npu, a=A, b=B, **options):
    return np.array_equal(npu.matmul(a, b, **options), product(a, B))


@pytest.fixture
def lone(npu):
    """One core, so that a program's jobs and the canary's come in a known order."""
    with pumice.open(npu.name, cores=1, strict=True) as device:
        assert is_right(device)
        yield device
    assert_all_freed(device._machine)


@pytest.mark.parametrize("fault", JOB_FAULTS)
def test_a_failed_job_costs_a_known_job_on_each_core_and_one_more_try(npu, fault, caplog):
    machine = npu._machine
    assert is_right(npu) and not caplog.records
    npu._context.backend.executor.timeline = calls = []
    arm(machine, fault)
    assert is_right(npu, ~A)
    jobs = [event.thread for event in calls if event.call.counts.submits]
    assert sorted(jobs[:3]) == sorted(jobs[3:]) == [0, 1, 2]
    assert npu.stats.retries == 1
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("pumice", "WARNING")
    assert "a job on" in record.getMessage() and "once more" in record.getMessage()
    npu.close()
    assert_all_freed(machine)


def test_a_second_failure_raises_and_leaves_the_device_open(lone, monkeypatch):
    executor, jobs = lone._context.backend.executor, []

    def fail_all_but_the_canary(program, *arguments, run=executor.run):
        jobs.append(bool(arguments))
        lone._machine.faults.timeouts = int(jobs[-1])
        run(program, *arguments)

    with monkeypatch.context() as patch, pytest.raises(pumice.DeviceError, match="failed twice"):
        patch.setattr(executor, "run", fail_all_but_the_canary)
        lone.matmul(~A, B)
    assert jobs == [True, False, True, False]
    assert is_right(lone, ~A)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_failed_canary_stops_the_device_for_good(npu, wrong):
    machine, w, x = npu._machine, npu.pack(B), npu.asarray(A)
    assert is_right(npu, b=w)
    if wrong:
        machine.faults.timeouts, machine.faults.corrupt = 1, lambda task: True
    else:
        machine.faults.wedged = True
    with pytest.raises(pumice.DeviceError, match="wrong result" if wrong else "known job"):
        npu.matmul(~A, w)
    disarm(machine)
    before = machine.counters
    for call in (lambda: npu.matmul(A, w), lambda: npu.pack(B), lambda: npu.empty(4)):
        with pytest.raises(pumice.DeviceError, match=r"stopped answering.*off and on"):
            call()
    assert machine.counters == before and np.array_equal(x.numpy(), A)
    npu.close()
    assert_all_freed(machine)
    with opened(machine) as again:
        assert is_right(again)


def test_the_canary_notices_any_one_dead_core():
    for core in range(3):
        machine = Machine("rknpu")
        with opened(machine) as npu:
            machine._driver.set_stuck(core, True)
            machine.faults.timeouts = 1
            with pytest.raises(pumice.DeviceError, match=f"known job .a job on core {core}"):
                npu.matmul(A[:, :32], B[:32, :32])


@pytest.mark.parametrize(
    "failed", [(), ("float16", "float16.rows"), ("float16", "float16.rows", "int8", "int8.rows")]
)
@pytest.mark.parametrize("driver", DRIVERS)
def test_the_canary_needs_no_memory_and_no_family_that_failed_the_self_test(driver, failed):
    machine, seen = Machine(driver, strict=True), set()
    target = Target(driver, failed=frozenset(f"matmul.{name}" for name in failed))
    with device_on(open_driver(machine), machine, target) as npu:
        a, b = (random((32, 32)).astype(BFLOAT16) for _ in "ab")
        expected = npu.matmul(a, b)
        machine.faults.allocation_failures, machine.faults.timeouts = 100, 1
        machine.faults.corrupt = lambda task: seen.add(workload(task).precision.name)
        assert np.array_equal(npu.matmul(a, b), expected) and npu.stats.retries == 1
        assert machine.faults.allocation_failures == 100
    assert ("FLOAT16" in seen) == (not failed)


def test_a_fault_that_ctrl_c_hides_is_examined_by_the_next_call(lone, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    lone._machine.faults.wedged = True
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lone._context.backend.executor, "_error", interrupt)
        lone.matmul(A, B)
    submits = lone._machine.counters.submits
    with pytest.raises(pumice.DeviceError, match="an earlier job failed"):
        lone.matmul(A, B)
    assert lone._machine.counters.submits == submits + 1


def test_wrong_data_and_the_emulators_objections_are_not_tried_again(lone):
    with pytest.raises(pumice.PumiceError, match="NaN"):
        lone.compile(ops.silu, place="npu")(np.full((4, 64), np.nan, np.float16))
    lone._machine.faults.drop_sync = 1
    with pytest.raises(pumice.EmulatorError):
        lone.matmul(~A, B)
    assert lone.stats.retries == 0 and is_right(lone, ~A)
    lone._machine.log.clear()


def test_a_job_that_an_old_rknpu_aborts_for_a_signal_is_a_fault():
    machine = Machine("rknpu", version=(0, 8, 2))
    with opened(machine) as npu:
        machine.faults.interrupts = 1
        assert is_right(npu) and npu.stats.retries == 1


def test_a_recording_of_a_recovery_replays(npu, tmp_path):
    with npu.record(tmp_path / "case.npz"):
        arm(npu._machine, "timeouts")
        assert is_right(npu) and npu.stats.retries == 1
    outcome = replay(load_trace(tmp_path / "case.npz"))
    assert outcome.checked and not outcome.failure


# A job of rocket's that outlives its wait


@pytest.mark.parametrize("strict", [False, True])
def test_a_late_job_is_awaited_before_anything_else_runs(strict):
    machine = Machine("rocket", strict=strict)
    with opened(machine) as npu:
        assert is_right(npu)
        machine.faults.overdue_waits = 1
        assert is_right(npu, ~A) and npu.stats.retries == 1
    assert_all_freed(machine)


@pytest.mark.parametrize("ends", [False, True])
def test_nothing_is_freed_or_closed_under_a_job_that_does_not_end(ends, caplog):
    machine = Machine("rocket", strict=True)
    npu = opened(machine)
    w = npu.pack(B[:32, :32])
    machine.faults.overdue_waits = 100
    with pytest.raises(pumice.DeviceError, match=r"stopped answering.*still unfinished"):
        npu.matmul(A[:, :32], w)
    before = machine.counters.bytes_allocated
    del w
    assert held(npu) and machine.counters.bytes_allocated == before
    if ends:
        disarm(machine)
    files = npu._context.backend.driver._ports
    npu.close()
    assert [file.closed for file in files] == [ends, True, True] and not machine.log
    assert (machine.counters.bytes_allocated == 0) == ends
    assert ("stay until exit" in caplog.text) != ends


# What a program changes in place


def assert_right_after_a_fault_at_each_job(npu, call):
    """`call(seed)` gives a result. A run with another seed leaves stale data everywhere."""
    machine = npu._machine
    expected = [np.array(call(seed)) for seed in (0, 1)]
    (jobs,) = events(machine, lambda: call(1), "timeouts").values()
    assert not np.array_equal(*expected)
    for job in range(jobs):
        machine.faults.head_start = job % 2
        arm(machine, JOB_FAULTS[job % 3], after=job)
        assert np.array_equal(call(job % 2), expected[job % 2]), job
    return jobs


def test_sums_over_several_waves_start_afresh(npu):
    a, w = random((2, 4, 40000), np.int8), npu.pack(random((40000, 40), np.int8))
    out = np.empty((4, 40), np.int32)
    assert_right_after_a_fault_at_each_job(npu, lambda seed: npu.matmul(a[seed], w, out=out))


def test_device_arrays_that_tasks_read_and_write_where_they_lie(npu):
    chains.enable(npu)
    a, b = npu.asarray(random((2, 64, 64), np.int8)), random((64, 64), np.int8)
    out = npu.empty((64, 64), np.int32)
    f = npu.compile(ops.matmul, place="npu")
    npu._context.backend.executor.timeline = calls = []
    assert np.array_equal(f(a[0], b, out=out), product(a[0], b))
    assert "gather" not in {event.call.kernel.name for event in calls}
    assert_right_after_a_fault_at_each_job(npu, lambda seed: f(a[seed], b, out=out))


def test_an_output_that_is_also_an_input(npu):
    w = npu.pack(random((64, 64)))
    f = npu.compile(lambda x: x + (x + x @ w) @ w, place="auto")

    def call(seed):
        x = random((256, 64), seed=seed)
        return f(x, out=x)

    assert assert_right_after_a_fault_at_each_job(npu, call) >= 2


def appending(npu):
    """Appends 12 tokens over the edge of a page, in two layers, and then reads them back."""
    cache, past = npu.kv_cache(2, 1, 32), random((250, 1, 32))

    def layers(x):
        x = ops.attention(x, x, x, cache=cache[0])
        return ops.attention(x, x, x, cache=cache[1])

    f = npu.compile(layers, place="npu")
    with cache.appending(250):
        f(past)
    return cache, f


def test_appends_to_a_cache(npu):
    cache, f = appending(npu)

    def call(seed):
        cache.truncate(250)
        for part in random((2, 12, 1, 32), seed=seed):
            with cache.appending(12):
                result = f(part)
        return result

    assert assert_right_after_a_fault_at_each_job(npu, call) == 16


def test_a_failed_append_may_be_made_again_with_other_data(npu, monkeypatch):
    def run_and_then_fail(attempt, guard=npu._context.backend.guard):
        guard(attempt)
        raise KeyboardInterrupt

    (cache, f), (x, y) = appending(npu), random((2, 12, 1, 32))
    with cache.appending(12):
        expected = f(y)
    cache.truncate(250)
    with cache.appending(12):
        with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
            patch.setattr(npu._context.backend, "guard", run_and_then_fail)
            f(x)
        assert np.array_equal(f(y), expected)


def test_a_cache_rolls_back_on_a_device_that_stops(npu):
    cache, f = appending(npu)
    npu._machine.faults.wedged = True
    with pytest.raises(pumice.DeviceError, match="stopped") as caught, cache.appending(12):
        f(random((12, 1, 32)))
    assert cache.length == 250 and "answering" not in str(caught.value.__context__)


def test_a_weight_whose_update_failed_is_refused_until_the_next(npu):
    w = npu.pack(B)
    f = npu.compile(lambda a: a @ w, place="npu")
    f(A)
    npu._machine.faults.sync_failures = 2
    with pytest.raises(pumice.DeviceError, match=r"failed twice.*sync"):
        w.update(~B)
    for use in (lambda: f(A), lambda: npu.matmul(A, w), w._tiles):
        with pytest.raises(pumice.DeviceError, match="update it again"):
            use()
    assert is_right(npu)
    w.update(~B)
    assert np.array_equal(f(A), product(A, ~B))


# Failed allocations and syncs, and interrupted requests

SMALL_FAULTS = ["allocation_failures", "sync_failures", "interrupted_requests"]


def outcome(fault, action):
    """What `action` returns, or None after the one error that the fault may cause."""
    allowed = {"allocation_failures": pumice.OutOfMemoryError, "sync_failures": pumice.DeviceError}
    with suppress(allowed.get(fault, ())):
        return action()


@pytest.mark.parametrize("fault", SMALL_FAULTS)
@pytest.mark.parametrize("driver", DRIVERS)
def test_at_each_step_of_an_open(driver, fault):
    machine = Machine(driver)
    (count,) = events(machine, lambda: opened(machine, (0, 1)).close(), fault).values()
    assert count >= 4
    for after in range(count):
        arm(machine, fault, after)
        if npu := outcome(fault, lambda: opened(machine, (0, 1))):
            npu.close()
        assert not getattr(machine.faults, fault)
        assert_all_freed(machine)


def pack(npu):
    w = npu.pack(B[:64, :192])
    return lambda: npu.matmul(A[:, :64], w)


def compile_a_chain(npu):
    x, w = random((4, 64), np.float16), random((64, 64), np.float16) / 8
    f = npu.compile(lambda x: ops.silu(x @ w) @ w, place="npu")
    f(x)
    return lambda: f(x)


def grow_a_cache(npu):
    cache, x = npu.kv_cache(2, 2, 32), random((4, 2, 32))
    with cache.appending(4):
        result = ops.attention(x, x, x, cache=cache[1])
    return lambda: result


def making(driver, make, fault):
    """Packing meets every fault in the quick tests, and the slower two meet one each."""
    quick = [("rknpu", compile_a_chain, "sync_failures")]
    quick.append(("rocket", grow_a_cache, "allocation_failures"))
    case = driver, make, fault
    return case if make is pack or case in quick else slow(*case)


@pytest.mark.parametrize(
    ("driver", "make", "fault"),
    [
        making(driver, make, fault)
        for driver in DRIVERS
        for make in (pack, compile_a_chain, grow_a_cache)
        for fault in SMALL_FAULTS
    ],
)
def test_at_each_step_of_making_something(driver, make, fault, monkeypatch):
    # Without shared arenas, every buffer needs the kernel.
    monkeypatch.setattr(rknpu, "_LARGEST_ARENA", dict.fromkeys(Role, 0))
    machine = Machine(driver, strict=True)

    def memory():
        npu._context._programs.clear()
        return held(npu), machine.counters.bytes_allocated

    with opened(machine, (0, 1)) as npu:
        before = memory()
        (count,) = events(machine, lambda: make(npu), fault).values()
        expected = make(npu)()
        assert count
        for after in range(count):
            assert memory() == before
            arm(machine, fault, after)
            result = outcome(fault, lambda: make(npu)())
            assert not getattr(machine.faults, fault)
            assert np.array_equal(make(npu)() if result is None else result, expected)
    assert_all_freed(machine)


def test_a_page_that_does_not_fit_whole_takes_nothing(npu):
    cache, before = npu.kv_cache(8, 3, 256), held(npu)
    arm(npu._machine, "allocation_failures", after=2, count=2)
    with pytest.raises(pumice.OutOfMemoryError), cache.appending(1):
        pass
    assert held(npu) == before and cache.nbytes == 0
