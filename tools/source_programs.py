"""The register values that public sources have run on boards, for each of pumice's tasks.

tests/compiler/test_evidence.py holds every default task to one of these programs, and
tools/evidence.py writes their differences into the manual. A register that a program doesn't name
is zero. A tuple gives the values that the source has used for one register.
"""

from typing import NamedTuple

from pumice.compiler.families import (
    LIBROCKETNPU,
    MATMUL_OPEN,
    MESA,
    MTX,
    ORK,
    ROCKET_USERSPACE,
    ROCKET_USERSPACE_LATER,
)
from pumice.isa.fields import Field, Register
from pumice.isa.registers import CNA, CORE, DPU, PPU, PPU_RDMA, RDMA


def _fields(*registers: Register) -> list[Field]:
    return [field for register in registers for field in register.fields.values()]


SHAPE = [
    *_fields(CNA.FEATURE_DATA_ADDR, CNA.DCOMP_ADDR0, DPU.DST_BASE_ADDR),
    *_fields(RDMA.SRC_BASE_ADDR, RDMA.EW_BASE_ADDR, RDMA.BS_BASE_ADDR),
    *_fields(CNA.DATA_SIZE0, CNA.DATA_SIZE1, CNA.DATA_SIZE2, CNA.DATA_SIZE3, CNA.CBUF_CON1),
    *_fields(CNA.WEIGHT_SIZE0, CNA.WEIGHT_SIZE1, CNA.DMA_CON1, CNA.DMA_CON2),
    *_fields(CNA.FC_DATA_SIZE0, CNA.FC_DATA_SIZE1, CORE.DATAOUT_SIZE_0, CORE.DATAOUT_SIZE_1),
    *(CNA.CONV_CON2.feature_grains, CNA.WEIGHT_SIZE2.weight_kernels),
    *(CNA.CBUF_CON0.data_bank, CNA.CBUF_CON0.weight_bank),
    *(DPU.DATA_CUBE_WIDTH.width, DPU.DATA_CUBE_HEIGHT.height, DPU.WDMA_SIZE_0.channel_wdma),
    *_fields(DPU.DATA_CUBE_CHANNEL, DPU.DATA_CUBE_NOTCH_ADDR, DPU.WDMA_SIZE_1),
    *_fields(DPU.DST_SURF_STRIDE, DPU.SURFACE_ADD),
    *(RDMA.DATA_CUBE_WIDTH.width, RDMA.DATA_CUBE_HEIGHT.height, RDMA.DATA_CUBE_CHANNEL.channel),
    *_fields(RDMA.EW_SURF_STRIDE, RDMA.SURF_NOTCH, RDMA.EW_SURF_NOTCH),
    *_fields(DPU.LUT_ACCESS_CFG, DPU.LUT_ACCESS_DATA),
    *_fields(PPU.DATA_CUBE_IN_WIDTH, PPU.DATA_CUBE_IN_HEIGHT, PPU.DATA_CUBE_IN_CHANNEL),
    *_fields(PPU.DATA_CUBE_OUT_WIDTH, PPU.DATA_CUBE_OUT_HEIGHT, PPU.DATA_CUBE_OUT_CHANNEL),
    *_fields(PPU_RDMA.CUBE_IN_WIDTH, PPU_RDMA.CUBE_IN_HEIGHT, PPU_RDMA.CUBE_IN_CHANNEL),
    *_fields(PPU_RDMA.SRC_BASE_ADDR, PPU_RDMA.SRC_LINE_STRIDE, PPU_RDMA.SRC_SURF_STRIDE),
    *(*_fields(PPU.DST_BASE_ADDR, PPU.DST_SURF_STRIDE), PPU.DATA_FORMAT.index_add),
]
"""Addresses, sizes and strides, and the ports through which a table's entries go."""

_GAIN = (
    DPU.OUT_CVT_SCALE.out_cvt_scale,
    DPU.OUT_CVT_SHIFT.out_cvt_shift,
    DPU.OUT_CVT_OFFSET.out_cvt_offset,
)
_OPERAND_GAINS = (
    *(DPU.BS_MUL_CFG.bs_mul_operand, DPU.BS_MUL_CFG.bs_mul_shift_value),
    *(DPU.EW_CVT_SCALE_VALUE.ew_op_cvt_scale, DPU.EW_CVT_SCALE_VALUE.ew_op_cvt_shift),
    DPU.DATA_FORMAT.bs_mul_shift_value_neg,
)
_ZERO_POINTS = (DPU.BS_ALU_CFG.bs_alu_operand, DPU.EW_CVT_OFFSET_VALUE.ew_op_cvt_offset)
_INDEX = (DPU.BN_MUL_CFG.bn_mul_operand, DPU.BN_ALU_CFG.bn_alu_operand)
_INDEX_SHIFTS = (DPU.BN_MUL_CFG.bn_mul_shift_value, DPU.DATA_FORMAT.bn_mul_shift_value_neg)
_WINDOW = (
    *(CNA.WEIGHT_SIZE2.weight_width, CNA.WEIGHT_SIZE2.weight_height, *_fields(CNA.PAD_CON0)),
    *(CNA.CONV_CON3.conv_x_stride, CNA.CONV_CON3.conv_y_stride),
    *(CNA.CONV_CON3.atrous_x_dilation, CNA.CONV_CON3.atrous_y_dilation),
)
_CODED_WINDOW = (*_WINDOW, *_GAIN, CNA.PAD_CON1.pad_value, DPU.BS_OW_OP.ow_op)
_CHANNEL_SHIFTS = (DPU.BS_MUL_CFG.bs_mul_shift_value, DPU.DATA_FORMAT.bs_mul_shift_value_neg)


class Difference(NamedTuple):
    """Fields that pumice sets to zero, where the source doesn't."""

    fields: tuple[Field, ...]
    reason: str


class Program(NamedTuple):
    """`numbers` are the fields that hold an op's own scales, which the source also varies."""

    families: str
    source: str
    path: str
    enable: int
    registers: dict[Register, int | tuple[int, ...]]
    numbers: tuple[Field, ...] = ()
    differences: tuple[Difference, ...] = ()
    pingpong: bool = False
    drivers: tuple[str, ...] = ("rknpu",)


_WRITER = {
    DPU.S_POINTER: 0xE,
    DPU.BS_CFG: 0x53,
    DPU.BN_CFG: 0x53,
    DPU.EW_CFG: 0x383,
    DPU.EW_CVT_SCALE_VALUE: 1,
    DPU.OUT_CVT_SCALE: 1,
}
_READERS = {RDMA.S_POINTER: 0xE, RDMA.ERDMA_CFG: 1, RDMA.WEIGHT: 0x01010101}
_PRODUCT = _WRITER | {
    CNA.CONV_CON3: 9,
    CNA.WEIGHT_SIZE2: 0x01010000,
    CNA.CVT_CON0: 0xB,
    **dict.fromkeys((CNA.CVT_CON1, CNA.CVT_CON2, CNA.CVT_CON3, CNA.CVT_CON4), 0x10000),
    CNA.DMA_CON0: 0xF000F,
    DPU.FEATURE_MODE_CFG: 0x1E4,
}


def _product(convolution, core, data_format, writer):
    names = (CNA.CONV_CON1, CORE.MISC_CFG, DPU.DATA_FORMAT, DPU.BS_OW_CFG)
    return _PRODUCT | dict(zip(names, (convolution, core, data_format, writer), strict=True))


def _standalone(data_format, feed):
    own = {DPU.FEATURE_MODE_CFG: 0x1E5, DPU.BS_OW_CFG: 2, DPU.DATA_FORMAT: data_format}
    return _WRITER | _READERS | own | {RDMA.FEATURE_MODE_CFG: feed}


_IDLE_READERS = _READERS | {RDMA.FEATURE_MODE_CFG: 0x7810}
_MAY_REUSE = {CNA.CBUF_CON0: (0, 0x1000)}
_FP16 = _product(0x120, 0x201, 0xA8000002, 0x36E)
_FP16_OUT = _product(0x120, 0x201, 0x48000002, 0x126) | _READERS
_FP16_OUT |= {DPU.OUT_CVT_SCALE: 0x10001, RDMA.FEATURE_MODE_CFG: 0x7818}
_FP16_ALONE = _standalone(0x48000002, 0x17849) | {DPU.OUT_CVT_SCALE: 0x10001}
_FP16_OPERATIONS = {
    DPU.EW_CFG: (0x108202C0, 0x108003C4, 0x108002C0, 0x108102C0),  # add, mul, max, min
    RDMA.ERDMA_CFG: 0x40000008,
}
_INT8_ROWS = _product(0x20000000, 1, 0x80000000, 0x7FC)
_INT8_OUT = _product(0x20000000, 1, 0, 0x124)
_INT8_ALONE, _INT16_ALONE = _standalone(0, 0x7801), _standalone(0x24000001, 0xF821)

_TABLE = {
    DPU.BN_CFG: 0x20040,
    DPU.LUT_CFG: 0x68,
    DPU.LUT_INFO: 0x50500,
    DPU.LUT_LE_START: 0xFFFFC000,
    DPU.LUT_LO_END: 0x4000,
}
_FP16_TABLE = _TABLE | {DPU.EW_CFG: 0x300, DPU.OUT_CVT_SHIFT: 0x8000E000}
_TANH = {
    DPU.OUT_CVT_OFFSET: 0xFFFFC000,
    DPU.LUT_LE_SLOPE_SCALE: 23107,
    DPU.LUT_LE_SLOPE_SHIFT: 22,
}
_INTEGER_TABLE = _TABLE | {
    DPU.S_POINTER: 0x30,
    DPU.EW_CFG: 0x302,
    DPU.LUT_LO_SLOPE_SCALE: 0x40320000,
    DPU.LUT_LO_SLOPE_SHIFT: 0x1A0,
}
_FLAT_ABOVE = Difference(
    (
        DPU.LUT_LO_SLOPE_SCALE.lut_lo_slope_oflow_scale,
        DPU.LUT_LO_SLOPE_SHIFT.lut_lo_slope_oflow_shift,
    ),
    "The source keeps the slope of one captured SiLU for every curve. pumice's tables stay flat "
    "past their end, as rocket-userspace's do.",
)


def _depthwise(registers):
    modes = {
        CNA.CONV_CON1: 3,
        CORE.MISC_CFG: 2,
        DPU.FEATURE_MODE_CFG: 0x18,
        RDMA.FEATURE_MODE_CFG: 6,
    }
    return (
        registers | {r: registers[r] | bits for r, bits in modes.items()} | {DPU.BS_OW_CFG: 0x36C}
    )


_CODED = _product(0, 1, 0, 0x124) | _IDLE_READERS | {DPU.BS_CFG: 0x20150, RDMA.BRDMA_CFG: 2}
_RECORDS = _CODED | {DPU.BS_CFG: 0x20140, DPU.BS_MUL_CFG: 1, RDMA.BRDMA_CFG: 0xE}
_ADDED = _CODED | {
    DPU.EW_CFG: 0x904202C0,
    RDMA.ERDMA_CFG: 0x40000004,
    RDMA.FEATURE_MODE_CFG: 0x7D00,
}
_MESA_PATH = "src/gallium/drivers/rocket/rkt_regcmd.c"


def _coded(name, family, source, path, registers, numbers, driver):
    """A direct and a depthwise program."""
    return {
        f"{kind}{name}, under {driver}": Program(
            family, source, path, 0x1D, each, numbers, drivers=(driver,)
        )
        for kind, each in (("", registers), ("depthwise ", _depthwise(registers)))
    }


def _rockets(families, registers, *more, enable=0x1D, drivers=("rknpu", "rocket")):
    path = "src/npu_regcmd.c"
    return Program(families, ROCKET_USERSPACE, path, enable, registers, *more, drivers=drivers)


def _orks(families, path, enable, registers, *more, pingpong=False):
    return Program(families, ORK, path, enable, registers, *more, pingpong=pingpong)


PROGRAMS = {
    "fp16 product": Program("matmul.float16", MTX, "src/npu_matmul.c", 0x0D, _FP16, pingpong=True),
    "fp16 product with readers": _rockets(
        "matmul.float16 reuse rewritten", _FP16 | _IDLE_READERS | _MAY_REUSE, drivers=("rocket",)
    ),
    "fp16 product in rows": _orks(
        "matmul.float16.rows",
        "src/regcmd_array_4x32x16.h",
        0x0D,
        _FP16 | {CNA.CONV_CON1: 0x20000120},
        pingpong=True,
    ),
    "int8 product": _orks(
        "matmul.int8 matmul.int8.rows linked rewritten",
        "src/regcmd_i8.h",
        0x0D,
        _INT8_ROWS,
        pingpong=True,
    ),
    "int8 product with readers": _rockets(
        "matmul.int8", _product(0, 0, 0x80000000, 0x7FE) | _IDLE_READERS, drivers=("rocket",)
    ),
    "bf16 product": _rockets(
        "matmul.bfloat16", _product(0x1B0, 0x301, 0xAC000003, 0x36E) | _IDLE_READERS
    ),
    "int4 product": Program(
        "matmul.int4 matmul.int4.deep",
        MATMUL_OPEN,
        "src/rk_npu_i4_regs.cpp",
        0x0D,
        _product(0x360, 0x601, 0x38000006, 0x7FE),
        pingpong=True,
    ),
    "int4 product in panels": Program(
        "matmul.int4.panels",
        MATMUL_OPEN,
        "src/rk_npu_i4_regs.cpp",
        0x0D,
        _product(0x20000360, 0x601, 0x38000006, 0x7FE),
        pingpong=True,
    ),
    "int4 product with readers": _rockets(
        "matmul.int4 matmul.int4.deep",
        _product(0x360, 0x600, 0x38000006, 0x7FE) | _IDLE_READERS,
        drivers=("rocket",),
    ),
    "product written as fp16": _rockets("fused.float16 reuse", _FP16_OUT | _MAY_REUSE),
    "product with an operand": _rockets(
        "fused.operand reuse",
        _FP16_OUT | _FP16_OPERATIONS | _MAY_REUSE | {RDMA.FEATURE_MODE_CFG: 0x17D40},
    ),
    "product with an fp16 table": _rockets(
        "fused.table",
        _FP16_OUT | _FP16_TABLE | _TANH,
        _INDEX,
        (
            Difference(
                (DPU.OUT_CVT_OFFSET.out_cvt_offset,),
                "The source has fused only signed curves, whose negative offset gives a spike "
                "near zero. pumice's entries are all positive and take no offset, as in the "
                "source's tables on their own, which have no spike.",
            ),
            Difference(
                (
                    DPU.LUT_LE_SLOPE_SCALE.lut_le_slope_uflow_scale,
                    DPU.LUT_LE_SLOPE_SHIFT.lut_le_slope_uflow_shift,
                ),
                "That slope belongs to the source's tanh. Its fused SiLU has none either.",
            ),
        ),
    ),
    "fp16 table": _rockets("table.float16", _FP16_ALONE | _FP16_TABLE, _INDEX, enable=0x18),
    "fp16 pair": _orks(
        "elementwise.float16", "src/regcmd_ewmul.h", 0x18, _FP16_ALONE | _FP16_OPERATIONS
    ),
    "fp16 scale": _orks(
        "scale",
        "src/npu/f16/perchan.c",
        0x18,
        _FP16_ALONE | {DPU.EW_CFG: 0x108003C4, RDMA.ERDMA_CFG: 8},
    ),
    "int16 scale": _orks(
        "scale",
        "src/regcmd_ewmul.h",
        0x18,
        _INT16_ALONE | {DPU.BS_CFG: 0x20050, DPU.EW_CFG: 0x908002C4, RDMA.ERDMA_CFG: 8},
        _GAIN,
    ),
    "product written as int8": _orks(
        "fused.requantize", "src/npu/i8/regcmd.c", 0x0D, _INT8_OUT, _GAIN, pingpong=True
    ),
    "product written as int16": _orks(
        "fused.requantize",
        "src/npu/i16/regcmd.c",
        0x0D,
        _product(0x20000000, 1, 0x20000000, 0x36E),
        _GAIN,
        pingpong=True,
    ),
    "int8 mul": _orks(
        "elementwise.int8",
        "src/regcmd_ewmul.h",
        0x18,
        _INT8_ALONE | {DPU.BS_CFG: 0x20050, DPU.EW_CFG: 0x904002C4, RDMA.ERDMA_CFG: 0x40000004},
        _GAIN,
    ),
    "int8 add, max and min": _orks(
        "elementwise.int8",
        "src/regcmd_ewmul.h",
        0x18,
        _INT8_ALONE
        | {DPU.BS_CFG: 0x20040, DPU.EW_CFG: (0x904202C0, 0x904002C0, 0x904102C0)}
        | {RDMA.ERDMA_CFG: 0x40000004},
        (*_GAIN, *_OPERAND_GAINS, *_ZERO_POINTS),
    ),
    "load of a table": _orks(
        "table.int8.chained table.int16.chained", "src/regcmd_silu.h", 0x18, _INT8_ALONE
    ),
    "int8 table": _orks(
        "table.int8.chained",
        "src/regcmd_silu.h",
        0x18,
        _INT8_ALONE | _INTEGER_TABLE | {RDMA.S_POINTER: 0x30},
        (*_GAIN, *_INDEX, *_INDEX_SHIFTS),
        (_FLAT_ABOVE,),
    ),
    "int16 table": _orks(
        "table.int16.chained",
        "src/regcmd_silu.h",
        0x18,
        _INT16_ALONE | _INTEGER_TABLE | {RDMA.S_POINTER: 0x30},
        (*_GAIN, *_INDEX, *_INDEX_SHIFTS),
        (_FLAT_ABOVE,),
    ),
    "int8 product with a table": _orks(
        "fused.table.int8",
        "src/npu/i8/regcmd.c",
        0x0D,
        _INT8_OUT | _INTEGER_TABLE | {DPU.DATA_FORMAT: 0x44E0},
        (*_GAIN, *_INDEX, *_INDEX_SHIFTS),
        (
            _FLAT_ABOVE,
            Difference(
                (DPU.DATA_FORMAT.bs_mul_shift_value_neg,),
                "The source's value is left over from a capture. Both skip the stage that it sets.",
            ),
        ),
    ),
    "fp16 convolution": _rockets("conv.float16", _FP16 | _IDLE_READERS, _WINDOW),
    "convolution written as fp16": _rockets("conv.float16", _FP16_OUT, _WINDOW),
    "fp16 depthwise convolution": _rockets(
        "conv.float16.depthwise", _depthwise(_FP16_OUT) | {DPU.BS_OW_OP: 0x80}, _WINDOW
    ),
    "int8 convolution to int32": _rockets(
        "conv.int8.sums",
        _product(0, 0, 0x80000000, 0x7FE) | _IDLE_READERS,
        (*_WINDOW, CNA.PAD_CON1.pad_value),
    ),
    **_coded("int8 convolution", "conv.int8", MESA, _MESA_PATH, _CODED, _CODED_WINDOW, "rocket"),
    **_coded(
        "int8 convolution",
        "conv.int8",
        LIBROCKETNPU,
        "librocketnpu/src/rnpu_regcmd.c",
        _CODED,
        _CODED_WINDOW,
        "rknpu",
    ),
    **_coded(
        "convolution with records",
        "conv.int8.channels",
        ROCKET_USERSPACE_LATER,
        "src/npu_regcmd.c",
        _RECORDS,
        (*_CODED_WINDOW, *_CHANNEL_SHIFTS),
        "rocket",
    ),
    **_coded(
        "convolution with records",
        "conv.int8.channels",
        LIBROCKETNPU,
        "librocketnpu/src/rnpu_regcmd.c",
        _RECORDS | {DPU.EW_CFG: 0x301},
        (*_CODED_WINDOW, *_CHANNEL_SHIFTS),
        "rknpu",
    ),
    "int8 convolution with a residual": Program(
        "conv.int8.add",
        MESA,
        _MESA_PATH,
        0x1D,
        _ADDED,
        (*_CODED_WINDOW, *_OPERAND_GAINS[2:4], _ZERO_POINTS[1]),
        drivers=("rocket",),
    ),
    "fp16 max pooling": _rockets(
        "pool.float16",
        {
            **dict.fromkeys((PPU.S_POINTER, PPU_RDMA.S_POINTER), 0xE),
            **dict.fromkeys((PPU.DATA_FORMAT, PPU_RDMA.DATA_FORMAT), 2),
            PPU.OPERATION_MODE_CFG: 0x11,
            PPU.PADDING_VALUE_1_CFG: (0, 0xFC00),
            PPU.MISC_CTRL: 3,
        },
        tuple(_fields(PPU.POOLING_KERNEL_CFG, PPU.POOLING_PADDING_CFG)),
        enable=0x60,
        drivers=("rknpu",),
    ),
}

OTHER_DIFFERENCES = {
    "all": (
        "pumice writes every register of each block that it starts, and a table's entries after "
        "them. Some sources skip registers that are zero, or write the entries earlier. A skipped "
        "register keeps what another task left in it."
    ),
    "`matmul.int8` under `rknpu`": (
        "`FEATURE_GRAINS` is the number of rows plus one. rknpu2_matmul_open and ork-driver cap "
        "it, but ork-driver measured no effect of the field, and smaller values are reported to "
        "fail at some depths."
    ),
    "`matmul.int8` under `rocket`": (
        "rocket-userspace gives the features one bank more than their bytes need. pumice counts "
        "whole 64-byte entries instead, which explains the failures that led to that spare bank."
    ),
    "`matmul.int4.deep` under `rocket`": (
        "rocket-userspace has summed K = 3840 in one task, with values too small to saturate. "
        "No source has staged an int8 row as two int4 rows there, but the NPU sees only int4 rows."
    ),
    "`rewritten`": (
        "The sources keep one buffer of commands, and write whole tasks into it before each "
        "submit. pumice writes only the weights' address, which leaves the same bytes there, and "
        "syncs the buffer as they do. ork-driver's is cached, and gets `MEM_SYNC` "
        "(`src/npu/i8/chain.c`). rocket-userspace calls `FINI_BO` (`src/rocket_matmul.c`), after a "
        "`PREP_BO` that pumice leaves out, since it has waited for the job and the NPU never "
        "writes commands. rknpu2_matmul_open runs its mixtures of experts in this way, from an "
        "uncached buffer, and changes single words of its other tasks (`src/rk_npu_moe_w8.cpp`)."
    ),
    "`table.float16`, `fused.table`": (
        "The source spreads a curve with an offset over one half of the table. pumice uses both "
        "halves, as the source does for curves without an offset and the vendor does for `exp`."
    ),
    "`fused.table`": (
        "The source's tests fuse the table into images such as 8 x 8 pixels. pumice's is one pixel "
        "wide, like the source's matmuls."
    ),
    "`fused.table.int8`": (
        "pumice shifts positive and negative sums alike on their way to the table. The source's "
        "captured values differ, so it has to calibrate its table on the board."
    ),
    "`elementwise.int8`": (
        "The source has linked `mul` behind a product, and has run the other three only alone. "
        "pumice links all four, because the source forbids an int8 task alone after a matmul. "
        "In a network, the product before `add` also starts the readers. `add` has zero points "
        "there, like the vendor's task that the source captured."
    ),
    "`conv.*`": (
        "Kernels go up to 7, and strides and dilations up to 2, as in the sources. A cube's "
        "surfaces are padded to four atoms and a band is read in place, as in the vendor's "
        "captured programs. Mesa writes 51 + stride to `FEATURE_GRAINS` in direct tasks too, where "
        "rocket-userspace and pumice write the lines plus one."
    ),
    "`conv.int8*`": (
        "pumice repeats the pad's byte four times, as rocket-userspace does since it measured "
        "which byte each channel reads. Mesa and librocketnpu extend its sign. Beside records, "
        "librocketnpu writes the channel count to `OW_OP`. pumice writes the weights' zero point "
        "there, as Mesa does."
    ),
    "`conv.int8.add`": (
        "Mesa writes the whole cube's pixels to `EW_SURF_STRIDE`, and pumice the task's own. They "
        "differ in a band, or a padded cube. The sources allow two readings of that field, and "
        "pumice's value is right under both."
    ),
    "integer tables": (
        "pumice runs these on all three cores, as the source runs its int8 attention. Each submit "
        "ends with one more lookup, which shows that no other program has replaced the table."
    ),
}
"""What differs in sizes or in the order of things, by family."""
