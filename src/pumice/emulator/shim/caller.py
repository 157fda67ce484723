"""One system call of another process, and the copying of what its argument points at."""

import ctypes
import errno
import socket
import struct
from collections.abc import Sequence
from enum import IntEnum

from pumice.driver import abi
from pumice.driver.port import IOCTL, Port

MESSAGE = struct.Struct("=QQQ")
"""`message` of device.c: a `Kind` and two numbers."""

_PACKET = 1 << 15
_MOST_BYTES = 1 << 24
_HANDLE = ctypes.sizeof(ctypes.c_uint32)
_SUBMIT = abi.number_of(abi.ROCKET_SUBMIT)  # rknpu's has the same number
_RANGED_SYNCS = (abi.DRM_COMMAND_BASE + 4, abi.DRM_COMMAND_BASE + 5)

Copy = ctypes.Array[ctypes.c_char]


class Kind(IntEnum):
    OPEN = 0
    IOCTL = 1
    MMAP = 2
    COPY_FROM_USER = 3
    COPY_TO_USER = 4
    DONE = 5
    FLOCK = 6


class _RangedSync(ctypes.Structure):
    """How both ranged syncs of the patched rocket begin. A range is two 64-bit numbers."""

    _fields_ = (
        ("handle", ctypes.c_uint32),
        ("count", ctypes.c_uint32),
        ("ranges", ctypes.c_uint64),
    )


class Caller:
    """A thread that waits in the shim. Methods raise `ConnectionError` once it has died."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._copies: list[Copy] = []

    def finish(self, result: int, offset: int = 0, descriptors: Sequence[int] = ()) -> None:
        message = MESSAGE.pack(Kind.DONE, result % (1 << 64), offset)
        socket.send_fds(self._channel, [message], descriptors)

    def ioctl(self, port: Port, driver: str, request: int, address: int) -> int:
        """Makes the call on copies, so that no pointer of the caller's reaches the Port."""
        size, number = abi.size_of(request), abi.number_of(request)
        given = self._read(address, size) if request >> 30 & abi.WRITE else b""
        if given is None:
            return -errno.EFAULT
        argument = ctypes.create_string_buffer(given, size + ctypes.sizeof(abi.RknpuSubmit))
        if number == abi.number_of(abi.DRM_VERSION):
            result = self._version(port, request, abi.DrmVersion.from_buffer(argument))
        elif driver == "rknpu" and number == _SUBMIT and _has_fence(argument):
            result = -errno.EINVAL  # as in the default build; a descriptor here is not the caller's
        else:
            if driver == "rocket" and number == _SUBMIT:
                self._fetch_jobs(abi.RocketSubmit.from_buffer(argument))
            elif driver == "rocket" and number in _RANGED_SYNCS:
                sync = _RangedSync.from_buffer(argument)
                sync.ranges = self._fetch(sync.ranges, sync.count * struct.calcsize("QQ"))
            result = _forward(port, request, ctypes.addressof(argument))
        changed = request >> 30 & abi.READ and argument.raw[:size] != given
        if changed and not self._write(address, argument.raw[:size]):
            return -errno.EFAULT
        return result

    def _version(self, port: Port, request: int, version: abi.DrmVersion) -> int:
        texts = []
        for field in ("name", "date", "desc"):
            pointer, room = getattr(version, field), getattr(version, f"{field}_len")
            copy = ctypes.create_string_buffer(min(room, abi.PAGE) if pointer else 0)
            texts.append((field, pointer, copy))
            setattr(version, field, ctypes.addressof(copy))
            setattr(version, f"{field}_len", len(copy))
        result = _forward(port, request, ctypes.addressof(version))
        for field, pointer, copy in texts:
            setattr(version, field, pointer)
            if not self._write(pointer, copy.raw[: getattr(version, f"{field}_len")]):
                result = -errno.EFAULT
        return result

    def _fetch_jobs(self, submit: abi.RocketSubmit) -> None:
        stride = submit.job_struct_size
        submit.jobs = self._fetch(submit.jobs, submit.job_count * stride)
        if not submit.jobs or stride < ctypes.sizeof(abi.RocketJob):
            return
        for index in range(submit.job_count):
            job = abi.RocketJob.from_address(submit.jobs + index * stride)
            job.tasks = self._fetch(job.tasks, job.task_count * job.task_struct_size)
            job.in_bo_handles = self._fetch(job.in_bo_handles, job.in_bo_handle_count * _HANDLE)
            job.out_bo_handles = self._fetch(job.out_bo_handles, job.out_bo_handle_count * _HANDLE)

    def _fetch(self, address: int, size: int) -> int:
        """The address of a copy. A bad pointer becomes null, which is as bad."""
        data = self._read(address, size) if size <= _MOST_BYTES else None
        if data is None:
            return 0
        self._copies.append(ctypes.create_string_buffer(data))
        return ctypes.addressof(self._copies[-1])

    def _read(self, address: int, size: int) -> bytes | None:
        parts = []
        for offset in range(0, size, _PACKET):
            self._order(Kind.COPY_FROM_USER, address + offset, min(size - offset, _PACKET))
            answer = self._answer()
            if not answer[0]:
                return None
            parts.append(answer[1:])
        return b"".join(parts)

    def _write(self, address: int, data: bytes) -> bool:
        if not data:
            return True
        self._order(Kind.COPY_TO_USER, address, len(data))
        self._channel.send(data)
        return bool(self._answer()[0])

    def _order(self, kind: Kind, address: int, size: int) -> None:
        self._channel.send(MESSAGE.pack(kind, address % (1 << 64), size))

    def _answer(self) -> bytes:
        answer = self._channel.recv(1 + _PACKET)
        if not answer:
            raise ConnectionResetError
        return answer


def _has_fence(argument: Copy) -> bool:
    fences = abi.JobFlag.FENCE_IN | abi.JobFlag.FENCE_OUT
    return bool(abi.RknpuSubmit.from_buffer(argument).flags & fences)


def _forward(port: Port, request: int, argument: int) -> int:
    result: int = IOCTL(port.entry.ioctl)(port.entry.context, request, argument)
    return result
