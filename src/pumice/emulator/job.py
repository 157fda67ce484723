"""A job on one core: the starts of the PC that make it up, and the memory that it touches."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pumice.driver.abi import CACHE_LINE
from pumice.emulator.cache import lines_of
from pumice.emulator.fast_path import Memo
from pumice.emulator.faults import Fate
from pumice.emulator.iommu import BufferObject, Window
from pumice.emulator.kernel import IoctlError, Kernel
from pumice.emulator.npu.core import Core, Executed, Fault
from pumice.host.call import Call
from pumice.host.types import ATOM, Array
from pumice.isa.geometry import view, workload
from pumice.isa.task import Task


class Start(NamedTuple):
    """What a kernel writes to the PC: the first task's address and amount, and a count of tasks."""

    address: int
    amount: int
    tasks: int


class Access(NamedTuple):
    buffer: BufferObject
    offset: int
    size: int
    write: bool


class Job(ABC):
    """It is also the core's `Memory`. Each driver adds how it starts tasks and what ends them."""

    pingpong = True
    time_limit = float("inf")
    """In modelled seconds."""

    def __init__(self, kernel: Kernel, window: Window, core: int, fate: Fate | None) -> None:
        self.kernel = kernel
        self.window = window
        self.core = core
        self.fate = fate
        self.head_start = kernel.faults.head_start
        self.abandoned = False
        """Whether a wait for it has failed, after which its operands may change."""
        self.group: list[Job] = []
        """The parts of a job for several cores, which start together."""
        self.steps: Iterator[None] | None = None
        self.done = False
        self.failure: IoctlError | None = None
        self.tasks = self.macs = 0
        self.seconds = 0.0
        self.accesses: list[Access] = []
        self.late_writes: list[tuple[BufferObject, Array]] = []
        """The lines that the CPU wrote back while this was in flight."""
        self.replayable = kernel.memoizes and fate is None
        self.watches: list[tuple[int, bytes]] = []
        self.calls: list[Call] = []

    @abstractmethod
    def starts(self) -> Iterator[Start]:
        """Is read as the job runs."""

    @abstractmethod
    def check(self, executed: Executed, *, last: bool) -> None:
        """Judges a task that has run. The kernel awaits an interrupt from the last of a start."""

    @abstractmethod
    def overran(self) -> IoctlError:
        """The failure of a job that passes its time limit."""

    def uses(self, buffer: BufferObject) -> bool:
        """Whether the job is known to need a buffer."""
        return any(access.buffer is buffer for access in self.accesses)

    def resolve(self, iova: int, size: int, *, write: bool) -> int:
        buffer = self.window.find(iova)
        if buffer is None or iova + size > buffer.iova + buffer.size:
            where = f"past the end of {buffer}" if buffer else "where nothing is mapped"
            verb = "writes" if write else "reads"
            raise Fault(f"the NPU {verb} {size} bytes at {iova:#x}, {where}")
        offset = iova - buffer.iova
        self.accesses.append(Access(buffer, offset, size, write))
        return buffer.device_address + offset

    def run(self, core: Core, busy_cores: int) -> Iterator[None]:
        """Yields between tasks."""
        core.begin_job(self.pingpong)
        for start in self.starts():
            for count, executed in enumerate(core.start(self, *start), 1):
                self._account(executed, busy_cores)
                self.check(executed, last=count == start.tasks)
                if self.seconds > self.time_limit:
                    raise self.overran()
                yield

    def _account(self, executed: Executed, busy_cores: int) -> None:
        self.tasks += 1
        self.macs += workload(executed.task).macs
        self.seconds += self.kernel.settings.clock(executed.task, busy_cores)
        corrupt = self.kernel.faults.corrupt
        if corrupt and corrupt(executed.task):
            self._spoil(executed.task)
        self.replayable = self.replayable and executed.replayable and not corrupt
        if self.replayable:
            self.watch(*self._locate(executed.fetched.iova), executed.fetched.size)
            self.calls += executed.calls

    def _locate(self, iova: int) -> tuple[BufferObject, int]:
        buffer = self.window.find(iova)
        assert buffer, "the core has reached this address"
        return buffer, iova - buffer.iova

    def _spoil(self, task: Task) -> None:
        """Changes every byte that a task has written."""
        output = view(task).output
        buffer, offset = self._locate(output.span(task).iova)
        atoms = output.offsets().reshape(-1, 1) - output.low + offset
        buffer.device[atoms + np.arange(ATOM)] += np.uint8(0x11)

    def watch(self, buffer: BufferObject, offset: int, size: int) -> None:
        """Makes the job's memo depend on some bytes."""
        seen = buffer.device[offset : offset + size].tobytes()
        self.watches.append((buffer.device_address + offset, seen))

    def settle_caches(self) -> None:
        """Checks what the job touched against the CPU's cache, once it has stopped."""
        complaints = []
        for buffer, lines, write in _merged(self.accesses):
            assert buffer.cache
            dirty = (buffer.cache.note_device_write if write else buffer.cache.dirty)(lines)
            cause = "has not written back, so " + (
                "they can overwrite the result" if write else "the NPU sees older bytes"
            )
            for late_buffer, late in self.late_writes:
                if late_buffer is buffer and not dirty.size:
                    dirty = late[(lines.start <= late) & (late < lines.stop)]
                    cause = "wrote back while the job was in flight"
            if dirty.size and (write or not self.abandoned):
                complaints.append(
                    f"a job on core {self.core} {'writes' if write else 'reads'} {dirty.size} "
                    f"cache lines from {buffer.iova + dirty[0] * CACHE_LINE:#x} in {buffer} "
                    f"that the CPU {cause}: sync them before the submit"
                )
        for complaint in complaints:
            self.kernel.flag(complaint, errno.EIO)


def _merged(accesses: list[Access]) -> list[tuple[BufferObject, slice, bool]]:
    """The cached lines touched, each once for reading and once for writing at most."""
    runs: list[tuple[BufferObject, slice, bool]] = []
    cached = {access for access in accesses if access.buffer.cache}
    for buffer, offset, size, write in sorted(cached, key=_position):
        lines = lines_of(offset, size)
        if runs and runs[-1][::2] == (buffer, write) and lines.start <= runs[-1][1].stop:
            previous = runs.pop()[1]
            lines = slice(previous.start, max(previous.stop, lines.stop))
        runs.append((buffer, lines, write))
    return runs


def _position(access: Access) -> tuple[bool, int, int]:
    return access.write, access.buffer.number, access.offset


def memo_of(jobs: list[Job], owners: list[object], **numbers: int) -> Memo | None:
    """How to repeat jobs that have run in order on one core, if that is possible."""
    if not jobs or not all(job.done and job.replayable and not job.failure for job in jobs):
        return None
    return Memo(
        {*owners, *(access.buffer for job in jobs for access in job.accesses)},
        [watch for job in jobs for watch in job.watches],
        [call for job in jobs for call in job.calls],
        core=jobs[0].core,
        tasks=sum(job.tasks for job in jobs),
        macs=sum(job.macs for job in jobs),
        nanoseconds=sum(round(job.seconds * 1e9) for job in jobs),
        **numbers,
    )
