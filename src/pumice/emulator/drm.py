"""An open file of a DRM driver: dispatch by request number, handles and mappings."""

import ctypes
import errno
import itertools
import os
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from pumice.driver import abi
from pumice.driver.port import LockStep, Port
from pumice.emulator.cache import lines_of
from pumice.emulator.fast_path import Memo
from pumice.emulator.iommu import BufferObject
from pumice.emulator.job import Job
from pumice.emulator.kernel import IoctlError, Kernel
from pumice.emulator.scheduler import Scheduler
from pumice.errors import EmulatorError
from pumice.host.types import Array


class Identity(NamedTuple):
    """A driver's answer to DRM_IOCTL_VERSION."""

    name: str
    desc: str
    date: str
    version: tuple[int, int, int]


class Reply(NamedTuple):
    """A handler's result, and how the C entry may serve the same request next time."""

    result: int = 0
    memo: Memo | None = None


Handlers = dict[int, tuple[type[ctypes.Structure], Callable[[Any, Any], Reply | None]]]


def handlers(*rows: tuple[int, type[ctypes.Structure], Callable[[Any, Any], Any]]) -> Handlers:
    """A dispatch table, from each request with its argument's type and its method."""
    return {abi.number_of(request): (kind, method) for request, kind, method in rows}


def user_bytes(address: int, size: int) -> bytes:
    """Reads the caller's memory. Only a pointer into the first page is known to be bad."""
    if size and address < abi.PAGE:
        raise IoctlError(errno.EFAULT)
    return ctypes.string_at(address, size)


def mmap_offset(buffer: BufferObject) -> int:
    return buffer.number * abi.WINDOW


class File(Port):
    """On its own it is a decoy: the display or the GPU, which answers only to its name."""

    WAITS: ClassVar[frozenset[int]] = frozenset()
    """The numbers of the requests that may wait. Their handlers take the lock themselves."""

    def __init__(self, kernel: Kernel, scheduler: Scheduler, identity: Identity) -> None:
        self.kernel = kernel
        self.scheduler = scheduler
        self.identity = identity
        self.sleeps = kernel.settings.strict
        self.entry = kernel.fast_path.connect(self)
        self.buffers: dict[int, BufferObject] = {}
        self.unwaited: list[Job] = []
        """Jobs that SUBMIT did not wait for, until their outcome is reported."""
        self.closed = False
        self.primary = False
        """Whether it was opened at a `card` node, which allows more than the others do."""
        self._mappings: dict[int, tuple[BufferObject, Array]] = {}
        self._handles = itertools.count(1)
        self._diagnosis: BaseException | None = None

    def serve(self, request: int, argument: int) -> int:
        request &= 0xFFFF_FFFF  # the kernel takes 32 bits, and some callers extend the sign
        self.kernel.counts["python_ioctls"] += 1
        try:
            return self._serve(request, argument)
        except IoctlError as refusal:
            if refusal.diagnosis:
                self.fail(refusal.diagnosis)
            return -refusal.errno

    def _serve(self, request: int, address: int) -> int:
        if self.closed:
            raise IoctlError(errno.EBADF)
        number = abi.number_of(request)
        if number not in self.HANDLERS:
            raise self._unknown(request)
        if request != abi.RKNPU_SUBMIT:
            self.kernel.inject(errno.EINTR, "interrupted_requests", "spared_requests")
        kind, method = self.HANDLERS[number]
        size = min(abi.size_of(request), ctypes.sizeof(kind))
        given = user_bytes(address, size)
        given = given if request >> 30 & abi.WRITE else b""
        argument = kind.from_buffer_copy(given.ljust(ctypes.sizeof(kind), b"\0"))
        try:
            if number in self.WAITS:
                reply = method(self, argument)
            else:
                with self.kernel.lock:
                    reply = method(self, argument)
        finally:
            if request >> 30 & abi.READ:
                ctypes.memmove(address, bytes(argument), size)
        if reply and reply.memo:
            self._remember(request, address, reply.memo)
        return reply.result if reply else 0

    def _remember(self, request: int, address: int, memo: Memo) -> None:
        with self.kernel.lock:
            buffers = [owner for owner in memo.owners if isinstance(owner, BufferObject)]
            if not self.closed and all(buffer.references for buffer in buffers):
                memo.owners.append(self)
                self.kernel.fast_path.remember(self.entry.context, request, address, memo)

    def _unknown(self, request: int) -> IoctlError:
        name = self.identity.name
        if type(self) is File:
            cause = f"request {request:#x} would run something else on {name}, which is no NPU"
        else:
            cause = f"the emulated {name} driver has no request {request:#x}"
        return self.kernel.refusal(errno.EINVAL, cause)

    def fail(self, error: BaseException) -> None:
        # An interrupt outranks the errors that other threads may meet meanwhile.
        if self._diagnosis is None or isinstance(self._diagnosis, Exception):
            self._diagnosis = error

    def diagnosis(self) -> BaseException | None:
        found, self._diagnosis = self._diagnosis, None
        return found

    def _version(self, reply: abi.DrmVersion) -> None:
        reply.version_major, reply.version_minor, reply.version_patchlevel = self.identity.version
        for field in ("name", "date", "desc"):
            text = getattr(self.identity, field).encode()
            if pointer := getattr(reply, field):
                ctypes.memmove(pointer, text, min(len(text), getattr(reply, f"{field}_len")))
            setattr(reply, f"{field}_len", len(text))

    def _gem_close(self, argument: abi.DrmGemClose) -> None:
        self.drop_handle(argument.handle)

    def _gem_flink(self, argument: abi.DrmGemFlink) -> None:
        """Gives a buffer a name that is unique on the machine."""
        if not self.primary:
            raise IoctlError(errno.EACCES)
        argument.name = self.buffer(argument.handle).number

    HANDLERS: ClassVar[Handlers] = handlers(
        (abi.DRM_VERSION, abi.DrmVersion, _version),
        (abi.DRM_GEM_CLOSE, abi.DrmGemClose, _gem_close),
        (abi.DRM_GEM_FLINK, abi.DrmGemFlink, _gem_flink),
    )

    def add_handle(self, buffer: BufferObject) -> int:
        handle = next(self._handles)
        self.buffers[handle] = buffer
        return handle

    def buffer(self, handle: int, failure: int = errno.ENOENT) -> BufferObject:
        if handle not in self.buffers:
            raise IoctlError(failure)
        return self.buffers[handle]

    def drop_handle(self, handle: int) -> None:
        buffer = self.buffer(handle, errno.EINVAL)
        users = [job for job in self.scheduler.in_flight() if job.uses(buffer)]
        if users:
            self.kernel.flag(f"{buffer} is freed while a job that uses it is in flight")
            self.scheduler.wait(users)
        del self.buffers[handle]
        self.kernel.fast_path.forget(buffer)
        self.kernel.release(buffer)

    def write_back(self, buffer: BufferObject, offset: int, size: int) -> None:
        if buffer.cache and (lines := buffer.cache.write_back(lines_of(offset, size))).size:
            for job in self.scheduler.in_flight():
                job.late_writes.append((buffer, lines))

    def invalidate(self, buffer: BufferObject, offset: int, size: int) -> None:
        if buffer.cache and (lost := buffer.cache.invalidate(lines_of(offset, size))).size:
            self.kernel.flag(
                f"a sync for the CPU discards {lost.size} dirty cache lines from "
                f"{buffer.iova + lost[0] * abi.CACHE_LINE:#x} in {buffer}: write them back first"
            )

    def skips_sync(self) -> bool:
        """Whether an injected fault drops this sync. One that fails it raises."""
        self.kernel.inject(errno.EINVAL, "sync_failures", "spared_syncs")
        return self.kernel.faults.drops_this_sync()

    def sync_reply(self, buffer: BufferObject, size: int, result: int = 0) -> Reply:
        """Counts a sync that has been made."""
        self.kernel.counts["bytes_synced"] += size
        if not self.kernel.memoizes:
            return Reply(result)
        return Reply(result, Memo([buffer], buffer_size=buffer.size, result=result))

    def report_unwaited(self) -> None:
        """Raises the first diagnosis among the jobs that have ended unobserved."""
        ended = [job for job in self.unwaited if job.done]
        self.unwaited = [job for job in self.unwaited if not job.done]
        for job in ended:
            if job.failure and job.failure.diagnosis:
                raise job.failure

    def buffer_at(self, offset: int, size: int) -> BufferObject:
        """The buffer that an mmap of this file reaches."""
        for buffer in reversed(self.buffers.values()):
            if offset == mmap_offset(buffer) and 0 < size <= buffer.size:
                return buffer
        raise OSError(errno.EINVAL, f"no buffer has {size} bytes at offset {offset:#x}")

    def mmap(self, offset: int, size: int) -> Array:
        with self.kernel.lock:
            buffer = self.buffer_at(offset, size)
            if self.kernel.faults.strikes("allocation_failures", "spared_allocations"):
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            buffer.references += 1
            mapping = buffer.pages.bytes[:size]
            self._mappings[id(mapping)] = buffer, mapping
            return mapping

    def munmap(self, mapping: Array) -> None:
        with self.kernel.lock:
            if found := self._mappings.pop(id(mapping), None):
                self.kernel.release(found[0])

    def lock(self, step: LockStep) -> bool:
        return self.closed or self.kernel.node_lock.take(self, step)

    def close(self) -> None:
        with self.kernel.lock:
            if self.closed:
                return
            self.lock(LockStep.RELEASE)
            self.lock(LockStep.STAND_BACK)
            self.closed = True
            running = [job for job in self.unwaited if not job.done]
            for job in running:
                self.scheduler.end(job, IoctlError(errno.ECANCELED))
            self.unwaited.clear()
            self.kernel.fast_path.forget(self)
            self.kernel.counts["bytes_leaked"] += sum(b.size for b in self.buffers.values())
            while self.buffers:
                self.kernel.release(self.buffers.popitem()[1])
            if running:
                message = "a file is closed with a job in flight, which corrupts a real kernel"
                self.kernel.note(message)
                if not self.kernel.settings.faithful:
                    raise EmulatorError(message)
