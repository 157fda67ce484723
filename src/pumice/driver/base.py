"""What a driver hands to the compiler: buffers and jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from pumice.errors import OutOfMemoryError
from pumice.host.call import Call
from pumice.host.types import Array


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
    buffers: Sequence[Buffer]
    commands: Buffer
    """Among those, the one with its tasks' words, in their order."""
