"""Real processes on one emulated kernel, through the board's own Port: sharing, signals, death."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest
from support.cli import COMMAND, environment
from support.faults import arm, disarm
from support.numbers import product, random

import pumice
from pumice.driver import lock
from pumice.driver.discovery import open_driver
from pumice.driver.port import LockStep
from pumice.emulator.machine import Machine
from pumice.emulator.shim.backends import Emulated
from pumice.emulator.shim.server import Server
from pumice.runtime.opening import device_on, session_on
from pumice.runtime.selftest.record import load, locked

CLOSED_UNDER_A_JOB = "a file is closed with a job in flight, which corrupts a real kernel"
FOREVER = 10**9

# For each line of its input, it makes a product and says whether that is right.
PROGRAM = """
import os, signal, sys, threading
import numpy as np
from pumice.driver.base import Role
from pumice.driver.discovery import open_driver
from pumice.driver.linux import LinuxSystem
from pumice.runtime.opening import device_on

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
npu = device_on(open_driver(LinuxSystem()))
rng = np.random.default_rng(os.getpid())

def multiply():
    a, b = rng.integers(-128, 128, (8, 512), np.int8), rng.integers(-128, 128, (512, 960), np.int8)
    return np.array_equal(npu.matmul(a, b), a.astype(np.float64) @ b)

def on_a_thread():
    threading.Thread(target=multiply, daemon=True).start()
    threading.Event().wait()

for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Board:
    """An emulated kernel that other processes reach as they would a real one."""

    def __init__(self, driver, stack):
        modes = {"strict": True, "foreign": True, "faithful": True, "shared": True}
        self.machine = Machine(driver, **modes)
        self._stack = stack
        self._server = Server(Emulated(self.machine), None, self.machine.log.append)
        stack.enter_context(closing(self._server))

    def start(self, command=(sys.executable, "-c", PROGRAM)):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = self._server.environment(environment())
        process = self._stack.enter_context(subprocess.Popen(command, env=env, text=True, **pipes))
        self._stack.callback(process.kill)
        self._stack.callback(disarm, self.machine)
        return process

    @contextmanager
    def job_in_flight(self, start):
        """On rocket. Waits that are always interrupted keep the next job from running."""
        scheduler, faults = self.machine._scheduler, self.machine.faults

        def hold(job, enqueue=scheduler.enqueue):
            faults.interrupts = FOREVER
            enqueue(job)

        scheduler.enqueue = hold
        started = start()
        until(lambda: any(scheduler.queues))
        yield started
        with self.machine._kernel.lock:
            del scheduler.enqueue
            faults.interrupts = 0

    def let_it_wait(self, process):
        """Returns when a process has died, or has clearly gone on waiting for its job."""
        faults = self.machine.faults
        left = faults.interrupts - 30
        until(lambda: faults.interrupts < left or process.poll())
        if process.poll():
            self.await_closing()

    def await_closing(self):
        until(lambda: not self._server._connections)


@pytest.fixture
def board(request):
    with ExitStack() as stack:
        yield Board(getattr(request, "param", "rocket"), stack)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def tell(process, line):
    print(line, file=process.stdin, flush=True)


def ask(process, line):
    tell(process, line)
    return process.stdout.readline().strip() or process.stderr.read()


def signal_in_mid_job(board, process, number, start):
    with board.job_in_flight(start):
        for _ in range(2):  # as timeout(1) does
            process.send_signal(number)
            board.let_it_wait(process)


@pytest.mark.parametrize(
    ("number", "call"),
    [
        (signal.SIGTERM, "multiply()"),
        (signal.SIGTERM, "on_a_thread()"),
        (signal.SIGHUP, "multiply()"),
        (signal.SIGINT, "multiply()"),
        (signal.SIGKILL, "multiply()"),  # the control
    ],
)
def test_a_signal_ends_a_program_once_its_jobs_have_ended(board, number, call):
    process = board.start()
    signal_in_mid_job(board, process, number, lambda: tell(process, call))
    assert process.wait(60) == -number and not process.stdout.read()
    board.await_closing()
    assert list(board.machine.log) == [CLOSED_UNDER_A_JOB] * (number == signal.SIGKILL)
    assert board.machine.counters.bytes_allocated == 0


@pytest.mark.parametrize("board", ["rknpu"], indirect=True)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])  # the second is the control
def test_a_signal_destroys_rknpus_objects_before_it_ends_the_process(board, number):
    process = board.start()
    far = "(far := npu._context.backend.driver.allocate(1 << 20, 2, Role.WEIGHT)).window"
    freed = "npu.empty(20 << 20, 'i1').size"
    child = "os.waitpid(os.fork() or os.kill(os.getpid(), 15) or os._exit(0), 0)[1]"
    assert [ask(process, line) for line in (far, freed, child)] == ["2", str(20 << 20), "15"]
    assert ask(process, "multiply()") == "True"  # the child has left its parent's objects alone
    process.send_signal(number)
    assert process.wait(60) == -number
    board.await_closing()
    assert (board.machine.counters.bytes_leaked > 0) == (number == signal.SIGKILL)
    assert not board.machine.log


def test_ctrl_c_while_another_thread_has_a_job(board):
    process = board.start()
    with board.job_in_flight(lambda: tell(process, "on_a_thread()")):
        process.send_signal(signal.SIGINT)
        assert any("KeyboardInterrupt" in line for line in process.stderr)
        board.let_it_wait(process)
    assert process.wait(60) == -signal.SIGINT
    board.await_closing()
    assert not board.machine.log


def test_a_programs_own_handler_is_left_alone_and_may_be_removed_again(board):
    process = board.start()
    assert ask(process, "multiply() and signal.getsignal(15) is signal.SIG_DFL") == "True"
    ask(process, "signal.signal(15, lambda *_: sys.stderr.write('heard\\n'))")
    signal_in_mid_job(board, process, signal.SIGTERM, lambda: tell(process, "multiply()"))
    assert process.stdout.readline() == "True\n" and process.stderr.readline() == "heard\n"
    ask(process, "signal.signal(15, signal.SIG_IGN)")
    assert ask(process, "multiply() and not os.kill(os.getpid(), 15)") == "True"
    ask(process, "signal.signal(15, signal.SIG_DFL)")
    signal_in_mid_job(board, process, signal.SIGTERM, lambda: tell(process, "multiply()"))
    assert process.wait(60) == -signal.SIGTERM
    board.await_closing()
    assert not board.machine.log


def test_between_jobs_and_in_a_forked_child_sigterm_waits_for_no_job(board):
    process = board.start()
    assert ask(process, "multiply()") == "True"
    child = "os.waitpid(os.fork() or os.kill(os.getpid(), 15) or os._exit(0), 0)[1]"
    with board.job_in_flight(lambda: ask(process, "threading.Thread(target=multiply).start()")):
        assert ask(process, child) == "15"
    assert ask(process, "multiply()") == "True"
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "number", "status"),
    [
        (["selftest"], signal.SIGINT, 130),
        (["replay", "tests/stored/v1/rocket.npz"], signal.SIGTERM, -15),
    ],
)
def test_a_command_ends_with_the_usual_status(board, words, number, status, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored one is inherited
    command = [*COMMAND, *words, "--device", "rocket"]
    with board.job_in_flight(lambda: board.start(command)) as process:
        signal.signal(signal.SIGINT, before)
        process.send_signal(number)
        board.let_it_wait(process)
    assert process.wait(60) == status and "Traceback" not in process.stderr.read()
    board.await_closing()
    assert not board.machine.log


@pytest.mark.parametrize("board", ["rknpu", "rocket"], indirect=True)
def test_two_processes_at_once_and_one_is_killed(board):
    machine = board.machine
    survivor = board.start()
    assert ask(survivor, "multiply()") == "True"
    solo = machine.counters.bytes_allocated
    victim = board.start()
    assert ask(victim, "multiply()") == "True" and machine.counters.bytes_allocated > solo
    arm(machine, "foreign_resets", after=7)
    for process in (survivor, victim):
        tell(process, "all(multiply() for _ in range(4))")
    assert survivor.stdout.readline() == victim.stdout.readline() == "True\n"
    assert not machine.faults.foreign_resets

    tell(victim, "all(iter(multiply, None))")
    until(lambda: machine._kernel.node_lock.holders)
    tell(survivor, "all(multiply() for _ in range(4))")
    victim.kill()
    assert survivor.stdout.readline() == "True\n"
    until(lambda: machine.counters.bytes_allocated == solo)
    arm(machine, "timeouts")  # recovery needs the lock for itself
    assert ask(survivor, "multiply() and npu.stats.retries > 0") == "True"


def test_descriptors_do_not_limit_the_tensors(board):
    process = board.start()
    ask(process, "__import__('resource').setrlimit(7, (32, 32))")
    assert (
        ask(process, "len(kept := [npu.empty(4) for _ in range(64)]), multiply()") == "(64, True)"
    )


# Which runs have the lock to themselves

A, B = random((4, 64), np.int8), random((64, 64), np.int8)


@pytest.fixture
def neighbour(npu, monkeypatch):
    """Another program, in the middle of a run."""
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0.02)
    with closing(npu._machine.open(npu._machine.npu_node)) as port:
        assert port.lock(LockStep.SHARE)
        yield port


def test_recovery_waits_for_other_processes_and_outlives_a_stuck_one(npu, neighbour):
    machine = npu._machine
    assert np.array_equal(npu.matmul(A, B), product(A, B))
    arm(machine, "timeouts")
    submits = []
    for _ in range(2):
        with pytest.raises(pumice.DeviceError, match="kept the NPU's lock"):
            npu.matmul(~A, B)
        submits.append(machine.counters.submits)
    assert submits[0] == submits[1] and not npu.stats.retries
    neighbour.close()
    assert np.array_equal(npu.matmul(~A, B), product(~A, B))


def test_a_busy_lock_is_not_held_against_a_family(npu, neighbour):
    session = session_on(npu._machine, None, None, emulated=True)
    with locked(session.identity), pytest.raises(pumice.DeviceError, match="kept the NPU's lock"):
        session.run(load(session.identity), ["matmul.int8"])
    assert not load(session.identity).steps


def test_a_device_that_switches_domains_runs_alone(monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0.02)
    machine, b = Machine("rknpu", window_size=7 << 20), random((1024, 1024), np.int8)
    a = b[:1]
    with device_on(open_driver(machine), machine) as npu:
        weights = [npu.pack(b) for _ in range(8)]
        assert np.array_equal(npu.matmul(a, weights[-1]), product(a, b))
        with closing(machine.open(machine.npu_node)) as neighbour:
            assert neighbour.lock(LockStep.SHARE)
            switches = machine.counters.domain_switches
            with pytest.raises(pumice.DeviceError, match="kept the NPU's lock"):
                npu.matmul(a, weights[-1])
            assert machine.counters.domain_switches == switches > 0
