"""The C entry serves what it has seen before, and only while that is still right."""

import _thread
import ctypes
import errno
import signal
import threading
from functools import partial
from operator import methodcaller

import pytest
from support.ioctls import client
from support.products import MACS, Product, product

from pumice.driver import abi
from pumice.driver.port import IOCTL
from pumice.emulator import fast_path
from pumice.errors import EmulatorError

pytestmark = pytest.mark.parametrize("driver", ["rknpu", "rocket"])


def python_ioctls(job, seed):
    """Runs the job on new input, and counts the ioctls that reach Python."""
    before = job.machine.counters.python_ioctls
    job.write_input(seed)
    job.user.flush(job.input)
    assert job.run()
    return job.machine.counters.python_ioctls - before


def test_a_known_job_and_its_syncs_stay_in_c(driver):
    job = product(driver, 3)
    assert python_ioctls(job, 1) > 0
    assert [python_ioctls(job, seed) for seed in (2, 3)] == [0, 0]
    assert job.machine.counters.macs == 9 * MACS


@pytest.mark.parametrize("options", [{"strict": True}, {"foreign": True}])
def test_other_modes_keep_no_memos(driver, options):
    job = product(driver, **options)
    assert [python_ioctls(job, seed) for seed in (1, 2)] == [3, 3]


def test_changed_commands_in_a_later_task_are_noticed(driver):
    job = product(driver, 2)
    assert job.run() and job.run()
    job.reprogram(job.task(0), job.task(1, a=job.weights.iova))
    job.submit()
    assert job.right() == [True, False]


def test_changed_descriptors_are_noticed(driver):
    job = product(driver, 2)

    def run_one(index):
        job.output.data[:] = 0
        if job.on_rknpu:
            abi.RknpuTask.from_buffer(job.descriptors.data).regcmd_addr = job.listed[index][0]
            job.submit(count=1)
        else:
            job.user.submit([job.listed[index]], job.inputs, [job.output])
        return job.right()

    assert [run_one(index) for index in (0, 0, 1)] == [[True, False]] * 2 + [[False, True]]


def test_a_memo_dies_with_a_buffer_that_it_touches(driver):
    job = product(driver)
    assert job.run() and job.run()
    job.user.free(job.weights)
    with pytest.raises(EmulatorError):
        job.run()


def test_memos_are_bounded_and_the_used_ones_stay(driver, monkeypatch):
    monkeypatch.setattr(fast_path, "CAPACITY", 16)
    hot = product(driver)
    python_ioctls(hot, 1)
    cold = hot.user.create(1)
    hot.user.flush(cold)
    for seed in range(40):
        hot.user.flush(hot.user.create(1))
        assert python_ioctls(hot, seed) == 0
    before = hot.machine.counters.python_ioctls
    hot.user.flush(cold)
    assert hot.machine.counters.python_ioctls == before + 1


def test_threads_replay_while_buffers_come_and_go(driver):
    user = client(driver)
    jobs = [Product(user, 2, seed=seed) for seed in range(3)]
    finished = []

    def work(job):
        for seed in range(100):
            python_ioctls(job, seed)
        finished.append(job)

    threads = [threading.Thread(target=work, args=(job,)) for job in jobs]
    for thread in threads:
        thread.start()
    for _ in range(20):
        other = Product(user)
        assert other.run()
        user.free(other.weights)
    for thread in threads:
        thread.join()
    assert len(finished) == 3 and user.machine.counters.tasks == 620


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_on_a_worker_becomes_the_diagnosis(driver, kind):
    failures = [kind()]

    def clock(task, busy):
        if failures:
            raise failures.pop()
        return 0

    job = product(driver, clock=clock)
    if job.on_rknpu:
        request, argument = abi.RKNPU_SUBMIT, job.user.request(job.descriptors)
    else:
        request, argument = (
            abi.ROCKET_SUBMIT,
            job.user.request(job.listed, job.inputs, [job.output]),
        )
    entry = job.user.port.entry
    arguments = entry.context, request, ctypes.addressof(argument)
    worker = threading.Thread(target=IOCTL(entry.ioctl), args=arguments)
    worker.start()
    worker.join()
    assert isinstance(job.user.port.diagnosis(), kind)
    assert job.run()


def test_a_signal_that_arrives_in_c_is_handed_over(driver):
    port = client(driver).port
    version = abi.DrmVersion()
    arguments = port.entry.context, abi.DRM_VERSION, ctypes.addressof(version)
    steps = [_thread.interrupt_main, partial(IOCTL(port.entry.ioctl), *arguments)]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(2):
            # No bytecode runs between the two steps, so the signal is pending as C calls Python.
            assert list(map(methodcaller("__call__"), steps)) == [None, -errno.EIO]
            assert isinstance(port.diagnosis(), KeyboardInterrupt)
    finally:
        signal.signal(signal.SIGINT, before)
    assert port.ioctl(abi.DRM_VERSION, version) == 0
