"""Tasks in words: what each one means, its fields by name, and how two programs differ."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from pumice.host.types import ATOM, Precision
from pumice.isa import lut
from pumice.isa.fields import REGISTERS
from pumice.isa.geometry import ADDRESSES, Convolution, View, view
from pumice.isa.layout import Layout
from pumice.isa.program import Fetched, Program
from pumice.isa.registers import DPU
from pumice.isa.rules import scope
from pumice.isa.rules.table import Finding
from pumice.isa.stages import Algorithm
from pumice.isa.task import Enable, Task
from pumice.isa.trace import Trace
from pumice.isa.verifier import Verifier
from pumice.isa.windows import Method, Pooling, Sweep

_ADDRESS_NAMES = frozenset(field.name for field in ADDRESSES)


def _type(precision: Precision) -> str:
    return precision.name.lower().replace("bfloat", "bf").replace("float", "fp")


def _arrangement(layout: Layout) -> str:
    rows, step = layout.rows, layout.surfaces.step
    if step == ATOM or layout.surfaces.length == 1:
        return "rows"
    return "cube" if rows.offset(rows.length - 1) < step else "panels"


def _window(down: Sweep, across: Sweep, channels: int, results: int) -> str:
    text = f"{down.taps}x{across.taps}"
    for name, usual in (("stride", 1), ("dilation", 1), ("pad", 0), ("spread", 1)):
        pair = (getattr(down, name), getattr(across, name))
        text += f" {name} {pair[0]},{pair[1]}" if pair != (usual, usual) else ""
    sizes = f"{channels}x{down.size}x{across.size} to {results}x{down.outputs}x{across.outputs}"
    return f"{text} from {sizes}"


def _pooling(pool: Pooling) -> str:
    name = {int(method): method.name.lower() for method in Method}.get(pool.method, "unknown")
    window = _window(pool.down, pool.across, pool.channels, pool.channels)
    return f"{name} pooling {window} of {_type(pool.precision)} {_arrangement(pool.source)}"


def _product(conv: Convolution) -> str:
    if conv.is_product:
        text = f"matmul {conv.rows}x{conv.depth}x{conv.kernels}"
    else:
        window = _window(*conv.sweeps, conv.depth, conv.kernels)
        text = "depthwise " * conv.depthwise + f"convolution {window}"
    arrangement = "packed pixels" if conv.packed else _arrangement(conv.features)
    text += f" of {_type(conv.precision)} {arrangement}"
    text += f" in {conv.data_banks}+{conv.weight_banks} banks"
    reused = ["features"] * conv.reuses_features + ["weights"] * conv.reuses_weights
    return text + (f", reusing {' and '.join(reused)}" if reused else "")


def _operation(seen: View) -> str:
    names = {int(algorithm): algorithm.name.lower() for algorithm in Algorithm}
    ew = seen.ew
    name = "multiply" if ew.algorithm is None else names.get(ew.algorithm, "unknown operation")
    if not ew.from_memory:
        return f"{name} with a constant"
    return f"{name} with a {'cube' if seen.operand[0].rows.step else 'per-channel vector'}"


def _stages(seen: View) -> Iterator[str]:
    task = seen.task
    offsets = task[DPU.BS_OW_OP.ow_op] and not task[DPU.BS_OW_CFG.od_bypass]
    if (offsets or seen.zero_points) and not seen.precision.is_float:
        yield "weight zero point"
    for name, stage in (("BS", seen.bs), ("BN", seen.bn)):
        parts = ["bias" if stage.adds_from_memory else "add"] * stage.adds
        parts.insert(1 if stage is seen.bs else 0, "multiply" * stage.multiplies)
        if text := "+".join(filter(None, [*parts, "relu" * stage.rectifies])):
            yield f"{name} {text}"
    if seen.ew.looks_up:
        yield "lookup table"
    elif seen.ew.operates:
        yield _operation(seen)
    if seen.ew.rectifies:
        yield "relu"
    scale, shift = task[DPU.OUT_CVT_SCALE.out_cvt_scale], task[DPU.OUT_CVT_SHIFT.out_cvt_shift]
    if not seen.precision.is_float and scale != 1 << shift:
        yield f"scale by {scale}/2^{shift}"


def meaning(task: Task) -> str:
    """One line that says what a task does."""
    seen = view(task)
    if unsupported := scope.kinds.check(seen, task):
        return f"not decoded: {unsupported[0].problem}"
    if seen.pool:
        return _pooling(seen.pool)
    start = f"read {seen.rows}x{seen.channels} {_type(seen.in_precision)}"
    steps = [_product(seen.conv) if seen.conv else start, *_stages(seen)]
    steps.append(f"{_type(seen.out_precision)} {_arrangement(seen.output)}")
    return "load the lookup table; " * bool(task.table_writes) + " -> ".join(steps)


def named_fields(task: Task) -> dict[str, int]:
    """Every field that a task writes, by BLOCK.REGISTER.FIELD, with any bits outside them."""
    named = {}
    for offset in dict.fromkeys(task.order):
        register, rest = REGISTERS[offset], task.values[offset]
        for field in register.fields.values():
            named[field.name] = task[field]
            rest &= ~field.mask
        if rest:
            named[f"{register.name}.RESERVED"] = rest
    return named


def shown(name: str, value: int | str | None) -> str:
    if isinstance(value, int) and (name in _ADDRESS_NAMES or value > 0xFFFF):
        return hex(value)
    return "unwritten" if value is None else str(value)


def blocks(task: Task) -> str:
    names = [str(block.name) for block in Enable if task.enable & block]
    unknown = int(task.enable) & ~sum(Enable)
    return "+".join(names + [hex(unknown)] * bool(unknown)) or "none"


class Listed(NamedTuple):
    """A task of a trace, with what the verifier says of it."""

    submit: int
    fetched: Fetched
    findings: list[Finding]


def listing(trace: Trace) -> Iterator[Listed]:
    """Raises `BrokenProgram` on reaching words that a PC could not follow."""
    program = Program(trace)
    for number, submit in enumerate(trace.submits):
        for fetched in program.advance(submit):
            if fetched.position == 0:
                verifier = Verifier(driver=submit.abi, pingpong=submit.pingpong)
            yield Listed(number, fetched, verifier.check(fetched.task, view(fetched.task)))


class Difference(NamedTuple):
    """A field's two values in some tasks. None is a field, or a whole task, that isn't written."""

    field: str
    a: int | str | None
    b: int | str | None
    tasks: list[int]


def _comparable(task: Task, addresses: bool) -> dict[str, int | str]:
    named: dict[str, int | str] = {"blocks": blocks(task), **named_fields(task)}
    if task.table_writes:
        checksum = zlib.crc32(lut.after(lut.EMPTY, task.table_writes).entries.tobytes())
        named["lookup table"] = f"{len(task.table_writes)} writes with checksum {checksum:08x}"
    return {name: value for name, value in named.items() if addresses or name not in _ADDRESS_NAMES}


def differences(a: Sequence[Task], b: Sequence[Task], *, addresses: bool) -> list[Difference]:
    """Compares two programs task by task. A difference that recurs is listed once."""
    found: dict[tuple[str, int | str | None, int | str | None], list[int]] = {}
    for index, pair in enumerate(zip_longest(a, b)):
        if None in pair:
            first, second = (meaning(task) if task else None for task in pair)
            found.setdefault(("task", first, second), []).append(index)
            continue
        left, right = (_comparable(task, addresses) for task in pair)
        for name in left | right:
            if left.get(name) != right.get(name):
                found.setdefault((name, left.get(name), right.get(name)), []).append(index)
    return [Difference(*key, tasks) for key, tasks in found.items()]
