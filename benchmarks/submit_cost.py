"""Measures what pumice itself spends on a submit, against a kernel that returns at once.

    python benchmarks/submit_cost.py

The program is a chain of small matmuls on three cores. Its time includes each job's share of
syncs, staging and gathering. A board uses the worker threads.
"""

import ctypes
import statistics
import time

import numpy as np

from pumice.driver.discovery import open_driver
from pumice.runtime.opening import device_on, emulated_machine

MATMULS = 120  # as many as a token of a 30-layer model

# Any C function that ignores its arguments and returns no error will do.
RETURNS_AT_ONCE = ctypes.cast(ctypes.CDLL(None).getpagesize, ctypes.c_void_p)


def microseconds_per_submit(workers: bool) -> float:
    machine = emulated_machine("rknpu")
    driver = open_driver(machine)
    driver.sleeps = workers
    with device_on(driver, machine) as npu:
        w = npu.pack(np.eye(576, dtype=np.float32), quant="w8a8")

        def chain(x):
            for _ in range(MATMULS):
                x = x @ w
            return x

        f, x = npu.compile(chain, place="npu"), np.ones((1, 576), np.float32)
        f(x)
        submits = npu.stats.submits
        entry = driver._port.entry
        emulated, entry.ioctl = entry.ioctl, RETURNS_AT_ONCE
        times = []
        for _ in range(200):
            start = time.perf_counter()
            f(x)
            times.append(time.perf_counter() - start)
        entry.ioctl = emulated
    return statistics.median(times) * 1e6 / submits


if __name__ == "__main__":
    for workers, how in ((True, "with a worker for each core"), (False, "on the calling thread")):
        print(f"{microseconds_per_submit(workers):.2f} us a submit {how}, measured")
