"""The C executor, which runs a whole program in one call, without the GIL."""

import ctypes
import os
import weakref
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pumice.errors import DeviceError, FaultError
from pumice.host.call import Call, Counts
from pumice.host.library import library
from pumice.host.program import Program

CALLER = 3
"""The thread number of the CPU steps. The cores' workers are 0 to 2."""

_THREADS = CALLER + 1

library.pm_executor_open.argtypes = (ctypes.c_void_p, ctypes.c_bool)
library.pm_executor_open.restype = ctypes.c_void_p
library.pm_executor_close.argtypes = (ctypes.c_void_p,)
library.pm_executor_run.argtypes = (ctypes.c_void_p,) * 3
library.pm_executor_run.restype = ctypes.c_bool


class _Report(ctypes.Structure):
    _fields_ = (
        ("counts", ctypes.c_int64 * len(Counts._fields) * _THREADS),
        ("results", ctypes.c_int64 * _THREADS),
        ("failed", ctypes.c_int64 * _THREADS),
        ("events", ctypes.c_void_p),
        ("event_capacity", ctypes.c_int64),
        ("event_count", ctypes.c_int64),
    )


class Event(NamedTuple):
    """When a call ran, in nanoseconds of the monotonic clock."""

    call: Call
    thread: int
    start: int
    end: int


def _close(handle: int, process: int) -> None:
    if os.getpid() == process:  # a forked child has none of the workers
        library.pm_executor_close(handle)


class Executor:
    """Runs one program at a time. With `workers`, each NPU core's jobs get a thread."""

    def __init__(self, *, workers: bool) -> None:
        self._report = _Report()
        self._handle = library.pm_executor_open(ctypes.addressof(self._report), workers)
        if not self._handle:
            raise DeviceError("can't start the worker threads: check `ulimit -u` and free memory")
        self.close = weakref.finalize(self, _close, self._handle, os.getpid())
        self.close.atexit = False  # a daemon thread may still be inside a run
        self.timeline: list[Event] | None = None
        """While this is a list, every call that runs is added to it."""

    @property
    def counts(self) -> Counts:
        """The totals of all steps so far."""
        return Counts(*map(sum, zip(*self._report.counts, strict=True)))

    def run(self, program: Program, arguments: Sequence[int] = ()) -> None:
        """Stops at the first step that fails, waits for running jobs, and raises its error."""
        if self.timeline is None:
            self._run(program, arguments)
        else:
            self.timeline += self._run_timed(program, arguments)

    def _run(self, program: Program, arguments: Sequence[int]) -> None:
        report = self._report
        report.results[:] = [0] * _THREADS
        values = array("q", arguments)
        if library.pm_executor_run(self._handle, program.address, values.buffer_info()[0]):
            raise self._error(program)

    def _error(self, program: Program) -> BaseException:
        """Of several, an interrupt comes first, and last a fault, which alone is tried again."""
        steps = program.steps_by_address()
        failures = zip(self._report.failed, self._report.results, strict=True)
        errors = [steps[address].error(result) for address, result in failures if result]
        return min(errors, key=lambda e: (isinstance(e, Exception), isinstance(e, FaultError)))

    def _run_timed(self, program: Program, arguments: Sequence[int]) -> list[Event]:
        report = self._report
        events = np.zeros((sum(1 for _ in program.walk()), 4), np.int64)
        report.events = events.ctypes.data
        report.event_capacity, report.event_count = len(events), 0
        try:
            self._run(program, arguments)
        finally:
            report.events = None
        calls = {step.address: step for step in program.walk() if isinstance(step, Call)}
        return [Event(calls[key], *rest) for key, *rest in events[: report.event_count].tolist()]
