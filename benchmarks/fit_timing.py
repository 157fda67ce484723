"""Fits the timing model to published board measurements: `python benchmarks/fit_timing.py`.

It prints the parameters that compiler/timing.py holds, and the errors on configurations left out.
"""

import csv
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pumice.compiler import fitting, pricing, timing
from pumice.compiler.planner import Problem
from pumice.compiler.target import Target
from pumice.host.sizes import ceil_div, cut, deal
from pumice.host.types import Precision
from pumice.isa.geometry import Workload

TABLE = Path(__file__).with_name("published_timings.csv")

# Round numbers, so that a left-out row can't reach the fit through its start.
START = {
    "submit_us": 30.0,
    "rocket_submit_us": 30.0,
    "efficiency": 1.0,
    "input_rate": 3000.0,
    "core_rate": 10000.0,
    "bus_rate": 30000.0,
    "pitch_rate": 1e6,
}

# An fp16 task's time with row-major output over its time with a cube, by tile and row pitch: the
# middle of each range in gregordinary/rockchip-npu-notes, matmul-as-conv.md, 224b139. The board ran
# rocket at about 816 MHz.
PITCH_RATIOS = {
    (256, 384, 256): {8192: 1.185, 16384: 1.515, 32768: 2.15},
    (256, 512, 128): {8192: 1.115, 16384: 1.335, 32768: 1.675},
}


class Row(NamedTuple):
    driver: str
    mhz: float
    precision: Precision
    problem: Problem
    tile: tuple[int, int, int]
    in_rows: bool
    steady: bool
    source: int
    sample: fitting.Sample

    @property
    def configuration(self) -> tuple[object, ...]:
        return self.driver, self.precision, self.problem, self.tile, self.sample.cores


def _lengths(size: int, step: int) -> list[int]:
    return [len(part) for part in cut(range(size), step)]


def _row(cells: dict[str, str]) -> Row:
    """Lays out the tasks of the first core as the source ran them."""
    n = {name: int(text) for name, text in cells.items() if text.isdecimal()}
    precision, cores = Precision[cells["dtype"].upper()], n["cores"]
    rows, columns = _lengths(n["m"], n["rows"]), list(map(int, cells["columns"].split("+")))
    tile, share = (n["rows"], n["depth"], columns[0]), n["n"]
    if cells["split"] == "M":
        rows = rows[: ceil_div(len(rows), cores)]
    else:
        share = len(deal(share, cores, precision.group)[0])
    if len(columns) == 1:
        columns = _lengths(share, columns[0])

    in_rows, tasks = cells["layout"] == "rows", Counter()
    for m, k, (index, width) in product(rows, _lengths(n["k"], n["depth"]), enumerate(columns)):
        loaded = 0 if n["reuse"] and index else precision.nbytes(m * k)
        pitch = n["n"] * n["result_bytes"] if in_rows and m > 1 else 0
        moved = (loaded, precision.nbytes(k * width), m * width * n["result_bytes"])
        tasks[Workload(precision, m * k * width, *moved, pitch)] += 1
    sample = fitting.Sample(tasks, cores, n["submits"], float(cells["us"]))
    problem, steady = Problem(n["m"], n["k"], n["n"]), bool(n["steady"])
    return Row(
        cells["driver"], n["mhz"], precision, problem, tile, in_rows, steady, n["source"], sample
    )


def published() -> list[Row]:
    lines = [line for line in TABLE.read_text("utf-8").splitlines() if not line.startswith("#")]
    return [_row(cells) for cells in csv.DictReader(lines)]


def profile(values: dict[str, float], driver: str, mhz: float) -> timing.Profile:
    fitted = dict(values)
    rocket_submit_us = fitted.pop("rocket_submit_us")
    if driver == "rocket":
        fitted |= {"submit_us": rocket_submit_us, "core_rate": timing.ROCKET_CORE_RATE}
    return timing.Profile(mhz, **fitted)


def pitch_ratios(model: timing.Profile) -> list[float]:
    """Predicted over measured, for each of `PITCH_RATIOS`."""
    ratios = []
    for (m, k, n), by_pitch in PITCH_RATIOS.items():
        cube = Workload(Precision.FLOAT16, m * k * n, 2 * m * k, 2 * k * n, 4 * m * n)
        for pitch, measured in by_pitch.items():
            rows_us = model.submit_us + model.task(cube._replace(output_pitch=pitch), 1)
            ratios.append(rows_us / (model.submit_us + model.task(cube, 1)) / measured)
    return ratios


def modelled(values: dict[str, float], row: Row) -> float:
    """Predicted over measured, on the source's own tasks."""
    return row.sample.predicted(profile(values, row.driver, row.mhz)) / row.sample.us


def planned(values: dict[str, float], row: Row) -> float:
    """The same by `pumice plan --tile`, which chooses the split and the submits itself."""
    cores = tuple(range(row.sample.cores))
    target = Target(row.driver, cores, row.mhz, fitted=profile(values, row.driver, row.mhz))
    form = pricing.form_of(target, row.precision, rows_layout=row.in_rows)
    return pricing.given(target, form, row.problem, row.tile).cost.device_us / row.sample.us


def fit(rows: Sequence[Row]) -> dict[str, float]:
    def ratios(values: dict[str, float]) -> list[float]:
        times = [modelled(values, row) for row in rows]
        return times + pitch_ratios(profile(values, "rocket", 816))

    return fitting.fit(START, ratios)


def left_out(rows: Sequence[Row], groups: Sequence[object]) -> list[dict[str, float]]:
    """For each row, the fit to all rows outside its group."""
    fits = {
        group: fit([row for row, other in zip(rows, groups, strict=True) if other != group])
        for group in dict.fromkeys(groups)
    }
    return [fits[group] for group in groups]


def errors(ratios: Sequence[float]) -> list[float]:
    """The median, the 90th percentile and the largest of the relative errors."""
    return np.percentile(np.abs(np.array(ratios) - 1), [50, 90, 100]).tolist()


def main() -> None:
    everything = published()
    rows = [row for row in everything if row.steady]
    values = fit(rows)
    for name, value in values.items():
        print(f"{name} = {float(f'{value:.3g}')}")
    singly = left_out(rows, [row.configuration for row in rows])
    projects = [max(first for first in (1, 3, 7, 8, 10) if first <= row.source) for row in rows]
    tests = {
        "In the fit": [modelled(values, row) for row in rows],
        "One configuration left out": list(map(modelled, singly, rows)),
        "The same, through `pumice plan --tile`": list(map(planned, singly, rows)),
        "One project left out": list(map(modelled, left_out(rows, projects), rows)),
        "Unsteady rows, never fitted": [modelled(values, r) for r in everything if not r.steady],
        "Row-major over cube output, in the fit": pitch_ratios(profile(values, "rocket", 816)),
    }
    print("\n| Error of device time | Rows | Median | 90th percentile | Largest |")
    print("|---|--:|--:|--:|--:|")
    for name, ratios in tests.items():
        print(f"| {name} | {len(ratios)} | {' | '.join(f'{e:.1%}' for e in errors(ratios))} |")


if __name__ == "__main__":
    main()
