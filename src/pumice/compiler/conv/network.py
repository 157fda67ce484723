"""Gathers a graph's stages into networks, each of which becomes one node.

A network ends where a later stage needs something that another op has made of its results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.conv.layers import Stage
from pumice.compiler.conv.plan import Plan
from pumice.compiler.conv.steps import Memory
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.graph.node import Tensor, parts
from pumice.graph.op import Op, Placement, Refusal, Type, Work
from pumice.graph.rewrite import ordered, substituted
from pumice.graph.window import CHANNELS_FIRST


class Network(Op):
    """The op of the node that takes the place of some stages."""

    name = "network"

    def __init__(self, stages: list[Stage], plan: Plan) -> None:
        made = {stage.result for stage in stages}
        self.members = [node for stage in stages for node in stage.members if node.is_computed]
        self.reads = list({x: None for stage in stages for x in stage.reads if x not in made})
        self._stages, self._plan = stages, plan

    def title(self, node: Tensor) -> str:
        lines = ["one network:"]
        for stage in self._stages:
            first, result, note = stage.members[0], stage.result, self._plan.notes.get(stage)
            names = " + ".join(member.op.name for member in stage.members)
            shapes = " ".join(str(list(x.shape)) for x in first.inputs.values())
            lines.append(f"{names} {shapes} -> {result.dtype}" + (f" ({note})" if note else ""))
        return "\n     ".join(lines)

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        # The stages still name the tensors that they were made of, which passes have replaced.
        pairs = zip(self.reads, node.inputs.values(), strict=True)
        builder.views |= {old: builder.views[new] for old, new in pairs}
        memory, views = Memory(builder, self._plan.steps), []
        memory.lower(list(self._plan.results.values()))
        builder.families |= self._plan.families
        for x, cube in self._plan.results.items():
            buffer, shape = memory.buffer(cube), (len(x), *x.shape[2:], cube.room)
            padded = View.dense(buffer.address, shape, cube.precision.dtype, buffer)
            view = padded.index(np.s_[..., : x.shape[1]])
            view = view if view.dtype == x.dtype else builder.dense(view, x.dtype)
            views.append(view.transpose(CHANNELS_FIRST))
        return views

    def work(self, node: Tensor, target: Target, tokens: range) -> Work:
        return self._plan.work()

    def counts(self, node: Tensor) -> dict[str, int]:
        return {"MACs": sum(member.op.counts(member).get("MACs", 0) for member in self.members)}


class Finder:
    """Walks a graph in order, and lets each node begin a stage."""

    def __init__(self, outputs: Sequence[Tensor], target: Target, is_asked: bool) -> None:
        self.target, self.is_asked = target, is_asked
        self.networks: list[list[Stage]] = [[]]
        self.refused: dict[Tensor, str] = {}
        self._outputs, nodes = set(outputs), ordered(outputs)
        self._users: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for node in nodes:
            for x in node.inputs.values():
                self._users[x].append(node)
        self._claimed: dict[Tensor, Stage] = {}
        self._held: set[Tensor] = set()
        self._later: set[Tensor] = set()  # what other ops make of the open network's results
        for node in nodes:
            self._visit(node)

    def users(self, x: Tensor) -> list[Tensor]:
        """The nodes that read x, in order, if nothing else needs it and they are all still free."""
        is_free = x not in self._outputs and not any(n in self._claimed for n in self._users[x])
        return self._users[x] if is_free else []

    def user(self, x: Tensor) -> Tensor | None:
        """The one such node, if there is no other."""
        users = self.users(x)
        return users[0] if len(users) == 1 else None

    def holds(self, x: Tensor) -> bool:
        """Whether x is a result of the network that is being gathered."""
        return x in self._held

    def _visit(self, node: Tensor) -> None:
        if node not in self._claimed and node.ndim == 4 and node.size:
            try:
                for stage in filter(None, (begin(node, self) for begin in BEGINNINGS)):
                    self._claimed |= dict.fromkeys(stage.members, stage)
                    break
            except Refusal as refusal:
                self.refused[node] = str(refusal)
        if (claimant := self._claimed.get(node)) and node is claimant.result:
            if self._later.intersection(claimant.reads):
                self.networks.append([])
                self._held, self._later = set(), set()
            self.networks[-1].append(claimant)
            self._held.add(node)
        elif any(x in self._held or x in self._later for x in node.inputs.values()):
            self._later.add(node)

    def exports(self) -> Iterator[tuple[list[Stage], list[Tensor]]]:
        """Each network, and those of its results that something outside it needs."""
        homes = {stage.result: i for i, stages in enumerate(self.networks) for stage in stages}
        outside, seen, pending = set(self._outputs), set(), list(self._outputs)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                reads = self._claimed[node].reads if node in homes else node.inputs.values()
                outside.update(x for x in reads if homes.get(x) != homes.get(node))
                pending += reads
        for stages in filter(None, self.networks):
            yield stages, [stage.result for stage in stages if stage.result in outside]


BEGINNINGS: list[Callable[[Tensor, Finder], Stage | None]] = []
"""Each gives the stage that begins at a node, if any. They are in `opset/stages.py`."""

EXPANSIONS: list[Callable[[Tensor, Target], Tensor | None]] = []
"""Each may give a node in terms of ops that stages have. They are in `opset/expansions.py`."""


def networked(
    outputs: Sequence[Tensor], target: Target, policy: str, pace: Callable[[], None]
) -> list[Tensor]:
    """The outputs of a graph whose networks are nodes. An op that is refused is told why."""
    images = [node for node in ordered(outputs) if node.ndim == 4 and node.size]
    if target.driver == "cpu" or policy == "cpu" or not images:
        return list(outputs)
    expanded = ((node, expand(node, target)) for node in images for expand in EXPANSIONS)
    outputs = substituted(outputs, {node: new for node, new in expanded if new is not None})
    finder = Finder(outputs, target, policy == "npu")
    new = {x: replace(x, placement=Placement(False, why)) for x, why in finder.refused.items()}
    for stages, exported in finder.exports():
        op = Network(stages, Plan(stages, set(exported), target, pace))
        inputs = {str(number): x for number, x in enumerate(op.reads)}
        results = tuple(Type(x.shape, x.dtype) for x in exported)
        work = op.work(exported[0], target, range(0))
        reason = f"predicted {work.npu_us:.0f} us on the NPU, and {work.cpu_us:.0f} us around it"
        node = Tensor(op, *results[0], inputs, results, Placement(True, reason))
        pairs = zip(exported, parts(node), strict=True)
        new |= {x: replace(part, serial=x.serial) for x, part in pairs}
    return substituted(outputs, new)
