"""Hazards that depend on a task's addresses, or on the tasks before it in its job."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pumice.host.types import ATOM, Precision
from pumice.isa import lut
from pumice.isa.fields import Field
from pumice.isa.geometry import Convolution, View
from pumice.isa.registers import CNA, DPU, RDMA
from pumice.isa.rules.convolution import DATA_BANK, DEPTH, KERNELS, MOST_KERNELS, PRECISION
from pumice.isa.rules.table import Effect, Rules
from pumice.isa.task import Task

REUSE = (CNA.CBUF_CON0.data_reuse, CNA.CBUF_CON0.weight_reuse)
WEIGHTS = CNA.DCOMP_ADDR0.decompress_addr0
FEATURES = CNA.FEATURE_DATA_ADDR.feature_base_addr
LUT_BYPASS = DPU.EW_CFG.ew_lut_bypass

Allocation = Callable[[int], Hashable]
"""Tells which of the kernel's allocations holds an IOVA."""


class Resident(NamedTuple):
    """The convolution that last ran, and the IOVAs from which its operands were fetched."""

    conv: Convolution
    features: int
    weights: int


class Past(NamedTuple):
    """What a core last did, which outlasts a job. Only the emulator knows it when a job starts."""

    conv: Convolution | None = None
    ended_with_product: bool = True


def _only_loads(task: Task, seen: View) -> bool:
    """Whether a task is just a copy that carries a table's entries."""
    return bool(task.table_writes) and seen.flying and not seen.ew.live


@dataclass
class History:
    """What a job has done so far."""

    driver: str
    pingpong: bool
    allocation: Allocation | None = None
    resident: Resident | None = None
    table: lut.Table = lut.EMPTY
    past: Past = field(default_factory=Past)
    started: bool = False
    computed: bool = False
    """Whether a task has done more than load a table."""

    def note(self, task: Task, seen: View) -> None:
        self.started = True
        if _only_loads(task, seen):
            return
        if seen.pool:  # which leaves the other blocks as they were
            return
        self.computed = True
        self.past = Past(seen.conv or self.past.conv, seen.conv is not None)
        if not (conv := seen.conv):
            return
        before = self.resident
        features = before.features if before and conv.reuses_features else task[FEATURES]
        weights = before.weights if before and conv.reuses_weights else task[WEIGHTS]
        self.resident = Resident(conv, features, weights)


class Subject(NamedTuple):
    task: Task
    view: View
    history: History


rules = Rules[Subject]()


@rules.error(Effect.WRONG)
def misaligned_address(s: Subject) -> list[Field]:
    """An address is not a multiple of 16, and its low bits are dropped."""
    used = (s.view.output, *s.view.reads)
    return [layout.address for layout in used if s.task[layout.address] % ATOM]


@rules.error(Effect.WRONG, DPU.DST_BASE_ADDR.dst_base_addr, RDMA.SRC_BASE_ADDR.src_base_addr)
def operand_overlaps_output(s: Subject) -> bool:
    """A convolution writes over its own element-wise operand."""
    if s.view.flying or not s.view.operand:
        return False
    return any(s.view.output.meets(layout, s.task) for layout in s.view.operand)


@rules.error(Effect.WRONG)
def window_overlaps_output(s: Subject) -> list[Field]:
    """A convolution or a pooling writes over an image of which later windows read more."""
    conv, output = s.view.conv, s.view.output
    image = conv.features if conv and not conv.is_product else s.view.pool and s.view.pool.source
    return [image.address, output.address] if image and output.meets(image, s.task) else []


@rules.warning()
def pooling_under_rocket(s: Subject) -> bool:
    """The rocket driver never sees the PPU finish, so it resets the core after half a second."""
    return s.view.pool is not None and s.history.driver != "rknpu"


def _reuse(s: Subject) -> tuple[Convolution, Resident] | None:
    conv, resident = s.view.conv, s.history.resident
    if conv and resident and (conv.reuses_features or conv.reuses_weights):
        return conv, resident
    return None


@rules.error(Effect.WRONG, *REUSE)
def reuse_without_load(s: Subject) -> bool:
    """A reuse bit is set on the job's first convolution."""
    conv = s.view.conv
    return bool(conv and (conv.reuses_features or conv.reuses_weights) and not s.history.resident)


@rules.error(Effect.WRONG, *REUSE, DATA_BANK, PRECISION, DEPTH, KERNELS)
def reuse_mismatch(s: Subject) -> bool:
    """The reused operand was loaded with another shape, precision or bank split."""
    if not (pair := _reuse(s)):
        return False
    now, then = pair[0], pair[1].conv
    names = ["precision", "depth", "packed", "data_banks"]
    names += ["width", "height"] * now.reuses_features
    names += ["kernels", "taps", "depthwise"] * now.reuses_weights
    return any(getattr(now, name) != getattr(then, name) for name in names)


@rules.error(Effect.WRONG, CNA.WEIGHT_SIZE0.weight_bytes, CNA.CBUF_CON0.weight_bank)
def reuse_capacity(s: Subject) -> bool:
    """The reused weights don't all fit their banks, so only the last of them remain."""
    conv = s.view.conv
    return conv is not None and conv.reuses_weights and conv.streams


@rules.warning(*REUSE, FEATURES, WEIGHTS)
def reuse_address(s: Subject) -> bool:
    """The task names another operand than the one in the buffer, which is the one it gets."""
    if not (pair := _reuse(s)):
        return False
    conv, resident = pair
    other_features = conv.reuses_features and s.task[FEATURES] != resident.features
    return other_features or (conv.reuses_weights and s.task[WEIGHTS] != resident.weights)


def _int8_after_widest(s: Subject, precision: Precision) -> bool:
    conv, before = s.view.conv, s.history.past.conv
    if not (conv and before and conv.precision is Precision.INT8):
        return False
    is_cube = before.features.rows.period > 1
    return before.kernels == MOST_KERNELS and before.precision is precision and is_cube


@rules.error(Effect.HANG, PRECISION)
def int8_after_widest_fp16(s: Subject) -> bool:
    """An int8 convolution follows an fp16 cube with 8192 kernels."""
    return _int8_after_widest(s, Precision.FLOAT16)


@rules.error(Effect.WRONG, PRECISION)
def int8_after_widest_int4(s: Subject) -> bool:
    """An int8 convolution follows an int4 cube with 8192 kernels."""
    return _int8_after_widest(s, Precision.INT4)


@rules.warning(DPU.DATA_FORMAT.proc_precision)
def int8_stage_after_matmul(s: Subject) -> bool:
    """A job opens with a standalone int8 task, which can hang if the core last ran a matmul.

    ork-driver's three tries with table lookups all hung. It forbids the order for its other int8
    operations without having tried them. A task that only loads a table is safe there, but doesn't
    make the next one safe.
    """
    if s.history.driver != "rknpu":  # the only driver under which these tasks have run at all
        return False
    opens = s.view.flying and not s.history.computed and not _only_loads(s.task, s.view)
    return opens and s.view.precision is Precision.INT8 and s.history.past.ended_with_product


@rules.warning(DPU.DATA_FORMAT.proc_precision, RDMA.ERDMA_CFG.erdma_data_mode)
def linked_int16_scale(s: Subject) -> bool:
    """An int16 multiply by a value for each channel is linked behind another task.

    ork-driver's one such chain timed out, and no source reports one that works.
    """
    linked = s.history.started and s.history.driver == "rknpu"
    scales = s.view.ew.from_memory and not s.task[RDMA.ERDMA_CFG.erdma_data_mode]
    return linked and scales and s.view.precision is Precision.INT16


@rules.warning(WEIGHTS)
def weight_allocation_switch(s: Subject) -> bool:
    """An fp16 chain moves to weights in another allocation, which fails on three cores at once."""
    conv, before, allocation = s.view.conv, s.history.resident, s.history.allocation
    if not (allocation and conv and before and s.history.driver == "rknpu"):
        return False
    both_fp16 = conv.precision is before.conv.precision is Precision.FLOAT16
    return both_fp16 and allocation(s.task[WEIGHTS]) != allocation(before.weights)


@rules.warning()
def lut_load_with_pingpong(s: Subject) -> bool:
    """The table is loaded in a job with the ping-pong flag, which races with the running task."""
    return bool(s.task.table_writes) and s.history.pingpong and s.history.driver == "rknpu"


@rules.error(Effect.UNKNOWN)
def lut_overrun(s: Subject) -> bool:
    """The task writes past a table's 513 entries."""
    return bool(s.task.table_writes) and s.history.table.overrun


@rules.warning(LUT_BYPASS)
def lut_not_loaded(s: Subject) -> bool:
    """The job uses a table that it has not loaded, and another process may have changed it."""
    return s.view.ew.looks_up and not s.history.table.complete


@rules.warning(
    DPU.LUT_LO_SLOPE_SCALE.lut_lo_slope_oflow_scale, DPU.LUT_LO_SLOPE_SHIFT.lut_lo_slope_oflow_shift
)
def lut_foreign_slope(s: Subject) -> bool:
    """The slope above the table does not continue the table's curve."""
    if not s.view.ew.looks_up or not s.history.table.complete:
        return False
    rise = lut.slopes(s.task)[1] * (1 << s.task[DPU.LUT_INFO.lut_lo_index_select])
    before_last, last = s.history.table.entries[1, -2:].tolist()
    # Rounding both entries moves their difference by up to 1.
    return rise != 0 and abs(last - before_last - rise) > 1 + abs(rise) / 4


@rules.warning(DPU.OUT_CVT_SHIFT.minus_exp, DPU.OUT_CVT_OFFSET.out_cvt_offset)
def minus_exp_underflow(s: Subject) -> bool:
    """A table value can come so near zero that MINUS_EXP loses it or wraps it into a spike."""
    if not s.view.ew.looks_up or not s.history.table.complete:
        return False
    minus_exp = s.task[DPU.OUT_CVT_SHIFT.minus_exp]
    offset = s.task.signed(DPU.OUT_CVT_OFFSET.out_cvt_offset)
    entries, least = s.history.table.entries, max(2.0 ** (minus_exp - 14), 1)
    below, above = lut.slopes(s.task)
    reaches_down = below > 0 or above < 0 or int(entries.min()) + offset < least
    reaches_up = below < 0 or above > 0 or int(entries.max()) + offset > -least
    return minus_exp > 0 and reaches_down and reaches_up
