"""Reads an ONNX file, and checks all that can be checked without the shapes of its inputs."""

import functools
import inspect
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from onnx.external_data_helper import uses_external_data

from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.onnx import operators  # noqa: F401
from pumice.onnx.elements import element_type
from pumice.onnx.fold import constant
from pumice.onnx.operators.table import OPERATORS

_LARGEST_FILE = 2**31 - 1  # protobuf's limit
_MOST_NODES = 100_000
_OLDEST_OPSET = 7  # before it, broadcasting had other rules
_DEEPEST_DEFINITION = 4  # of operators in terms of others
_MOST_RESULTS = {"MaxPool": 1}

IF = "If"
"""The one operator that `trace.py` handles itself."""


class Node(NamedTuple):
    operator: str
    name: str
    inputs: tuple[str, ...]
    """An empty name is an input or an output that is left out."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and whatever its branches read."""
        bodies = [each for each in self.attributes.values() if isinstance(each, Body)]
        return [*filter(None, self.inputs), *(name for body in bodies for name in body.reads)]

    def __str__(self) -> str:
        return f"{self.operator} node {self.name[:80]!r}"


class Body(NamedTuple):
    """The model's graph, or a branch of an If."""

    constants: dict[str, Tensor]
    nodes: list[Node]
    """Those that the outputs need, each after those that it reads."""
    outputs: list[str]

    @property
    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.reads)])

    @property
    def reads(self) -> list[str]:
        """The names that it takes from outside."""
        own = {*self.constants, *(name for node in self.nodes for name in node.outputs)}
        return [name for name in self.uses if name not in own]


class Model(NamedTuple):
    description: onnx.ModelProto
    """The file without its weights."""
    opset: int
    body: Body
    inputs: list[onnx.ValueInfoProto]


def _operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g)


def _unknown(model: onnx.ModelProto) -> dict[str, tuple[str, str]]:
    names = {_operator(node): (node.domain, node.op_type) for node in _all_nodes(model.graph)}
    return {name: key for name, key in names.items() if name not in OPERATORS and name != IF}


def _spelt_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces each operator that pumice lacks by its definition in the file or the standard."""
    for _ in range(_DEEPEST_DEFINITION):
        if not (unknown := _unknown(model)):
            return model
        model = onnx.shape_inference.infer_shapes(model)  # some definitions depend on the types
        functions = [*unknown.values(), *((each.domain, each.name) for each in model.functions)]
        model = onnx.inliner.inline_selected_functions(
            model, functions, inline_schema_functions=True
        )
    if unknown := _unknown(model):
        raise ModelError(f"pumice lacks the operator(s) {', '.join(sorted(unknown)[:12])}")
    return model


@functools.cache
def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _check_call(node: Node) -> None:
    if node.operator == IF:
        return
    if len(node.outputs) > (most := _MOST_RESULTS.get(node.operator, len(node.outputs))):
        raise ModelError(f"pumice gives only {most} result of the {node}")
    wanted = signature(OPERATORS[node.operator])
    try:
        setting = {"node": None} if "node" in wanted.parameters else {}
        wanted.bind(*node.inputs, **node.attributes, **setting)
    except TypeError as error:
        raise ModelError(
            f"pumice can't take the inputs and attributes of the {node}: {error}"
        ) from None


def _in_order(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    makers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    needs: dict[int, list[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (index := pending.pop()) not in needs:
            needs[index] = [makers[name] for name in nodes[index].reads if name in makers]
            pending += needs[index]
    if all(before < index for index in needs for before in needs[index]):
        return [nodes[index] for index in sorted(needs)]
    return [nodes[index] for index in TopologicalSorter(needs).static_order()]


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((i + 1 for i, name in enumerate(names) if name), default=0)])


class _Reader:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def tensor(self, proto: onnx.TensorProto) -> Tensor:
        dtype = element_type(proto.data_type, is_constant=True)
        if uses_external_data(proto) and self._folder is None:
            raise ModelError("its weights are in other files, so give its path and not its bytes")
        # The library refuses a place outside the folder, a link, and a range outside the file.
        values = onnx.numpy_helper.to_array(proto, str(self._folder))
        return constant(values, None if values.dtype == "float64" else dtype)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.GraphProto):
            return self.tensor(value) if isinstance(value, onnx.TensorProto) else self.body(value)
        return value.decode() if isinstance(value, bytes) else value

    def body(self, graph: onnx.GraphProto) -> Body:
        nodes = [
            Node(
                _operator(node),
                node.name or next(iter(node.output), ""),
                _trimmed(node.input),
                _trimmed(node.output),
                {each.name: self._attribute(each) for each in node.attribute},
            )
            for node in graph.node
        ]
        outputs = [output.name for output in graph.output]
        constants = {each.name: self.tensor(each) for each in graph.initializer}
        for node in (nodes := _in_order(nodes, outputs)):
            _check_call(node)
        return Body(constants, nodes, outputs)

    def model(self, proto: onnx.ModelProto) -> Model:
        graph, versions = proto.graph, {each.domain: each.version for each in proto.opset_import}
        if not graph.output:
            raise ModelError("it has no outputs, so it is damaged or no ONNX model")
        opset = versions.get("", versions.get("ai.onnx", newest := onnx.defs.onnx_opset_version()))
        if not _OLDEST_OPSET <= opset <= newest:
            cure = "export it again" if opset < newest else "upgrade the package onnx"
            raise ModelError(f"its opset is {opset}, not from {_OLDEST_OPSET} to {newest}: {cure}")
        if len(graph.node) > _MOST_NODES:
            raise ModelError(f"it has {len(graph.node):,} nodes, and the limit is {_MOST_NODES:,}")
        # From here on the weights are inputs, so that no step copies them.
        weights = {each.name: self.tensor(each) for each in graph.initializer}
        declared = {each.name for each in graph.input}
        graph.input.extend(
            onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            for each in graph.initializer
            if each.name not in declared
        )
        graph.ClearField("initializer")
        proto = onnx.load_model_from_string(proto.SerializeToString())  # which frees their bytes
        body = self.body(_spelt_out(proto).graph)._replace(constants=weights)
        if missing := set(body.reads) - declared:
            raise ModelError(f"nothing in it gives {min(missing)[:80]!r}, so it is damaged")
        inputs = [each for each in proto.graph.input if each.name not in weights]
        for value in (*inputs, *proto.graph.output):
            if not value.type.HasField("tensor_type"):
                raise ModelError(f"{value.name[:80]!r} is no tensor, and pumice has only those")
            element_type(value.type.tensor_type.elem_type)
        return Model(proto, opset, body, inputs)


def _contents(path: Path) -> bytes:
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise ModelError("it is not a file")
    if found.st_size > _LARGEST_FILE:
        raise ModelError(f"it has {found.st_size:,} bytes, and an ONNX file has under 2 GiB")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer: run `git lfs pull`")
    return data


def read(source: str | os.PathLike[str] | bytes) -> Model:
    """Takes a file's path or its bytes."""
    path = None if isinstance(source, bytes) else Path(source)
    try:
        proto = onnx.load_model_from_string(
            source if isinstance(source, bytes) else _contents(Path(source))
        )
        return _Reader(path and path.parent).model(proto)
    except (ModelError, OSError, MemoryError) as error:
        problem = getattr(error, "strerror", None) or str(error) or "there is no memory for it"
    except Exception as error:  # protobuf, onnx and NumPy each have their own for a damaged file
        problem = f"it is damaged or no ONNX model ({str(error)[:300]})"
    raise ModelError(f"can't load {path or 'the model'}: {' '.join(problem.split())}")
