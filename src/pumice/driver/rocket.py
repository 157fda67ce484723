"""Mainline's `rocket` driver: a file for each window, and whole-object syncs.

The kernel picks the core, and keeps a file on it while the file has work, so three files keep three
cores busy, and a zone is three more. It starts each task itself, and reports a cancelled job as
done: see sentinel.c.
"""

import ctypes
import errno
import mmap
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from pumice.driver import abi
from pumice.driver.arena import Arena, Placed, Pool
from pumice.driver.base import Job, Role, Span
from pumice.driver.kernel import Driver, sync_failure
from pumice.driver.port import Port
from pumice.driver.reach import Reach
from pumice.errors import FaultError
from pumice.host.call import Call, Counts
from pumice.host.sizes import round_up
from pumice.isa.encoding import length
from pumice.isa.verifier import require_safe

STOCK_MHZ = 200

_CORES = 3
_LARGEST_OBJECT = (1 << 31) - mmap.PAGESIZE  # the kernel holds a mapped length in a signed int
_COMMAND_ARENA = 128 << 10  # each new job cleans its whole arena
PATIENCE_NS = 20 * 10**9  # other programs' jobs may be ahead, each for up to 500 ms

SETTLE_SECONDS = 0.02
"""How long a file stays open after its last job; signals.c waits as long. A kernel thread drops a
job's buffers some time after its fence signals, and uses freed memory if their file has closed."""


Handles = ctypes.Array[ctypes.c_uint32]


def submit_request(
    jobs: Sequence[tuple[list[abi.RocketTask], int]], reads: Handles, writes: Handles
) -> abi.RocketSubmit:
    """A submit that keeps what it points at alive. A job is given as its tasks and its flags."""
    tasks = [(abi.RocketTask * len(its_tasks))(*its_tasks) for its_tasks, _ in jobs]
    listed = (abi.RocketJobExtended * len(jobs))()
    for job, its_tasks, (_, flags) in zip(listed, tasks, jobs, strict=True):
        job.tasks, job.task_count = ctypes.addressof(its_tasks), len(its_tasks)
        job.task_struct_size, job.flags = ctypes.sizeof(abi.RocketTask), flags
        job.in_bo_handles, job.in_bo_handle_count = ctypes.addressof(reads), len(reads)
        job.out_bo_handles, job.out_bo_handle_count = ctypes.addressof(writes), len(writes)
    submit = abi.RocketSubmit(
        jobs=ctypes.addressof(listed), job_count=len(jobs), job_struct_size=ctypes.sizeof(listed[0])
    )
    submit.pointees = (listed, tasks, reads, writes)
    return submit


class Rocket(Driver):
    name = "rocket"
    zones = 8  # 32 GiB, a board's most, even on one core

    def __init__(
        self, ports: Mapping[int, Port], open_file: Callable[[], Port], mhz: int, description: str
    ) -> None:
        """`ports` has the first file of each core, whose number is also that of its window."""
        self._fences: dict[int, Arena] = {}
        self._has_jobs = False
        super().__init__(list(ports.values()), tuple(ports), description)
        self.chained = False
        self.mhz = mhz
        self._open_file = open_file
        self._files = dict(ports)
        self._ceilings: Counter[int] = Counter()
        self._buffers: dict[int, Pool] = {}
        self._commands: dict[int, Pool] = {}
        try:
            for window in ports:
                self._furnish(window)
        except BaseException:
            self.close()
            raise

    def window(self, core: int, zone: int = 0) -> int:
        return core + _CORES * zone

    def flush(self, span: Span) -> list[Call]:
        buffer = self._checked(span)
        if not span.size:
            return []
        argument = abi.RocketFiniBo(handle=buffer.arena.handle)
        return [self._sync_step(buffer, abi.ROCKET_FINI_BO, argument, buffer.arena.size)]

    def _job(self, core: int, window: int, reach: Reach, results: Sequence[Span]) -> Job:
        runs = reach.witnessed_runs()
        for run in runs:
            require_safe(run.tasks, driver=self.name, pingpong=True)
        commands, stored = self._store([run.tasks for run in runs], window, linked=False)
        # What the CPU may touch is never left stale in its cache, so a mark can go there at once.
        visible = [buffer for buffer in reach.writes if buffer.role is not Role.INTERNAL]
        visible += [self._checked(span) for span in results if span.size]
        buffers = [*reach.reads, *reach.writes, commands]
        # A job that lists an object twice is dropped without an error.
        written = dict.fromkeys([*(buffer.arena for buffer in reach.writes), self._fences[window]])
        read = dict.fromkeys(b.arena for b in (*reach.reads, commands) if b.arena not in written)
        calls = []
        self._has_jobs = True
        for (part, atom), encoded in zip(runs, stored, strict=True):
            tasks = list(map(abi.RocketTask, encoded.addresses, map(length, part)))
            submit = submit_request([(tasks, 0)], _handles(read), _handles(written))
            calls.append(self._run(submit, len(part), reach.holder(atom), atom, visible, buffers))
        return Job(core, calls, buffers, commands)

    def _run(
        self,
        submit: abi.RocketSubmit,
        tasks: int,
        marked: Placed,
        atom: int,
        visible: list[Placed],
        keep: object,
    ) -> Call:
        """The step that marks `atom`, submits, waits, invalidates, and looks for the mark."""
        acquired = dict.fromkeys(buffer.arena for buffer in (marked, *visible))
        stale = marked.role is Role.INTERNAL
        call = self._step(
            "rocket_job",
            marked.arena.port,
            _job_failure,
            keep,
            submit=submit,
            handles=_handles(acquired),
            count=len(acquired),
            atom=marked.address + atom - marked.iova,
            stale=stale,
            seed=secrets.randbits(63),
            patience_ns=PATIENCE_NS,
        )
        synced = (1 + stale) * marked.arena.size + sum(arena.size for arena in acquired)
        call.counts = Counts(submits=1, tasks=tasks, bytes_synced=synced)
        return call

    def _zone(self, window: int) -> int:
        return window // _CORES

    def _furnish(self, window: int) -> None:
        """Makes a window ready for use. After a failure it can be called again."""
        if window not in self._files:
            self._files[window] = self._open_file()
            self._adopt(self._files[window])
        create = partial(self._create, window)
        self._buffers[window] = Pool(create, self._destroy)
        self._commands[window] = Pool(create, self._destroy, _COMMAND_ARENA, _COMMAND_ARENA)
        # The first object lands at 0, which in a link or an unset register means "none".
        if not any(arena.window == window for arena in self._arenas):
            create(abi.PAGE)
        # Every job lists this object as an output, so one wait on it drains the file.
        self._fences[window] = create(abi.PAGE)

    def _pool(self, window: int, role: Role) -> Pool:
        if window not in self._fences:
            self._furnish(window)
        return self._commands[window] if role is Role.COMMANDS else self._buffers[window]

    def _create(self, window: int, size: int) -> Arena:
        port, size = self._files[window], round_up(size, mmap.PAGESIZE)
        if size > _LARGEST_OBJECT:
            raise self._out_of_memory(size, "a buffer of rocket's is below 2 GiB")
        # Some releases don't notice when their own search for addresses fails.
        if self._ceilings[window] + size > abi.WINDOW and self._largest_gap(port) < size:
            raise self._window_full(size, window, "each core addresses 4 GiB")
        made = abi.RocketCreateBo(size=size)
        try:
            port.ioctl(abi.ROCKET_CREATE_BO, made)
        except OSError as error:
            raise self._allocation_error(size, window, error) from error
        self._ceilings[window] = max(self._ceilings[window], made.dma_address + size)
        arena = self._map(port, window, made.handle, made.dma_address, made.offset, size)
        with self._destroying_on_error(arena):
            self._write_back(arena, 0, size)
        return arena

    def _largest_gap(self, port: Port) -> int:
        taken = sorted((arena.iova, arena.size) for arena in self._arenas if arena.port is port)
        ends = [0, *(iova + size for iova, size in taken)]
        starts = [*(iova for iova, _ in taken), abi.WINDOW]
        return max(start - end for start, end in zip(starts, ends, strict=True))

    def _write_back(self, arena: Arena, offset: int, size: int) -> None:
        try:
            arena.port.ioctl(abi.ROCKET_FINI_BO, abi.RocketFiniBo(handle=arena.handle))
        except OSError as error:
            raise FaultError(sync_failure(-(error.errno or 0))) from error

    def _delete(self, port: Port, handle: int, obj_addr: int) -> None:
        port.ioctl(abi.DRM_GEM_CLOSE, abi.DrmGemClose(handle=handle))

    def _drain(self, port: Port) -> None:
        for fence in self._fences.values():
            if fence.port is port:
                wait = Call(
                    "rocket_drain", port=port.entry, handle=fence.handle, patience_ns=PATIENCE_NS
                )
                wait.explain = lambda result: port.diagnosis() or FaultError(_job_failure(result))
                wait.run()

    def _settle(self) -> None:
        if self._has_jobs and self.sleeps:
            time.sleep(SETTLE_SECONDS)


def _handles(arenas: Iterable[Arena]) -> Handles:
    handles = [arena.handle for arena in arenas]
    return (ctypes.c_uint32 * len(handles))(*handles)


def _job_failure(result: int) -> str:
    if result > 0:
        cause = (
            "never wrote its last result: the kernel dropped it, or cancelled it after "
            f"{abi.ROCKET_JOB_TIMEOUT_MS} ms"
        )
    elif result in (-errno.ETIMEDOUT, -errno.EBUSY):
        cause = f"is still unfinished after {PATIENCE_NS // 10**9} s"
    else:
        cause = f"failed ({os.strerror(-result)})"
    return f"a job on the NPU {cause}"
