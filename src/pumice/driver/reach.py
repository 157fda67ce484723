"""Which buffers a job's tasks touch, and where a job may be cut.

Neither kernel looks at an address. A stray one hangs the NPU, or on rknpu, where every process
shares one window, lands in someone else's memory.
"""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pumice.driver import abi
from pumice.driver.arena import Placed
from pumice.errors import HazardError
from pumice.host.sizes import round_up
from pumice.host.types import ATOM
from pumice.isa.geometry import view
from pumice.isa.layout import Layout, Range
from pumice.isa.registers import CNA
from pumice.isa.task import Task


class Run(NamedTuple):
    """Tasks whose last one alone touches the atom at IOVA `witness`, which it writes."""

    tasks: list[Task]
    witness: int


class Reach:
    """A job's tasks and buffers. Raises `HazardError` if a task strays from them."""

    def __init__(self, tasks: Sequence[Task], reads: list[Placed], writes: list[Placed]) -> None:
        if not tasks:
            raise ValueError("a job needs at least one task")
        self.tasks, self.reads, self.writes = tasks, reads, writes
        self.views = [view(task) for task in tasks]
        self._buffers = sorted({*reads, *writes}, key=lambda buffer: buffer.iova)
        self._starts = [buffer.iova for buffer in self._buffers]
        self._ends = [b.iova + round_up(b.size, abi.CACHE_LINE) for b in self._buffers]
        written = set(writes)
        for index, (task, seen) in enumerate(zip(tasks, self.views, strict=True)):
            for layout in seen.reads:
                if self._find(layout.span(task)) is None:
                    raise _stray(index, task, layout, "reads")
            if self._find(seen.output.span(task)) not in written:
                raise _stray(index, task, seen.output, "writes")

    def holder(self, iova: int) -> Placed:
        """The buffer at an address that a task touches."""
        return self._buffers[bisect(self._starts, iova) - 1]

    def part(self, start: int, end: int) -> list[Task]:
        """Some of the tasks as a job of their own.

        Another program may use the core between two jobs, so a later part fetches again the
        operand and the lookup table that the tasks before it left in the core.
        """
        tasks = list(self.tasks[start:end])
        views = self.views[start:end]
        if not start:
            return tasks
        for index, seen in enumerate(views):
            if seen.conv:
                tasks[index] = tasks[index].copy()
                tasks[index].set(CNA.CBUF_CON0, data_reuse=0, weight_reuse=0)
                break
        for index, seen in enumerate(views):
            if tasks[index].table_writes:
                break
            if seen.ew.looks_up:
                loads = (task.table_writes for task in reversed(self.tasks[:start]))
                tasks[index] = tasks[index].copy()
                tasks[index].table_writes = next(filter(None, loads), ())
                break
        return tasks

    def witnessed_runs(self) -> list[Run]:
        """The fewest runs in which a mark can show that the last task ran.

        A mark that an earlier task overwrites proves nothing, and one that a task reads spoils it.
        """
        runs = []
        end = len(self.tasks)
        while end:
            start = end - 1
            task, seen = self.tasks[start], self.views[start]
            witness = _last_atom(task, seen.output)
            if any(_touches(task, layout, witness) for layout in seen.reads):
                raise HazardError(
                    f"task {start} works in place and would end a job, so nothing could show "
                    "whether rocket ran it: give it an output of its own"
                )
            while start and not self._uses(start - 1, witness):
                start -= 1
            runs.append(Run(self.part(start, end), witness))
            end = start
        return runs[::-1]

    def _uses(self, index: int, atom: int) -> bool:
        task, seen = self.tasks[index], self.views[index]
        layouts = [seen.output, *seen.reads]
        if seen.conv:  # a reused operand is fetched after all if the task comes to open a run
            layouts += [seen.conv.features] * seen.conv.reuses_features
            layouts += [seen.conv.weights] * seen.conv.reuses_weights
        return any(_touches(task, layout, atom) for layout in layouts)

    def _find(self, span: Range) -> Placed | None:
        index = bisect(self._starts, span.iova) - 1
        return self._buffers[index] if index >= 0 and span.end <= self._ends[index] else None


def _last_atom(task: Task, layout: Layout) -> int:
    rows, surfaces = layout.rows, layout.surfaces
    last = rows.offset(rows.length - 1) + surfaces.offset(surfaces.length - 1)
    return task[layout.address] + last


def _touches(task: Task, layout: Layout, atom: int) -> bool:
    if not layout.span(task).overlaps(Range(atom, ATOM)):
        return False
    row_offsets = atom - task[layout.address] - layout.surfaces.offsets()
    return bool(np.isin(row_offsets, layout.rows.offsets()).any())


def _stray(index: int, task: Task, layout: Layout, verb: str) -> HazardError:
    span = layout.span(task)
    return HazardError(
        f"task {index} {verb} {span.size} bytes at {span.iova:#x} through {layout.address.name}, "
        f"outside every buffer that its job {verb}: a board would hang or corrupt other memory"
    )
