"""Records what any program submits, by standing in for the C function of its Ports.

It learns of buffers from the ioctls that create them, and maps them itself. While it records, one
job runs at a time and each submit waits for its job, so that results can be read as they were left.
"""

import ctypes
import errno
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from pumice.driver import abi
from pumice.driver.arena import Arena
from pumice.driver.capture import Capture, Mapped, Output
from pumice.driver.port import IOCTL, Port
from pumice.errors import TraceError
from pumice.host.types import ATOM
from pumice.isa.trace import Submit, TraceJob, TraceTask
from pumice.isa.trace_writer import save_trace
from pumice.version import VERSION

_Struct = TypeVar("_Struct", bound=ctypes.Structure)

_PATIENCE_MS = 20_000
_SLOTS = abi.SUBCORE_SLOTS | {0: {-1: 0}}  # with mask 0 the kernel chooses the core
_BOTH_WAYS = abi.SyncFlag.TO_DEVICE | abi.SyncFlag.FROM_DEVICE


@dataclass(eq=False)
class _Object:
    file: "_File"
    handle: int
    obj_addr: int
    mapped: Mapped
    domain: int
    """Of rknpu's. Each file of rocket's has its own."""
    borrowed: bool = False
    """Whether the mapping is the program's own."""


@dataclass(eq=False)
class _File:
    """An attached Port, and the function that it had."""

    port: Port
    number: int
    function: int
    reentrant: bool
    objects: dict[int, _Object] = field(default_factory=dict)

    def forward(self, request: int, argument: int) -> int:
        result: int = IOCTL(self.function)(self.port.entry.context, request, argument)
        return result

    def ask(self, request: int, argument: ctypes.Structure) -> int:
        """An ioctl of the recorder's own. The diagnosis of a failure is left for the program."""
        while (result := self.forward(request, ctypes.addressof(argument))) == -errno.EINTR:
            pass
        return result


class Recorder:
    """Records the Ports that are attached to it, which are files of `driver`, rknpu or rocket.

    As a context manager it calls `finish`, also after an error: a job that failed is worth keeping.
    """

    def __init__(self, path: str | os.PathLike[str], driver: str) -> None:
        self._path = Path(path)
        _require_writable(self._path)
        self._driver = driver
        self._capture = Capture()
        self._files: dict[Port, _File] = {}
        self._attached = 0
        self._lock = threading.RLock()
        self._failure: BaseException | None = None
        if driver == "rknpu":
            self._handlers = {
                abi.number_of(abi.RKNPU_MEM_CREATE): self._rknpu_create,
                abi.number_of(abi.RKNPU_MEM_DESTROY): self._delete,
                abi.number_of(abi.RKNPU_SUBMIT): self._rknpu_submit,
            }
        else:
            self._handlers = {
                abi.number_of(abi.ROCKET_CREATE_BO): self._rocket_create,
                abi.number_of(abi.ROCKET_SUBMIT): self._rocket_submit,
            }
        self._handlers[abi.number_of(abi.DRM_GEM_CLOSE)] = self._delete

    def attach(self, port: Port, arenas: Iterable[Arena] = ()) -> None:
        """Starts to record a file of the NPU. `arenas` are the objects that it has already."""
        with self._lock:
            file = _File(port, self._attached, port.entry.ioctl, port.reentrant)
            self._attached += 1
            self._files[port] = file
            for arena in arenas:
                mapped = Mapped(arena.iova, arena.data)
                known = _Object(
                    file, arena.handle, arena.obj_addr, mapped, arena.window, borrowed=True
                )
                file.objects[arena.handle] = known
                # The CPU has never looked at what earlier jobs left for later ones.
                if self._driver == "rocket":
                    file.ask(abi.ROCKET_FINI_BO, abi.RocketFiniBo(handle=arena.handle))
                self._refresh(known, 0, arena.size)
            # The entry keeps the function: a worker may have read its address just before the end.
            port.entry.stand_in = IOCTL(partial(self._serve, file))
            port.reentrant = False
            port.entry.ioctl = ctypes.cast(port.entry.stand_in, ctypes.c_void_p).value

    def detach(self, port: Port) -> None:
        """Stops recording a file. Call it before closing one."""
        with self._lock:
            if file := self._files.pop(port, None):
                port.entry.ioctl, port.reentrant = file.function, file.reentrant
                for handle in list(file.objects):
                    self._forget(file, handle)

    def finish(self) -> None:
        """Writes the trace. Raises `TraceError` if it is empty, or was cut short by a limit."""
        with self._lock:
            for port in list(self._files):
                self.detach(port)
            capture, self._capture = self._capture, Capture()
        if capture.submits:
            about = {"name": self._path.stem, "expected_from": "recording", "recorder": VERSION}
            try:
                save_trace(capture.trace(about), self._path)
            except OSError as error:
                raise TraceError(f"can't write {self._path}: {error.strerror}") from error
        if isinstance(self._failure, TraceError):
            kept = f"has the first {len(capture.submits)} submits"
            outcome = kept if capture.submits else "was not written"
            raise TraceError(f"{self._failure}, so {self._path} {outcome}: record less at a time")
        if self._failure:
            raise self._failure
        if not capture.submits:
            raise TraceError(f"nothing was submitted to the NPU, so {self._path} was not written")

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(*([TraceError] if error else [])):
            self.finish()

    def _serve(self, file: _File, context: int | None, request: int, argument: int | None) -> int:
        """The Port's function. No exception can pass through C, so `finish` raises it."""
        try:
            handler = self._handlers.get(abi.number_of(request))
            if handler and argument and argument >= abi.PAGE:
                with self._lock:
                    if self._files.get(file.port) is file:
                        return handler(file, request, argument)
            return file.forward(request, argument or 0)
        except BaseException as error:
            self._failure = error
            return -errno.EIO

    def _rknpu_create(self, file: _File, request: int, argument: int) -> int:
        result = file.forward(request, argument)
        made = _read(abi.RknpuMemCreate, argument, abi.size_of(request))
        place = abi.RknpuMemMap(handle=made.handle)
        is_new = result >= 0 and made.handle not in file.objects
        if is_new and file.ask(abi.RKNPU_MEM_MAP, place) >= 0:
            self._learn(
                file, made, place.offset, made.dma_addr, made.obj_addr, made.iommu_domain_id
            )
        return result

    def _rocket_create(self, file: _File, request: int, argument: int) -> int:
        result = file.forward(request, argument)
        if result >= 0:
            made = _read(abi.RocketCreateBo, argument, abi.size_of(request))
            self._learn(file, made, made.offset, made.dma_address)
        return result

    def _learn(
        self,
        file: _File,
        made: ctypes.Structure,
        offset: int,
        iova: int,
        obj_addr: int = 0,
        domain: int = 0,
    ) -> None:
        try:
            mapped = Mapped(iova, file.port.mmap(offset, made.size + -made.size % abi.PAGE))
        except OSError as error:
            self._failure = TraceError(f"a buffer can't be mapped ({error.strerror})")
        else:
            file.objects[made.handle] = _Object(file, made.handle, obj_addr, mapped, domain)

    def _delete(self, file: _File, request: int, argument: int) -> int:
        # Both requests that delete an object begin with its handle.
        self._forget(file, _read(abi.DrmGemClose, argument, abi.size_of(request)).handle)
        return file.forward(request, argument)

    def _forget(self, file: _File, handle: int) -> None:
        known = file.objects.pop(handle, None)
        if known and not known.borrowed:
            file.port.munmap(known.mapped.data)

    def _rknpu_submit(self, file: _File, request: int, argument: int) -> int:
        # All of rknpu's files share its domains.
        everything = [known for each in self._files.values() for known in each.objects.values()]
        asked = _read(abi.RknpuSubmit, argument, abi.size_of(request))
        objects = [known for known in everything if known.domain == asked.iommu_domain_id]
        outputs = self._begin(_rknpu_submit(asked, everything), objects)
        if outputs is None:
            return file.forward(request, argument)
        live = abi.RknpuSubmit.from_address(argument)
        if asked.flags & abi.JobFlag.NONBLOCK:
            live.flags, live.timeout = asked.flags ^ abi.JobFlag.NONBLOCK, _PATIENCE_MS
        result = file.forward(request, argument)
        live.flags, live.timeout = asked.flags, asked.timeout
        return self._end(result, outputs, objects)

    def _rocket_submit(self, file: _File, request: int, argument: int) -> int:
        objects = list(file.objects.values())
        asked = _read(abi.RocketSubmit, argument, abi.size_of(request))
        outputs = self._begin(_rocket_submit(asked, file.number), objects)
        result = file.forward(request, argument)
        return result if outputs is None else self._end(result, outputs, objects)

    def _begin(self, submit: Submit | None, objects: Sequence[_Object]) -> list[Output] | None:
        """What a submit will write, or None if it isn't recorded."""
        if submit is None or self._failure:
            return None

        def find(iova: int) -> Mapped | None:
            mappings = (known.mapped for known in objects)
            return next((m for m in mappings if 0 <= iova - m.iova < m.data.size), None)

        try:
            return self._capture.begin(submit, find)
        except TraceError as error:
            self._failure = error
            return None

    def _end(self, result: int, outputs: list[Output], objects: Sequence[_Object]) -> int:
        for known in objects:
            written = [output.atoms for output in outputs if output.mapped is known.mapped]
            if written and result >= 0:
                # Each task on its own, as the CPU may be writing to what lies between them.
                for atoms in written if self._driver == "rknpu" else written[:1]:
                    start, end = ATOM * int(atoms[0]), ATOM * int(atoms[-1] + 1)
                    result = min(result, self._refresh(known, start, end - start))
        try:
            self._capture.end(outputs, succeeded=result >= 0)
        except TraceError as error:
            self._failure = error
        return result

    def _refresh(self, known: _Object, offset: int, size: int) -> int:
        """Lets the CPU see what the NPU wrote. On rocket this is the wait, which can fail."""
        if self._driver == "rocket":
            deadline = time.monotonic_ns() + _PATIENCE_MS * 10**6
            wait = abi.RocketPrepBo(handle=known.handle, timeout_ns=deadline)
            return known.file.ask(abi.ROCKET_PREP_BO, wait)
        sync = abi.RknpuMemSync(flags=_BOTH_WAYS, obj_addr=known.obj_addr, offset=offset, size=size)
        known.file.ask(abi.RKNPU_MEM_SYNC, sync)  # an uncached object refuses, and needs none
        return 0


def _require_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise TraceError(f"can't record to {path}, which is not a file: name a .npz file")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise TraceError(f"can't record to {path}: {error.strerror}") from error


def _read(kind: type[_Struct], address: int, size: int) -> _Struct:
    """A copy of an argument, which like the kernel's is padded with zeros."""
    whole = ctypes.sizeof(kind)
    return kind.from_buffer_copy(ctypes.string_at(address, min(size, whole)).ljust(whole, b"\0"))


def _rknpu_submit(asked: abi.RknpuSubmit, objects: Sequence[_Object]) -> Submit | None:
    """A submit as a trace lists it, with its tasks numbered from 0. None if it can't start."""
    array = next((o.mapped.data for o in objects if o.obj_addr == asked.task_obj_addr), None)
    slots = _SLOTS.get(asked.core_mask)
    if array is None or slots is None or not asked.task_number:
        return None
    stride = ctypes.sizeof(abi.RknpuTask)
    jobs: list[TraceJob] = []
    ranges = [(0, 0)] * len(asked.subcore_task)
    for core, slot in slots.items():
        first, count = asked.subcore_task[slot].task_start, asked.subcore_task[slot].task_number
        if not count or (first + count) * stride > array.size:
            return None
        ranges[slot] = (sum(len(job.tasks) for job in jobs), count)
        descriptors = (abi.RknpuTask * count).from_buffer_copy(array.data, first * stride)
        jobs.append(TraceJob(core, count > 1, list(map(_rknpu_task, descriptors))))
    if len(jobs) == 1:
        ranges[:3] = [(0, len(jobs[0].tasks))] * 3
    return Submit(
        "rknpu",
        jobs,
        flags=asked.flags,
        core_mask=asked.core_mask,
        task_number=sum(len(job.tasks) for job in jobs),
        subcore_task=ranges,
    )


def _rknpu_task(task: abi.RknpuTask) -> TraceTask:
    names = ("enable_mask", "op_idx", "int_mask", "int_clear", "regcfg_offset")
    rest = {name: getattr(task, name) for name in names}
    return TraceTask(task.regcmd_addr % abi.WINDOW, task.regcfg_amount, **rest)


def _rocket_submit(asked: abi.RocketSubmit, number: int) -> Submit | None:
    """A submit as a trace lists it. None if it can't start."""
    stride = asked.job_struct_size
    if not asked.job_count or asked.jobs < abi.PAGE or stride < ctypes.sizeof(abi.RocketJob):
        return None
    jobs = []
    for address in range(asked.jobs, asked.jobs + asked.job_count * stride, stride):
        job = _read(abi.RocketJobExtended, address, stride)
        step = job.task_struct_size
        if not job.task_count or job.tasks < abi.PAGE or step < ctypes.sizeof(abi.RocketTask):
            return None
        listed = [_read(abi.RocketTask, job.tasks + i * step, step) for i in range(job.task_count)]
        if not all(task.regcmd_count for task in listed):
            return None
        tasks = [TraceTask(task.regcmd, task.regcmd_count) for task in listed]
        jobs.append(TraceJob(-1, bool(job.flags & abi.RocketJobFlag.BATCHED), tasks, job.flags))
    return Submit("rocket", jobs, fd=number)
