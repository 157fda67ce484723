"""Lowers a chain to steps: stage its inputs, run each core's tasks, and gather its outputs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from pumice.compiler.builder import Builder, table
from pumice.compiler.chain import share
from pumice.compiler.chain.bank import bank_for
from pumice.compiler.chain.emit import FEATURES, Emitter, Load, Result, Step, Watch, Weights
from pumice.compiler.chain.guards import Guard
from pumice.compiler.chain.share import Output
from pumice.compiler.chain.submits import Submits
from pumice.compiler.chain.values import Product, Source, Value, stored, walk
from pumice.compiler.lower.operands import stage
from pumice.compiler.view import View
from pumice.driver.base import Role
from pumice.graph.formats import Format
from pumice.host.types import Precision
from pumice.isa.registers import CNA
from pumice.isa.task import Enable


class _Wave(NamedTuple):
    loads: list[Load]
    results: dict[tuple[Output, range, range], list[Result]]  # by rows and columns


class Run:
    """`guard` judges the rows of each value that the MAC array reads and that may overflow."""

    def __init__(
        self, builder: Builder, rows: int, groups: Sequence[Sequence[Output]], guard: Guard
    ) -> None:
        self._builder, self._rows, self._guard = builder, rows, guard
        self._peaks: dict[Value, View] = {}
        self._target = builder.target
        self._plan = share.plan(builder.target, rows, groups)
        self._views: dict[Source, View] = {}
        self._windows = [builder.backend.window(hand) for hand in range(len(self._target.cores))]
        self._weights = {window: Weights() for window in self._windows}
        values = walk(output.value for output in groups[0])
        builder.families.update(family for value in values for family in value.families)
        self._factors = {stored(v.x) for v in values if isinstance(v, Product) and v.is_matmul}

    def lower(self) -> None:
        waves = self._waves()
        submits = [self._submits(wave) for wave in waves]  # which may add weights
        for window, weights in self._weights.items():
            if weights.blocks:
                self._pack(window, weights)
        for wave, busy in zip(waves, submits, strict=True):
            self._run(wave, busy)
        for value, peaks in self._peaks.items():
            # Only a matmul's weights can make a small row large again.
            guard = self._guard if value in self._factors else self._guard.of_overflow()
            guard.check(self._builder, peaks, peaks.size)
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

    def _submits(self, wave: _Wave) -> dict[int, Submits]:
        busy = {hand: load for hand, load in enumerate(wave.loads) if load.steps}
        return {hand: Submits(self._target, load, len(busy)) for hand, load in busy.items()}

    def _run(self, wave: _Wave, busy: dict[int, Submits]) -> None:
        builder = self._builder
        for number, jobs in enumerate(zip_longest(*(submits.jobs for submits in busy.values()))):
            started = [(hand, job) for hand, job in zip(busy, jobs, strict=True) if job]
            for hand, job in started:
                if not number:
                    self._stage(hand, wave.loads[hand])
                self._post(hand, wave.loads[hand], job, is_last=job is busy[hand].jobs[-1])
            for hand, _ in started:
                builder.wait(hand)
        for hand, submits in busy.items():
            builder.steps += [witness.check() for witness in submits.witnesses]
            for watch in wave.loads[hand].watches:
                self._measure(watch)
        for (output, rows, columns), results in wave.results.items():
            # One pass can only add up slices whose tasks have the same columns.
            for tiling in dict.fromkeys(result.tiling for result in results):
                self._gather(output, rows, columns, [r for r in results if r.tiling == tiling])
                output = output._replace(adds=True)
        for load in (wave.loads[hand] for hand in busy):
            for area in (load.inputs, load.internal, load.outputs):
                builder.release(area.buffer)

    def _measure(self, watch: Watch) -> None:
        """Raises the value's largest magnitude in each row to that of this cube."""
        builder = self._builder
        if not (peaks := self._peaks.get(watch.value)):
            rows = 1 if self._plan.is_flat else self._rows
            peaks = self._peaks[watch.value] = builder.temporary((rows,), np.float16)
            builder.call("fill_bytes", out=peaks.address, size=2 * rows)
        builder.call(
            "cube_peaks",
            cube=watch.spot.address,
            height=watch.matrix.rows,
            width=watch.matrix.columns,
            rows=len(watch.rows),
            peaks=peaks.at(watch.rows.start),
        )

    def _stage(self, hand: int, load: Load) -> None:
        builder = self._builder
        areas = {Role.INPUT: load.inputs, Role.INTERNAL: load.internal, Role.OUTPUT: load.outputs}
        for role, area in areas.items():
            area.buffer = builder.scratch(area.size, self._windows[hand], role)
        for source, rows, column, matrix, spot in load.stagings:
            x = self._view(source).index(slice(rows.start, rows.stop))
            format = Format.plain(matrix.precision)
            stage(builder, x, format, [matrix.piece(spot.address, column)], matrix.rows)
        builder.flush(load.inputs.buffer.span(0, load.inputs.size))

    def _post(self, hand: int, load: Load, job: list[Step], *, is_last: bool) -> None:
        on_chip = None
        for task, spots, *_ in job:
            for field, spot in spots.items():
                task.values[field.offset] = spot.area.buffer.iova + spot.offset
            shape = (CNA.DATA_SIZE0, CNA.DATA_SIZE1, CNA.CONV_CON1)
            features = FEATURES in spots and (
                spots[FEATURES],
                *(task.values[r.offset] for r in shape),
            )
            precision = Precision(task[CNA.CONV_CON1.in_precision])
            has_readers = Enable.RDMA in task.enable
            may_reuse = self._target.reuses_input(precision, with_readers=has_readers)
            if features and features == on_chip and may_reuse and not task.table_writes:
                task.set(CNA.CBUF_CON0, data_reuse=1)
                self._builder.families.add("reuse")
            on_chip = has_readers and features
        outputs = load.outputs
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
        pieces = [matrix.piece(spot.address, column) for matrix, spot, column, _ in results]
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
