"""Lowers the DPU's fields to the steps that csrc/emulator/dpu.c runs.

The order is: weight zero point, BS, BN, EW or the lookup table, output converter. Steps work on two
tiles of doubles, the data x and an operand b.
"""

import math
import struct
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pumice.host.types import Array, Precision
from pumice.isa import lut
from pumice.isa.fields import Field
from pumice.isa.geometry import View
from pumice.isa.layout import Layout
from pumice.isa.registers import DPU
from pumice.isa.stages import EW_CONSTANTS, Algorithm, Stage


class Stream(IntEnum):
    """The DPU's memory streams. The kernels' address fields have these names."""

    OUTPUT = 0
    SOURCE = 1
    OPERAND = 2
    ODD_OPERAND = 3
    BS = 4
    BN = 5
    ZERO_POINTS = 6
    MULTIPLIERS = 7


class Op(IntEnum):
    """What a step does to its tile x, given the numbers p and q."""

    AFFINE = 0  # x * p + q
    BY_SIGN = 1  # x * p, or x * q where x is negative
    CLAMP = 2  # to [p, q]
    ROUND = 3  # to the nearest integer, ties to even, then to [p, q]
    FLOOR = 4
    SINGLE = 5  # to the nearest fp32
    FETCH = 6  # stream number p
    FILL = 7  # p
    ADD = 8  # x + b * p
    MULTIPLY = 9  # x * b; if p, only where x is negative
    DIVIDE = 10
    MAX = 11
    MIN = 12
    ZERO_POINT = 13  # x + b * the sum of the row's features
    LOOK_UP = 14  # with slope p below the tables and q above


class Pipeline(NamedTuple):
    """A task's DPU work, addresses aside. `fields` are arguments of the C kernel."""

    streams: dict[str, Layout]
    fields: dict[str, Array | int]


_INT32 = (-(2.0**31), 2.0**31 - 1)
_KEEP = -0.0  # the addend that changes nothing, not even a zero's sign
_PAST_TIES = 1 + 2.0**-52  # moves a tie away from zero, and no other 49-bit product across one


class _Lowering:
    def __init__(self, seen: View) -> None:
        self.view = seen
        self.task = seen.task
        self.is_float = seen.precision.is_float
        self.steps: list[tuple[float, float, float, float]] = []
        self._zero_point()
        self._stage(seen.bs, Stream.BS, adds_first=True)
        self._stage(seen.bn, Stream.BN, adds_first=False)
        if seen.ew.looks_up:
            self._look_up()
        elif seen.ew.operates:
            self._operate()
        if seen.ew.rectifies:
            self._rectify(DPU.EW_CFG.ew_relux_en, DPU.EW_RELUX_CMP_VALUE.ew_relux_cmp_dat)
        if not self.is_float:
            self._convert()

    def _emit(self, op: Op, p: float = 0, q: float = 0, *, operand: bool = False) -> None:
        self.steps.append((op, operand, p, q))

    def _affine(self, scale: float, offset: float = _KEEP, *, operand: bool = False) -> None:
        if scale != 1 or offset != 0:
            self._emit(Op.AFFINE, scale, offset, operand=operand)

    def _number(self, field: Field) -> float:
        """A register operand. In the float path a multiplier is fp16 and the others are fp32."""
        if not self.is_float:
            return self.task.signed(field)
        bits = self.task[field].to_bytes(field.bits // 8, "little")
        return float(struct.unpack("<e" if field.bits == 16 else "<f", bits)[0])

    def _round_float(self) -> None:
        if self.is_float:
            self._emit(Op.SINGLE)

    def _shift(self, positive: int, negative: int) -> None:
        """The end of a stage's arithmetic."""
        if positive or negative:
            self._emit(Op.BY_SIGN, 2.0**-positive, 2.0**-negative)
        if not self.is_float:
            self._emit(Op.ROUND, *_INT32)
        elif positive or negative:
            self._emit(Op.SINGLE)

    def _rectify(self, capped: Field, cap: Field) -> None:
        self._emit(Op.CLAMP, 0, self._number(cap) if self.task[capped] else math.inf)

    def _zero_point(self) -> None:
        """A depthwise kernel has no sum that its channels share, so it offsets its weights."""
        if not _sums_rows(self.view):
            return
        if self.view.zero_points:
            self._emit(Op.FETCH, Stream.ZERO_POINTS, operand=True)
        else:
            self._emit(Op.FILL, _weight_offset(self.view), operand=True)
        self._emit(Op.ZERO_POINT)
        self._emit(Op.CLAMP, *_INT32)

    def _stage(self, stage: Stage, stream: Stream, *, adds_first: bool) -> None:
        if not stage.live:
            return
        if stage.adds and adds_first:
            self._add(stage, stream)
        if stage.multiplies_from_memory:
            self._emit(Op.FETCH, Stream.MULTIPLIERS, operand=True)
            self._emit(Op.MULTIPLY, stage.prelu)
        elif stage.multiplies:
            multiplier = self._number(stage.fields.mul_operand)
            self._emit(Op.BY_SIGN, 1 if stage.prelu else multiplier, multiplier)
            self._round_float()
        if stage.adds and not adds_first:
            self._add(stage, stream)
        self._shift(*stage.shifts)
        if stage.rectifies:
            self._rectify(stage.fields.relux_en, stage.fields.relux_cmp_dat)

    def _add(self, stage: Stage, stream: Stream) -> None:
        sign = -1 if self.task[stage.fields.alu_algo] == Algorithm.SUBTRACT else 1
        if stage.adds_from_memory:
            self._emit(Op.FETCH, stream, operand=True)
            self._emit(Op.ADD, sign)
        else:
            self._affine(1, sign * self._number(stage.fields.alu_operand))
        self._round_float()

    def _look_up(self) -> None:
        if self.is_float:
            self._emit(Op.ROUND, *_INT32)
        self._emit(Op.LOOK_UP, *lut.slopes(self.task))
        self._emit(Op.CLAMP, *_INT32)
        self.is_float = False

    def _operate(self) -> None:
        ew = self.view.ew
        if ew.from_memory:
            self._emit(Op.FETCH, Stream.OPERAND, operand=True)
        else:
            self._emit(Op.FILL, self._number(EW_CONSTANTS[0]), operand=True)
        if ew.converts and not self.is_float:
            self._convert_operand()
        if ew.algorithm is None:
            self._emit(Op.MULTIPLY, ew.prelu)
        else:
            for step in _ALGORITHMS[Algorithm(ew.algorithm)]:
                self._emit(*step)
        self._round_float()
        self._shift(*ew.shifts)

    def _convert_operand(self) -> None:
        task, scale = self.task, DPU.EW_CVT_SCALE_VALUE
        gain = task.signed(scale.ew_op_cvt_scale) * 2.0 ** -task[scale.ew_op_cvt_shift]
        offset = task.signed(DPU.EW_CVT_OFFSET_VALUE.ew_op_cvt_offset)
        first, away = task[DPU.EW_CFG.ew_cvt_type], task[DPU.EW_CFG.ew_cvt_round]
        self._requantize(gain, offset, first, away, _INT32, operand=True)

    def _convert(self) -> None:
        task, shift, out = self.task, DPU.OUT_CVT_SHIFT, self.view.out_precision
        gain = task.signed(DPU.OUT_CVT_SCALE.out_cvt_scale) * 2.0 ** -task[shift.out_cvt_shift]
        offset = task.signed(DPU.OUT_CVT_OFFSET.out_cvt_offset)
        if out is Precision.INT32 and gain == 1 and offset == 0:
            return
        half = 2.0 ** (out.bits - 1)
        limits = (-math.inf, math.inf) if out.is_float else (-half, half - 1)
        first, away = task[shift.cvt_type], task[shift.cvt_round]
        self._requantize(gain, offset, first, away, limits, operand=False)
        if out is Precision.FLOAT32:
            self._affine(2.0 ** -_minus_exp(self.view))

    def _requantize(
        self,
        gain: float,
        offset: int,
        offset_first: int,
        ties_away: int,
        limits: tuple[float, float],
        *,
        operand: bool,
    ) -> None:
        """Rounds to the nearest integer, even for a float result. Ties go to even by default."""
        before, after = (offset, 0) if offset_first else (0, offset)
        self._affine(gain, before * gain, operand=operand)
        if ties_away:
            self._affine(_PAST_TIES, operand=operand)
        self._emit(Op.ROUND, limits[0] - after, limits[1] - after, operand=operand)
        self._affine(1, after, operand=operand)


_NEGATE = (Op.AFFINE, -1, _KEEP)
_ALGORITHMS: dict[Algorithm, list[tuple[Op, float, float]]] = {
    Algorithm.MAX: [(Op.MAX, 0, 0)],
    Algorithm.MIN: [(Op.MIN, 0, 0)],
    Algorithm.ADD: [(Op.ADD, 1, 0)],
    Algorithm.DIVIDE: [(Op.DIVIDE, 0, 0)],
    Algorithm.SUBTRACT: [(Op.ADD, -1, 0)],
    Algorithm.ABS: [(Op.BY_SIGN, 1, -1)],
    Algorithm.NEGATE: [_NEGATE],
    Algorithm.FLOOR: [(Op.FLOOR, 0, 0)],
    Algorithm.CEIL: [_NEGATE, (Op.FLOOR, 0, 0), _NEGATE],
}


def _weight_offset(seen: View) -> int:
    """What every int8 weight gains, unless each channel's comes from memory."""
    applies = not seen.precision.is_float and not seen.task[DPU.BS_OW_CFG.od_bypass]
    return seen.task.signed(DPU.BS_OW_OP.ow_op) if applies else 0


def _sums_rows(seen: View) -> bool:
    is_direct = seen.conv is not None and not seen.conv.depthwise
    return is_direct and bool(seen.zero_points or _weight_offset(seen))


def _minus_exp(seen: View) -> int:
    """It has no effect on an integer that has not come from the table."""
    applies = seen.ew.looks_up or seen.precision.is_float
    return seen.task[DPU.OUT_CVT_SHIFT.minus_exp] if applies else 0


@lru_cache(maxsize=4096)
def pipeline(seen: View) -> Pipeline:
    even, odd = (*seen.operand, None, None)[:2]
    vectors = (seen.bs_addends, seen.bn_addends, seen.zero_points, seen.multipliers)
    layouts = (seen.output, seen.source, even, odd, *vectors)
    table = np.zeros((len(Stream), 9), np.int64)
    streams = {}
    for stream, layout in zip(Stream, layouts, strict=True):
        if layout:
            table[stream] = (layout.precision, *layout.rows, *layout.surfaces)
            streams[stream.name.lower()] = layout
    steps = np.array(_Lowering(seen).steps, np.float64)
    fields: dict[str, Array | int] = {"layouts": table, "steps": steps, "step_count": len(steps)}
    fields |= {
        "minus_exp": _minus_exp(seen),
        "index_select": seen.task[DPU.LUT_INFO.lut_le_index_select],
        "le_start": seen.task.signed(DPU.LUT_LE_START.lut_le_start),
        "lo_start": seen.task.signed(DPU.LUT_LO_START.lut_lo_start),
    }
    if seen.conv and seen.conv.depthwise:
        fields["weight_offset"] = _weight_offset(seen)
    elif seen.conv:
        fields["sums_rows"] = int(_sums_rows(seen))
    return Pipeline(streams, fields)
