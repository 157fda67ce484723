"""Plans a run of stages: the tasks of each, the CPU's passes between them, and the jobs.

Tasks wait in one job for as long as the CPU needs none of their results. So a network that the NPU
finishes itself is one submit. A layer that is worth sharing among cores is a round of its own.
"""

from collections.abc import Callable, Container, Sequence
from itertools import accumulate

from pumice.compiler.conv import items, passes, recast
from pumice.compiler.conv.layers import (
    POINT,
    Image,
    Join,
    Layer,
    MaxPool,
    Part,
    Repeat,
    Stage,
)
from pumice.compiler.conv.recast import Recast
from pumice.compiler.conv.route import (
    ADDITION_FAMILIES,
    FP16,
    Route,
    Sweeps,
    as_addition,
    as_convolution,
    pool_objection,
    route,
    sweeps,
)
from pumice.compiler.conv.scaling import Added
from pumice.compiler.conv.steps import Alias, Cube, Item, Pass, Round
from pumice.compiler.schedule import JOB_TASKS, JOB_US
from pumice.compiler.target import Target
from pumice.graph.node import Tensor
from pumice.graph.op import Refusal, Work
from pumice.host.sizes import round_up
from pumice.host.types import FLOATS, Precision
from pumice.isa.registers import DPU

_WIDEST_GAP = DPU.DATA_CUBE_NOTCH_ADDR.notch_addr_0.mask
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
            return self._repeat(stage)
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

    def _tasks(self, tasks: list[Item], cores: int = 1) -> None:
        if cores == 1:
            outputs = {item.output for item in self._waiting}
            if sum(store.nbytes for store in outputs) > _JOB_BYTES:
                self._drain()
        else:
            self._drain()
        jobs = [self._waiting, *([] for _ in range(cores - 1))]
        times = [sum(item.microseconds for item in job) for job in jobs]
        for item in tasks:
            hand = times.index(min(times))
            is_full = len(jobs[hand]) + 1 >= JOB_TASKS  # with room for a leader
            if jobs[hand] and (is_full or times[hand] + item.microseconds > JOB_US):
                self.steps.append(Round([job for job in jobs if job]))
                jobs, times, hand = [[] for _ in jobs], [0.0] * cores, 0
            if item.needs_leader(jobs[hand]):
                jobs[hand].append(items.leader(self._target))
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
        if layer.kernels:
            way = route(layer, self._target, stays=stays, is_cube=layer.x.tensor in self._cubes)
            parts = self._convolve(layer, way, residual, out)
            done = ["unfolded"] * bool(way.fold) + ["finished"] * (not way.stage)
            if done:
                self.notes[given] = f"{' and '.join(done)} by the CPU"
            if way.stage:
                return parts[0]
        else:
            parts, added = [self._cube(layer.x)], as_addition(layer, self._target)
            # What the CPU has just written is faster added there.
            if added and residual and (residual.by_npu or parts[0].by_npu):
                return self._add(added, parts[0], residual)
            self.notes[given] = "on the CPU"
        out = out or self._blank(result, dense=not stays and layer.table is None)
        if layer.table is None:
            self._pass(passes.finish(layer, parts, residual, out))
        else:
            self._pass(passes.recode(layer.table, parts[0], out))
        return out

    def _add(self, added: Added, a: Cube, b: Cube) -> Cube:
        out, target = Cube(a.precision, a.shape, by_npu=True), self._target
        tasks, cores = list(items.addition(added, a, b, out, 1, target)), len(target.cores)
        saved = sum(item.microseconds for item in tasks) * (1 - 1 / cores)
        if saved > target.profile.submit_us * (1 + bool(self._waiting)):
            self._tasks(list(items.addition(added, a, b, out, cores, target)), cores)
        else:
            self._tasks(tasks)
        self.families.update(ADDITION_FAMILIES)
        return out

    def _convolve(
        self, layer: Layer, way: Route, residual: Cube | None, out: Cube | None
    ) -> list[Cube]:
        """Adds the tasks, and gives the cube of each part of the sums."""
        assert layer.kernels
        g, x, result = way.geometry, self._cube(layer.x, way.fold), layer.result
        written, count = round_up(g.kernels, g.unit), 1 + max(p.part for p in way.pieces)
        outs = [out or Cube(way.out, result.shape, True, written) for _ in range(count)]
        macs = result.size * layer.kernels.macs
        halves = self._routed(recast.in_halves(layer)) if way.stage and not way.fold else []
        if halves and sum(each.microseconds for _, each in halves) < way.microseconds:
            self._recast(halves, x, outs[0], macs)
        else:
            self._run(layer, way, x, residual if way.stage else None, outs, macs=macs)
        if way.out is FP16:
            self._unjudged.append(passes.judge(outs[0], result))
        return outs

    def _run(
        self,
        layer: Layer,
        way: Route,
        x: Cube,
        residual: Cube | None,
        outs: Sequence[Cube],
        *,
        macs: int,
        gap: int = 0,
    ) -> None:
        assert layer.kernels
        weights = items.weights(layer, way)
        if isinstance(layer.kernels.values, Tensor):
            self._pass(passes.weights(layer.kernels.values, way, weights))
        x.reach(way.pieces[-1].channels.stop)
        for out in outs:
            out.reach(way.pieces[-1].kernels.stop)
        operands = items.Operands(x, weights, residual, outs, gap)
        first, *others = items.convolution(layer, way, operands, self._target)
        self._tasks([first._replace(macs=macs), *others], way.tiling.cores)
        self.families.update(way.families)

    def _routed(self, parts: Sequence[Recast]) -> list[tuple[Recast, Route]]:
        """Nothing, unless the NPU can do all of them without the CPU."""
        try:
            routed = [(part, route(part.layer, self._target, is_cube=True)) for part in parts]
        except Refusal:
            return []
        for part, way in routed:
            keeps_lines = way.geometry.across.outputs == part.layer.result.shape[3]
            if way.fold or not way.stage or (part.gap and not keeps_lines):
                return []
        return routed

    def _recast(
        self, routed: Sequence[tuple[Recast, Route]], x: Cube, out: Cube, macs: int
    ) -> None:
        for (layer, first, first_out, halves, gap), way in routed:
            source = Alias(x, layer.x.tensor.shape, first, x.pitch >> halves)
            result = Alias(out, layer.result.shape, first_out, out.pitch >> halves)
            self._run(layer, way, source, None, [result], macs=macs, gap=gap)
            macs = 0

    def _repeat(self, repeat: Repeat) -> Cube:
        """The NPU repeats each pixel across, and then each line."""
        x, tensor, shape = self._cube(repeat.x), repeat.x.tensor, repeat.result.shape
        wide = Tensor(tensor.op, (*x.shape[:3], shape[3]), tensor.dtype)
        steps = [
            (recast.copies(tensor, 1, shape[3] // x.shape[3]), wide.shape),
            (recast.copies(wide, shape[3], shape[2] // x.shape[2]), shape),
        ]
        fits = max(part.gap for parts, _ in steps for part in parts) <= _WIDEST_GAP
        if x.by_npu and fits and self._target.allows("conv.repeat"):
            routed = [(self._routed(parts), shape) for parts, shape in steps]
            if all(parts for parts, _ in routed):
                for parts, shape in routed:
                    self._recast(parts, x, x := Cube(x.precision, shape, by_npu=True), 0)
                self.families.add("conv.repeat")
                return x
        out, self.notes[repeat] = Cube(x.precision, repeat.result.shape, False), "on the CPU"
        self._pass(passes.repeat(x, out))
        return out

    def _pool(self, pool: MaxPool) -> Cube:
        x, pair = self._cube(pool.x), sweeps(pool.window, pool.x.tensor.shape[2:])
        objection = pool_objection(pool, self._target)
        out = Cube(x.precision, pool.result.shape, by_npu=not objection)
        if objection:
            self._pass(passes.max_pool(x, pair, out))
            self.notes[pool] = f"on the CPU, as {objection}"
            return out
        self._drain()
        # No open program has linked a pooling task to another.
        self.steps += [Round([[item]]) for item in items.pooling(pair, x, out, self._target)]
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
