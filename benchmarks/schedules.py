"""Prices the tasks that pumice really emits for ten shapes: `python benchmarks/schedules.py`.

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
from pumice.compiler.tiles import Tiles
from pumice.host.program import Post
from pumice.host.types import Precision
from pumice.isa.registers import CNA, DPU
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
    # int8 rows times int4 weights. The limits are for the call alone.
    Case(Precision.INT4, (1, 2560, 19456), 0.94, 0.94),
    Case(Precision.INT4, (4, 2560, 19456), 1.06, 1.06),
    Case(Precision.INT4, (128, 9728, 2560), 3.5, 3.5),
    Case(Precision.INT4, (128, 6144, 2048), 1.9, 1.9),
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
            size = Precision(task[CNA.CONV_CON1.in_precision]).bits / 8
            loaded = 0 if task[CNA.CBUF_CON0.data_reuse] else m * k * size
            weights, sums = (
                k * n * size,
                Precision(task[DPU.DATA_FORMAT.out_precision]).nbytes(m * n),
            )
            macs = m * k * n / (1024 / size * 1000 * EFFICIENCY)
            streaming = max(macs, weights / CORE, cores * (weights + sums) / BUS)
            busy[core] += TASK + loaded / INPUT + streaming
            host_bytes += sums
    device = max(busy.values())
    return device / 1000, (device + host_bytes / HOST) / 1000


def _plan(case: Case):
    """The planner's schedule, and the CPU milliseconds that finding it took."""
    target, start = Target("rknpu", mhz=1000), time.thread_time()
    form = pricing.form_of(target, case.precision, int8_rows=case.precision is Precision.INT4)
    return pricing.searched(target, form, Problem(*case.shape)), 1000 * (time.thread_time() - start)


def _row(case: Case) -> tuple[list[str], bool]:
    (schedule, first_ms), (_, again_ms) = _plan(case), _plan(case)
    is_w4a8 = case.precision is Precision.INT4
    a, b = operands(Precision.FLOAT16 if is_w4a8 else case.precision, *case.shape)
    with pumice.open("emulator") as npu:
        weight = npu.pack(b, "w4a8" if is_w4a8 else None)
        jobs, result = record(npu, a, weight), npu.matmul(a, weight)
        if is_w4a8:  # what is checked, and what the CPU writes for the NPU, is the codes
            rows, columns = Tiles.of([a.T], "w8a8"), weight._tiles()
            a, b = rows.codes(), columns.codes().T
            verify(a * rows.scales[:, None], b * columns.scales, result)
        else:
            verify(a, b, result)
        tasks, scratch = npu._machine.counters.tasks, backend_of(npu).scratch_bytes
    if tasks != sum(len(job.tasks) for job in jobs):
        raise SystemExit(f"the emulator ran {tasks} tasks, which are not those that were priced")
    (device, call), own = price(jobs, a), schedule.cost
    cells = [
        f"{weight.quant or case.precision.name.lower()} {'x'.join(map(str, case.shape))}",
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
