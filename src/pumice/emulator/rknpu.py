"""The ioctls of the vendor's `rknpu` driver, in its DRM build."""

import errno
import os
import weakref
from typing import ClassVar

from pumice.driver import abi
from pumice.driver.abi import Action, JobFlag, MemFlag, SyncFlag
from pumice.emulator.drm import File, Handlers, Identity, Reply, handlers, mmap_offset
from pumice.emulator.fast_path import Memo
from pumice.emulator.faults import Fate
from pumice.emulator.iommu import BufferObject, Window
from pumice.emulator.job import Job, memo_of
from pumice.emulator.kernel import IoctlError, Kernel
from pumice.emulator.rknpu_job import DESCRIPTOR_SIZE, DOMAINS_VERSION, RknpuJob
from pumice.emulator.scheduler import Scheduler
from pumice.host.sizes import round_up

_DOMAINS = 16
_TIGHT_VERSION = (0, 9, 7)
_WAITING_VERSION = (0, 9, 8)
_KERNEL_HEAP = 0xFFFF_FF80_0000_0000
_MICROVOLTS = 850_000


def _object_address(buffer: BufferObject) -> int:
    return _KERNEL_HEAP + buffer.number * abi.PAGE


class Rknpu:
    """The driver's own state: address domains, which all files share, and its objects."""

    def __init__(self, kernel: Kernel, scheduler: Scheduler) -> None:
        self.kernel = kernel
        self.scheduler = scheduler
        low = abi.WINDOW - kernel.settings.window_size
        self.domains = [Window(low, abi.WINDOW, downward=True) for _ in range(_DOMAINS)]
        self.live = 0
        self.objects: weakref.WeakValueDictionary[int, BufferObject] = weakref.WeakValueDictionary()

    def open(self) -> File:
        return RknpuFile(self)

    def switch(self, domain: int) -> Window:
        """Makes a domain live, from 0.9.8 on only once the work in the current one has ended."""
        if self.kernel.settings.version < DOMAINS_VERSION:
            domain = 0
        if not 0 <= domain < _DOMAINS:
            raise IoctlError(errno.EINVAL)
        if domain != self.live:
            if self.kernel.settings.version < _WAITING_VERSION:
                self._strand_jobs(domain)
            else:
                self.scheduler.wait(list(self.scheduler.in_flight()))
                if self.scheduler.stuck:
                    raise self.kernel.refusal(errno.EINVAL, "switch iommu domain time out")
            self.live = domain
            self.kernel.fast_path.table.domain = domain
            self.kernel.counts["domain_switches"] += 1
        return self.domains[domain]

    def _strand_jobs(self, domain: int) -> None:
        """The jobs in flight go on, and find another domain's buffers at their addresses."""
        for job in self.scheduler.in_flight():
            self.kernel.flag(
                f"this old driver switches to IOMMU domain {domain} at once, under a job of "
                f"domain {self.live}"
            )
            job.window = self.domains[domain]

    def lookup(self, address: int) -> BufferObject:
        if not address:
            raise IoctlError(errno.EINVAL)
        buffer = self.objects.get(address)
        if buffer is None or not buffer.references:
            cause = f"obj_addr {address:#x} is no live buffer's, which corrupts a real kernel"
            raise self.kernel.refusal(errno.EINVAL, cause)
        return buffer

    def set_stuck(self, core: int, stuck: bool) -> None:
        (self.scheduler.stuck.add if stuck else self.scheduler.stuck.discard)(core)
        self.kernel.detour(self.scheduler, bool(self.scheduler.stuck))

    def reap(self, core: int) -> None:
        """What a non-blocking submit does first. The running job may be of any age."""
        queue = self.scheduler.queues[core]
        if core not in self.scheduler.stuck:
            job = queue[0] if queue else None
            if not isinstance(job, RknpuJob):
                return
            while not job.done and job.seconds * 1e6 <= job.timeout:
                self.scheduler.advance(job)
            if job.done:
                return
            self.kernel.flag(
                f"a non-blocking submit resets the NPU: the job on core {core} has run for over "
                f"{job.timeout} microseconds, the unit in which its timeout is read here"
            )
        self.scheduler.reset()
        while queue:
            self.scheduler.end(queue[0], IoctlError(errno.EINVAL))
        self.set_stuck(core, False)


class RknpuFile(File):
    WAITS = frozenset({abi.number_of(abi.RKNPU_SUBMIT)})

    def __init__(self, driver: Rknpu) -> None:
        identity = Identity("rknpu", "RKNPU driver", "20240828", driver.kernel.settings.version)
        super().__init__(driver.kernel, driver.scheduler, identity)
        self._driver = driver

    def _action(self, action: abi.RknpuAction) -> None:
        settings = self.kernel.settings
        major, minor, patch = settings.version
        answers: dict[int, int] = {
            Action.GET_HW_VERSION: abi.RK3588_HW_VERSION,
            Action.GET_DRV_VERSION: major * 10000 + minor * 100 + patch,
            Action.GET_FREQ: settings.hertz,
            Action.GET_VOLT: _MICROVOLTS,
            Action.GET_IOMMU_EN: 1,
            Action.GET_TOTAL_SRAM_SIZE: 0,
            Action.GET_FREE_SRAM_SIZE: 0,
        }
        if settings.version >= DOMAINS_VERSION:
            answers[Action.GET_IOMMU_DOMAIN_ID] = self._driver.live
        no_effect = range(Action.ACT_CLR_TOTAL_RW_AMOUNT, Action.GET_TOTAL_RW_AMOUNT + 1)
        if action.flags in answers:
            action.value = answers[action.flags]
        elif action.flags == Action.ACT_RESET:
            self.kernel.counts["resets"] += 1
            self.scheduler.reset()
        elif action.flags == Action.SET_IOMMU_DOMAIN_ID and settings.version >= DOMAINS_VERSION:
            self._driver.switch(action.value)
        elif action.flags not in (*no_effect, Action.SET_PROC_NICE):
            raise IoctlError(errno.EINVAL)

    def _create(self, create: abi.RknpuMemCreate) -> None:
        if create.handle not in self.buffers:
            create.handle = self.add_handle(self._allocate(create))
        buffer = self.buffers[create.handle]
        create.size, create.sram_size = buffer.size, 0
        create.obj_addr, create.dma_addr = _object_address(buffer), buffer.iova

    def _allocate(self, create: abi.RknpuMemCreate) -> BufferObject:
        if not create.size:
            raise IoctlError(errno.EINVAL)
        window = self._driver.switch(create.iommu_domain_id)
        size = round_up(create.size, abi.PAGE)
        tight = bool(create.flags & MemFlag.IOMMU_LIMIT_IOVA_ALIGNMENT)
        tight &= self.kernel.settings.version >= _TIGHT_VERSION
        iova = self.kernel.place(window, size, abi.PAGE if tight else 1 << (size - 1).bit_length())
        if iova is None:
            raise IoctlError(errno.EFAULT)
        cached = bool(create.flags & MemFlag.CACHEABLE)
        buffer = self.kernel.create(window, iova, size, cached=cached, dirty=tight)
        buffer.flags, buffer.core_mask = create.flags, create.core_mask
        window.insert(buffer)
        self._driver.objects[_object_address(buffer)] = buffer
        return buffer

    def _map(self, request: abi.RknpuMemMap) -> None:
        request.offset = mmap_offset(self.buffer(request.handle))

    def _destroy(self, request: abi.RknpuMemDestroy) -> None:
        if buffer := self.buffers.get(request.handle):
            self._driver.switch(self._driver.domains.index(buffer.window))
        self.drop_handle(request.handle)

    def _sync(self, sync: abi.RknpuMemSync) -> Reply | None:
        buffer = self._driver.lookup(sync.obj_addr)
        if not buffer.flags & MemFlag.CACHEABLE:
            raise IoctlError(errno.EINVAL)
        self._driver.switch(self._driver.domains.index(buffer.window))
        directions = sync.flags & (SyncFlag.TO_DEVICE | SyncFlag.FROM_DEVICE)
        if not directions or not sync.size or sync.offset + sync.size > buffer.size:
            self.kernel.flag(
                f"a sync with flags {sync.flags} of {sync.size} bytes at offset {sync.offset} "
                f"does nothing to {buffer}"
            )
            return None
        if self.skips_sync():
            return None
        if directions & SyncFlag.TO_DEVICE:
            self.write_back(buffer, sync.offset, sync.size)
        if directions & SyncFlag.FROM_DEVICE:
            self.invalidate(buffer, sync.offset, sync.size)
            if self.unwaited:
                self.scheduler.step()  # a caller that polls sees its job move on
                self.report_unwaited()
        return self.sync_reply(buffer, sync.size)

    def _submit(self, submit: abi.RknpuSubmit) -> Reply | None:
        automatic = not submit.core_mask
        with self.kernel.lock:
            self.report_unwaited()
            jobs = self._enqueue(submit)
        if submit.flags & JobFlag.NONBLOCK:
            self._leave_running(jobs, submit)
        else:
            self.scheduler.run(jobs)
            with self.kernel.lock:
                self._conclude(jobs, submit)
        if submit.flags & JobFlag.FENCE_OUT:
            signalled = all(job.done and not job.failure for job in jobs)
            submit.fence_fd = os.eventfd(int(signalled))
        elif len(jobs) == 1 and jobs[0].blocking and not automatic:
            return Reply(memo=self._memo(jobs[0], submit))
        return None

    def _enqueue(self, submit: abi.RknpuSubmit) -> list[RknpuJob]:
        settings = self.kernel.settings
        fenced = submit.flags & (JobFlag.FENCE_IN | JobFlag.FENCE_OUT)
        if not submit.task_number or submit.core_mask >> settings.cores:
            raise IoctlError(errno.EINVAL)
        if not submit.flags & JobFlag.PC or (fenced and not settings.fences):
            raise IoctlError(errno.EINVAL)
        window = self._driver.switch(submit.iommu_domain_id)
        descriptors = self._driver.lookup(submit.task_obj_addr)
        mask = submit.core_mask or 1 << self.scheduler.least_busy(0)
        ranges = self._ranges(submit, mask, descriptors)
        if submit.flags & JobFlag.NONBLOCK:
            for core in ranges:
                self._driver.reap(core)
        else:
            submit.core_mask = mask
            if settings.version < DOMAINS_VERSION and self.kernel.faults.take("interrupts"):
                raise IoctlError(errno.EINTR)
        fate = self.kernel.faults.next_fate(when_wedged=Fate.TIMEOUT)
        jobs = [
            RknpuJob(
                self.kernel,
                window,
                core,
                fate,
                submit=submit,
                descriptors=descriptors,
                indices=indices,
            )
            for core, indices in ranges.items()
        ]
        for job in jobs:
            job.group = list[Job](jobs) if len(jobs) > 1 else []
            self.scheduler.enqueue(job)
        self.kernel.counts["submits"] += 1
        return jobs

    def _ranges(self, submit: abi.RknpuSubmit, mask: int, array: BufferObject) -> dict[int, range]:
        """The descriptors that each core runs."""
        if mask not in abi.SUBCORE_SLOTS:
            raise self.kernel.refusal(errno.EINVAL, f"a job with core mask {mask} never starts")
        if not array.flags & MemFlag.KERNEL_MAPPING:
            cause = "the task array lacks KERNEL_MAPPING, so a real kernel dereferences NULL"
            raise self.kernel.refusal(errno.EINVAL, cause)
        if submit.task_base_addr:
            self.kernel.flag("task_base_addr is not modelled, and is taken as 0")
        ranges = {}
        for core, slot in abi.SUBCORE_SLOTS[mask].items():
            first, count = (
                submit.subcore_task[slot].task_start,
                submit.subcore_task[slot].task_number,
            )
            if not count or (first + count) * DESCRIPTOR_SIZE > array.size:
                raise self.kernel.refusal(
                    errno.EINVAL,
                    f"core {core} reads subcore_task[{slot}], whose {count} tasks from {first} are "
                    f"not within an array of {array.size // DESCRIPTOR_SIZE}",
                )
            ranges[core] = range(first, first + count)
        return ranges

    def _leave_running(self, jobs: list[RknpuJob], submit: abi.RknpuSubmit) -> None:
        """Only strict mode delays a job, and not one that will hang or has a fence to signal."""
        with self.kernel.lock:
            self.unwaited += jobs
            if not self.kernel.settings.strict or submit.flags & JobFlag.FENCE_OUT or jobs[0].fate:
                self.scheduler.wait(jobs)
            for job in jobs:
                if (
                    job.failure
                    and job.failure.errno == errno.ETIMEDOUT
                    and not job.failure.diagnosis
                ):
                    self._driver.set_stuck(job.core, True)
            self.report_unwaited()

    def _conclude(self, jobs: list[RknpuJob], submit: abi.RknpuSubmit) -> None:
        failures = [job.failure for job in jobs if job.failure]
        if failures:
            submit.task_counter = sum(job.tasks for job in jobs)
            failure = next((each for each in failures if each.diagnosis), failures[0])
            if failure.errno == errno.ETIMEDOUT and not failure.diagnosis:
                self.kernel.note("job timeout: soft reset")
                self.scheduler.reset()
            raise failure
        if jobs[0].fate is Fate.CANCELLED:  # unlike rocket, it notices a job that never ended
            raise IoctlError(errno.EINVAL)
        submit.task_counter = submit.task_number
        if self.kernel.settings.version >= DOMAINS_VERSION:
            submit.hw_elapse_time = round(max(job.seconds for job in jobs) * 1e9)
        for job in jobs:
            job.write_status()

    def _memo(self, job: RknpuJob, submit: abi.RknpuSubmit) -> Memo | None:
        return memo_of(
            [job],
            [job.descriptors],
            elapsed=submit.hw_elapse_time,
            status=job.int_mask,
            status_address=job.descriptors.device_address + job.status_offset,
        )

    HANDLERS: ClassVar[Handlers] = File.HANDLERS | handlers(
        (abi.RKNPU_ACTION, abi.RknpuAction, _action),
        (abi.RKNPU_SUBMIT, abi.RknpuSubmit, _submit),
        (abi.RKNPU_MEM_CREATE, abi.RknpuMemCreate, _create),
        (abi.RKNPU_MEM_MAP, abi.RknpuMemMap, _map),
        (abi.RKNPU_MEM_DESTROY, abi.RknpuMemDestroy, _destroy),
        (abi.RKNPU_MEM_SYNC, abi.RknpuMemSync, _sync),
    )
