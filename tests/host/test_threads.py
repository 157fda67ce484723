import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from pumice.host import threads
from pumice.host.call import Call
from pumice.host.library import library


@pytest.fixture(autouse=True)
def four_threads():
    threads.set_count(4)
    yield
    threads.set_count(None)


def shared_job_is_right(rows=256):
    """Runs a job large enough to share, which is wrong if a row is missed or repeated."""
    gate, up = np.full((rows, 256), 64, np.float32), np.ones((rows, 256), np.float32)
    Call("swiglu", gate=gate, up=up, stride=1024, out=up, rows=rows, width=256).run()
    return (up == 64).all()


def workers():
    found = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # another thread has just ended
            if (task / "comm").read_text() == "pumice-pool\n":
                found.append(task)
    return found


def test_the_count_is_set_and_restored():
    assert threads.count() == 4
    threads.set_count(None)
    assert 1 <= threads.count() <= len(os.sched_getaffinity(0))
    for count in 0, 257:
        with pytest.raises(ValueError, match="from 1 to 256"):
            threads.set_count(count)


def test_many_callers_share_the_pool_while_it_is_resized():
    with ThreadPoolExecutor(3) as callers:
        results = callers.map(shared_job_is_right, range(24, 324))
        for count in 2, 1, 3, 4:
            threads.set_count(count)
        assert all(results)


def test_idle_workers_sleep_and_leave_signals_to_python():
    assert shared_job_is_right()
    deadline = time.monotonic() + 10
    while not all("State:\tS" in (task / "status").read_text() for task in workers()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(workers()) == 3
    for task in workers():
        blocked = (task / "status").read_text().split("SigBlk:")[1].split()[0]
        assert int(blocked, 16) >> (signal.SIGINT - 1) & 1
    assert shared_job_is_right()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(hasattr(ctypes.CDLL(None), "__asan_init"), reason="ASan's locks can't fork")
@pytest.mark.skipif(
    "qemu" in os.readlink(f"/proc/self/task/{os.getpid()}/exe"),
    reason="qemu-user aborts when the child of a threaded process starts a thread",
)
def test_a_forked_child_starts_its_own_workers():
    assert shared_job_is_right()
    if (child := os.fork()) == 0:
        right = False
        try:
            signal.alarm(20)
            right = shared_job_is_right() and len(workers()) == 3
        finally:
            os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_thread_can_confine_itself_to_the_big_cores():
    def confined():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        library.pm_use_big_cores()
        return os.sched_getaffinity(0)

    threads.set_count(None)
    with ThreadPoolExecutor(1) as other:
        assert len(other.submit(confined).result()) == threads.count()
