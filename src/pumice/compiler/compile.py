"""The passes in order: place each node, fuse, then lower node by node into one program."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pumice.compiler.backend import Backend
from pumice.compiler.builder import Builder
from pumice.compiler.chain.lowering import Chained
from pumice.compiler.conv.network import Network, networked
from pumice.compiler.fuse import fused
from pumice.compiler.lower.host import Cpu
from pumice.compiler.order import interleave
from pumice.compiler.place import AUTO_FP16, placed
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.compiler.weights import Resident
from pumice.driver.base import Buffer
from pumice.graph.formats import format_of, product_formats
from pumice.graph.leaves import Constant, Memory, PackedWeight, Part
from pumice.graph.node import Tensor, constant_value, root
from pumice.graph.op import Placement
from pumice.graph.rewrite import count_uses, ordered, substituted
from pumice.host.program import Program, Step


class Note(NamedTuple):
    """What became of one node, or of a chain of them."""

    title: str
    placement: Placement
    steps: list[Step]
    families: list[str]
    remarks: list[str]
    nodes: int = 1


@dataclass(eq=False)
class Executable:
    """A program whose arguments are the addresses of the caller's arrays."""

    program: Program
    before_run: list[Callable[[], None]]
    notes: list[Note]
    resources: list[object]
    """The weights, device buffers and caches that it holds."""


def _check_leaves(backend: Backend, outputs: Sequence[Tensor]) -> None:
    nodes = ordered(outputs)
    if any((node.op.owner or backend) is not backend for node in nodes):
        raise ValueError("a weight, device array or KV cache belongs to another device")
    uses = [(x, "the result", 0) for x in outputs]
    for node in nodes:
        op = node.op
        uses += [(x, op.name, op.stacked_weights * (n == "b")) for n, x in node.inputs.items()]
    for x, user, experts in uses:
        if isinstance(x.op, PackedWeight) and not experts:
            raise TypeError(f"{user}: a packed weight can only be the right operand of a matmul")
        if isinstance(x.op, PackedWeight) and x.op.held.experts != experts:
            raise TypeError(f"{user}: the weight has {x.op.held.experts} expert(s), not {experts}")


def _with_packed_constants(backend: Backend, outputs: Sequence[Tensor]) -> list[Tensor]:
    """A constant matrix on the right of a matmul is packed now, rather than at each run."""
    new = {}
    for node in ordered(outputs):
        b = node.inputs["b"] if node.op.stacked_weights else None
        if b is not None and isinstance(root(b).op, Constant) and b.ndim == 2 <= root(b).ndim:
            a = node.inputs["a"]
            _, format = product_formats(a.dtype, format_of(b.dtype), b.shape[0], resident=True)
            held = Resident(backend, [constant_value(b)], format, experts=node.op.stacked_weights)
            op = PackedWeight(format_of(b.dtype), held)
            new[node] = replace(node, inputs={**node.inputs, "b": Tensor(op, b.shape, b.dtype)})
    return substituted(outputs, new)


def _aim(builder: Builder, output: Tensor, view: View | None) -> None:
    """Lets the node behind an output write straight into the caller's array."""
    while output.op.keeps_order and view:
        output = output.inputs["x"]
        view = view.reshape(output.shape)
    if view:
        key = (output.inputs["x"], output.op.index) if isinstance(output.op, Part) else (output, 0)
        builder.destinations.setdefault(key, view)


def _locate(builder: Builder, node: Tensor, results: dict[Tensor, list[View]]) -> View:
    """Where a node lies that takes no steps."""
    op = node.op
    if isinstance(op, Constant):
        builder.kept.append(op.value)
        return View.of(op.value)
    if isinstance(op, Part):
        return results[node.inputs["x"]][op.index]
    view: View = (
        op.view if isinstance(op, Memory) else op.locate(builder, builder.views[node.inputs["x"]])
    )
    return view


class Lowering:
    """Adds the steps of a graph's nodes, and takes scratch back once nothing will read it."""

    def __init__(self, builder: Builder, outputs: Sequence[Tensor]) -> None:
        self.builder, self.nodes = builder, ordered(outputs)
        self.notes: dict[Tensor, Note] = {}
        self._uses, self._results = count_uses(self.nodes, outputs), dict[Tensor, list[View]]()
        self._holders: Counter[Buffer | None] = Counter()
        self._in_use: dict[Tensor, set[Buffer]] = {}
        """The scratch of each node that has paused."""

    def run(self) -> None:
        interleave(self.nodes, self.builder.target, self._add)

    def lower(self, node: Tensor) -> list[View]:
        return node.op.lower(self.builder, node) or Cpu(self.builder, node).lower()

    def _add(self, node: Tensor) -> Iterator[float]:
        builder = self.builder
        if isinstance(node.op, PackedWeight):
            return
        if node.is_computed:
            yield from self._compute(node)
        else:
            self._results[node] = [_locate(builder, node, self._results)]
        builder.views[node] = self._results[node][0]

        self._holders.update(view.buffer for view in self._results[node])
        for x in node.inputs.values():
            self._uses[x] -= 1
            if not self._uses[x]:
                self._holders.subtract(view.buffer for view in self._results.get(x, ()))
            if node.is_computed and builder.waiting:
                builder.waiting.pop(root(x), None)  # the first to use them has taken them
        waiting = [sums.buffers for sums in builder.waiting.values()]
        busy = set[Buffer | None]().union(*waiting, *self._in_use.values())
        for buffer in [x for x in builder.lent if not self._holders[x] and x not in busy]:
            builder.release(buffer)

    def _compute(self, node: Tensor) -> Iterator[float]:
        builder, families, remarks, steps = self.builder, set[str](), list[str](), list[Step]()
        parts, own = self._parts(node), self._in_use.setdefault(node, set())
        while True:
            first, lent = len(builder.steps), set(builder.lent)
            builder.families, builder.remarks = families, remarks
            busy_us = next(parts, None)
            steps += builder.steps[first:]
            if busy_us is None:
                break
            own.update(builder.lent.keys() - lent)
            yield busy_us
        del self._in_use[node]
        count = len(node.op.members) if isinstance(node.op, Chained | Network) else 1
        assert node.placement
        details = steps, sorted(families), remarks, count
        self.notes[node] = Note(node.op.title(node), node.placement, *details)

    def _parts(self, node: Tensor) -> Iterator[float]:
        self._results[node] = self.lower(node)
        rest, self.builder.rest = self.builder.rest, None
        yield from rest or ()


def planned(
    outputs: Sequence[Tensor],
    target: Target,
    policy: str,
    pace: Callable[[Sequence[object]], None] = lambda kept: None,
) -> tuple[list[Tensor], Target]:
    """The graph to be lowered or priced, and the target with what the policy permits."""
    target = replace(target, may_round=policy in (AUTO_FP16, "npu"))
    policy = "auto" if policy == AUTO_FP16 else policy
    outputs = networked(outputs, target, policy, lambda: pace(()))
    outputs = placed(outputs, target, policy, pace)
    return fused(outputs, target, lambda: pace(())), target


def compile_graph(
    backend: Backend, outputs: Sequence[Tensor], destinations: Sequence[View], policy: str
) -> Executable:
    """Builds the program that leaves each output in its destination."""
    _check_leaves(backend, outputs)
    outputs = _with_packed_constants(backend, outputs)
    builder = Builder(backend)
    outputs, builder.target = planned(outputs, backend.target, policy, backend.pace)
    for output, view in zip(outputs, destinations, strict=True):
        _aim(builder, output, view)
    lowering = Lowering(builder, outputs)
    lowering.run()

    for output, view in zip(outputs, destinations, strict=True):
        if builder.views[output].address != view.address:
            builder.copy(builder.views[output], view)
    nodes = lowering.nodes
    notes = [lowering.notes[node] for node in nodes if node.is_computed]
    resources = [*(node.op.resource for node in nodes), *(view.buffer for view in destinations)]
    program = Program(builder.steps, keep=builder.kept)
    return Executable(program, list(builder.before_run.values()), notes, [*filter(None, resources)])
