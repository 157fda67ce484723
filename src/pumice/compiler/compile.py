"""The passes in order: place each node, fuse, then lower node by node into one program."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.builder import Builder
from pumice.compiler.chain.group import Chain
from pumice.compiler.chain.lowering import Lowering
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


def _title(node: Tensor) -> str:
    if node.op == "chain":
        return "\n     ".join(["one chain:", *node.attributes["titles"]])
    shapes = (str(list(node.inputs[name].shape)) for name in node.inputs if name not in _FUSED)
    fused = "".join(f" + {_FUSED[name]}" for name in node.inputs if name in _FUSED)
    return f"{node.op}{fused} {' '.join(shapes)} -> {node.dtype}"


def _resource(node: Tensor) -> object:
    if node.op == "array":
        return node.attributes["view"].buffer
    return node.attributes.get("weight") or node.attributes.get("pages")


def _locate(builder: Builder, node: Tensor) -> View:
    """Where a leaf or a view lies."""
    if node.op == "constant":
        builder.kept.append(node.attributes["value"])
        return View.of(node.attributes["value"])
    if node.op in LEAVES:
        view: View = node.attributes["view"]
        return view
    x = builder.views[node.inputs["x"]]
    if node.op == "reshape":
        return builder.reshaped(x, node.shape)
    if node.op == "transpose":
        return x.transpose(*node.attributes["axes"])
    return x.index(node.attributes["key"])


def _lower(builder: Builder, node: Tensor, placement: Placement) -> View:
    if node.op == "matmul":
        return matmul.lower(builder, node, placement.on_npu)
    if "core" in node.attributes:
        view: View = node.attributes["core"].lower(builder)
        return view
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


def _contract(chain: Chain, placements: dict[Tensor, Placement]) -> None:
    """Puts one node in a chain's place. Members that others read become its results."""
    members = sorted(chain.members, key=lambda member: member.serial)
    inputs = {str(number): x for number, x in enumerate(chain.tensors())}
    titles = list(map(_title, members))
    node = Tensor("chain", (), np.int8, inputs, lowering=Lowering(chain), titles=titles)
    others = [member for member in members if member.op != "matmul"]
    placements[node] = placements[(others or members)[0]]
    for member in chain.exported:
        member.op, member.inputs, member.attributes = "result", {"chain": node}, {}


def _widen_attention(nodes: list[Tensor], placements: dict[Tensor, Placement]) -> None:
    """Only the chain takes int8 operands, so the CPU gets them as floats."""
    for node in nodes:
        if node.op != "attention" or "core" in node.attributes:
            continue
        for name, x in node.inputs.items():
            if x.dtype == np.int8:
                scale = node.attributes["v_scale"] if name == "v" else 1
                node.inputs[name] = Tensor("dequantize", x.shape, np.float32, {"x": x}, scale=scale)
                placements[node.inputs[name]] = placements[node]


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
    placements, chains = place(nodes, outputs, backend.target, policy, backend.pace)
    for chain in chains:
        _contract(chain, placements)
    _widen_attention(nodes, placements)
    fuse(outputs, placements)
    nodes = ordered(outputs)

    builder, notes = Builder(backend), []
    for output, view in zip(outputs, destinations, strict=True):
        _aim(builder, output, view)
    uses = Counter([*outputs, *(x for node in nodes for x in node.inputs.values())])
    holders: Counter[Buffer | None] = Counter()
    for node in nodes:
        if node.op in ("weight", "result"):
            continue
        if node.op in LEAVES + VIEWS:
            views = {node: _locate(builder, node)}
        else:
            first, builder.families, builder.remarks = len(builder.steps), set(), []
            if node.op == "chain":
                views = node.attributes["lowering"].lower(builder)
            else:
                views = {node: _lower(builder, node, placements[node])}
            details = builder.steps[first:], sorted(builder.families), builder.remarks
            count = len(node.attributes.get("titles", [node]))
            notes.append(Note(_title(node), placements[node], *details, count))
        builder.views |= views

        holders.update(view.buffer for view in views.values())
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
