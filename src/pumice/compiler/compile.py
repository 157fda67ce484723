"""The passes in order: place each node, fuse, then lower node by node into one program."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pumice.compiler.backend import Backend
from pumice.compiler.builder import Builder
from pumice.compiler.fuse import fuse
from pumice.compiler.graph import LEAVES, VIEWS, Tensor, ordered
from pumice.compiler.lower import attention, host, matmul
from pumice.compiler.place import Placement, place
from pumice.compiler.view import View
from pumice.compiler.weights import Resident
from pumice.driver.base import Buffer
from pumice.host.program import Program, Step

_FUSED = {"norm_weight": "rms_norm", "gate": "swiglu", "bias": "bias", "addend": "add"}


class Note(NamedTuple):
    """What became of one node."""

    title: str
    placement: Placement
    steps: list[Step]
    families: list[str]
    remarks: list[str]


@dataclass(eq=False)
class Executable:
    """A program whose arguments are the addresses of the caller's arrays."""

    program: Program
    before_run: list[Callable[[], None]]
    notes: list[Note]
    resources: list[object]
    """The weights, device buffers and caches that it holds."""


def _title(node: Tensor) -> str:
    shapes = (str(list(node.inputs[name].shape)) for name in node.inputs if name not in _FUSED)
    fused = "".join(f" + {_FUSED[name]}" for name in node.inputs if name in _FUSED)
    return f"{node.op}{fused} {' '.join(shapes)} -> {node.dtype}"


def _resource(node: Tensor) -> object:
    if node.op == "array":
        return node.attributes["view"].buffer
    return node.attributes.get("weight") or node.attributes.get("pages")


def _lower_view(builder: Builder, node: Tensor) -> View:
    x = builder.views[node.inputs["x"]]
    if node.op == "reshape":
        return builder.reshaped(x, node.shape)
    if node.op == "transpose":
        return x.transpose(*node.attributes["axes"])
    return x.index(node.attributes["key"])


def _lower(builder: Builder, node: Tensor, placement: Placement) -> View:
    if node.op == "matmul":
        return matmul.lower(builder, node, placement.on_npu)
    if node.op == "attention":
        return attention.lower(builder, node, placement.on_npu)
    return host.lower(builder, node)


def _check_leaves(backend: Backend, nodes: list[Tensor], outputs: Sequence[Tensor]) -> None:
    if any(node.attributes.get("backend", backend) is not backend for node in nodes):
        raise ValueError("a weight, device array or KV cache belongs to another device")
    uses = [(x, node.op, name) for node in nodes for name, x in node.inputs.items()]
    for x, op, name in [*uses, *((x, "the result", "") for x in outputs)]:
        if x.op == "weight" and (op, name) != ("matmul", "b"):
            raise TypeError(f"{op}: a packed weight can only be the right operand of a matmul")


def _pack_constants(backend: Backend, nodes: list[Tensor]) -> None:
    """A constant matrix on the right of a matmul is packed now, rather than at each run."""
    for node in nodes:
        if node.op != "matmul":
            continue
        b, axes = node.inputs["b"], (0, 1)
        if b.op == "transpose":
            b, axes = b.inputs["x"], b.attributes["axes"]
        if b.op == "constant" and b.ndim == 2:
            value = b.attributes["value"].transpose(*axes)
            weight = Resident(backend, [value], node.attributes["encodings"][1])
            node.inputs["b"] = Tensor("weight", value.shape, value.dtype, weight=weight)


def _aim(builder: Builder, output: Tensor, view: View | None) -> None:
    """Lets the node behind an output write straight into the caller's array."""
    while output.op == "reshape" and view:
        output = output.inputs["x"]
        view = view.reshape(output.shape)
    if view:
        builder.destinations.setdefault(output, view)


def compile_graph(
    backend: Backend, outputs: Sequence[Tensor], destinations: Sequence[View], policy: str
) -> Executable:
    """Builds the program that leaves each output in its destination."""
    nodes = ordered(outputs)
    _check_leaves(backend, nodes, outputs)
    _pack_constants(backend, nodes)
    computed = [node for node in nodes if node.op not in LEAVES + VIEWS]
    placements = {node: place(node, backend.target, policy) for node in computed}
    fuse(outputs, placements)
    nodes = ordered(outputs)

    builder, notes = Builder(backend), []
    for output, view in zip(outputs, destinations, strict=True):
        _aim(builder, output, view)
    uses = Counter([*outputs, *(x for node in nodes for x in node.inputs.values())])
    holders: Counter[Buffer | None] = Counter()
    for node in nodes:
        if node.op == "weight":
            continue
        if node.op == "constant":
            builder.kept.append(node.attributes["value"])
            view = View.of(node.attributes["value"])
        elif node.op in LEAVES:
            view = node.attributes["view"]
        elif node.op in VIEWS:
            view = _lower_view(builder, node)
        else:
            first, builder.families, builder.remarks = len(builder.steps), set(), []
            view = _lower(builder, node, placements[node])
            steps, families = builder.steps[first:], sorted(builder.families)
            notes.append(Note(_title(node), placements[node], steps, families, builder.remarks))
        builder.views[node] = view

        holders[view.buffer] += 1
        for x in node.inputs.values():
            uses[x] -= 1
            if not uses[x] and x in builder.views:
                holders[builder.views[x].buffer] -= 1
        for buffer in [buffer for buffer in builder.lent if not holders[buffer]]:
            builder.release(buffer)

    for output, view in zip(outputs, destinations, strict=True):
        if builder.views[output].address != view.address:
            builder.copy(builder.views[output], view)
    resources = [
        *filter(None, map(_resource, nodes)),
        *(v.buffer for v in destinations if v.buffer),
    ]
    program = Program(builder.steps, keep=builder.kept)
    return Executable(program, list(builder.before_run.values()), notes, resources)
