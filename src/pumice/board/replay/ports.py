"""Submits a trace's jobs with its own amounts and flags, which the drivers would not allow."""

import ctypes
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass

from pumice.driver import abi
from pumice.driver.abi import JobFlag, MemFlag, SyncFlag
from pumice.driver.kernel import Gate
from pumice.driver.lock import wait_for_turn
from pumice.driver.port import Port
from pumice.driver.rknpu import create_request, memory_flags, timeout_ms
from pumice.driver.rocket import PATIENCE_NS, SETTLE_SECONDS, submit_request
from pumice.host.call import Call
from pumice.host.sizes import round_up
from pumice.host.types import Array
from pumice.isa.trace import Submit, TraceJob, TraceTask


@dataclass(eq=False)
class Mapped:
    """One of the kernel's buffers."""

    data: Array
    iova: int
    handle: int
    obj_addr: int = 0


class Submitter(ABC):
    """Buffers and jobs on one open file. `cleanup` frees the buffers."""

    def __init__(self, port: Port, version: tuple[int, ...], cleanup: ExitStack) -> None:
        self._port = port
        self._version = version
        self._cleanup = cleanup
        self._gate = Gate()
        wait_for_turn(port)

    @abstractmethod
    def allocate(self, size: int) -> Mapped:
        """Zeros, for the NPU as for the CPU."""

    @abstractmethod
    def flush(self, buffer: Mapped) -> None:
        """Shows the NPU what the CPU wrote."""

    @abstractmethod
    def run(self, submit: Submit, jobs: list[TraceJob], buffers: Collection[Mapped]) -> None:
        """Runs a submit's relocated jobs, after which the CPU may read `buffers`."""

    def _run_job(self, kernel: str, /, **fields: object) -> None:
        """In one step of C, which neither Ctrl-C nor SIGTERM cuts short."""
        call = Call(kernel, gate=self._gate, port=self._port.entry, **fields)
        call.explain = lambda code: self._port.diagnosis() or OSError(-code, os.strerror(-code))
        call.run()

    def _map(self, offset: int, size: int) -> Array:
        data = self._port.mmap(offset, size)
        self._cleanup.callback(self._port.munmap, data)
        return data


class RknpuSubmitter(Submitter):
    """Each submit blocks and names one core: the other kinds can take the kernel down."""

    _descriptors: Mapped | None = None

    def allocate(self, size: int, flags: int = 0) -> Mapped:
        flags |= memory_flags(self._port, self._version)
        request, made = create_request(self._version, flags, size)
        self._port.ioctl(request, made)
        destroy = abi.RknpuMemDestroy(handle=made.handle, obj_addr=made.obj_addr)
        self._cleanup.callback(self._port.ioctl, abi.RKNPU_MEM_DESTROY, destroy)
        place = abi.RknpuMemMap(handle=made.handle)
        self._port.ioctl(abi.RKNPU_MEM_MAP, place)
        buffer = Mapped(self._map(place.offset, size), made.dma_addr, made.handle, made.obj_addr)
        self._sync(buffer, SyncFlag.TO_DEVICE | SyncFlag.FROM_DEVICE)
        return buffer

    def flush(self, buffer: Mapped) -> None:
        self._sync(buffer, SyncFlag.TO_DEVICE)

    def _sync(self, buffer: Mapped, direction: SyncFlag) -> None:
        sync = abi.RknpuMemSync(flags=direction, obj_addr=buffer.obj_addr, size=buffer.data.size)
        self._port.ioctl(abi.RKNPU_MEM_SYNC, sync)

    def run(self, submit: Submit, jobs: list[TraceJob], buffers: Collection[Mapped]) -> None:
        flags = JobFlag.PC | (submit.flags & JobFlag.PINGPONG)
        for job in jobs:
            for chain in [job.tasks] if job.chained else [[task] for task in job.tasks]:
                self._submit(chain, max(job.core, 0), flags)
        for buffer in buffers:
            self._sync(buffer, SyncFlag.FROM_DEVICE)

    def _describe(self, chain: list[TraceTask]) -> Mapped:
        size = len(chain) * ctypes.sizeof(abi.RknpuTask)
        if self._descriptors is None or self._descriptors.data.size < size:
            self._descriptors = self.allocate(round_up(size, abi.PAGE), MemFlag.KERNEL_MAPPING)
        listed = (abi.RknpuTask * len(chain)).from_address(self._descriptors.data.ctypes.data)
        for index, task in enumerate(chain):
            listed[index] = abi.RknpuTask(
                op_idx=task.op_idx,
                enable_mask=task.enable_mask,
                int_mask=task.int_mask,
                int_clear=task.int_clear,
                regcfg_amount=task.amount,
                regcfg_offset=task.regcfg_offset,
                regcmd_addr=task.regcmd,
            )
        self.flush(self._descriptors)
        return self._descriptors

    def _submit(self, chain: list[TraceTask], core: int, flags: int) -> None:
        submit = abi.RknpuSubmit(
            flags=flags,
            timeout=timeout_ms(len(chain)),
            task_number=len(chain),
            task_obj_addr=self._describe(chain).obj_addr,
            core_mask=1 << core,
            fence_fd=-1,
        )
        submit.subcore_task[core] = (0, len(chain))
        old = self._version < (0, 9, 8)
        self._run_job("rknpu_job", request=abi.RKNPU_SUBMIT, argument=submit, block_signals=old)


class RocketSubmitter(Submitter):
    """One file serves a trace of several, as their addresses never overlap."""

    def __init__(self, port: Port, version: tuple[int, ...], cleanup: ExitStack) -> None:
        super().__init__(port, version, cleanup)
        if port.sleeps:
            cleanup.callback(time.sleep, SETTLE_SECONDS)  # just before the file closes

    def allocate(self, size: int) -> Mapped:
        made = abi.RocketCreateBo(size=size)
        self._port.ioctl(abi.ROCKET_CREATE_BO, made)
        close = abi.DrmGemClose(handle=made.handle)
        self._cleanup.callback(self._port.ioctl, abi.DRM_GEM_CLOSE, close)
        buffer = Mapped(self._map(made.offset, size), made.dma_address, made.handle)
        self.flush(buffer)
        return buffer

    def flush(self, buffer: Mapped) -> None:
        self._port.ioctl(abi.ROCKET_FINI_BO, abi.RocketFiniBo(handle=buffer.handle))

    def run(self, submit: Submit, jobs: list[TraceJob], buffers: Collection[Mapped]) -> None:
        handles = (ctypes.c_uint32 * len(buffers))(*(buffer.handle for buffer in buffers))
        tasks = ([abi.RocketTask(t.regcmd, t.amount) for t in job.tasks] for job in jobs)
        flags = (abi.RocketJobFlag.BATCHED * job.chained for job in jobs)
        listed = list(zip(tasks, flags, strict=True))
        request = submit_request(listed, (ctypes.c_uint32 * 0)(), handles)
        patience = PATIENCE_NS + len(jobs) * abi.ROCKET_JOB_TIMEOUT_MS * 10**6
        try:
            self._run_job(
                "rocket_job",
                submit=request,
                handles=handles,
                count=len(handles),
                patience_ns=patience,
            )
        finally:
            if self._gate.adrift:  # closing the file under a job corrupts the kernel
                self._cleanup.pop_all()
