"""Turns a matmul's schedule into steps: lay out a wave's operands, run its tiles, sum them.

The CPU runs the same waves on the same packed weights, with a kernel call in place of each task.
A float product ends in a check, which `csrc/kernels/check.c` explains.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from pumice.compiler.backend import HOST
from pumice.compiler.builder import Builder, WaitingSums, table
from pumice.compiler.lower.operands import Blocks, Features, Sums, Survey, in_place, matrices
from pumice.compiler.lower.passes import Passes
from pumice.compiler.lower.route import Route, formats_of, resident, route, schedule, zone_of
from pumice.compiler.schedule import Box
from pumice.compiler.target import CPU
from pumice.compiler.tasks.matmul import Matrix, matmul_task
from pumice.compiler.tiles import measure_call, pack_call, suits_pack, tile_call
from pumice.compiler.view import Address, View
from pumice.compiler.weights import Packed
from pumice.driver.abi import CACHE_LINE
from pumice.driver.base import Buffer, Role
from pumice.graph.formats import SCALED
from pumice.graph.node import Tensor
from pumice.host.sizes import round_up
from pumice.host.types import Piece
from pumice.isa.registers import CNA


def lower(builder: Builder, node: Tensor) -> View:
    if not node.size or not node.inputs["a"].size:
        out = builder.result(node)
        builder.call("fill_bytes", out=out.address, size=node.size * node.dtype.itemsize)
        return out
    formats, on_npu = formats_of(node), node.on_npu
    checked = SCALED in formats or (on_npu and formats[0].copies_floats)
    lowering = _Lowering(builder, node, on_npu, checked)
    builder.rest = lowering.run()
    return lowering.sums.view


def _lower_pass(builder: Builder, node: Tensor, on_npu: bool) -> View:
    lowering = _Lowering(builder, node, on_npu, checked=False)
    list(lowering.run())
    return lowering.sums.view


class _Tile(NamedTuple):
    """One task's work, and the blocks of A and B that it needs."""

    hand: int
    window: int
    box: Box
    a: Matrix
    c: Matrix
    a_block: tuple[int, range, range, int]
    b_block: tuple[int, range, range]


class _Lowering:
    def __init__(self, builder: Builder, node: Tensor, on_npu: bool, checked: bool) -> None:
        self.builder, self.node = builder, node
        self.on_npu = on_npu
        self.checked = checked
        a_format, self.format = formats_of(node)
        self.features = Features(builder, node, a_format, checked)
        self.sums = Sums(builder, node)
        self.depth, self.columns = node.inputs["b"].shape[-2:]
        self.zone = zone_of(node)
        self.schedule, self.reads_in_place, self.writes_in_place = (
            route(node, builder.target, self.features, self.sums)
            if on_npu
            else Route(schedule(node, CPU))
        )
        self.a_blocks, self.b_blocks = Blocks(builder, Role.INPUT), Blocks(builder, Role.WEIGHT)
        self.pieces: dict[int, dict[tuple[int, range], list[Piece]]] = {}
        self.totals: dict[Piece, int] = {}
        self.outputs: dict[int, list[Buffer]] = {}
        self.jobs: dict[int, dict[int, int]] = defaultdict(dict)
        """By wave and hand: the core's count of posts, up to that job."""

        b = node.inputs["b"]
        self.packed: Packed | None = None
        if weight := resident(b):
            self.packed = weight.packed(self.format, weight.packing(self.format))
        else:
            self.b = matrices(builder.views[b], node.shape[:-2])
            self.b_survey = Survey(builder, self.format, (len(self.b), self.columns), checked)
            self.measured: set[tuple[int, range | None]] = set()

    def run(self) -> Iterator[float]:
        """Pauses before each wait, as `Builder.rest` describes."""
        waves = [self._tiles(boxes) for boxes in self.schedule.waves]
        for index, tiles in enumerate(waves):
            for tile in tiles:
                self.a_blocks.expect(tile.a_block, tile.window, index)
                self.b_blocks.expect(tile.b_block, tile.window, index)
        for used, views in (
            (self.reads_in_place, self.features.matrices),
            (self.writes_in_place, self.sums.matrices),
        ):
            if used:
                self._flush_all(views)
        if self.reads_in_place:
            self.features.survey_in_place()

        lead = int(self.on_npu)  # the NPU has the next wave in hand while the CPU sums the last
        for index in range(len(waves) + lead):
            if index < len(waves):
                self._prepare(waves[index])
                self._start(index, waves[index])
            if self.on_npu and index:
                yield self.schedule.cost.device_us / len(waves)
            if index >= lead:
                self._finish(index - lead)
        if self.sums.waits:
            self.builder.waiting[self.node] = self._leave_sums()
        if self.checked:
            self._check()
        self._remark()

    def _leave_sums(self) -> WaitingSums:
        """Each row's pieces, from all waves, become one gather that waits."""
        whole = defaultdict[tuple[int, range], list[Piece]](list)
        for wave in self.pieces.values():
            for key, pieces in wave.items():
                whole[key] += pieces
        self._gather(whole)
        outputs = [buffer for wave in self.outputs.values() for buffer in wave]
        return self.sums.left_waiting([*outputs, self.features.survey.buffer])

    def _check(self) -> None:
        rows, passes = self.sums.view.shape[-2], None
        if SCALED in (self.features.format, self.format):
            lower_pass = partial(_lower_pass, on_npu=self.on_npu)
            passes = Passes(self.builder.backend, (rows, self.depth, self.columns), lower_pass)
        for batch in range(len(self.sums.matrices)):
            fields = self.features.describe(batch) | self._describe_b(batch)
            fields |= self.sums.describe(batch) | {"passes": passes and passes.state}
            shape = {"rows": rows, "depth": self.depth, "columns": self.columns}
            self.builder.call("check_product", **shape, **fields)
            if passes:
                passes.follow(self.builder.steps)

    def _describe_b(self, batch: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"column_scales": self._column_scales(batch)}
        if packed := self.packed:
            fields |= {"packed": packed.description, "b_type": self.format.precision}
            marks = packed.marks if packed.marks.size else None
            return fields | {"column_marks": marks, "b_peak": packed.peak}
        b = self.b[batch]
        fields |= {"b": b.address, "b_type": b.precision}
        fields |= {"k_stride": b.strides[0], "n_stride": b.strides[1]}
        return fields | {"column_marks": self.b_survey.marks(batch), "b_peak": self.b_survey.peak}

    def _flush_all(self, views: list[View]) -> None:
        spans = [view.span() for view in views]
        start = min(span.offset for span in spans)
        stop = max(span.offset + span.size for span in spans)
        self.builder.flush(spans[0].buffer.span(start, stop - start))

    def _remark(self) -> None:
        if not self.on_npu:
            return
        plan, remarks = self.schedule, self.builder.remarks
        self.builder.families.add(plan.form.family)
        tile = " x ".join(map(str, plan.tile[1:]))
        remarks.append(f"tiles of {tile}, split by {plan.split} over {len(plan.boxes)} core(s)")
        if plan.form.halves > 1:
            remarks.append("each int8 row is two int4 rows")
        if self.reads_in_place:
            remarks.append("A is read in place")
        if self.writes_in_place:
            remarks.append("the result is written in place")

    def _tiles(self, boxes: tuple[Box | None, ...]) -> list[_Tile]:
        self.builder.backend.pace(())
        tiles = []
        keeps_inputs = self.schedule.keeps_inputs
        for hand, wave in enumerate(boxes):
            if wave is None:
                continue
            window = self.builder.backend.window(hand, self.zone) if self.on_npu else HOST
            own = self.schedule.boxes[hand]
            epoch = 0 if keeps_inputs else wave.columns.start - own.columns.start
            for box in self.schedule.tiles(wave):
                a, c = self.schedule.matrices(len(box.rows), len(box.depth), len(box.columns))
                a_block = (box.batch.start, box.rows, box.depth, epoch)
                b_block = (box.batch.start, box.depth, box.columns)
                tiles.append(_Tile(hand, window, box, a, c, a_block, b_block))
        return tiles

    def _prepare(self, tiles: list[_Tile]) -> None:
        if not self.reads_in_place:
            inputs = {(tile.a_block, tile.window): tile.a for tile in tiles}
            sizes = {key: a.nbytes for key, a in inputs.items()}
            self.a_blocks.place(sizes, lambda new: self._stage({key: inputs[key] for key in new}))
        if not self.packed:
            weights = {(t.b_block, t.window): t.a.row_bytes * t.c.columns for t in tiles}
            self.b_blocks.place(weights, self._pack)

    def _stage(self, blocks: dict[tuple[Any, int], Matrix]) -> None:
        by_rows = defaultdict(list)
        for key, a in blocks.items():
            (batch, rows, depth, _), (buffer, offset) = key[0], self.a_blocks.places[key]
            by_rows[batch, rows, a.rows].append(a.piece(buffer.address + offset, depth.start))
        for (batch, rows, padded_rows), pieces in by_rows.items():
            self.features.stage(batch, rows, padded_rows, pieces, self.schedule.form.halves)

    def _pack(self, keys: list[tuple[Any, int]]) -> None:
        by_columns = defaultdict(list)
        for key in keys:
            (batch, depth, columns), (buffer, offset) = key[0], self.b_blocks.places[key]
            by_columns[batch, columns].append((depth, buffer.address + offset))
        precision, survey, steps = self.format.precision, self.b_survey, self.builder.steps
        for (batch, columns), slices in by_columns.items():
            b, scales, marks = self.b[batch], survey.scales(batch), survey.marks(batch)
            part = (batch, columns if suits_pack(b) else None)
            if scales and part not in self.measured:
                self.measured.add(part)
                if suits_pack(b):
                    steps.append(pack_call(b, columns, slices, scales, marks))
                    continue
                steps.append(measure_call(b, scales, marks))
            steps += (
                tile_call(b, precision, k, columns, at, scales, survey.peak) for k, at in slices
            )

    def _input(self, tile: _Tile) -> tuple[Matrix, Buffer, int]:
        if self.reads_in_place:
            view = self.features.matrices[tile.box.batch.start]
            return in_place(tile.a, view, tile.box.rows.start, tile.box.depth.start)
        return (tile.a, *self.a_blocks.places[tile.a_block, tile.window])

    def _weights(self, tile: _Tile) -> tuple[Buffer, int]:
        if self.packed:
            return self.packed.locate(tile.box.depth, tile.box.columns.start)
        return self.b_blocks.places[tile.b_block, tile.window]

    def _macs(self, box: Box) -> int:
        depth = min(box.depth.stop, self.depth) - box.depth.start
        return len(box.rows) * depth * (min(box.columns.stop, self.columns) - box.columns.start)

    def _start(self, wave: int, tiles: list[_Tile]) -> None:
        self.pieces[wave], self.outputs[wave] = defaultdict(list), []
        for hand in dict.fromkeys(tile.hand for tile in tiles):
            own = [tile for tile in tiles if tile.hand == hand]
            outputs = self._place_outputs(wave, own)
            if self.on_npu:
                self._post(own, outputs)
                self.jobs[wave][hand] = self.builder.posts(hand)
            else:
                for tile, (buffer, offset) in zip(own, outputs, strict=True):
                    self._multiply(tile, buffer.address + offset)

    def _place_outputs(self, wave: int, tiles: list[_Tile]) -> list[tuple[Buffer, int]]:
        if self.writes_in_place:
            out = self.sums.matrices
            return [in_place(t.c, out[t.box.batch.start], t.box.rows.start, 0)[1:] for t in tiles]
        sizes = [round_up(tile.c.nbytes, CACHE_LINE) for tile in tiles]
        buffer, offset = self.builder.scratch(sum(sizes), tiles[0].window, Role.OUTPUT), 0
        self.outputs[wave].append(buffer)
        places = []
        for tile, size in zip(tiles, sizes, strict=True):
            piece = tile.c.piece(buffer.address + offset, tile.box.columns.start)
            self.pieces[wave][tile.box.batch.start, tile.box.rows].append(piece)
            if self.packed and self.schedule.form.halves > 1:
                self.totals[piece] = self.packed.totals(tile.box.depth, tile.box.columns.start)
            places.append((buffer, offset))
            offset += size
        return places

    def _post(self, tiles: list[_Tile], outputs: list[tuple[Buffer, int]]) -> None:
        target, tasks = self.builder.target, []
        reads: list[Buffer] = []
        reuses, on_chip = self.schedule.reuses_input, None
        for tile, (out, out_offset) in zip(tiles, outputs, strict=True):
            (a, features, a_offset), (weights, b_offset) = self._input(tile), self._weights(tile)
            task = matmul_task(
                a,
                tile.c,
                target.driver,
                features=features.iova + a_offset,
                weights=weights.iova + b_offset,
                output=out.iova + out_offset,
                with_readers=self.schedule.starts_readers,
            )
            if reuses and tile.a_block == on_chip:
                task.set(CNA.CBUF_CON0, data_reuse=1)
                self.builder.families.add("reuse")
            on_chip = tile.a_block
            tasks.append(task)
            reads += (features, weights)
        spans = [
            out.span(at, tile.c.nbytes) for tile, (out, at) in zip(tiles, outputs, strict=True)
        ]
        if not self.writes_in_place:
            spans = [spans[0]._replace(size=spans[-1].offset + spans[-1].size)]
        macs = sum(self._macs(tile.box) for tile in tiles)
        works = [self.schedule.work(*map(len, tile.box[1:])) for tile in tiles]
        for index in range(1, len(tiles)) if reuses else ():
            if tiles[index].a_block == tiles[index - 1].a_block:
                works[index] = works[index]._replace(input_bytes=0)
        cost: dict[str, Any] = {
            "macs": macs,
            "works": works,
            "busy_cores": len(self.schedule.boxes),
        }
        self.builder.post(tiles[0].hand, tasks, reads=reads, results=spans, **cost)

    def _multiply(self, tile: _Tile, out: int) -> None:
        (a, features, a_offset), (weights, b_offset) = self._input(tile), self._weights(tile)
        self.builder.call(
            "gemm",
            precision=self.format.precision,
            int8_features=self.schedule.form.int8_rows,
            features=table([a.piece(features.address + a_offset)]),
            weights=weights.address + b_offset,
            rows=a.rows,
            depth=a.columns,
            columns=tile.c.columns,
            out=table([tile.c.piece(out)]),
            cpu_macs=self._macs(tile.box),
        )

    def _column_scales(self, batch: int) -> Address | None:
        if not self.format.mode:
            return None
        return self.packed.scales.ctypes.data if self.packed else self.b_survey.scales(batch)

    def _finish(self, wave: int) -> None:
        for hand, posts in self.jobs.pop(wave, {}).items():
            self.builder.wait(hand, posts)
        if not self.sums.waits:
            self._gather(self.pieces.pop(wave))
            for buffer in self.outputs.pop(wave):
                self.builder.release(buffer)
        self.a_blocks.retire(wave)
        self.b_blocks.retire(wave)

    def _gather(self, by_rows: dict[tuple[int, range], list[Piece]]) -> None:
        for (batch, rows), pieces in by_rows.items():
            self.sums.gather(
                batch,
                rows,
                pieces,
                self.schedule.form.output,
                self.totals,
                row_scales=self.features.survey.scales(batch, rows.start),
                column_scales=self._column_scales(batch),
            )
