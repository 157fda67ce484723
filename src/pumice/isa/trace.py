"""Trace files: register programs with their input memory and the results to expect.

A trace is a NumPy .npz archive; docs/formats.md describes it. Loading trusts nothing in it.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pumice.host.types import Array

FORMAT_VERSION = 1

MOST_DATA_BYTES = 1 << 30
MOST_META_BYTES = 64 << 20
MOST_MAPPED_BYTES = 2 << 30
MOST_WRITTEN_BYTES = 4 << 30
MOST_REGIONS = 16384
MOST_SUBMITS = 65535
MOST_TASKS = 250_000
MOST_ARRAYS = 100_000

_PINGPONG = 1 << 2  # among the flags of rknpu's submit


@dataclass
class TraceTask:
    """A task as it is handed to the kernel. Only rknpu has the fields after `amount`."""

    regcmd: int
    amount: int  # words: without the tail on rknpu, with it on rocket
    enable_mask: int = 0
    op_idx: int = 0
    int_mask: int = 0x300
    int_clear: int = 0x1FFFF
    regcfg_offset: int = 0


@dataclass
class TraceJob:
    """Tasks for one core, or for any (-1). Only rocket has `flags`."""

    core: int
    chained: bool
    tasks: list[TraceTask]
    flags: int = 0


class Write(NamedTuple):
    """Bytes that the host puts into device memory."""

    iova: int
    data: Array


@dataclass
class Submit:
    """Host writes, then one ioctl. Only rocket has `fd`, and only rknpu the fields after it."""

    abi: str
    jobs: list[TraceJob]
    writes: list[Write] = field(default_factory=list)
    fd: int = 0
    flags: int = 0
    core_mask: int = 0
    task_start: int = 0
    task_number: int = 0
    subcore_task: list[tuple[int, int]] = field(default_factory=list)

    @property
    def pingpong(self) -> bool:
        """Whether the PC fetches a task while the one before runs. On rocket it always does."""
        return self.abi == "rocket" or bool(self.flags & _PINGPONG)


@dataclass
class Checks:
    """Elements of one type: where each lies, the submit after which it is read, and its value."""

    iova: Array
    submit: Array
    expected: Array
    atol: float = 0.0
    rtol: float = 0.0


@dataclass
class Trace:
    """`about` holds the free-form part of the file's `meta`, such as `name` and `source`."""

    regions: list[tuple[int, int]]
    submits: list[Submit]
    checks: list[Checks]
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def abi(self) -> str:
        return self.submits[0].abi


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """An archive can't name bfloat16, so it holds the bits."""
    return np.dtype("<u2") if dtype.name == "bfloat16" else dtype


def merged(regions: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The regions in order, with those that touch or overlap joined into one."""
    joined: list[tuple[int, int]] = []
    for iova, size in sorted(regions):
        if joined and iova <= sum(joined[-1]):
            start, length = joined[-1]
            joined[-1] = (start, max(length, iova + size - start))
        else:
            joined.append((iova, size))
    return joined
