"""A plan's memory and steps, and how they become steps of a program."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pumice.compiler.backend import HOST, Backend
from pumice.compiler.builder import Builder
from pumice.compiler.conv.tiling import BLOCK
from pumice.driver.base import Buffer, Role
from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import ATOM, Array, Precision
from pumice.isa.fields import Field
from pumice.isa.geometry import view
from pumice.isa.task import Enable, Task


@dataclass(eq=False)
class Cube:
    """Images as [images][surfaces][pixels][atom], which either the NPU or the CPU writes.

    With a `parent`, it is that cube's channels from `first` on: a part of a concat, or a split.
    A `dense` one is [images][pixels][channels] instead, and is for the CPU's other ops.
    """

    precision: Precision
    shape: tuple[int, ...]
    by_npu: bool
    written: int = 0  # the channels that its writer fills, spare ones included
    dense: bool = False
    parent: "Cube | None" = None
    first: int = 0
    room: int = 0  # the channels that anything touches

    def __post_init__(self) -> None:
        self.written = self.written or round_up(self.shape[1], ATOM if self.dense else BLOCK)
        self.room = self.written

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def pitch(self) -> int:
        """The atoms from one surface to the next, which fill whole cache lines."""
        return round_up(self.pixels, 4)

    @property
    def root(self) -> "Cube":
        return self.parent.root if self.parent else self

    @property
    def image_bytes(self) -> int:
        return (self.pixels if self.dense else self.pitch) * self.precision.nbytes(self.root.room)

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.image_bytes

    @property
    def live_bytes(self) -> int:
        return self.shape[0] * self.pixels * self.precision.nbytes(self.written)

    def reach(self, channels: int) -> None:
        """Makes room for a task that touches so many channels."""
        self.room = max(self.room, channels)
        if self.parent:
            self.parent.reach(self.first + self.room)

    def lie_in(self, parent: "Cube", first: int) -> None:
        self.parent, self.first = parent, first
        self.reach(0)

    def offset(self, image: int = 0, channel: int = 0, pixel: int = 0) -> int:
        """In its root. It is final once the whole network is planned."""
        if self.parent:
            return self.parent.offset(image, self.first + channel, pixel)
        return image * self.image_bytes + self.precision.nbytes(channel) * self.pitch + pixel * ATOM


class Alias(Cube):
    """A cube's bytes from one of its pixels on, in another shape and with another pitch."""

    def __init__(self, cube: Cube, shape: tuple[int, ...], pixel: int, pitch: int) -> None:
        super().__init__(cube.precision, shape, cube.by_npu, parent=cube)
        self._cube, self._pixel, self._pitch = cube, pixel, pitch

    @property
    def pitch(self) -> int:
        return self._pitch

    def reach(self, channels: int) -> None:
        self._cube.reach(round_up(ceil_div(channels * self._pitch, self._cube.pitch), ATOM))

    def offset(self, image: int = 0, channel: int = 0, pixel: int = 0) -> int:
        start = self._cube.offset(image, 0, self._pixel + pixel)
        return start + self.precision.nbytes(channel) * self._pitch


@dataclass(eq=False)
class Block:
    """Weights or vectors. The CPU writes them at each run, unless they are made of a `source`."""

    nbytes: int
    source: Array | None = None
    tag: Hashable = None
    make: Callable[[], Array] | None = None
    by_npu = False

    @property
    def root(self) -> "Block":
        return self

    def offset(self, start: int) -> int:
        return start


Store = Cube | Block
Spot = tuple[Store, tuple[int, ...]]
"""Some memory, and the arguments of its `offset`."""


class Item(NamedTuple):
    """A task, and what goes into each of its address fields. The last is its output."""

    task: Task
    spots: dict[Field, Spot]
    microseconds: float
    macs: int = 0

    @property
    def output(self) -> Store:
        return [*self.spots.values()][-1][0]

    def needs_leader(self, job: Sequence["Item"]) -> bool:
        """Whether it has no product, and would follow no int8 product in that job."""
        if Enable.CNA in self.task.enable:
            return False
        before = view(job[-1].task).conv if job else None
        return not (before and before.precision is Precision.INT8)


class Round(NamedTuple):
    """A job for each of some cores. The next step waits for them all."""

    jobs: list[list[Item]]

    @property
    def stores(self) -> list[Store]:
        return [store for job in self.jobs for item in job for store, _ in item.spots.values()]


class Pass(NamedTuple):
    """Work for the CPU, which moves `nbytes`. `emit` adds its calls."""

    reads: Sequence[Store]
    writes: Store | None
    nbytes: int
    emit: Callable[["Memory"], None]

    @property
    def stores(self) -> list[Store]:
        return [*self.reads, *filter(None, [self.writes])]


def _uploaded(backend: Backend, window: int, block: Block) -> Buffer:
    assert block.make
    buffer = backend.allocate(block.nbytes, window, Role.WEIGHT)
    buffer.data[: block.nbytes] = block.make().reshape(-1).view(np.uint8)
    backend.run(backend.flush(buffer.span()))
    return buffer


class Memory:
    """Gives a plan's stores their buffers, from the first step that uses each to the last."""

    def __init__(self, builder: Builder, steps: Sequence[Round | Pass]) -> None:
        self.builder, self._steps = builder, steps
        self._window = builder.backend.window(0)
        self._last = {store.root: step for step in steps for store in step.stores}
        self._on_npu = {s.root for step in steps if isinstance(step, Round) for s in step.stores}
        self._on_cpu = {s.root for step in steps if isinstance(step, Pass) for s in step.stores}
        self._buffers: dict[Store, Buffer] = {}
        self._unflushed: set[Store] = set()

    def buffer(self, store: Store) -> Buffer:
        root, builder = store.root, self.builder
        if root in self._buffers:
            return self._buffers[root]
        if isinstance(root, Block) and root.source is not None:
            backend, window = builder.backend, self._window
            made = backend.once(root.source, root.tag, lambda: _uploaded(backend, window, root))
            builder.kept.append(made)
            self._buffers[root] = made.value
        else:
            seen = Role.OUTPUT if root in self._on_cpu else Role.INTERNAL
            window = self._window if root in self._on_npu else HOST
            self._buffers[root] = builder.scratch(
                root.nbytes, window, seen if root.by_npu else Role.INPUT
            )
        return self._buffers[root]

    def address(self, cube: Cube, image: int = 0) -> int:
        return self.buffer(cube).address + cube.offset(image)

    def planes(self, *cubes: Cube) -> Array:
        """Cubes as csrc/kernels/cubes.c takes them."""
        rows = []
        for cube in cubes:
            row = cube.precision.nbytes(cube.room)
            strides = (ATOM, row) if cube.dense else (ATOM * cube.pitch, ATOM)
            rows.append((self.address(cube), cube.precision, cube.image_bytes, *strides))
        return np.array(rows, np.int64)

    def lower(self, kept: Sequence[Cube]) -> None:
        """Adds the steps to the program. The buffers of the `kept` cubes stay lent."""
        for step in self._steps:
            if isinstance(step, Round):
                self._run(step)
            else:
                step.emit(self)
                self._unflushed |= {step.writes.root} if step.writes else set()
            for root in dict.fromkeys(store.root for store in step.stores):
                buffer = self.buffer(root)
                if self._last[root] is step and root not in kept and buffer in self.builder.lent:
                    self.builder.release(buffer)

    def _run(self, step: Round) -> None:
        for root in dict.fromkeys(store.root for store in step.stores):
            if root in self._unflushed:
                self._unflushed.remove(root)
                self.builder.flush(self.buffer(root).span(0, root.nbytes))
        for hand, job in enumerate(step.jobs):
            for task, spots, *_ in job:
                for address, (store, place) in spots.items():
                    task.values[address.offset] = self.buffer(store).iova + store.offset(*place)
            written = dict.fromkeys(item.output.root for item in job)
            self.builder.post(
                hand,
                [item.task for item in job],
                reads=[self.buffer(store) for store in Round([job]).stores],
                results=[self.buffer(s).span(0, s.nbytes) for s in written if s in self._on_cpu],
                internal=[self.buffer(store) for store in written],
                macs=sum(item.macs for item in job),
            )
        for hand in range(len(step.jobs)):
            self.builder.wait(hand)
