"""The DPU's arithmetic: as a task of its own, or as the output stage of a convolution.

Nothing here sets an address.
"""

import struct
from collections.abc import Iterator
from enum import Enum

from pumice.compiler.tasks.gains import Gain, Gains
from pumice.compiler.tasks.matmul import (
    Layout,
    Matrix,
    configuration,
    set_idle_readers,
    set_writer,
)
from pumice.compiler.tasks.tables import MINUS_EXP, Table
from pumice.host.sizes import cut, even_step
from pumice.host.types import ATOM, Precision
from pumice.isa.geometry import BOTH_READERS
from pumice.isa.lut import INDEX_SELECT, REACH
from pumice.isa.registers import DPU, RDMA
from pumice.isa.stages import FETCH_ADDEND, Algorithm
from pumice.isa.task import Enable, Task

_MOST_PIXELS = 4096  # wider standalone tasks are reported to lose values
_INTEGER_WIDTH, _INTEGER_SURFACES = 64, 256  # within ork-driver's linked element-wise tasks

FEWEST_OPERAND_ROWS = 12
"""No convolution with an element-wise operand is reported to run on fewer."""

_STANDALONE = [DPU.S_POINTER, RDMA.S_POINTER, *configuration(DPU), *configuration(RDMA)]


class Operation(Enum):
    """What joins two operands. All but the multiplier are modes of the ALU."""

    ADD = Algorithm.ADD
    MAX = Algorithm.MAX
    MIN = Algorithm.MIN
    MUL = None


def bits(code: str, value: float) -> int:
    return int.from_bytes(struct.pack(code, value), "little")


def _start_main_reader(task: Task, precision: Precision) -> None:
    task.set(RDMA.FEATURE_MODE_CFG, in_precision=precision, proc_precision=precision)
    task.set(RDMA.FEATURE_MODE_CFG, mrdma_disable=0)


def runs(precision: Precision, atoms: int) -> Iterator[tuple[Matrix, int]]:
    """Cuts memory into cubes for tasks that treat all elements alike, each with its first byte.

    Floats are one long line of atoms, as in rocket-userspace. Integers are short lines with many
    channels, as in ork-driver, whose int16 tables have failed on long ones.
    """
    channels = ATOM // precision.nbytes(1)
    if precision.is_float:
        for run in cut(range(atoms), even_step(atoms, _MOST_PIXELS)):
            yield Matrix(precision, len(run), channels, Layout.WIDE), ATOM * run.start
        return
    width = max(n for n in range(1, _INTEGER_WIDTH + 1) if atoms % n == 0)
    for run in cut(range(atoms // width), _INTEGER_SURFACES):
        yield Matrix(precision, width, channels * len(run), Layout.WIDE), ATOM * width * run.start


def standalone(c: Matrix) -> Task:
    """A task that reads a cube from memory, and writes one like it."""
    task = Task.blank(Enable.DPU | Enable.RDMA, _STANDALONE)
    set_writer(task, c, c.precision, 1)
    set_idle_readers(task, c)
    _start_main_reader(task, c.precision)
    task.set(DPU.FEATURE_MODE_CFG, flying_mode=1)
    task.set(RDMA.FEATURE_MODE_CFG, flying_mode=1)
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


def set_operand(
    task: Task, c: Matrix, operation: Operation, gains: Gains, zero_point: int = 0
) -> None:
    """Joins a second cube to a standalone task's input."""
    _set_operation(task, c, operation)
    if c.precision.is_float:
        return
    set_gain(task, gains.out, zero_point)
    task.set(DPU.EW_CFG, ew_cvt_type=1)
    task.set(DPU.BS_CFG, bs_bypass=0, bs_alu_bypass=0, bs_alu_algo=Algorithm.ADD)
    if operation is not Operation.MUL:
        a, b = gains.a, gains.b
        task.set(DPU.BS_CFG, bs_mul_bypass=0)
        task.set(DPU.BS_MUL_CFG, bs_mul_operand=a.multiplier, bs_mul_shift_value=a.shift)
        task.set(DPU.DATA_FORMAT, bs_mul_shift_value_neg=a.shift)
        task.set(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=b.multiplier, ew_op_cvt_shift=b.shift)


def set_zero_points(task: Task, a: int, b: int) -> None:
    """Those of a standalone integer task's two operands."""
    task.set(DPU.BS_ALU_CFG, bs_alu_operand=-a)
    task.set(DPU.EW_CVT_OFFSET_VALUE, ew_op_cvt_offset=-b)


def set_channel_operand(task: Task, c: Matrix, gain: Gain, zero_point: int) -> None:
    """Multiplies a standalone task's input by a vector."""
    set_operand(task, c, Operation.MUL, Gains(out=gain), zero_point)
    task.set(RDMA.ERDMA_CFG, erdma_data_mode=0)


def set_fused_operand(task: Task, c: Matrix, operation: Operation) -> None:
    """Joins an fp16 cube to a convolution's sums. The two readers take its surfaces in turn."""
    _set_operation(task, c, operation)
    _start_main_reader(task, c.precision)
    task.set(RDMA.FEATURE_MODE_CFG, comb_use=BOTH_READERS, mrdma_fp16tofp32_en=0)
    task.set(RDMA.SURF_NOTCH, surf_notch_addr=c.rows)
    task.set(RDMA.EW_SURF_NOTCH, ew_surf_notch=c.rows)


def set_table(task: Task, table: Table, precision: Precision) -> None:
    """Looks each value up: floats as rocket-userspace does, and integers as ork-driver does."""
    if precision.is_float:
        multiplier, offset = bits("<e", table.multiplier), bits("<f", table.offset)
        task.set(DPU.EW_CFG, ew_op_bypass=0)
        task.set(DPU.OUT_CVT_SHIFT, cvt_type=1, minus_exp=MINUS_EXP)
    else:
        multiplier, offset = int(table.multiplier), int(table.offset)
        set_gain(task, table.gain)
    task.set(DPU.BN_CFG, bn_bypass=0, bn_mul_bypass=0, bn_alu_bypass=0, bn_alu_algo=Algorithm.ADD)
    task.set(DPU.BN_MUL_CFG, bn_mul_operand=multiplier, bn_mul_shift_value=table.shift)
    task.set(DPU.DATA_FORMAT, bn_mul_shift_value_neg=table.shift)
    task.set(DPU.BN_ALU_CFG, bn_alu_operand=offset)
    task.set(DPU.EW_CFG, ew_bypass=0, ew_lut_bypass=0)
    task.set(DPU.LUT_CFG, lut_hybrid_priority=1, lut_oflow_priority=1, lut_lo_le_mux=2)
    task.set(DPU.LUT_INFO, lut_lo_index_select=INDEX_SELECT, lut_le_index_select=INDEX_SELECT)
    task.set(DPU.LUT_LE_START, lut_le_start=-REACH)
    task.set(DPU.LUT_LO_END, lut_lo_end=REACH)
    task.table_writes = table.writes


def load_task(table: Table) -> Task:
    """A task that only loads a table. As it must do something, it copies one atom onto itself."""
    task = standalone(Matrix(Precision.INT8, 1, 16, Layout.WIDE))
    task.table_writes = table.writes
    return task


def use_loaded_table(task: Task) -> None:
    """Makes a lookup rely on the table that a `load_task` has left in the core."""
    task.table_writes = ()
    task.waived |= {"lut-not-loaded"}
    for pointer in (DPU.S_POINTER, RDMA.S_POINTER):
        if pointer.offset in task.values:
            task.set(pointer, pointer_pp_mode=0, executer_pp_en=0, pointer_pp_en=0)
            task.set(pointer, executer_pp_clear=1, pointer_pp_clear=1)
