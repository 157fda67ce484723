import ctypes
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.cli import environment
from support.jobs import Chain, boot, from_cube, run
from support.raw_tasks import matmul, standalone, with_lookup, with_readers, with_table

from pumice.driver import abi
from pumice.driver.abi import JobFlag, MemFlag
from pumice.driver.base import Role
from pumice.driver.port import IOCTL
from pumice.errors import DeviceError, EmulatorError, HazardError
from pumice.host.types import Precision
from pumice.isa.registers import CNA, DPU


@contextmanager
def watching(driver, watch):
    """Calls `watch(request, address)` before each ioctl of the first file."""
    entry = driver._ports[0].entry
    original = entry.ioctl

    @IOCTL
    def stand_in(context, request, argument):
        watch(request, argument)
        return IOCTL(original)(context, request, argument)

    entry.ioctl = ctypes.cast(stand_in, ctypes.c_void_p).value
    yield
    entry.ioctl = original


def submit_flags(driver, calls):
    """Runs calls on rknpu, and gives the flags of each submit."""
    flags = []

    def watch(request, address):
        if request == abi.RKNPU_SUBMIT:
            flags.append(abi.RknpuSubmit.from_address(address).flags)

    with watching(driver, watch):
        run(calls)
    return flags


def tasks_per_submit(job):
    return [call.counts.tasks for call in job.calls if call.counts.submits]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("route", ["c", "abc"])
def test_results_and_counts_are_right_at_each_run(name, route, strict):
    machine, driver = boot(name, strict=strict)
    chain = Chain(driver, route)
    job = chain.job()
    chain.check(job)
    chain.check(job)
    before = machine.counters
    run(job.calls)
    for field in ("submits", "tasks", "bytes_synced"):
        counted = sum(getattr(call.counts, field) for call in job.calls)
        assert counted == getattr(machine.counters, field) - getattr(before, field), field
    assert tasks_per_submit(job) == [len(route)] and not machine.log


def test_control_a_missing_flush_is_caught(name):
    chain = Chain(boot(name)[1])
    chain.feed(flush=False)
    with pytest.raises(EmulatorError, match="not written back"):
        run(chain.job().calls)


def test_each_core_runs_its_own_jobs_from_its_own_thread(name):
    machine, driver = boot(name)

    def work(core):
        for seed in range(5):
            Chain(driver, "abc", core, seed).check()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, driver.cores))
    assert all(machine.counters.seconds) and not machine.log


def test_stray_and_hazardous_tasks_never_reach_the_kernel(name):
    machine, driver = boot(name)
    chain = Chain(driver)
    with pytest.raises(HazardError, match=r"task 0 reads .*DCOMP_ADDR0"):
        chain.job(reads=[chain.input])
    with pytest.raises(HazardError, match="task 0 writes"):
        chain.job([chain.task(chain.output, chain.input)])
    late, starved = chain.tasks[0].copy(), chain.tasks[0].copy()
    late.set(DPU.DST_BASE_ADDR, dst_base_addr=chain.output.iova + 16)
    with pytest.raises(HazardError, match="task 1 writes 256 bytes"):
        chain.job([*chain.tasks, late])
    starved.set(CNA.CBUF_CON0, data_bank=12, weight_bank=0)
    with pytest.raises(HazardError, match="WEIGHT_BANK"):
        chain.job([starved])
    assert machine.counters.submits == 0


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("rknpu", "timeouts", "core 0 stopped after 0 of 2 tasks"),
        ("rknpu", "foreign_resets", "another program's reset"),
        ("rocket", "timeouts", "still unfinished"),
        ("rocket", "cancellations", "cancelled it after 500 ms"),
    ],
)
def test_a_failed_job_says_what_happened_and_the_next_one_works(name, fault, words):
    machine, driver = boot(name)
    chain = Chain(driver, "ac")
    job = chain.job()
    chain.check(job)
    setattr(machine.faults, fault, 1)
    with pytest.raises(DeviceError, match=words):
        run(job.calls)  # the right result of the same input is already there
    chain.check(job)


def test_close_waits_for_a_job_that_is_running(name):
    _, driver = boot(name, (0,))
    chain = Chain(driver)
    job = chain.job()
    closer = threading.Thread(target=driver.close)
    still_open = []

    def close_meanwhile(request, _):
        if request in (abi.RKNPU_SUBMIT, abi.ROCKET_SUBMIT):
            closer.start()
            closer.join(0.05)
            still_open.append(closer.is_alive())

    with watching(driver, close_meanwhile):
        job.calls[0].run()
        closer.join()
    assert still_open == [True]


# rknpu


def test_long_chains_are_cut_and_fetch_their_operands_again():
    chain = Chain(boot("rknpu")[1], "ab" * 257 + "c")
    for task in chain.tasks[1:]:
        task.set(CNA.CBUF_CON0, weight_reuse=1)
    job = chain.job()
    assert tasks_per_submit(job) == [512, 3]
    chain.check(job)


def test_a_cut_leaves_a_task_of_the_output_stage_linked_behind_its_product():
    chain = Chain(boot("rknpu")[1], "ab" * 256 + "c")
    chain.tasks[-1] = standalone(4, 32, a=chain.written["b"].iova, out=chain.output.iova)
    assert tasks_per_submit(chain.job()) == [511, 2]


def test_chaining_can_be_turned_off():
    _, driver = boot("rknpu")
    driver.chained = False
    chain = Chain(driver, "abc")
    job = chain.job()
    assert tasks_per_submit(job) == [1, 1, 1]
    chain.check(job)


@pytest.mark.parametrize(("size", "submits"), [(0, [3]), (17 << 20, [2, 1])])
def test_an_fp16_chain_stays_in_one_object_of_weights(size, submits):
    chain = Chain(boot("rknpu")[1], "abc")
    other = chain.pack(size)
    chain.tasks[2] = chain.task(chain.written["b"], chain.output, other)
    job = chain.job(reads=[chain.input, chain.weights, other])
    assert tasks_per_submit(job) == submits
    chain.check(job)


@pytest.mark.parametrize(("chained", "submits"), [(True, 1), (False, 2)])
def test_a_table_is_loaded_without_prefetch_and_again_after_a_cut(chained, submits):
    _, driver = boot("rknpu")
    driver.chained = chained
    source, scratch, target = (
        driver.allocate(16, 0, role) for role in (Role.INPUT, Role.INTERNAL, Role.OUTPUT)
    )
    copy = partial(standalone, 1, 16, Precision.INT8, a=source.iova)
    negation = np.arange(512, -513, -1)
    tasks = [with_table(copy(out=scratch.iova), negation), with_lookup(copy(out=target.iova), 32)]
    for task in tasks:
        task.waived = frozenset({"int8-stage-after-matmul"})  # no matmul has run on this machine
    job = driver.job(0, tasks, reads=[source], writes=[scratch, target], results=[target.span()])
    source.data[:] = range(16)
    assert submit_flags(driver, driver.flush(source.span()) + job.calls) == [JobFlag.PC] * submits
    assert target.data.view("i1").tolist() == list(range(0, -16, -1))


def test_only_a_job_of_plain_products_gets_the_ping_pong_flag():
    _, driver = boot("rknpu")
    chain = Chain(driver, "ac")
    places = {"a": chain.input.iova, "b": chain.weights.iova, "c": chain.written["a"].iova}
    plain = partial(matmul, 2, 32, 32, **places)
    alone = standalone(4, 32, a=chain.written["a"].iova, out=chain.output.iova)
    for second, flag in ((plain(), JobFlag.PINGPONG), (with_readers(plain()), 0), (alone, 0)):
        assert submit_flags(driver, chain.job([plain(), second]).calls) == [JobFlag.PC | flag]


def test_without_an_iommu_memory_is_contiguous_and_zeroed(monkeypatch):
    monkeypatch.setattr("pumice.driver.rknpu.query", lambda port, action: 0)
    _, driver = boot("rknpu")
    asked = []

    def watch(request, address):
        if request == abi.RKNPU_MEM_CREATE:
            asked.append(MemFlag(abi.RknpuMemCreate.from_address(address).flags))

    with watching(driver, watch):
        Chain(driver).check()
    assert {(MemFlag.ZEROING in f, MemFlag.NON_CONTIGUOUS in f) for f in asked} == {(True, False)}


def test_every_core_reaches_the_buffers_on_a_kernel_that_heeds_their_core_mask():
    machine, driver = boot("rknpu", core_masks=True)
    for core in driver.cores:
        Chain(driver, "ac", core).check()
    assert not machine.log


def test_only_live_lines_are_synced():
    _, driver = boot("rknpu")
    buffer = driver.allocate(1 << 20, 0, Role.INPUT)
    assert [call.counts.bytes_synced for call in driver.flush(buffer.span(4090, 10))] == [128]


@pytest.mark.parametrize(
    ("version", "size", "flags", "blocked"),
    [((0, 8, 2), 40, 0x3, True), ((0, 9, 6), 48, 0x3, True), ((0, 9, 8), 48, 0x403, False)],
)
def test_each_version_gets_what_it_knows(version, size, flags, blocked):
    _, driver = boot("rknpu", version=version)
    creates, submits = set(), set()

    def watch(request, address):
        if abi.number_of(request) == abi.number_of(abi.RKNPU_MEM_CREATE):
            creates.add((abi.size_of(request), abi.RknpuMemCreateOld.from_address(address).flags))
        elif request == abi.RKNPU_SUBMIT:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            submits.add((abi.RknpuSubmit.from_address(address).flags, signal.SIGINT in mask))

    with watching(driver, watch):
        Chain(driver).check()
    assert creates == {(size, flags), (size, flags | MemFlag.KERNEL_MAPPING)}
    assert submits == {(JobFlag.PC, blocked)}
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


# rocket


def test_no_buffer_is_at_address_zero_and_jobs_share_command_objects():
    machine, driver = boot("rocket", (1,))
    chain = Chain(driver)
    assert chain.input.iova > 0
    jobs = [chain.job()]
    before = machine.counters.bytes_allocated
    jobs += [chain.job() for _ in range(100)]
    assert machine.counters.bytes_allocated == before
    chain.check(jobs[-1])


def test_a_buffer_of_another_core_is_refused():
    _, driver = boot("rocket")
    chain, other = Chain(driver), Chain(driver, core=1)
    with pytest.raises(ValueError, match="window 1"):
        chain.job(reads=[other.input, other.weights])


def test_a_wait_outlasts_signals():
    machine, driver = boot("rocket")
    machine.faults.interrupts = 3
    Chain(driver).check()
    assert not machine.faults.interrupts


def test_a_job_that_ends_in_internal_memory_is_checked_too():
    machine, driver = boot("rocket")
    chain = Chain(driver, "ac")
    first, second = chain.job(chain.tasks[:1], results=[]), chain.job(chain.tasks[1:])
    chain.check(first, second)
    chain.check(first, second)
    machine.faults.cancellations = 1
    with pytest.raises(DeviceError, match="cancelled"):
        run(first.calls)


def test_an_earlier_task_that_writes_the_same_atom_is_no_proof():
    # The modelled clock lets two tasks of a job finish, and cancels it at the third.
    options = {"faithful": True, "clock": lambda task, cores: 0.2}
    _, driver = boot("rocket", **options)
    with pytest.raises(DeviceError, match="cancelled"):
        run(Chain(driver, "abdc").job().calls)
    chain = Chain(boot("rocket")[1], "cabc")
    job = chain.job()
    assert tasks_per_submit(job) == [2, 2]
    chain.check(job)


def test_a_mark_never_lands_on_what_a_task_has_yet_to_read():
    chain = Chain(boot("rocket")[1], "ac")
    chain.tasks[1] = chain.task(chain.written["a"], chain.input)
    job = chain.job(writes=[chain.input, chain.written["a"]], results=[chain.input.span()])
    expected = chain.feed()
    run(job.calls)
    np.testing.assert_array_equal(from_cube(chain.input), expected)
    with pytest.raises(HazardError, match="in place"):
        chain.job([chain.task(chain.output, chain.output)])


def test_the_patched_module_works_alike():
    machine, driver = boot("rocket-patched")
    Chain(driver, "ac").check()
    assert driver.mhz == 600 and not machine.log


def test_files_stay_open_for_a_while_after_the_last_job(monkeypatch):
    machine, driver = boot("rocket")
    Chain(driver).check()
    held, pauses = machine.counters.bytes_allocated, []

    def sleep(seconds):
        pauses.append((seconds, machine.counters.bytes_allocated))

    monkeypatch.setattr("time.sleep", sleep)
    driver.close()
    assert pauses == [(0.02, held)] and machine.counters.bytes_allocated == 0


def test_a_signal_that_ends_the_process_leaves_the_kernel_as_long():
    script = """
import os, signal, time
from pumice.host.library import library
library.pm_defer_signals()
if not (child := os.fork()):
    time.sleep(30)
start = time.monotonic()
os.kill(child, signal.SIGTERM)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), time.monotonic() - start >= 0.02)
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert output == f"{-signal.SIGTERM} True\n"


def test_files_are_drained_before_anything_is_freed_at_exit():
    script = """
import atexit
requests = []
atexit.register(lambda: print(*requests, machine.counters.bytes_allocated))  # this runs last
import ctypes
from pumice.driver.port import IOCTL
from support.jobs import Chain, boot

machine, driver = boot("rocket", (0,))
chain = Chain(driver)
chain.check()
entry = driver._ports[0].entry
original = IOCTL(entry.ioctl)
watch = IOCTL(lambda *arguments: requests.append(arguments[1]) or original(*arguments))
entry.ioctl = ctypes.cast(watch, ctypes.c_void_p).value
"""
    tests = Path(__file__).parents[1]
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=tests, env=environment(), text=True)
    first, *rest, left = map(int, output.split())
    assert (first, set(rest), left) == (abi.ROCKET_PREP_BO, {abi.DRM_GEM_CLOSE}, 0)
