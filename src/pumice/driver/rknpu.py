"""Rockchip's `rknpu` driver: one file, ranged syncs, and linked chains of tasks.

Every submit blocks and names one core: non-blocking jobs and multi-core masks each have ways to
reset the NPU under every process that uses it. A zone is an IOMMU domain, which all cores share.
"""

import ctypes
import errno
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

from pumice.driver import abi
from pumice.driver.abi import Action, JobFlag, MemFlag, SyncFlag
from pumice.driver.arena import Arena, Placed, Pool
from pumice.driver.base import Job, Role, Span, WindowFullError
from pumice.driver.kernel import Driver, sync_failure
from pumice.driver.lock import run_locked
from pumice.driver.port import Port
from pumice.driver.reach import Reach
from pumice.errors import FaultError
from pumice.host.call import Call, Counts
from pumice.host.sizes import round_up
from pumice.host.types import Precision
from pumice.isa.encoding import TAIL_WORDS, length
from pumice.isa.task import Enable, Task
from pumice.isa.verifier import require_safe

LONGEST_CHAIN = 512
"""The most tasks that oRKLLM/ork-driver reports in one chain."""

SAFE_DOMAINS_VERSION = (0, 9, 8)
"""The first that lets running jobs end before it switches IOMMU domains. 0.9.6 switches at once,
whenever any program uses another domain, and the jobs then reach that program's buffers."""

_KIB, _MIB = 1 << 10, 1 << 20
_SMALLEST_ARENA = 256 * _KIB
# A sync walks its object's pages from the first, so what is synced at each run lies in small ones.
_LARGEST_ARENA = {
    Role.WEIGHT: 64 * _MIB,
    Role.INTERNAL: 16 * _MIB,
    Role.INPUT: 2 * _MIB,
    Role.OUTPUT: 2 * _MIB,
    Role.COMMANDS: 2 * _MIB,
}
_DESCRIPTOR = ctypes.sizeof(abi.RknpuTask)
_PLAIN_PRODUCT = Enable.CNA | Enable.CORE | Enable.DPU
_ALL_CORES = 0b111
_DOMAINS = 16
_DOMAIN_BYTES = 3_900_000_000  # what gregordinary/rknpu-submit could place in a fresh one
_TIMEOUT_MS = 6000
_TIMEOUT_MS_PER_TASK = 30  # the largest task streams 128 MiB of weights


def query(port: Port, action: Action) -> int | None:
    """What the driver answers to a question, or None if it doesn't know the question."""
    argument = abi.RknpuAction(flags=action)
    with suppress(OSError):
        port.ioctl(abi.RKNPU_ACTION, argument)
        return int(argument.value)
    return None


def memory_flags(port: Port, version: tuple[int, ...]) -> MemFlag:
    """Those of a cached buffer that starts as zeros."""
    flags = MemFlag.CACHEABLE
    if query(port, Action.GET_IOMMU_EN) == 0:
        flags |= MemFlag.ZEROING  # contiguous memory comes as its last user left it
    else:
        flags |= MemFlag.NON_CONTIGUOUS
    if version >= (0, 9, 7):
        flags |= MemFlag.IOMMU_LIMIT_IOVA_ALIGNMENT
    return flags


def create_request(
    version: tuple[int, ...], flags: int, size: int, domain: int = 0
) -> tuple[int, ctypes.Structure]:
    """The request that creates a buffer under a version of the driver, and its argument."""
    if version < (0, 9, 6):
        return abi.RKNPU_MEM_CREATE_OLD, abi.RknpuMemCreateOld(flags=flags, size=size)
    # One patched 0.9.8 maps a buffer only for the cores in its mask (kenedii/rk3588-pytorch).
    made = abi.RknpuMemCreate(flags=flags, size=size, iommu_domain_id=domain, core_mask=_ALL_CORES)
    return abi.RKNPU_MEM_CREATE, made


def timeout_ms(tasks: int) -> int:
    """How long a submit may take before the kernel resets the NPU."""
    return _TIMEOUT_MS + _TIMEOUT_MS_PER_TASK * tasks


class Rknpu(Driver):
    name = "rknpu"

    def __init__(
        self, port: Port, version: tuple[int, ...], cores: tuple[int, ...], description: str
    ) -> None:
        super().__init__([port], cores, description)
        self.chained = True
        self.mhz = (query(port, Action.GET_FREQ) or 0) // 1_000_000 or 1000
        self._port = port
        self._version = version
        flags = memory_flags(port, version)
        has_iommu = MemFlag.NON_CONTIGUOUS in flags
        self.zones = _DOMAINS if has_iommu and version >= SAFE_DOMAINS_VERSION else 1
        self._pools: dict[tuple[int, Role], Pool] = {}
        self._descriptors: list[Pool] = []
        for domain in range(self.zones):
            create = partial(self._create, flags, domain)
            for role, largest in _LARGEST_ARENA.items():
                self._pools[domain, role] = Pool(create, self._destroy, _SMALLEST_ARENA, largest)
            create_mapped = partial(self._create, flags | MemFlag.KERNEL_MAPPING, domain)
            self._descriptors.append(Pool(create_mapped, self._destroy, 64 * _KIB, _MIB))

    def window(self, core: int, zone: int = 0) -> int:
        return zone

    def flush(self, span: Span) -> list[Call]:
        return self._sync(span, SyncFlag.TO_DEVICE)

    def _job(self, core: int, window: int, reach: Reach, results: Sequence[Span]) -> Job:
        chains = self._chains(reach)
        for chain in chains:
            require_safe(
                chain,
                driver=self.name,
                pingpong=_may_prefetch(chain),
                allocation=lambda iova: reach.holder(iova).arena.handle,
            )
        commands, stored = self._store(chains, window, linked=True)
        addresses = [address for encoded in stored for address in encoded.addresses]
        in_order = [task for chain in chains for task in chain]
        descriptors = self._describe(in_order, addresses, window)
        buffers = [*reach.reads, *reach.writes, commands, descriptors]
        calls = []
        first = descriptors.offset // _DESCRIPTOR
        for chain in chains:
            calls.append(self._submit(core, chain, descriptors.arena, first, buffers))
            first += len(chain)
        for span in results:
            calls += self._sync(span, SyncFlag.FROM_DEVICE)
        return Job(core, calls, buffers, commands)

    def _chains(self, reach: Reach) -> list[list[Task]]:
        """Cuts tasks into the runs that one submit each may hold."""
        longest = LONGEST_CHAIN if self.chained else 1
        starts = [0]
        previous = None
        for index in range(len(reach.tasks)):
            # fp16 chains that move between the kernel's objects of weights have shown stray DMA.
            weights = _fp16_weights(reach, index)
            moves = weights and previous not in (None, weights)
            if moves or index - starts[-1] == longest:
                # A submit opens with a product if it can: some other tasks hang a board there.
                products = (i for i in range(index, starts[-1], -1) if reach.views[i].conv)
                starts.append(next(products, index))
                previous = _fp16_weights(reach, starts[-1])
            previous = weights or previous
        return [reach.part(*ends) for ends in pairwise([*starts, len(reach.tasks)])]

    def _describe(self, tasks: Sequence[Task], addresses: list[int], window: int) -> Placed:
        """Writes the descriptors. A submit names them by index, so they lie on whole multiples."""
        size, pool = _DESCRIPTOR * len(tasks), self._descriptors[window]
        buffer = self.allocate(size, window, Role.COMMANDS, pool, unit=8 * _DESCRIPTOR)
        descriptors = (abi.RknpuTask * len(tasks)).from_address(buffer.address)
        for descriptor, task, address in zip(descriptors, tasks, addresses, strict=True):
            descriptor.enable_mask = task.enable
            descriptor.int_mask = abi.INT_PPU if Enable.PPU in task.enable else abi.INT_DPU
            descriptor.int_clear = abi.INT_ALL
            descriptor.regcfg_amount = length(task) - TAIL_WORDS
            descriptor.regcmd_addr = address
        self._publish(buffer)
        return buffer

    def _submit(
        self, core: int, chain: list[Task], descriptors: Arena, first: int, keep: object
    ) -> Call:
        submit = abi.RknpuSubmit(
            flags=JobFlag.PC | JobFlag.PINGPONG if _may_prefetch(chain) else JobFlag.PC,
            timeout=timeout_ms(len(chain)),
            task_start=first,
            task_number=len(chain),
            task_obj_addr=descriptors.obj_addr,
            iommu_domain_id=descriptors.window,
            core_mask=1 << core,
            fence_fd=-1,
        )
        for slot in range(3):
            submit.subcore_task[slot] = (first, len(chain))
        call = self._step(
            "rknpu_job",
            self._port,
            partial(_submit_failure, core, submit),
            keep,
            request=abi.RKNPU_SUBMIT,
            argument=submit,
            block_signals=self._version < (0, 9, 8),
        )
        call.counts = Counts(submits=1, tasks=len(chain))
        return call

    def _sync(self, span: Span, direction: SyncFlag) -> list[Call]:
        buffer = self._checked(span)
        if not span.size:
            return []
        argument = _lines(buffer.arena, buffer.offset + span.offset, span.size, direction)
        return [self._sync_step(buffer, abi.RKNPU_MEM_SYNC, argument, argument.size)]

    def _zone(self, window: int) -> int:
        return window

    def _pool(self, window: int, role: Role) -> Pool:
        return self._pools[window, role]

    def _create(self, flags: MemFlag, domain: int, size: int) -> Arena:
        size = round_up(size, mmap.PAGESIZE)
        if size >= abi.WINDOW:
            raise self._out_of_memory(size, "the NPU addresses 4 GiB")
        held = sum(arena.size for arena in self._arenas if arena.window == domain)
        if held and held + size > _DOMAIN_BYTES:
            raise self._window_full(size, domain, "a job addresses 4 GiB")
        request, made = create_request(self._version, flags, size, domain)
        try:
            self._switching(request, made, domain)
            place = abi.RknpuMemMap(handle=made.handle)
            self._port.ioctl(abi.RKNPU_MEM_MAP, place)
        except OSError as error:
            if made.obj_addr:
                self._delete(self._port, made.handle, made.obj_addr)
            if error.errno == errno.EINVAL and MemFlag.NON_CONTIGUOUS not in flags:
                raise self._out_of_memory(size, "with the IOMMU off, CMA is short") from error
            # A build without domains refuses the switch. Others ignore it, and then lack room.
            if error.errno == errno.EINVAL and domain and not held:
                cause = "the kernel has no other domain, or another program keeps it from switching"
                raise self._out_of_memory(size, cause) from error
            raise self._allocation_error(size, domain, error) from error
        arena = self._map(
            self._port, domain, made.handle, made.dma_addr, place.offset, size, made.obj_addr
        )
        with self._destroying_on_error(arena):
            self._port.remember_object(made.handle, made.obj_addr)
            if made.dma_addr + size > abi.WINDOW:
                raise self._out_of_memory(size, "the kernel placed it above 4 GiB")
            # The kernel's zeros may still be dirty lines, which would land on a later result.
            self._sync_now(arena, 0, size, SyncFlag.TO_DEVICE | SyncFlag.FROM_DEVICE)
        self.spans_domains |= domain > 0
        return arena

    def _window_full(self, size: int, window: int, cause: str) -> WindowFullError:
        if self._version < SAFE_DOMAINS_VERSION:
            cause += "; for weights past 4 GiB, upgrade to a kernel with rknpu 0.9.8 or later"
        return super()._window_full(size, window, cause)

    def _switching(self, request: int, argument: ctypes.Structure, domain: int) -> None:
        """An ioctl that makes a domain live, which fails after 6 s of other processes' jobs."""
        if domain:
            run_locked(self._port, partial(self._port.ioctl, request, argument), alone=True)
        else:
            self._port.ioctl(request, argument)

    def _write_back(self, arena: Arena, offset: int, size: int) -> None:
        self._sync_now(arena, offset, size, SyncFlag.TO_DEVICE)

    def _sync_now(self, arena: Arena, offset: int, size: int, flags: SyncFlag) -> None:
        try:
            self._switching(abi.RKNPU_MEM_SYNC, _lines(arena, offset, size, flags), arena.window)
        except OSError as error:
            raise FaultError(sync_failure(-(error.errno or 0))) from error

    def _delete(self, port: Port, handle: int, obj_addr: int) -> None:
        port.forget_object(handle)
        port.ioctl(abi.RKNPU_MEM_DESTROY, abi.RknpuMemDestroy(handle=handle, obj_addr=obj_addr))

    def _drain(self, port: Port) -> None:
        """A blocking job ends before its submit returns."""


def _lines(arena: Arena, offset: int, size: int, direction: SyncFlag) -> abi.RknpuMemSync:
    """A sync of the cache lines that a range touches."""
    start = offset - offset % abi.CACHE_LINE
    size = round_up(offset + size, abi.CACHE_LINE) - start
    return abi.RknpuMemSync(flags=direction, obj_addr=arena.obj_addr, offset=start, size=size)


def _may_prefetch(chain: Sequence[Task]) -> bool:
    """Whether the job gets the ping-pong flag, with which the NPU loads a task's registers early.

    Boards have run the flag with plain products alone (mtx512/rk3588-npu, oRKLLM/ork-driver).
    ork-driver clears it for a chain with any other task, and gregordinary/rknpu-submit, whose
    products start the output stage's readers too, never sets it.
    """
    return all(task.enable == _PLAIN_PRODUCT and not task.table_writes for task in chain)


def _fp16_weights(reach: Reach, index: int) -> Arena | None:
    conv = reach.views[index].conv
    if conv and conv.precision is Precision.FLOAT16:
        return reach.holder(reach.tasks[index][conv.weights.address]).arena
    return None


def _submit_failure(core: int, submit: abi.RknpuSubmit, result: int) -> str:
    if result == -errno.ETIMEDOUT:
        cause = (
            f"stopped after {submit.task_counter} of {submit.task_number} tasks, and the kernel "
            f"reset the NPU after {submit.timeout / 1000:.0f} s"
        )
    elif result == -errno.EINVAL:
        cause = "was refused, never reached its core, or met another program's reset of the NPU"
    else:
        cause = f"failed ({os.strerror(-result)})"
    return f"a job on core {core} {cause}"
