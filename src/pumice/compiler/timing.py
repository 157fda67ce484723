"""Predicted times on a board, in microseconds.

A task loads its input, then streams its weights past it. It then takes as long as the slowest of
the MAC array, its core's weight stream and the memory bus that the busy cores share.

A task on an image has rates of its own. It also waits for the output stage, and its MAC array works
on whole blocks of channels, however few are real.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pumice.driver import rocket
from pumice.host.types import Precision
from pumice.isa.geometry import Workload

MACS_PER_CYCLE = {
    Precision.INT4: 2048,
    Precision.INT8: 1024,
    Precision.INT16: 512,
    Precision.FLOAT16: 512,
    Precision.BFLOAT16: 512,
    Precision.TF32: 256,
}
"""For one core, from the RK3588's technical reference manual."""

FREE_PITCH = 4096
"""The widest row of a row-major result that is measured to cost nothing."""

ROCKET_CORE_RATE = 5400.0
"""gregordinary/rockchip-npu-notes measures half of rknpu's weight stream, for no known reason."""

STOCK_MHZ = {"rknpu": 1000.0, "rocket": float(rocket.STOCK_MHZ), "cpu": 1000.0}

_ROCKET_SUBMIT_US = 47.9


class ImageRates(NamedTuple):
    """benchmarks/fit_convolution.py gives `input_rate`, `efficiency` and `table_per_cycle`.

    The vendor's profiler counts 8 outputs in a cycle. Its own time hides a task's fixed cost, so
    `task_us` is on the safe side of the 3 to 5 us that matmuls are reported to take.
    """

    task_us: float = 6.3
    input_rate: float = 9720.0
    efficiency: float = 0.935
    table_per_cycle: float = 2.0
    outputs_per_cycle: float = 8.0


IMAGES = ImageRates()


class Profile(NamedTuple):
    """A board under one driver and clock. Rates are in bytes or MACs per microsecond.

    benchmarks/fit_timing.py gives the defaults up to `pitch_rate`. docs/performance.md says where
    the others come from.
    """

    mhz: float
    submit_us: float = 44.1
    efficiency: float = 0.884
    input_rate: float = 3330.0
    core_rate: float = 11200.0
    bus_rate: float = 31600.0
    pitch_rate: float = 521000.0
    task_us: float = 4.0
    host_rate: float = 6000.0
    cpu_stream_rate: float = 18000.0
    cpu_integer_macs: float = 115000.0
    cpu_float_macs: float = 45000.0

    def limits(self, work: Workload, cores: int) -> dict[str, float]:
        """How long each resource needs for a task, once its input is on chip."""
        mac_rate = MACS_PER_CYCLE.get(work.precision, 1) * self.mhz * self.efficiency
        return {
            "MAC array": work.macs / mac_rate,
            "weight stream": work.weight_bytes / self.core_rate,
            "memory bus": cores * (work.weight_bytes + work.output_bytes) / self.bus_rate,
        }

    def stepping(self, work: Workload) -> float:
        """What row-major output adds: a step from row to row, in each group of columns."""
        if work.output_pitch <= FREE_PITCH:
            return 0.0
        steps = work.output_bytes / (4 * work.precision.group)
        return steps * (work.output_pitch - FREE_PITCH) / self.pitch_rate

    def image_task(self, work: Workload, cores: int, rates: ImageRates = IMAGES) -> float:
        writing = rates.table_per_cycle if work.looks_up else rates.outputs_per_cycle
        cycles = max(work.cycles / rates.efficiency, work.outputs / writing)
        shared = cores * (work.weight_bytes + work.output_bytes) / self.bus_rate
        running = max(cycles / self.mhz, work.weight_bytes / self.core_rate, shared)
        return rates.task_us + work.input_bytes / rates.input_rate + running

    def task(self, work: Workload, cores: int) -> float:
        if work.cycles:
            return self.image_task(work, cores)
        loading = work.input_bytes / self.input_rate
        return self.task_us + loading + self.stepping(work) + max(self.limits(work, cores).values())

    def job(self, works: Sequence[Workload], cores: int) -> tuple[float, int]:
        """The time of one submit with these tasks, and the bytes that they move over the bus."""
        moved = sum(work.input_bytes + work.weight_bytes + work.output_bytes for work in works)
        return self.submit_us + sum(self.task(work, cores) for work in works), moved

    def on_cpu(self, work: Workload) -> float:
        """The same work on the board's four big cores."""
        rate = self.cpu_float_macs if work.precision.is_float else self.cpu_integer_macs
        moved = work.input_bytes + work.weight_bytes + work.output_bytes
        return max(work.macs / rate, moved / self.cpu_stream_rate)


def profile(driver: str, mhz: float = 0) -> Profile:
    mhz = mhz or STOCK_MHZ[driver]
    if driver == "rocket":
        return Profile(mhz, submit_us=_ROCKET_SUBMIT_US, core_rate=ROCKET_CORE_RATE)
    return Profile(mhz)
