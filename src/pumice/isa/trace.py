"""Trace files: register programs with their input memory and the results to expect.

A trace is a NumPy .npz archive; docs/formats.md describes it. Loading trusts nothing in it.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pumice.host.draft import replacing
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

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Trace":
        """Raises `TraceError` if the file is unreadable, malformed, inconsistent or too large."""
        from pumice.isa.trace_reader import read

        return read(Path(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces `path` in one step. Raises `TraceError` rather than write what can't load."""
        from pumice.isa.trace_reader import read

        target = Path(path)
        with replacing(target, check=lambda draft: read(draft, shown_as=target)) as file:
            np.savez(file, **self._arrays())

    def _arrays(self) -> dict[str, Any]:
        memories: dict[str, Array] = {}
        submits = [_submit_meta(submit, memories) for submit in self.submits]
        nothing = np.zeros(0, np.uint8)
        arrays, kinds = dict(memories), []
        for index, checks in enumerate(self.checks or [Checks(nothing, nothing, nothing)]):
            suffix, dtype = str(index or ""), checks.expected.dtype
            arrays["check_iova" + suffix] = checks.iova.astype("<u4").ravel()
            arrays["check_submit" + suffix] = checks.submit.astype("<u2").ravel()
            arrays["expected" + suffix] = checks.expected.ravel().view(stored_type(dtype))
            kinds.append({"dtype": dtype.name, "atol": checks.atol, "rtol": checks.rtol})
        meta = self.about | kinds[0] | {"more_checks": kinds[1:], "format_version": FORMAT_VERSION}
        meta |= {"regions": self.regions, "submits": submits}
        text = json.dumps(meta, separators=(",", ":"), default=int)
        return arrays | {"meta": np.frombuffer(text.encode(), np.uint8)}


def stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """An archive can't name bfloat16, so it holds the bits."""
    return np.dtype("<u2") if dtype.name == "bfloat16" else dtype


def _submit_meta(submit: Submit, memories: dict[str, Array]) -> dict[str, Any]:
    writes = []
    for iova, data in submit.writes:
        name = f"mem{len(memories)}"
        memories[name] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        writes.append({"iova": iova, "data": name})
    jobs = [asdict(job) for job in submit.jobs]
    if submit.abi == "rocket":
        for job in jobs:
            job["tasks"] = [{"regcmd": t["regcmd"], "amount": t["amount"]} for t in job["tasks"]]
        return {"abi": submit.abi, "fd": submit.fd, "jobs": jobs, "writes": writes}
    for job in jobs:
        del job["flags"]
    ioctl = ("abi", "flags", "core_mask", "task_start", "task_number", "subcore_task")
    return {name: getattr(submit, name) for name in ioctl} | {"jobs": jobs, "writes": writes}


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
