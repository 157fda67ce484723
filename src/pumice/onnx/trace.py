"""A model as a function of tensors: it calls each node's operator in turn."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.leaves import Memory
from pumice.graph.node import Tensor, constant_value, is_constant, root, tracing
from pumice.graph.rewrite import ordered
from pumice.host.types import Array
from pumice.onnx.fold import NeedsValue, check_size, folded, is_known, number
from pumice.onnx.idioms import recognised
from pumice.onnx.operators.table import OPERATORS, Setting
from pumice.onnx.read import IF, Body, Model, Node, signature

_MOST_STEERING = 256  # values in an input that a program is compiled for


class SteeredBy(Exception):
    """The shapes or the branches of the model depend on the values of these inputs."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (ModelError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else ModelError
        raise kind(f"the model's {node}: {error}") from None
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"pumice can't run the model's {node}: {error}") from error


class Network:
    """`pack` makes a matrix resident. Without it, the model's matrices stay constants."""

    def __init__(self, model: Model, pack: Callable[[Array], Any] | None = None) -> None:
        self._opset, self._pack = model.opset, None
        self._weights: dict[object, Any] = {}
        values, nodes = dict(model.body.constants), []
        with tracing():  # what needs no input is computed once, for all shapes
            for node in model.body.nodes:
                if all(name in values for name in node.reads):
                    self._run(Body({}, [node], []), values, {})
                else:
                    nodes.append(node)
        rest = Body({}, nodes, model.body.outputs)
        self._body = rest._replace(constants={n: values[n] for n in rest.reads if n in values})
        self._lasting, self._pack = set(self._body.constants.values()), pack

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return self._run(self._body, dict(inputs), inputs)

    def _packed(self, b: Tensor) -> Tensor:
        """All shapes' programs share one packing of each of the model's matrices."""
        if not self._pack or b.ndim != 2 or not is_constant(b) or root(b) not in self._lasting:
            return b
        matrix = constant_value(b)
        if not np.may_share_memory(matrix, constant_value(root(b))):
            return b
        key = matrix.ctypes.data, matrix.shape, matrix.strides
        if key not in self._weights:
            self._weights[key] = self._pack(matrix)
        weight: Tensor = self._weights[key]._as_tensor()
        return weight

    def _run(
        self, body: Body, values: dict[str, Tensor], inputs: Mapping[str, Tensor]
    ) -> list[Tensor]:
        values |= body.constants
        uses, shared = body.uses, set[Tensor]()
        for node in body.nodes:
            setting = Setting(self._opset, len(node.outputs), self._packed, shared.__contains__)
            try:
                with _blaming(node):
                    results = self._results(node, values, inputs, setting)
            except NeedsValue as need:
                raise _steering(node, need.tensor, inputs) from None
            values.update(zip(node.outputs, results, strict=True))
            shared.update(values[name] for name in node.outputs if uses[name] > 1)
        return [values[name] for name in body.outputs]

    def _results(
        self, node: Node, values: dict[str, Tensor], inputs: Mapping[str, Tensor], setting: Setting
    ) -> list[Tensor]:
        operands = [values[name] if name else None for name in node.inputs]
        if node.operator == IF:
            branch = node.attributes["then_branch" if number(*operands) else "else_branch"]
            return self._run(branch, dict(values), inputs)
        function = OPERATORS[node.operator]
        more = {"node": setting} if "node" in signature(function).parameters else {}
        # A weight stays quantised, so that its layer can run in int8.
        folds = all(x is None or is_known(x) for x in operands)
        folds = folds and not node.operator.endswith("DequantizeLinear")
        if folds and more:
            more = {"node": setting._replace(packed=lambda b: b)}
        returned = function(*operands, **node.attributes, **more)
        results = [returned] if isinstance(returned, Tensor) else list(returned)
        if len(results) < len(node.outputs):
            raise ModelError(f"it has {len(results)} result(s), not {len(node.outputs)}")
        for x in (results := results[: len(node.outputs)]):
            check_size(x.size, x.dtype.itemsize)
        return [folded(x) if folds else recognised(x, setting.is_shared) for x in results]


def _steering(node: Node, needed: Tensor, inputs: Mapping[str, Tensor]) -> Exception:
    sources = {x for x in ordered([needed]) if isinstance(x.op, Memory)}
    if not sources or any(x.size > _MOST_STEERING for x in sources):
        return ModelError(
            f"the model's {node} needs values that depend on the data, but pumice compiles a whole "
            "model for fixed shapes: export the model without that step"
        )
    return SteeredBy({name for name, x in inputs.items() if x in sources})
