"""Runs a trace through a kernel driver, emulated or real, and checks its results.

A real kernel chooses its own addresses, so each task's are moved as its words are written. Before
that the trace runs on the emulator, which stops at anything that is known to hang a board.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pumice.board.replay.ports import Mapped, RknpuSubmitter, RocketSubmitter, Submitter
from pumice.driver import abi
from pumice.driver.discovery import Node, find_node
from pumice.driver.lock import run_locked
from pumice.driver.port import System
from pumice.emulator.machine import Machine
from pumice.errors import DeviceError, HazardError, PumiceError
from pumice.host.sizes import round_up
from pumice.host.types import Array
from pumice.isa.geometry import ADDRESSES, footprint, view
from pumice.isa.program import Edit, Fetched, Program, relocate
from pumice.isa.rules import scope
from pumice.isa.trace import Checks, Submit, Trace, merged

_CHAINING_ROCKET = (1, 1, 0)


@dataclass
class Outcome:
    """How a trace's runs went. `failure` is the first thing that went wrong, if anything did."""

    runs: int = 0
    failed_runs: int = 0
    checked: int = 0
    wrong: int = 0
    largest_error: float = 0.0
    failure: str | None = None
    warnings: list[str] = field(default_factory=list)


def replay(
    trace: Trace,
    board: System | None = None,
    *,
    edits: Sequence[Edit] = (),
    repeat: int = 1,
    unsafe: bool = False,
) -> Outcome:
    """Runs a trace `repeat` times, on a board or else on the emulator, with fresh memory each time.

    A board only gets a trace that the emulator runs to its end, unless `unsafe` is set.
    """
    outcome = Outcome()
    try:
        _require_written(trace, edits)
        for number, submit in enumerate(trace.submits):
            _require_split(number, submit)
            _require_flags(number, submit)
        machine = Machine(_emulated_driver(trace), foreign=True, warn=outcome.warnings.append)
        system = board or machine
        node = _node(trace, system)
        if board and not unsafe:
            _rehearse(trace, machine, edits)
        for _ in range(repeat):
            wrong_before = outcome.wrong
            _run(trace, system, node, edits, outcome, None if board else machine.place_next)
            outcome.runs += 1
            outcome.failed_runs += outcome.wrong > wrong_before
        if not outcome.checked:
            outcome.failure = "it runs, but holds no results to check"
    except (PumiceError, OSError) as error:
        # The emulated kernel logs its refusals too.
        outcome.warnings[:] = [line for line in outcome.warnings if line not in str(error)]
        outcome.failure = outcome.failure or str(error)
    return outcome


def _emulated_driver(trace: Trace) -> str:
    chained = any(job.chained for submit in trace.submits for job in submit.jobs)
    return "rocket-patched" if trace.abi == "rocket" and chained else trace.abi


def _node(trace: Trace, system: System) -> Node:
    node = find_node(system)
    if node.driver != trace.abi:
        raise DeviceError(f"it is a program for {trace.abi}, and this NPU runs under {node}")
    if _emulated_driver(trace) == "rocket-patched" and node.version < _CHAINING_ROCKET:
        raise DeviceError(f"its chained jobs need a patched rocket, and this is the stock {node}")
    return node


def _require_written(trace: Trace, edits: Sequence[Edit]) -> None:
    if not edits:
        return
    program = Program(trace, edits)
    tasks = (fetched.task for submit in trace.submits for fetched in program.advance(submit))
    written = {offset for task in tasks for offset in task.order}
    for edited, _ in edits:
        if edited.offset not in written:
            raise PumiceError(f"no task writes the register of {edited.name}, so it can't be set")


def _require_split(number: int, submit: Submit) -> None:
    """An rknpu submit is replayed job by job, so those must be what its ioctl would start."""
    if submit.abi != "rknpu":
        return
    counts = dict(enumerate(count for _, count in submit.subcore_task))
    started = {
        core: counts.get(slot) for core, slot in abi.SUBCORE_SLOTS.get(submit.core_mask, {}).items()
    }
    listed = {job.core: len(job.tasks) for job in submit.jobs}
    if submit.core_mask == 0:  # the kernel picks one core, and reads that core's slot
        agrees = len(listed) == 1 and set(listed.values()) <= set(counts.values())
    else:
        agrees = started == listed
    if not (agrees and submit.task_number and submit.flags & abi.JobFlag.PC):
        raise PumiceError(
            f"the ioctl of submit {number} would not start its jobs: flags {submit.flags:#x}, "
            f"core_mask {submit.core_mask}, task_number {submit.task_number} and "
            f"subcore_task {submit.subcore_task}, for these tasks by core: {listed}"
        )


def _require_flags(number: int, submit: Submit) -> None:
    """A rocket job's flags are made from `chained`, so the trace's own may say nothing else."""
    for job in submit.jobs if submit.abi == "rocket" else ():
        if job.flags not in (0, abi.RocketJobFlag.BATCHED * job.chained):
            raise PumiceError(
                f"a job of submit {number} has flags {job.flags:#x}, and rocket knows only 0x1, "
                "on a chained job"
            )


def _rehearse(trace: Trace, machine: Machine, edits: Sequence[Edit]) -> None:
    try:
        _run(trace, machine, find_node(machine), edits, Outcome(), machine.place_next)
    except PumiceError as error:
        cure = "--unsafe runs it all the same, and the board may then need a power cycle"
        raise HazardError(f"kept from the board: {error}. {cure}") from None


def _run(
    trace: Trace,
    system: System,
    node: Node,
    edits: Sequence[Edit],
    outcome: Outcome,
    place: Callable[[int], None] | None,
) -> None:
    with ExitStack() as cleanup:
        port = cleanup.enter_context(closing(system.open(node.path)))
        kind = RknpuSubmitter if node.driver == "rknpu" else RocketSubmitter
        submitter = kind(port, node.version, cleanup)
        memory = _Memory(trace, submitter, place)
        program = Program(trace, edits)
        batches = [_by_submit(checks, len(trace.submits)) for checks in trace.checks]
        for number, submit in enumerate(trace.submits):
            # Someone else's program may hang, and take the jobs beside it down.
            run_locked(port, partial(_submit, submit, program, memory, submitter), alone=True)
            for checks, indices in zip(trace.checks, batches, strict=True):
                _compare(checks, indices[number], memory, outcome)


class _Memory:
    """A buffer for each run of pages that a trace maps. `place` asks for its own address."""

    def __init__(
        self, trace: Trace, submitter: Submitter, place: Callable[[int], None] | None
    ) -> None:
        pages = [(iova - iova % abi.PAGE, iova % abi.PAGE + size) for iova, size in trace.regions]
        runs = merged([(iova, round_up(size, abi.PAGE)) for iova, size in pages])
        if not place:
            # rocket's first buffer is at 0, which as a link means none.
            submitter.allocate(abi.PAGE)
        self._starts = np.array([iova for iova, _ in runs], np.int64)
        self._buffers = []
        for iova, size in runs:
            if place:
                place(iova)
            self._buffers.append(submitter.allocate(size))

    def find(self, iova: int) -> tuple[Mapped, int] | None:
        index = int(np.searchsorted(self._starts, iova, side="right")) - 1
        offset = iova - int(self._starts[index])
        buffer = self._buffers[index]
        return (buffer, offset) if 0 <= offset < buffer.data.size else None

    def moved(self, iova: int) -> int:
        """An address outside the regions belongs to an idle unit, and stays as it is."""
        found = self.find(iova)
        return found[0].iova + found[1] if found else iova

    def write(self, iova: int, data: Array) -> Mapped:
        found = self.find(iova)
        assert found, "the trace's reader and the walk over its tasks have checked the range"
        buffer, offset = found
        buffer.data[offset : offset + data.size] = data
        return buffer

    def gather(self, iovas: Array, size: int) -> Array:
        """`size` bytes from each address."""
        owners = np.searchsorted(self._starts, iovas, side="right") - 1
        result = np.empty((iovas.size, size), np.uint8)
        for owner in np.unique(owners):
            chosen = owners == owner
            offsets = iovas[chosen] - self._starts[owner]
            result[chosen] = self._buffers[owner].data[offsets[:, None] + np.arange(size)]
        return result


def _submit(submit: Submit, program: Program, memory: _Memory, submitter: Submitter) -> None:
    written = {memory.write(iova, data) for iova, data in submit.writes if data.size}
    touched = set()
    for fetched in program.advance(submit):
        _require_in_reach(fetched, program)
        words = relocate(fetched.words.copy(), memory.moved)
        written.add(memory.write(fetched.iova, words.view(np.uint8)))
        named = (fetched.iova, fetched.iova + fetched.words.nbytes)
        places = map(memory.find, (*named, *(fetched.task[address] for address in ADDRESSES)))
        touched |= {place[0] for place in places if place}
    for buffer in written:
        submitter.flush(buffer)
    jobs = [
        replace(job, tasks=[replace(task, regcmd=memory.moved(task.regcmd)) for task in job.tasks])
        for job in submit.jobs
    ]
    submitter.run(submit, jobs, touched)


def _require_in_reach(fetched: Fetched, program: Program) -> None:
    """An address that isn't moved could land in another process's memory, so this always holds."""
    seen = view(fetched.task)
    unsupported = scope.kinds.check(seen, fetched.task, fetched.position)
    touched = footprint(fetched.task)
    for span in (*touched.reads, *touched.writes):
        known = span._replace(size=1) if unsupported else span
        program.require_mapped(known, fetched.position)


def _by_submit(checks: Checks, submits: int) -> list[Array]:
    order = np.argsort(checks.submit, kind="stable")
    return np.split(order, np.cumsum(np.bincount(checks.submit, minlength=submits))[:-1])


def _compare(checks: Checks, indices: Array, memory: _Memory, outcome: Outcome) -> None:
    if not indices.size:
        return
    iovas, dtype = checks.iova[indices].astype(np.int64), checks.expected.dtype
    with np.errstate(invalid="ignore", over="ignore"):
        got = memory.gather(iovas, dtype.itemsize).view(dtype).ravel().astype(np.float64)
        expected = checks.expected[indices].astype(np.float64)
        error = np.where(got == expected, 0, np.abs(got - expected))
        allowed = np.fmax(checks.atol, checks.rtol * np.abs(expected))
    finite = np.isfinite(error)
    wrong = np.flatnonzero(~finite | (error > allowed))
    outcome.checked += indices.size
    outcome.wrong += wrong.size
    outcome.largest_error = max(outcome.largest_error, float(error[finite].max(initial=0)))
    if wrong.size and not outcome.failure:
        first = wrong[0]
        outcome.failure = (
            f"{wrong.size} of the {indices.size} values after submit {checks.submit[indices[0]]} "
            f"are wrong: at {iovas[first]:#x} it has {got[first]:.9g}, not {expected[first]:.9g}"
        )
