"""A client's compiled graph, cut into stretches between which other clients have their turns."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from pumice.compiler.backend import Backend
from pumice.compiler.compile import compile_graph
from pumice.compiler.pages import PAGE, Batch, Entry, PagePool
from pumice.daemon import fields
from pumice.daemon.graphs import Graph
from pumice.daemon.holdings import Block
from pumice.daemon.ledger import Charge
from pumice.host.program import Each, Post, Program, Step, Wait, complete
from pumice.runtime.explain import explain

STRETCH_MACS = 1 << 29

_MOST_MACS = 64 * STRETCH_MACS  # a layer of a 4B model, for 256 tokens
_ELEMENT_MACS = 64  # take about as long as the CPU's pass over one element
_SIZES = ("rows", "width", "count", "size", "heads", "head_dim")  # among a kernel's fields


def _work(step: Step) -> int:
    """Roughly, in MACs."""
    if isinstance(step, Wait) or (isinstance(step, Each) and step.is_rare):
        return 0
    if isinstance(step, Post):
        return step.counts.npu_macs
    if isinstance(step, Each) or step.kernel.name == "attention":  # a cache may be of any length
        return STRETCH_MACS // 2
    slots = step.kernel.slots
    elements = math.prod(step.fields[slots[name]] for name in _SIZES if name in slots)
    return step.counts.cpu_macs + _ELEMENT_MACS * elements


def stretches(program: Program) -> list[Program]:
    """Cuts a program where no job is running, if it can, since a cut ends all overlap."""
    steps, cuts, work, running = program.steps, [0], 0, Counter[int]()
    for index, step in enumerate(steps[:-1], 1):
        work += _work(step)
        if isinstance(step, Post):
            running[step.core] += 1
        elif isinstance(step, Wait):
            running[step.core] = min(running[step.core], step.later)
        if work >= (_MOST_MACS if running.total() else STRETCH_MACS):
            cuts.append(index)
            work = 0
            running.clear()
    if len(cuts) == 1:
        return [program]
    return [Program(steps[a:b]) for a, b in zip(cuts, [*cuts[1:], len(steps)], strict=True)]


def _read_batch(pool: PagePool, words: Iterator[int]) -> Batch:
    def read(name: str, low: int = 0, high: int = fields.LARGEST) -> int:
        return fields.integer(next(words, -1), name, low, high)

    batch = []
    for _ in range(read("a count of sequences")):
        start, rows = read("a cache's position"), read("a count of rows", 1)
        is_prompt, before, after = read("a flag", 0, 1), read("a slot"), read("a slot")
        is_short = bool(read("a flag", 0, is_prompt))
        pages = [read("a page", 0, len(pool.pages) - 1) for _ in range(0, start + rows, PAGE)]
        if len(set(pages)) < len(pages):
            raise ValueError("a sequence lists a page twice")
        if before == after:
            raise ValueError("a run must write another state than it reads")
        batch.append(Entry(start, rows, pages, bool(is_prompt), before, after, is_short))
    return batch


class Built:
    """`handles` name what it holds. It must go when any of those goes, or changes its place."""

    def __init__(self, backend: Backend, graph: Graph, charge: Charge) -> None:
        self._backend, self._extent, self._pools = backend, graph.extent, graph.pools
        self.handles, self.charge = graph.handles, charge
        self._executable = compile_graph(backend, graph.outputs, graph.destinations, graph.policy)
        self._stretches = stretches(self._executable.program)
        self.holds = frozenset(map(id, self._executable.resources))

    @cached_property
    def explanation(self) -> str:
        return explain(self._executable, self._backend.target)

    def run(self, mailbox: Block, batches: Sequence[int], pause: Callable[[], None]) -> None:
        fields.require_inside(self._extent, mailbox.size)
        words = iter(batches)
        for pool in self._pools:
            pool.batch = _read_batch(pool, words)
        if next(words, None) is not None:
            raise ValueError("a run must give the batch of each pool, and no more")
        for prepare in self._executable.before_run:
            prepare()
        complete(lambda: self._run_stretches([mailbox.address], pause))

    def _run_stretches(self, arguments: Sequence[int], pause: Callable[[], None]) -> None:
        for index in range(len(self._stretches)):
            if index:
                pause()
            self._run_stretch(index, arguments)

    def _run_stretch(self, index: int, arguments: Sequence[int]) -> None:
        """A stretch may overwrite its own inputs, so a second try starts from the first."""
        first = index

        def attempt() -> None:
            nonlocal first
            todo, first = self._stretches[first : index + 1], 0
            for program in todo:
                self._backend.executor.run(program, arguments)

        self._backend.guard(attempt)
