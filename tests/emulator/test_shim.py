"""The board's own Port, through the shim. It needs no command line, so it runs on ARM too."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from support.cli import environment

from pumice.emulator.machine import Machine
from pumice.emulator.shim.backends import Emulated
from pumice.emulator.shim.server import Server

# Prints the lines of the Port's functions that did not run, before and after the rare paths.
PROGRAM = """
import inspect, os, stat, sys, tempfile, types
import numpy as np, pumice
from pumice.driver import discovery, linux

def lines(code):
    own = {line for _, _, line in code.co_lines() if line and line != code.co_firstlineno}
    inner = [lines(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set().union(own if code.co_flags & inspect.CO_OPTIMIZED else (), *inner)

def trace(frame, event, argument):
    if frame.f_code.co_filename == linux.__file__:
        missed.discard(frame.f_lineno)
        return trace

missed = lines(linux.__loader__.get_code(linux.__name__))
sys.settrace(trace)
a, b = np.random.default_rng(0).integers(-128, 128, (2, 64, 64), np.int8)
with pumice.open(sys.argv[1]) as npu:
    assert (npu.matmul(a, b) == a.astype(np.int32) @ b).all()
    assert npu.stats.tasks
print(sorted(missed), flush=True)

system = linux.LinuxSystem()
path = discovery.find_node(system).path
assert stat.S_ISCHR(os.stat(path).st_mode) and system.ownership(path).mode == 0o666
port = system.open(path)
port.remember_object(1, 0)
try:
    port.mmap(4096, 4096)
    sys.exit("a stray offset was mapped")
except OSError:
    port.close()
    port.close()
with open(sys.argv[2], "r+b", buffering=0):
    assert system.read(sys.argv[2]) == b""
with tempfile.NamedTemporaryFile() as file:
    file.truncate(4096)
    port = system.open(file.name)
    mapping = port.mmap(0, 4096)
    mapping[:] = 1
    port._ranges[mapping.ctypes.data].refill()  # as in a child whose heap has taken the hole
    assert mapping.all() and linux.is_lost(mapping.ctypes.data) and not linux.is_lost(0)
    port.close()
    assert not mapping.any()
with pumice.open(sys.argv[1]) as npu:
    npu.matmul(a, b)
    if not (child := os.fork()):
        print(sorted(missed), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_every_line_of_the_real_port_runs(driver, tmp_path):
    os.mkfifo(log := tmp_path / "kmsg")
    warnings = []
    modes = {"strict": True, "foreign": True, "faithful": True, "shared": True}
    machine = Machine(driver, **modes, warn=warnings.append)
    with closing(Server(Emulated(machine), None, warnings.append)) as server:
        result = subprocess.run(
            [sys.executable, "-c", PROGRAM, driver, log],
            env=server.environment(environment()),
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    after_a_product, after_all = result.stdout.splitlines()
    assert after_a_product != after_all == "[]"
    assert machine.counters.macs >= 64**3 and warnings == []
