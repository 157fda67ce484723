"""The convolution task, its output stages, and the pooling task. Nothing here sets an address."""

import math
from functools import lru_cache
from typing import NamedTuple

from pumice.compiler.tasks.gains import Gain
from pumice.compiler.tasks.matmul import (
    BANK_ENTRIES,
    Layout,
    Matrix,
    alternate_groups,
    configuration,
    convolution,
)
from pumice.compiler.tasks.output import (
    Operation,
    bits,
    set_bias,
    set_fused_operand,
    set_gain,
    set_table,
)
from pumice.compiler.tasks.tables import Table
from pumice.host.sizes import ceil_div
from pumice.host.types import ATOM, Precision
from pumice.isa.geometry import BANKS, DEPTHWISE, ENTRY_BYTES
from pumice.isa.registers import CNA, CORE, DPU, PPU, PPU_RDMA, RDMA
from pumice.isa.stages import FETCH_RECORDS, Algorithm
from pumice.isa.task import Enable, Task
from pumice.isa.windows import Method, Sweep

_DEPTHWISE_GRAINS = 51  # and the stride, as Mesa has it


class Tile(NamedTuple):
    """What one task computes. A pitch is the atoms from one surface of a cube to the next."""

    precision: Precision
    out: Precision
    down: Sweep
    across: Sweep
    channels: int
    kernels: int
    depthwise: bool
    pitch: int
    out_pitch: int
    gap: int = 0  # the atoms that the writer skips after each line

    @property
    def result(self) -> Matrix:
        pixels = self.down.outputs * self.across.outputs
        return Matrix(self.out, pixels, self.kernels, Layout.TALL, ATOM * self.out_pitch)


def _set_window(task: Task, tile: Tile) -> None:
    down, across = tile.down, tile.across
    entries = ceil_div(across.size * tile.precision.nbytes(tile.channels), ENTRY_BYTES)
    banks = ceil_div(down.size * entries, BANK_ENTRIES)
    task.set(CNA.CBUF_CON0, data_bank=banks, weight_bank=BANKS - banks)
    task.set(CNA.CBUF_CON1, data_entries=entries)
    task.set(CNA.CONV_CON2, feature_grains=down.size + 1)
    task.set(CNA.CONV_CON3, conv_y_stride=down.stride, atrous_y_dilation=down.dilation - 1)
    task.set(CNA.CONV_CON3, conv_x_stride=across.stride, atrous_x_dilation=across.dilation - 1)
    task.set(CNA.PAD_CON0, pad_top=down.pad, pad_left=across.pad)
    task.set(CNA.DATA_SIZE0, datain_width=across.size, datain_height=down.size)
    task.set(CNA.FC_DATA_SIZE0, dma_width=across.size, dma_height=down.size)
    task.set(CNA.DATA_SIZE1, datain_channel_real=tile.channels - 1, datain_channel=tile.channels)
    task.set(CNA.FC_DATA_SIZE1, dma_channel=tile.channels)
    task.set(CNA.DMA_CON1, line_stride=4 * across.size)
    task.set(CNA.DMA_CON2, surf_stride=tile.pitch - 4 * across.size)
    kernel_bytes = tile.precision.nbytes(down.taps * across.taps * tile.channels)
    kernels = 1 if tile.depthwise else tile.kernels
    task.set(CNA.WEIGHT_SIZE0, weight_bytes=kernel_bytes * kernels)
    task.set(CNA.WEIGHT_SIZE1, weight_bytes_per_kernel=kernel_bytes)
    task.set(CNA.WEIGHT_SIZE2, weight_width=across.taps, weight_height=down.taps)
    task.set(CNA.WEIGHT_SIZE2, weight_kernels=kernels)


def _set_outputs(task: Task, height: int, width: int) -> None:
    task.set(CNA.DATA_SIZE2, dataout_width=width)
    task.set(CNA.DATA_SIZE3, dataout_atomics=height * width)
    task.set(CORE.DATAOUT_SIZE_0, dataout_height=height - 1, dataout_width=width - 1)
    task.set(DPU.WDMA_SIZE_1, height_wdma=height - 1, width_wdma=width - 1)
    for block in (DPU, RDMA):
        task.set(block.DATA_CUBE_WIDTH, width=width - 1)
        task.set(block.DATA_CUBE_HEIGHT, height=height - 1)


def _set_depthwise(task: Task, tile: Tile) -> None:
    for register in (CNA.CONV_CON1, DPU.FEATURE_MODE_CFG, RDMA.FEATURE_MODE_CFG):
        task.set(register, conv_mode=DEPTHWISE)
    task.set(CORE.MISC_CFG, dw_en=1)
    task.set(CNA.CONV_CON2, feature_grains=_DEPTHWISE_GRAINS + tile.down.stride)
    task.set(DPU.BS_OW_CFG, size_e_0=3, size_e_1=3, size_e_2=3, od_bypass=0)
    task.set(DPU.SURFACE_ADD, surf_add=4 * tile.out_pitch)
    if tile.precision.is_float:  # which has no effect, but has run in no other way
        task.set(DPU.BS_OW_OP, ow_op=0x80)


@lru_cache(maxsize=1024)
def _template(tile: Tile) -> Task:
    # rocket-userspace's form, which has run under both drivers.
    a, c = Matrix(tile.precision, 4, 32, Layout.TALL), tile.result._replace(rows=4)
    task = convolution(a, c, "rocket")  # whose sizes are set below
    _set_window(task, tile)
    _set_outputs(task, tile.down.outputs, tile.across.outputs)
    task.set(DPU.DATA_CUBE_NOTCH_ADDR, notch_addr_0=tile.gap, notch_addr_1=tile.gap)
    if tile.depthwise:
        _set_depthwise(task, tile)
    if tile.out is Precision.INT8:
        task.set(CORE.MISC_CFG, qd_en=1)
        task.set(DPU.BS_OW_CFG, od_bypass=0)
    return task


def conv_task(tile: Tile, pad: int = 0, weight_zero_point: int = 0) -> Task:
    """`pad` is the int8 code outside the image."""
    task = _template(tile).copy()
    task.set(CNA.PAD_CON1, pad_value=pad % 256 * 0x01010101)
    if weight_zero_point:
        task.set(DPU.BS_OW_OP, ow_op=-weight_zero_point)
    return task


def _set_residual(task: Task, tile: Tile) -> None:
    """The residual's cube has the result's pitch. Each reader skips the other's surfaces."""
    set_fused_operand(task, tile.result, Operation.ADD)
    notch = 2 * tile.out_pitch - tile.result.rows
    task.set(RDMA.SURF_NOTCH, surf_notch_addr=notch)
    task.set(RDMA.EW_SURF_NOTCH, ew_surf_notch=notch)


class Clamp(NamedTuple):
    """BN gives x * multiplier + addend, within [0, cap]."""

    multiplier: int
    addend: int
    cap: int


class Residual(NamedTuple):
    """EW adds a cube that has a gain and an offset. With a `cap`, it keeps the sum in [0, cap]."""

    gain: Gain
    offset: int
    offset_first: bool
    cap: int | None = None


class Scaling(NamedTuple):
    """An int8 output stage. With a `shift`, BS reads records, and otherwise only addends."""

    gain: Gain
    zero_point: int
    shift: int | None = None
    clamp: Clamp | None = None
    residual: Residual | None = None
    table: Table | None = None


def set_scaling(task: Task, tile: Tile, scaling: Scaling, driver: str) -> None:
    set_bias(task)
    set_gain(task, scaling.gain, scaling.zero_point)
    if scaling.shift is not None:
        task.set(RDMA.BRDMA_CFG, brdma_data_use=FETCH_RECORDS)
        task.set(DPU.BS_CFG, bs_mul_bypass=0)
        task.set(DPU.BS_MUL_CFG, bs_mul_src=1, bs_mul_shift_value=scaling.shift)
        task.set(DPU.DATA_FORMAT, bs_mul_shift_value_neg=scaling.shift)
        if driver == "rknpu" and not (scaling.residual or scaling.table):
            task.set(DPU.EW_CFG, ew_lut_bypass=0, ew_op_bypass=0)  # as librocketnpu skips the stage
    if scaling.table:
        set_table(task, scaling.table, Precision.INT8)
    if clamp := scaling.clamp:
        task.set(DPU.BN_CFG, bn_bypass=0, bn_mul_bypass=0, bn_alu_bypass=0, bn_relu_bypass=0)
        task.set(DPU.BN_CFG, bn_alu_algo=Algorithm.ADD, bn_relux_en=1)
        task.set(DPU.BN_MUL_CFG, bn_mul_operand=clamp.multiplier)
        task.set(DPU.BN_ALU_CFG, bn_alu_operand=clamp.addend)
        task.set(DPU.BN_RELUX_CMP_VALUE, bn_relux_cmp_dat=clamp.cap)
    if residual := scaling.residual:
        _set_residual(task, tile)
        multiplier, shift = residual.gain
        task.set(DPU.EW_CFG, ew_cvt_type=residual.offset_first)
        task.set(DPU.EW_CVT_OFFSET_VALUE, ew_op_cvt_offset=residual.offset)
        task.set(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=multiplier, ew_op_cvt_shift=shift)
        if residual.cap is not None:
            task.set(DPU.EW_CFG, ew_relu_bypass=0, ew_relux_en=1)
            task.set(DPU.EW_RELUX_CMP_VALUE, ew_relux_cmp_dat=residual.cap)


class Finishing(NamedTuple):
    """An fp16 output stage. A cap, which may be infinite, keeps values in [0, cap]."""

    has_bias: bool = False
    negative_slope: float = 1
    cap: float | None = None
    has_residual: bool = False
    last_cap: float | None = None


def set_finishing(task: Task, tile: Tile, finishing: Finishing) -> None:
    if finishing.has_bias:
        set_bias(task)
    if finishing.negative_slope != 1:
        task.set(DPU.BN_CFG, bn_bypass=0, bn_mul_bypass=0, bn_mul_prelu=1)
        task.set(DPU.BN_MUL_CFG, bn_mul_operand=bits("<e", finishing.negative_slope))
    if finishing.cap is not None:
        task.set(DPU.BN_CFG, bn_bypass=0, bn_relu_bypass=0)
        if finishing.cap < math.inf:
            task.set(DPU.BN_CFG, bn_relux_en=1)
            task.set(DPU.BN_RELUX_CMP_VALUE, bn_relux_cmp_dat=bits("<f", finishing.cap))
    if finishing.has_residual:
        _set_residual(task, tile)
    if finishing.last_cap is not None:
        task.set(DPU.EW_CFG, ew_relu_bypass=0)
        if finishing.last_cap < math.inf:
            task.set(DPU.EW_CFG, ew_relux_en=1)
            task.set(DPU.EW_RELUX_CMP_VALUE, ew_relux_cmp_dat=bits("<f", finishing.last_cap))


_POOLING = [PPU.S_POINTER, PPU_RDMA.S_POINTER, *configuration(PPU), *configuration(PPU_RDMA)]
_LOWEST = {Precision.FLOAT16: 0xFC00, Precision.INT8: 0x7FF80}


def max_pool_task(tile: Tile) -> Task:
    down, across, last = tile.down, tile.across, tile.channels - 1
    task = Task.blank(Enable.PPU | Enable.PPU_RDMA, _POOLING)
    alternate_groups(task, PPU.S_POINTER)
    alternate_groups(task, PPU_RDMA.S_POINTER)
    for width, height, channels in (
        (PPU.DATA_CUBE_IN_WIDTH, PPU.DATA_CUBE_IN_HEIGHT, PPU.DATA_CUBE_IN_CHANNEL),
        (PPU_RDMA.CUBE_IN_WIDTH, PPU_RDMA.CUBE_IN_HEIGHT, PPU_RDMA.CUBE_IN_CHANNEL),
    ):
        task.set(width, cube_in_width=across.size - 1)
        task.set(height, cube_in_height=down.size - 1)
        task.set(channels, cube_in_channel=last)
    task.set(PPU.DATA_CUBE_OUT_WIDTH, cube_out_width=across.outputs - 1)
    task.set(PPU.DATA_CUBE_OUT_HEIGHT, cube_out_height=down.outputs - 1)
    task.set(PPU.DATA_CUBE_OUT_CHANNEL, cube_out_channel=last)
    task.set(PPU.OPERATION_MODE_CFG, flying_mode=1, pooling_method=Method.MAX)
    kernel, pads = PPU.POOLING_KERNEL_CFG, PPU.POOLING_PADDING_CFG
    task.set(kernel, kernel_height=down.taps - 1, kernel_stride_height=down.stride - 1)
    task.set(kernel, kernel_width=across.taps - 1, kernel_stride_width=across.stride - 1)
    task.set(pads, pad_top=down.pad, pad_bottom=max(down.overhang, 0))
    task.set(pads, pad_left=across.pad, pad_right=max(across.overhang, 0))
    if down.is_padded or across.is_padded:
        task.set(PPU.PADDING_VALUE_1_CFG, pad_value_0=_LOWEST[tile.precision])
    task.set(PPU.DST_SURF_STRIDE, dst_surf_stride=tile.out_pitch)
    task.set(PPU.DATA_FORMAT, index_add=tile.out_pitch, proc_precision=tile.precision)
    task.set(PPU.MISC_CTRL, burst_len=3)
    task.set(PPU_RDMA.SRC_LINE_STRIDE, src_line_stride=across.size)
    task.set(PPU_RDMA.SRC_SURF_STRIDE, src_surf_stride=tile.pitch)
    task.set(PPU_RDMA.DATA_FORMAT, in_precision=tile.precision.nbytes(1))
    return task
