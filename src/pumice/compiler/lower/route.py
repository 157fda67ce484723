"""Chooses a matmul's schedule, and whether its tasks use device arrays where they lie."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from pumice.compiler.backend import HOST
from pumice.compiler.lower.operands import Features, Sums
from pumice.compiler.planner import Problem, plan
from pumice.compiler.schedule import Schedule
from pumice.compiler.target import Target
from pumice.compiler.tasks.matmul import Layout
from pumice.compiler.view import View
from pumice.driver.abi import CACHE_LINE
from pumice.graph.formats import Format, format_of, product_formats
from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor
from pumice.host.types import ATOM, Precision


class Route(NamedTuple):
    schedule: Schedule
    reads_in_place: bool = False
    writes_in_place: bool = False


def formats(a: Tensor, b: Tensor) -> tuple[Format, Format]:
    """Those of A and B in their product. Raises if the types have none."""
    if isinstance(b.op, PackedWeight):
        return product_formats(a.dtype, b.op.format, a.shape[-1], resident=True)
    return product_formats(a.dtype, format_of(b.dtype), a.shape[-1])


def formats_of(node: Tensor) -> tuple[Format, Format]:
    return formats(node.inputs["a"], node.inputs["b"])


def resident(b: Tensor) -> Any:
    """The `Resident` that holds B, if B is a packed weight."""
    return b.op.held if isinstance(b.op, PackedWeight) else None


def schedule(node: Tensor, target: Target, *, rows_layout: bool = False) -> Schedule:
    """A node's best schedule. `rows_layout` asks for tasks that read and write plain rows."""
    a, b = node.inputs["a"], node.inputs["b"]
    a_format, format = formats(a, b)
    forms = target.forms(format.precision)
    if rows_layout:
        forms = [form for form in forms if form.output_layout is Layout.ROWS]
    batch = math.prod(node.shape[:-2])
    problem = Problem(node.shape[-2], a.shape[-1], node.shape[-1], batch, format.depth_unit)
    packing = weight.packing(format) if (weight := resident(b)) else None
    form = forms[0]._replace(int8_rows=a_format.precision is not format.precision)
    return plan(target, form, problem, packing)


def zone_of(node: Tensor) -> int:
    return int(weight.zone) if (weight := resident(node.inputs["b"])) else 0


def route(node: Tensor, target: Target, features: Features, sums: Sums) -> Route:
    """The planner's schedule, unless tasks on plain rows can use device arrays in place."""
    usual = schedule(node, target)
    if zone_of(node):  # device arrays lie in the first
        return Route(usual)
    form = usual.form
    reads = features.is_plain and _reaches(features.matrices, form.precision)
    reads = reads and node.inputs["b"].shape[-2] == usual.boxes[-1].depth.stop
    writes = sums.is_plain and _reaches(sums.matrices, form.output)
    rows = _on_rows(node, target, form.precision) if reads or writes else None
    writes = writes and rows is not None and _can_write(node, rows, sums)
    # Wide rows are slow to write, and may cost more than the CPU's pass that they save.
    if rows and writes and rows.cost.device_us <= usual.cost.call_us:
        return Route(rows, reads, writes_in_place=True)
    if form.input_layout is Layout.ROWS and target.shares_memory:
        rows = usual
    return Route(rows, reads_in_place=True) if rows and reads else Route(usual)


def _on_rows(node: Tensor, target: Target, precision: Precision) -> Schedule | None:
    """The schedule whose tasks read and write plain rows, if there can be one."""
    if not any(form.output_layout is Layout.ROWS for form in target.forms(precision)):
        return None
    if not target.shares_memory:  # the arrays are in the first core's file
        if resident(node.inputs["b"]):
            return None
        target = replace(target, cores=target.cores[:1])
    rows = schedule(node, target, rows_layout=True)
    return None if node.shape[-2] % rows.form.row_unit else rows


def _can_write(node: Tensor, rows: Schedule, sums: Sums) -> bool:
    """A task writes whole rows, and can't scale its sums or add them to what is there."""
    depth, columns = node.inputs["b"].shape[-2:]
    whole = rows.tile.depth >= depth and rows.tile.columns == columns
    unscaled = not any(format.mode for format in formats_of(node))
    dense = all(m.is_dense and m.span().offset % CACHE_LINE == 0 for m in sums.matrices)
    return whole and unscaled and dense


def _reaches(views: list[View], precision: Precision) -> bool:
    """Whether a task can address these matrices where they lie."""
    first = views[0]
    if not first.buffer or first.buffer.window == HOST or first.dtype != precision.dtype:
        return False
    pitch, row_bytes = first.strides[0], first.shape[1] * first.dtype.itemsize
    regular = first.shape[0] == 1 or (pitch >= row_bytes and pitch % ATOM == 0)
    aligned = all(view.span().offset % ATOM == 0 for view in views)
    return first.has_dense_rows and regular and aligned
