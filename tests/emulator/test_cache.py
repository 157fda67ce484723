"""Strict mode: a sync that is missing, misplaced or late is caught or gives a wrong result."""

import errno
import threading

import numpy as np
import pytest
from support.ioctls import client, fails_with
from support.products import RESULT_BYTES, Product, product

from pumice.driver import abi
from pumice.errors import EmulatorError

both_drivers = pytest.mark.parametrize("driver", ["rknpu", "rocket"])


@both_drivers
@pytest.mark.parametrize("name", ["input", "weights", "commands"])
def test_an_unsynced_operand_is_caught(driver, name):
    job = product(driver, unsynced=[name], strict=True)
    with pytest.raises(EmulatorError, match=f"{getattr(job, name).iova:#x}.*has not written back"):
        job.run()
    assert product(driver, unsynced=[name]).run()  # the fast mode has one copy


@both_drivers
def test_in_faithful_mode_an_unsynced_input_gives_a_wrong_result(driver):
    job = product(driver, unsynced=["input"], strict=True, faithful=True)
    assert not job.run()
    assert "has not written back" in job.machine.log[0]


def test_results_stay_hidden_until_their_lines_are_invalidated():
    job = product("rknpu", 2, strict=True)
    job.submit()
    assert job.seen() == [False, False]
    assert np.isnan(job.output.data[:RESULT_BYTES].view(np.float32)).all()
    job.user.sync(job.output, abi.SyncFlag.FROM_DEVICE, RESULT_BYTES, RESULT_BYTES)
    assert job.seen() == [False, True]


@both_drivers
@pytest.mark.parametrize("which", [1, 2])
def test_the_chosen_sync_is_dropped(driver, which):
    job = product(driver, strict=True)
    job.machine.faults.drop_sync = which
    job.write_input(1)
    job.user.flush(job.input)
    if which == 1:
        with pytest.raises(EmulatorError, match="has not written back"):
            job.run()
    else:
        assert not job.run()
    job.user.flush(job.input)
    assert job.run()


def test_a_write_back_moves_whole_lines_and_no_others():
    job = product(unsynced=["input"], strict=True)
    job.user.sync(job.input, abi.SyncFlag.TO_DEVICE, 63, 66)
    with pytest.raises(EmulatorError, match=f"1 cache lines from {job.input.iova + 192:#x}"):
        job.run()


@pytest.mark.parametrize(("flags", "dirty"), [(0x403, True), (0x3, False), (0x401, False)])
def test_only_a_new_cached_buffer_with_flag_0x400_starts_dirty(flags, dirty):
    job = product(strict=True, faithful=True)
    job.output = job.user.create(4096, flags, sync=False)
    job.reprogram(job.task(0))
    job.submit()
    if flags & abi.MemFlag.CACHEABLE:
        job.user.invalidate(job.output)
    assert job.seen() == [not dirty]
    assert any("overwrite the result" in line for line in job.machine.log) == dirty


@both_drivers
def test_a_dirty_line_under_a_result_is_caught(driver):
    job = product(driver, strict=True)
    job.output.data[70] = 1
    with pytest.raises(EmulatorError, match="overwrite the result"):
        job.run()


@both_drivers
def test_invalidating_a_dirty_line_is_caught(driver):
    job = product(driver, unsynced=["input"], strict=True)
    with pytest.raises(EmulatorError, match="discards 4 dirty"):
        job.user.invalidate(job.input)


def test_the_cpu_can_write_the_old_value_over_a_result_that_it_never_read():
    job = product(strict=True)
    job.submit()
    job.output.data[:] = 0
    job.user.flush(job.output)
    job.reprogram(job.task(0, a=job.output.iova, c=job.guard.iova))
    job.submit()
    job.user.invalidate(job.guard)
    assert not job.guard.data.any()


@pytest.mark.parametrize("flushed", [False, True])
def test_writing_to_the_input_of_a_job_in_flight_is_caught(flushed):
    job = product("rocket", strict=True)
    job.submit()
    job.write_input(1)
    if flushed:
        job.user.flush(job.input)
    with pytest.raises(EmulatorError, match="in flight" if flushed else "has not written back"):
        job.right()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("flags", "offset", "size"),
    [(1, 0, 0), (1, 4095, 2), (2, 8192, 1), (1, 2**64 - 1, 2), (0, 0, 1)],
)
def test_an_empty_or_stray_sync_is_caught(strict, flags, offset, size):
    user, faithful = client(strict=strict), client(strict=strict, faithful=True)
    bo = user.create(4096)
    user.flush(bo), user.invalidate(bo)  # which the C entry then knows
    with pytest.raises(EmulatorError, match="does nothing"):
        user.sync(bo, flags, offset, size)
    faithful.sync(faithful.create(4096), flags, offset, size)
    assert faithful.machine.counters.bytes_synced == 4096


def test_an_uncached_buffer_refuses_syncs():
    user = client(strict=True)
    with fails_with(errno.EINVAL):
        user.flush(user.create(4096, flags=1))


def test_three_threads_submit_while_the_cpu_syncs_the_rest_of_their_buffer():
    user = client(strict=True)
    jobs = [Product(user, 4, seed=core) for core in range(3)]
    outcomes = []

    def work(core):
        outcomes.extend(jobs[core].run(core_mask=1 << core) for _ in range(10))

    threads = [threading.Thread(target=work, args=(core,)) for core in range(3)]
    for thread in threads:
        thread.start()
    for value in range(60):
        jobs[value % 3].input.data[1024:] = value
        user.sync(jobs[value % 3].input, abi.SyncFlag.TO_DEVICE, 1024)
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 30
