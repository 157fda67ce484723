"""The schedule of one matmul with a resident weight, from its sizes alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler import planner
from pumice.compiler.backend import Backend
from pumice.compiler.families import FORMS, Form
from pumice.compiler.planner import Packing, Problem
from pumice.compiler.schedule import Schedule, Steps
from pumice.compiler.streaming import most_columns
from pumice.compiler.target import Target
from pumice.compiler.tasks.matmul import Layout, rows_that_fit
from pumice.compiler.weights import Packed
from pumice.graph.formats import Format
from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor
from pumice.graph.slices import wanted_slice
from pumice.host.sizes import round_up
from pumice.host.types import Precision


@dataclass(frozen=True)
class _Planned:
    """All that the compiler needs of a weight to schedule a matmul: how it would be packed.

    With a `backend`, the matmul can also be lowered.
    """

    chosen: Packing
    shape: tuple[int, int]
    backend: Backend | None
    zone: int = 0

    def packing(self, _: Format) -> Packing:
        return self.chosen

    def packed(self, format: Format, packing: Packing) -> Packed:
        assert self.backend
        return Packed(self.backend, self.shape, format, packing, self.zone)


def planned_weight(
    target: Target,
    shape: Any,
    format: Format,
    dtype: np.dtype[Any],
    experts: int = 1,
    backend: Backend | None = None,
) -> Tensor:
    """A resident weight without data, for a graph that is only priced."""
    packing = planner.resident_packing(target, (shape[0], shape[1] // experts), format)
    return Tensor(PackedWeight(format, _Planned(packing, shape, backend)), shape, dtype)


def form_of(
    target: Target, precision: Precision, *, rows_layout: bool = False, int8_rows: bool = False
) -> Form:
    """The form that the compiler uses, or would use if the board had passed it."""
    known = [form for form in FORMS[target.driver] if form.precision is precision]
    form = (target.forms(precision) or known)[0]._replace(int8_rows=int8_rows)
    return form._replace(output_layout=Layout.ROWS) if rows_layout else form


def searched(target: Target, form: Form, problem: Problem) -> Schedule:
    """What `Device.matmul` runs on a weight from `Device.pack`, if int4 passes its wanted slice."""
    certified = wanted_slice(problem.depth)
    packing = planner.choose_packing(target, form, problem._replace(rows=1), certified)
    return planner.plan(target, form, problem, packing)


def given(target: Target, form: Form, problem: Problem, tile: tuple[int, int, int]) -> Schedule:
    """A schedule with this tile, whether or not pumice would run it."""
    rows, depth = min(tile[0], problem.rows) * form.halves, min(tile[1], problem.depth)
    forms = (form, *target.certified_forms(form))
    form = next((f for f in forms if rows <= f.rows and depth <= f.depth), form)
    form = form._replace(depth_unit=32)
    units = (1, form.depth_unit, form.precision.group)
    sides = zip(tile, problem[:3], units, strict=True)
    steps = Steps(1, *(round_up(min(step, size), unit) for step, size, unit in sides))
    return planner.fixed(target, form, problem, steps)


def objections(schedule: Schedule) -> list[str]:
    """Why pumice would not run a schedule."""
    form, (_, rows, depth, columns) = schedule.form, schedule.tile
    columns = min(columns, len(schedule.boxes[0].columns))
    found = [schedule.target.objection(form.family)]
    most_rows = form.rows // form.halves
    if rows > most_rows or depth > form.depth or columns > form.columns:
        largest = f"{most_rows} x {form.depth} x {form.columns}"
        found.append(f"the tile is outside {largest}, the largest that pumice uses here")
    if rows > (room := max(0, rows_that_fit(form.precision, depth) // form.halves)):
        found.append(
            f"only {room} rows of K = {depth} leave the weights a safe share of the buffer"
        )
    else:
        for k in sorted({depth, schedule.boxes[-1].depth.stop % depth} - {0}):
            a, _ = schedule.matrices(rows, k, columns)
            if (most := most_columns(a, columns)) < columns:
                found.append(
                    f"no board is known to stream weights at K = {k}, where only {most} columns fit"
                )
    return [text for text in found if text]
