"""The DPU's arithmetic stages, read from their fields. BS and BN have the same fields."""

from enum import IntEnum
from typing import NamedTuple

from pumice.host.types import Precision
from pumice.isa.fields import Field
from pumice.isa.registers import DPU, RDMA
from pumice.isa.task import Enable, Task


class Algorithm(IntEnum):
    """The values of the ALU_ALGO fields. BS and BN only add and subtract."""

    MAX = 0
    MIN = 1
    ADD = 2
    DIVIDE = 3
    SUBTRACT = 4
    ABS = 5
    NEGATE = 6
    FLOOR = 7
    CEIL = 8


class StageFields(NamedTuple):
    """The fields of BS or BN, under names that don't say which."""

    alu_algo: Field
    alu_src: Field
    alu_bypass: Field
    alu_operand: Field
    mul_src: Field
    mul_prelu: Field
    mul_bypass: Field
    mul_operand: Field
    mul_shift_value: Field
    mul_shift_value_neg: Field
    truncate_src: Field
    relu_bypass: Field
    relux_en: Field
    relux_cmp_dat: Field
    bypass: Field
    address: Field
    data_use: Field


def _stage_fields(stage: str, address: Field, data_use: Field) -> StageFields:
    names = ("CFG", "ALU_CFG", "MUL_CFG", "RELUX_CMP_VALUE")
    known = dict(DPU.DATA_FORMAT.fields)
    for name in names:
        known |= getattr(DPU, f"{stage.upper()}_{name}").fields
    own = {name: known[f"{stage}_{name}"] for name in StageFields._fields[:-2]}
    return StageFields(**own, address=address, data_use=data_use)


BS = _stage_fields("bs", RDMA.BS_BASE_ADDR.bs_base_addr, RDMA.BRDMA_CFG.brdma_data_use)
BN = _stage_fields("bn", RDMA.BN_BASE_ADDR.bn_base_addr, RDMA.NRDMA_CFG.nrdma_data_use)

FETCH_ADDEND, FETCH_ZERO_POINT, FETCH_MULTIPLIER, FETCH_SHIFT = 1, 2, 4, 8
"""The bits of a reader's DATA_USE."""

FETCH_RECORDS = FETCH_ADDEND | FETCH_ZERO_POINT | FETCH_MULTIPLIER
RECORD_BYTES = 64
"""A record serves 8 channels: their int32 addends, int16 zero points and int16 multipliers."""


class Stage:
    """Which parts of BS or BN are live."""

    def __init__(self, task: Task, fields: StageFields) -> None:
        self.fields = fields
        self.live = live = Enable.DPU in task.enable and not task[fields.bypass]
        self.adds = live and not task[fields.alu_bypass]
        self.adds_from_memory = self.adds and bool(task[fields.alu_src])
        self.multiplies = live and not task[fields.mul_bypass]
        self.multiplies_from_memory = self.multiplies and bool(task[fields.mul_src])
        self.prelu = self.multiplies and bool(task[fields.mul_prelu])
        self.rectifies = live and not task[fields.relu_bypass]
        self.shifts = (task[fields.mul_shift_value], task[fields.mul_shift_value_neg])
        self.needs = (
            FETCH_ADDEND * self.adds_from_memory
            | FETCH_MULTIPLIER * self.multiplies_from_memory
            | FETCH_SHIFT * live * task[fields.truncate_src]
        )


class ElementWise:
    """Which parts of EW are live. With the lookup table on, its operation has no effect."""

    def __init__(self, task: Task) -> None:
        config = DPU.EW_CFG
        self.live = live = Enable.DPU in task.enable and not task[config.ew_bypass]
        self.looks_up = live and not task[config.ew_lut_bypass]
        self.operates = live and not task[config.ew_op_bypass]
        self.multiplies = self.operates and bool(task[config.ew_op_type])
        self.prelu = self.multiplies and bool(task[config.ew_mul_prelu])
        uses_alu = self.operates and not self.multiplies
        self.algorithm = task[config.ew_alu_algo] if uses_alu else None
        self.from_memory = self.operates and bool(task[config.ew_op_src])
        self.converts = self.operates and not task[config.ew_op_cvt_bypass]
        self.rectifies = live and not task[config.ew_relu_bypass]
        self.operand_size = task[config.edata_size]
        self.shifts = (
            task[DPU.EW_CVT_SCALE_VALUE.ew_truncate],
            task[DPU.DATA_FORMAT.ew_truncate_neg],
        )

    def operand_precision(self, is_float: bool) -> Precision:
        if self.operand_size == 3:
            return Precision.FLOAT32 if is_float else Precision.INT32
        if self.operand_size == 2:
            return Precision.FLOAT16 if is_float else Precision.INT16
        return Precision.INT8


EW_CONSTANTS = tuple(
    getattr(DPU, f"EW_OP_VALUE_{index}").fields[f"ew_operand_{index}"] for index in range(8)
)
"""The element-wise operand when it comes from registers."""
