import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.raw_tasks import (
    FP16,
    FP32,
    INT8,
    edited,
    laid_out,
    matmul,
    standalone,
    with_operand,
)

from pumice.isa.geometry import ADDRESSES, footprint, workload
from pumice.isa.layout import Axis, Layout
from pumice.isa.registers import CNA

strides = st.integers(-6, 12).map(lambda atoms: 16 * atoms)
axes = st.builds(Axis, st.integers(1, 9), st.integers(1, 5), strides, strides)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(axes, axes)
def test_a_layouts_bounds_and_overlap_are_those_of_its_atoms(rows, surfaces):
    layout = Layout(ADDRESSES[0], INT8, rows, surfaces)
    offsets = layout.offsets()
    assert (layout.low, layout.size) == (offsets.min(), offsets.max() + 16 - offsets.min())
    assert layout.overlaps_itself() == (np.unique(offsets).size < offsets.size)


@pytest.mark.parametrize("layout", ["rows", "tall", "wide", "panel"])
def test_the_footprint_finds_every_element(layout):
    task = matmul(16, 64, 32, reads=layout, writes=layout, a=0x1000, b=0x2000, c=0x4000)
    touched = footprint(task)
    assert sorted(touched.reads) == [(0x1000, 2048), (0x2000, 4096)]
    assert touched.writes == ((0x4000, 2048),)
    result = np.arange(16 * 32, dtype=np.float32).reshape(16, 32)
    memory = laid_out(result, layout).view(touched.dtype)
    assert touched.dtype == FP32.dtype
    assert (memory[(touched.elements() - 0x4000) // 4] == result).all()


def test_a_reused_operand_is_not_work():
    task = matmul(16, 64, 32)
    assert workload(task)[:6] == (FP16, 32768, 2048, 4096, 2048, 0)
    assert workload(edited(task, CNA.CBUF_CON0, data_reuse=1))[2:4] == (0, 4096)
    assert workload(edited(task, CNA.CBUF_CON0, weight_reuse=1))[2:4] == (2048, 0)
    assert len(footprint(edited(task, CNA.CBUF_CON0, weight_reuse=1)).reads) == 1


def test_a_per_channel_operand_counts_once():
    task = with_operand(standalone(100, 16), 0x108003C4, per_channel=True)
    assert workload(task)[:6] == (FP16, 0, 3200 + 32, 0, 3200, 0)
