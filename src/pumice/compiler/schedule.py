"""A matmul's schedule: which core runs which tile, and in which wave.

Each core takes a box of the problem and cuts it into tiles, one task each. Tiles run in waves, a
job per core, so that scratch memory is bounded and the CPU can prepare the next wave and sum the
last while the NPU works.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product, zip_longest
from typing import NamedTuple

from pumice.compiler.families import Form
from pumice.compiler.target import Target
from pumice.compiler.tasks.matmul import Layout, Matrix
from pumice.driver.rknpu import LONGEST_CHAIN
from pumice.host.sizes import ceil_div, cut, round_up
from pumice.isa.geometry import Workload

JOB_TASKS = LONGEST_CHAIN

JOB_US = 100_000
"""The most predicted time in a job. rocket cancels one after 500 ms."""

INT8_DEPTH = 131071
"""The most int8 products whose sum always fits an int32."""

_MOST_WITH_READERS = 256
_WAVE_BYTES = 8 << 20  # of one core's inputs, and of its outputs
_WAVE_WEIGHT_BYTES = 16 << 20
_KEPT_INPUT_BYTES = 32 << 20
_WAVE_SUBMITS = 20  # a wave is worth starting once it lasts this many times a submit's cost


class Box(NamedTuple):
    """A part of a batched matmul. Depth and columns count their padding; rows don't."""

    batch: range
    rows: range
    depth: range
    columns: range


class Steps(NamedTuple):
    """A length along each side of a box."""

    batch: int
    rows: int
    depth: int
    columns: int

    def cut(self, box: Box) -> Iterator[Box]:
        """The boxes of this size, with columns changing fastest."""
        sides = (cut(side, step) for side, step in zip(box, self, strict=True))
        return (Box(*parts) for parts in product(*sides))


class Cost(NamedTuple):
    """Predicted for a board. `call_us` gives no credit for overlap between CPU and NPU."""

    device_us: float
    call_us: float
    tasks: int
    submits: int
    weight_bytes: int  # streamed by the tasks
    bound: str


def _lengths(size: int, step: int) -> list[tuple[int, int]]:
    """The lengths that cutting gives, each with its count."""
    pairs = ((step, size // step), (size % step, 1))
    return [(length, count) for length, count in pairs if length and count]


@dataclass(frozen=True)
class Schedule:
    """`boxes[i]` belongs to the target's i-th core. Unless `resident`, each call packs B."""

    target: Target
    form: Form
    boxes: tuple[Box, ...]
    tile: Steps
    split: str
    resident: bool

    @property
    def starts_readers(self) -> bool:
        """Whether tasks take rocket-userspace's form, so that narrow ones can share an input.

        That form starts the output stage's idle readers. It has run in fp16 cubes of whole groups
        of four rows, up to 256 rows by 256 columns.
        """
        tile = self.tile
        is_narrow = tile.columns <= _MOST_WITH_READERS and tile.columns < len(self.boxes[0].columns)
        is_cube = self.form.input_layout is Layout.TALL
        has_lone_row = any(len(box.rows) % tile.rows == 1 for box in self.boxes)
        fits = is_cube and tile.rows <= _MOST_WITH_READERS and not has_lone_row
        return (
            is_narrow and fits and self.target.reuses_input(self.form.precision, with_readers=True)
        )

    @property
    def reuses_input(self) -> bool:
        return self.target.reuses_input(self.form.precision, with_readers=self.starts_readers)

    def tiles(self, box: Box) -> Iterator[Box]:
        """The tasks of one core's part of a wave."""
        return self.tile.cut(box)

    def matrices(self, rows: int, depth: int, columns: int) -> tuple[Matrix, Matrix]:
        """The input and output of a tile."""
        form, rows = self.form, rows * self.form.halves
        if rows > 1 or not form.lone_row:
            rows = round_up(rows, form.row_unit)
        a = Matrix(form.features, rows, depth, form.input_layout)
        return a, Matrix(form.output, rows, columns, form.output_layout)

    def work(self, rows: int, depth: int, columns: int) -> Workload:
        a, c = self.matrices(rows, depth, columns)
        weight_bytes = self.form.precision.nbytes(depth * columns)
        pitch = c.stride if c.layout is Layout.ROWS and c.rows > 1 else 0
        macs = a.rows * depth * columns
        return Workload(self.form.precision, macs, a.nbytes, weight_bytes, c.nbytes, pitch)

    def wave(self) -> Steps:
        """How much of its box a core does in one job.

        Depth comes first, so that partial sums meet in one pass, and then columns, which share an
        input. Rows and batch only fill a wave that would be too short to repay its submit.
        """
        tile, profile = self.tile, self.target.profile
        work = self.work(*tile[1:])
        duration = profile.task(work, len(self.boxes))
        room = min(JOB_TASKS, _WAVE_BYTES // work.output_bytes, int(JOB_US / duration))
        inputs = _WAVE_BYTES // work.input_bytes
        weights = JOB_TASKS if self.resident else _WAVE_WEIGHT_BYTES // work.weight_bytes
        tiles = [max(ceil_div(len(box[i]), tile[i]) for box in self.boxes) for i in range(4)]

        # The cores' int8 sums of one wave meet in int32.
        exact = INT8_DEPTH // (tile.depth * len(self.boxes))
        depth = max(1, min(tiles[2], room, inputs, weights, exact))
        columns = max(1, min(tiles[3], min(room, weights) // depth))
        room = min(room, int(_WAVE_SUBMITS * profile.submit_us / duration) + 1) // (depth * columns)
        rows = max(1, min(tiles[1], room, inputs // depth))
        batch = min(tiles[0], room // rows, inputs // depth // rows, weights // depth // columns)
        counts = (max(1, batch), rows, depth, columns)
        return Steps(*(count * step for count, step in zip(counts, tile, strict=True)))

    @property
    def keeps_inputs(self) -> bool:
        """Whether A is small enough to stay in scratch while the waves move along N."""
        elements = sum(len(box.rows) * len(box.depth) for box in self.boxes)
        return self.form.features.nbytes(elements) * self.form.halves <= _KEPT_INPUT_BYTES

    @cached_property
    def waves(self) -> tuple[tuple[Box | None, ...], ...]:
        """Each wave's box for each core. Rows change fastest, so a block of B is packed once."""
        wave = self.wave()
        by_core = [
            sorted(wave.cut(box), key=lambda b: (b.batch.start, b.columns.start, b.depth.start))
            for box in self.boxes
        ]
        return tuple(zip_longest(*by_core))

    def tasks(self, box: Box, wave: Steps) -> Counter[Workload]:
        """The work of one core's tasks."""
        tasks: Counter[Workload] = Counter()
        reuses = self.reuses_input
        for (rows, m), (depth, k), (span, n) in product(
            _lengths(len(box.rows), self.tile.rows),
            _lengths(len(box.depth), self.tile.depth),
            _lengths(len(box.columns), wave.columns),
        ):
            repeats = len(box.batch) * m * k * n
            for index, (columns, count) in enumerate(_lengths(span, self.tile.columns)):
                work = self.work(rows, depth, columns)
                loads = int(index == 0) if reuses else count
                tasks[work] += loads * repeats
                tasks[work._replace(input_bytes=0)] += (count - loads) * repeats
        return +tasks

    def _host_bytes(self, partial_bytes: int) -> int:
        """What the CPU writes for the NPU and reads back."""
        shared = self.target.shares_memory
        inputs = self.boxes[:1] if shared and self.split == "N" else self.boxes
        elements = sum(len(box.batch) * len(box.rows) * len(box.depth) for box in inputs)
        elements *= 2 if self.form.int8_rows else 1
        if not self.resident:
            weights = self.boxes[:1] if self.split == "M" else self.boxes
            elements += sum(len(b.batch) * len(b.depth) * len(b.columns) for b in weights)
        return self.form.precision.nbytes(elements) + partial_bytes

    @cached_property
    def cost(self) -> Cost:
        profile, cores, wave = self.target.profile, len(self.boxes), self.wave()
        everything: Counter[Workload] = Counter()
        device_us, submits = 0.0, 0
        for box in self.boxes:
            tasks = self.tasks(box, wave)
            everything += tasks
            jobs = 1
            for side, step in zip(box, wave, strict=True):
                jobs *= ceil_div(len(side), step)
            submits += jobs
            busy = sum(count * profile.task(work, cores) for work, count in tasks.items())
            device_us = max(device_us, jobs * profile.submit_us + busy)

        partial_bytes = sum(count * work.output_bytes for work, count in everything.items())
        host_us = self._host_bytes(partial_bytes) / profile.host_rate
        shares = defaultdict(float, submits=submits * profile.submit_us)
        for work, count in everything.items():
            name, time = max(profile.limits(work, cores).items(), key=lambda limit: limit[1])
            shares[name] += count * time
            shares["input loads"] += count * work.input_bytes / profile.input_rate
            shares["row-major output"] += count * profile.stepping(work)
            shares["task starts"] += count * profile.task_us
        weight_bytes = sum(count * work.weight_bytes for work, count in everything.items())
        bound = max(shares, key=shares.__getitem__)
        return Cost(
            device_us, device_us + host_us, everything.total(), submits, weight_bytes, bound
        )
