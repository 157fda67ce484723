"""Lowers a graph whose weights have no data, to see how its steps would overlap on a board.

Products and attention get their real steps. Any other node is one step that lasts as long as its
op predicts, and that overlaps the NPU only if it is the CPU's.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.builder import Builder
from pumice.compiler.compile import Lowering
from pumice.compiler.lower.itinerary import SLOTS
from pumice.compiler.pages import PAGE, Entry, PagePool
from pumice.compiler.target import Target
from pumice.compiler.timeline import Played, play
from pumice.compiler.view import View
from pumice.driver.abi import WINDOW
from pumice.driver.base import Buffer, Job, Role, Span
from pumice.driver.kernel import Driver
from pumice.errors import OutOfMemoryError
from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor
from pumice.host.call import Call, Traffic
from pumice.host.sizes import ceil_div
from pumice.opset.attention import Attention
from pumice.opset.product import FusedMatmul, Matmul

_BYTE = np.zeros(1, np.uint8)


class _NoDriver:
    sleeps, zones = False, 1

    def __init__(self, target: Target) -> None:
        self._target = target

    def window(self, core: int, zone: int = 0) -> int:
        return 0 if self._target.shares_memory else core

    def flush(self, span: Span) -> list[Call]:
        return []

    def job(self, core: int, *_: object, reads: Sequence[Buffer], **__: object) -> Job:
        return Job(core, [], (), reads[0])


class Stage(Backend):
    """Its buffers have a size but no memory, so its steps must never run."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, cast(Driver, _NoDriver(target)))

    def allocate(self, size: int, window: int, role: Role) -> Buffer:
        if size >= WINDOW:
            raise OutOfMemoryError(
                f"a matrix needs {size / 2**30:.1f} GiB in one piece, but a job addresses 4 GiB"
            )
        return Buffer(np.broadcast_to(_BYTE, size), 0, window)


def _nbytes(tensors: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in tensors if not isinstance(x.op, PackedWeight))


class Rehearsal(Lowering):
    """`output` is placed and fused. Its weights and `pool` belong to a `Stage`."""

    def __init__(self, output: Tensor, pool: PagePool) -> None:
        super().__init__(Builder(pool.backend), [output])
        self._pool, self._stand_ins = pool, dict[Call, tuple[Tensor, Traffic]]()
        pool.grow(SLOTS)
        self.run()

    def lower(self, node: Tensor) -> list[View]:
        builder = self.builder
        has_steps = type(node.op) in (Matmul, FusedMatmul) or isinstance(node.op, Attention)
        if has_steps and node.on_npu:
            return super().lower(node)
        if has_steps:
            with builder.aside() as steps:
                views = super().lower(node)
                list(builder.rest or ())
            known = [x.traffic for x in steps if isinstance(x, Call) and x.traffic]
            traffic = Traffic(*map(sum, zip(*known, strict=True)))
        else:
            views = builder.results(node)
            traffic = Traffic(_nbytes(node.inputs.values()), _nbytes([node]))
        for hand in range(len(builder.target.cores)) if node.on_npu else ():
            builder.wait(hand)
        self._stand_ins[builder.call("fill_bytes")] = node, traffic
        return views

    def play(self, tokens: range) -> Played:
        """A run that reads these tokens of a prompt."""
        pages = [number % SLOTS for number in range(ceil_div(tokens.stop, PAGE))]
        self._pool.batch = [Entry(tokens.start, len(tokens), pages)]
        for prepare in self.builder.before_run.values():
            prepare()

        def price(call: Call) -> Played | None:
            if call not in self._stand_ins:
                return None
            node, (read, written) = self._stand_ins[call]
            work = node.op.work(node, self.builder.target, tokens)
            return Played(work.npu_us + work.cpu_us, read + work.streamed, written)

        return play(self.builder.steps, self.builder.target.profile, price)
