"""Plans a run of stages: the tasks of each, the CPU's passes between them, and the jobs.

Tasks wait in one job for as long as the CPU needs none of their results. So a network that the NPU
finishes itself is one submit. A layer that is worth sharing among cores is a round of its own.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import accumulate, product

import numpy as np

from pumice.compiler.conv import passes, tiling
from pumice.compiler.conv.layers import (
    POINT,
    Codes,
    Image,
    Join,
    Layer,
    MaxPool,
    Part,
    Repeat,
    Stage,
)
from pumice.compiler.conv.route import (
    FP16,
    Route,
    Sweeps,
    as_convolution,
    pool_objection,
    route,
    sweeps,
)
from pumice.compiler.conv.scaling import Scaled
from pumice.compiler.conv.steps import Block, Cube, Item, Pass, Round, Spot
from pumice.compiler.schedule import JOB_TASKS, JOB_US
from pumice.compiler.target import Target
from pumice.compiler.tasks import conv
from pumice.compiler.tasks.conv import Tile
from pumice.graph.node import Tensor
from pumice.graph.op import Work
from pumice.host.sizes import round_up
from pumice.host.types import ATOM, FLOATS, Array, Precision
from pumice.isa.fields import Field
from pumice.isa.geometry import image_workload
from pumice.isa.registers import CNA, DPU, PPU, PPU_RDMA, RDMA

_JOB_BYTES = 64 << 20  # of results, which all keep their memory until the job ends


class Plan:
    """`results` has a dense cube for each of the `exported` tensors."""

    def __init__(
        self,
        stages: Sequence[Stage],
        exported: Container[Tensor],
        target: Target,
        pace: Callable[[], None],
    ) -> None:
        self.steps: list[Round | Pass] = []
        self.families: set[str] = set()
        self.notes: dict[Stage, str] = {}
        """What the CPU does of a stage, if anything."""
        self.results: dict[Tensor, Cube] = {}
        self._target = target
        self._read = {x for stage in stages for x in stage.reads}
        self._cubes: dict[Tensor, Cube] = {}
        self._waiting: list[Item] = []
        self._unjudged: list[Pass] = []
        for stage in stages:
            pace()
            self._cubes[stage.result] = self._plan(stage)
        for x in (stage.result for stage in stages if stage.result in exported):
            self.results[x] = self._exported(x)
        self._drain()

    def work(self) -> Work:
        profile, total = self._target.profile, Work()
        for step in self.steps:
            if isinstance(step, Pass):
                total = total.plus(Work(cpu_us=step.nbytes / profile.host_rate))
                continue
            longest = max(sum(item.microseconds for item in job) for job in step.jobs)
            tasks = sum(map(len, step.jobs))
            total = total.plus(Work(longest + profile.submit_us, 0, tasks, len(step.jobs), 1))
        return total

    def _plan(self, stage: Stage) -> Cube:
        if isinstance(stage, Layer):
            return self._layer(stage)
        if isinstance(stage, MaxPool):
            return self._pool(stage)
        if isinstance(stage, Repeat):
            x = self._cube(stage.x)
            out, self.notes[stage] = Cube(x.precision, stage.result.shape, False), "on the CPU"
            self._pass(passes.repeat(x, out))
            return out
        if isinstance(stage, Join):
            return self._join(stage)
        assert isinstance(stage, Part)
        whole = self._cube(stage.x)
        cube = Cube(whole.precision, stage.result.shape, whole.by_npu)
        cube.lie_in(whole, stage.first)
        return cube

    def _drain(self) -> None:
        if self._waiting:
            self.steps.append(Round([self._waiting]))
        self.steps += self._unjudged
        self._waiting, self._unjudged = [], []

    def _pass(self, step: Pass) -> None:
        if any(store.by_npu for store in step.reads):
            self._drain()
        self.steps.append(step)

    def _tasks(self, items: list[Item], cores: int = 1) -> None:
        if cores == 1:
            outputs = {item.output for item in self._waiting}
            if sum(store.nbytes for store in outputs) > _JOB_BYTES:
                self._drain()
        else:
            self._drain()
        jobs = [self._waiting, *([] for _ in range(cores - 1))]
        times = [sum(item.microseconds for item in job) for job in jobs]
        for item in items:
            hand = times.index(min(times))
            if jobs[hand] and (
                times[hand] + item.microseconds > JOB_US or len(jobs[hand]) == JOB_TASKS
            ):
                self.steps.append(Round([job for job in jobs if job]))
                jobs, times, hand = [[] for _ in jobs], [0.0] * cores, 0
            jobs[hand].append(item)
            times[hand] += item.microseconds
        self._waiting = jobs[0] if cores == 1 else []
        if cores > 1:
            self.steps.append(Round([job for job in jobs if job]))

    def _cube(self, image: Image, fold: Sweeps | None = None) -> Cube:
        x, known = image.tensor, self._cubes.get(image.tensor)
        if known and not fold:
            return known
        down, across = fold or sweeps(POINT, x.shape[2:])
        shape = len(x), x.shape[1] * down.taps * across.taps, down.outputs, across.outputs
        cube = Cube(image.precision, shape, by_npu=False)
        pad = image.codes.zero_point if image.codes else 0
        self._pass(passes.stage(x, known, (down, across), pad, cube))
        if not fold:
            self._cubes[x] = cube
        return cube

    def _blank(self, x: Tensor, *, dense: bool) -> Cube:
        """For the CPU to write."""
        wide = Precision.FLOAT32 if x.dtype in FLOATS else Precision.of(x.dtype)
        return Cube(wide if dense else Image(x).precision, x.shape, by_npu=False, dense=dense)

    def _exported(self, x: Tensor) -> Cube:
        if (cube := self._cubes[x]).dense:
            return cube
        out = self._blank(x, dense=True)
        self._pass(passes.finish(Layer((x,), Image(x)), [cube], None, out))
        return out

    def _layer(self, given: Layer, out: Cube | None = None) -> Cube:
        """`out` is a part of a concat, which says who must write it."""
        layer, result = given, given.result
        if not layer.kernels and (not out or out.by_npu):
            layer = as_convolution(layer, self._target) or layer
        residual = self._cube(layer.residual) if layer.residual else None
        stays = result in self._read
        if not layer.kernels:
            parts, self.notes[given] = [self._cube(layer.x)], "on the CPU"
        else:
            way = route(layer, self._target, stays=stays, is_cube=layer.x.tensor in self._cubes)
            parts = self._convolve(layer, way, residual, out)
            done = ["unfolded"] * bool(way.fold) + ["finished"] * (not way.stage)
            if done:
                self.notes[given] = f"{' and '.join(done)} by the CPU"
            if way.stage:
                return parts[0]
        out = out or self._blank(result, dense=not stays)
        self._pass(passes.finish(layer, parts, residual, out))
        return out

    def _weights(self, layer: Layer, way: Route, nbytes: int) -> Block:
        assert layer.kernels
        values, zero_point = layer.kernels.values, layer.kernels.zero_point
        if isinstance(values, Tensor):
            self._pass(passes.weights(values, way, block := Block(nbytes)))
            return block
        dead = way.stage.dead if isinstance(way.stage, Scaled) else np.zeros(0, bool)

        def make() -> Array:
            weights = values.astype(way.geometry.precision.dtype)
            weights[np.flatnonzero(dead)] = zero_point
            return way.arranged(weights, zero_point)

        folded = way.fold and tuple(sweep.taps for sweep in way.fold)
        tag = "cube", way.pieces, way.geometry[3:], folded, zero_point, dead.tobytes()
        return Block(nbytes, values, tag, make)

    def _vectors(self, layer: Layer, way: Route) -> tuple[Block, int] | None:
        """What BS reads, and its bytes for each channel."""
        assert layer.kernels
        if isinstance(way.stage, Scaled):
            vectors, size = way.stage.vectors, way.stage.vectors.shape[1] // 8
        elif way.stage and isinstance(bias := layer.kernels.bias, np.ndarray):
            vectors, size = np.pad(bias.astype(np.float32), (0, -len(bias) % tiling.BLOCK)), 4
        else:
            return None
        return Block(vectors.nbytes, vectors, make=lambda: vectors), size

    def _convolve(
        self, layer: Layer, way: Route, residual: Cube | None, out: Cube | None
    ) -> list[Cube]:
        """Adds the tasks, and gives the cube of each part of the sums."""
        g, x, result = way.geometry, self._cube(layer.x, way.fold), layer.result
        written, count = round_up(g.kernels, g.unit), 1 + max(p.part for p in way.pieces)
        outs = [out or Cube(way.out, result.shape, True, written) for _ in range(count)]
        x.reach(way.pieces[-1].channels.stop)
        operand = residual if way.stage else None
        items = [
            Item(task, {**spots, DPU.DST_BASE_ADDR.dst_base_addr: (outs[part], place)}, us, macs)
            for (task, spots, us, macs), part, place in self._tiles(layer, way, x, operand)
        ]
        self._tasks(items, way.tiling.cores)
        self.families.update(way.families)
        if way.out is FP16:
            self._unjudged.append(passes.judge(outs[0], result))
        return outs

    def _tiles(
        self, layer: Layer, way: Route, x: Cube, residual: Cube | None
    ) -> Iterator[tuple[Item, int, tuple[int, ...]]]:
        """Each task without its output, and that output's part and place."""
        assert layer.kernels
        g, target, step = way.geometry, self._target, way.tiling.kernels
        sizes = [
            g.precision.nbytes(g.taps * (1 if g.depthwise else len(p.channels))) for p in way.pieces
        ]
        starts = [
            0,
            *accumulate(n * len(p.kernels) for n, p in zip(sizes, way.pieces, strict=True)),
        ]
        weights, vectors = self._weights(layer, way, starts[-1]), self._vectors(layer, way)
        pad, pitch = (
            (layer.x.codes or Codes()).zero_point,
            round_up(g.down.outputs * g.across.outputs, 4),
        )
        bands = tiling.bands(g.down.outputs, way.tiling.bands)
        pieces = list(zip(way.pieces, sizes, starts, strict=False))
        for image, (piece, size, start), rows in product(range(x.shape[0]), pieces, bands):
            line, down = tiling.band(g.down, rows)
            for done in range(0, len(piece.kernels), step):
                kernels = piece.kernels[done : done + step]
                channels = kernels if g.depthwise else piece.channels
                shape = (down, g.across), len(channels), len(kernels), g.depthwise
                tile = Tile(g.precision, way.out, down, g.across, *shape[1:], x.pitch, pitch)
                task = conv.conv_task(tile, pad, layer.kernels.zero_point)
                if isinstance(way.stage, Scaled):
                    conv.set_scaling(task, tile, way.stage.scaling, target.driver)
                elif way.stage:
                    conv.set_finishing(task, tile, way.stage)
                source = image, channels.start, line * g.across.size
                place = image, kernels.start, rows.start * g.across.outputs
                spots: dict[Field, Spot] = {
                    CNA.FEATURE_DATA_ADDR.feature_base_addr: (x, source),
                    CNA.DCOMP_ADDR0.decompress_addr0: (weights, (start + done * size,)),
                }
                if vectors:
                    spots[RDMA.BS_BASE_ADDR.bs_base_addr] = (
                        vectors[0],
                        (vectors[1] * kernels.start,),
                    )
                if residual:
                    odd = image, kernels.start + ATOM // g.precision.nbytes(1), place[2]
                    spots[RDMA.SRC_BASE_ADDR.src_base_addr] = residual, place
                    spots[RDMA.EW_BASE_ADDR.ew_base_addr] = residual, odd
                work = image_workload(g.precision, way.out, *shape, bool(residual))
                real = len(range(kernels.start, min(kernels.stop, g.kernels))) * (not piece.part)
                macs = tile.result.rows * real * layer.kernels.macs
                time = target.profile.task(work, way.tiling.cores)
                yield Item(task, spots, time, macs), piece.part, place

    def _pool(self, pool: MaxPool) -> Cube:
        x, pair = self._cube(pool.x), sweeps(pool.window, pool.x.tensor.shape[2:])
        out = Cube(x.precision, pool.result.shape, by_npu=not pool_objection(pool, self._target))
        if not out.by_npu:
            self._pass(passes.max_pool(x, pair, out))
            self.notes[pool] = f"on the CPU, as {pool_objection(pool, self._target)}"
            return out
        shape = pair, out.written, out.written, True
        tile = Tile(x.precision, x.precision, pair[0], pair[1], *shape[1:], x.pitch, out.pitch)
        time = self._target.profile.task(image_workload(x.precision, x.precision, *shape), 1)
        self._drain()
        for image in range(x.shape[0]):  # no open program has linked a pooling task to another
            spots: dict[Field, Spot] = {
                PPU_RDMA.SRC_BASE_ADDR.src_base_addr: (x, (image,)),
                PPU.DST_BASE_ADDR.dst_base_addr: (out, (image,)),
            }
            self.steps.append(Round([[Item(conv.max_pool_task(tile), spots, time)]]))
        self.families.add(f"pool.{x.precision.name.lower()}")
        return out

    def _reunited(self, join: Join) -> list[tuple[Image, Cube]]:
        """A join's parts. Splits that make up a whole cube, in order, count as that cube."""
        parts: list[tuple[Image, Cube]] = []
        for image in join.parts:
            parts.append((image, self._cube(image)))
            whole = parts[-1][1].parent
            for count in range(2, len(parts) + 1):
                run = parts[-count:]
                ends = [0, *accumulate(cube.shape[1] for _, cube in run)]
                places = [(cube.parent, cube.first, each.codes) for each, cube in run]
                is_whole = whole and ends[-1] == whole.shape[1]
                if whole and is_whole and places == [(whole, n, image.codes) for n in ends[:-1]]:
                    x = next(x for x, cube in self._cubes.items() if cube is whole)
                    parts[-count:] = [(Image(x, image.codes), whole)]
                    break
        return parts

    def _join(self, join: Join) -> Cube:
        """A part's producer writes straight into the join, if it can. Other parts are copied."""
        parts, precision = self._reunited(join), Image(join.result).precision
        copies = [Layer((image.tensor,), image, codes=join.codes) for image, _ in parts]

        def fits(image: Image, cube: Cube) -> bool:
            spills = cube.room > cube.shape[1] and cube is not parts[-1][1]
            return not (cube.parent or spills) and image.codes == join.codes

        by_npu = all(
            cube.by_npu and (fits(image, cube) or as_convolution(copy, self._target))
            for (image, cube), copy in zip(parts, copies, strict=True)
        )
        is_repeated = len({cube for _, cube in parts}) < len(parts)
        whole, first = Cube(precision, join.result.shape, by_npu and not is_repeated), 0
        for (image, cube), copy in zip(parts, copies, strict=True):
            is_copied = not fits(image, cube) or cube.by_npu != whole.by_npu or is_repeated
            if is_copied:
                cube = Cube(precision, cube.shape, whole.by_npu)
                self._layer(copy, cube)
                self.notes[join] = f"copied in part by the {'NPU' if whole.by_npu else 'CPU'}"
            cube.lie_in(whole, first)
            whole.written = first + cube.written
            first += cube.shape[1]
        return whole
