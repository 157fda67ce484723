"""Lowers a chain to steps: stage its inputs, run each core's tasks, and gather its outputs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from pumice.compiler.builder import Builder, table
from pumice.compiler.chain import share
from pumice.compiler.chain.bank import bank_for
from pumice.compiler.chain.emit import FEATURES, Emitter, Load, Result, Step, Weights
from pumice.compiler.chain.share import Output
from pumice.compiler.chain.values import Bounds, Source, walk
from pumice.compiler.graph import FLOATS
from pumice.compiler.lower.operands import stage
from pumice.compiler.numerics import Encoding, Mode
from pumice.compiler.schedule import JOB_TASKS, JOB_US
from pumice.compiler.view import View
from pumice.driver.base import Role
from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Precision
from pumice.isa.geometry import workload
from pumice.isa.registers import CNA, DPU

_ALL_TINY = 2  # as check_range reports it


def check(
    builder: Builder,
    view: View,
    bounds: Bounds,
    problem: str,
    cure: str,
    subject: str = "an operand",
) -> None:
    """Adds a step that raises unless a float array is within bounds."""
    view = builder.dense(view)
    call = Call(
        "check_range", x=view.address, type=view.precision, count=view.size, **bounds._asdict()
    )
    tiny = f"{subject} has only values below {bounds.tiny:.2g}, which fp16 would lose"
    call.explain = lambda code: PumiceError(f"{tiny if code == _ALL_TINY else problem}: {cure}")
    builder.steps.append(call)


def check_operands(builder: Builder, outputs: Sequence[Output], name: str, cure: str) -> None:
    sources = [s for value in walk(output.value for output in outputs) for s in value.sources]
    demands = {(x, source.bounds): None for source in sources for x in source.tensors}
    for x, bounds in demands:
        if x.dtype in FLOATS:
            limits = f"[{bounds.low:.6g}, {bounds.high:.6g}]"
            problem = f"{name} on the NPU got a NaN, or a value outside {limits}"
            check(builder, builder.views[x], bounds, problem, cure)


class _Wave(NamedTuple):
    loads: list[Load]
    results: dict[tuple[Output, range, range], list[Result]]  # by rows and columns


class Run:
    def __init__(self, builder: Builder, rows: int, groups: Sequence[Sequence[Output]]) -> None:
        self._builder = builder
        self._target = builder.target
        self._plan = share.plan(builder.target, rows, groups)
        self._views: dict[Source, View] = {}
        self._windows = [builder.backend.window(hand) for hand in range(len(self._target.cores))]
        self._weights = {window: Weights() for window in self._windows}
        for value in walk(output.value for output in groups[0]):
            builder.families.update(value.families)

    def lower(self) -> None:
        waves = self._waves()
        for window, weights in self._weights.items():
            if weights.blocks:
                self._pack(window, weights)
        for wave in waves:
            self._run(wave)
        cores = max(len(works) for works in self._plan.rounds)
        self._builder.remarks.append(f"split by {self._plan.split} over {cores} core(s)")

    def _waves(self) -> list[_Wave]:
        waves: list[_Wave] = []
        for works in self._plan.rounds:
            self._builder.backend.pace(())
            if not waves or waves[-1].loads[0].size >= share.WAVE_BYTES:
                loads = [Load(self._weights[window]) for window in self._windows]
                waves.append(_Wave(loads, defaultdict(list)))
            for load, work in zip(waves[-1].loads, works, strict=False):
                values = [part.output.value for part in work.parts]
                emitter = Emitter(self._target, load, work.rows, work.height, values)
                for output, columns, depth in work.parts:
                    found = emitter.results(output.value, columns, depth)
                    waves[-1].results[output, work.rows, columns] += found
        return waves

    def _view(self, source: Source) -> View:
        if source not in self._views:
            builder = self._builder
            view = source.make(builder, *(builder.views[x] for x in source.tensors))
            self._views[source] = self._shaped(view)
        return self._views[source]

    def _shaped(self, view: View) -> View:
        return self._builder.reshaped(view, (1, view.size)) if self._plan.is_flat else view

    def _pack(self, window: int, weights: Weights) -> None:
        builder = self._builder
        bank = bank_for(builder.backend, window, weights.blocks)
        weights.area.buffer = bank.buffer
        builder.before_run[bank] = bank.refresh
        spans = []
        for block, offset in weights.blocks:
            if isinstance(block.weights, Source):
                matrix = self._view(block.weights)
                builder.steps.append(block.packing(matrix, bank.buffer.address + offset))
                spans += [offset, offset + block.nbytes]
        if spans:
            builder.flush(bank.buffer.span(spans[0], spans[-1] - spans[0]))

    def _run(self, wave: _Wave) -> None:
        builder = self._builder
        busy = {hand: load for hand, load in enumerate(wave.loads) if load.steps}
        for jobs in zip_longest(*(self._jobs(load, len(busy)) for load in busy.values())):
            started = [(hand, job) for hand, job in zip(busy, jobs, strict=True) if job]
            for hand, job in started:
                if job[0] is busy[hand].steps[0]:
                    self._stage(hand, busy[hand])
                self._post(hand, busy[hand], job)
            for hand, _ in started:
                builder.wait(hand)
        for (output, rows, columns), results in wave.results.items():
            self._gather(output, rows, columns, results)
        for load in busy.values():
            for area in (load.inputs, load.internal, load.outputs):
                builder.release(area.buffer)

    def _jobs(self, load: Load, cores: int) -> list[list[Step]]:
        """One job, unless that would be too long. A table's load stays with its user."""
        jobs: list[list[Step]] = [[]]
        elapsed, after_load = 0.0, False
        for step in load.steps:
            duration = self._target.profile.task(workload(step.task), cores)
            is_full = len(jobs[-1]) >= JOB_TASKS - 1 or elapsed + duration > JOB_US
            if is_full and jobs[-1] and not after_load:
                jobs.append([])
                elapsed = 0
            jobs[-1].append(step)
            elapsed += duration
            after_load = bool(step.task.table_writes and step.task[DPU.EW_CFG.ew_lut_bypass])
        return jobs

    def _stage(self, hand: int, load: Load) -> None:
        builder = self._builder
        areas = {Role.INPUT: load.inputs, Role.INTERNAL: load.internal, Role.OUTPUT: load.outputs}
        for role, area in areas.items():
            area.buffer = builder.scratch(area.size, self._windows[hand], role)
        for source, rows, column, matrix, spot in load.stagings:
            x = self._view(source).index(slice(rows.start, rows.stop))
            encoding = Encoding(matrix.precision, Mode.COPY)
            stage(builder, x, encoding, [matrix.piece(spot.address, column)], matrix.rows)
        builder.flush(load.inputs.buffer.span(0, load.inputs.size))

    def _post(self, hand: int, load: Load, job: list[Step]) -> None:
        on_chip = None
        for task, spots, _ in job:
            for field, spot in spots.items():
                task.values[field.offset] = spot.area.buffer.iova + spot.offset
            shape = (CNA.DATA_SIZE0, CNA.DATA_SIZE1, CNA.CONV_CON1)
            features = FEATURES in spots and (
                spots[FEATURES],
                *(task.values[r.offset] for r in shape),
            )
            precision = Precision(task[CNA.CONV_CON1.in_precision])
            plain = not task.table_writes
            if features and features == on_chip and plain and self._target.reuses_input(precision):
                task.set(CNA.CBUF_CON0, data_reuse=1)
                self._builder.families.add("reuse")
            on_chip = features
        outputs, is_last = load.outputs, job[-1] is load.steps[-1]
        self._builder.post(
            hand,
            [step.task for step in job],
            reads=[spot.area.buffer for step in job for spot in step.spots.values()],
            results=[outputs.buffer.span(0, outputs.size)] if is_last else [],
            internal=[load.internal.buffer, outputs.buffer],
            macs=sum(step.macs for step in job),
        )

    def _gather(self, output: Output, rows: range, columns: range, results: list[Result]) -> None:
        out, value = self._shaped(output.view), output.value
        pieces = [matrix.piece(spot.address, column) for matrix, spot, column in results]
        scales = None
        if value.unit != 1:
            scales = np.full(len(rows), value.unit, np.float32)
        self._builder.call(
            "gather",
            pieces=table(sorted(pieces, key=lambda piece: piece.first)),
            piece_count=len(pieces),
            in_type=value.precision,
            rows=len(rows),
            first=columns.start,
            width=min(columns.stop, out.shape[1]) - columns.start,
            row_scales=scales,
            addend=out.at(rows.start) if output.adds else None,
            addend_stride=out.strides[0],
            out=out.at(rows.start),
            out_type=out.precision,
            out_stride=out.strides[0],
        )
