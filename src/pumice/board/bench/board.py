"""Measures a board's own parameters, and stores them for the planner.

Each parameter of the timing model has a shape that it dominates, on one core or on all.
"""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pumice.board.bench import matmuls
from pumice.board.bench.check import operands
from pumice.board.bench.matmuls import Case
from pumice.board.doctor import examine, kernel_faults
from pumice.compiler import fitting, timing
from pumice.driver.port import System
from pumice.host import threads
from pumice.host.types import Precision
from pumice.runtime.device import Device, backend_of
from pumice.runtime.opening import open_board, open_device
from pumice.runtime.selftest.record import Identity, load, locked

LARGEST_ERROR = 0.25
"""A refit whose median error is beyond this describes noise, and is not stored."""

_INT8, _FP16 = Precision.INT8, Precision.FLOAT16
_FLOOR = Case(_INT8, 1, 32, 32)
_STREAM = Case(_INT8, 1, 2048, 8192)
_INTEGER, _FLOAT = Case(_INT8, 128, 1024, 3072), Case(_FP16, 128, 1024, 1536)
_ON_ONE_CORE = (
    _FLOOR,
    Case(_FP16, 4, 64, 64),
    Case(_INT8, 1, 32, 65536),  # many short tasks
    Case(_INT8, 128, 2048, 32),  # mostly input
    Case(_FP16, 256, 1024, 16),
    Case(_FP16, 256, 512, 512),  # mostly MACs
    _STREAM,
    _FLOAT,
)
_ON_ALL_CORES = (_STREAM, Case(_INT8, 32, 1024, 6144), _FLOAT, _INTEGER)
_FITTED = ("submit_us", "task_us", "efficiency", "input_rate", "core_rate", "bus_rate")
_COPY_BYTES = 16 << 20  # beyond the CPU's caches
_COPY_SECONDS = 0.1


class Calibration(NamedTuple):
    """All measured. Rates are in GB/s: the NPU's of weights, the CPU's of bytes copied."""

    smallest_job_us: float
    npu_rate_alone: float
    npu_rate_beside_cpu: float
    cpu_rate_alone: float
    cpu_rate_beside_npu: float
    published_model_error: float
    refit_error: float
    parameters: dict[str, float]


def _sample(device: Device, case: Case, measured: matmuls.Timing) -> fitting.Sample:
    schedule = case.schedule(backend_of(device).target)
    tasks = schedule.tasks(schedule.boxes[0], schedule.wave())
    # The driver may cut a job into several submits, so they are counted as they ran.
    own = [event for event in measured.events if event.thread == device.cores[0]]
    submits = sum(event.call.counts.submits for event in own)
    return fitting.Sample(tasks, len(schedule.boxes), submits, measured.device_us)


def _cpu_parameters() -> dict[str, float]:
    with open_device("cpu") as cpu:
        stream, integer, floats = (
            case.macs / matmuls.measure(cpu, case).call_us for case in (_STREAM, _INTEGER, _FLOAT)
        )
    return {"cpu_stream_rate": stream, "cpu_integer_macs": integer, "cpu_float_macs": floats}


@contextmanager
def _copying() -> Iterator[list[float]]:
    """Keeps all big cores but one copying memory. Each leaves its rate in the list."""
    count = max(1, threads.count() - 1)
    ready, done, rates = threading.Barrier(count + 1), threading.Event(), list[float]()
    blocks = np.ones((count, 2, _COPY_BYTES), np.uint8)

    def copy(index: int) -> float:
        ready.wait()
        start, copies = time.perf_counter(), 0
        while not (copies and done.is_set()):
            np.copyto(blocks[index, 0], blocks[index, 1])
            copies += 1
        return copies * _COPY_BYTES / (time.perf_counter() - start) / 1e9

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(copy, index) for index in range(count)]
        try:
            ready.wait()
            yield rates
        finally:
            ready.abort()
            done.set()
    rates += [future.result() for future in futures]


def _contention(device: Device) -> tuple[float, float, float, float]:
    precision = _INT8 if matmuls.runs_on(device, _STREAM) else _FP16
    a, b = operands(*_STREAM._replace(precision=precision))
    weight = device.pack(b)
    device.matmul(a, weight)

    def streaming() -> float:
        deadline, durations = time.perf_counter() + _COPY_SECONDS, list[float]()
        while not durations or time.perf_counter() < deadline:
            durations.append(matmuls.busy_us(device, lambda: device.matmul(a, weight))[0])
        return b.nbytes / statistics.median(durations) / 1000

    npu_alone = streaming()
    with _copying() as cpu_alone:
        time.sleep(_COPY_SECONDS)
    with _copying() as cpu_beside:
        npu_beside = streaming()
    return npu_alone, npu_beside, sum(cpu_alone), sum(cpu_beside)


def calibrate(system: System, device: Device, progress: Callable[[str], None]) -> Calibration:
    """`device` is open on `system`. Types that have failed its self-test are left out."""
    target = backend_of(device).target
    samples, host_rates = [], []
    with open_board(system, target.driver, device.cores[:1]) as one_core:
        for npu, cases in ((one_core, _ON_ONE_CORE), (device, _ON_ALL_CORES)):
            for case in [case for case in cases if matmuls.runs_on(npu, case)]:
                progress(f"Calibrating on {len(npu.cores)} core(s): {case}")
                measured = matmuls.measure(npu, case)
                samples.append(_sample(npu, case, measured))
                if case in (_INTEGER, _FLOAT):
                    own = backend_of(npu).target
                    cost = case.schedule(own).cost
                    host_bytes = (cost.call_us - cost.device_us) * own.profile.host_rate
                    host_rates.append(host_bytes / measured.host_us)

    def error(profile: timing.Profile) -> float:
        return statistics.median(abs(s.predicted(profile) / s.us - 1) for s in samples)

    published = timing.profile(target.driver, target.mhz)
    refit = fitting.refit(published, _FITTED, samples)
    parameters = {name: getattr(refit, name) for name in _FITTED}
    progress("Measuring the CPU, and its contention with the NPU")
    parameters |= {"host_rate": statistics.median(host_rates), **_cpu_parameters()}
    smallest = min(sample.us for sample in samples)
    return Calibration(smallest, *_contention(device), error(published), error(refit), parameters)


def store(system: System, device: Device, calibration: Calibration) -> str:
    """Adds the refit to the board's record, and returns that file's path."""
    driver = backend_of(device).driver
    assert driver
    identity = Identity.of(system, driver, emulated=False)
    with locked(identity):
        record = load(identity)
        record.fits[f"{driver.mhz:g}"] = calibration.parameters
        record.save()
    return str(identity.path)


class Watch:
    """Watches a board's settings and its kernel log from the start of the measurements."""

    def __init__(self, system: System, npu: Device, note: Callable[[str], None]) -> None:
        self._system, self._npu, self._note = system, npu, note
        findings = examine(system)
        self._soc = findings[0].text
        self._warnings = [f._asdict() for f in findings if f.status in ("warning", "unknown")]
        for finding in findings:
            if finding.status == "warning":
                note(f"Warning: {finding.topic}: {finding.text}. Cure: {finding.cure}")
        self._faults = set(kernel_faults(system)[1] or ())

    def facts(self, refit: bool) -> dict[str, Any]:
        calibration = calibrate(self._system, self._npu, self._note) if refit else None
        lines = kernel_faults(self._system)[1]
        faults = None if lines is None else len(set(lines) - self._faults)
        facts = {"soc": self._soc, "doctor": self._warnings, "kernel_faults": faults}
        # Under `pumice run`, only the device tree gives the emulator away.
        facts["emulated"] = "emulated" in self._soc
        if not calibration:
            return facts
        sound = not faults and calibration.refit_error <= LARGEST_ERROR
        path = store(self._system, self._npu, calibration) if sound else None
        return facts | {"calibration": calibration._asdict(), "refit_stored_in": path}
