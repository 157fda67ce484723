"""Fits the prices of convolutions to published times: `python benchmarks/fit_convolution.py`.

It prints the rates that compiler/timing.py holds, and the errors on layers left out of the fit.
"""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pumice.compiler import fitting, timing
from pumice.host.sizes import round_up
from pumice.host.types import Precision
from pumice.isa.geometry import Workload, image_workload
from pumice.isa.windows import Sweep

TABLE = Path(__file__).with_name("published_layers.csv")

# Round numbers, so that a left-out row can't reach the fit through its start. The profiler's time
# for each layer is fitted too, though pumice's layers don't have it.
START = {"profiler_us": 50.0, "input_rate": 10000.0, "efficiency": 1.0, "table_per_cycle": 2.0}


class Row(NamedTuple):
    run: int
    work: Workload
    us: float


def published() -> list[Row]:
    lines = [line for line in TABLE.read_text("utf-8").splitlines() if not line.startswith("#")]
    rows = []
    for cells in csv.DictReader(lines):
        times = cells.pop("us").split("+")
        n = {name: int(text) for name, text in cells.items()}
        down, across = (Sweep(n["stride"] * n[s], n[s], n["taps"]) for s in ("height", "width"))
        shape = (down, across), n["channels"], round_up(n["kernels"], 32), False
        work = image_workload(Precision.INT8, Precision.INT8, *shape)
        work = work._replace(looks_up=bool(n["table"]))
        rows += [Row(n["run"], work, float(us)) for us in times]
    return rows


def modelled(values: dict[str, float], row: Row) -> float:
    """Predicted over measured."""
    rates = timing.ImageRates(*(values[name] for name in START))
    return timing.profile("rknpu").image_task(row.work, 1, rates) / row.us


def fit(rows: Sequence[Row]) -> dict[str, float]:
    return fitting.fit(START, lambda values: [modelled(values, row) for row in rows])


def main() -> None:
    first, second = ([row for row in published() if row.run == run] for run in (1, 2))
    values = fit(first)
    for name, value in values.items():
        print(f"{name} = {float(f'{value:.3g}')}")
    shapes = dict.fromkeys(row.work for row in first)
    without = {work: fit([row for row in first if row.work != work]) for work in shapes}
    tests = {
        "In the fit": [modelled(values, row) for row in first],
        "One shape left out": [modelled(without[row.work], row) for row in first],
        "A second run at another size, never fitted": [modelled(values, row) for row in second],
    }
    print("\n| Error of a layer's time | Layers | Median | 90th percentile | Largest |")
    print("|---|--:|--:|--:|--:|")
    for name, ratios in tests.items():
        errors = np.percentile(np.abs(np.array(ratios) - 1), [50, 90, 100])
        print(f"| {name} | {len(ratios)} | {' | '.join(f'{e:.0%}' for e in errors)} |")


if __name__ == "__main__":
    main()
