"""Searches the schedules of a matmul for the least predicted time of the whole call."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pumice.compiler.families import Form
from pumice.compiler.schedule import Box, Schedule, Steps
from pumice.compiler.streaming import most_columns
from pumice.compiler.target import CPU, Target
from pumice.compiler.tasks.matmul import Layout, Matrix, rows_that_fit
from pumice.graph.formats import Format
from pumice.graph.slices import SAFE_SLICE, covers, wanted_slice
from pumice.host.sizes import ceil_div, deal, even_step, round_up
from pumice.host.types import Precision
from pumice.isa.rules.streaming import has_streamed

_DEPTHS = (256, 384, 512, 768, 1024, 1280, 1536, 2048, 3072)
_MOST_PADDING = 0.15  # of K, since a resident weight's padding takes memory
_FEW_ROWS = 16  # which take so little room that halving them frees none worth having
_SERVED_ROWS = (1, 256)  # a resident weight is packed for decode and prefill alike
_CORE_US = 2.0  # the caller's cost of one more job, which settles ties for fewer cores
_HOST_SHARE = 0.7  # of the CPU's time that counts, since some of it overlaps the NPU's


class Problem(NamedTuple):
    """[batch, rows, depth] @ [batch, depth, columns]. K slices are multiples of `depth_unit`."""

    rows: int
    depth: int
    columns: int
    batch: int = 1
    depth_unit: int = 32

    def padded(self, form: Form) -> "Problem":
        unit = max(self.depth_unit, form.depth_unit)
        columns = round_up(self.columns, form.precision.group)
        return self._replace(depth=round_up(self.depth, unit), columns=columns, depth_unit=unit)


class Packing(NamedTuple):
    """How a resident weight is cut: into K slices, and into a share for each address window."""

    slice: int
    split: str  # N or K
    shares: tuple[tuple[range, range], ...]  # depth and columns, padded


def _boxes(problem: Problem, form: Form, split: str, cores: int, depth: int) -> tuple[Box, ...]:
    whole = Box(*map(range, (problem.batch, problem.rows, problem.depth, problem.columns)))
    side, unit = {
        "batch": ("batch", 1),
        "M": ("rows", form.row_unit),
        "K": ("depth", depth),
        "N": ("columns", form.precision.group),
    }[split]
    parts = deal(len(getattr(whole, side)), cores, unit)
    return tuple(whole._replace(**{side: part}) for part in parts)


def _width(form: Form, rows: int, depth: int, boxes: tuple[Box, ...]) -> int:
    """The columns of each NPU tile.

    All K slices share one width, because the CPU sums their results tile by tile. So a short last
    slice that may not stream narrows the others too.
    """
    depths = (depth, boxes[-1].depth.stop % depth or depth)
    inputs = (Matrix(form.precision, rows * form.halves, k, form.input_layout) for k in depths)
    most = min(most_columns(a, form.columns) for a in inputs)
    return even_step(len(boxes[0].columns), most, form.precision.group)


def _tilings(
    target: Target, form: Form, boxes: tuple[Box, ...], depth: int, split: str, resident: bool
) -> Iterator[Schedule]:
    """The schedule with the largest tiles, since each tile streams its weights again.

    At a depth where weights may not stream, fewer rows leave room for more columns. So there a
    schedule with half the rows follows.
    """
    all_rows, all_columns = len(boxes[0].rows), len(boxes[0].columns)
    if target.driver == "cpu":  # no field limits the columns here, but scratch does
        rows = even_step(all_rows, form.rows)
        columns = min(form.columns, max(1024, (1 << 20) // rows))
        tile = Steps(1, rows, depth, even_step(all_columns, columns, form.precision.group))
        yield Schedule(target, form, boxes, tile, split, resident)
        return
    unit = ceil_div(form.row_unit, form.halves)
    most = min(form.rows, rows_that_fit(form.precision, depth)) // form.halves
    rows = even_step(all_rows, most, unit)
    heights = [rows]
    widest = even_step(all_columns, form.columns, form.precision.group)
    if rows > _FEW_ROWS and _width(form, rows, depth, boxes) < widest:
        heights.append(even_step(all_rows, round_up(rows // 2, unit), unit))
    for rows in heights:
        tile = Steps(1, rows, depth, _width(form, rows, depth, boxes))
        yield Schedule(target, form, boxes, tile, split, resident)


@lru_cache
def _streaming_depths(form: Form, unit: int) -> list[int]:
    return [k for k in range(unit, form.depth + 1, unit) if has_streamed(form.precision, k)]


def _slicings(
    target: Target, form: Form, problem: Problem, *more: int
) -> list[tuple[Problem, int]]:
    """The K slices worth trying, each with the problem that it cuts, whose K may be padded.

    Even slices come first. Some give each core the same number of slices. Beside each stand the
    nearest depths at which weights may stream. The last of those slices is tried as it falls, and
    also padded with zeros to such a depth. `more` are further depths to try.
    """
    whole, unit = problem.depth, problem.depth_unit
    counts = {ceil_div(whole, min(depth, form.depth)) for depth in (*_DEPTHS, form.depth)}
    shared_out = {round_up(count, len(target.cores)) for count in counts}
    counts |= {count for count in shared_out if whole >= 128 * count}
    depths = {round_up(ceil_div(whole, count), unit) for count in counts}
    if target.driver == "cpu":
        return [(problem, max(depths))]

    streaming = _streaming_depths(form, unit)
    depths.update(more)
    for even in list(depths):
        depths.update([k for k in streaming if k <= even][-1:])
        depths.update([k for k in streaming if k >= even][:1])
    slicings = {(whole, min(depth, whole)) for depth in depths}
    # Tasks that write rows are for operands that stay where they lie, and so can't be padded.
    for depth in depths.intersection(streaming) if form.output_layout is not Layout.ROWS else ():
        tail = whole % depth or depth
        padded = whole - tail + min(k for k in streaming if k >= tail)
        if padded <= whole * (1 + _MOST_PADDING):
            slicings.add((padded, min(depth, padded)))
    in_order = sorted(slicings, key=lambda slicing: (slicing[0], -slicing[1]))
    return [(problem._replace(depth=padded), depth) for padded, depth in in_order]


def _splits(target: Target, form: Form, problem: Problem, depth: int) -> dict[tuple[Box, ...], str]:
    """Each distinct way to share a problem among the cores, with the side that it cuts."""
    splits = ["N", "K", "batch"] + (["M"] if target.shares_memory else [])
    found: dict[tuple[Box, ...], str] = {}
    for split, cores in [("N", 1), *((split, len(target.cores)) for split in splits)]:
        found.setdefault(_boxes(problem, form, split, cores, depth), split)
    return found


def _candidates(
    target: Target, form: Form, problem: Problem, depth: int, resident: bool
) -> Iterator[Schedule]:
    for boxes, split in _splits(target, form, problem, depth).items():
        yield from _tilings(target, form, boxes, depth, split, resident)


def _score(schedule: Schedule) -> float:
    cost = schedule.cost
    host_us = cost.call_us - cost.device_us
    return cost.device_us + _HOST_SHARE * host_us + _CORE_US * len(schedule.boxes)


def _forms(target: Target, form: Form, rows: int, slice: int) -> list[Form]:
    """Those for a resident weight: the plainest that is deep enough, and any with more rows."""
    plainest, *others = [f for f in (form, *target.certified_forms(form)) if f.depth >= slice] or [
        form
    ]
    needs_more = rows * form.halves > plainest.rows
    return [plainest, *(f for f in others if needs_more and f.rows > plainest.rows)]


@lru_cache(maxsize=4096)
def plan(target: Target, form: Form, problem: Problem, packing: Packing | None = None) -> Schedule:
    """The best schedule for a resident weight's packing, or for a B that each call packs."""
    problem = problem.padded(form)
    if packing is None:
        slicings = _slicings(target, form, problem)
        found = [s for slicing in slicings for s in _candidates(target, form, *slicing, False)]
    elif target.driver == "rknpu":
        depth, columns = packing.shares[0]
        problem = problem._replace(depth=len(depth), columns=len(columns))
        forms = _forms(target, form, problem.rows, packing.slice)
        found = [s for f in forms for s in _candidates(target, f, problem, packing.slice, True)]
    else:
        boxes = tuple(Box(range(1), range(problem.rows), *share) for share in packing.shares)
        form = _forms(target, form, problem.rows, packing.slice)[0]
        found = list(_tilings(target, form, boxes, packing.slice, packing.split, True))
    return min(found, key=_score)


@lru_cache(maxsize=4096)
def plan_visit(target: Target, form: Form, problem: Problem, packing: Packing) -> Schedule:
    """For one expert of many. They share their submits, so each is cut over all the cores.

    A tile may have fewer rows than the problem.
    """
    if target.driver == "rknpu":
        whole = Problem(problem.rows, *map(len, packing.shares[0]))
        boxes = _boxes(whole, form, "N", len(target.cores), packing.slice)
    else:
        boxes = tuple(Box(range(1), range(problem.rows), *share) for share in packing.shares)
    form = _forms(target, form, 1, packing.slice)[0]
    return next(_tilings(target, form, boxes, packing.slice, packing.split, True))


def fixed(target: Target, form: Form, problem: Problem, tile: Steps) -> Schedule:
    """The best split over the cores for a given tile of a resident weight."""
    splits = _splits(target, form, problem.padded(form), tile.depth).items()
    return min((Schedule(target, form, b, tile, split, True) for b, split in splits), key=_score)


@lru_cache(maxsize=4096)
def choose_packing(target: Target, form: Form, problem: Problem, certified: int = 0) -> Packing:
    """The packing with the least geometric mean of predicted times for decode and prefill.

    `certified` is the slice that 4-bit weights have passed.
    """
    deep = [each for each in target.certified_forms(form) if each.depth >= certified > SAFE_SLICE]
    if deep and deep[0].input_layout is form.input_layout:
        problem = problem.padded(deep[0])
        slicings = _slicings(target, deep[0], problem, certified)
        slicings = [each for each in slicings if covers(certified, each[1], problem.depth)]
    else:
        problem = problem.padded(form)
        slicings = _slicings(target, form, problem)
    windows = 1 if target.shares_memory else len(target.cores)
    packings = []
    for padded, depth in slicings:
        for split in ("N", "K") if windows > 1 else ("N",):
            boxes = _boxes(padded, form, split, windows, depth)
            packings.append(Packing(depth, split, tuple((b.depth, b.columns) for b in boxes)))

    def score(packing: Packing) -> float:
        return math.prod(
            _score(plan(target, form, problem._replace(rows=m), packing)) for m in _SERVED_ROWS
        )

    return min(packings, key=score)


def resident_packing(
    target: Target, shape: tuple[int, int], format: Format, certified: int = 0
) -> Packing:
    """That of a [K, N] weight, which is the CPU's if the target can't multiply by it.

    4-bit weights are taken to pass the slice that their shape wants, unless `certified` is given.
    """
    if not all(shape):
        return Packing(32, "N", ())
    if not target.forms(format.precision):
        target = CPU
    problem = Problem(1, *shape, depth_unit=format.depth_unit)
    form = target.forms(format.precision)[0]
    if format.precision is not Precision.INT4:
        return choose_packing(target, form, problem)
    form = form._replace(int8_rows=format.is_rounded)
    return choose_packing(target, form, problem, certified or wanted_slice(shape[0]))
