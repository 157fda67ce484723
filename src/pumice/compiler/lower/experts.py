"""Multiplies rows by the experts that they have chosen, with steps that serve any choice.

A run sorts its pairs of token and expert by expert. A visit is one expert's product with some of
its pairs, and a wave is a few visits, which share one job on each core. An `Each` step runs as many
waves as the choice needs, so an expert that no token chose is never read.

All experts have one shape and lie at even steps in the same buffers. So a wave's steps are built
once, and before each use the CPU writes its visits' addresses and row counts into them. In a task
that changes one register, the weights' address. The verifier sees each task with the last expert's,
and every other expert lies before that one in the same buffer. Changing tasks between submits is
the family `rewritten`, whose sources are in docs/evidence.md.
"""

import itertools
from enum import IntEnum
from typing import Any

import numpy as np

from pumice.compiler.backend import HOST
from pumice.compiler.builder import Builder, table
from pumice.compiler.lower.operands import stage
from pumice.compiler.lower.route import formats_of, resident, zone_of
from pumice.compiler.planner import Problem, plan_visit
from pumice.compiler.schedule import JOB_US, Box, Schedule
from pumice.compiler.target import CPU, Target
from pumice.compiler.tasks.matmul import Matrix, matmul_task
from pumice.compiler.view import View
from pumice.compiler.weights import Packed
from pumice.driver.abi import CACHE_LINE
from pumice.driver.base import Buffer, Role, Span
from pumice.errors import PumiceError
from pumice.graph.node import Tensor
from pumice.graph.op import Work
from pumice.host.call import Call, Counts
from pumice.host.program import Each, Program
from pumice.host.sizes import round_up
from pumice.isa.encoding import writes_to
from pumice.isa.geometry import Workload
from pumice.isa.registers import CNA

_WAVE_VISITS = 8
_WAVE_TASKS = 32  # on a core. Each is built and verified, so more would slow compiling
# Up to so many float rows are added up in another order than more are. A prompt's visits are padded
# beyond that, so that a token's bits don't depend on how many others chose its experts.
_FEW_ROWS, _PADDED_ROWS = 4, 8
_FLOAT_BYTES = 4


class _Field(IntEnum):
    """Of a visit, as `csrc/kernels/experts.c` has them."""

    EXPERT = 0
    FIRST = 1
    COUNT = 2
    PADDED = 3


class Visits:
    """How a node's pairs are cut into visits and waves, and what those are predicted to cost."""

    def __init__(self, node: Tensor, target: Target, on_npu: bool) -> None:
        self.node, self.profile, self.on_npu = node, target.profile, on_npu
        self.experts, self.pairs = node.op.stacked_weights, len(node)
        self.tokens, self.top = node.inputs["chosen"].shape
        self.a_format, self.format = formats_of(node)
        if not (weight := resident(node.inputs["b"])):
            raise TypeError(f"{node.op.name}: b must be a packed weight or a constant")
        self.packing = weight.packing(self.format)
        is_padded = self.format.precision.is_float and self.tokens > _FEW_ROWS
        self.least_rows = _PADDED_ROWS if is_padded else 1
        most = max(self.tokens, self.least_rows)
        sizes = {most, *(2**i for i in range(8) if self.least_rows <= 2**i < most and on_npu)}
        schedules = [self._schedule(target if on_npu else CPU, rows) for rows in sorted(sizes)]
        self.schedule = min(schedules, key=lambda x: self._count(x) * self._visit_us(x))
        self.rows = self.schedule.tile.rows
        self.tiles = self._tiles(self.schedule)

    def _schedule(self, target: Target, rows: int) -> Schedule:
        form = target.forms(self.format.precision)[0]
        form = form._replace(int8_rows=self.a_format.precision is not self.format.precision)
        problem = Problem(rows, self.node.inputs["a"].shape[1], self.node.shape[1])
        return plan_visit(target, form, problem, self.packing)

    def _tiles(self, schedule: Schedule) -> list[list[Box]]:
        """Those of one visit, for each core."""
        rows = range(schedule.tile.rows)
        return [[*schedule.tiles(box._replace(rows=rows))] for box in schedule.boxes]

    def _count(self, schedule: Schedule) -> float:
        """The visits to expect. Routers have favourites, so the loads are taken as geometric."""
        woken = self.experts * (1 - max(1 - self.top / self.experts, 0) ** self.tokens)
        if schedule.tile.rows >= self.tokens:
            return woken
        return woken / (1 - max(1 - woken / self.pairs, 0) ** schedule.tile.rows)

    def _works(self, schedule: Schedule) -> list[list[Workload]]:
        return [[schedule.work(*map(len, x[1:])) for x in own] for own in self._tiles(schedule)]

    def _visit_us(self, schedule: Schedule) -> float:
        cores = self._works(schedule)
        return max(sum(self.profile.task(work, len(cores)) for work in own) for own in cores)

    @property
    def wave_sizes(self) -> list[int]:
        """The visits of each kind of wave. The smaller kinds take what the largest leaves."""
        if not self.on_npu:
            return [1]
        room = min(_WAVE_TASKS // len(self.tiles[0]), int(JOB_US / self._visit_us(self.schedule)))
        largest = max(1, min(_WAVE_VISITS, room, self.top if self.tokens == 1 else self.pairs))
        return sorted({largest, 1, 1 if self.tokens == 1 else min(largest, 2)}, reverse=True)

    @property
    def steady_us(self) -> float:
        """What streaming and multiplying take."""
        visits, cores = self._count(self.schedule), self._works(self.schedule)
        if self.on_npu:
            limits = [[self.profile.limits(work, len(cores)) for work in own] for own in cores]
            return visits * max(sum(max(x.values()) for x in own) for own in limits)
        weight_bytes = int(visits * sum(work.weight_bytes for own in cores for work in own))
        macs = self.node.size * self.node.inputs["a"].shape[1]
        return self.profile.on_cpu(Workload(self.format.precision, macs, 0, weight_bytes, 0))

    def work(self) -> Work:
        cores, visits = self._works(self.schedule), round(self._count(self.schedule))
        sums = sum(work.output_bytes for own in cores for work in own) // self.rows
        host_us = self.pairs * (self.node.inputs["a"].shape[1] * _FLOAT_BYTES + sums)
        host_us = int(host_us / self.profile.host_rate)
        if not self.on_npu:
            return Work(cpu_us=self.steady_us + host_us)
        waves, left = 0, visits
        for size in self.wave_sizes:
            waves, left = waves + left // size, left % size
        npu_us = visits * self._visit_us(self.schedule) + waves * self.profile.submit_us
        return Work(npu_us, host_us, visits * sum(map(len, cores)), waves * len(cores), waves)


def lower(builder: Builder, node: Tensor) -> View:
    return _Lowering(builder, node).run()


class _Lowering:
    def __init__(self, builder: Builder, node: Tensor) -> None:
        self.builder, self.node = builder, node
        self.visits = visits = Visits(node, builder.target, node.on_npu)
        self.schedule, self.sizes = visits.schedule, visits.wave_sizes
        self.packed: Packed = resident(node.inputs["b"]).packed(visits.format, visits.packing)
        a = builder.views[node.inputs["a"]]
        self.a, self.out = builder.rows(a, a.shape[1]), builder.result(node)
        self.sources, self.places = (self._room(np.int32, visits.pairs) for _ in range(2))
        self.scales = builder.temporary((self.sizes[0], visits.rows), np.float32)
        self.itinerary = np.zeros(4, np.int64)
        self.aims: list[tuple[int, int, int, int, bool]] = []
        """Of the wave in hand, each as an `aim` of the kernel."""

        # Where each input and each result of one visit lies. A wave's visits follow one another.
        self.windows = [
            builder.backend.window(hand, zone_of(node)) if node.on_npu else HOST
            for hand in range(len(visits.tiles))
        ]
        self.inputs = {
            window: _Scratch(builder, window, Role.INPUT, self._inputs(window), self.sizes[0])
            for window in dict.fromkeys(self.windows)
        }
        self.outputs = [
            _Scratch(
                builder, window, Role.OUTPUT, {x: self._shapes(x)[1] for x in own}, self.sizes[0]
            )
            for window, own in zip(self.windows, visits.tiles, strict=True)
        ]

    def _room(self, dtype: type, count: int) -> int:
        address = self.builder.temporary((count,), dtype).address
        assert isinstance(address, int)
        return address

    def _shapes(self, tile: Box) -> tuple[Matrix, Matrix]:
        return self.schedule.matrices(*map(len, tile[1:]))

    def _inputs(self, window: int) -> dict[object, Matrix]:
        hands = zip(self.windows, self.visits.tiles, strict=True)
        return {x.depth: self._shapes(x)[0] for at, own in hands if at == window for x in own}

    def run(self) -> View:
        builder, visits, node = self.builder, self.visits, self.node
        # A board would turn such a weight into finite results.
        if not np.isfinite(self.packed.peak).all():
            raise PumiceError("An expert's weights are not finite, so they are damaged.")
        plan = builder.call(
            "plan_visits",
            chosen=builder.dense(builder.views[node.inputs["chosen"]]).address,
            pairs=visits.pairs,
            pairs_per_source=visits.pairs // self.a.shape[0],
            experts=visits.experts,
            visit_rows=visits.rows,
            least_rows=visits.least_rows,
            wave_sizes=np.array(self.sizes, np.int64),
            wave_kinds=len(self.sizes),
            sources=self.sources,
            places=self.places,
            visits=self._room(np.int64, len(_Field) * visits.pairs),
            numbers=self._room(np.int64, visits.pairs),
            itinerary=self.itinerary,
            out=self.out.address,
            columns=node.shape[1],
        )
        macs = node.size * self.a.shape[1]
        plan.counts = Counts(npu_macs=macs) if node.on_npu else Counts(cpu_macs=macs)
        builder.steps.append(Each(self.itinerary, *map(self._wave, self.sizes)))
        if node.on_npu:
            builder.families |= {self.schedule.form.family, "rewritten"}
            sizes = " or ".join(map(str, self.sizes))
            builder.remarks.append(
                f"one of each wave of {sizes} visit(s), as the choice needs them"
            )
            builder.remarks.append(f"a visit is one expert's product with {visits.rows} row(s)")
        return self.out

    def _wave(self, size: int) -> Program:
        builder, self.aims = self.builder, []
        with builder.aside() as steps:
            for visit in range(size):
                self._stage(visit)
            for inputs in self.inputs.values():
                builder.flush(inputs.live(size))
            hands = range(len(self.windows))
            for hand in hands:
                (self._post if self.node.on_npu else self._multiply)(hand, size)
            for hand in hands if self.node.on_npu else ():
                builder.wait(hand)
            for visit in range(size):
                self._gather(visit)
        aims = {"aims": np.array(self.aims, np.int64), "aim_count": len(self.aims)}
        return Program([Call("aim_wave", itinerary=self.itinerary, visits=size, **aims), *steps])

    def _aim(
        self, word: int, visit: int, field: _Field, base: int, stride: int, is_command: bool = False
    ) -> None:
        self.aims.append((word, len(_Field) * visit + field, base, stride, is_command))

    def _aim_last(self, visit: int, **fields: tuple[_Field, int, int]) -> None:
        """Makes some fields of the last step follow a visit."""
        call = self.builder.steps[-1]
        assert isinstance(call, Call)
        for name, how in fields.items():
            self._aim(call.address + 8 * call.kernel.slots[name], visit, *how)

    def _stage(self, visit: int) -> None:
        halves, inputs = self.schedule.form.halves, self.inputs.values()
        pieces = [
            matrix.piece(scratch.address(visit, depth), depth.start)
            for scratch in inputs
            for depth, matrix in scratch.matrices.items()
        ]
        rows = self._shapes(self.visits.tiles[0][0])[0].rows // halves
        fields = {"halves": halves > 1, "scales": self.scales.at(visit), "measure": 1}
        stage(self.builder, self.a, self.visits.a_format, pieces, rows, **fields)
        self._aim_last(visit, rows=(_Field.COUNT, 0, 1), sources=(_Field.FIRST, self.sources, 4))
        if not self.node.on_npu:
            self._aim_last(visit, padded_rows=(_Field.PADDED, 0, 1))

    def _multiply(self, hand: int, size: int) -> None:
        for visit, tile in itertools.product(range(size), self.visits.tiles[hand]):
            (a, c), (weights, offset) = self._shapes(tile), self._weights(tile)
            self.builder.call(
                "gemm",
                precision=self.visits.format.precision,
                int8_features=self.schedule.form.int8_rows,
                features=table([a.piece(self.inputs[HOST].address(visit, tile.depth))]),
                depth=a.columns,
                columns=c.columns,
                out=table([c.piece(self.outputs[hand].address(visit, tile))]),
            )
            own = (_Field.EXPERT, weights.address + offset, self.packed.strides[weights])
            self._aim_last(visit, rows=(_Field.PADDED, 0, 1), weights=own)

    def _weights(self, tile: Box) -> tuple[Buffer, int]:
        """Where the first expert has them."""
        return self.packed.locate(tile.depth, tile.columns.start)

    def _post(self, hand: int, size: int) -> None:
        builder, inputs, outputs = self.builder, self.inputs[self.windows[hand]], self.outputs[hand]
        tiles = [*itertools.product(range(size), self.visits.tiles[hand])]
        weights = self._weights(tiles[0][1])[0]
        stride, starts = self.packed.strides[weights], [self._weights(x)[1] for _, x in tiles]
        tasks = [
            matmul_task(
                *self._shapes(tile),
                builder.target.driver,
                features=inputs.buffer.iova + inputs.offset(visit, tile.depth),
                weights=weights.iova + start + (self.visits.experts - 1) * stride,
                output=outputs.buffer.iova + outputs.offset(visit, tile),
            )
            for (visit, tile), start in zip(tiles, starts, strict=True)
        ]
        jobs = builder.post(
            hand, tasks, reads=[inputs.buffer, weights], results=[outputs.live(size)]
        )
        post, words = builder.steps.pop(), list[int]()
        for commands in (job.commands for job in jobs):
            found = writes_to(commands.data.view("<u8"), CNA.DCOMP_ADDR0.offset)
            words += [commands.address + 8 * index for index in found]
            builder.flush(commands.span())
        builder.steps.append(post)
        for word, (visit, _), start in zip(words, tiles, starts, strict=True):
            self._aim(word, visit, _Field.EXPERT, weights.iova + start, stride, is_command=True)

    def _gather(self, visit: int) -> None:
        results = [(tile, scratch) for scratch in self.outputs for tile in scratch.matrices]
        results.sort(key=lambda result: result[0].columns.start)
        pieces = [x.matrices[t].piece(x.address(visit, t), t.columns.start) for t, x in results]
        columns, totals = self.node.shape[1], None
        if self.schedule.form.halves > 1:
            totals = np.zeros(len(pieces), np.int64)
            for index, (tile, _) in enumerate(results):
                first = self.packed.totals(tile.depth, tile.columns.start)
                self._aim(totals[index:].ctypes.data, visit, _Field.EXPERT, first, 2 * columns)
        self.builder.call(
            "gather",
            pieces=table(pieces),
            piece_count=len(pieces),
            in_type=self.schedule.form.output,
            width=columns,
            row_scales=self.scales.at(visit),
            out=self.out.address,
            out_type=self.out.precision,
            out_stride=self.out.strides[0],
            totals=totals,
        )
        self._aim_last(
            visit,
            rows=(_Field.COUNT, 0, 1),
            places=(_Field.FIRST, self.places, 4),
            column_scales=(_Field.EXPERT, self.packed.scales.ctypes.data, _FLOAT_BYTES * columns),
        )


class _Scratch:
    """A buffer with the same matrices for each visit of a wave."""

    def __init__(
        self, builder: Builder, window: int, role: Role, matrices: dict[Any, Matrix], visits: int
    ) -> None:
        sizes = (round_up(matrix.nbytes, CACHE_LINE) for matrix in matrices.values())
        *starts, self._size = itertools.accumulate(sizes, initial=0)
        self.matrices, self._starts = matrices, dict(zip(matrices, starts, strict=True))
        self.buffer = builder.scratch(visits * self._size, window, role)

    def offset(self, visit: int, key: object) -> int:
        return visit * self._size + self._starts[key]

    def address(self, visit: int, key: object) -> int:
        return self.buffer.address + self.offset(visit, key)

    def live(self, visits: int) -> Span:
        return self.buffer.span(0, visits * self._size)
