"""Turns submits, and the memory around them, into a trace.

Each kernel object has a shadow: what a replay will hold there at this point. Of the atoms that a
submit reads, only those that differ from the shadow are stored, so weights are stored once and
results never. A trace has one address space, where a program may have several windows and reuse
addresses, so an object whose place is taken moves, and the commands that name it are rewritten.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pumice.driver.abi import WINDOW
from pumice.errors import TraceError
from pumice.host.sizes import ceil_div
from pumice.host.types import ATOM, Array, Precision
from pumice.isa import trace
from pumice.isa.geometry import ADDRESSES, view
from pumice.isa.groups import RegisterFile
from pumice.isa.layout import Layout, Range
from pumice.isa.program import relocate, walk_job
from pumice.isa.rules import scope
from pumice.isa.rules.table import BrokenProgram
from pumice.isa.task import Task
from pumice.isa.trace import Checks, Submit, Trace, Write

MOST_BYTES = 512 << 20
"""Of stored memory and checks together."""

_ARRAY_OVERHEAD = 8 << 10  # charged for each write, which keeps their number under the format's
_JOINED_GAP = 256  # atoms; one write across such a gap is smaller than two
_CHECK_OVERHEAD = 6  # an element's address and submit
_ONE_ATOM = np.dtype((np.void, ATOM))
# A board may sum in another order than the emulator, and then round the other way.
_RELATIVE_ERROR = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(eq=False)
class Mapped:
    """A kernel object as the CPU sees it. The rest is set when a recorded task first touches it."""

    iova: int
    data: Array
    traced_at: int | None = None
    shadow: Array = field(init=False)
    produced: Array = field(init=False)
    """The atoms that the tasks of the current submit have written so far."""

    @property
    def atoms(self) -> Array:
        return self.data.view(_ONE_ATOM)

    def traced(self, iova: Any) -> Any:
        """Where an address of this object is in the trace."""
        return iova if self.traced_at is None else iova - self.iova + self.traced_at


Finder = Callable[[int], Mapped | None]
"""Gives the object at an IOVA of the submitting file's window."""


class Output(NamedTuple):
    """The atoms of one object that a task writes, by number."""

    mapped: Mapped
    atoms: Array
    precision: Precision


class Capture:
    """A trace in the making. Past a limit its methods raise `TraceError`, and it stays valid."""

    def __init__(self) -> None:
        self.submits: list[Submit] = []
        self._regions: list[Range] = []
        self._checks: dict[np.dtype[Any], list[tuple[Array, Array, Array]]] = {}
        self._registers = [RegisterFile(bypassed=True) for _ in range(3)]
        self._bytes = self._tasks = 0

    def begin(self, submit: Submit, find: Finder) -> list[Output]:
        """Adds a submit that is about to be made, with its writes. Returns what it will write."""
        self._tasks += sum(len(job.tasks) for job in submit.jobs)
        _limit(self._tasks, trace.MOST_TASKS, "tasks")
        _limit(len(self.submits) + 1, trace.MOST_SUBMITS, "submits")
        tasks, fetches = self._decode(submit, find)
        changed: dict[Mapped, list[Array]] = {}
        outputs = []
        for task in tasks:
            reads, writes = self._accesses(task, find)
            for mapped, atoms in reads:
                atoms = atoms[~mapped.produced[atoms]]
                _store(changed, mapped, atoms, mapped.atoms[atoms])
            for output in writes:
                output.mapped.produced[output.atoms] = True
            outputs += writes

        def traced(iova: int) -> int:
            return int(holder.traced(iova)) if (holder := find(iova)) else iova

        for mapped, atoms in fetches:
            commands = relocate(mapped.atoms[atoms].view("<u8"), traced)
            _store(changed, mapped, atoms, commands.view(_ONE_ATOM))
        for listed in (listed for job in submit.jobs for listed in job.tasks):
            listed.regcmd = traced(listed.regcmd)
        submit.writes = [write for pair in changed.items() for write in _writes(*pair)]
        self._spend(sum(write.data.size + _ARRAY_OVERHEAD for write in submit.writes))
        self.submits.append(submit)
        return outputs

    def end(self, outputs: Sequence[Output], *, succeeded: bool) -> None:
        """Makes checks of the results, which the CPU must see by now."""
        for mapped, atoms, precision in reversed(outputs):
            atoms = atoms[mapped.produced[atoms]]  # of two tasks that wrote an atom, the later
            mapped.produced[atoms] = False
            if not succeeded:
                continue
            written = mapped.shadow[atoms] = mapped.atoms[atoms]
            values = written.view(precision.dtype)
            starts = mapped.traced(mapped.iova + ATOM * atoms)
            iova = np.add.outer(starts, np.arange(0, ATOM, values.itemsize)).ravel()
            if precision.is_float:  # nothing is within a tolerance of NaN or of infinity
                finite = np.isfinite(values)
                iova, values = iova[finite], values[finite]
            self._spend(values.nbytes + _CHECK_OVERHEAD * values.size)
            submit = np.full(values.size, len(self.submits) - 1, np.uint16)
            self._checks.setdefault(values.dtype, []).append((iova.astype("u4"), submit, values))

    def trace(self, about: dict[str, Any]) -> Trace:
        groups = []
        for dtype, parts in self._checks.items():
            iova, submit, expected = map(np.concatenate, zip(*parts, strict=True))
            rtol = _RELATIVE_ERROR.get(dtype.name, 0.0)
            largest = float(np.abs(expected).max(initial=0)) if rtol else 0.0
            atol = _RELATIVE_ERROR["float32"] * largest
            groups.append(Checks(iova, submit, expected, atol, rtol))
        return Trace([(iova, size) for iova, size in self._regions], self.submits, groups, about)

    def _decode(
        self, submit: Submit, find: Finder
    ) -> tuple[list[Task], list[tuple[Mapped, Array]]]:
        """The tasks, as far as a PC would get, and the atoms that it fetches."""
        tasks, fetches = [], []

        def read(iova: int, size: int) -> Array:
            mapped = find(iova)
            if mapped is None:
                raise LookupError
            start = iova - mapped.iova
            end = min(start + size, mapped.data.size)
            fetches.append((self._place(mapped), np.arange(start // ATOM, end // ATOM)))
            return mapped.data[start:end].copy()

        for job in submit.jobs:
            registers = self._registers[max(job.core, 0)]
            with suppress(BrokenProgram, LookupError):
                for _, decoded in walk_job(submit.abi, job, registers, read):
                    tasks.append(registers.run(decoded.task))
        return tasks, fetches

    def _accesses(
        self, task: Task, find: Finder
    ) -> tuple[list[tuple[Mapped, Array]], list[Output]]:
        """What a task reads and writes. Of a kind that isn't modelled, it may read all it names."""
        seen = view(task)
        if scope.kinds.check(seen, task):
            named = filter(None, (find(task[address]) for address in ADDRESSES))
            return [(self._place(each), np.arange(each.atoms.size)) for each in named], []
        reads = [found for layout in seen.reads for found in self._atoms(task, layout, find)]
        written = self._atoms(task, seen.output, find)
        return reads, [Output(*found, seen.output.precision) for found in written]

    def _atoms(self, task: Task, layout: Layout, find: Finder) -> list[tuple[Mapped, Array]]:
        """A matrix's atoms in its object. One that strays is left for a replay to report."""
        span = layout.span(task)
        mapped = find(span.iova)
        if mapped is None or span.end > mapped.iova + mapped.data.size:
            return []
        start = span.iova - mapped.iova
        if layout.nbytes >= layout.size:
            atoms = np.arange(start // ATOM, (start + span.size) // ATOM)
        else:
            atoms = np.unique((layout.offsets() + (start - layout.low)) // ATOM)
        return [(self._place(mapped), atoms)]

    def _place(self, mapped: Mapped) -> Mapped:
        """Gives an object its region in the trace: where it really is, if that is free."""
        if mapped.traced_at is not None:
            return mapped
        size = mapped.data.size
        held = sum(region.size for region in self._regions)
        _limit(held + size >> 20, (trace.MOST_MAPPED_BYTES >> 20) - 1, "MiB of buffers")
        _limit(len(self._regions) + 1, trace.MOST_REGIONS, "buffers")
        region = Range(mapped.iova, size)
        if any(map(region.overlaps, self._regions)):
            # The kernels fill the window from its ends, so this is the likeliest to stay free.
            region = Range(WINDOW // 4, size)
            for taken in sorted(self._regions):
                if region.overlaps(taken):
                    region = Range(taken.end, size)
            _limit(region.end, WINDOW, "bytes of addresses")
        self._regions.append(region)
        mapped.traced_at = region.iova
        mapped.shadow = np.zeros(size, np.uint8).view(_ONE_ATOM)
        mapped.produced = np.zeros(size // ATOM, bool)
        return mapped

    def _spend(self, size: int) -> None:
        self._bytes += size
        _limit(ceil_div(self._bytes, 1 << 20), MOST_BYTES >> 20, "MiB of inputs and results")


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise TraceError(f"a recording holds at most {most:,} {what}")


def _store(changed: dict[Mapped, list[Array]], mapped: Mapped, atoms: Array, now: Array) -> None:
    """Brings the shadow up to date, and notes which atoms that changes."""
    differs = (now.view("u8") != mapped.shadow[atoms].view("u8")).view("u2").astype(bool)
    if differs.any():
        mapped.shadow[atoms[differs]] = now[differs]
        changed.setdefault(mapped, []).append(atoms[differs])


def _writes(mapped: Mapped, changes: list[Array]) -> list[Write]:
    atoms = np.unique(np.concatenate(changes))
    writes = []
    for run in np.split(atoms, np.flatnonzero(np.diff(atoms) > _JOINED_GAP) + 1):
        first, last = int(run[0]), int(run[-1])
        data = mapped.shadow[first : last + 1].view(np.uint8).copy()
        writes.append(Write(mapped.traced(mapped.iova + ATOM * first), data))
    return writes
