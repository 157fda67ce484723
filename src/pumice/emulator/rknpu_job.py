"""How the vendor's driver turns task descriptors into starts of the PC, and when it sees an end."""

import ctypes
import errno
from collections.abc import Iterator

import numpy as np

from pumice.driver import abi
from pumice.emulator.faults import Fate
from pumice.emulator.iommu import BufferObject, Window
from pumice.emulator.job import Job, Start
from pumice.emulator.kernel import IoctlError, Kernel
from pumice.emulator.npu.core import Executed
from pumice.isa import encoding

DOMAINS_VERSION = (0, 9, 6)
"""The first known to have domains, to split long lists, to time jobs and to ignore signals."""
DESCRIPTOR_SIZE = ctypes.sizeof(abi.RknpuTask)

_MAX_COUNT = 4095
_POWER_SECONDS = 3.0
_FIELDS_READ = (abi.RknpuTask.int_mask, abi.RknpuTask.regcfg_amount, abi.RknpuTask.regcmd_addr)
_LOW_OF_PAIRS = 0x555


def _pairs(bits: int) -> int:
    """Interrupt bits, widened to both register groups of each block."""
    low = (bits | bits >> 1) & _LOW_OF_PAIRS
    return low | low << 1


class RknpuJob(Job):
    def __init__(
        self,
        kernel: Kernel,
        window: Window,
        core: int,
        fate: Fate | None,
        *,
        submit: abi.RknpuSubmit,
        descriptors: BufferObject,
        indices: range,
    ) -> None:
        super().__init__(kernel, window, core, fate)
        self.descriptors = descriptors
        self.indices = indices
        self.timeout = submit.timeout
        self.blocking = not submit.flags & abi.JobFlag.NONBLOCK
        self.pingpong = bool(submit.flags & abi.JobFlag.PINGPONG)
        self.time_limit = submit.timeout / 1000 if self.blocking else _POWER_SECONDS
        self.int_mask = 0

    def uses(self, buffer: BufferObject) -> bool:
        return buffer is self.descriptors or super().uses(buffer)

    def resolve(self, iova: int, size: int, *, write: bool) -> int:
        address = super().resolve(iova, size, write=write)
        buffer = self.accesses[-1].buffer
        if self.kernel.settings.core_masks and not buffer.core_mask >> self.core & 1:
            cause = f"core {self.core} hangs on {buffer}, whose core mask is {buffer.core_mask}"
            raise self.kernel.refusal(errno.ETIMEDOUT, cause)
        return address

    def _read(self, index: int) -> abi.RknpuTask:
        """The kernel maps the descriptors cached, so it sees the CPU's copy."""
        offset = index * DESCRIPTOR_SIZE
        if self.replayable:
            for field in _FIELDS_READ:
                self.watch(self.descriptors, offset + field.offset, field.size)
        return abi.RknpuTask.from_buffer_copy(self.descriptors.pages.map, offset)

    def starts(self) -> Iterator[Start]:
        if len(self.indices) > _MAX_COUNT and self.kernel.settings.version < DOMAINS_VERSION:
            cause = f"{len(self.indices)} tasks overflow the PC's count under this old driver"
            raise self.kernel.refusal(errno.ETIMEDOUT, cause)
        for position in range(0, len(self.indices), _MAX_COUNT):
            part = self.indices[position : position + _MAX_COUNT]
            first = self._read(part[0])
            self.int_mask = self._read(part[-1]).int_mask
            amount = encoding.amount(first.regcfg_amount + encoding.TAIL_WORDS)
            yield Start(first.regcmd_addr % abi.WINDOW, amount, len(part))

    def check(self, executed: Executed, *, last: bool) -> None:
        if not last:
            return
        raised = _pairs(executed.interrupts)
        if not self.int_mask or _pairs(raised & self.int_mask) != self.int_mask:
            raise self.kernel.refusal(
                errno.ETIMEDOUT,
                f"int_mask {self.int_mask:#x} never matches the last task's interrupts, "
                f"{raised:#x}, so the job times out",
            )
        if raised.bit_length() > self.int_mask.bit_length():
            self.kernel.flag(f"int_mask {self.int_mask:#x} ends the job before its last block")

    def overran(self) -> IoctlError:
        if self.blocking:
            cause = f"a job outlasts its timeout of {self.timeout} ms, by the timing model"
        else:
            cause = f"a non-blocking job loses power after {_POWER_SECONDS:g} s without an ioctl"
        return self.kernel.refusal(errno.ETIMEDOUT, cause)

    @property
    def status_offset(self) -> int:
        """Where the last descriptor's `int_status` lies."""
        return self.indices[-1] * DESCRIPTOR_SIZE + abi.RknpuTask.int_status.offset

    def write_status(self) -> None:
        status = np.array([self.int_mask], "<u4").view(np.uint8)
        if self.descriptors.cache:
            self.descriptors.cache.store(self.status_offset, status)
        else:
            self.descriptors.device[self.status_offset :][: status.size] = status
