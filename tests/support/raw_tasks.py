"""Tasks built from register words as other drivers write them, without pumice's compiler.

Offsets and words are bare here on purpose: they check the register table from outside.
"""

import struct

import numpy as np

from pumice.host.types import Precision
from pumice.isa.registers import REGISTERS
from pumice.isa.task import Enable, Task
from support.layouts import device_bytes

INT8, INT16, FP16, BF16, INT32, FP32, INT4, TF32 = Precision


def _offsets(*spans):
    return [o for low, high in spans for o in range(low, high + 4, 4) if o in REGISTERS]


CONVOLUTION = _offsets((0x100C, 0x1088), (0x1100, 0x1184), (0x3010, 0x3030))
OUTPUT_STAGE = [0x4004, *_offsets((0x400C, 0x412C))]
READERS = [0x5004, *_offsets((0x500C, 0x506C))]


def changed(task, words):
    """A copy of a task with some whole registers replaced."""
    order = task.order + tuple(offset for offset in words if offset not in task.values)
    values = task.values | {offset: word % 2**32 for offset, word in words.items()}
    return Task(task.enable, order, values, task.table_writes)


def _blank(enable, offsets):
    return Task(Enable(enable), tuple(offsets), dict.fromkeys(offsets, 0))


def pair(high, low):
    return high << 16 | low


def _writer(width, height, channels, group, stride, notch):
    return {
        0x4004: 0xE,
        0x4024: 16 * stride,
        0x4030: width - 1,
        0x4034: height - 1,
        0x4038: pair(notch, notch),
        0x403C: pair(channels - 1, channels - 1),
        0x4040: 0x53,
        0x4050: (group - 1) * 0x124 | 2,
        0x4058: channels - 1,
        0x405C: pair(height - 1, width - 1),
        0x4060: 0x53,
        0x4070: 0x383,
        0x4078: 1,
        0x40C0: 16 * group * stride,
    }


def _shape(layout, rows, atoms):
    """Width, height, GROUP_LINE_OFF, line and surface stride; the writer's stride and notch."""
    return {
        "rows": (1, rows, 1, atoms, 0, 1, atoms - 1),
        "tall": (1, rows, 0, 4, rows - 4, rows, 0),
        "wide": (rows, 1, 0, 4 * rows, -3 * rows, rows, 0),
        "panel": (8, rows // 8, 1, 8 * atoms, 0, 8, 8 * (atoms - 1)),
    }[layout]


def matmul(m, k, n, precision=FP16, out=None, *, reads="tall", writes="tall", a=0, b=0, c=0):
    if out is None:
        out = {INT8: INT32, INT4: INT16}.get(precision, FP32)
    row = precision.nbytes(k)
    width, height, line_off, line, surface, *_ = _shape(reads, m, row // 16)
    out_width, out_height, *_, stride, notch = _shape(writes, m, -(-out.nbytes(n) // 16))
    entries = -(-width * row // 64)
    banks = -(-height * entries // 512)
    sums = FP32 if precision is TF32 else precision
    words = _writer(out_width, out_height, n, out.nbytes(precision.group) // 16, stride, notch) | {
        0x100C: line_off << 29 | precision * 0x90,
        0x1010: height + 1 << 4,
        0x1014: 9,
        0x1020: pair(width, height),
        0x1024: pair(k - 1, k),
        0x1028: width,
        0x102C: m,
        0x1030: row * n,
        0x1034: row,
        0x1038: pair(0x0101, n),
        0x1040: 12 - banks << 4 | banks,
        0x1044: entries,
        0x104C: 0xB,
        **dict.fromkeys((0x1050, 0x1054, 0x1058, 0x105C), 0x10000),
        0x1070: a,
        0x1078: 0xF000F,
        0x107C: line,
        0x1080: surface % 2**28,
        0x1084: pair(width, height),
        0x1088: k,
        0x1110: b,
        0x3010: precision << 8 | 1,
        0x3014: pair(height - 1, width - 1),
        0x3018: n - 1,
        0x400C: 0x1E4,
        0x4010: out << 29 | sums << 26 | sums,
        0x4020: c,
        0x4084: 0x10001 if out in (FP16, BF16) else 1,
    }
    return changed(_blank(0x0D, CONVOLUTION + OUTPUT_STAGE), words)


def with_readers(task, words=()):
    """Adds the RDMA block, idle but for `words`."""
    cube = {0x500C: task.values[0x4030], 0x5010: task.values[0x4034], 0x5014: task.values[0x4058]}
    idle = {0x5004: 0xE, 0x5034: 1, 0x5044: 0x7810, 0x5068: 0x01010101}
    task = changed(task, dict.fromkeys(READERS, 0) | cube | idle | dict(words))
    task.enable |= Enable.RDMA
    return task


def with_fused_operand(task, operand, config=0x108202C0):
    """An fp16 matmul whose two readers fetch a cube's surfaces in turn."""
    surface = task.values[0x4024]
    words = {0x4070: config, 0x5018: operand, 0x5034: 0x40000008, 0x5038: operand + surface}
    strides = dict.fromkeys((0x5040, 0x504C, 0x506C), surface)
    return with_readers(task, words | strides | {0x5044: 0x17D40})


def standalone(m, n, precision=FP16, *, a=0, out=0):
    """A task that copies a cube."""
    words = _writer(m, 1, n, 1, m, 0) | {
        0x400C: 0x1E5,
        0x4010: precision * 0x24000001,
        0x4020: out,
        0x4084: 0x10001 if precision is FP16 else 1,
    }
    feed = {INT8: 0x7801, INT16: 0xF821, FP16: 0x17849, INT32: 0x27881}[precision]
    return with_readers(changed(_blank(0x08, OUTPUT_STAGE), words), {0x5018: a, 0x5044: feed})


def with_operand(task, config, operand=0, *, per_channel=False):
    size = config >> 22 & 3
    mode = 0 if per_channel else 1 << 30
    surface = task.values[0x4024]
    return changed(
        task, {0x4070: config, 0x5034: mode | size << 2, 0x5038: operand, 0x5040: surface}
    )


def with_lookup(task, multiplier, addend=0, shift=0, negative_shift=None):
    negative_shift = shift if negative_shift is None else negative_shift
    words = {0x4060: 0x20040, 0x4064: addend, 0x4068: multiplier << 16 | shift << 8, 0x4070: 0x302}
    grid = {0x4108: 0x68, 0x410C: 0x50500, 0x4110: 0xFFFFC000, 0x411C: 0x4000}
    return changed(task, words | grid | {0x4010: task.values[0x4010] | negative_shift << 10})


def with_table(task, points):
    """Loads 1025 points, of which the middle one is in both tables."""
    task = task.copy()
    for port, half in ((0x20000, points[:513]), (0x30000, points[512:])):
        task.table_writes += ((0x4100, port), *((0x4104, int(v) & 0xFFFF) for v in half))
    return task


def without(task, *registers):
    offsets = {register.offset for register in registers}
    values = {offset: word for offset, word in task.values.items() if offset not in offsets}
    return Task(task.enable, tuple(values), values, task.table_writes)


def edited(task, register, **fields):
    task = task.copy()
    task.set(register, **fields)
    return task


def half_bits(value):
    return struct.unpack("<H", struct.pack("<e", value))[0]


def single_bits(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]


def laid_out(x, layout="tall"):
    """A matrix's bytes in one of the layouts of `matmul`."""
    atoms = device_bytes(x).reshape(len(x), -1, 16)
    period = {"rows": 1, "panel": 8}.get(layout, len(x))
    return atoms.reshape(-1, period, *atoms.shape[1:]).transpose(0, 2, 1, 3).ravel()


def read_back(bench, iova, rows, columns, precision, layout="tall"):
    data = bench.get(iova, np.uint8, rows * precision.nbytes(columns))
    period = {"rows": 1, "panel": 8}.get(layout, rows)
    atoms = data.reshape(rows // period, -1, period, 16).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(atoms).reshape(rows, -1).view(precision.dtype)
