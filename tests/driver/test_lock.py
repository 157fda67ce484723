"""The advisory lock: the same rules on an emulated node and on a file, and between processes."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from support.cli import environment

from pumice.driver import lock
from pumice.driver.linux import LinuxPort
from pumice.driver.lock import run_locked
from pumice.driver.port import LockStep
from pumice.emulator.machine import Machine
from pumice.errors import BusyError

HOLDER = """
import os, sys
from pumice.driver.linux import LinuxPort
from pumice.driver.lock import run_locked

def hold():
    if sys.argv[2] == "forks" and not os.fork():
        print("forked", flush=True)
        os._exit(len(sys.stdin.read()))
    if sys.argv[2] != "forks":
        print("held", flush=True)
    sys.stdin.read()

run_locked(LinuxPort(sys.argv[1]), hold, alone=sys.argv[2] != "shares")
"""


@pytest.fixture
def node(tmp_path):
    (path := tmp_path / "node").touch()
    return str(path)


@pytest.fixture
def port(node):
    with closing(LinuxPort(node)) as port:
        yield port


@pytest.fixture(params=["real", "emulated"])
def ports(request, node):
    machine = Machine()
    with ExitStack() as files:
        opened = (
            LinuxPort(node) if request.param == "real" else machine.open(machine.npu_node)
            for _ in range(3)
        )
        yield [files.enter_context(closing(port)) for port in opened]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0.05)


@contextmanager
def holder(node, how):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", HOLDER, node, how]
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def is_free(port):
    return port.lock(LockStep.OWN) and port.lock(LockStep.RELEASE)


def test_the_emulated_lock_answers_as_linux_does(node):
    machine, choose = Machine(), random.Random(0).choice
    pairs = [(LinuxPort(node), machine.open(machine.npu_node)) for _ in range(3)]
    refused = set()
    for _ in range(3000):
        index, step = choose(range(3)), choose([*LockStep, None])
        real, emulated = pairs[index]
        if step is None:
            real.close(), emulated.close()
            pairs[index] = LinuxPort(node), machine.open(machine.npu_node)
        else:
            answer = real.lock(step)
            assert answer == emulated.lock(step)
            refused |= set() if answer else {step}
    assert refused == {LockStep.SHARE, LockStep.OWN, LockStep.BE_NEXT}
    for real, _ in pairs:
        real.close()


def test_runs_share_it_unless_one_is_alone(ports, impatient):
    first, second, third = ports
    assert run_locked(first, lambda: run_locked(second, lambda: 7, False), False) == 7
    for outer, inner in ((True, False), (False, True), (True, True)):
        with pytest.raises(BusyError, match=r"lock for 0\.05 s"):
            run_locked(first, lambda inner=inner: run_locked(second, pytest.fail, inner), outer)
        assert is_free(third)


def test_runs_that_overlap_without_end_do_not_starve_one_that_waits(ports):
    first, second, waiter = ports
    assert first.lock(LockStep.SHARE)
    with ThreadPoolExecutor(1) as pool:
        alone = pool.submit(run_locked, waiter, lambda: "ran", True)
        while second.lock(LockStep.SHARE):  # the lock is never free between these two
            first.lock(LockStep.RELEASE)
            first, second = second, first
            assert not alone.done()
            time.sleep(0.001)
        first.lock(LockStep.RELEASE)
        assert alone.result() == "ran"
    assert is_free(first)


def test_ctrl_c_ends_a_wait_and_gives_up_its_place(ports):
    first, second, waiter = ports
    assert first.lock(LockStep.SHARE)

    def interrupt():
        while second.lock(LockStep.SHARE):
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        run_locked(waiter, pytest.fail, True)
    signal.signal(signal.SIGINT, before)
    assert second.lock(LockStep.SHARE)


def test_a_suspended_holder_is_an_error_and_a_dead_one_is_gone(node, port, impatient):
    with holder(node, "shares") as process:
        process.send_signal(signal.SIGSTOP)
        assert run_locked(port, lambda: "beside it", False)
        with pytest.raises(BusyError, match="suspended, resume or end it"):
            run_locked(port, pytest.fail, True)
        process.kill()
        process.wait()
        assert is_free(port)


def test_a_forked_child_neither_keeps_nor_releases_its_parents_lock(node, port):
    with holder(node, "forks") as parent:
        assert not port.lock(LockStep.SHARE)
        parent.kill()
        parent.wait()
        assert is_free(port)
        os.write(parent.stdin.fileno(), b".")  # which fails unless the child is still there


def test_the_flock_command_keeps_pumice_out(node, port, impatient):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["flock", node, "sh", "-c", "echo; cat"], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(BusyError):
            run_locked(port, pytest.fail, False)
    assert is_free(port)
