"""What `Device.record` saves."""

import numpy as np
import pytest
from support.numbers import product, random

import pumice


def test_the_checks_are_what_the_tasks_wrote(npu, tmp_path):
    a, b = random((4, 64), np.int8), random((64, 96), np.int8)
    w = npu.pack(b)
    npu.matmul(~a, w)
    with npu.record(tmp_path / "case.npz"):
        npu.matmul(a, w)
    with np.load(tmp_path / "case.npz") as trace:
        assert sorted(trace["expected"]) == sorted(product(a, b).ravel())


def test_the_cpu_has_nothing_to_record(tmp_path):
    refusal = pytest.raises(pumice.DeviceError, match="emulator")
    with pumice.open("cpu") as cpu, refusal, cpu.record(tmp_path / "case.npz"):
        pass
