"""Lookup tables in closed form.

The BN stage turns an input x into the index u = (x * multiplier + offset) / 2**shift. The table has
an entry at every 32nd index from -16384 to 16384, and the NPU interpolates between them. So each
entry is the function at the x that gives its index, and nothing needs calibrating.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pumice.compiler.tasks import gains
from pumice.compiler.tasks.gains import ONE, Gain
from pumice.host.types import Array
from pumice.isa.lut import ENTRIES, INDEX_SELECT, REACH
from pumice.isa.registers import DPU

Function = Callable[[Array], Any]

TOP = 2**15 - 1
"""The largest entry."""

MINUS_EXP = 14
STEP = 2.0**-MINUS_EXP
"""An fp16 lookup writes each entry times this."""

INDICES = np.arange(-REACH, REACH + 1, 1 << INDEX_SELECT)
"""The index of each entry."""

_SUMS_STEPS = 128  # entries of a table of sums for each step of its int8 result


def sigmoid(x: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(x / 2)
    return result


def normal_cdf(x: Array) -> Array:
    values = [0.5 * math.erfc(-value / math.sqrt(2)) for value in x.ravel().tolist()]
    return np.reshape(values, x.shape)


GATES = {"silu": sigmoid, "gelu": normal_cdf}
"""Each of these activations is x times its gate."""


@dataclass(frozen=True, eq=False)
class Table:
    """A float entry stands for that many of `unit`. An integer one is multiplied by `gain`."""

    entries: Array
    multiplier: float
    offset: float = 0
    shift: int = 0
    unit: float = 1
    gain: Gain = ONE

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

    def at(self, indices: Array) -> Array:
        """The interpolated entries, rounded down as the NPU rounds them."""
        values: Array = np.floor(np.interp(indices, INDICES, self.entries))
        return values

    @property
    def least_resolved(self) -> float:
        """From this many steps up, a result is within 1 part in 64.

        Rounding the index costs half of its step, and entries and interpolation 1.5 steps more.
        """
        entries = self.entries.astype(np.float64)
        needed = 64 * (1.5 + np.abs(np.diff(entries)) / (2 << INDEX_SELECT))
        smaller_end = np.minimum(np.abs(entries[1:]), np.abs(entries[:-1]))
        return float(needed[smaller_end < needed].max(initial=0))

    def raised(self, by: int) -> "Table":
        """The same table with `by` added to each entry, and none left below 1.

        Boards are reported to turn an fp16 lookup that comes to zero into a large spike.
        """
        return replace(self, entries=_entries(np.maximum(self.entries, 0.0) + by, low=1))

    def negated(self) -> "Table":
        return replace(self, entries=_entries(-1.0 * self.entries))


def _entries(values: Any, low: int = -TOP - 1, high: int = TOP) -> Array:
    entries: Array = np.clip(np.rint(values), low, high).astype(np.int16)
    return entries


def integer_table(function: Function, dtype: np.dtype[Any]) -> Table:
    """Every int8 falls on an entry, so any function of one is exact. 64 int16s share a segment."""
    limits = np.iinfo(dtype)
    multiplier, shift = 1 << 14, 8 if limits.bits == 8 else 15
    inputs = np.clip(INDICES * 2**shift / multiplier, limits.min, limits.max + 1)
    return Table(_entries(function(inputs), limits.min, limits.max), multiplier, 0, shift)


def steps_table(codes: Array, zero_point: int) -> Table:
    """A new code for each int8 code, from a value in steps that is yet to saturate."""
    steps = INDICES >> INDEX_SELECT
    entries = codes[(steps + zero_point + 128).clip(0, 255)]
    return Table(_entries(entries), 1 << 14, shift=14 - INDEX_SELECT)


def _multiplier(width: float) -> float:
    """A large fp16 with which a domain ends on an entry, so that no segment cuts the corner."""
    limits = np.finfo(np.float16)
    fraction, exponent = math.frexp(min(2 * REACH / width, float(limits.max)))
    bits = limits.nmant + 1
    candidates = np.ldexp(math.floor(fraction * 2**bits) - np.arange(256.0), exponent - bits)
    segments = candidates * width / (1 << INDEX_SELECT)
    misses = np.maximum(np.abs(segments - np.rint(segments)), 2.0**-INDEX_SELECT / 2)
    return float(candidates[misses.argmin()])


def float_table(function: Function, low: float, high: float, unit: float | None = None) -> Table:
    """A function over [low, high]. The default unit is the finest power of two that holds it."""
    multiplier = _multiplier(high - low)
    offset = float(np.float32(-REACH - multiplier * low))
    values = function(np.clip((INDICES - offset) / multiplier, low, high))
    unit = unit or 2.0 ** math.frexp(np.abs(values).max() / TOP)[1]
    return Table(_entries(values / unit), multiplier, offset, unit=unit)


def worst_miss(table: Table, function: Function, low: float, high: float) -> tuple[float, float]:
    """Where a float table is furthest from its function, and by what share of the value there.

    Near a zero of the function, its upper quartile stands in for the value.
    """
    x = np.linspace(low, high, 16 * (len(INDICES) - 1) + 1)
    exact = function(x)
    found = table.unit * np.interp(x * table.multiplier + table.offset, INDICES, table.entries)
    typical = np.quantile(np.abs(exact[exact != 0]), 0.75) if exact.any() else 1
    misses = np.abs(found - exact) / np.maximum(np.abs(exact), typical)
    return float(x[misses.argmax()]), float(misses.max())


def sums_table(name: str, in_scale: float, out_scale: float) -> Table:
    """SiLU or GELU from a product's int32 sums to int8, within one step of the exact result.

    Its indices span the inputs up to where the result saturates, and down to where it is zero.
    """

    def steps(x: Array) -> Array:
        result: Array = x * GATES[name](x) / out_scale
        return result

    reach = max(2, 132 * out_scale)
    while steps(np.array([-reach]))[0] < -1 / 4 or steps(np.array([reach]))[0] < 127:
        reach *= 1.25
    if not gains.SMALLEST <= REACH * in_scale / reach <= gains.LARGEST:
        raise ValueError(f"{name}: in_scale is out of the NPU's range for this out_scale")
    multiplier, shift = Gain.of(REACH * in_scale / reach)
    spacing = in_scale * 2**shift / multiplier
    entries = _entries(_SUMS_STEPS * steps(INDICES * spacing))
    table = Table(entries, multiplier, shift=shift, gain=Gain.of(1 / _SUMS_STEPS))
    between = np.arange(-REACH, REACH, 8)
    found, exact = table.at(between) / _SUMS_STEPS, steps((between + 1 / 2) * spacing)
    if np.abs(found.clip(-128, 127) - exact.clip(-128, 127)).max() > 1 / 2:
        raise ValueError(
            f"{name}: one table can't follow the curve in steps of {out_scale:g}. "
            "Raise out_scale, or requantize the sums first"
        )
    return table
