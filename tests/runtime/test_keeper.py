"""Arrays keep their values when the device's memory goes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support.numbers import random

import pumice

A = random((40, 1000), np.int8)


def test_arrays_and_their_views_outlive_the_device(device):
    x, out = device.asarray(A), device.empty((40, 32), np.int32)
    device.matmul(x[:, :64], np.eye(64, 32, dtype=np.int8), out=out)
    alias, view, orphan = np.asarray(x), x.T[::2], np.asarray(device.asarray(~A))[3:]
    device.close()
    assert np.array_equal(alias, A) and np.array_equal(orphan, ~A[3:])
    assert np.array_equal(view.numpy(), A.T[::2]) and np.array_equal(out, A[:, :32])
    x[0] = 7
    assert (alias[0] == 7).all()


@pytest.mark.parametrize("name", ["emulator", "emulator:rocket"])
def test_they_hold_none_of_the_device_s_memory(name):
    with pumice.open(name) as npu:
        alias = np.asarray(npu.asarray(A))
        assert npu._machine.counters.bytes_allocated
    assert not npu._machine.counters.bytes_allocated and np.array_equal(alias, A)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("closed", [False, True])
def test_a_forked_child_has_a_copy_of_its_own(device, closed):
    alias = np.asarray(device.asarray(A))
    if closed:
        device.close()
    if not (child := os.fork()):
        try:
            same = np.array_equal(alias, A)
            alias[...] = 0
            os._exit(0 if same else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(alias, A)


AT_EXIT = """
import atexit, numpy, pumice
atexit.register(lambda: print(x.numpy().sum()))
x = pumice.open("emulator").asarray(numpy.ones(5, numpy.int8))
"""


def test_an_exit_handler_reads_the_values():
    assert subprocess.check_output([sys.executable, "-c", AT_EXIT]) == b"5\n"
