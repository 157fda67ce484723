"""What the two drivers share: buffers that free themselves, jobs, and a close that is always safe.

A buffer's range returns to its pool when the last view of it dies. That may happen on any thread,
inside the driver's own lock, after `close` or in a forked child, so a finaliser only queues the
range, and whoever holds or next takes the lock frees it.
"""

import atexit
import ctypes
import errno
import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from pumice.driver import abi
from pumice.driver.arena import Arena, Placed, Pool
from pumice.driver.base import Buffer, Job, Role, Span, WindowFullError
from pumice.driver.lock import run_locked
from pumice.driver.port import Port, borrow
from pumice.driver.reach import Reach
from pumice.errors import DeviceError, FaultError, OutOfMemoryError, PumiceError
from pumice.host.call import Call, Counts
from pumice.host.sizes import round_up
from pumice.isa.encoding import Encoded, encode, encoded_size
from pumice.isa.task import Task

if TYPE_CHECKING:
    from pumice.driver.recorder import Recorder

_NO_ADDRESSES = (errno.ENOSPC, errno.EFAULT)


class Gate(ctypes.Structure):
    """`pm_gate` of gate.h."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("inside", "shut", "failed", "adrift"))


class _Lease:
    """Tells when the last view of a buffer dies."""

    __slots__ = ("driver", "held")

    def __init__(self, driver: "Driver", held: tuple[Pool, Arena, int, int]) -> None:
        self.driver = driver
        self.held = held

    def __del__(self) -> None:
        self.driver._release(self.held)


class Driver(ABC):
    """An open NPU. It owns its files of the device node."""

    name: str
    """rknpu or rocket."""

    mhz: int
    """The NPU's clock."""

    chained: bool
    """Whether `job` links tasks so that one submit runs them all. Never on rocket."""

    zones: int
    """How many zones there are. Each has a 4 GiB window for every core, and a job stays in one."""

    spans_domains = False
    """Whether it has left the IOMMU domain that programs share by default. A switch of domains
    waits for all running jobs, whoever's they are."""

    retries = 0
    """How many programs were tried again after a fault."""

    stopped = ""
    """What `stop` was given."""

    def __init__(self, ports: Sequence[Port], cores: tuple[int, ...], description: str) -> None:
        self.cores = cores
        self.sleeps = ports[0].sleeps
        self._ports = list(ports)
        self._recorders: list[Recorder] = []
        self._description = description
        self._gate = Gate()
        self._lock = threading.Lock()
        self._closed = ""  # why the driver can't be used
        self._arenas: set[Arena] = set()
        self._released: deque[tuple[Pool, Arena, int, int]] = deque()
        self._bytes = 0
        _OPEN.add(self)
        _ROOTED.update(ports)

    @abstractmethod
    def window(self, core: int, zone: int = 0) -> int:
        """The address window whose buffers a core's tasks can reach in a zone."""

    @abstractmethod
    def flush(self, span: Span) -> list[Call]:
        """The calls that show the NPU what the CPU wrote."""

    @abstractmethod
    def _job(self, core: int, window: int, reach: Reach, results: Sequence[Span]) -> Job: ...

    @abstractmethod
    def _zone(self, window: int) -> int: ...

    @abstractmethod
    def _pool(self, window: int, role: Role) -> Pool:
        """Called with the lock held."""

    @abstractmethod
    def _write_back(self, arena: Arena, offset: int, size: int) -> None:
        """Shows the NPU what the CPU wrote, now."""

    @abstractmethod
    def _delete(self, port: Port, handle: int, obj_addr: int) -> None:
        """Gives up the kernel's object."""

    @abstractmethod
    def _drain(self, port: Port) -> None:
        """Waits for a file's jobs. Raises `FaultError` if it can't."""

    def _settle(self) -> None:
        """Called between the end of the last job and the closing of the files."""
        return

    def describe(self) -> str:
        """For example "rknpu 0.9.8 at /dev/dri/renderD129"."""
        return self._description

    def allocate(
        self, size: int, window: int, role: Role, pool: Pool | None = None, unit: int = 0
    ) -> Placed:
        """Raises `OutOfMemoryError`, with the sizes, or `WindowFullError` if that says more."""
        if size < 0:
            raise ValueError(f"a buffer can't have {size} bytes")
        if not any(self._reaches(core, window) for core in self.cores):
            raise ValueError(f"no core in use reaches window {window}")
        padded = round_up(size or 1, unit or abi.CACHE_LINE)
        with self._lock:
            self._admit()
            pool = pool or self._pool(window, role)
            arena, offset = pool.take(padded)
            self._bytes += padded
            lease = _Lease(self, (pool, arena, offset, padded))
            reused = min(padded, arena.untouched - offset)
            arena.untouched = max(arena.untouched, offset + padded)
            if reused > 0:
                arena.data[offset : offset + reused] = 0
                self._write_back(arena, offset, reused)
        data = borrow(arena.address + offset, size, lease)
        return Placed(data, arena.iova + offset, window, role, arena, offset)

    def job(
        self,
        core: int,
        tasks: Sequence[Task],
        *,
        reads: Sequence[Buffer],
        writes: Sequence[Buffer],
        results: Sequence[Span],
    ) -> Job:
        """Builds a job that runs `tasks` in order.

        `reads` and `writes` list every buffer that they touch, all in one window, and `results`
        are the parts of `writes` that the CPU reads afterwards. Raises `HazardError` if the
        verifier has any objection.
        """
        if core not in self.cores:
            raise ValueError(f"core {core} is not among those in use, {self.cores}")
        buffers = [*writes, *reads]
        window = self.window(core, self._zone(buffers[0].window) if buffers else 0)
        inputs = [self._placed(buffer, window) for buffer in reads]
        outputs = [self._placed(buffer, window) for buffer in writes]
        return self._job(core, window, Reach(tasks, inputs, outputs), results)

    @property
    def bytes_allocated(self) -> int:
        """The bytes of all live buffers."""
        with self._lock:
            self._free_released()
            return self._bytes

    def discount_memory(self) -> None:
        """Leaves the live buffers out of `bytes_allocated`. They must last until `close`."""
        with self._lock:
            self._admit()
            self._bytes = 0

    def run(self, action: Callable[[], None], alone: bool = False) -> None:
        """Calls what runs jobs under the NPU's lock: `alone`, or beside other processes' jobs."""
        if self._gate.shut:
            raise self._refusal()
        run_locked(self._ports[0], action, alone or self.spans_domains)

    @property
    def suspect(self) -> bool:
        """Whether a job has failed since `acquit`."""
        return bool(self._gate.failed)

    def drain(self) -> None:
        """Waits for jobs that outlived their steps. Raises `FaultError` if one still runs."""
        with self._lock:
            self._admit()
            if self._gate.adrift:
                for port in self._ports:
                    self._drain(port)
                self._gate.adrift = False

    def acquit(self) -> None:
        """Takes note that the NPU works."""
        self._gate.failed = False

    def stop(self, reason: str) -> None:
        """Makes every later run, step and allocation raise a `DeviceError` with `reason`."""
        self.stopped, self._gate.shut = reason, True

    @contextmanager
    def record(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes the jobs that run inside the block to a trace file.

        Raises `TraceError`: at once if the path can't be written, and at the end if nothing ran
        or the recording reached its size limit.
        """
        from pumice.driver.recorder import Recorder  # most programs never pay for its imports

        with Recorder(path, self.name) as recorder:
            with self._lock:
                self._admit()
                for port in self._ports:
                    recorder.attach(port, [arena for arena in self._arenas if arena.port is port])
                self._recorders.append(recorder)
            try:
                yield
            finally:
                self._recorders.remove(recorder)

    def close(self) -> None:
        """Waits for running jobs, then frees everything but a file whose job never ends."""
        if self._closed:
            return
        Call("shut_gate", gate=self._gate).run()
        with self._lock:
            if self._closed:
                return
            self._closed = "the device is closed"
            self._bytes = 0
            busy = set(self._ports if self._gate.adrift else ())
            try:
                for port in self._ports:
                    with suppress(FaultError):
                        self._drain(port)
                        busy.discard(port)
                self._settle()
                # Last zone first, so that the kernel ends in its default domain.
                for arena in sorted(self._arenas, key=lambda arena: -arena.window):
                    if arena.port not in busy:
                        self._destroy(arena)
            finally:
                for port in self._ports:
                    if port not in busy:
                        _ROOTED.discard(port)
                        port.close()
        if busy:
            logging.getLogger("pumice").warning(
                "pumice: a job has still not ended, so its file and memory stay until exit"
            )

    def __del__(self) -> None:
        with suppress(OSError, PumiceError):
            self.close()

    def _admit(self) -> None:
        """Follows `with self._lock`. In a wrapper, Ctrl-C could leave the lock held."""
        if self._closed or self.stopped:
            raise self._refusal()
        self._free_released()

    def _refusal(self) -> DeviceError:
        return DeviceError(self._closed or self.stopped or "the device is closing")

    def _release(self, held: tuple[Pool, Arena, int, int]) -> None:
        if self._closed:
            return
        self._released.append(held)
        if self._ports[0].reentrant and not self._lock.locked():
            with self._lock:
                self._free_released()

    def _free_released(self) -> None:
        while self._released and not (self._closed or self._gate.adrift):
            pool, arena, offset, size = self._released.popleft()
            self._bytes -= size
            pool.give(arena, offset, size)

    def _adopt(self, port: Port) -> None:
        """Takes one more file of the node."""
        self._ports.append(port)
        _ROOTED.add(port)
        for recorder in self._recorders:
            recorder.attach(port)

    def _map(
        self,
        port: Port,
        window: int,
        handle: int,
        iova: int,
        offset: int,
        size: int,
        obj_addr: int = 0,
    ) -> Arena:
        """Maps a new object, or deletes it if that fails."""
        try:
            arena = Arena(port, window, handle, iova, port.mmap(offset, size), obj_addr)
        except OSError as error:
            self._delete(port, handle, obj_addr)
            raise self._allocation_error(size, window, error) from error
        self._arenas.add(arena)
        return arena

    @contextmanager
    def _destroying_on_error(self, arena: Arena) -> Iterator[None]:
        """For a new arena, which no pool knows yet."""
        try:
            yield
        except BaseException:
            self._destroy(arena)
            raise

    def _destroy(self, arena: Arena) -> None:
        self._arenas.remove(arena)
        arena.port.munmap(arena.data)
        # Closing the file frees an object that the kernel refuses to delete now.
        with suppress(OSError):
            self._delete(arena.port, arena.handle, arena.obj_addr)

    def _allocation_error(self, size: int, window: int, error: OSError) -> DeviceError:
        if error.errno in _NO_ADDRESSES:
            return self._window_full(size, window, f"the kernel says: {error.strerror}")
        if error.errno == errno.ENOMEM:
            return self._out_of_memory(size, f"the kernel says: {error.strerror}")
        return DeviceError(f"{self.name} refused a buffer of {_mib(size)}: {error.strerror}")

    def _out_of_memory(self, size: int, cause: str) -> OutOfMemoryError:
        held = sum(arena.size for arena in self._arenas)
        return OutOfMemoryError(
            f"no room on the NPU for {_mib(size)} beside the {_mib(held)} in use ({cause}). "
            "Free some arrays, stop other NPU programs, or use a smaller model"
        )

    def _window_full(self, size: int, window: int, cause: str) -> WindowFullError:
        error = WindowFullError(*self._out_of_memory(size, cause).args)
        error.zone = self._zone(window)
        return error

    def _reaches(self, core: int, window: int) -> bool:
        zone = self._zone(window)
        return 0 <= zone < self.zones and self.window(core, zone) == window

    def _placed(self, buffer: Buffer, window: int | None = None) -> Placed:
        if not isinstance(buffer, Placed) or buffer.arena not in self._arenas:
            raise DeviceError(self._closed or "a buffer belongs to another device")
        if window not in (None, buffer.window):
            raise ValueError(f"a buffer of window {buffer.window} is not in reach of {window}")
        return buffer

    def _checked(self, span: Span) -> Placed:
        """The span's buffer. The vendor kernel would sync whatever range it is given."""
        if min(span.offset, span.size) < 0 or span.offset + span.size > span.buffer.size:
            raise ValueError(
                f"{span.size} bytes at {span.offset} are outside a buffer of {span.buffer.size}"
            )
        return self._placed(span.buffer)

    def _store(
        self, runs: Sequence[Sequence[Task]], window: int, *, linked: bool
    ) -> tuple[Placed, list[Encoded]]:
        """Puts runs of tasks into one command buffer, one after another."""
        commands = self.allocate(sum(map(encoded_size, runs)), window, Role.COMMANDS)
        stored = []
        offset = 0
        for run in runs:
            encoded = encode(run, commands.iova + offset, linked=linked)
            commands.data[offset : offset + encoded.words.nbytes] = encoded.words.view("u1")
            offset += encoded.words.nbytes
            stored.append(encoded)
        self._publish(commands)
        return commands, stored

    def _publish(self, buffer: Placed) -> None:
        with self._lock:
            self._admit()
            self._write_back(buffer.arena, buffer.offset, buffer.size)

    def _step(
        self,
        kernel: str,
        port: Port,
        failure: Callable[[int], str],
        keep: object,
        /,
        **fields: object,
    ) -> Call:
        """A call through the gate. It keeps `keep` alive, and `failure` words its result."""
        call = Call(kernel, gate=self._gate, port=port.entry, **fields)

        def explain(result: int, _kept: object = keep) -> BaseException:
            if result == -errno.ESHUTDOWN:
                return self._refusal()
            return port.diagnosis() or FaultError(failure(result))

        call.explain = explain
        return call

    def _sync_step(
        self, buffer: Placed, request: int, argument: ctypes.Structure, size: int
    ) -> Call:
        fields = {"request": request, "argument": argument}
        call = self._step("gated_ioctl", buffer.arena.port, sync_failure, buffer, **fields)
        call.counts = Counts(bytes_synced=size)
        return call


def sync_failure(result: int) -> str:
    return f"a cache sync failed ({os.strerror(-result)})"


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"


_OPEN: weakref.WeakSet[Driver] = weakref.WeakSet()
# The collector must not take a Port apart in the same pass as a driver that has yet to close it.
_ROOTED: set[Port] = set()


@atexit.register
def _close_all() -> None:
    for driver in list(_OPEN):
        with suppress(OSError, PumiceError):
            driver.close()


def _disown_in_child() -> None:
    for driver in _OPEN:
        driver._gate.shut = 1
        driver._lock = threading.Lock()
        driver._closed = "a device doesn't survive fork: open another in the child process"


os.register_at_fork(after_in_child=_disown_in_child)
