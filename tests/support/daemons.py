"""Daemons in processes of their own, each with a socket in a temporary folder."""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pumice
from pumice.runtime.remote.connection import Connection
from support.cli import environment
from support.processes import wait_until

TESTS = Path(__file__).parents[1]

# `setup` may change or replace the device, as `npu`, before the daemon serves it.
_SCRIPT = """
import sys
from pumice.cli import main
from pumice.runtime import opening

def open_device(*arguments, real=opening.open_device):
    names = {{"npu": real(*arguments)}}
    exec({setup!r}, names)
    return names["npu"]

opening.open_device = open_device
sys.exit(main())
"""
ALL_FAMILIES = "from support.chains import enable; enable(npu)"

DEVICE_SUITE = {
    *(f"runtime/test_{name}.py" for name in ("arrays", "attention", "device", "interrupts")),
    *(f"runtime/test_{name}.py" for name in ("matmul", "matmul_properties", "record", "weights")),
    *(f"runtime/test_{name}.py" for name in ("like_numpy", "closures", "float64", "keeper")),
    "runtime/test_four_bit.py",
    *(f"ops/{path.name}" for path in (TESTS / "ops").glob("test_*.py")),
}
"""The tests of the public `Device`, which also run through a daemon."""

_NEEDS_OWN_PROCESS = {
    "._machine": "injects faults into the emulator",
    ".backend": "reads or changes the backend",
    "enable(": "changes the self-test's verdicts",
    "disable(": "changes the self-test's verdicts",
    "monkeypatch.setattr": "patches the compiler",
    ".record(": "records a trace",
}


def obstacle(test):
    """Why a test function can't run on a device in another process, if it can't."""
    source = inspect.getsource(test)
    return next((why for sign, why in _NEEDS_OWN_PROCESS.items() if sign in source), None)


class Daemon:
    def __init__(self, *flags, device="emulator", setup="", path=None):
        self._folder = tempfile.TemporaryDirectory(prefix="pumice-")  # a socket's path is short
        self.path = Path(path or Path(self._folder.name, "socket"))
        self._log = Path(self._folder.name, "log")
        arguments = ["daemon", "--socket", self.path, "--device", device, *flags]
        variables = environment(XDG_STATE_HOME=self._folder.name)
        variables["PYTHONPATH"] += os.pathsep + str(TESTS)
        with self._log.open("w") as log:
            command = [sys.executable, "-c", _SCRIPT.format(setup=setup), *map(str, arguments)]
            self.process = subprocess.Popen(command, stderr=log, env=variables)
        try:
            wait_until(lambda: "Serving" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise

    @property
    def log(self):
        return self._log.read_text()

    def open(self, **options):
        with mock.patch.dict(os.environ, PUMICE_SOCKET=str(self.path)):
            return pumice.open("daemon", **options)

    def status(self):
        connection = Connection("status", self.path)
        connection.close()
        return connection.greeting

    def client(self, script, *arguments):
        """Starts a Python program whose default device is this daemon."""
        variables = environment(PUMICE_SOCKET=str(self.path), PUMICE_DEVICE="daemon")
        variables["PYTHONPATH"] += os.pathsep + str(TESTS)
        command = [sys.executable, "-c", script, *map(json.dumps, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=variables, text=True, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Unless the test has ended it, it must still be alive, and then stop cleanly."""
        expected = self.process.returncode or 0
        self.process.terminate()
        try:
            assert self.process.wait(60) == expected and "Traceback" not in self.log, self.log
        finally:
            self.process.kill()
            self._folder.cleanup()
