import re
from pathlib import Path

import numpy as np
import pytest
from support.raw_tasks import (
    BF16,
    FP16,
    INT4,
    INT8,
    INT16,
    INT32,
    TF32,
    changed,
    edited,
    matmul,
    standalone,
    with_fused_operand,
    with_lookup,
    with_operand,
    with_readers,
    with_table,
    without,
)
from support.raw_windows import convolution, pooling

from pumice.errors import HazardError
from pumice.isa.registers import CNA, CORE, DPU, RDMA
from pumice.isa.rules import fetch
from pumice.isa.rules.table import RULES, Rule, Severity
from pumice.isa.task import Enable, Task
from pumice.isa.verifier import require_safe, verify

PLAIN = matmul(64, 512, 64)
HALVES = matmul(16, 64, 32, out=FP16, c=0x10000)
FUSED = with_fused_operand(HALVES, 0x20000)
INTEGER = matmul(16, 64, 32, INT8)
ADD = with_operand(standalone(8, 16), 0x108202C0)
INT32_ADD = with_operand(standalone(8, 16, INT32), 0x10C203C0)
INT16_SCALE = with_operand(standalone(8, 16, INT16), 0x108003C4, per_channel=True)
RAMP = np.arange(1025) * 16 + 1
LOOKUP = with_table(with_lookup(standalone(8, 16), 0x6400), RAMP)
SCALED_LOOKUP = changed(LOOKUP, {0x4080: 1, 0x4088: 0xF000})
SPACED = {0x4024: 512, 0x40C0: 1024}  # leaves a gap of one surface after each
WINDOW = changed(convolution(32, (8, 8), 32, (3, 3), (8, 8), pad=(1, 1)), {0x4020: 0x10000})
INT8_WINDOW = changed(
    convolution(32, (8, 8), 32, (3, 3), (8, 8), INT8, INT8, pad=(1, 1)), {0x4020: 0x10000}
)
DEPTHWISE = changed(
    convolution(64, (8, 8), 64, (3, 3), (6, 6), INT8, depthwise=True), {0x4020: 0x10000}
)
DEEP_WINDOW = changed(convolution(512, (7, 7), 96, (3, 3), (5, 5), INT8), {0x4020: 0x100000})
TRANSPOSED = changed(WINDOW, {0x100C: 0x10120, 0x1014: 0x909})
POOL = pooling(32, (8, 8), (2, 3), (2, 2), (0, 1), 0, INT8)
WIDE_WEIGHTS = matmul(4, 2048, 128)


def banks(task, data, weight):
    return edited(task, CNA.CBUF_CON0, data_bank=data, weight_bank=weight)


def reusing(task, features=0, weights=0):
    return edited(task, CNA.CBUF_CON0, data_reuse=features, weight_reuse=weights)


def starting(task, enable):
    return Task(Enable(enable), task.order, task.values)


SAFE = {
    "fp16": [PLAIN],
    "every precision": [matmul(8, 64, 64, p) for p in (INT8, INT4, BF16, TF32)],
    "every layout": [matmul(16, 64, 32, reads=x, writes=x) for x in ("rows", "wide", "panel")],
    "windows": [WINDOW, INT8_WINDOW, DEPTHWISE, DEEP_WINDOW, TRANSPOSED, POOL],
    "idle readers": [with_readers(PLAIN)],
    "bias": [with_readers(INTEGER, {0x4040: 0x20150, 0x501C: 2})],
    "fused add": [FUSED],
    "add": [ADD],
    "int32 add": [INT32_ADD],
    "int8 task linked behind a matmul": [INTEGER, standalone(8, 16, INT8)],
    "table loaded ahead of a matmul": [with_table(standalone(1, 16, INT8), RAMP), INTEGER],
    "sign-extended table entry": [changed(ADD, {0x4104: -512})],
    "inert operation beside the table": [changed(LOOKUP, {0x4070: 0x300})],
    "int16 scale that opens a job": [INT16_SCALE, INTEGER],
    "int8 after 8128 int4 kernels": [matmul(4, 32, 8128, INT4), INTEGER],
    "lookup": [LOOKUP, with_lookup(standalone(8, 16), 0x6400), SCALED_LOOKUP],
    "continued slope": [changed(LOOKUP, {0x4128: 16384 << 16, 0x412C: 15 << 5})],
    "reuse": [PLAIN, reusing(PLAIN, features=1), ADD, reusing(PLAIN, weights=1)],
    "a depth that hangs only if weights stream": [matmul(32, 2016, 64, reads="rows")],
    "banks exactly full": [matmul(16, 8192, 32, INT8)],
    "interleaved operand": [
        changed(with_fused_operand(changed(HALVES, SPACED), 0x10100), {0x504C: 768})
    ],
}

ERRORS = {
    "pool-format": [changed(POOL, {0x7030: 0})],
    "pool-size": [changed(POOL, {0x6018: 4})],
    "pool-reciprocal": [changed(POOL, {0x6038: 0x7555})],
    "pool-padding": [pooling(8, (20, 20), (16, 16), (1, 1), (7, 7), 1)],
    "pool-stride": [changed(POOL, {0x6084: 0})],
    "enable-mask": [starting(PLAIN, 0x09)],
    "depthwise-mismatch": [edited(PLAIN, CORE.MISC_CFG, dw_en=1)],
    "transposed-stride": [changed(TRANSPOSED, {0x1014: 0xA09})],
    "transposed-padding": [changed(TRANSPOSED, {0x1068: 12})],
    "partial-int8-output": [convolution(96, (8, 8), 96, (3, 3), (6, 6), INT8, depthwise=True)],
    "window-overlaps-output": [changed(WINDOW, {0x4020: 0x100})],
    "data-capacity": [banks(PLAIN, 1, 11)],
    "no-weight-bank": [banks(PLAIN, 12, 0)],
    "weight-capacity": [banks(matmul(16, 5120, 16, TF32), 4, 8)],
    "single-weight-bank-failure": [matmul(176, 1024, 32)],
    "streamed-depth": [matmul(64, 2016, 64, reads="rows")],
    "bank-split": [banks(PLAIN, 12, 9)],
    "fc-data-bank": [edited(PLAIN, CNA.CBUF_CON0, fc_data_bank=1)],
    "data-entries": [edited(PLAIN, CNA.CBUF_CON1, data_entries=15)],
    "feature-strides": [edited(PLAIN, CNA.DMA_CON2, surf_stride=-8)],
    "panel-depth": [matmul(16, 2112, 32, INT8, reads="panel")],
    "convolution-size": [edited(PLAIN, CNA.DATA_SIZE0, datain_width=0)],
    "convolution-mismatch": [edited(PLAIN, CNA.WEIGHT_SIZE0, weight_bytes=4096)],
    "size-e": [changed(PLAIN, {0x4050: 0x126})],
    "pixel-count": [changed(PLAIN, {0x4034: 0, 0x405C: 0})],
    "cube-mismatch": [edited(ADD, RDMA.DATA_CUBE_WIDTH, width=3)],
    "output-overlap": [edited(PLAIN, DPU.SURFACE_ADD, surf_add=128)],
    "narrowing-off": [changed(HALVES, {0x4084: 1})],
    "feed-mismatch": [changed(ADD, {0x5044: 0x7809})],
    "operand-not-fetched": [changed(INTEGER, {0x4040: 0x20150})],
    "operand-not-used": [with_readers(INTEGER, {0x501C: 2})],
    "idle-main-reader": [with_readers(PLAIN, {0x5044: 0x7800})],
    "fused-operand-reader": [changed(FUSED, {0x5044: 0x7810})],
    "operand-format": [changed(ADD, {0x5034: 0x40000004})],
    "per-channel-alu": [changed(ADD, {0x5034: 8})],
    "operand-dropped": [edited(FUSED, DPU.EW_CFG, ew_op_cvt_bypass=1)],
    "negative-scale": [changed(INTEGER, {0x4084: 0x8000})],
    "int32-input": [edited(INT32_ADD, DPU.EW_CFG, ew_op_type=1)],
    "integer-to-fp16": [matmul(16, 64, 32, INT8, FP16)],
    "misaligned-stride": [changed(PLAIN, {0x4024: 1028})],
    "misaligned-address": [changed(PLAIN, {0x1110: 0x1008})],
    "operand-overlaps-output": [with_fused_operand(HALVES, 0x10100)],
    "reuse-without-load": [reusing(PLAIN, weights=1)],
    "reuse-mismatch": [PLAIN, reusing(banks(PLAIN, 3, 9), weights=1)],
    "reuse-capacity": [WIDE_WEIGHTS, reusing(WIDE_WEIGHTS, weights=1)],
    "int8-after-widest-fp16": [matmul(4, 32, 8192), INTEGER],
    "int8-after-widest-int4": [matmul(4, 32, 8192, INT4), INTEGER],
    "lut-overrun": [with_table(ADD, np.ones(1026))],
    "unmodelled-window": [convolution(32, (8, 8), 32, (3, 3), (6, 6), BF16)],
    "unmodelled-converter": [edited(INTEGER, CNA.CVT_CON0, cvt_bypass=0)],
    "unmodelled-field": [edited(PLAIN, CORE.CLIP_TRUNCATE, clip_truncate=1)],
    "reserved-bits": [changed(PLAIN, {0x1044: 1 << 20 | 16})],
    "unmodelled-precision": [matmul(16, 64, 32, INT16, INT16)],
    "unmodelled-writer": [edited(PLAIN, DPU.DATA_CUBE_NOTCH_ADDR, notch_addr_1=1)],
    "unmodelled-arithmetic": [changed(ADD, {0x4080: 3})],
    "unmodelled-lut": [changed(LOOKUP, {0x410C: 0x40400})],
}

WARNINGS = {
    "unattested-window": [edited(WINDOW, CNA.CONV_CON3, atrous_x_dilation=2)],
    "pad-bytes": [changed(INT8_WINDOW, {0x1184: 5})],
    "no-spare-weight-bank": [banks(DEEP_WINDOW, 7, 5)],
    "pooling-under-rocket": [POOL],
    "single-weight-bank": [matmul(704, 256, 32)],
    "unattested-stream": [matmul(64, 2016, 96)],
    "bank-total": [banks(PLAIN, 3, 10)],
    "overlapping-features": [edited(PLAIN, CNA.DMA_CON2, surf_stride=0)],
    "int16-product": [matmul(16, 64, 32, INT16, INT32)],
    "one-pixel-writer": [changed(matmul(4, 64, 32, writes="rows"), {0x405C: 0})],
    "idle-operand-reader": [edited(ADD, DPU.EW_CFG, ew_bypass=1)],
    "feature-grains": [edited(matmul(8, 3840, 16), CNA.CONV_CON2, feature_grains=8)],
    "grains-overflow": [changed(PLAIN, {0x1010: 1024 << 4})],
    "partial-group": [matmul(8, 48, 32, INT8)],
    "double-reuse": [PLAIN, reusing(PLAIN, features=1, weights=1)],
    "unequal-shifts": [with_table(with_lookup(standalone(8, 16), 0x6400, 0, 17, 0), RAMP)],
    "wide-cube": [standalone(4097, 8)],
    "incomplete-task": [without(PLAIN, CNA.PAD_CON0)],
    "reuse-address": [PLAIN, reusing(changed(PLAIN, {0x1070: 0x4000}), features=1)],
    "weight-allocation-switch": [PLAIN, changed(PLAIN, {0x1110: 1 << 30})],
    "lut-load-with-pingpong": [LOOKUP],
    "int8-stage-after-matmul": [with_table(standalone(1, 16, INT8), RAMP), standalone(8, 16, INT8)],
    "linked-int16-scale": [INTEGER, INT16_SCALE],
    "lut-not-loaded": [with_lookup(standalone(8, 16), 0x6400)],
    "lut-foreign-slope": [changed(LOOKUP, {0x4128: 0x40320000, 0x412C: 0x1A0})],
    "minus-exp-underflow": [changed(SCALED_LOOKUP, {0x4080: 0})],
}


def check(tasks, name=""):
    pingpong = name == "lut-load-with-pingpong"
    driver = "rocket" if name == "pooling-under-rocket" else "rknpu"
    return verify(tasks, driver=driver, pingpong=pingpong, allocation=lambda iova: iova >> 30)


@pytest.mark.parametrize("name", SAFE)
def test_attested_programs_draw_nothing(name):
    assert check(SAFE[name]) == []


@pytest.mark.parametrize("name", ERRORS)
def test_known_failures_are_errors(name):
    (finding,) = (found for found in check(ERRORS[name]) if found.rule == name)
    assert (finding.severity, finding.task) == (Severity.ERROR, len(ERRORS[name]) - 1)


@pytest.mark.parametrize("name", WARNINGS)
def test_fragile_settings_only_warn(name):
    found = [(finding.rule, finding.severity) for finding in check(WARNINGS[name], name)]
    assert found == [(name, Severity.WARNING)]


def test_every_rule_has_a_test():
    of_the_pc = {rule.name for rule in vars(fetch).values() if isinstance(rule, Rule)}
    assert {*ERRORS, *WARNINGS} == RULES.keys() - of_the_pc
    core_tests = (Path(__file__).parents[1] / "emulator/test_npu_core.py").read_text()
    assert [name for name in of_the_pc if name not in core_tests] == []


def test_the_manual_lists_every_rule():
    manual = (Path(__file__).parents[2] / "docs/hardware.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `([a-z0-9-]+)` \| (error|warning) \|", manual, re.MULTILINE))
    assert listed == {name: rule.severity.value for name, rule in RULES.items()}


def test_a_message_names_task_rule_fields_and_effect():
    with pytest.raises(HazardError) as error:
        require_safe([PLAIN, *ERRORS["data-capacity"]], driver="rknpu")
    assert str(error.value) == (
        "task 1: data-capacity: the features don't fit their banks "
        "(CNA.DATA_SIZE0.DATAIN_HEIGHT=64, CNA.CBUF_CON1.DATA_ENTRIES=16, "
        "CNA.CBUF_CON0.DATA_BANK=1); a board would give wrong results silently"
    )


def test_our_programs_may_not_draw_a_warning():
    with pytest.raises(HazardError, match="lut-load-with-pingpong"):
        require_safe([LOOKUP], driver="rknpu")
    require_safe([LOOKUP], driver="rocket")


@pytest.mark.parametrize("name", ["int8-stage-after-matmul", "linked-int16-scale"])
def test_hazards_of_rknpus_submits_dont_apply_under_rocket(name):
    require_safe(WARNINGS[name], driver="rocket")


def test_a_waiver_covers_only_the_named_rule_of_its_own_task():
    task = INT16_SCALE.copy()
    task.waived = frozenset({"linked-int16-scale"})
    require_safe([INTEGER, task.copy()], driver="rknpu")
    with pytest.raises(HazardError, match="task 2: linked-int16-scale"):
        require_safe([INTEGER, task, INT16_SCALE], driver="rknpu")
    task.set(DPU.DST_BASE_ADDR, dst_base_addr=8)
    with pytest.raises(HazardError, match="misaligned-address"):
        require_safe([INTEGER, task], driver="rknpu")


def test_a_task_changed_after_a_check_is_checked_afresh():
    task = PLAIN.copy()
    assert check([task]) == []
    task.set(CNA.CBUF_CON0, fc_data_bank=2)
    assert [finding.rule for finding in check([task])] == ["fc-data-bank"]


@pytest.mark.parametrize(
    ("precision", "depth", "rows"),
    [(FP16, 256, 704), (FP16, 512, 352), (FP16, 1024, 176), (INT8, 512, 704), (INT8, 8192, 16)],
)
def test_the_most_rows_reported_from_boards_are_the_limit(precision, depth, rows):
    def errors(m):
        findings = check([matmul(m, depth, 64, precision, reads="rows")])
        return [finding for finding in findings if finding.severity is Severity.ERROR]

    assert not errors(rows)
    assert errors(rows + 1)
