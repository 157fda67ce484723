"""Lookup tables in closed form.

The BN stage turns an input x into the index u = (x * multiplier + offset) / 2**shift. The table has
an entry at every 32nd index from -16384 to 16384, and the NPU interpolates between them. So each
entry is the function at the x that gives its index, and nothing needs calibrating.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pumice.host.types import Array
from pumice.isa.lut import ENTRIES, INDEX_SELECT, REACH
from pumice.isa.registers import DPU

Function = Callable[[Array], Any]

TOP = 2**15 - 1
"""The largest entry."""

_INDICES = np.arange(-REACH, REACH + 1, 1 << INDEX_SELECT)


def sigmoid(x: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(x / 2)
    return result


def normal_cdf(x: Array) -> Array:
    return np.array([0.5 * math.erfc(-value / math.sqrt(2)) for value in x])


GATES = {"silu": sigmoid, "gelu": normal_cdf}
"""Each of these activations is x times its gate."""


@dataclass(frozen=True, eq=False)
class Table:
    """An entry stands for that many of `unit`. Past the last, values go on by `slope` an index."""

    entries: Array
    multiplier: float
    offset: float = 0
    shift: int = 0
    unit: float = 1
    slope: int = 0

    @cached_property
    def writes(self) -> tuple[tuple[int, int], ...]:
        """The writes that load it. Both halves hold the middle entry."""
        port, data = DPU.LUT_ACCESS_CFG, DPU.LUT_ACCESS_DATA
        writes = []
        for half, entries in enumerate((self.entries[:ENTRIES], self.entries[-ENTRIES:])):
            selection = port.lut_table_id.insert(port.lut_access_type.mask, half)
            writes.append((port.offset, selection))
            writes += [(data.offset, data.lut_access_data.insert(0, e)) for e in entries.tolist()]
        return tuple(writes)

    def results(self, dtype: np.dtype[Any]) -> Array:
        """What the NPU makes of every integer of a type, from the lowest up. It rounds down."""
        limits = np.iinfo(dtype)
        indices = np.rint(np.arange(limits.min, limits.max + 1) * self.multiplier / 2**self.shift)
        results: Array = np.floor(np.interp(indices, _INDICES, self.entries)).astype(dtype)
        return results


def _entries(values: Any, low: int = -TOP - 1, high: int = TOP) -> Array:
    entries: Array = np.clip(np.rint(values), low, high).astype(np.int16)
    return entries


def integer_table(function: Function, dtype: np.dtype[Any]) -> Table:
    """Every int8 falls on an entry, so any function of one is exact. 64 int16s share a segment."""
    limits = np.iinfo(dtype)
    multiplier, shift = 1 << 14, 8 if limits.bits == 8 else 15
    inputs = np.clip(_INDICES * 2**shift / multiplier, limits.min, limits.max + 1)
    return Table(_entries(function(inputs), limits.min, limits.max), multiplier, 0, shift)


def _multiplier(width: float) -> float:
    """A large fp16 with which a domain ends on an entry, so that no segment cuts the corner."""
    limits = np.finfo(np.float16)
    fraction, exponent = math.frexp(min(2 * REACH / width, float(limits.max)))
    bits = limits.nmant + 1
    candidates = np.ldexp(math.floor(fraction * 2**bits) - np.arange(256.0), exponent - bits)
    segments = candidates * width / (1 << INDEX_SELECT)
    misses = np.maximum(np.abs(segments - np.rint(segments)), 2.0**-INDEX_SELECT / 2)
    return float(candidates[misses.argmin()])


def float_table(
    function: Function, low: float, high: float, unit: float | None = None, slope: int = 0
) -> Table:
    """A function over [low, high]. The default unit is the finest power of two that holds it."""
    multiplier = _multiplier(high - low)
    offset = float(np.float32(-REACH - multiplier * low))
    values = function(np.clip((_INDICES - offset) / multiplier, low, high))
    unit = unit or 2.0 ** math.frexp(np.abs(values).max() / TOP)[1]
    return Table(_entries(values / unit), multiplier, offset, unit=unit, slope=slope)
