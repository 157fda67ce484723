"""Turns with ork-driver, whose guard owns an flock on a file while its command runs."""

import fcntl
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest
from support.cli import environment

from pumice.driver import lock, ork_lock
from pumice.driver.discovery import open_driver
from pumice.driver.linux import LinuxPort
from pumice.driver.lock import run_locked
from pumice.emulator.drm import File
from pumice.emulator.machine import Machine
from pumice.errors import BusyError

GUARD = ["sh", "-c", 'exec 9>"$0"; flock -n 9 || exit 1; "$@"; exit $?']


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(ork_lock, "PATH", str(tmp_path / "ork-npu.lock"))
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0.05)
    return tmp_path / "ork-npu.lock"


@pytest.fixture
def port(tmp_path, path):
    (tmp_path / "node").touch()
    with closing(LinuxPort(str(tmp_path / "node"))) as port:
        yield port


@contextmanager
def guarded_run(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*GUARD, path, "sh", "-c", "echo; cat"], **pipes) as guard:
        assert guard.stdout.readline()
        yield guard


def guard_starts(path):
    return subprocess.run([*GUARD, path, "true"]).returncode == 0


def test_the_file_is_never_created_but_is_heeded_once_it_appears(path, port):
    assert run_locked(port, lambda: "ran", False) and not path.exists()
    with guarded_run(path), pytest.raises(BusyError, match=r"npu_guard\.sh has kept .*ork-npu"):
        run_locked(port, pytest.fail, False)


def test_pumice_waits_for_a_guarded_run_and_the_guard_for_pumice(path, port, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 30)
    with guarded_run(path) as guard:
        threading.Timer(0.1, guard.stdin.close).start()
        assert run_locked(port, lambda: guard.stdin.closed, False)
    assert not guard_starts(path)
    port.close()
    assert guard_starts(path)


def test_pumices_own_processes_share_it(path, port):
    path.touch()
    with path.open() as other:
        fcntl.flock(other, fcntl.LOCK_SH)
        assert port.take_turn()


@pytest.mark.parametrize("own_guard", [True, False])
def test_pumice_runs_under_the_guard_that_holds_the_file(path, own_guard):
    # The process in between closes the guard's descriptor, as sudo does.
    between = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    ask = f"from pumice.driver import ork_lock as o; o.PATH = {str(path)!r}"
    ask += "; print(o.OrkLock().take())"
    command = [sys.executable, "-c", between, sys.executable, "-c", ask]
    other = path.with_suffix(".other")
    with guarded_run(other if own_guard else path):
        command = [*GUARD, path if own_guard else other, *command]
        assert subprocess.check_output(command, env=environment(), text=True) == f"{own_guard}\n"


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(__file__)])
def test_something_else_at_the_path_does_no_harm(path, port, make):
    make(path)
    assert run_locked(port, lambda: "ran", False)


def test_a_device_does_not_open_out_of_turn(path, monkeypatch):
    monkeypatch.setattr(File, "take_turn", lambda file: False)
    with pytest.raises(BusyError, match="ork-driver"):
        open_driver(Machine("rknpu"))
