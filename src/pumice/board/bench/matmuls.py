"""Times a matmul with a resident weight, as a whole and by what the executor saw of it."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pumice.board.bench.check import operands, verify
from pumice.compiler import pricing
from pumice.compiler.planner import Problem
from pumice.compiler.schedule import Schedule
from pumice.compiler.target import Target
from pumice.host.executor import CALLER, Event
from pumice.host.types import Precision
from pumice.runtime.device import Device, backend_of, timeline
from pumice.runtime.opening import open_device

MAX_BYTES = 2 << 30
"""Of the two operands and the result together."""

_SECONDS = 0.15
_RUNS = range(3, 200)


class Case(NamedTuple):
    precision: Precision
    rows: int
    depth: int
    columns: int

    def __str__(self) -> str:
        return f"{self.precision.name.lower()} {self.rows}x{self.depth}x{self.columns}"

    @property
    def macs(self) -> int:
        return self.rows * self.depth * self.columns

    def schedule(self, target: Target) -> Schedule:
        return pricing.searched(target, pricing.form_of(target, self.precision), Problem(*self[1:]))


SUITE = (
    Case(Precision.INT8, 1, 2560, 9216),
    Case(Precision.INT8, 256, 3584, 3584),
    Case(Precision.INT8, 512, 2048, 6144),
    Case(Precision.FLOAT16, 512, 3840, 4096),
)


class Timing(NamedTuple):
    """Medians. `device_us` is the busiest core's submits, and `host_us` the caller's own steps."""

    call_us: float
    device_us: float
    host_us: float
    error: float
    events: list[Event]
    """Of the last run."""


def runs_on(npu: Device, case: Case) -> bool:
    """False where every family of the case's type has failed the self-test."""
    return bool(backend_of(npu).target.forms(case.precision))


def busy_us(device: Device, run: Callable[[], object]) -> tuple[float, float, list[Event]]:
    """One run's time on the busiest core, its time in the caller's steps, and its events."""
    with timeline(device) as events:
        run()
    threads: dict[int, float] = defaultdict(float)
    for event in events:
        if event.call.counts.submits or event.thread == CALLER:
            threads[event.thread] += (event.end - event.start) / 1000
    host_us = threads.pop(CALLER, 0.0)
    return max(threads.values(), default=0.0), host_us, events


def _durations(run: Callable[[], object]) -> list[float]:
    durations: list[float] = []
    while len(durations) < (_RUNS.start if sum(durations) > _SECONDS else _RUNS.stop):
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return durations


def measure(device: Device, case: Case) -> Timing:
    """The first run, which compiles and wakes the NPU, isn't timed. The last is checked."""
    _, rows, depth, columns = case
    size = (rows + columns) * depth * case.precision.dtype.itemsize + 4 * rows * columns
    if size > MAX_BYTES:
        raise ValueError(
            f"{case} takes {size / 2**30:.1f} GiB, and the limit is {MAX_BYTES >> 30}: "
            "choose a smaller shape, or predict it with `pumice plan`"
        )
    a, b = operands(*case)
    weight = device.pack(b)
    result = np.asarray(device.matmul(a, weight))

    def run() -> None:
        device.matmul(a, weight, out=result)

    durations = _durations(run)
    result[...] = 0
    # Collecting events slows the caller, so these runs are apart from the timed ones.
    device_us, host_us, events = zip(*(busy_us(device, run) for _ in durations[:15]), strict=True)
    return Timing(
        call_us=1e6 * statistics.median(durations),
        device_us=statistics.median(device_us),
        host_us=statistics.median(host_us),
        error=verify(a, b, result),
        events=events[-1],
    )


def beside_cpu(
    npu: Device, cases: list[Case], runs: dict[str, list[Event]], progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    """The times of each case that the NPU can run. Its events are added to `runs`."""
    if not (usable := [case for case in cases if runs_on(npu, case)]):
        raise ValueError(
            f"{cases[0]} can't run on this NPU: see `pumice selftest`, or change --dtype"
        )
    rows = []
    for case in usable:
        progress(f"Measuring {case}")
        on_npu, cost = measure(npu, case), case.schedule(backend_of(npu).target).cost
        with open_device("cpu") as cpu:
            on_cpu = measure(cpu, case)
        runs[str(case)] = on_npu.events
        facts = {
            "dtype": case.precision.name.lower(),
            "shape": case[1:],
            "measured_device_us": on_npu.device_us,
            "measured_call_us": on_npu.call_us,
            "measured_cpu_us": on_cpu.call_us,
            "predicted_device_us": cost.device_us,
            "predicted_call_us": cost.call_us,
            "error": on_npu.error,
        }
        rows.append(facts)
    return rows
