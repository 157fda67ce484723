"""Draws docs/roofline.png: `python benchmarks/roofline.py`. It needs matplotlib.

The rows of a task set how often each weight byte is used, so they take the place of arithmetic
intensity. Rates are for one core and in shares of its peak, which puts every type on one plot.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from fit_timing import published
from schedules import CASES

from pumice.compiler import pricing, timing
from pumice.compiler.planner import Problem
from pumice.compiler.target import Target

PICTURE = Path(__file__).parents[1] / "docs" / "roofline.png"

_MARKERS = {"int8": "o", "int4": "s", "float16": "^"}
_MEASURED, _PREDICTED = "#1f6fb2", "#d95f02"


def _percent_of_peak(precision, problem, mhz, cores, us):
    macs = problem.rows * problem.depth * problem.columns
    return 100 * macs / us / (timing.MACS_PER_CYCLE[precision] * mhz * cores)


def _roofs(axes, profile):
    rows = np.geomspace(0.8, 400, 200)
    peak = 1024 * profile.mhz  # bytes of weight that the MAC array meets in a microsecond
    roof = 100 * np.minimum(rows * profile.core_rate / peak, profile.efficiency)
    axes.plot(rows, roof, color="black", label="the fitted model's roof")
    stream = f"weight stream, {profile.core_rate / 1000:.1f} GB/s a core"
    axes.annotate(stream, (2, 2.6), rotation=36, fontsize=9)
    axes.annotate(f"MAC array, {profile.efficiency:.0%} of peak", (95, 99), fontsize=9)


def _points(axes, points, label, **style):
    for name, marker in _MARKERS.items():
        if own := [point[1:] for point in points if point[0].name.lower() == name]:
            axes.scatter(*zip(*own, strict=True), marker=marker, label=f"{label}, {name}", **style)


def main() -> None:
    target = Target("rknpu", mhz=1000)
    measured, predicted = [], []
    for row in published():
        if row.steady and row.driver == "rknpu" and row.sample.us > 300:
            share = _percent_of_peak(
                row.precision, row.problem, row.mhz, row.sample.cores, row.sample.us
            )
            measured.append((row.precision, row.tile[0], share))
    for precision, shape, *_ in CASES:
        schedule = pricing.searched(target, pricing.form_of(target, precision), Problem(*shape))
        share = _percent_of_peak(precision, Problem(*shape), 1000, 3, schedule.cost.device_us)
        predicted.append((precision, schedule.tile.rows, share))

    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    _roofs(axes, target.profile)
    _points(axes, measured, "others, measured", color=_MEASURED, s=28)
    _points(axes, predicted, "pumice, predicted", facecolors="none", edgecolors=_PREDICTED, s=70)
    axes.set(xscale="log", yscale="log", ylim=(0.7, 130), xlabel="Rows in a task")
    axes.set(ylabel="Device rate, % of the cores' peak")
    axes.set_title("RK3588 matmuls under rknpu, of more than 0.3 ms")
    axes.set_xticks(ticks := [1, 2, 4, 8, 16, 32, 64, 128, 256], list(map(str, ticks)))
    axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50, 100], list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", fontsize=9)
    figure.savefig(PICTURE, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main()
