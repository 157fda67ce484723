"""Lowers the PPU's fields to a call of csrc/kernels/cube_pool.c."""

import numpy as np

from pumice.host.call import Call
from pumice.isa.registers import PPU
from pumice.isa.rules.pooling import RECIPROCALS
from pumice.isa.windows import Pooling

_PAD_BITS = 19


def _half(bits: int) -> float:
    return float(np.uint16(bits & 0xFFFF).view(np.float16))


def pool(pooling: Pooling, source: int, out: int) -> Call:
    """`source` and `out` are the host's addresses of the two cubes."""
    task, rows = pooling.task, pooling.source.rows
    pad: float = task[PPU.PADDING_VALUE_1_CFG.pad_value_0]
    down, across = (task[field] for field in RECIPROCALS)
    if pooling.precision.is_float:
        pad, gain = _half(int(pad)), _half(down) * _half(across) / 2**32
    else:
        half = 1 << _PAD_BITS - 1
        pad, gain = (pad + half) % (2 * half) - half, down * across / 2**32
    return Call(
        "cube_pool",
        precision=pooling.precision,
        method=pooling.method,
        features=source,
        period=rows.period,
        line=rows.pitch,
        surface=pooling.source.surfaces.step,
        surfaces=pooling.source.surfaces.length,
        sweeps=np.array((pooling.down, pooling.across), np.int64),
        pad=float(pad),
        gain=gain,
        out=out,
        out_surface=pooling.output.surfaces.step,
    )
