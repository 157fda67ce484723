from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.bench import FlatMemory
from support.ioctls import client
from support.jobs import HALVES, Chain, as_cube, boot, run
from support.layouts import packed

from pumice.compiler.tasks.matmul import matmul_task
from pumice.driver import abi, capture
from pumice.driver.recorder import Recorder
from pumice.emulator.npu.core import Core
from pumice.errors import DeviceError, TraceError
from pumice.host.types import Precision
from pumice.isa import encoding
from pumice.isa.trace_reader import load_trace


@pytest.fixture
def path(tmp_path):
    return tmp_path / "case.npz"


def wrong_elements(trace):
    """Replays a trace on a bare core, as the format describes, and counts the checks that fail."""
    memory = FlatMemory(trace.regions)
    core = Core(0, driver=trace.abi, foreign=False, warn=pytest.fail)
    wrong = 0
    for number, submit in enumerate(trace.submits):
        for iova, data in submit.writes:
            memory.bytes(iova, data.size)[:] = data
        for job in submit.jobs:
            core.begin_job(False)
            starts, count = (job.tasks[:1], len(job.tasks)) if job.chained else (job.tasks, 1)
            for task in starts:
                amount = encoding.amount(task.amount + 4 * (trace.abi == "rknpu"))
                list(core.start(memory, task.regcmd, amount, count))
        for checks in trace.checks:
            due = checks.submit == number
            for iova, value in zip(checks.iova[due].tolist(), checks.expected[due], strict=True):
                wrong += memory.bytes(iova, value.itemsize).tobytes() != value.tobytes()
    return wrong


def stored(submit):
    return sum(write.data.size for write in submit.writes)


@pytest.mark.parametrize("strict", [True, False])
def test_jobs_built_earlier_are_recorded_and_only_changes_are_stored(name, path, strict):
    machine, driver = boot(name, strict=strict)
    chain = Chain(driver, "abc")
    job = chain.job()
    chain.check(job)
    with driver.record(path):
        chain.check(job)
        chain.check(job)
        run(job.calls)
    chain.check(job)
    trace = load_trace(path)
    assert [stored(submit) for submit in trace.submits[1:]] == [HALVES.nbytes, 0]
    assert not any(w.iova == chain.written["a"].iova for w in trace.submits[0].writes)
    assert trace.checks[0].expected.size == 3 * 3 * HALVES.rows * HALVES.columns
    assert wrong_elements(trace) == 0 and not machine.log
    trace.submits[1].writes.clear()
    assert wrong_elements(trace) > 0


def test_what_an_unrecorded_job_left_is_stored_and_a_recorded_result_is_not(name, path):
    _, driver = boot(name)
    chain = Chain(driver, "abc")
    jobs = [chain.job([task]) for task in chain.tasks]
    expected = chain.feed()
    run(jobs[0].calls)
    with driver.record(path):
        run(jobs[1].calls + jobs[2].calls)
    trace = load_trace(path)
    places = [{write.iova for write in submit.writes} for submit in trace.submits]
    assert chain.written["a"].iova in places[0] and chain.written["b"].iova not in places[1]
    checks = trace.checks[0]
    assert checks.expected[checks.submit == 1].tobytes() == as_cube(expected).tobytes()
    assert wrong_elements(trace) == 0


def test_three_cores_and_buffers_that_come_and_go(name, path):
    machine, driver = boot(name)

    def work(core):
        for seed in range(3):
            Chain(driver, "ac", core, seed=3 * core + seed).check()

    with driver.record(path), ThreadPoolExecutor(3) as pool:
        list(pool.map(work, driver.cores))
    trace = load_trace(path)
    places = [submit.fd if name == "rocket" else submit.jobs[0].core for submit in trace.submits]
    assert sorted(places) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert wrong_elements(trace) == 0
    driver.close()
    assert machine.counters.bytes_allocated == 0 and not machine.log


@pytest.mark.parametrize("flags", [abi.JobFlag.PC, abi.JobFlag.PC | abi.JobFlag.NONBLOCK])
def test_a_program_that_makes_its_own_ioctls(name, path, flags):
    program = client(name, strict=True)
    a = np.arange(128).reshape(4, 32)
    with Recorder(path, name) as recorder:
        recorder.attach(program.port)
        features, weights, output, commands = (program.create(4096) for _ in range(4))
        places = {"features": features.iova, "weights": weights.iova, "output": output.iova}
        task = matmul_task(HALVES, HALVES, name, **places)
        features.put(as_cube(a))
        weights.put(packed(2 * np.eye(32, dtype="f2"), Precision.FLOAT16))
        commands.put(encoding.encode([task], commands.iova, linked=False).words)
        for written in (features, weights, commands):
            program.flush(written)
        listed = [(commands.iova, encoding.length(task))]
        if name == "rknpu":
            assert program.submit(program.describe(listed), flags=flags).flags == flags
        else:
            program.submit(listed, [features, weights, commands], [output])
        program.free(weights)
    trace = load_trace(path)
    assert trace.checks[0].expected.tobytes() == as_cube(2 * a).tobytes()
    assert wrong_elements(trace) == 0


def test_a_failed_job_is_kept_without_checks(name, path):
    machine, driver = boot(name)
    chain = Chain(driver)
    machine.faults.timeouts = 1
    with pytest.raises(DeviceError, match="results are lost"), driver.record(path):
        chain.check()
    trace = load_trace(path)
    assert len(trace.submits) == 1 and not trace.checks


def test_past_the_limit_the_program_goes_on_and_the_start_is_kept(name, path, monkeypatch):
    monkeypatch.setattr(capture, "MOST_BYTES", 1 << 20)
    _, driver = boot(name, strict=False)
    chain = Chain(driver)
    job = chain.job()
    with pytest.raises(TraceError, match=r"at most 1 MiB.*has the first"), driver.record(path):
        for _ in range(130):
            chain.check(job)
    trace = load_trace(path)
    assert 50 < len(trace.submits) < 130 and wrong_elements(trace) == 0


def test_bad_paths_fail_at_once_and_an_empty_recording_replaces_nothing(path):
    _, driver = boot("rknpu")
    for bad in (path.parent, path / "inside.npz"):
        with pytest.raises(TraceError, match="can't record to"), driver.record(bad):
            pytest.fail("the block ran")
    path.write_bytes(b"precious")
    with pytest.raises(TraceError, match="nothing was submitted"), driver.record(path):
        pass
    assert path.read_bytes() == b"precious" and list(path.parent.iterdir()) == [path]
