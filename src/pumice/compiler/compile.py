"""The passes in order: place each node, fuse, then lower node by node into one program."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pumice.compiler.backend import Backend
from pumice.compiler.builder import Builder
from pumice.compiler.chain.lowering import Chained
from pumice.compiler.conv.network import Network, networked
from pumice.compiler.fuse import fused
from pumice.compiler.lower.host import Cpu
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


def _lower(builder: Builder, node: Tensor) -> tuple[list[View], Note]:
    first, builder.families, builder.remarks = len(builder.steps), set(), []
    views = node.op.lower(builder, node) or Cpu(builder, node).lower()
    details = builder.steps[first:], sorted(builder.families), builder.remarks
    count = len(node.op.members) if isinstance(node.op, Chained | Network) else 1
    assert node.placement
    return views, Note(node.op.title(node), node.placement, *details, count)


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
    return fused(outputs, target), target


def compile_graph(
    backend: Backend, outputs: Sequence[Tensor], destinations: Sequence[View], policy: str
) -> Executable:
    """Builds the program that leaves each output in its destination."""
    _check_leaves(backend, outputs)
    outputs = _with_packed_constants(backend, outputs)
    builder, notes = Builder(backend), []
    outputs, builder.target = planned(outputs, backend.target, policy, backend.pace)
    nodes = ordered(outputs)

    for output, view in zip(outputs, destinations, strict=True):
        _aim(builder, output, view)
    uses, results = count_uses(nodes, outputs), dict[Tensor, list[View]]()
    holders: Counter[Buffer | None] = Counter()
    for node in nodes:
        if isinstance(node.op, PackedWeight):
            continue
        if node.is_computed:
            results[node], note = _lower(builder, node)
            notes.append(note)
        else:
            results[node] = [_locate(builder, node, results)]
        builder.views[node] = results[node][0]

        holders.update(view.buffer for view in results[node])
        for x in node.inputs.values():
            uses[x] -= 1
            if not uses[x]:
                holders.subtract(view.buffer for view in results.get(x, ()))
        waiting = builder.waiting.buffers if builder.waiting else ()
        for buffer in [x for x in builder.lent if not holders[x] and x not in waiting]:
            builder.release(buffer)

    for output, view in zip(outputs, destinations, strict=True):
        if builder.views[output].address != view.address:
            builder.copy(builder.views[output], view)
    resources = [*(node.op.resource for node in nodes), *(view.buffer for view in destinations)]
    program = Program(builder.steps, keep=builder.kept)
    return Executable(program, list(builder.before_run.values()), notes, [*filter(None, resources)])
