"""The edge of the model. A setting whose effect it doesn't know is refused, never ignored."""

from pumice.host.types import Precision
from pumice.isa import lut
from pumice.isa.fields import REGISTERS, Block, Field, Register
from pumice.isa.geometry import BOTH_READERS, View
from pumice.isa.registers import CNA, CORE, DPU, PPU, PPU_RDMA, RDMA
from pumice.isa.rules.convolution import GRAINS_CARRY
from pumice.isa.rules.output import EW, FEED, FORMAT, NARROW, STRIDE_REMAINDERS
from pumice.isa.rules.table import Effect, Rules
from pumice.isa.stages import EW_CONSTANTS, FETCH_ADDEND, FETCH_RECORDS, Algorithm
from pumice.isa.task import Enable
from pumice.isa.windows import Method

BLOCKS: dict[type[Block], Enable] = {
    CNA: Enable.CNA,
    CORE: Enable.CORE,
    DPU: Enable.DPU,
    RDMA: Enable.RDMA,
    PPU: Enable.PPU,
    PPU_RDMA: Enable.PPU_RDMA,
}

kinds = Rules[View]()
"""Kinds of task that no other rule can judge."""
registers = Rules[View]()
"""For a task of any kind."""
rules = Rules[View]()
"""For a task that ends in the DPU."""


@kinds.error(Effect.HANG)
def enable_mask(v: View) -> bool:
    """The blocks started are not a convolution with the DPU, or the DPU or PPU with its readers."""
    matmul = Enable.CNA | Enable.CORE | Enable.DPU
    alone = (Enable.DPU | Enable.RDMA, Enable.PPU | Enable.PPU_RDMA)
    return v.task.enable not in (matmul, matmul | Enable.RDMA, *alone)


def _all(*registers: Register) -> list[Field]:
    return [field for register in registers for field in register.fields.values()]


def _some(register: Register, names: str) -> list[Field]:
    return [register.fields[name] for name in names.split()]


def _named(block: type[Block], *prefixes: str) -> list[Register]:
    return [register for name, register in vars(block).items() if name.startswith(prefixes)]


_UNMODELLED = [
    *(field for block in BLOCKS for field in _all(*_named(block, "OPERATION_ENABLE", "S_STATUS"))),
    *_some(CNA.CONV_CON2, "kernel_group csc_wo_en csc_do_en cmd_fifo_srst"),
    CNA.CONV_CON3.nn_mode,
    CNA.CVT_CON0.round_type,
    *_all(*_named(CNA, "FC_CON", "CLK_GATE")),
    *_all(*_named(CNA, "DCOMP_CTRL", "DCOMP_REGNUM", "DCOMP_AMOUNT")),
    CNA.DATA_SIZE3.surf_mode,
    CNA.DMA_CON0.ov4k_bypass,
    *_all(CORE.MAC_GATING, CORE.CLIP_TRUNCATE, CORE.UNNAMED_3030),
    CORE.MISC_CFG.soft_gating,
    *_some(DPU.FEATURE_MODE_CFG, "comb_use tp_en rgp_type nonalign surf_len"),
    *_some(DPU.BS_OW_CFG, "rgp_cnter tp_org_en"),
    *_some(DPU.WDMA_SIZE_0, "tp_precision size_c_wdma"),
    *_some(DPU.EW_CFG, "ew_equal_en ew_binary_en"),
    *_all(DPU.OFFSET_PEND, DPU.UNNAMED_40C4, RDMA.PAD_CFG),
    DPU.DATA_FORMAT.mc_surf_out,
    DPU.DATA_CUBE_HEIGHT.minmax_ctl,
    *_some(RDMA.ERDMA_CFG, "erdma_surf_mode erdma_nonalign ov4k_bypass"),
    *(field for field in _all(RDMA.SRC_DMA_CFG) if field != RDMA.SRC_DMA_CFG.line_notch_addr),
    *_some(PPU.OPERATION_MODE_CFG, "index_en notch_addr use_cnt"),
    *_some(PPU.MISC_CTRL, "surf_len mc_surf_out nonalign"),
    PPU.DATA_FORMAT.dpu_flyin,
    PPU.PADDING_VALUE_2_CFG.pad_value_1,
]

_ALLOWED: dict[Field, tuple[int, ...]] = {
    **dict.fromkeys(_UNMODELLED, (0,)),
    DPU.FEATURE_MODE_CFG.output_mode: (2,),  # to memory, not to the PPU
    RDMA.BRDMA_CFG.brdma_data_use: (0, FETCH_ADDEND, FETCH_RECORDS),
    RDMA.NRDMA_CFG.nrdma_data_use: (0, FETCH_ADDEND),
    RDMA.ERDMA_CFG.erdma_data_mode: (0, 1),
    RDMA.FEATURE_MODE_CFG.comb_use: (0, BOTH_READERS),
    PPU.OPERATION_MODE_CFG.flying_mode: (1,),  # from memory, not from the DPU
    PPU.OPERATION_MODE_CFG.pooling_method: tuple(Method),
}


def _started(v: View, offset: int) -> bool:
    return bool(v.task.enable & BLOCKS.get(REGISTERS[offset].block, 0))


@registers.error(Effect.UNKNOWN)
def unmodelled_field(v: View) -> list[Field]:
    """A field has a value whose effect is not modelled."""
    odd = [field for field, allowed in _ALLOWED.items() if v.task[field] not in allowed]
    if not v.conv:
        odd += [
            field for field in (DPU.FEATURE_MODE_CFG.conv_mode, FEED.conv_mode) if v.task[field]
        ]
    return [field for field in odd if _started(v, field.offset)]


_KNOWN_BITS = {offset: sum(f.mask for f in _all(reg)) for offset, reg in REGISTERS.items()}
for _judged_elsewhere in (*STRIDE_REMAINDERS, GRAINS_CARRY):
    _KNOWN_BITS[_judged_elsewhere.offset] |= _judged_elsewhere.mask
# A program that is logged running writes the DPU's ORIG_CHANNEL to this register too.
_KNOWN_BITS[RDMA.DATA_CUBE_CHANNEL.offset] |= DPU.DATA_CUBE_CHANNEL.orig_channel.mask
# The vendor's runtime sign-extends a table's entries to 32 bits.
_KNOWN_BITS[DPU.LUT_ACCESS_DATA.offset] = 0xFFFFFFFF


def _whole(offset: int) -> Field:
    return Field(offset, 0, 32, REGISTERS[offset].name)


@registers.error(Effect.UNKNOWN)
def reserved_bits(v: View) -> list[Field]:
    """A register has bits set that belong to no field."""
    return [_whole(offset) for offset, word in v.task.values.items() if word & ~_KNOWN_BITS[offset]]


_OUTPUTS = {
    Precision.INT4: (Precision.INT16,),
    Precision.INT8: (Precision.INT8, Precision.INT16, Precision.INT32, Precision.FLOAT32),
    Precision.INT16: (Precision.INT16, Precision.INT32),
    Precision.INT32: (Precision.INT32,),
    Precision.FLOAT16: (Precision.FLOAT16, Precision.FLOAT32),
    Precision.BFLOAT16: (Precision.BFLOAT16, Precision.FLOAT32),
    Precision.FLOAT32: (Precision.FLOAT32,),
}
_WITH_ARITHMETIC = (Precision.INT8, Precision.INT16, Precision.INT32, Precision.FLOAT16)
_NOT_CONVOLVED = (Precision.INT32, Precision.FLOAT32)


@rules.error(Effect.UNKNOWN, FORMAT.in_precision, FORMAT.proc_precision, FORMAT.out_precision)
def unmodelled_precision(v: View) -> bool:
    """No working program is known for this kind of task in these precisions."""
    if v.in_precision != v.precision or v.out_precision not in _OUTPUTS.get(v.precision, ()):
        return True
    if v.conv and v.conv.precision in _NOT_CONVOLVED:
        return True
    if v.conv and v.conv.depthwise and v.out_precision != v.precision:
        return True  # int32 results land at a stride that nobody has explained
    computes = v.flying or v.bs.live or v.bn.live or v.ew.live
    if v.conv and v.precision is Precision.INT16:
        return computes or v.out_precision is not Precision.INT32
    if v.conv and v.precision is Precision.BFLOAT16:  # BS may rectify, and do nothing else
        bs = v.bs
        scales = bs.adds or bs.multiplies or any(bs.shifts) or bool(v.task[bs.fields.relux_en])
        return (bs.live and scales) or v.bn.live or v.ew.live
    return computes and v.precision not in _WITH_ARITHMETIC


@rules.error(Effect.UNKNOWN)
def unmodelled_writer(v: View) -> list[Field]:
    """The writer's notches differ, or it narrows an output that is no 16-bit float."""
    odd = []
    notches, channels = _all(DPU.DATA_CUBE_NOTCH_ADDR), DPU.DATA_CUBE_CHANNEL
    if v.task[notches[0]] != v.task[notches[1]]:
        odd += notches
    if v.task[channels.orig_channel] > v.task[channels.channel]:
        odd += _all(channels)
    if v.task[NARROW] and v.out_precision not in (Precision.FLOAT16, Precision.BFLOAT16):
        odd.append(NARROW)
    return odd


def _odd_operation(v: View) -> list[Field]:
    task, ew = v.task, v.ew
    odd = []
    if ew.algorithm is not None and ew.algorithm > max(Algorithm):
        odd.append(EW.ew_alu_algo)
    if ew.from_memory:
        if v.operand[0].precision != v.precision or not ew.operand_size:
            odd.append(EW.edata_size)
        if task[EW.ew_data_mode] not in (1, task[RDMA.ERDMA_CFG.erdma_data_mode]):
            odd.append(EW.ew_data_mode)
        if task[FEED.comb_use] and (v.flying or not task[RDMA.ERDMA_CFG.erdma_data_mode]):
            odd.append(FEED.comb_use)
    elif ew.operates:
        # Neither the float format of these registers nor their order over channels is known.
        common = 0 if v.precision.is_float else task[EW_CONSTANTS[0]]
        odd += [field for field in EW_CONSTANTS if task[field] != common]
    return odd


def _odd_float(v: View) -> list[Field]:
    """The integer converters' fields, where they would meet a float."""
    task, converter = v.task, DPU.EW_CVT_SCALE_VALUE
    zeros = []
    if v.ew.converts:
        zeros += [DPU.EW_CVT_OFFSET_VALUE.ew_op_cvt_offset, converter.ew_op_cvt_shift]
    if not v.ew.looks_up:
        zeros += [DPU.OUT_CVT_OFFSET.out_cvt_offset, DPU.OUT_CVT_SHIFT.out_cvt_shift]
        if v.out_precision is not Precision.FLOAT16:
            zeros.append(DPU.OUT_CVT_SHIFT.minus_exp)
    odd = [field for field in zeros if task[field]]
    if v.ew.converts and task[converter.ew_op_cvt_scale] > 1:
        odd.append(converter.ew_op_cvt_scale)
    return odd


@rules.error(Effect.UNKNOWN)
def unmodelled_arithmetic(v: View) -> list[Field]:
    """A live stage has a setting whose arithmetic is not modelled."""
    task = v.task
    odd = _odd_operation(v) + (_odd_float(v) if v.precision.is_float else [])
    for stage in (v.bs, v.bn):
        if stage.adds and task[stage.fields.alu_algo] not in (Algorithm.ADD, Algorithm.SUBTRACT):
            odd.append(stage.fields.alu_algo)
    zero_point = DPU.BS_OW_OP.ow_op
    is_int8_product = v.conv is not None and v.precision is Precision.INT8
    inert = v.conv is not None and v.conv.depthwise  # fp16 programs set it, to no effect
    if task[zero_point] and not (task[DPU.BS_OW_CFG.od_bypass] or is_int8_product or inert):
        odd.append(zero_point)
    if v.has_records and not is_int8_product:
        odd.append(RDMA.BRDMA_CFG.brdma_data_use)
    # The divider takes fp16 straight from memory; every other unit takes it widened.
    from_fp16 = v.flying and v.precision is Precision.FLOAT16
    unwidened = from_fp16 and not task[FEED.mrdma_fp16tofp32_en]
    plain = v.out_precision is Precision.FLOAT16 and not (v.bs.live or v.bn.live or task[NARROW])
    if (v.ew.algorithm == Algorithm.DIVIDE) != unwidened or (unwidened and not plain):
        odd += [EW.ew_alu_algo, FEED.mrdma_fp16tofp32_en]
    return odd


_LUT_MODE = {
    **dict.fromkeys(_some(DPU.LUT_CFG, "lut_cal_sel lut_uflow_priority"), 0),
    **dict.fromkeys(_some(DPU.LUT_CFG, "lut_expand_en lut_road_sel"), 0),
    **dict.fromkeys(_some(DPU.LUT_CFG, "lut_hybrid_priority lut_oflow_priority"), 1),
    DPU.LUT_CFG.lut_lo_le_mux: 2,
}


def _grid(index_select: int, le_start: int, lo_start: int) -> dict[Field, int]:
    return _LUT_MODE | {
        **dict.fromkeys(_all(DPU.LUT_INFO), index_select),
        **dict.fromkeys(_all(DPU.LUT_LE_END, DPU.LUT_LO_START), lo_start),
        DPU.LUT_LE_START.lut_le_start: le_start % (1 << 32),
        DPU.LUT_LO_END.lut_lo_end: lo_start + ((lut.ENTRIES - 1) << index_select),
    }


_LUT_GRIDS = (
    _grid(lut.INDEX_SELECT, -lut.REACH, 0),
    _grid(14, 0, 0x44000000),  # allbilly/tinygrad rounds to an integer in LE's first segment
)


@rules.error(Effect.UNKNOWN)
def unmodelled_lut(v: View) -> list[Field]:
    """The lookup table has another grid than the two known, or a real operation beside it."""
    if not v.ew.looks_up:
        return []
    odd = min(
        ([f for f, value in grid.items() if v.task[f] != value] for grid in _LUT_GRIDS), key=len
    )
    # The one operation seen beside the table is a max with zero, and it has no effect.
    inert = v.ew.algorithm == Algorithm.MAX and not (v.ew.from_memory or v.task[EW_CONSTANTS[0]])
    if v.ew.operates and not inert:
        odd.append(EW.ew_op_bypass)
    return odd


_OPTIONAL = ("S_STATUS", "OPERATION_ENABLE", "CLK_GATE", "MAC_GATING", "LUT_ACCESS")
_KERNEL_SETS = (CNA.S_POINTER, CORE.S_POINTER)
_REQUIRED = [
    register.offset
    for block in BLOCKS
    for register in REGISTERS.values()
    if register.block is block and register not in (*_named(block, *_OPTIONAL), *_KERNEL_SETS)
]


def unwritten(v: View, written: set[int]) -> list[int]:
    """The registers that a task runs with and that are not among `written`."""
    return [offset for offset in _REQUIRED if offset not in written and _started(v, offset)]


@registers.warning()
def incomplete_task(v: View) -> list[Field]:
    """The task relies on what earlier tasks or processes left in registers that it skips."""
    return [_whole(offset) for offset in unwritten(v, set(v.task.order))]
