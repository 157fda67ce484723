"""Every task that pumice emits by default is one that a source has run, register for register."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from support.chains import disable
from support.numbers import random
from support.scripts import script
from support.shared import SHARED, needs_shared
from support.submits import recorded

import pumice
from pumice import ops
from pumice.compiler.families import FAMILIES
from pumice.isa.disassembly import listing
from pumice.isa.registers import DPU, REGISTERS
from pumice.isa.trace_reader import load_trace
from pumice.runtime.selftest.image_probes import ADDITION_PROBES
from pumice.runtime.selftest.probes import PROBES

SOURCES = script("tools/source_programs.py")
DEVICES = {"rknpu": "emulator", "rocket": "emulator:rocket"}


def masks(fields):
    """The bits that some fields take in each register."""
    bits = Counter()
    for field in fields:
        bits[field.offset] |= field.mask
    return bits


@cache
def allowed(name, as_pumice):
    """The bits that a program leaves free, and the values that it allows for the others."""
    program = SOURCES.PROGRAMS[name]
    free = masks([*SOURCES.SHAPE, *program.numbers])
    zeroed = masks([field for fields, _ in program.differences for field in fields] * as_pumice)
    return free, {
        r.offset: {int(x) & ~free[r.offset] & ~zeroed[r.offset] for x in np.ravel(value)}
        for r, value in program.registers.items()
    }


def unequal(task, name, *, as_pumice=True):
    """The registers in which a task is not that program."""
    free, wanted = allowed(name, as_pumice)
    names = [] if task.enable == SOURCES.PROGRAMS[name].enable else ["enable"]
    for offset in task.order:
        if task.values[offset] & ~free[offset] not in wanted.get(offset, {0}):
            names.append(REGISTERS[offset].name)
    return names + [REGISTERS[offset].name for offset in wanted if offset not in task.order]


def ffn(x, gate, up, down):
    return (ops.silu(x @ gate) * (x @ up)) @ down


def composites():
    x, square = random((16, 64), np.float16), random((64, 64), np.float16) / 8
    heads = x.reshape(8, 2, 64)
    yield ffn, x, square, square, square
    yield ops.softmax, random((3, 50))
    yield ops.rms_norm, x, x[0]
    yield ops.exp, x
    yield ops.attention, heads, heads, heads
    yield lambda q: ops.attention(q, q, q, bound=2), heads / 4


def probes(driver):
    for name, family in FAMILIES.items():
        for probe in PROBES[name][:2] if family.sources(driver) else ():
            if driver in probe.drivers:
                yield probe.without, probe.function, *probe.inputs(np.random.default_rng(0))


@cache
def default_submits(driver):
    codes = random((5, 40), np.int8)
    calls = [*probes(driver), *(((), *call) for call in composites())]
    if driver == "rknpu":
        calls += [((), ops.row_max, codes), ((), ops.scale, codes, codes[0])]
        calls.append(((), ADDITION_PROBES[0].function, random((1, 64, 8, 8), np.int8)))
    submits = []
    for failed, function, *arguments in calls:
        with disable(pumice.open(DEVICES[driver], cores=1), *failed) as npu:
            submits += recorded(npu, function, *arguments)[1]
    return submits


@pytest.mark.parametrize("driver", DEVICES)
def test_each_default_task_is_a_sources_program(driver):
    programs = {name: p for name, p in SOURCES.PROGRAMS.items() if driver in p.drivers}
    used = set()
    for pingpong, tasks in default_submits(driver):
        for task in tasks:
            found = {name: unequal(task, name) for name in programs}
            name = min(found, key=lambda name: len(found[name]))
            assert not found[name], f"the nearest program is the {name}"
            assert programs[name].pingpong or not pingpong, name
            used |= {name for name in found if not found[name]}
    assert used == set(programs)
    default = {name for name, family in FAMILIES.items() if family.sources(driver)}
    assert default == {name for program in programs.values() for name in program.families.split()}


def test_a_changed_field_is_no_sources_program():
    for task in (submit.tasks[-1].copy() for submit in default_submits("rknpu")):
        task.set(DPU.OUT_CVT_SHIFT, cvt_type=not task[DPU.OUT_CVT_SHIFT.cvt_type])
        assert all(unequal(task, name) for name in SOURCES.PROGRAMS)


def test_each_listed_difference_is_one():
    for program in SOURCES.PROGRAMS.values():
        values = {register.offset: value for register, value in program.registers.items()}
        for fields, reason in program.differences:
            assert reason and all(field.extract(values[field.offset]) for field in fields)


@needs_shared
@pytest.mark.parametrize(
    ("name", "trace"),
    [
        ("fp16 product", "fp16_fp32-mtx-8x2048x112"),
        ("fp16 product with readers", "fp16_fp32-rocket-64x256x48"),
        ("bf16 product", "bf16-rocket-4x32x64"),
        ("int8 product with readers", "int8_int32-rocket-128x640x64"),
        ("int4 product with readers", "int4_int16-rocket-36x256x192"),
        ("product written as fp16", "fp16_fp16-rocket-1x256x64"),
        ("product with an operand", "elementwise-conv-mul-512"),
        ("product with an operand", "elementwise-conv-max-1000"),
        ("product with an fp16 table", "lut_fused-tanh-c64-8x8-o64-k1"),
        ("convolution written as fp16", "conv-fp16-c64-10x12-o32-k3"),
        ("fp16 depthwise convolution", "conv-fp16-dw-c64-8x8-o64-k3"),
        ("int8 convolution to int32", "conv-int8-c32-8x8-o32-k3"),
        ("depthwise int8 convolution, under rocket", "int8_requant-dw-capture-c64-8x8"),
        ("fp16 max pooling", "pool-max-c24-10x12-k3"),
    ],
)
def test_the_recorded_values_are_those_of_the_sources_own_generator(name, trace):
    *_, last = listing(load_trace(SHARED / "traces" / f"{trace}.npz"))
    assert not unequal(last.fetched.task, name, as_pumice=False)


def test_the_evidence_page_is_current():
    evidence = script("tools/evidence.py")
    assert evidence.PAGE.read_text("utf-8") == evidence.page(), "run `python tools/evidence.py`"
