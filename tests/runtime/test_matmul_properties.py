"""Random shapes and types in strict mode, and the mistakes that strict mode must catch."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.numbers import BFLOAT16, INT4, error, product, random

import pumice
from pumice.compiler import schedule
from pumice.compiler.lower import matmul as lowering
from pumice.isa.registers import CNA

TOLERANCES = {INT4: 0, np.int8: 0, np.float16: 1e-5, BFLOAT16: 1e-5, np.float32: 1e-3}

properties = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@properties
@given(
    m=st.integers(1, 600),
    k=st.integers(1, 5000),
    n=st.integers(1, 900),
    dtype=st.sampled_from(list(TOLERANCES)),
    packed=st.booleans(),
    orders=st.text("CF", min_size=2, max_size=2),
)
def test_any_shape_and_type(npu, m, k, n, dtype, packed, orders):
    a = np.asarray(random((m, k), dtype), order=orders[0])
    b = np.asarray(random((k, n), dtype, 1), order=orders[1])
    result = npu.matmul(a, npu.pack(b) if packed else b)
    assert error(result, product(a, b)) <= TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shape", [(300, 4500, 700), (9, 40000, 40), (150, 70, 26000)])
def test_many_small_waves(device, monkeypatch, shape, packed, dtype):
    """Shrunken budgets make a small problem take the turns that a huge one does."""
    for name in ("_WAVE_BYTES", "_WAVE_WEIGHT_BYTES", "_KEPT_INPUT_BYTES"):
        monkeypatch.setattr(schedule, name, 1 << 13)
    m, k, n = shape
    a, b = random((m, k), dtype), random((k, n), dtype, 1)
    result = device.matmul(a, device.pack(b) if packed else b)
    assert error(result, product(a, b)) <= TOLERANCES[dtype]
    assert device.name == "cpu" or device.stats.submits > 3


def goes_wrong(compute, expected):
    try:
        return not np.array_equal(compute(), expected)
    except pumice.PumiceError:
        return True


@pytest.mark.parametrize("sync", range(1, 6))
def test_dropping_any_one_sync_is_caught(sync):
    """A call syncs A, B and each core's output."""
    with pumice.open("emulator", strict=True) as npu:
        a, b = random((8, 512), np.int8), random((512, 960), np.int8)
        assert not goes_wrong(lambda: npu.matmul(a, b), product(a, b))
        a, b = ~a, b[::-1].copy()
        npu._machine.faults.drop_sync = sync
        assert goes_wrong(lambda: npu.matmul(a, b), product(a, b))
        assert npu._machine.faults.drop_sync == 0


def test_dropping_an_input_sync_is_caught_under_rocket():
    with pumice.open("emulator:rocket", strict=True) as npu:
        a, b = random((8, 512), np.int8), random((512, 960), np.int8)
        assert not goes_wrong(lambda: npu.matmul(a, b), product(a, b))
        npu._machine.faults.drop_sync = 1
        a = ~a
        assert goes_wrong(lambda: npu.matmul(a, b), product(a, b))


def test_one_bank_too_few_is_refused(npu, monkeypatch):
    def short_of_a_bank(*arguments, **addresses):
        task = build(*arguments, **addresses)
        banks = task[CNA.CBUF_CON0.data_bank] - 1
        task.set(CNA.CBUF_CON0, data_bank=banks, weight_bank=12 - banks)
        return task

    build = lowering.matmul_task
    monkeypatch.setattr(lowering, "matmul_task", short_of_a_bank)
    with pytest.raises(pumice.HazardError, match="DATA_BANK"):
        npu.matmul(random((128, 1024), np.float16), random((1024, 1024), np.float16))
    assert npu.stats.submits == 0
