"""Collects the steps of one program, and lends it scratch memory."""

import ctypes
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.backend import HOST, Backend
from pumice.compiler.schedule import JOB_TASKS
from pumice.compiler.view import View
from pumice.driver.base import Buffer, Job, Role, Span
from pumice.graph.node import Tensor
from pumice.host.call import Call, Counts
from pumice.host.program import Post, Program, Step, Wait
from pumice.host.types import Array, Piece, element_code
from pumice.isa.geometry import Workload
from pumice.isa.task import Task


def table(pieces: Sequence[Piece]) -> "ctypes.Array[ctypes.c_int64]":
    """Pieces as a kernel takes them."""
    words = [word for piece in pieces for word in piece]
    return (ctypes.c_int64 * len(words))(*words)


class WaitingSums(NamedTuple):
    """A product whose sums a later node will gather. Until then its `buffers` stay lent."""

    table: Array
    """Of `pm_sums`."""
    result: View
    buffers: set[Buffer | None]
    nbytes: int
    """What gathering all of it reads."""


class Builder:
    """Scratch is lent until the end of the node that asked for it, unless it holds the result."""

    def __init__(self, backend: Backend, pool: str = "") -> None:
        """Programs share scratch if their builders name the same `pool`."""
        self.backend = backend
        self._pool = pool
        self.target = backend.target
        self.steps: list[Step] = []
        self.views: dict[Tensor, View] = {}
        self.destinations: dict[tuple[Tensor, int], View] = {}
        """Where the caller wants some results, by their node and their index in it."""
        self.kept: list[object] = []
        """What the steps point into."""
        self.before_run: dict[object, Callable[[], None]] = {}
        self.waiting: dict[Tensor, WaitingSums] = {}
        self.rest: Iterator[float] | None = None
        """What the node in hand has left for later. It pauses whenever it would wait for the NPU,
        and says for how many microseconds. Other nodes may add their steps meanwhile."""
        self.families: set[str] = set()
        self.remarks: list[str] = []
        """For `explain`, on the node in hand, as are `families`."""
        self.lent: dict[Buffer, tuple[int, Role]] = {}
        self._free: dict[tuple[int, Role], list[Buffer]] = {}
        self._slots: Counter[tuple[int, Role, int]] = Counter()
        self._posts: Counter[int] = Counter()
        self._jobs: dict[object, tuple[Program, list[Job]]] = {}

    def scratch(self, size: int, window: int = HOST, role: Role = Role.INPUT) -> Buffer:
        """At least `size` bytes, which hold junk."""
        size = self.backend.size_class(size, window)
        free = self._free.setdefault((window, role), [])
        roomy = window == HOST or self.target.shares_memory
        fits = [buffer for buffer in free if buffer.size == size or (roomy and buffer.size > size)]
        if fits:
            buffer = min(fits, key=lambda buffer: buffer.size)
            free.remove(buffer)
        else:
            self._slots[window, role, size] += 1
            slot = (self._pool, self._slots[window, role, size])
            buffer = self.backend.scratch(size, window, role, slot)
            self.kept.append(buffer)
        self.lent[buffer] = (window, role)
        return buffer

    def release(self, buffer: Buffer) -> None:
        """Takes scratch back. No job that is still running may use it."""
        self._free[self.lent.pop(buffer)].append(buffer)

    def temporary(self, shape: tuple[int, ...], dtype: Any) -> View:
        buffer = self.scratch(math.prod(shape) * np.dtype(dtype).itemsize)
        return View.dense(buffer.address, shape, dtype, buffer)

    def result(self, node: Tensor, index: int = 0, *, any_pitch: bool = False) -> View:
        """Dense memory for a node's result. `any_pitch` asks only that each row be dense."""
        wanted = self.destinations.get((node, index))
        if wanted and (wanted.is_dense or (any_pitch and wanted.has_dense_rows)):
            return wanted
        return self.temporary(*node.results[index] if node.results else (node.shape, node.dtype))

    def results(self, node: Tensor) -> list[View]:
        return [self.result(node, index) for index in range(len(node.results) or 1)]

    def call(self, kernel: str, *, cpu_macs: int = 0, **fields: Any) -> Call:
        self.backend.pace(fields.values())
        call = Call(kernel, **fields)
        if cpu_macs:
            call.counts = Counts(cpu_macs=cpu_macs)
        self.steps.append(call)
        return call

    def copy(self, source: View, out: View) -> None:
        """Copies between views of one shape, casting between float types."""
        if not out.size:
            return
        shapes = [(1, out.size), *((n, out.size // n) for n in _leading_sizes(out.shape))]
        for shape in shapes:
            if (x := source.reshape(shape)) and (y := out.reshape(shape)):
                self._convert(x, y)
                return
        shortest = int(np.argmin([n if n > 1 else math.inf for n in out.shape[:-1]]))
        for index in range(out.shape[shortest]):
            key = (slice(None),) * shortest + (index,)
            self.copy(source.index(key), out.index(key))

    def _convert(self, x: View, out: View) -> None:
        self.call(
            "convert",
            x=x.address,
            x_type=element_code(x.dtype),
            x_row_stride=x.strides[0],
            x_column_stride=x.strides[1],
            out=out.address,
            out_type=element_code(out.dtype),
            out_row_stride=out.strides[0],
            out_column_stride=out.strides[1],
            rows=out.shape[0],
            width=out.shape[1],
        )

    def dense(self, view: View, dtype: Any = None) -> View:
        """The view itself if it is dense and of that type, or else such a copy."""
        dtype = dtype or view.dtype
        if view.is_dense and view.dtype == dtype:
            return view
        out = self.temporary(view.shape, dtype)
        self.copy(view, out)
        return out

    def reshaped(self, view: View, shape: tuple[int, ...]) -> View:
        result = view.reshape(shape) or self.dense(view).reshape(shape)
        assert result
        return result

    def rows(self, view: View, width: int, dtype: Any = np.float32) -> View:
        """The view as a matrix of dense rows, copied only if it has to be."""
        shape = (view.size // width, width)
        matrix = view.reshape(shape)
        if matrix and matrix.has_dense_rows and matrix.dtype == dtype:
            return matrix
        return self.reshaped(self.dense(view, dtype), shape)

    def flush(self, span: Span) -> None:
        self.steps += self.backend.flush(span)

    def post(
        self,
        hand: int,
        tasks: Sequence[Task],
        *,
        reads: Sequence[Buffer],
        results: Sequence[Span],
        internal: Sequence[Buffer] = (),
        macs: int = 0,
        works: Sequence[Workload] = (),
        busy_cores: int = 1,
    ) -> list[Job]:
        """Starts tasks on the target's `hand`-th core. `wait` must follow.

        `works` are the tasks' own, for predictions, and `busy_cores` get such a job at once.
        """
        driver, core = self.backend.driver, self.target.cores[hand]
        assert driver
        # Waves that take turns on the same scratch often repeat a job to the byte.
        key = (core, *results, *((*task.values.values(), task.table_writes) for task in tasks))
        self.backend.pace(() if key in self._jobs else tasks)
        if key not in self._jobs:
            writes = list(dict.fromkeys([*internal, *(span.buffer for span in results)]))
            only_read = [buffer for buffer in dict.fromkeys(reads) if buffer not in writes]
            jobs = [
                driver.job(
                    core,
                    tasks[start : start + JOB_TASKS],
                    reads=only_read,
                    writes=writes,
                    results=results if start + JOB_TASKS >= len(tasks) else (),
                )
                for start in range(0, len(tasks), JOB_TASKS)
            ]
            self._jobs[key] = Program([call for job in jobs for call in job.calls], keep=jobs), jobs
        program, jobs = self._jobs[key]
        cost = self.target.profile.job(works, busy_cores)
        self.steps.append(Post(core, program, Counts(npu_macs=macs), *cost))
        self._posts[hand] += 1
        return jobs

    def posts(self, hand: int) -> int:
        """How many jobs a core has been given so far."""
        return self._posts[hand]

    def wait(self, hand: int, posts: int | None = None) -> None:
        """Waits for a core's first `posts` jobs, or for all of them."""
        later = 0 if posts is None else self._posts[hand] - posts
        self.steps.append(Wait(self.target.cores[hand], later))

    @contextmanager
    def aside(self) -> Iterator[list[Step]]:
        """Collects steps into a list of their own, for the body of a loop.

        A body may not run at all, so later waits can't count on its jobs.
        """
        outer, posts, self.steps = self.steps, self._posts.copy(), []
        try:
            yield self.steps
        finally:
            self.steps, self._posts = outer, posts
            self._jobs.clear()


def _leading_sizes(shape: tuple[int, ...]) -> Iterator[int]:
    return itertools.accumulate(shape[:-1], int.__mul__)
