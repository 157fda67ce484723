"""Schedules cover their problem once, stay in bounds, and cost what their tasks cost."""

import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pumice.compiler.planner import Problem, choose_packing, fixed, plan, resident_packing
from pumice.compiler.pricing import objections
from pumice.compiler.schedule import JOB_TASKS, JOB_US, Steps
from pumice.compiler.target import Target
from pumice.compiler.tasks.matmul import matmul_task, rows_that_fit
from pumice.graph.formats import FORMATS
from pumice.graph.slices import wanted_slice
from pumice.host.types import Precision
from pumice.isa.registers import CNA
from pumice.isa.verifier import verify

sizes = st.one_of(st.integers(1, 300), st.integers(1, 5000))
precisions = [Precision.INT4, Precision.INT8, Precision.FLOAT16, Precision.BFLOAT16]


@st.composite
def schedules(draw):
    cores = draw(st.sampled_from([(0,), (1, 2), (0, 1, 2)]))
    target = Target(draw(st.sampled_from(["rknpu", "rocket"])), cores)
    form = draw(st.sampled_from(target.forms(draw(st.sampled_from(precisions)))))
    problem = Problem(draw(sizes), draw(sizes), draw(sizes), 1, draw(st.sampled_from([32, 64])))
    if draw(st.booleans()):
        certified = 0
        if form.precision is Precision.INT4:
            form, certified = (
                form._replace(int8_rows=draw(st.booleans())),
                wanted_slice(problem.depth),
            )
        return problem, plan(
            target, form, problem, choose_packing(target, form, problem, certified)
        )
    problem = problem._replace(batch=draw(st.integers(1, 5)))
    return problem, plan(target, form, problem)


def jobs_of(schedule):
    return [list(schedule.tiles(box)) for wave in schedule.waves for box in wave if box]


def covers(parts, size):
    parts = sorted(parts, key=lambda part: part.start)
    return [part.start for part in parts] + [size] == [0] + [part.stop for part in parts]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(schedules())
def test_tiles_cover_the_problem_once_and_stay_in_range(case):
    problem, schedule = case
    form, padded = schedule.form, problem.padded(schedule.form)
    jobs = jobs_of(schedule)
    tiles = [tile for job in jobs for tile in job]
    depth = schedule.boxes[-1].depth.stop
    assert padded.depth <= depth <= 1.15 * padded.depth
    assert all(tile.depth.start < problem.depth for tile in tiles)
    sides = [set(parts) for parts in zip(*tiles, strict=True)]
    assert all(map(covers, sides, (padded.batch, padded.rows, depth, padded.columns)))
    assert len(set(tiles)) == len(tiles) == math.prod(map(len, sides))

    for tile in tiles:
        a, c = schedule.matrices(*map(len, tile[1:]))
        assert a.rows <= min(form.rows, rows_that_fit(form.precision, a.columns))
        assert a.columns <= form.depth and a.columns % form.depth_unit == 0
        assert c.columns <= form.columns and c.columns % form.precision.group == 0
    profile, cores = schedule.target.profile, len(schedule.boxes)
    for job in jobs:
        works = Counter(schedule.work(*map(len, tile[1:])) for tile in job)
        assert len(job) <= JOB_TASKS
        assert sum(n * profile.task(work, cores) for work, n in works.items()) <= JOB_US
    cost = schedule.cost
    assert (cost.tasks, cost.submits) == (len(tiles), len(jobs))


STREAMED = {Precision.FLOAT16: (384, 768, 1280), Precision.INT8: (544, 1792)}


def findings(schedule):
    """Of one task of each shape, from its registers."""
    found = []
    for shape in {tuple(map(len, tile[1:])) for job in jobs_of(schedule) for tile in job}:
        a, c = schedule.matrices(*shape)
        task = matmul_task(a, c, schedule.target.driver, features=0, weights=0, output=0)
        found += [finding.rule for finding in verify([task], driver=schedule.target.driver)]
        streams = task[CNA.WEIGHT_SIZE0.weight_bytes] > 32768 * task[CNA.CBUF_CON0.weight_bank]
        if streams and a.columns % 512 and a.columns not in STREAMED.get(a.precision, ()):
            found.append("streams")
    return found


@settings(max_examples=300, deadline=None, derandomize=True)
@given(schedules())
def test_weights_stream_only_at_depths_that_boards_have_streamed(case):
    assert findings(case[1]) == []


def test_the_reported_hang_is_found_in_a_given_tile():
    target = Target("rknpu", (0,))
    form = target.forms(Precision.FLOAT16)[0]
    schedule = fixed(target, form, Problem(64, 2016, 64), Steps(1, 64, 2016, 64))
    assert set(findings(schedule)) == {"streams", "streamed-depth"}
    assert "K = 2016, where only 32 columns fit" in objections(schedule)[0]


@pytest.mark.parametrize("shape", [(576, 576), (2048, 12288), (6144, 2048), (1000, 3000)])
def test_under_rocket_each_weight_byte_is_in_one_share(shape):
    target = Target("rocket")
    form, problem = target.forms(Precision.INT8)[0], Problem(1, *shape)
    packing, padded = choose_packing(target, form, problem), problem.padded(form)
    depth = packing.shares[-1][0].stop
    assert sum(len(k) * len(n) for k, n in packing.shares) == depth * padded.columns
    schedule = plan(target, form, problem._replace(rows=300), packing)
    assert [(box.depth, box.columns) for box in schedule.boxes] == list(packing.shares)


@pytest.mark.parametrize(
    ("precision", "shape"),
    [(Precision.INT8, (256, 3584, 3584)), (Precision.FLOAT16, (300, 2560, 1000))],
)
def test_the_search_comes_close_to_trying_every_tile(precision, shape):
    target, problem = Target("rknpu"), Problem(*shape)
    form = target.forms(precision)[0]
    tiles = [
        Steps(1, rows, depth, columns)
        for depth in range(256, form.depth + 1, 128)
        for rows in range(16, min(form.rows, rows_that_fit(precision, depth)) + 1, 16)
        for columns in (256, 1024, 4096)
    ]
    times = [fixed(target, form, problem, tile).cost.call_us for tile in tiles]
    chosen = plan(target, form, problem, choose_packing(target, form, problem)).cost.call_us
    assert chosen <= 1.1 * min(times) < max(times) / 2


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
@pytest.mark.parametrize("shape", [(576, 3072), (2560, 19456), (9728, 2560), (6144, 2048)])
def test_w4a8_tasks_are_of_sizes_that_boards_have_run(driver, shape):
    """The limits are the sources' own, not those of the table of forms."""
    target, format = Target(driver), FORMATS["w4a8"]
    form = target.forms(Precision.INT4)[0]._replace(int8_rows=True)
    packing, layouts = resident_packing(target, shape, format), set()
    for rows in (1, 3, 8, 65, 128, 256):
        schedule = plan(target, form, Problem(rows, *shape, depth_unit=64), packing)
        assert findings(schedule) == []
        for sizes in {tuple(map(len, tile[1:])) for job in jobs_of(schedule) for tile in job}:
            a, c = schedule.matrices(*sizes)
            limits = {"WIDE": (128, 2, 2048), "PANELS": (256, 8, 1888), "TALL": (256, 4, 2048)}
            most, unit, deepest = limits[a.layout.name]
            assert a.rows <= most and a.rows % unit == 0 and c.columns <= 4096
            assert a.columns <= deepest and a.columns % 128 == 0
            layouts.add(a.layout.name)
    assert layouts <= ({"TALL"} if driver == "rocket" else {"WIDE", "PANELS"})
