"""A core's lookup table: LE for negative indices and LO for the rest, 513 entries each."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pumice.host.types import Array
from pumice.isa.registers import DPU
from pumice.isa.task import Task

ENTRIES = 513
INDEX_SELECT = 5
"""Entries are 2**5 apart in all programs but one that are known to run."""
REACH = (ENTRIES - 1) << INDEX_SELECT
"""The tables span the indices -REACH to REACH."""


@dataclass(frozen=True, eq=False)
class Table:
    """What the tables hold, as [LE or LO, entry], and which entries were ever written."""

    entries: Array
    written: Array
    overrun: bool = False

    @property
    def complete(self) -> bool:
        return bool(self.written.all())


EMPTY = Table(np.zeros((2, ENTRIES), np.int16), np.zeros((2, ENTRIES), bool))


@lru_cache(maxsize=64)
def after(table: Table, writes: tuple[tuple[int, int], ...]) -> Table:
    """The table once a task's `table_writes` are done. The address steps by itself."""
    entries, written = table.entries.copy(), table.written.copy()
    port = DPU.LUT_ACCESS_CFG
    writing = half = address = 0
    overrun = False
    for offset, value in writes:
        if offset == port.offset:
            writing = port.lut_access_type.extract(value)
            half, address = port.lut_table_id.extract(value), port.lut_addr.extract(value)
        elif writing and address >= ENTRIES:
            overrun = True
        elif writing:
            entries.view(np.uint16)[half, address] = value & 0xFFFF
            written[half, address] = True
            address += 1
    return Table(entries, written, overrun)


def slopes(task: Task) -> tuple[float, float]:
    """The change in value for each step of the index, below the tables and above them."""
    below = task.signed(DPU.LUT_LE_SLOPE_SCALE.lut_le_slope_uflow_scale)
    above = task.signed(DPU.LUT_LO_SLOPE_SCALE.lut_lo_slope_oflow_scale)
    return (
        below / (1 << task[DPU.LUT_LE_SLOPE_SHIFT.lut_le_slope_uflow_shift]),
        above / (1 << task[DPU.LUT_LO_SLOPE_SHIFT.lut_lo_slope_oflow_shift]),
    )
