"""Under rknpu, integer tasks come only in the orders and sizes in which ork-driver ran them."""

from itertools import pairwise

import numpy as np
import pytest
from support import chains
from support.chains import disable, enable, saturated, wide
from support.numbers import product, random
from support.submits import recorded

import pumice
from pumice import ops
from pumice.emulator.machine import Machine
from pumice.host.types import Precision
from pumice.isa.geometry import view
from pumice.isa.registers import CNA, DPU
from pumice.runtime.opening import open_board

INT8, INT16 = Precision.INT8, Precision.INT16
SCALES = {"in_scale": 0.05, "out_scale": 0.04}


@pytest.fixture
def npu():
    with pumice.open("emulator", cores=1, strict=True) as device:
        yield device


def is_load(tasks):
    return len(tasks) == 1 and bool(tasks[0].table_writes) and not view(tasks[0]).ew.looks_up


def require_orks_orders(submits):
    for (_, earlier), (_, tasks) in pairwise([(False, []), *submits]):
        if is_load(tasks):
            continue
        for before, task in pairwise([None, *tasks]):
            seen, product_before = view(task), before and view(before).conv
            if seen.precision.is_float:
                continue
            if seen.conv:
                assert seen.conv.depth % 512 == 0 and task[CNA.CONV_CON1.group_line_off]
                assert task[DPU.DST_SURF_STRIDE.dst_surf_stride] == 1  # rows
            elif seen.precision is INT16 and seen.ew.from_memory:
                assert len(tasks) == 1
            else:
                assert product_before and task[DPU.DATA_CUBE_WIDTH.width] < 64
                assert seen.precision is INT16 or product_before.precision is INT8
            if seen.ew.looks_up:
                assert is_load(earlier) and not task.table_writes


STEPS = {
    np.int8: [
        lambda x: ops.add(x, x, out_scale=3),
        lambda x: ops.mul(x, x, scale=0.01),
        lambda x: ops.scale(x, random(x.shape[-1:], np.int8), scale=0.01),
        lambda x: ops.requantize(x, 0.7, zero_point=1),
        lambda x: ops.requantize(x @ random((x.shape[-1], 70), np.int8), 1e-3),
        lambda x: ops.silu(x @ random((x.shape[-1], 600), np.int8), in_scale=1e-4, out_scale=0.04),
        lambda x: ops.gelu(ops.requantize(x @ random((x.shape[-1], 33), np.int8), 1e-3), **SCALES),
        lambda x: x + ops.row_max(x).reshape(-1, 1),
    ],
    np.int16: [
        lambda x: ops.scale(x, random(x.shape[-1:], np.int16), scale=2**-15),
        lambda x: ops.requantize(x, 0.7, dtype=np.int16),
    ],
}


@pytest.mark.parametrize("dtype", STEPS)
@pytest.mark.parametrize("seed", range(8))
def test_random_default_chains(npu, dtype, seed):
    rng = np.random.default_rng(seed)
    steps, x = rng.choice(STEPS[dtype], 4), random(tuple(rng.integers(1, 150, 2)), dtype)

    def function(x):
        for step in steps:
            x = step(x)
        return x

    npu.matmul(*2 * [np.ones((32, 32), np.float16)])  # the core has just run a product
    result, submits = recorded(npu, function, x)
    require_orks_orders(submits)
    assert (result == npu.compile(function, place="cpu")(x)).all()


def test_the_orders_notice_a_task_without_its_product(npu):
    _, [submit] = recorded(npu, ops.add, *2 * [random((4, 64), np.int8)])
    with pytest.raises(AssertionError):
        require_orks_orders([submit._replace(tasks=submit.tasks[1:])])


def test_without_links_no_int8_task_stands_alone(npu):
    x = random((4, 64), np.int8)
    with pytest.raises(pumice.PlacementError, match="linked failed"):
        disable(enable(npu), "linked").compile(ops.add, place="npu")(x, x)


@pytest.mark.parametrize("rows", [1, 64, 150])
def test_a_product_and_its_int16_table_share_a_submit(npu, rows):
    a, b = random((rows, 200), np.int8), random((200, 90), np.int8)

    def function(a):
        codes = ops.requantize(a @ b, 0.125, dtype=np.int16)
        return ops.silu(codes, in_scale=2**-12, out_scale=2**-12)

    result, submits = recorded(npu, function, a)
    require_orks_orders(submits)
    assert len(submits) == 2 and view(submits[1].tasks[0]).out_precision is INT16
    exact = chains.silu(saturated(product(a, b) / 8, np.int16) / 2**12) * 2**12
    assert np.abs(result - exact).max() <= 3 < np.abs(result[:, ::-1] - exact).max()


def test_an_fp16_product_and_an_int16_table_share_a_submit(npu):
    a, codes = random((8, 64), np.float16), random((8, 64), np.int16)

    def function(a, codes):
        return (a @ a.T).astype(np.float16), ops.silu(codes, in_scale=2**-12, out_scale=2**-12)

    (sums, gated), (load, chain) = recorded(npu, function, a, codes)
    require_orks_orders([load, chain])
    assert [view(task).precision for task in chain.tasks[:2]] == [Precision.FLOAT16, INT16]
    assert np.allclose(sums, product(a, a.T), 1e-3)
    assert np.abs(gated - chains.silu(wide(codes) / 2**12) * 2**12).max() <= 3


@pytest.mark.parametrize("name", ["silu", "gelu"])
@pytest.mark.parametrize("scales", [(1e-4, 0.04), (3e-6, 0.002), (0.01, 1), (1, 500)])
def test_a_table_in_an_int8_products_own_task(npu, name, scales):
    a, b = random((30, 100), np.int8), random((100, 200), np.int8)

    def function(a):
        return getattr(ops, name)(a @ b, in_scale=scales[0], out_scale=scales[1])

    result, (load, chain) = recorded(npu, function, a)
    require_orks_orders([load, chain])
    assert view(chain.tasks[0]).conv and view(chain.tasks[0]).ew.looks_up
    assert len(chain.tasks) == 2  # the second checks the table
    exact = np.clip(getattr(chains, name)(product(a, b) * scales[0]) / scales[1], -128, 127)
    assert result.dtype == np.int8 and np.abs(result - exact).max() <= 1 < np.ptp(exact)
    assert (npu.compile(function, place="cpu")(a) == result).all()


def test_a_curve_that_one_table_of_sums_cannot_follow_is_refused():
    with pytest.raises(ValueError, match="can't follow"):
        ops.silu(np.zeros(3, np.int32), in_scale=1e-6, out_scale=1e-6)


@pytest.mark.parametrize("times", [1, 2])
def test_a_table_that_another_program_replaces_is_noticed(times):
    machine, a = Machine(), random((4, 64), np.int8)

    def function(a):
        return ops.silu(ops.requantize(a @ a.T, 0.002), **SCALES)

    with open_board(machine, None, (0,)) as npu:
        right, left = npu.compile(function, place="cpu")(a), [times]

        def intrude(task):
            if task.table_writes and left[0]:
                left[0] -= 1
                machine._scheduler._cores[0]._entries[...] //= 2
            return False

        machine.faults.corrupt = intrude
        compiled = npu.compile(function, place="npu")
        if times == 1:
            assert (compiled(a) == right).all() and npu.stats.retries == 1
        else:
            with pytest.raises(pumice.DeviceError, match="another program"):
                compiled(a)
