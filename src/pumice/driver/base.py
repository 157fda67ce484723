"""What the compiler needs of a kernel driver: memory, cache maintenance and jobs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from pumice.errors import OutOfMemoryError
from pumice.host.call import Call
from pumice.host.types import Array
from pumice.isa.task import Task


class WindowFullError(OutOfMemoryError):
    """The addresses of one zone have run out, though the machine's memory may not have."""

    zone = 0


class Role(Enum):
    """Who writes a buffer. Keeping the roles apart keeps CPU and NPU off each other's lines."""

    WEIGHT = auto()  # by the CPU, rarely
    INPUT = auto()  # by the CPU, at each run
    OUTPUT = auto()  # by the NPU, and read by the CPU
    INTERNAL = auto()  # by the NPU, and never touched by the CPU
    COMMANDS = auto()  # by the driver


@dataclass(eq=False)
class Buffer:
    """Memory that both sides reach, on a 64-byte boundary. It is freed with its last reference.

    Views of `data` and the calls that touch it count as references. A new buffer holds zeros,
    for the NPU as for the CPU, and has no dirty cache lines.
    """

    data: Array
    iova: int
    window: int

    @property
    def size(self) -> int:
        return self.data.size

    @cached_property
    def address(self) -> int:
        """Where the CPU finds it."""
        return self.data.ctypes.data

    def span(self, offset: int = 0, size: int | None = None) -> "Span":
        return Span(self, offset, self.size - offset if size is None else size)


class Span(NamedTuple):
    """The live bytes of a buffer."""

    buffer: Buffer
    offset: int
    size: int


@dataclass(eq=False)
class Job:
    """Tasks that are verified, encoded and in device memory, which they hold while this lives.

    `calls` run in order on one thread. When they have all succeeded, the tasks have run and the
    CPU may read the results. They carry their own `counts`, the MACs aside.
    """

    core: int
    calls: list[Call]
    buffers: list[Buffer]


class Driver(ABC):
    """An open NPU."""

    name: str
    """rknpu or rocket."""

    cores: tuple[int, ...]
    """The cores in use."""

    sleeps: bool
    """As `Port.sleeps`."""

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

    @abstractmethod
    def describe(self) -> str:
        """For example "rknpu 0.9.8 at /dev/dri/renderD129"."""

    @abstractmethod
    def window(self, core: int, zone: int = 0) -> int:
        """The address window whose buffers a core's tasks can reach in a zone."""

    @abstractmethod
    def allocate(self, size: int, window: int, role: Role) -> Buffer:
        """Raises `OutOfMemoryError`, with the sizes, or `WindowFullError` if that says more."""

    @property
    @abstractmethod
    def bytes_allocated(self) -> int:
        """The bytes of all live buffers."""

    @abstractmethod
    def discount_memory(self) -> None:
        """Leaves the live buffers out of `bytes_allocated`. They must last until `close`."""

    @abstractmethod
    def flush(self, span: Span) -> list[Call]:
        """The calls that show the NPU what the CPU wrote."""

    @abstractmethod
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

    @abstractmethod
    def run(self, action: Callable[[], None], alone: bool = False) -> None:
        """Calls what runs jobs under the NPU's lock: `alone`, or beside other processes' jobs."""

    @property
    @abstractmethod
    def suspect(self) -> bool:
        """Whether a job has failed since `acquit`."""

    @abstractmethod
    def drain(self) -> None:
        """Waits for jobs that outlived their steps. Raises `FaultError` if one still runs."""

    @abstractmethod
    def acquit(self) -> None:
        """Takes note that the NPU works."""

    @abstractmethod
    def stop(self, reason: str) -> None:
        """Makes every later run, step and allocation raise a `DeviceError` with `reason`."""

    @abstractmethod
    def record(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Writes the jobs that run inside the block to a trace file.

        Raises `TraceError`: at once if the path can't be written, and at the end if nothing ran
        or the recording reached its size limit.
        """

    @abstractmethod
    def close(self) -> None:
        """Waits for running jobs, then frees everything but a file whose job never ends."""
