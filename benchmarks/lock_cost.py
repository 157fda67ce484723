"""Measures what the NPU's lock and the care for signals add to a call, with a file as the node.

python benchmarks/lock_cost.py
"""

import tempfile
import timeit
from contextlib import closing

from pumice.driver.linux import LinuxPort
from pumice.driver.lock import run_locked
from pumice.driver.port import Port
from pumice.emulator.machine import Machine

CALLS = 1000


def microseconds(port: Port) -> float:
    with closing(port):
        times = timeit.repeat(lambda: run_locked(port, int, False), number=CALLS, repeat=200)
    return min(times) * 1e6 / CALLS


if __name__ == "__main__":
    machine = Machine()
    with tempfile.NamedTemporaryFile() as node:
        print(f"{microseconds(LinuxPort(node.name)):.2f} us a call with Linux's lock, measured")
    print(f"{microseconds(machine.open(machine.npu_node)):.2f} us with the emulator's, measured")
