"""Prices the tasks that pumice really emits for six shapes: `python benchmarks/schedules.py`.

The prices are predictions for rknpu at 1 GHz on three cores. They come from the tasks' registers
and a fixed model, an earlier fit to the same public timings, so no change to the compiler's own
model can flatter them. Each product also runs on the emulator and is checked. It needs 3 GB.
"""

import time
from collections import Counter
from typing import NamedTuple

import numpy as np

import pumice
from pumice.board.bench.check import operands, verify
from pumice.compiler import pricing
from pumice.compiler.planner import Problem
from pumice.compiler.target import Target
from pumice.host.program import Post
from pumice.host.types import Precision
from pumice.isa.registers import CNA
from pumice.isa.task import Task
from pumice.opset.product import matmul
from pumice.runtime.device import backend_of
from pumice.runtime.traced import Traced

# Microseconds, and bytes per microsecond.
SUBMIT, TASK, EFFICIENCY = 22, 6.3, 0.94
INPUT, CORE, BUS, HOST = 1900, 11500, 30900, 6000


class Case(NamedTuple):
    precision: Precision
    shape: tuple[int, int, int]
    device_ms: float  # the most that the schedule may cost
    call_ms: float


CASES = (
    Case(Precision.INT8, (256, 3584, 3584), 1.85, 3.4),
    Case(Precision.INT8, (1, 2560, 9216), 0.83, 0.85),
    Case(Precision.INT8, (512, 2048, 6144), 3.1, 5.6),
    Case(Precision.FLOAT16, (512, 3840, 4096), 7.3, 12.7),
    Case(Precision.FLOAT16, (1024, 1024, 248320), 230, 415),
    Case(Precision.FLOAT16, (1024, 248320, 1024), 330, 545),
)


class Job(NamedTuple):
    core: int
    submits: int
    tasks: list[Task]


def record(npu: pumice.Device, a: np.ndarray, b: object) -> list[Job]:
    """The jobs of one `npu.matmul(a, b)` as the driver receives them, without running it."""
    backend, built = backend_of(npu), {}
    build = backend.driver.job

    def recording(core, tasks, **buffers):
        job = build(core, tasks, **buffers)
        submits = sum(call.counts.submits for call in job.calls)
        built[job.calls[0]] = Job(core, submits, list(tasks))
        return job

    backend.driver.job = recording
    try:
        traced = Traced(npu._context.site, matmul, [a, b], "npu", None, None)
    finally:
        del backend.driver.job
    program = traced.program.executable.program
    calls = [call for step in program.steps if isinstance(step, Post) for call in step.job.steps]
    return [built[call] for call in calls if call in built]


def price(jobs: list[Job], a: np.ndarray) -> tuple[float, float]:
    """Milliseconds on the device and for the call, with no credit for overlap."""
    busy, host_bytes = Counter(), a.nbytes
    cores = len({job.core for job in jobs})
    for core, submits, tasks in jobs:
        busy[core] += submits * SUBMIT
        for task in tasks:
            m = task[CNA.DATA_SIZE0.datain_width] * task[CNA.DATA_SIZE0.datain_height]
            k, n = task[CNA.DATA_SIZE1.datain_channel], task[CNA.WEIGHT_SIZE2.weight_kernels]
            loaded = 0 if task[CNA.CBUF_CON0.data_reuse] else m * k * a.itemsize
            weights, sums = k * n * a.itemsize, m * n * 4
            macs = m * k * n / (1024 / a.itemsize * 1000 * EFFICIENCY)
            streaming = max(macs, weights / CORE, cores * (weights + sums) / BUS)
            busy[core] += TASK + loaded / INPUT + streaming
            host_bytes += sums
    device = max(busy.values())
    return device / 1000, (device + host_bytes / HOST) / 1000


def _plan(case: Case):
    """The planner's schedule, and the CPU milliseconds that finding it took."""
    target, start = Target("rknpu", mhz=1000), time.thread_time()
    form = pricing.form_of(target, case.precision)
    return pricing.searched(target, form, Problem(*case.shape)), 1000 * (time.thread_time() - start)


def _row(case: Case) -> tuple[list[str], bool]:
    (schedule, first_ms), (_, again_ms) = _plan(case), _plan(case)
    a, b = operands(case.precision, *case.shape)
    with pumice.open("emulator") as npu:
        weight = npu.pack(b)
        jobs = record(npu, a, weight)
        verify(a, b, npu.matmul(a, weight))
        tasks, scratch = npu._machine.counters.tasks, backend_of(npu).scratch_bytes
    if tasks != sum(len(job.tasks) for job in jobs):
        raise SystemExit(f"the emulator ran {tasks} tasks, which are not those that were priced")
    (device, call), own = price(jobs, a), schedule.cost
    cells = [
        f"{case.precision.name.lower()} {'x'.join(map(str, case.shape))}",
        f"{'x'.join(map(str, schedule.tile[1:]))}, by {schedule.split}",
        f"{device:.3g} ({case.device_ms:g})",
        f"{call:.3g} ({case.call_ms:g})",
        f"{own.device_us / 1000:.3g} / {own.call_us / 1000:.3g}",
        f"{tasks} / {sum(job.submits for job in jobs)}",
        f"{scratch / 1e6:.1f}",
        f"{first_ms:.1f} / {again_ms:.2f}",
    ]
    return cells, device <= case.device_ms and call <= case.call_ms and scratch <= 256e6


def main() -> None:
    print(
        "| M x K x N | Tile, split | Device ms (limit) | Call ms (limit) | `pumice plan` ms "
        "| Tasks / submits | Scratch MB | Planning ms, new / again |\n|---|---|" + "--:|" * 6
    )
    rows = []
    for case in CASES:
        rows.append(_row(case))
        print("| " + " | ".join(rows[-1][0]) + " |", flush=True)
    print("\nEvery result matches a sampled float64 reference, and every control fails.")
    if not all(within for _, within in rows):
        raise SystemExit("a schedule is over its limit")


if __name__ == "__main__":
    main()
