"""The ioctls of mainline `rocket`, and the chained jobs of its out-of-tree patch."""

import ctypes
import errno
import struct
import time
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

from pumice.driver import abi
from pumice.emulator.drm import File, Handlers, Identity, Reply, handlers, mmap_offset, user_bytes
from pumice.emulator.faults import Fate
from pumice.emulator.iommu import BufferObject, Window
from pumice.emulator.job import Job, Start, memo_of
from pumice.emulator.kernel import IoctlError, Kernel
from pumice.emulator.npu.core import Executed
from pumice.emulator.scheduler import Scheduler
from pumice.host.sizes import round_up
from pumice.isa import encoding

_LARGEST_BUFFER = (1 << 31) - abi.PAGE
_NOT_YET = (errno.EINTR, errno.EBUSY)
_OOPS = ", which crashes a real kernel"


class RocketJob(Job):
    time_limit = abi.ROCKET_JOB_TIMEOUT_MS / 1000

    def __init__(
        self,
        file: "RocketFile",
        tasks: list[Start],
        inputs: list[BufferObject],
        outputs: list[BufferObject],
        *,
        chained: bool,
    ) -> None:
        super().__init__(file.kernel, file.window, 0, None)
        self._starts = [tasks[0]._replace(tasks=len(tasks))] if chained else tasks
        self._chained = chained
        self.head_start = min(self.head_start, len(tasks) - 1)  # or a cancellation would be none
        self.outputs = set(outputs)
        self.listed = {*inputs, *outputs}

    def uses(self, buffer: BufferObject) -> bool:
        return buffer in self.listed

    def starts(self) -> Iterator[Start]:
        return iter(self._starts)

    def resolve(self, iova: int, size: int, *, write: bool) -> int:
        address = super().resolve(iova, size, write=write)
        buffer = self.accesses[-1].buffer
        if buffer not in self.listed:
            self.kernel.flag(f"a job uses {buffer} without listing it, so nothing keeps it alive")
        elif write and buffer not in self.outputs:
            self.kernel.flag(f"a job writes {buffer}, listed as an input, so no wait covers it")
        return address

    def check(self, executed: Executed, *, last: bool) -> None:
        if executed.linked and not self._chained:
            cause = "a task's tail links to another, which can stall or corrupt an unchained job"
            if not self.kernel.settings.foreign:
                raise self.kernel.refusal(errno.ETIMEDOUT, cause)
            self.kernel.note(cause)  # Mesa's jobs are linked, and they are reported to work
        if last and not executed.interrupts & abi.INT_DPU:
            cause = (
                "NPU job timed out: a task ends in the PPU, and rocket waits only for the DPU. "
                "Its results are written, later tasks are dropped, and a board reports success"
            )
            self.seconds += self.time_limit
            if not self.kernel.settings.foreign:
                raise self.kernel.refusal(errno.ETIMEDOUT, cause)
            self.kernel.note(cause)
            raise IoctlError(errno.ETIMEDOUT)

    def overran(self) -> IoctlError:
        return self.kernel.refusal(
            errno.ETIMEDOUT,
            f"NPU job timed out: by the timing model it passes rocket's "
            f"{abi.ROCKET_JOB_TIMEOUT_MS} ms at task {self.tasks}, and a board reports success",
        )


class Rocket:
    """The driver's own state: the core that each open file takes when all are idle."""

    def __init__(self, kernel: Kernel, scheduler: Scheduler) -> None:
        self.kernel = kernel
        self.scheduler = scheduler
        self.homes = Counter(dict.fromkeys(range(kernel.settings.cores), 0))

    def open(self) -> File:
        home = min(self.homes, key=self.homes.__getitem__)
        self.homes[home] += 1
        return RocketFile(self, home)


class RocketFile(File):
    WAITS = frozenset({abi.number_of(abi.ROCKET_PREP_BO)})

    def __init__(self, driver: Rocket, home: int) -> None:
        settings = driver.kernel.settings
        identity = Identity("rocket", "rocket DRM", "0", settings.version)
        super().__init__(driver.kernel, driver.scheduler, identity)
        self.window = Window(0, settings.window_size, downward=False)
        self._driver = driver
        self._home = home
        self._patched = settings.driver == "rocket-patched"

    def close(self) -> None:
        self._driver.homes[self._home] -= not self.closed
        self.kernel.detour(self, False)
        super().close()

    def serve(self, request: int, argument: int) -> int:
        result = -errno.EIO
        try:
            result = super().serve(request, argument)
        finally:
            if request == abi.ROCKET_PREP_BO and result < 0 and -result not in _NOT_YET:
                for job in self.unwaited:
                    job.abandoned = True
        return result

    def _create(self, create: abi.RocketCreateBo) -> None:
        size = round_up(create.size, abi.PAGE)
        if not size:
            raise IoctlError(errno.EINVAL)
        if size > _LARGEST_BUFFER:
            cause = f"rocket holds a buffer's length in a signed int, too small for {size}"
            raise self.kernel.refusal(errno.ENOMEM, cause)
        iova = self.kernel.place(self.window, size, abi.PAGE)
        if iova is None and self.kernel.settings.window_size < abi.WINDOW:
            raise IoctlError(errno.ENOSPC)  # a caller can't know of a smaller window
        if iova is None:
            cause = f"the file's window has no room for {size} bytes, which rocket doesn't report"
            self.kernel.flag(cause, errno.ENOSPC)
        buffer = self.kernel.create(self.window, iova or 0, size, cached=True)
        if iova is not None:
            self.window.insert(buffer)
        create.handle = self.add_handle(buffer)
        create.dma_address, create.offset = buffer.iova, mmap_offset(buffer)

    def _to_sync(self, request: abi.RocketPrepBo | abi.RocketFiniBo) -> BufferObject:
        if request.reserved:
            raise IoctlError(errno.EINVAL)
        return self.buffer(request.handle)

    def _fini(self, request: abi.RocketFiniBo) -> Reply | None:
        buffer = self._to_sync(request)
        if self.skips_sync():
            return None
        self.write_back(buffer, 0, buffer.size)
        return self.sync_reply(buffer, buffer.size)

    def _prep(self, request: abi.RocketPrepBo) -> Reply | None:
        with self.kernel.lock:
            buffer = self._to_sync(request)
            if self.kernel.faults.take("interrupts"):
                raise IoctlError(errno.EINTR)
            if self.skips_sync():
                return None
            jobs = [job for job in self.unwaited if isinstance(job, RocketJob) and not job.done]
            writers = [job for job in jobs if buffer in job.outputs]
            if writers and self.kernel.faults.take("overdue_waits"):
                raise IoctlError(errno.ETIMEDOUT)
            expired = request.timeout_ns <= time.monotonic_ns()
            if writers and expired:
                self.scheduler.step()  # a caller that polls sees its job move on
                raise IoctlError(errno.EBUSY)
        self.scheduler.wait(writers)
        with self.kernel.lock:
            self.kernel.detour(self, any(not job.done for job in self.unwaited))
            self.report_unwaited()
            if any(job.fate is Fate.TIMEOUT for job in writers):
                raise IoctlError(errno.ETIMEDOUT)
            self.invalidate(buffer, 0, buffer.size)
            # The kernel passes on the time that was left, so success need not be 0.
            return self.sync_reply(buffer, buffer.size, result=1)

    def _submit(self, submit: abi.RocketSubmit) -> Reply:
        stride = submit.job_struct_size
        if submit.reserved or (submit.job_count and stride < ctypes.sizeof(abi.RocketJob)):
            raise IoctlError(errno.EINVAL)
        copied = (self._copy_job(submit.jobs + i * stride, stride) for i in range(submit.job_count))
        parsed = [self._parse(job) for job in copied]
        jobs: list[Job] = [job for job in parsed if job]
        self.kernel.counts["submits"] += 1
        for job in jobs:
            self._enqueue(job)
        waiting = [job for job in self.unwaited if not job.done]
        stalled = any(job.fate is Fate.TIMEOUT or job not in jobs for job in waiting)
        if self.kernel.settings.strict or stalled or self.kernel.faults.overdue_waits:
            self.kernel.detour(self, True)  # until a wait has run them
            return Reply()
        self.scheduler.run(jobs)
        self.report_unwaited()
        listed: list[object] = [buffer for job in parsed if job for buffer in job.listed]
        return Reply(memo=memo_of(jobs, listed))

    def _enqueue(self, job: Job) -> None:
        queued = next((other for other in self.unwaited if not other.done), None)
        job.core = queued.core if queued else self.scheduler.least_busy(self._home)
        fate = self.kernel.faults.next_fate(when_wedged=Fate.CANCELLED)
        job.fate = Fate.CANCELLED if fate is Fate.RESET else fate
        job.replayable &= fate is None
        self.unwaited.append(job)
        self.scheduler.enqueue(job)

    def _copy_job(self, address: int, size: int) -> abi.RocketJobExtended:
        """The stock kernel skips the fields that it doesn't know. The patched one wants zeros."""
        known = ctypes.sizeof(abi.RocketJobExtended)
        raw = user_bytes(address, size if self._patched else ctypes.sizeof(abi.RocketJob))
        if any(raw[known:]):
            raise IoctlError(errno.E2BIG)
        return abi.RocketJobExtended.from_buffer_copy(raw.ljust(known, b"\0"))

    def _parse(self, job: abi.RocketJobExtended) -> RocketJob | None:
        """Returns None for a job that the kernel accepts and drops."""
        if job.flags & ~abi.RocketJobFlag.BATCHED.value or job.reserved:
            raise IoctlError(errno.EINVAL)
        if self._patched and job.task_struct_size < ctypes.sizeof(abi.RocketTask):
            raise IoctlError(errno.EINVAL)
        if not job.task_count:
            self.kernel.flag("a job without tasks runs nothing, yet rocket reports success")
            return None
        inputs = self._listed(job.in_bo_handles, job.in_bo_handle_count)
        outputs = self._listed(job.out_bo_handles, job.out_bo_handle_count)
        tasks = self._tasks(job)
        if len({*inputs, *outputs}) < len(inputs) + len(outputs):
            self.kernel.flag("a job that lists a buffer twice runs nothing, yet reports success")
            return None
        return RocketJob(self, tasks, inputs, outputs, chained=bool(job.flags))

    def _array(self, address: int, size: int) -> bytes:
        try:
            return user_bytes(address, size)
        except IoctlError:
            raise self.kernel.refusal(errno.EFAULT, f"a job has a bad pointer{_OOPS}") from None

    def _listed(self, address: int, count: int) -> list[BufferObject]:
        handles = memoryview(self._array(address, count * struct.calcsize("I"))).cast("I")
        for handle in handles:
            if handle not in self.buffers:
                raise self.kernel.refusal(errno.ENOENT, f"a job lists bad handle {handle}{_OOPS}")
        return [self.buffers[handle] for handle in handles]

    def _tasks(self, job: abi.RocketJobExtended) -> list[Start]:
        stride = job.task_struct_size
        if stride < ctypes.sizeof(abi.RocketTask):
            raise self.kernel.refusal(errno.EINVAL, f"task_struct_size is {stride}{_OOPS}")
        raw = self._array(job.tasks, job.task_count * stride)
        tasks = [abi.RocketTask.from_buffer_copy(raw, at) for at in range(0, len(raw), stride)]
        if not all(task.regcmd_count for task in tasks):
            raise self.kernel.refusal(errno.EINVAL, f"a task has no commands{_OOPS}")
        return [Start(task.regcmd, encoding.amount(task.regcmd_count), 1) for task in tasks]

    HANDLERS: ClassVar[Handlers] = File.HANDLERS | handlers(
        (abi.ROCKET_CREATE_BO, abi.RocketCreateBo, _create),
        (abi.ROCKET_SUBMIT, abi.RocketSubmit, _submit),
        (abi.ROCKET_PREP_BO, abi.RocketPrepBo, _prep),
        (abi.ROCKET_FINI_BO, abi.RocketFiniBo, _fini),
    )
