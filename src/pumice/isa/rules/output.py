"""Hazards of the DPU: its writer, its readers and its arithmetic."""

from pumice.host.types import Precision
from pumice.isa.fields import Field
from pumice.isa.geometry import BOTH_READERS, View
from pumice.isa.registers import CORE, DPU, RDMA
from pumice.isa.rules.table import Effect, Rules
from pumice.isa.stages import FETCH_ZERO_POINT, Algorithm

SIZE_E = (DPU.BS_OW_CFG.size_e_0, DPU.BS_OW_CFG.size_e_1, DPU.BS_OW_CFG.size_e_2)
WIDTH, HEIGHT = DPU.DATA_CUBE_WIDTH.width, DPU.DATA_CUBE_HEIGHT.height
CUBE = (WIDTH, HEIGHT, DPU.DATA_CUBE_CHANNEL.channel)
WRITER = (DPU.WDMA_SIZE_1.width_wdma, DPU.WDMA_SIZE_1.height_wdma, DPU.WDMA_SIZE_0.channel_wdma)
READER = (RDMA.DATA_CUBE_WIDTH.width, RDMA.DATA_CUBE_HEIGHT.height, RDMA.DATA_CUBE_CHANNEL.channel)
FORMAT, FEED, EW, ERDMA = DPU.DATA_FORMAT, RDMA.FEATURE_MODE_CFG, DPU.EW_CFG, RDMA.ERDMA_CFG
NARROW = DPU.OUT_CVT_SCALE.fp32tofp16_en

rules = Rules[View]()


def _differing(v: View, fields: tuple[Field, ...], others: tuple[Field, ...]) -> list[Field]:
    pairs = zip(fields, others, strict=True)
    return [field for pair in pairs if v.task[pair[0]] != v.task[pair[1]] for field in pair]


def _left_at_zero(v: View, *fields: Field) -> bool:
    """Short standalone programs run without writing these. `incomplete-task` warns of them."""
    return v.flying and not any(v.task[f] or f.offset in v.task.order for f in fields)


@rules.error(Effect.HANG_OR_WRONG, *SIZE_E, FORMAT.out_precision)
def size_e(v: View) -> bool:
    """SIZE_E + 1 is not the number of atoms that a pass gives each pixel."""
    if v.channels <= v.pass_channels and _left_at_zero(v, *SIZE_E):
        return False
    return any(v.task[field] + 1 != max(v.pass_atoms, 1) for field in SIZE_E)


@rules.error(Effect.HANG_OR_WRONG, WIDTH, HEIGHT, *CORE.DATAOUT_SIZE_0.fields.values())
def pixel_count(v: View) -> bool:
    """The DPU expects another number of pixels than the convolution makes."""
    return v.conv is not None and v.conv.rows != v.rows


@rules.error(Effect.HANG, CUBE[2], FORMAT.out_precision)
def partial_int8_output(v: View) -> bool:
    """A convolution's int8 output ends within a group of 32 channels, or of 64 if depthwise."""
    return bool(v.conv and v.out_precision is Precision.INT8 and v.channels % v.conv.group)


@rules.error(Effect.HANG)
def cube_mismatch(v: View) -> list[Field]:
    """The DPU's cube differs from that of its writer, its readers or the MAC array."""
    wrong = [] if _left_at_zero(v, *WRITER) else _differing(v, CUBE, WRITER)
    if v.writes_by_pixel:
        wrong = _differing(v, CUBE[2:], WRITER[2:])
    if v.has_readers:
        wrong += _differing(v, CUBE, READER)
    if v.conv:
        wrong += _differing(v, CUBE[2:], (CORE.DATAOUT_SIZE_1.dataout_channel,))
    return wrong


@rules.warning(*WRITER[:2], WIDTH, HEIGHT)
def one_pixel_writer(v: View) -> bool:
    """The writer's cube is one pixel, so the job can end before its last result is written."""
    return v.writes_by_pixel


@rules.error(
    Effect.WRONG,
    DPU.DST_SURF_STRIDE.dst_surf_stride,
    DPU.SURFACE_ADD.surf_add,
    DPU.DATA_CUBE_NOTCH_ADDR.notch_addr_0,
)
def output_overlap(v: View) -> bool:
    """The output's surfaces or lines overlap."""
    return v.output.overlaps_itself()


@rules.error(Effect.HANG_OR_WRONG, FORMAT.out_precision, NARROW)
def narrowing_off(v: View) -> bool:
    """A 16-bit float is written from fp32 values without FP32TOFP16_EN."""
    narrow = v.out_precision in (Precision.FLOAT16, Precision.BFLOAT16)
    wide_inside = not v.flying or bool(v.task[FEED.mrdma_fp16tofp32_en])
    return narrow and wide_inside and not v.task[NARROW] and not _left_at_zero(v, NARROW)


@rules.error(Effect.HANG)
def feed_mismatch(v: View) -> list[Field]:
    """The DPU and its source disagree on the flying mode or the precision."""
    flying = DPU.FEATURE_MODE_CFG.flying_mode
    precisions = (FORMAT.in_precision, FORMAT.proc_precision)
    if v.flying == (v.conv is not None):
        return [flying]
    wrong = _differing(v, (flying,), (FEED.flying_mode,)) if v.has_readers else []
    if v.flying or v.task[FEED.comb_use]:
        wrong += _differing(v, precisions, (FEED.in_precision, FEED.proc_precision))
    if v.conv:
        sums = Precision.FLOAT32 if v.conv.precision is Precision.TF32 else v.conv.precision
        wrong += [field for field in precisions if v.task[field] != sums]
    return wrong


def _drains(v: View) -> bool:
    """Whether ERDMA runs for nothing in a standalone task, which two sources' programs do."""
    is_on = v.has_readers and not v.task[ERDMA.erdma_disable]
    return v.flying and is_on and not v.ew.from_memory and v.task[ERDMA.erdma_data_mode] < 2


@rules.warning(EW.ew_bypass, EW.ew_op_src, ERDMA.erdma_disable)
def idle_operand_reader(v: View) -> bool:
    """ERDMA is on in a standalone task whose element-wise stage takes no operand."""
    return _drains(v)


def _supplies(v: View) -> list[tuple[int, int, list[Field]]]:
    """For each reader: the operands that stages need of it, those it fetches, and the fields."""
    task, zero_points = v.task, DPU.BS_OW_CFG.ow_src
    supplies = []
    for stage in (v.bs, v.bn):
        needs, fields = stage.needs, stage.fields
        if stage is v.bs and task[zero_points] and not task[DPU.BS_OW_CFG.od_bypass]:
            needs |= FETCH_ZERO_POINT
        named = [fields.bypass, fields.alu_src, fields.mul_src, fields.data_use]
        if stage is v.bs and v.has_records:  # whose zero points may go unused
            needs |= FETCH_ZERO_POINT
        supplies.append((needs, task[fields.data_use] * v.has_readers, named))
    if task[ERDMA.erdma_data_mode] != 2 and not _drains(v):
        fetches = v.has_readers and not task[ERDMA.erdma_disable]
        supplies.append((v.ew.from_memory, fetches, [EW.ew_op_src, ERDMA.erdma_disable]))
    return supplies


@rules.error(Effect.HANG)
def operand_not_fetched(v: View) -> list[Field]:
    """A live stage waits for data from memory that no enabled reader fetches."""
    wrong = [f for needs, fetches, fields in _supplies(v) if needs & ~int(fetches) for f in fields]
    if v.task[FEED.mrdma_disable] and (v.flying or v.task[FEED.comb_use]):
        wrong.append(FEED.mrdma_disable)
    return wrong


@rules.error(Effect.HANG)
def operand_not_used(v: View) -> list[Field]:
    """A reader fetches an operand that no live stage takes."""
    wrong = [f for needs, fetches, fields in _supplies(v) if fetches & ~int(needs) for f in fields]
    if v.has_readers and v.task[FEED.comb_use] and not v.ew.from_memory:
        wrong.append(FEED.comb_use)
    return wrong


@rules.error(Effect.HANG, FEED.mrdma_disable, FEED.comb_use)
def idle_main_reader(v: View) -> bool:
    """MRDMA is on in a convolution that gives it nothing to read."""
    idle = not v.flying and not v.task[FEED.comb_use]
    return v.has_readers and idle and not v.task[FEED.mrdma_disable]


@rules.error(Effect.HANG, EW.ew_op_src, FEED.comb_use)
def fused_operand_reader(v: View) -> bool:
    """A convolution's element-wise operand comes through ERDMA alone."""
    return not v.flying and v.ew.from_memory and v.task[FEED.comb_use] != BOTH_READERS


@rules.error(
    Effect.HANG, ERDMA.erdma_data_size, EW.edata_size, ERDMA.erdma_data_mode, EW.ew_data_mode
)
def operand_format(v: View) -> bool:
    """ERDMA and the element-wise stage disagree on the operand's size or mode."""
    if not v.has_readers or v.task[ERDMA.erdma_disable] or _drains(v):
        return False
    mode = v.task[ERDMA.erdma_data_mode]
    wrong_mode = mode == 3 or (mode == 2 and v.task[EW.ew_data_mode] != 2)
    return wrong_mode or v.task[ERDMA.erdma_data_size] != v.ew.operand_size


@rules.error(Effect.WRONG, ERDMA.erdma_data_mode, EW.ew_op_type)
def per_channel_alu(v: View) -> bool:
    """A per-channel operand works only with the multiplier."""
    return v.ew.from_memory and v.task[ERDMA.erdma_data_mode] == 0 and not v.ew.multiplies


@rules.error(Effect.WRONG, EW.ew_alu_algo, EW.ew_op_cvt_bypass)
def operand_dropped(v: View) -> bool:
    """An fp16 add drops its operand when the operand converter is bypassed."""
    adds = v.ew.from_memory and v.ew.algorithm == Algorithm.ADD
    return adds and v.precision is Precision.FLOAT16 and not v.ew.converts


@rules.warning()
def unequal_shifts(v: View) -> list[Field]:
    """A stage shifts positive and negative values differently."""
    wrong = []
    for stage in (v.bs, v.bn):
        if stage.live and not stage.prelu and stage.shifts[0] != stage.shifts[1]:
            wrong += [stage.fields.mul_shift_value, stage.fields.mul_shift_value_neg]
    if v.ew.operates and not v.ew.prelu and v.ew.shifts[0] != v.ew.shifts[1]:
        wrong += [DPU.EW_CVT_SCALE_VALUE.ew_truncate, FORMAT.ew_truncate_neg]
    return wrong


@rules.error(Effect.WRONG, DPU.OUT_CVT_SCALE.out_cvt_scale)
def negative_scale(v: View) -> bool:
    """An integer scale above 32767 is read as negative."""
    is_integer = v.ew.looks_up or not v.precision.is_float
    return is_integer and v.task.signed(DPU.OUT_CVT_SCALE.out_cvt_scale) < 0


@rules.warning(WIDTH)
def wide_cube(v: View) -> bool:
    """Some cubes wider than 4096 lose values."""
    return v.width > 4096


@rules.error(Effect.HANG_OR_WRONG, FORMAT.in_precision, FORMAT.out_precision, EW.edata_size)
def int32_input(v: View) -> bool:
    """A 32-bit integer is read by a task other than the plain standalone add."""
    operands = [layout.precision for layout in v.operand]
    if Precision.INT32 not in (v.in_precision, v.precision, *operands):
        return False
    all_int32 = {v.in_precision, v.precision, v.out_precision, *operands} == {Precision.INT32}
    adds = v.ew.from_memory and v.ew.algorithm == Algorithm.ADD and not v.ew.converts
    return not (v.flying and all_int32 and adds and not v.bs.live and not v.bn.live)


@rules.error(Effect.HANG_OR_WRONG, FORMAT.in_precision, FORMAT.out_precision)
def integer_to_fp16(v: View) -> bool:
    """An integer input is written as fp16."""
    return not v.in_precision.is_float and v.out_precision is Precision.FLOAT16


_STRIDES = (DPU.DST_SURF_STRIDE, DPU.SURFACE_ADD, RDMA.EW_SURF_STRIDE)
STRIDE_REMAINDERS = [
    Field(register.offset, 0, 4, f"{register.name}[3:0]")
    for register in (*_STRIDES, RDMA.SURF_NOTCH, RDMA.EW_SURF_NOTCH)
]


@rules.error(Effect.WRONG)
def misaligned_stride(v: View) -> list[Field]:
    """A stride is not a multiple of 16 bytes."""
    return [field for field in STRIDE_REMAINDERS if v.task[field]]
