"""The DPU's arithmetic: as a task of its own, or as the output stage of a convolution.

Nothing here sets an address.
"""

import struct
from enum import Enum

from pumice.compiler.tasks.gains import Gain, Gains
from pumice.compiler.tasks.matmul import (
    Layout,
    Matrix,
    configuration,
    matmul_task,
    set_idle_readers,
    set_writer,
)
from pumice.compiler.tasks.tables import Table
from pumice.host.types import Precision
from pumice.isa.geometry import BOTH_READERS
from pumice.isa.lut import INDEX_SELECT, REACH
from pumice.isa.registers import DPU, RDMA
from pumice.isa.stages import FETCH_ADDEND, Algorithm
from pumice.isa.task import Enable, Task

MOST_PIXELS = 4096
"""Wider standalone tasks are reported to lose values."""

FEWEST_OPERAND_ROWS = 12
"""No convolution with an element-wise operand is reported to run on fewer."""

_STANDALONE = [DPU.S_POINTER, RDMA.S_POINTER, *configuration(DPU), *configuration(RDMA)]


class Operation(Enum):
    """What joins two operands. All but the multiplier are modes of the ALU."""

    ADD = Algorithm.ADD
    MAX = Algorithm.MAX
    MIN = Algorithm.MIN
    MUL = None


def _bits(code: str, value: float) -> int:
    return int.from_bytes(struct.pack(code, value), "little")


def _start_main_reader(task: Task, precision: Precision) -> None:
    task.set(RDMA.FEATURE_MODE_CFG, in_precision=precision, proc_precision=precision)
    task.set(RDMA.FEATURE_MODE_CFG, mrdma_disable=0)


def standalone(c: Matrix) -> Task:
    """A task that reads a cube from memory, and writes one like it."""
    task = Task.blank(Enable.DPU | Enable.RDMA, _STANDALONE)
    set_writer(task, c, c.precision, 1)
    set_idle_readers(task, c)
    _start_main_reader(task, c.precision)
    task.set(DPU.FEATURE_MODE_CFG, flying_mode=1)
    task.set(RDMA.FEATURE_MODE_CFG, flying_mode=1)
    return task


def convolution(a: Matrix, c: Matrix, driver: str, *, with_readers: bool) -> Task:
    """A product whose output stage is yet to be set."""
    task = matmul_task(a, c, driver, features=0, weights=0, output=0)
    if c.precision is Precision.INT16:  # it is reported to run only with this stage skipped
        task.set(DPU.BS_OW_CFG, od_bypass=1)
    if not with_readers or Enable.RDMA in task.enable:
        return task
    order = matmul_task(a, c, "rocket", features=0, weights=0, output=0).order
    task = Task(task.enable | Enable.RDMA, order, dict.fromkeys(order, 0) | task.values)
    set_idle_readers(task, c)
    return task


def set_gain(task: Task, gain: Gain, zero_point: int = 0) -> None:
    """Requantises an integer result."""
    task.set(DPU.OUT_CVT_SCALE, out_cvt_scale=gain.multiplier)
    task.set(DPU.OUT_CVT_SHIFT, out_cvt_shift=gain.shift)
    task.set(DPU.OUT_CVT_OFFSET, out_cvt_offset=zero_point)


def set_bias(task: Task) -> None:
    """Adds a 32-bit value from memory to each channel."""
    task.set(DPU.BS_CFG, bs_bypass=0, bs_alu_bypass=0, bs_alu_algo=Algorithm.ADD, bs_alu_src=1)
    task.set(RDMA.BRDMA_CFG, brdma_data_use=FETCH_ADDEND)


def _set_operation(task: Task, c: Matrix, operation: Operation) -> None:
    size, multiplies = c.precision.nbytes(1), operation is Operation.MUL
    task.set(DPU.EW_CFG, ew_bypass=0, ew_op_bypass=0, ew_op_src=1, ew_data_mode=1, edata_size=size)
    task.set(DPU.EW_CFG, ew_op_type=multiplies, ew_alu_algo=operation.value or 0)
    # The fp16 adder drops an operand that skips the converter.
    task.set(DPU.EW_CFG, ew_op_cvt_bypass=multiplies and c.precision.is_float)
    task.set(RDMA.ERDMA_CFG, erdma_disable=0, erdma_data_mode=1, erdma_data_size=size)
    task.set(RDMA.EW_SURF_STRIDE, ew_surf_stride=c.rows)


def set_operand(task: Task, c: Matrix, operation: Operation, gains: Gains) -> None:
    """Joins a second cube to a standalone task's input."""
    _set_operation(task, c, operation)
    if c.precision.is_float:
        return
    set_gain(task, gains.out)
    task.set(DPU.EW_CFG, ew_cvt_type=1)
    task.set(DPU.BS_CFG, bs_bypass=0, bs_alu_bypass=0, bs_alu_algo=Algorithm.ADD)
    if operation is not Operation.MUL:
        a, b = gains.a, gains.b
        task.set(DPU.BS_CFG, bs_mul_bypass=0)
        task.set(DPU.BS_MUL_CFG, bs_mul_operand=a.multiplier, bs_mul_shift_value=a.shift)
        task.set(DPU.DATA_FORMAT, bs_mul_shift_value_neg=a.shift)
        task.set(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=b.multiplier, ew_op_cvt_shift=b.shift)


def set_channel_operand(task: Task, c: Matrix, gain: Gain, zero_point: int) -> None:
    """Multiplies a standalone task's input by a vector."""
    set_operand(task, c, Operation.MUL, Gains())
    task.set(RDMA.ERDMA_CFG, erdma_data_mode=0)
    if not c.precision.is_float:
        set_gain(task, gain, zero_point)


def set_fused_operand(task: Task, c: Matrix, operation: Operation) -> None:
    """Joins an fp16 cube to a convolution's sums. The two readers take its surfaces in turn."""
    _set_operation(task, c, operation)
    _start_main_reader(task, c.precision)
    task.set(RDMA.FEATURE_MODE_CFG, comb_use=BOTH_READERS, mrdma_fp16tofp32_en=0)
    task.set(RDMA.SURF_NOTCH, surf_notch_addr=c.rows)
    task.set(RDMA.EW_SURF_NOTCH, ew_surf_notch=c.rows)


def set_table(task: Task, table: Table, precision: Precision) -> None:
    """Looks each value up. The result is an integer, whatever type it is written in."""
    if precision.is_float:
        multiplier, offset = _bits("<e", table.multiplier), _bits("<f", table.offset)
    else:
        multiplier, offset = int(table.multiplier), int(table.offset)
        set_gain(task, Gain.of(1))
    task.set(DPU.BN_CFG, bn_bypass=0, bn_mul_bypass=0, bn_alu_bypass=0, bn_alu_algo=Algorithm.ADD)
    task.set(DPU.BN_MUL_CFG, bn_mul_operand=multiplier, bn_mul_shift_value=table.shift)
    task.set(DPU.DATA_FORMAT, bn_mul_shift_value_neg=table.shift)
    task.set(DPU.BN_ALU_CFG, bn_alu_operand=offset)
    task.set(DPU.EW_CFG, ew_bypass=0, ew_lut_bypass=0)
    task.set(DPU.LUT_CFG, lut_hybrid_priority=1, lut_oflow_priority=1, lut_lo_le_mux=2)
    task.set(DPU.LUT_INFO, lut_lo_index_select=INDEX_SELECT, lut_le_index_select=INDEX_SELECT)
    task.set(DPU.LUT_LE_START, lut_le_start=-REACH)
    task.set(DPU.LUT_LO_END, lut_lo_end=REACH)
    task.set(DPU.LUT_LO_SLOPE_SCALE, lut_lo_slope_oflow_scale=table.slope)
    task.table_writes = table.writes


def split_load(task: Task) -> Task:
    """Moves a task's table into a task that precedes it, and copies one atom onto itself."""
    load = standalone(Matrix(Precision.INT8, 1, 16, Layout.WIDE))
    load.table_writes, task.table_writes = task.table_writes, ()
    for pointer in (DPU.S_POINTER, RDMA.S_POINTER):
        if pointer.offset in task.values:
            task.set(pointer, pointer_pp_mode=0, executer_pp_en=0, pointer_pp_en=0)
            task.set(pointer, executer_pp_clear=1, pointer_pp_clear=1)
    return load
